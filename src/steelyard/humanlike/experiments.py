"""The ten experiments of Cai, Duan, Haslett, Wang and Pickering (2024), as HLB numbers them.

Their designs and prompts are in experiments.toml. The prompts are our own wording, so scores under
them are not comparable with scores under the prompts that come with the official stimuli.
"""

import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from string import Formatter
from typing import Literal

from pydantic import BaseModel

from steelyard.core.errors import choose
from steelyard.humanlike.coding import read_reply
from steelyard.humanlike.coding.inputs import ANSWERS, Fields, Stimulus, stem

SYSTEM = (
    "You are taking part in a study of how people understand and use English. "
    "Give the first answer that comes naturally to you, and keep it short."
)


class ExpectedEffect(BaseModel, frozen=True, extra="forbid"):
    """People give `code` more often in the condition `high` than in `low`.

    The rate of that code is taken among the replies that are not `Other`.
    """

    measure: str
    """The rate in words, such as "short form"."""
    code: str | None = None
    """None where the code differs from item to item. See `ExperimentDesign.effect_code`."""
    high: str
    low: str
    human: tuple[float, float] | None = None
    """The published rates in `high` and `low`, which are on other items than ours."""
    source: str | None = None


class ExperimentDesign(BaseModel, frozen=True, extra="forbid"):
    """One experiment: its conditions, its prompts, the answers that it allows and its codes."""

    key: str
    column: str
    """The experiment's name on upstream's leaderboard, which is read but never shown."""
    name: str
    task: str
    kind: Literal["closed", "pronoun", "free"]
    """A reply is a choice among `options`, a completion coded by its `pronouns`, or free text."""
    codes: tuple[str, ...]
    """The codes besides `Other`, which every experiment has."""
    effect: ExpectedEffect
    chat: str
    """The prompt, in which a stimulus's fields and its options `first` and `second` are filled."""
    plain: str
    """The prompt for a base model, which continues it."""
    answer_forms: tuple[str, ...] = ("{text}",)
    """How a reply can begin with an option, given the option's `text` and `number`."""
    spellings: Mapping[str, str] = {}
    """Other names for the conditions, in lower case."""
    system: str = SYSTEM

    @property
    def conditions(self) -> tuple[str, str]:
        """The two conditions, the one with people's higher rate first."""
        return self.effect.high, self.effect.low

    def condition(self, name: str) -> str | None:
        """Find the condition that `name` spells, if any."""
        known = {_fold(condition): condition for condition in self.conditions}
        return (known | dict(self.spellings)).get(_fold(name))

    def effect_code(self, stimulus: Stimulus) -> str | None:
        """Give the code that counts towards the effect, or None if the stimulus does not say."""
        if self.effect.code is not None:
            return self.effect.code
        return {"yes": "0", "no": "1"}.get(Fields(self.key, stimulus).get("literal").casefold())

    def message(self, stimulus: Stimulus) -> str:
        """Write the user's message for a chat model."""
        return self._fill(self.chat, stimulus)

    def continuation(self, stimulus: Stimulus) -> str:
        """Write the text for a base model to continue. It ends without a space."""
        return self._fill(self.plain, stimulus)

    def options(self, stimulus: Stimulus) -> dict[str, str]:
        """List the ways to begin a closed answer, as text -> code. None is another's prefix."""
        shown = self._shown(stimulus) if self.kind == "closed" else {}
        return {
            form.format(text=text, number=number): code
            for form in self.answer_forms
            for number, (text, code) in enumerate(shown.items(), start=1)
        }

    def mirrored(self, stimulus: Stimulus) -> Stimulus | None:
        """Swap the order in which a stimulus shows its options. Give None if it has none."""
        if self.kind != "closed":
            return None
        first, second, *_ = self._shown(stimulus)
        return replace(stimulus, fields={**stimulus.fields, "options": (second, first)})

    def fragment(self, stimulus: Stimulus) -> str:
        """Give the words that a completion follows, without trailing dots."""
        return stem(Fields(self.key, stimulus).text("fragment"))

    def pronouns(self, stimulus: Stimulus) -> dict[str, str]:
        """List the pronouns that can follow the fragment, as text -> code."""
        return self._shown(stimulus) if self.kind == "pronoun" else {}

    def code(self, stimulus: Stimulus, reply: str, *, protocol: str = "corrected") -> str:
        """Code a reply to a stimulus."""
        return read_reply(self.key, stimulus, reply, protocol=protocol).code

    def decided(
        self, stimulus: Stimulus, partial_reply: str, *, protocol: str = "corrected"
    ) -> bool:
        """Tell whether no continuation could change the code, so that sampling can stop.

        If the chat template opens a think tag, pass the reply with that tag in front.
        """
        return read_reply(self.key, stimulus, partial_reply, protocol=protocol).decided

    def _shown(self, stimulus: Stimulus) -> dict[str, str]:
        return ANSWERS[self.key](Fields(self.key, stimulus)) if self.kind != "free" else {}

    def _fill(self, template: str, stimulus: Stimulus) -> str:
        fields = Fields(self.key, stimulus)
        options = dict(zip(("first", "second"), self._shown(stimulus), strict=False))
        names = (name for _, name, _, _ in Formatter().parse(template) if name)
        return template.format_map({n: options.get(n) or _field_text(fields, n) for n in names})


def _field_text(fields: Fields, name: str) -> str:
    if name == "prime_ending" and not fields.get(name):
        # A base model reads a finished prime, and these endings suit any dative verb.
        return "to a friend" if fields.text("factor 1").casefold().startswith("po") else "a gift"
    text = fields.text(name)
    return stem(text) if name in ("fragment", "prime_fragment") else text


def _fold(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


_RECORDS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
EXPERIMENTS = {key: ExperimentDesign(key=key, **record) for key, record in _RECORDS.items()}

ALIASES = {alias: key for key, one in EXPERIMENTS.items() for alias in (key, key[1:], one.column)}
"""The key of each experiment, by that key, its number and its leaderboard column."""


def find(name: str) -> ExperimentDesign:
    """Find an experiment by its key, its number or its leaderboard column."""
    return EXPERIMENTS[choose("experiment", name, EXPERIMENTS, ALIASES)]
