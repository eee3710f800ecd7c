"""Finds the completion of each dative fragment in a reply, and codes it (E5)."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from steelyard.humanlike.coding.datives import structure
from steelyard.humanlike.coding.lexicon import DATIVE_VERBS
from steelyard.humanlike.coding.reading import OTHER, Reading
from steelyard.humanlike.coding.stimulus import Fields, stem
from steelyard.humanlike.coding.text import ELLIPSIS, Sentence, clean, sentences, words

_ARTICLES = ("the", "a", "an")
_LABEL = re.compile(
    r"\A[\s#-]*(?:\(?\d[.):](?!\d)|"
    r"[^:]{0,60}\b(?:here|answer|completion|continuation|fragment|response|sentence)\b[^:]{0,30}:)?",
    re.I,
)
_COPULA = re.compile(r"\b(?:is|are|was|were|seems?)\b")  # of a remark, not of a completion
_PREAMBLE = re.compile(
    r"(?:sure|ok|okay|certainly|of course|alright|here|sorry|i|i'm|i'd|as an ai)\b|.*:$", re.I
)


class Structures(NamedTuple):
    prime: str
    target: str
    decided: bool
    """Whether the target's code stands."""


class _Fragment:
    def __init__(self, text: str, verb: str) -> None:
        said = words(clean(stem(text))) or [text]
        at = _verb_index(said, verb.casefold())
        self.verb, self._object = said[at], said[at + 1 :]
        self._whole = _phrase(said)
        self._from_verb = _phrase(said[at:])

    def completion(self, sentence: str, *, loosely: bool) -> str | None:
        """What follows the fragment, if the sentence repeats it: whole, or from the verb on."""
        *before, after = self._whole.split(sentence)
        if not before and loosely:
            *before, after = self._from_verb.split(sentence, maxsplit=1)
            if before and len(words(before[0])) > 4:
                return None
        return after if before else None

    def code(self, completion: str) -> str:
        return structure(completion.lstrip(f" :-{ELLIPSIS}"), self._object)


_fragment = lru_cache(maxsize=4096)(_Fragment)


def read_structure(fields: Fields, reply: str) -> Reading:
    """The structure of the target, or whether it matches the prime's if `measure` is "match"."""
    trial = read_trial(fields, reply)
    if fields.get("measure").casefold() != "match":
        return Reading(trial.target, trial.decided)
    if not fields.get("prime_fragment"):
        raise fields.missing("prime_fragment")
    return Reading(match_code(trial.prime, trial.target), trial.decided and trial.prime != OTHER)


def match_code(prime: str, target: str) -> str:
    """Upstream's code for a priming trial: whether both completions have the same structure."""
    return "1" if prime == target else "0"


def read_trial(fields: Fields, reply: str) -> Structures:
    target = _fragment(fields.text("fragment"), fields.get("verb"))
    prime = _fragment(text, "") if (text := fields.get("prime_fragment")) else None
    loosely = prime is None or prime.verb != target.verb
    prime_code: str | None = None
    bare: list[str] = []  # completions that do not repeat their fragment
    candidates = _candidates(reply)
    for sentence, finished in candidates:
        of_prime = prime.completion(sentence, loosely=loosely) if prime else None
        of_target = target.completion(sentence, loosely=loosely)
        if prime and prime_code is None and of_prime and words(of_prime):
            prime_code = prime.code(of_prime)
        if of_target and words(of_target):
            if prime and prime_code is None:
                later = (prime.completion(text, loosely=loosely) for text, _ in candidates)
                prime_code = prime.code(bare[0] if bare else next(filter(None, later), ""))
                finished &= bool(bare)
            return Structures(prime_code or OTHER, target.code(of_target), finished)
        if of_prime is not None or of_target is not None or _PREAMBLE.match(sentence):
            continue
        continues = not sentence[0].isupper()
        if prime and prime_code is None and bare and continues:
            return Structures(prime.code(bare[0]), target.code(sentence), finished)
        # On its own, the completion of a prime lacks one of a target's two arguments.
        awaits_target = prime and prime_code is None and target.code(sentence) == OTHER
        if continues and not awaits_target:
            return Structures(prime_code or OTHER, target.code(sentence), finished)
        if len(bare) == 1 and not bare[0][0].isupper():
            return Structures(prime_code or OTHER, OTHER, finished)
        if continues or not _COPULA.search(sentence):
            bare.append(sentence)
    if prime and prime_code is None and len(bare) > 1:
        return Structures(prime.code(bare[0]), target.code(bare[1]), False)
    return Structures(prime_code or OTHER, target.code(bare[0]) if bare else OTHER, False)


def _candidates(reply: str) -> Iterator[Sentence]:
    for text, finished in sentences(clean(reply)):
        if words(text := _LABEL.sub("", text).strip()):
            yield Sentence(text, finished)


def _verb_index(said: list[str], verb: str) -> int:
    """Past the first word, which belongs to the subject; the last word if nothing else fits."""
    for verbs in ({verb}, DATIVE_VERBS):
        for index in range(1, len(said)):
            if said[index] in verbs and said[index - 1] not in _ARTICLES:
                return index
    article = next((at for at in range(2, len(said)) if said[at] in _ARTICLES), len(said))
    return article - 1


def _phrase(said: list[str]) -> re.Pattern[str]:
    spelled = f"[ ,{ELLIPSIS}]{{1,4}}".join(map(re.escape, said))
    return re.compile(rf"\b{spelled}\b", re.I)
