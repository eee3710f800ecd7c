"""Scoring the files that lm-eval's SCORE tasks write with --log_samples."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from steelyard.core.errors import SteelyardError, first_line, quote
from steelyard.core.files import read_json
from steelyard.core.options import ProtocolName
from steelyard.core.progress import Advance, track
from steelyard.core.result import Provenance
from steelyard.models.generation import thinking
from steelyard.robustness.answers import maths, upstream
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.marks import ReplyText, Responses
from steelyard.robustness.options import MAX_NEW_TOKENS, OFFICIAL, TASKS, TEMPERATURE, choose_task
from steelyard.robustness.questions import Question, QuestionSet, whole_number
from steelyard.robustness.results import RobustnessScores
from steelyard.robustness.scoring import ONE_SAMPLE, score_responses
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
    """One samples file, and what lm-eval recorded of the run that wrote it."""

    path: Path
    dataset: str
    subset: str
    task: str
    stamp: str
    run: Mapping[str, Any]
    """The results file with the same stamp; empty if it is gone."""

    @property
    def config(self) -> Mapping[str, Any]:
        """The run's configuration, if its results file has one."""
        config = self.run.get("config")
        return config if isinstance(config, dict) else {}

    @property
    def model(self) -> str | None:
        """The model's name, from the results file or else from the folder's name."""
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


def score_lm_eval(
    path: Path, protocol: ProtocolName, seed: int, progress: bool
) -> RobustnessScores:
    """Score one model's samples files, however deep under `path` they lie."""
    files, notes = _samples_files(path)
    samples = {name: _DatasetSamples(name) for name in OFFICIAL}
    with track("Reading", sum(f.path.stat().st_size for f in files), show=progress) as advance:
        for file in files:
            samples[file.dataset].add(file, advance)
    per_dataset = [found for one in samples.values() if (found := one.responses()).replies]
    decoding = [(task, s) for one in samples.values() for task, s in one.decoding.items()]
    budgets = (settings.get("max_gen_toks", MAX_NEW_TOKENS) for _, settings in decoding)
    temperatures = (s.get("temperature", TEMPERATURE) for t, s in decoding if t == "non_greedy")
    templates = [bool(f.run["chat_template"]) for f in files if "chat_template" in f.run]
    # A chat API applies a template of its own, which lm-eval cannot record.
    is_chat_api = any("chat" in str(file.config.get("model")) for file in files)
    is_whole = all(len(r.replies) == sum(r.questions.design.sizes.values()) for r in per_dataset)

    def recorded(name: str) -> str:
        values = (file.config.get(name) or file.run.get(name) for file in files)
        return next((str(value) for value in values if value), "")

    provenance = Provenance(
        model=next(filter(None, (file.model for file in files)), None),
        model_commit=recorded("model_sha") or None,
        data="official" if is_whole else str(path),
        split="test",
        protocol=protocol,
        settings={
            "generated_by": f"lm-eval {recorded('lm_eval_version')}".strip(),
            "max_new_tokens": next((n for n in budgets if n != MAX_NEW_TOKENS), MAX_NEW_TOKENS),
            "temperature": next((t for t in temperatures if t != TEMPERATURE), TEMPERATURE),
            "chat_template": all(templates) if templates and not is_chat_api else None,
            "thinking_tokens": None,
        },
        seed=seed,
        dtype=recorded("model_dtype").removeprefix("torch.") or None,
    )
    sampled = [responses.as_sampled(protocol) for responses in per_dataset]
    notes += _seed_remarks(per_dataset)
    return score_responses(sampled, provenance, notes=notes, progress=progress)


def _seed_remarks(per_dataset: Sequence[Responses]) -> list[str]:
    remarks = []
    for responses in per_dataset:
        columns, title = responses.columns.get("non_greedy", []), responses.questions.design.title
        if len(columns) == 1:
            remarks.append(f"{title}: one non-greedy run gives that task no consistency rate.")
        elif responses.unvarying_samples:
            remarks.append(
                f"{title}: the non-greedy runs have the very same responses. lm-eval's --seed does "
                "not reach an API or vLLM, so they may all have had one seed."
                + (ONE_SAMPLE if responses.is_unsampled else "")
            )
    return remarks


def _samples_files(path: Path) -> tuple[list[SamplesFile], list[str]]:
    """Find the samples files. If a task was run twice, take the later file and add a note."""
    run_of = cache(_run)
    found = [
        SamplesFile(
            file,
            name["dataset"],
            _SUBSETS.get(name["subset"], name["subset"] or ""),
            choose_task(name["task"]),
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


class _DatasetSamples:
    """Collects a dataset's replies line by line, since a file can have gigabytes of repeats."""

    def __init__(self, dataset: str) -> None:
        self._dataset = dataset
        self._questions: dict[str, Question] = {}
        self._variants: dict[tuple[str, str], Variant] = {}
        self._replies: dict[tuple[str, str], dict[str, ReplyText]] = {}
        self.decoding: dict[str, Mapping[str, Any]] = {}
        """lm-eval's generation settings, by task."""

    def add(self, file: SamplesFile, advance: Advance) -> None:
        """Read one file."""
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
        """Arrange the replies that were read by question and variant."""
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
        """Tell from the replies whether an unrecorded chat template opened the thinking.

        It did if most replies close the thinking, or if some do and all the rest are long enough to
        have been cut off.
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
    """Treat a reply that began in thinking, and has no closing tag, as cut off with no answer."""
    if not reply.text or thinking.last_mark(reply.text):
        return reply
    return ReplyText("", True, reply._replace(cut_off=True))


def _argument(sample: _Doc, name: str, kind: type[T]) -> T | None:
    """Read an argument of the request: `arg_0` is its prompt, and `arg_1` its settings."""
    found: Any = sample
    for key in ("arguments", "gen_args_0", name):
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, kind) else None


def _choice_question(doc: _Doc, name: str, subset: str) -> Question:
    """Rebuild a question as it stood before any options were exchanged."""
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
