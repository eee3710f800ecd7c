"""The circuit track as a leaderboard."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from steelyard.circuits.board import about, reading, scores
from steelyard.circuits.board.offered import DEFAULT, Offered
from steelyard.circuits.views import view
from steelyard.core.board import (
    Board,
    Column,
    Entry,
    Form,
    Metric,
    Offer,
    Row,
    Verdict,
    Workplace,
)
from steelyard.core.hosting import offers
from steelyard.core.hosting.importing import read_rows
from steelyard.core.result import Result


class CircuitsBoard:
    name = "circuits"
    title = "Circuits"
    subject: Literal["method", "model"] = "method"
    about = about.ABOUT
    metrics: Sequence[Metric] = scores.METRICS
    forms: Sequence[Form] = ("files", "repository")
    default = DEFAULT

    measures = staticmethod(scores.measures)
    conditions = staticmethod(scores.conditions)
    redact = staticmethod(scores.redact)
    view = staticmethod(view)

    def columns(self, offer: Offer) -> Sequence[Column]:
        cells = Offered.of(offer).cells
        return [
            scores.column(metric.key, cell)
            for metric in self.metrics
            for cell in cells
            if metric.key in scores.metrics_of(cell)
        ]

    def is_private(self, offer: Offer, form: Form) -> bool:
        return offers.is_private(offer)

    def verify(self, entry: Entry, offer: Offer) -> Verdict:
        from steelyard.circuits.board import jobs

        return jobs.verify(entry, offer, self.forms)

    def run(self, entry: Entry, cell: str, offer: Offer, workplace: Workplace) -> Result:
        from steelyard.circuits.board import jobs

        return jobs.run(entry, cell, offer, workplace)

    def read(self, path: Path) -> Sequence[Row]:
        return read_rows(self, path, reading.READERS)


BOARD: Board = CircuitsBoard()
