"""Choosing how a user's questions are graded: by a built-in reader, a pattern or their function.

A run's plan names its grader, but a name that was read from a file never runs code. A function's
verdicts are kept in the run's folder instead.
"""

import inspect
import json
import math
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import regex

from steelyard.core.errors import SteelyardError, choose, first_line, quote
from steelyard.core.files import as_path, file_hash, read_bytes
from steelyard.core.hashing import digest
from steelyard.core.plugins import load_reference
from steelyard.core.runs import RESULT
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.answers.wording import is_verbal
from steelyard.robustness.options import OFFICIAL
from steelyard.robustness.questions import Question, QuestionSet

BUILT_IN = ("choice", "math", "text")
VERDICTS = "verdicts.jsonl"
"""The file in a run's folder that keeps what a user's function said of each reply."""

_SPELLINGS = {"maths": "math"}
_MAX_MB = 1024
_PATTERN_SECONDS, _MOST_REPEATS = 5, 10**6
_REFERENCE = re.compile(r".+\.py(?::[^:]*)?|[\w.]+:\w+")
_FUNCTION_NAME = re.compile(r".+:[^:]+@[0-9a-f]{12}")
_OFFERED = ("answer", "aliases", "question", "options", "subject", "id")


def dataset_for(keys: Sequence[str], grader: object = None) -> str:
    """Name the dataset of questions without options: `custom_text` if most keys are words."""
    name = _built_in(grader)
    is_text = name != "math" if name else 2 * sum(map(is_verbal, keys)) > len(keys)
    return "custom_text" if is_text else "custom_math"


def load_grader(grader: object) -> str | None:
    """Check the user's `--grader`, and load it if it is a function. A loaded one passes through."""
    if grader is None or isinstance(grader, GradingFunction):
        return grader
    if isinstance(grader, re.Pattern):
        flags = "".join(letter for letter in "imsx" if grader.flags & getattr(re, letter.upper()))
        grader = f"(?{flags}:{grader.pattern})"
    if callable(grader):
        return GradingFunction.of(grader)
    if not isinstance(grader, str):
        raise SteelyardError(f"A grader is a name, a pattern or a function, not {quote(grader)}.")
    if _REFERENCE.fullmatch(grader):
        return GradingFunction.of(load_reference(grader, "grader"), grader)
    if re.search(r"[\\\[(|*+?{^$]", grader):
        return AnswerPattern(grader).source
    try:
        return choose("grader", grader, BUILT_IN, _SPELLINGS)
    except SteelyardError as error:
        raise SteelyardError(
            f"{error} Or give a function as file.py:name, or a regular expression with a group, "
            "such as 'Answer: (.+)'."
        ) from None


def with_grader(questions: QuestionSet, grader: object) -> QuestionSet:
    """Check that the user's grader suits the questions, and set it. None changes nothing."""
    if (name := load_grader(grader)) is None:
        return questions
    design = questions.design
    if questions.dataset in OFFICIAL:
        raise SteelyardError(
            f"--grader is for your own questions. {design.title} is graded as SCORE defines it."
        )
    if design.has_options and name in ("math", "text"):
        raise SteelyardError(
            f"The grader {name} is for questions without options, and these have options."
        )
    if name == "choice" and not design.has_options:
        for question in questions.questions:
            if question.gold.upper() not in tuple(LETTERS):
                raise SteelyardError(
                    "The grader choice needs options, or a key of letters, but the answer to "
                    f"{quote(question.text or question.id)} is {quote(question.gold)}."
                )
    return replace(questions, grader=name)


def keep_verdicts(questions: QuestionSet, folder: Path) -> QuestionSet:
    """Tie the questions' grading function, if they have one, to the folder of their run."""
    grader = questions.grader
    if not (grader and _FUNCTION_NAME.fullmatch(grader)):
        return questions
    function = grader if isinstance(grader, GradingFunction) else GradingFunction(grader)
    function.keep_in(folder)
    return replace(questions, grader=function)


def grader_name(sets: Iterable[QuestionSet]) -> str | None:
    """Name the grader for a Result's settings. Two runs that were graded alike get one name."""
    return next((str(questions.grader) for questions in sets if questions.grader), None)


def users_grader(questions: QuestionSet) -> "AnswerPattern | GradingFunction | None":
    """Give the user's pattern or function, or None if a built-in reader grades the questions."""
    grader = questions.grader
    if isinstance(grader, GradingFunction):
        return grader
    if grader is None or grader in BUILT_IN:
        return None
    return GradingFunction(grader) if _FUNCTION_NAME.fullmatch(grader) else AnswerPattern(grader)


def _built_in(grader: object) -> str | None:
    with suppress(SteelyardError):
        return choose("grader", str(grader), BUILT_IN, _SPELLINGS)
    return None


class AnswerPattern:
    """A regular expression whose last match holds the answer."""

    def __init__(self, source: str) -> None:
        self.source = source
        # Fixed repeats are written out when a pattern is compiled, and nested ones multiply.
        if math.prod(max(int(n), 1) for n in re.findall(r"\{(\d{1,12})", source)) > _MOST_REPEATS:
            raise SteelyardError(f"The grader {quote(source)} has too many fixed repeats.")
        try:
            # Unlike `re`, this module can stop a search that would take for ever.
            self._pattern = regex.compile(source)
        except (regex.error, RecursionError) as error:
            raise SteelyardError(
                f"The grader {quote(source)} is not a regular expression: {first_line(error)}."
            ) from error

    def span(self, text: str) -> tuple[int, int] | None:
        """Find the group named `answer`, else the first that holds anything, else the match."""
        pattern = self._pattern
        named = pattern.groupindex.get("answer")
        groups = [named] if named else range(1, pattern.groups + 1)
        span = None
        try:
            for found in pattern.finditer(text, timeout=_PATTERN_SECONDS):
                filled = (found.span(g) for g in groups or [0] if (found[g] or "").strip())
                span = next(filled, span)
        except TimeoutError:
            raise SteelyardError(
                f"The grader {quote(self.source)} took over {_PATTERN_SECONDS} seconds on one "
                "reply. Give a simpler pattern to `steelyard robustness rescore --grader`."
            ) from None
        return span


class Verdict(NamedTuple):
    """What a user's function said of one reply. None marks what it left to the built-in rules."""

    answer: str | None
    is_right: bool | None


class GradingFunction(str):
    """The name of a user's function with a hash of its code, such as `grade.py:judge@0a1b2c3d4e5f`.

    It is text, so that a plan stores only the name. One that is made from a stored name has no
    code, and gives only the verdicts that were kept.
    """

    def __init__(self, name: str) -> None:
        self._function: Callable[..., object] | None = None
        self._wanted: list[str] = []
        self._is_a_file = False
        self._file: Path | None = None
        self._verdicts: dict[str, Verdict] = {}

    @classmethod
    def of(cls, function: Callable[..., object], reference: str | None = None) -> Self:
        """Check the function's parameters, and name it by its file or else by its own source."""
        place, _, name = (reference or "").rpartition(":")
        is_a_file = place.endswith(".py")
        code = file_hash(as_path(place)) if is_a_file else _source(function)
        name = name or getattr(function, "__name__", type(function).__name__)
        loaded = cls(f"{Path(place).name or 'python'}:{name}@{digest(code, 12)}")
        loaded._function, loaded._is_a_file = function, is_a_file
        loaded._wanted = _wanted(function, name)
        return loaded

    def keep_in(self, folder: Path) -> None:
        """Add new verdicts to a run's folder, and use those that are there if they can be trusted.

        The hash misses what a function imports, so it is asked afresh once its run has finished.
        """
        self._file = file = folder / VERDICTS
        is_resumed = self._is_a_file and not (folder / RESULT).exists()
        if (self._function is None or is_resumed) and file.is_file() and file.stat().st_size:
            for line in read_bytes(file, limit_mb=_MAX_MB).splitlines():
                with suppress(ValueError, TypeError, RecursionError):  # a line that was cut short
                    key, answer, is_right = json.loads(line)
                    if isinstance(answer, str | None) and isinstance(is_right, bool | None):
                        self._verdicts[key] = Verdict(answer, is_right)

    def verdict(self, reply: str, question: Question) -> Verdict:
        """Give the verdict on a reply. The function is asked once for each different reply."""
        facts = [question.gold, list(question.aliases), question.text, list(question.options)]
        offered = dict(zip(_OFFERED, [*facts, question.subject, question.id], strict=True))
        if (key := digest([self, reply, offered], 24)) not in self._verdicts:
            self._verdicts[key] = self._ask(reply, offered)
            self._append(json.dumps([key, *self._verdicts[key]]))
        return self._verdicts[key]

    def _ask(self, reply: str, offered: dict[str, Any]) -> Verdict:
        name = self.rpartition("@")[0]
        if self._function is None:
            raise SteelyardError(
                f"This run is graded by {quote(name)}, and some of its verdicts are not stored. "
                "A stored run never runs code, so name the function again with --grader."
            )
        about = f"the reply {quote(reply)} to question {quote(offered['id'])}"
        try:
            result = self._function(reply, **{key: offered[key] for key in self._wanted})
        except (Exception, SystemExit) as error:  # a user's function can do anything
            own = traceback.extract_tb(error.__traceback__)[1:]
            lines = [f", line {frame.lineno}" for frame in own if frame.filename == own[0].filename]
            raise SteelyardError(
                f"The grader {name} failed on {about} ({type(error).__name__}{''.join(lines[-1:])}"
                f": {first_line(error)}). No reply is lost."
            ) from error
        match result:
            case None | str():
                return Verdict(result, None)
            case bool() | np.bool_():
                return Verdict(None, bool(result))
            case (str() as answer, bool() | np.bool_() as is_right):
                return Verdict(answer, bool(is_right))
            case (None, False):
                return Verdict(None, None)
        raise SteelyardError(
            f"The grader {name} returned {quote(result)} for {about}. It should return the answer "
            "as text, True or False, the two as a pair, or None if the reply has no answer."
        )

    def _append(self, line: str) -> None:
        if self._file is None:
            return
        try:
            with self._file.open("a", encoding="utf-8") as file:
                file.write(f"\n{line}")  # first, in case the line before was cut short
        except OSError as error:
            raise SteelyardError(f"Cannot write {self._file}: {error.strerror}.") from error


def _source(function: Callable[..., object]) -> str:
    """Give the code of a function, or of the one in a `partial`, or of a callable's class."""
    for holder in (getattr(function, "func", function), type(function)):
        with suppress(OSError, TypeError):
            return inspect.getsource(holder)
    return ""


def _wanted(function: Callable[..., object], name: str) -> list[str]:
    """List what the function asks for by name, after the reply."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return []
    _, *others = signature.parameters.values() or [None]
    takes_all = any(other and other.kind is other.VAR_KEYWORD for other in others)
    wanted = [key for key in _OFFERED if takes_all or key in list(signature.parameters)[1:]]
    try:
        signature.bind("", **dict.fromkeys(wanted))
    except TypeError:
        raise SteelyardError(
            f"The grader {name}{signature} should take the reply first, and then any of these by "
            f"name: {', '.join(_OFFERED)}."
        ) from None
    if inspect.iscoroutinefunction(function):
        raise SteelyardError(f"The grader {name} should be a plain function, not an async one.")
    return wanted
