"""Pairs in one model's tokens, less those that cannot be patched."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from steelyard.core.errors import SteelyardError, warn
from steelyard.tasks.pairs import Pair, Pairs

if TYPE_CHECKING:
    from steelyard.models.model import Model

_REASONS = {
    "unequal_length": "the two prompts differ in length",
    "unequal_name_length": "the names differ in length",
    "same_answer_token": "both answers begin with the same token",
}


class TokenPair(NamedTuple):
    clean: tuple[int, ...]
    counterfactual: tuple[int, ...]
    correct: int
    incorrect: int

    @property
    def start(self) -> int:
        """The first position that patching can change, or the last one if there is none."""
        tokens = enumerate(zip(self.clean, self.counterfactual, strict=True))
        return next((i for i, (a, b) in tokens if a != b), len(self.clean) - 1)


@dataclass(frozen=True)
class TokenPairs:
    kept: list[TokenPair]
    dropped: dict[str, list[int]]
    """For each reason, the indices of the pairs that it removed."""
    warnings: list[str]

    @property
    def hash(self) -> str:
        return hashlib.sha256(json.dumps(sorted(self.kept)).encode()).hexdigest()

    def counts(self) -> dict[str, Any]:
        dropped = sum(map(len, self.dropped.values()))
        return {
            "total": len(self.kept) + dropped,
            "kept": len(self.kept),
            "dropped": dropped,
            "dropped_by_reason": {reason: len(rows) for reason, rows in self.dropped.items()},
            "dropped_indices": self.dropped,
        }


def tokenise(model: "Model", pairs: Pairs) -> TokenPairs:
    if not pairs:
        raise SteelyardError("There are no pairs to run.")
    kept: list[TokenPair] = []
    dropped: dict[str, list[int]] = {}
    encode = cache(model.encode)  # the same few names and answers come again and again
    for index, pair in enumerate((*pairs.items, *pairs.reserve)):
        if len(kept) == len(pairs):
            break
        tokens = _encode(model, encode, pair, pair.where or f"Pair {index}")
        if len({len(encode(text)) for text in pair.alike}) > 1:
            dropped.setdefault("unequal_name_length", []).append(index)
        elif len(tokens.clean) != len(tokens.counterfactual):
            dropped.setdefault("unequal_length", []).append(index)
        elif tokens.correct == tokens.incorrect:
            dropped.setdefault("same_answer_token", []).append(index)
        else:
            kept.append(tokens)

    reasons = "; ".join(f"in {len(rows)}, {_REASONS[reason]}" for reason, rows in dropped.items())
    if not kept:
        raise SteelyardError(f"No pair is usable in the tokens of {model.name}: {reasons}.")
    if all(pair.clean == pair.counterfactual for pair in kept):
        raise SteelyardError(
            "Every counterfactual equals its prompt, so there is nothing to patch."
        )
    result = TokenPairs(kept, dropped, list(pairs.warnings))
    if dropped:
        note = "Dropped {dropped} of {total} pairs".format_map(result.counts())
        result.warnings.append(warn(f"{note}: {reasons}."))
    return result


def _encode(
    model: "Model", encode: Callable[[str], list[int]], pair: Pair, where: str
) -> TokenPair:
    vocabulary, max_length = len(model.decoder.embedding), model.decoder.max_length

    def checked(name: str, tokens: Sequence[int]) -> tuple[int, ...]:
        if not tokens:
            raise SteelyardError(f"{where}: {name!r} has no tokens.")
        if len(tokens) > max_length:
            raise SteelyardError(
                f"{where}: {name!r} has {len(tokens):,} tokens, and {model.name} takes at most "
                f"{max_length:,}."
            )
        for token in tokens:
            if not 0 <= token < vocabulary:
                raise SteelyardError(
                    f"{where}: {name!r} has the token id {token}, and {model.name} has ids 0 to "
                    f"{vocabulary - 1}."
                )
        return tuple(tokens)

    def prompt(name: str, value: str | Sequence[int]) -> tuple[int, ...]:
        return checked(name, model.encode_prompt(value) if isinstance(value, str) else value)

    def answer(name: str, value: str | int) -> int:
        return checked(name, encode(value) if isinstance(value, str) else [value])[0]

    return TokenPair(
        prompt("clean", pair.clean),
        prompt("counterfactual", pair.counterfactual),
        answer("correct", pair.correct),
        answer("incorrect", pair.incorrect),
    )
