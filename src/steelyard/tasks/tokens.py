"""Tokenising pairs for one model, and dropping those that cannot be patched or scored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, NotRequired

from typing_extensions import TypedDict

from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.hashing import digest
from steelyard.tasks.pairs import Dropped, Pair, Pairs, explain_drops

if TYPE_CHECKING:
    from steelyard.models.decoder import Model

_ADVICE = {
    Dropped.MULTI_TOKEN_ANSWER: "MIB scores only numbers that are one token, so this task needs "
    "a tokenizer that keeps whole numbers together, such as Llama 3's or GPT-2's.",
    Dropped.UNEQUAL_ANSWER_LENGTH: "Try a --counterfactual that keeps the labels, such as "
    "answerPosition.",
    Dropped.SAME_FIRST_TOKEN: "Move what the answers share to the end of both prompts.",
}

_ENOUGH_IDS = 20  # distinct answers, to judge whether their ids are another tokenizer's

_Encode = Callable[[str], list[int]]


class TokenPair(NamedTuple):
    """A pair as token ids, with each answer cut to its first token."""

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


class UsedPairs(TypedDict):
    """How many pairs were scored and dropped. A redacted Result leaves out the optional keys."""

    total: int
    kept: int
    dropped: NotRequired[int]
    dropped_by_reason: NotRequired[dict[str, int]]
    dropped_indices: NotRequired[dict[str, list[int]]]
    hash_order: NotRequired[list[int]]
    keys: NotRequired[list[str]]


@dataclass(frozen=True)
class TokenPairs:
    """The pairs that one model's tokenizer leaves usable, and an account of the others."""

    kept: list[TokenPair]
    dropped: dict[str, list[int]]
    """For each reason, the indices of the rows that it removed."""
    warnings: list[str]
    keys: list[str]
    """A hash of each kept pair's prompts, which is the same under every tokenizer."""

    @property
    def hash(self) -> str:
        """A hash of the tokens that are scored, whatever the order of the pairs."""
        return digest(sorted(pair[:4] for pair in self.kept), 64)

    def counts(self) -> UsedPairs:
        """Return the account of kept and dropped pairs that a Result stores."""
        dropped = sum(map(len, self.dropped.values()))
        return {
            "total": len(self.kept) + dropped,
            "kept": len(self.kept),
            "dropped": dropped,
            "dropped_by_reason": {reason: len(rows) for reason, rows in self.dropped.items()},
            "dropped_indices": self.dropped,
            # Two runs with one hash may list the pairs differently; this lines their values up.
            "hash_order": sorted(range(len(self.kept)), key=lambda index: self.kept[index][:4]),
            "keys": self.keys,
        }


def tokenise(model: "Model", pairs: Pairs, protocol: str = "corrected") -> TokenPairs:
    """Tokenise pairs, replacing each dropped one from the reserve, and warn of what was dropped."""
    if not pairs:
        raise SteelyardError("There are no pairs to run.")
    _refuse_foreign_ids(model, pairs)
    kept: list[TokenPair] = []
    dropped: dict[Dropped, list[int]] = {}
    keys, n_cut = [], 0
    alone = cache(model.encode)  # the same few names and labels come again and again
    candidates = iter((*pairs.items, *pairs.reserve))
    for index in range(len(pairs.items) + len(pairs.reserve) + len(pairs.dropped)):
        if pairs.reserve and len(kept) == len(pairs):
            break
        reason = pairs.dropped.get(index)
        if reason is None:
            pair = next(candidates)
            reason = _ruled_out(pair, alone)
        if reason is None:
            tokens, is_cut = _encode(model, pair, alone, pair.where or f"Pair {index}")
            if len(tokens.clean) != len(tokens.counterfactual):
                reason = Dropped.UNEQUAL_LENGTH
            elif protocol == "corrected" and _is_false_tie(pair, tokens):
                reason = Dropped.SAME_FIRST_TOKEN
        if reason is None:
            kept.append(tokens)
            keys.append(digest([pair.clean, pair.counterfactual], 12))
            n_cut += is_cut
        else:
            dropped.setdefault(reason, []).append(index)

    notes = _review(kept, {reason: len(rows) for reason, rows in dropped.items()}, model.name)
    if n_cut:
        notes.append(
            f"In {n_cut} of the pairs an answer has several tokens; only its first is scored."
        )
    by_name = {reason.name.lower(): rows for reason, rows in dropped.items()}
    return TokenPairs(kept, by_name, [*pairs.warnings, *map(warn, notes)], keys)


def _refuse_foreign_ids(model: "Model", pairs: Pairs) -> None:
    """Refuse answer ids after text prompts if they seem to come from another tokenizer."""
    answers = {
        answer: pair.where or "A pair"
        for pair in (*pairs.items, *pairs.reserve)
        if isinstance(pair.clean, str) and pair.clean[-1:].isalpha()
        for answer in (pair.correct, pair.incorrect)
        if not isinstance(answer, str)
    }
    if not answers:
        return
    advice = "The ids seem to be another tokenizer's. Give the answers as text, or use that model"
    for answer, where in answers.items():
        if not 0 <= answer < len(model.decoder.embedding):
            raise SteelyardError(f"{where}: {model.name} has no token id {answer}. {advice}.")
    # After a word a task's answers are all words or all endings. Random tokens are a mixture.
    word = model.encode("a")
    texts = [model.tokenizer.decode([*word, answer]).lstrip()[1:] for answer in answers]
    endings = [text for text in texts if text[:1].isalpha()]
    if len(texts) >= _ENOUGH_IDS and 0.1 < len(endings) / len(texts) < 0.9:
        raise SteelyardError(
            f"In the tokens of {model.name}, {len(endings)} of the {len(texts)} answers are pieces "
            f"of words, such as {quote(endings[0])}. {advice}."
        )


def _is_false_tie(pair: Pair, tokens: TokenPair) -> bool:
    """Whether two different answers would score 0. MIB's own tasks keep MIB's filters."""
    is_mibs = pair.alike or pair.labels
    return tokens.correct == tokens.incorrect and pair.correct != pair.incorrect and not is_mibs


def _review(kept: list[TokenPair], dropped: dict[Dropped, int], model: str) -> list[str]:
    """Refuse pairs on which nothing can be measured; otherwise return warnings about them."""
    reasons = f"{explain_drops(dropped)}." + "".join(
        f" {advice}" for reason, advice in _ADVICE.items() if dropped.get(reason, 0) > len(kept)
    )
    n_dropped, n_tied = sum(dropped.values()), sum(p.correct == p.incorrect for p in kept)
    if not kept:
        raise SteelyardError(f"No pair is usable in the tokens of {model}: {reasons}")
    if n_tied == len(kept):
        raise SteelyardError("In every pair both answers begin with the same token.")
    if all(pair.clean == pair.counterfactual for pair in kept):
        raise SteelyardError(
            "Every counterfactual equals its prompt, so there is nothing to patch."
        )
    notes = (
        (n_dropped, f"Dropped {n_dropped} of {len(kept) + n_dropped} pairs: {reasons}"),
        (n_tied, f"In {n_tied} of the pairs both answers begin with the same token and score 0."),
    )
    return [text for n, text in notes if n]


def _ruled_out(pair: Pair, alone: _Encode) -> Dropped | None:
    """Apply MIB's filters, which look only at names and answers."""
    if len({len(alone(text)) for text in pair.alike}) > 1:
        return Dropped.UNEQUAL_NAME_LENGTH
    if pair.labels is None:
        return None
    lengths = {len(alone(a)) if isinstance(a, str) else 1 for a in (pair.correct, pair.incorrect)}
    if pair.labels == "single_token" and max(lengths) > 1:
        return Dropped.MULTI_TOKEN_ANSWER
    return Dropped.UNEQUAL_ANSWER_LENGTH if len(lengths) > 1 else None


def _encode(model: "Model", pair: Pair, alone: _Encode, where: str) -> tuple[TokenPair, bool]:
    """Return the pair's tokens, and whether an answer was cut to its first token."""
    clean, counterfactual = (
        model.encode_prompt(prompt) if isinstance(prompt, str) else list(prompt)
        for prompt in (pair.clean, pair.counterfactual)
    )

    def answer(value: str | int) -> list[int]:
        if not isinstance(value, str):
            return [value]
        if pair.labels or not isinstance(pair.clean, str):
            return alone(value)
        # After its prompt, since some tokenizers put a space before any text that stands alone.
        whole = model.encode_prompt(pair.clean + value)
        return whole[len(clean) :] if whole[: len(clean)] == clean else alone(value)

    correct, incorrect, *rivals = map(answer, (pair.correct, pair.incorrect, *pair.rivals))
    # Some tokenizers make a token of the space before a number. The choice comes after it.
    is_shared = min(len(correct), len(incorrect)) > 1 and correct[0] == incorrect[0]
    if is_shared and not pair.labels and not model.tokenizer.decode(correct[:1]).strip():
        space = correct[:1]
        clean, counterfactual = clean + space, counterfactual + space
        correct, incorrect = correct[1:], incorrect[1:]
        rivals = [rival[1:] for rival in rivals if rival[:1] == space]
    for name, tokens in zip(
        TokenPair._fields[:4], (clean, counterfactual, correct, incorrect), strict=True
    ):
        _check(model, tokens, f"{where}: {name!r}")

    # The first digit of 12 is no wrong answer to a question whose answer is 2.
    rivals = [rival for rival in rivals if len(rival) == 1 or pair.labels != "single_token"]
    firsts = dict.fromkeys(rival[0] for rival in rivals if rival and rival[0] != correct[0])
    encoded = TokenPair(tuple(clean), tuple(counterfactual), correct[0], incorrect[0], (*firsts,))
    return encoded, max(len(correct), len(incorrect)) > 1


def _check(model: "Model", tokens: list[int], what: str) -> None:
    vocabulary, max_length = len(model.decoder.embedding), model.decoder.max_length
    if not tokens:
        raise SteelyardError(f"{what} has no tokens.")
    if len(tokens) > max_length:
        raise SteelyardError(
            f"{what} has {len(tokens):,} tokens, and {model.name} takes at most {max_length:,}."
        )
    if unknown := [token for token in tokens if not 0 <= token < vocabulary]:
        raise SteelyardError(
            f"{what} has the token id {unknown[0]}, and {model.name} has ids 0 to {vocabulary - 1}."
        )
