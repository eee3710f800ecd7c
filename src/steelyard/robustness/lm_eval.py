"""The samples files under a folder, and what lm-eval recorded of the run behind each."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from steelyard.core.errors import SteelyardError, first_line, quote
from steelyard.core.files import read_json
from steelyard.core.progress import Advance
from steelyard.models.generation import thinking
from steelyard.robustness.answers import maths, upstream
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.marks import ReplyText, Responses
from steelyard.robustness.options import MAX_NEW_TOKENS, TASKS, choose_tasks
from steelyard.robustness.questions import Question, QuestionSet, whole_number
from steelyard.robustness.variants import Template, Variant

MAX_MB = 256

_NAME = re.compile(
    r"samples_(?:score_)?(?P<task>prompt|option_order|non_greedy)_robustness_"
    r"(?P<dataset>mmlu_pro|agieval|math)(?:_(?P<subset>[a-z_]+))?(?:_(?P<stamp>\d[\dT.:-]+))?\.jsonl"
)
_SUBSETS = {
    "counting_and_prob": "counting_and_probability",
    "num_theory": "number_theory",
    "precalc": "precalculus",
}


@dataclass(frozen=True)
class SamplesFile:
    path: Path
    dataset: str
    subset: str
    task: str
    stamp: str
    run: Mapping[str, Any]
    """The results file with the same stamp; empty if it is gone."""

    @property
    def config(self) -> Mapping[str, Any]:
        config = self.run.get("config")
        return config if isinstance(config, dict) else {}

    @property
    def model(self) -> str | None:
        folder = self.path.parent.name
        name = self.run.get("model_name") or ("__" in folder and folder.replace("__", "/"))
        return str(name) if name else None

    @property
    def drops_thinking(self) -> bool:
        """Whether lm-eval was told to keep only what follows the end of thinking."""
        return "think_end_token" in str(self.config.get("model_args"))

    @property
    def seed(self) -> str:
        """Which of the non-greedy runs this is. A samples file itself does not say."""
        if self.task != "non_greedy":
            return ""
        named = (re.fullmatch(r"seed[_-]?(\d+)", p.name) for p in self.path.absolute().parents[:2])
        recorded = self.config.get("random_seed", self.stamp)
        return next((match[1] for match in named if match), str(recorded))


def samples_files(path: Path) -> tuple[list[SamplesFile], list[str]]:
    """Of a task that was run twice, the later file, with a note that says so."""
    run_of = cache(_run)
    found = [
        SamplesFile(
            file,
            name["dataset"],
            _SUBSETS.get(name["subset"], name["subset"] or ""),
            choose_tasks(name["task"])[0],
            name["stamp"] or "",
            run_of(file.with_name(f"results_{name['stamp']}.json")),
        )
        for file in (sorted(path.rglob("samples_*.jsonl")) if path.is_dir() else [path])
        if (name := _NAME.fullmatch(file.name))
    ]
    if not found:
        has_results = path.is_dir() and any(path.rglob("results_*.json"))
        raise SteelyardError(
            f"{path} holds neither a run of `steelyard robustness run` nor lm-eval's samples files "
            f"of a SCORE task.{' lm-eval writes them only with --log_samples.' * has_results}"
        )
    if len(models := sorted({file.model for file in found if file.model})) > 1:
        raise SteelyardError(
            f"{path} holds the output of several models ({', '.join(models)}). "
            "Name the folder of one."
        )
    latest = {
        (file.dataset, file.subset, file.task, file.seed): file
        for file in sorted(found, key=lambda file: file.stamp)
    }
    kept = {file.path for file in latest.values()}
    older = [file.path for file in found if file.path not in kept]
    notes = [
        f"{len(older):,} samples files are left out, since the same task was run again later with "
        f"the same seed. The first is {first}."
        for first in older[:1]
    ]
    return list(latest.values()), notes


def _run(path: Path) -> Mapping[str, Any]:
    record = read_json(path, limit_mb=MAX_MB) if path.is_file() else {}
    return record if isinstance(record, dict) else {}


_Doc = Mapping[str, Any]
T = TypeVar("T")


class Samples:
    """Collects files line by line, since one can be gigabytes of repeated questions."""

    def __init__(self, dataset: str) -> None:
        self._dataset = dataset
        self._questions: dict[str, Question] = {}
        self._variants: dict[tuple[str, str], Variant] = {}
        self._replies: dict[tuple[str, str], dict[str, ReplyText]] = {}
        self.decoding: dict[str, Mapping[str, Any]] = {}
        """lm-eval's settings, by task."""

    def add(self, file: SamplesFile, advance: Advance) -> None:
        seed = file.seed
        for number, line in _lines(file, advance):
            where = f"{file.path}, line {number}"
            try:
                self._add(json.loads(line), file, seed)
            except KeyError as error:
                raise SteelyardError(f"{where}: the field {error} is missing.") from error
            except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
                raise SteelyardError(f"{where}: not valid JSON. Was the file cut short?") from error
            except (TypeError, ValueError, IndexError, AttributeError) as error:
                raise SteelyardError(f"{where}: {first_line(error).rstrip('.')}.") from error

    def responses(self) -> Responses:
        order = sorted(self._variants, key=lambda k: (list(TASKS).index(k[0]), len(k[1]), k[1]))
        rows = [[self._replies[key].get(name) for key in order] for name in self._questions]
        if self._opens_thinking([r.under("upstream").text for row in rows for r in row if r]):
            rows = [[reply and _begun_in_thinking(reply) for reply in row] for row in rows]
        return Responses(
            QuestionSet.whole(self._dataset, list(self._questions.values())),
            [self._variants[key] for key in order],
            rows,
        )

    def _opens_thinking(self, texts: Sequence[str]) -> bool:
        """A chat API's template is not recorded, but the replies show whether it opened thinking.

        Either most close it, or some do and all the rest are long enough to have been cut off.
        """
        n_closing = sum(map(thinking.begins_in_thinking, texts))
        if 2 * n_closing > len(texts):
            return True
        limits = (settings.get("max_gen_toks") for settings in self.decoding.values())
        limit = min((n for n in limits if isinstance(n, int)), default=MAX_NEW_TOKENS)
        return 10 * n_closing > len(texts) and all(
            len(text) >= limit or thinking.last_mark(text) for text in texts
        )

    def _add(self, sample: _Doc, file: SamplesFile, seed: str) -> None:
        doc = sample["doc"]
        name = f"{file.subset}/{doc['question_id']}".removeprefix("/")
        if name not in self._questions:
            read = _problem if self._dataset == "math" else _choice_question
            self._questions[name] = read(doc, name, file.subset)
        elif self._questions[name].text != doc["question"]:
            raise SteelyardError(f"question {name} is not the same as in the other files")
        label = seed or str(doc["prompt_id" if file.task == "prompt" else "always_same_option"])
        if (key := (file.task, label)) not in self._variants:
            if file.task == "choice_order" and label not in tuple(LETTERS):
                raise SteelyardError(f"'always_same_option' should be a letter, not {quote(label)}")
            template = Template(str(doc["prompt"]), str(doc.get("options_format") or ""))
            self._variants[key], self._replies[key] = Variant(*key, template), {}
            self.decoding[file.task] = _argument(sample, "arg_1", dict) or {}
        mark = thinking.last_mark(text := _text(sample["resps"]))
        reply = ReplyText(text, True if mark and not mark.closes else None)
        if not file.drops_thinking and thinking.opens_thinking(
            _argument(sample, "arg_0", str) or ""
        ):
            reply = _begun_in_thinking(reply)
        self._replies[key][name] = reply


def _lines(file: SamplesFile, advance: Advance) -> Iterator[tuple[int, bytes]]:
    try:
        # As bytes, which split at newlines alone. The text holds other line separators unescaped.
        with file.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                advance(len(line))
                if not line.isspace():
                    yield number, line
    except OSError as error:
        raise SteelyardError(f"Cannot read {file.path}: {error.strerror}.") from error


def _text(responses: Any) -> str:
    while isinstance(responses, list) and responses:
        responses = responses[0]
    if not isinstance(responses, str | None):
        raise SteelyardError(f"'resps' should hold the response, not {quote(responses)}")
    return responses or ""


def _begun_in_thinking(reply: ReplyText) -> ReplyText:
    """With no mark, it was cut off while thinking."""
    if not reply.text or thinking.last_mark(reply.text):
        return reply
    return ReplyText("", True, reply._replace(cut_off=True))


def _argument(sample: _Doc, name: str, kind: type[T]) -> T | None:
    """Of the request: `arg_0` is its prompt, and `arg_1` its settings."""
    found: Any = sample
    for key in ("arguments", "gen_args_0", name):
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, kind) else None


def _choice_question(doc: _Doc, name: str, subset: str) -> Question:
    """As it stood before any exchange."""
    options = list(map(str, doc["options"]))
    shown = _index(doc, "answer_index", options)
    gold = _index(doc, "original_answer_index", options) if "always_same_option" in doc else shown
    options[shown], options[gold] = options[gold], options[shown]
    category = "" if subset else str(doc["category"])
    letter = LETTERS[gold]
    text = str(doc["question"])
    return Question(name, subset or category, text, letter, letter, tuple(options), category)


def _index(doc: _Doc, field: str, options: Sequence[str]) -> int:
    index = whole_number(doc[field])
    if index is None or index >= len(options):
        raise SteelyardError(f"{field!r} is {quote(doc[field])}, with {len(options)} options")
    return index


def _problem(doc: _Doc, name: str, subset: str) -> Question:
    text, solution, answer = (str(doc[field]) for field in ("question", "solution", "answer"))
    # Where lm-eval's answer is not the solution's own, it came from upstream's list of fixes.
    is_fixed = upstream.math_gold(solution, text) != answer
    fixes = [{"problem": text, "answer": answer}] if is_fixed else []
    return Question(name, subset, text, maths.math_gold(solution, text, fixes), answer)
