"""Reading the files that lm-eval writes with --log_samples: SCORE's tasks, and ordinary ones."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import read_json
from steelyard.core.hashing import digest
from steelyard.core.progress import Advance, track
from steelyard.core.result import Provenance
from steelyard.core.rows import TableRow, column_key
from steelyard.models.generation import Request, Response, thinking
from steelyard.robustness.answers import maths, upstream
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.logs import (
    USE_A_GRADER,
    Log,
    Sample,
    UngradableError,
    reading,
    request_of,
)
from steelyard.robustness.marks import ReplyText, Responses
from steelyard.robustness.options import (
    MAX_NEW_TOKENS,
    OFFICIAL,
    TASKS,
    TEMPERATURE,
    RescoreOptions,
    choose_task,
)
from steelyard.robustness.questions import (
    Question,
    QuestionSet,
    as_list,
    as_text,
    option_columns,
    read_options,
    whole_number,
)
from steelyard.robustness.recorded import Source, one_model
from steelyard.robustness.scoring import ONE_SAMPLE
from steelyard.robustness.user_data import QUESTION_COLUMNS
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
        return _model(self.path, self.run)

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


def samples_files(path: Path) -> list[Path]:
    """List the files that are named as lm-eval's samples, however deep under `path` they lie."""
    return sorted(path.rglob("samples_*.jsonl")) if path.is_dir() else [path]


def is_score_task(file: Path) -> bool:
    """Tell whether a file is named as the samples of one of SCORE's own tasks."""
    return bool(_NAME.fullmatch(file.name))


def read_score_tasks(path: Path, options: RescoreOptions, progress: bool) -> Source:
    """Read one model's samples of SCORE's tasks."""
    files, notes = _score_files(path, options.model)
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
        settings={
            "generated_by": f"lm-eval {recorded('lm_eval_version')}".strip(),
            "max_new_tokens": next((n for n in budgets if n != MAX_NEW_TOKENS), MAX_NEW_TOKENS),
            "temperature": next((t for t in temperatures if t != TEMPERATURE), TEMPERATURE),
            "chat_template": all(templates) if templates and not is_chat_api else None,
            "thinking_tokens": None,
        },
        dtype=recorded("model_dtype").removeprefix("torch.") or None,
    )
    sampled = [responses.as_sampled(options.protocol) for responses in per_dataset]
    return Source(provenance, sampled, [*notes, *_seed_remarks(per_dataset)], is_of_score=True)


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


def _score_files(path: Path, wanted: str | None) -> tuple[list[SamplesFile], list[str]]:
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
        for file in samples_files(path)
        if (name := _NAME.fullmatch(file.name))
    ]
    model = one_model((file.model for file in found), wanted, path)
    found = [file for file in found if file.model in (model, None)]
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


def _model(file: Path, run: Mapping[str, Any]) -> str | None:
    folder = file.parent.name
    name = run.get("model_name") or ("__" in folder and folder.replace("__", "/"))
    return str(name) if name else None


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
        for number, line in _lines(file.path, advance):
            with reading(f"{file.path}, line {number}"):
                self._add(json.loads(line), file, seed)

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


def _lines(file: Path, advance: Advance) -> Iterator[tuple[int, bytes]]:
    try:
        # As bytes, which split at newlines alone. The text holds other line separators unescaped.
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                advance(len(line))
                if not line.isspace():
                    yield number, line
    except OSError as error:
        raise SteelyardError(f"Cannot read {file}: {error.strerror}.") from error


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


# Ordinary tasks

_ANY_NAME = re.compile(r"(?:samples_)?(?P<task>.+?)(?:_(?P<stamp>\d{4}-\d\d-\d\dT[\d.:-]+))?")
# The metrics that compare a reply with its target, and call it right or wrong.
_METRICS = ("exact_match", "em", "math_verify")
_ASKING = (
    *("description", "doc_to_text", "doc_to_target", "process_docs", "dataset_kwargs"),
    *("num_fewshot", "gen_prefix", "generation_kwargs", "repeats"),
)


def ordinary_logs(files: Sequence[Path], *, has_grader: bool) -> list[Log]:
    """Describe samples files of any tasks. With the user's own grader, metrics do not matter."""
    run_of, logs = cache(_run), []
    for file in files:
        task, stamp = _ANY_NAME.fullmatch(file.stem).groups("")  # type: ignore[union-attr]
        run = run_of(results := file.with_name(f"results_{stamp}.json"))
        with reading(results):
            config = run.get("configs", {}).get(task, {})
            decoding = config.get("generation_kwargs") or {}
            setup = {name: config.get(name) for name in _ASKING}
            # A function is recorded by its source or by its address, which changes with each run.
            setup = json.loads(re.sub(r" at 0x[0-9a-f]+", "", json.dumps(setup)))
            setup |= {name: run.get(name) for name in ("system_instruction", "chat_template_sha")}
            is_greedy = decoding.get("do_sample") is False and not decoding.get("temperature")
            temperature = 0.0 if is_greedy else decoding.get("temperature")
            settings = {"max_new_tokens": decoding.get("max_gen_toks"), "temperature": temperature}
            settings |= {name: decoding.get(name) for name in ("top_p", "top_k")}
            log = Log(
                path=file,
                program="lm-eval",
                version=str(run.get("lm_eval_version", "")),
                task=task,
                model=_model(file, run),
                stamp=stamp,
                setup=setup,
                seed=run.get("config", {}).get("random_seed") if temperature else None,
                settings=settings | {"shots": config.get("num_fewshot")},
                samples=partial(_ordinary_samples, file, run, config, has_grader),
            )
        logs.append(log)
    return logs


def _ordinary_samples(
    file: Path, run: _Doc, config: _Doc, has_grader: bool, advance: Advance
) -> list[Sample]:
    """Read each document once. It has a line for each filter, and any of them may find it right."""
    found: dict[str, list[Sample]] = {}
    drops_thinking = "think_end_token" in str(run.get("config", {}).get("model_args"))
    for number, line in _lines(file, advance):
        with reading(f"{file}, line {number}"):
            record = json.loads(line)
            name, verdicts = str(record["doc_id"]), [record[m] for m in _METRICS if m in record]
            if len(record["resps"]) != 1 or _argument(record, "arg_1", dict) is None:
                raise UngradableError(
                    "its task scores likelihoods, so the model wrote no reply. Run a task whose "
                    "output_type is generate_until"
                )
            if not (verdicts or has_grader):
                raise UngradableError(
                    f"its metrics, {quote(record.get('metrics', []))}, are not known to compare a "
                    f"reply with a short answer, and may run code. {USE_A_GRADER}"
                )
            if name not in found:
                found[name] = _document_samples(record, config, drops_thinking)
            # With repeats, the verdict may be on a vote and not on any one reply.
            if verdicts and len(samples := found[name]) == 1:
                samples[0] = samples[0]._replace(verdict=1 in verdicts or bool(samples[0].verdict))
    return [sample for samples in found.values() for sample in samples]


def _document_samples(record: _Doc, config: _Doc, drops_thinking: bool) -> list[Sample]:
    doc = record["doc"]
    row = TableRow("", {column_key(name): value for name, value in doc.items()})
    text = next((cell for name in QUESTION_COLUMNS if isinstance(cell := row.get(name), str)), "")
    request = _request(record["arguments"]["gen_args_0"]["arg_0"])
    prompt = request.prompt if request else ""
    has_begun = not drops_thinking and thinking.opens_thinking(prompt)
    asked = text or digest(doc), text, _listed_options(row, prompt), _targets(record, config)
    subject = as_text(row.get("subject") or row.get("category"))
    samples = []
    replies = record["resps"][0]
    for number, reply in enumerate(replies if isinstance(replies, list) else [replies], 1):
        response = Response(written := _text(reply), "")
        if has_begun and written and not thinking.last_mark(written):
            response = Response("", "length", reasoning=written)
        samples.append(Sample(str(record["doc_id"]), number, *asked, subject, response, request))
    return samples


def _request(prompt: Any) -> Request | None:
    """Read a prompt. For a chat API it is a list that holds the messages as JSON."""
    if isinstance(prompt, str):
        return Request(prompt)
    with suppress(ValueError, TypeError, LookupError):
        return request_of([(m["role"], str(m["content"])) for m in json.loads(prompt[0])])
    return None


def _listed_options(row: TableRow, prompt: str) -> tuple[str, ...]:
    """Give a document's options, provided that the prompt shows them in that order."""
    with suppress(SteelyardError):
        options = read_options(row, columns) if (columns := option_columns([row])) else ()
        end = len(prompt)
        if all((end := prompt.rfind(option, 0, end)) >= 0 for option in reversed(options)):
            return options
    return ()


def _targets(record: _Doc, config: _Doc) -> tuple[str, ...]:
    """Read a target, which lm-eval writes as text even if it is a list or an option's position."""
    target = as_text(record["target"])
    if (choices := config.get("doc_to_choice")) and (index := whole_number(target)) is not None:
        listed = record["doc"].get(choices) if isinstance(choices, str) else choices
        if not isinstance(listed, list | dict):
            raise UngradableError("its targets are positions in a list that it does not record")
        target = as_text(list(listed.values() if isinstance(listed, dict) else listed)[index])
    targets = as_list(target) if re.match(r"""\[\s*["'\]]""", target) else None
    return tuple(filter(None, map(as_text, [target] if targets is None else targets)))
