"""A Board made of a benchmark's functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Literal

from steelyard.core.board import (
    About,
    Column,
    Entry,
    Form,
    Measure,
    Metric,
    Offer,
    Row,
    Verdict,
    Workplace,
)
from steelyard.core.hosting import entries, offers
from steelyard.core.hosting.importing import Readers, read_rows
from steelyard.core.result import Result
from steelyard.core.view import View


@dataclass(kw_only=True, eq=False)
class AssembledBoard:
    name: str
    title: str
    subject: Literal["method", "model"]
    about: About
    metrics: Sequence[Metric]
    forms: Sequence[Form]
    default: Offer
    columns: Callable[[Offer], Sequence[Column]]
    measures: Callable[[Result], Sequence[Measure]]
    conditions: Callable[[Result], str]
    redact: Callable[[Result], Result]
    view: Callable[[Result], View]
    readers: Readers
    jobs: str
    """The module that has `verify` and `run`. It may load torch, so only a job imports it."""

    def is_private(self, offer: Offer, form: Form) -> bool:
        """Responses were made elsewhere, so they can only be to public items."""
        return offers.is_private(offer) and form != "responses"

    def verify(self, entry: Entry, offer: Offer) -> Verdict:
        check = partial(import_module(self.jobs).verify, entry, offer)
        return entries.verdict_of(entry, self.forms, check)

    def run(self, entry: Entry, cell: str, offer: Offer, workplace: Workplace) -> Result:
        with entries.quietly():
            result: Result = import_module(self.jobs).run(entry, cell, offer, workplace)
        source = result.provenance
        if self.is_private(offer, entry.form):
            source.data, source.command = offers.data_kind(offer), None
        elif source.command:
            source.command = entries.public_command(source.command, entry)
        return result

    def read(self, path: Path) -> Sequence[Row]:
        return read_rows(self, path, self.readers)
