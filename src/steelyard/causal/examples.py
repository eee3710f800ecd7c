"""Pairs in a model's tokens, each with its token positions and its label."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from steelyard.causal.causal_model import Setting
from steelyard.causal.engine.plan import PADDING, Places, TokenPair, Tokens
from steelyard.causal.pairs import Pair, blamed_on
from steelyard.causal.sites import ALL
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import SteelyardError, quote
from steelyard.models.decoder import Model


class Target(NamedTuple):
    """What training teaches the model to say."""

    tokens: Tokens
    alternatives: Tokens = ()
    """Where it is a single token, the others that are as right."""


@dataclass(frozen=True, eq=False)
class Example:
    pair: Pair
    tokens: TokenPair
    label: Setting
    """The causal model's run on the base, with the variable taken from the source."""
    target: Target | None = None
    """None stands for the label's text as it is written, which MIB trains on."""


class Tokeniser:
    def __init__(self, model: Model, task: CausalTask) -> None:
        if model.tokenizer is None:
            raise SteelyardError(f"{model.name} has no tokenizer, which the causal track needs.")
        self._model, self._task = model, task
        self.encode = cache(self._encode)

    def prompt(self, setting: Setting) -> Tokens:
        tokens, limit = self.encode(setting["raw_input"]), self._model.decoder.max_length
        if not 0 < len(tokens) <= limit - self._task.new_tokens + 1:
            raise SteelyardError(
                f"a prompt has {len(tokens):,} tokens, and {self._model.name} takes {limit:,} "
                "with the answer"
            )
        return tokens

    def examples(
        self, pairs: Sequence[Pair], variable: str, positions: Collection[str]
    ) -> list[Example]:
        made: list[Example] = []
        pad_token = self._model.tokenizer.eos_token_id or 0
        for pair in pairs:
            with blamed_on(pair):
                base, source = self.prompt(pair.base), self.prompt(pair.source)
                places = {
                    name: _aligned(base, source) if name == ALL else self._places(pair, name)
                    for name in positions
                }
                for name in set(positions) - {ALL}:
                    count = len((made[0].tokens.places if made else places)[name].base)
                    if {len(side) for side in places[name]} != {count}:
                        raise SteelyardError(f"the position {name} should always be {count} tokens")
                label = self._task.causal_model.interchange(pair.base, pair.source, variable)
                if label["raw_output"] is None:
                    raise SteelyardError(f"the rows do not give a value for {variable}")
            made.append(Example(pair, TokenPair(base, source, places, pad_token), label))
        return made

    def _encode(self, text: str) -> Tokens:
        """As in MIB: no chat template, and whichever special tokens the tokenizer adds itself."""
        return tuple(self._model.tokenizer.encode(text, verbose=False))

    def _places(self, pair: Pair, name: str) -> Places:
        def find(setting: Setting) -> Tokens:
            length = len(self.prompt(setting))
            found = self._task.positions[name](self._task.causal_model.run(setting), self.encode)
            inside = all(-length <= index < length for index in found)
            tokens = tuple(int(index) % length for index in found)
            if not inside or not tokens or len(set(tokens)) < len(tokens):
                raise SteelyardError(
                    f"the position {name} gave {quote(found)}, not distinct tokens among {length}"
                )
            return tokens

        return Places(find(pair.base), find(pair.source))


def _aligned(base: Tokens, source: Tokens) -> Places:
    """Every token of the base, against the source's at the same distance from the end.

    A shared beginning is left out: its vectors are the same in both, so a swap changes nothing.
    """
    first, shift = 0, len(source) - len(base)
    if not shift:
        first = next((i for i in range(len(base)) if base[i] != source[i]), len(base) - 1)
    own = range(first, len(base))
    return Places(tuple(own), tuple(max(index + shift, PADDING) for index in own))
