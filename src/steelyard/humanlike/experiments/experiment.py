"""What an experiment is: a design, a wording, the answers it allows and a coder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from steelyard.humanlike.coding import Stimulus, read_reply
from steelyard.humanlike.coding.stimuli import Fields, stem
from steelyard.humanlike.experiments.wording import SYSTEM, Wording


@dataclass(frozen=True)
class Effect:
    """People give `code` more often in the condition `high` than in `low`.

    The rate is taken among the replies that are not `Other`.
    """

    measure: str
    """The rate in words, such as "short form"."""
    code: str | None
    """None where it differs from item to item; `Experiment.effect_code` covers both cases."""
    high: str
    low: str
    human: tuple[float, float] | None = None
    """The published rates in `high` and `low`, on other items than ours."""
    source: str | None = None


@dataclass(frozen=True)
class Experiment:
    key: str
    column: str
    """Its name on upstream's leaderboard."""
    name: str
    task: str
    kind: Literal["closed", "pronoun", "free"]
    """A choice among `options`; a completion coded by its `pronouns`; or free text."""
    codes: tuple[str, ...]
    """Without `Other`, which every experiment has."""
    effect: Effect
    wording: Wording
    answers: Callable[[Fields], dict[str, str]] | None = None
    spellings: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Other names for the conditions, in lower case."""
    system: str = SYSTEM

    @property
    def conditions(self) -> tuple[str, str]:
        return self.effect.high, self.effect.low

    def condition(self, name: str) -> str | None:
        """The one of `conditions` that `name` spells, if any."""
        known = {_fold(condition): condition for condition in self.conditions}
        return (known | dict(self.spellings)).get(_fold(name))

    def effect_code(self, stimulus: Stimulus) -> str | None:
        """The code that counts towards the effect in this cell; None if the cell does not say."""
        if self.effect.code is not None:
            return self.effect.code
        literal = self._fields(stimulus).get("literal").casefold()
        return {"yes": "0", "no": "1"}.get(literal)

    def message(self, stimulus: Stimulus) -> str:
        """The user's message for a chat model."""
        return self.wording.message(self._fields(stimulus), self._shown(stimulus))

    def continuation(self, stimulus: Stimulus) -> str:
        """Plain text for a base model to continue. It ends without a space."""
        return self.wording.continuation(self._fields(stimulus), self._shown(stimulus))

    def options(self, stimulus: Stimulus) -> dict[str, str]:
        """The ways to begin a closed answer, as text -> code. None begins another word for word."""
        if self.kind != "closed":
            return {}
        shown = self._shown(stimulus)
        forms = (
            (form.format(text=text, number=number), code)
            for form in self.wording.answer_forms
            for number, (text, code) in enumerate(shown.items(), start=1)
        )
        return dict(forms)

    def mirrored(self, stimulus: Stimulus) -> Stimulus | None:
        """The same cell with its two options shown the other way round, if it has options."""
        if self.kind != "closed":
            return None
        first, second, *_ = self._shown(stimulus)
        return replace(stimulus, fields={**stimulus.fields, "options": (second, first)})

    def fragment(self, stimulus: Stimulus) -> str:
        """The words that a completion follows, without trailing dots."""
        return stem(self._fields(stimulus).text("fragment"))

    def pronouns(self, stimulus: Stimulus) -> dict[str, str]:
        """The pronouns that can follow the fragment, as text -> code."""
        return self._shown(stimulus) if self.kind == "pronoun" else {}

    def code(self, stimulus: Stimulus, reply: str, *, protocol: str = "corrected") -> str:
        return read_reply(self.key, stimulus, reply, protocol=protocol).code

    def decided(
        self, stimulus: Stimulus, partial_reply: str, *, protocol: str = "corrected"
    ) -> bool:
        """Whether no continuation could change the code, so that sampling can stop.

        If the chat template opens a think tag, pass the reply with that tag in front.
        """
        return read_reply(self.key, stimulus, partial_reply, protocol=protocol).decided

    def _fields(self, stimulus: Stimulus) -> Fields:
        return Fields(self.key, stimulus)

    def _shown(self, stimulus: Stimulus) -> dict[str, str]:
        return self.answers(self._fields(stimulus)) if self.answers else {}


def _fold(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())
