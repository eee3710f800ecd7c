"""Pairs in one model's tokens, less those that cannot be patched."""

import hashlib
import json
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
}


class TokenPair(NamedTuple):
    clean: tuple[int, ...]
    counterfactual: tuple[int, ...]
    correct: int
    incorrect: int
    rivals: tuple[int, ...] = ()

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
    n_cut = 0
    n_tokens = cache(
        lambda text: len(model.encode(text))
    )  # the same few names come again and again
    for index, pair in enumerate((*pairs.items, *pairs.reserve)):
        if len(kept) == len(pairs):
            break
        clean, counterfactual, correct, incorrect = _encode(
            model, pair, pair.where or f"Pair {index}"
        )
        if len(set(map(n_tokens, pair.alike))) > 1:
            dropped.setdefault("unequal_name_length", []).append(index)
        elif len(clean) != len(counterfactual):
            dropped.setdefault("unequal_length", []).append(index)
        else:
            kept.append(TokenPair(tuple(clean), tuple(counterfactual), correct[0], incorrect[0]))
            n_cut += len(correct) > 1 or len(incorrect) > 1

    reasons = "; ".join(f"in {len(rows)}, {_REASONS[reason]}" for reason, rows in dropped.items())
    n_tied = sum(pair.correct == pair.incorrect for pair in kept)
    if not kept:
        raise SteelyardError(f"No pair is usable in the tokens of {model.name}: {reasons}.")
    if n_tied == len(kept):
        raise SteelyardError("In every pair both answers begin with the same token.")
    if all(pair.clean == pair.counterfactual for pair in kept):
        raise SteelyardError(
            "Every counterfactual equals its prompt, so there is nothing to patch."
        )
    n_dropped = sum(map(len, dropped.values()))
    notes = (
        (n_dropped, f"Dropped {n_dropped} of {len(kept) + n_dropped} pairs: {reasons}."),
        (n_cut, f"In {n_cut} of the pairs an answer has several tokens; only its first is scored."),
        (n_tied, f"In {n_tied} of the pairs both answers begin with the same token and score 0."),
    )
    return TokenPairs(kept, dropped, [*pairs.warnings, *(warn(text) for n, text in notes if n)])


def _encode(model: "Model", pair: Pair, where: str) -> list[list[int]]:
    """The tokens of the two prompts and of the two answers."""
    clean, counterfactual = (
        model.encode_prompt(prompt) if isinstance(prompt, str) else list(prompt)
        for prompt in (pair.clean, pair.counterfactual)
    )

    def answer(value: str | int) -> list[int]:
        if not isinstance(value, str):
            return [value]
        # After its prompt, since some tokenizers put a space before any text that stands alone.
        whole = model.encode_prompt(pair.clean + value) if isinstance(pair.clean, str) else []
        return whole[len(clean) :] if whole[: len(clean)] == clean else model.encode(value)

    correct, incorrect = answer(pair.correct), answer(pair.incorrect)
    # Some tokenizers make a token of the space before a number. The choice comes after it.
    is_shared = min(len(correct), len(incorrect)) > 1 and correct[0] == incorrect[0]
    if is_shared and not model.tokenizer.decode(correct[:1]).strip():
        clean.append(correct.pop(0))
        counterfactual.append(incorrect.pop(0))

    vocabulary, max_length = len(model.decoder.embedding), model.decoder.max_length
    parts = [clean, counterfactual, correct, incorrect]
    for name, tokens in zip(TokenPair._fields[:4], parts, strict=True):
        if not tokens:
            raise SteelyardError(f"{where}: {name!r} has no tokens.")
        if len(tokens) > max_length:
            raise SteelyardError(
                f"{where}: {name!r} has {len(tokens):,} tokens, and {model.name} takes at most "
                f"{max_length:,}."
            )
        if unknown := [token for token in tokens if not 0 <= token < vocabulary]:
            raise SteelyardError(
                f"{where}: {name!r} has the token id {unknown[0]}, and {model.name} has ids 0 to "
                f"{vocabulary - 1}."
            )
    return parts
