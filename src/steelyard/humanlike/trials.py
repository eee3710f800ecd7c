"""One prompt of a cell, with the way that a reply to it is coded."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from steelyard.core.result import ProtocolName
from steelyard.humanlike.cells import Cell
from steelyard.humanlike.coding import Coding, Stimulus, read_closed, read_reply
from steelyard.humanlike.experiments import EXPERIMENTS, Experiment

_SHOWN = ("prime", "prime_fragment", "word", "cue", "fragment", "sentence", "passage", "question")


@dataclass(frozen=True)
class Trial:
    """A cell has two trials where it pools two orders of its options or names."""

    cell: Cell
    stimulus: Stimulus
    prompt: str | None = None
    """The source's own wording. Without it, ours is used."""
    system: str | None = None
    answers: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Text -> code, for a closed question that is not one of the ten."""
    paired: bool = False
    """Whether both completions of E5 are coded, and the trial by whether they match."""

    @classmethod
    def of(
        cls, cell: Cell, item: str, condition: str, factor: str = "", **fields: object
    ) -> "Trial":
        return cls(cell, Stimulus(cell.experiment, cell.id, item, condition, factor, fields))

    @property
    def design(self) -> Experiment | None:
        return EXPERIMENTS.get(self.cell.experiment)

    @property
    def kind(self) -> str:
        return self.design.kind if self.design else "closed"

    @property
    def codes(self) -> tuple[str, ...]:
        return self.design.codes if self.design else tuple(dict.fromkeys(self.answers.values()))

    @property
    def options(self) -> Mapping[str, str]:
        """How a closed answer can begin, as text -> code."""
        return self.design.options(self.stimulus) if self.design else self.answers

    @property
    def digest(self) -> str:
        text = json.dumps(asdict(self), sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @property
    def shown(self) -> str:
        """The stimulus on one line, for someone who checks a code."""
        fields = self.stimulus.fields
        parts = [str(fields[name]) for name in _SHOWN if fields.get(name)]
        text = " / ".join(parts) or str(fields.get("stimuli1") or self.prompt or "")
        return " ".join(text.split())

    def is_plain(self, chat: bool) -> bool:
        """Whether the model continues a text, where otherwise it answers a message."""
        return not chat and (self.prompt is None or self.design is None)

    def messages(self, chat: bool) -> tuple[str, str | None]:
        """The prompt and the system message."""
        if self.prompt is not None or self.design is None:
            prompt = self.prompt or ""
            return (f"{prompt}\nAnswer:", None) if self.is_plain(chat) else (prompt, self.system)
        if chat:
            return self.design.message(self.stimulus), self.system or self.design.system
        return self.design.continuation(self.stimulus), None

    def read(self, reply: str, protocol: ProtocolName = "corrected") -> Coding:
        if self.design is None:
            return read_closed(self.answers, reply)
        return read_reply(self.design.key, self.stimulus, reply, protocol=protocol)

    def check(self) -> None:
        """Refuse a stimulus that lacks what its coder needs, before any model is run."""
        if self.design:
            self.design.options(self.stimulus)
            self.design.pronouns(self.stimulus)
        self.read("a reply")
