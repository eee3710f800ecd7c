"""What a board tells a newcomer about entering, worked out from the server's own offer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from steelyard.core.board import Offer


@dataclass(frozen=True)
class Way:
    """One way to enter a board."""

    title: str
    text: str
    source: str
    """What `steelyard submit` is given: the folder that the commands make, or a model's id."""
    commands: Sequence[str] = ()


@dataclass(frozen=True)
class Guide:
    """How to enter a board under one offer. Text between backticks is set as code."""

    rules: Mapping[str, str] = field(default_factory=dict)
    """The rules that an `Offer` alone does not spell out, by their labels."""
    contents: str = ""
    """What the files of an upload hold."""
    layout: str = ""
    """The paths in an upload, one to a line."""
    example: str = ""
    """What the example is. It is empty if the board has none."""
    ways: Sequence[Way] = ()


@runtime_checkable
class Guided(Protocol):
    """The optional part of a `Board`, which helps an entrant to make and send an entry."""

    def guide(self, offer: Offer) -> Guide:
        """Explain how to enter. It is given the public offer, and loads no torch."""

    def write_example(self, offer: Offer, folder: Path) -> None:
        """Write an upload that `verify` accepts, with nothing private in it. This is a job."""

    def gather(self, source: Path, scratch: Path) -> Path:
        """Give what to send for `source`: itself, or a copy in `scratch` with all that it needs."""
