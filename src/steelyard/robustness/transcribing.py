"""A run's replies with their questions and verdicts, to export or to look through."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path, check_outputs
from steelyard.core.options import ProtocolName, accepts
from steelyard.core.progress import note, track
from steelyard.core.result import Provenance, __version__
from steelyard.core.runs import RESULT
from steelyard.core.transcripts import (
    NO_RESPONSE,
    Columns,
    Item,
    Row,
    Transcripts,
    check_export,
)
from steelyard.models.generation import Failure, Outcome, Response
from steelyard.models.generation.thinking import after_thinking, without_marks
from steelyard.robustness.graders import VERDICTS, users_grader
from steelyard.robustness.marks import Judge, Marks, ReplyText, Responses, mark, stored_marks
from steelyard.robustness.options import PLAN, RescoreOptions, TranscriptOptions
from steelyard.robustness.plan import DatasetPlan, RunPlan
from steelyard.robustness.questions import Question
from steelyard.robustness.rescoring import read_responses
from steelyard.robustness.results import MISSING, RIGHT, UNREADABLE, WRONG, RobustnessScores
from steelyard.robustness.variants import Variant

if TYPE_CHECKING:
    import pandas

COLUMNS: Columns = {
    **dict.fromkeys(("model", "dataset", "id", "subject", "question"), str),
    "options": list,
    **dict.fromkeys(("task", "variant", "system"), str),
    "shots": list,
    **dict.fromkeys(("prompt", "thinking", "reply", "answer_read", "answer"), str),
    "aliases": list,
    **dict.fromkeys(("verdict", "finish", "error"), str),
    **dict.fromkeys(("prompt_tokens", "thinking_tokens", "answer_tokens"), int),
    # With the rest, `rescore` gives the run's own scores from the table.
    **dict.fromkeys(("original_answer_read", "original_answer", "upstream_answer"), str),
    "original_options": list,
    **dict.fromkeys(("options_format", "grader", "raw_reply", "upstream_reply"), str),
    **dict.fromkeys(("digest", "protocol"), str),
    **dict.fromkeys(("padding", "cut_off", "upstream_cut_off"), bool),
    **dict.fromkeys(("level", "subject_size", "seed"), int),
}
_VERDICTS = {RIGHT: "right", WRONG: "wrong", UNREADABLE: "unreadable", MISSING: "missing"}
_CHECKED_QUESTIONS = 50
_PLANS = TypeAdapter(list[DatasetPlan])


@accepts(TranscriptOptions)
def transcripts(
    folder: StrPath, *, options: TranscriptOptions, progress: bool = True
) -> "pandas.DataFrame":
    """Give a frame with one row for each reply: its question, prompt, thinking and verdict.

    Args:
        folder: a run's folder, or anything else that `rescore` takes.
    """
    return read_transcripts(folder, options, progress=progress).to_frame(progress=progress)


@accepts(TranscriptOptions)
def export(
    folder: StrPath, out: StrPath, *, options: TranscriptOptions, progress: bool = True
) -> None:
    """Write the table that `transcripts` gives. `rescore` reads it too.

    Args:
        folder: a run's folder, or anything else that `rescore` takes.
        out: a .csv, .parquet or .jsonl file.
    """
    check_export(out)
    check_outputs([out], [folder, as_path(folder) / VERDICTS])
    read_transcripts(folder, options, progress=progress).write(out, progress=progress)


def read_transcripts(
    source: StrPath, options: TranscriptOptions, *, progress: bool, to_view: bool = False
) -> Transcripts:
    """Read the replies that `rescore` would grade.

    Grading them all takes minutes. So `to_view` takes the verdicts from the run's Result where it
    can, and leaves each answer to be read and marked by `marker` when it is shown.
    """
    if progress:
        note(f"Reading {source}")
    folder = _run_folder(as_path(source))
    plan = folder and RunPlan.read(folder)
    protocol = options.protocol or (plan.provenance.protocol if plan else "corrected")
    provenance, datasets = read_responses(source, options.part(RescoreOptions, protocol=protocol))
    size = sum(len(responses.replies) for responses in datasets)
    marks = _marks(datasets, folder, protocol, progress) if to_view else [None] * len(datasets)
    # A user's function is not at hand when a page is shown, so its replies are read now.
    is_lazy = to_view and not any(users_grader(responses.questions) for responses in datasets)
    items = (
        item
        for responses, marked in zip(datasets, marks, strict=True)
        for item in _items(responses, provenance, protocol, marked, is_lazy=is_lazy)
    )
    plans = [DatasetPlan(responses.questions, tuple(responses.variants)) for responses in datasets]
    return Transcripts(
        provenance.model or str(source),
        COLUMNS,
        size,
        items,
        context=[protocol, _PLANS.dump_python(plans)] if is_lazy else None,
        sources=[folder, folder / plan.store] if folder and plan else [],
    )


def marker(context: Any) -> Callable[[Sequence[Row]], None]:
    """Make the function that adds the answers read, and their places, to one question's rows."""
    protocol, known = context[0], {}
    is_upstream = protocol == "upstream"
    for plan in _PLANS.validate_python(context[1]):
        judge = Judge.of(Responses(plan.questions, plan.variants, []), protocol)
        for question in plan.questions.questions:
            known[plan.questions.dataset, question.id] = judge, question, plan.variants

    def mark_answers(rows: Sequence[Row]) -> None:
        judge, question, variants = known[rows[0]["dataset"], rows[0]["id"]]
        for row, variant in zip(rows, variants, strict=True):
            if row["verdict"] != _VERDICTS[MISSING]:
                raw = row.get("raw_reply") or row["reply"]
                text = row.get("upstream_reply", raw) if is_upstream else raw
                row |= _reading(judge, ReplyText(text, None), question, variant, is_upstream)
                row["span"] = _span(judge, text, row["reply"], question, variant)

    return mark_answers


def _items(
    responses: Responses,
    provenance: Provenance,
    protocol: ProtocolName,
    marks: Marks | None,
    *,
    is_lazy: bool,
) -> Iterator[Item]:
    questions, judge, columns = (
        responses.questions,
        Judge.of(responses, protocol),
        responses.columns,
    )
    grader = questions.grader and str(questions.grader)
    of_run = {"model": provenance.model, "dataset": questions.dataset, "grader": grader}
    of_run |= {"protocol": protocol}
    is_upstream = protocol == "upstream" and not users_grader(questions)
    seen: Counter[str] = Counter()
    for index, question in enumerate(questions.questions):
        size = {"subject_size": questions.available[question.subject], "seed": provenance.seed}
        rows = [
            {**of_run, **size, **_row(responses, index, column)}
            for column in range(len(responses.variants))
        ]
        asked = zip(rows, responses.replies[index], responses.variants, strict=True)
        for row, reply, variant in () if is_lazy else asked:
            row |= _reading(judge, reply, question, variant, is_upstream)
            if marks and reply:
                text = reply.under(protocol).text
                row["span"] = _span(judge, text, row["reply"], question, variant)
        rates = []
        for task, marked in (marks or {}).items():
            for column, grade in zip(columns[task], marked.grades[index], strict=True):
                rows[column]["verdict"] = _VERDICTS[grade]
            if marked.pairs[index]:
                rates.append(marked.agreeing[index] / marked.pairs[index])
        seen[question.digest] += 1
        key = f"{questions.dataset}.{question.digest}.{seen[question.digest]}".removesuffix(".1")
        yield Item(key, rows, sum(rates) / len(rates) if rates else None)


def _row(responses: Responses, index: int, column: int) -> Row:
    """Describe one reply, short of grading it. Options and letters are as the model saw them."""
    question, variant = responses.questions.questions[index], responses.variants[column]
    options, exchange = variant.options(question), variant.exchange(question)
    row: Row = {
        "id": question.id,
        "digest": question.digest,
        "subject": question.subject,
        "level": question.level,
        "question": question.text,
        "options": options,
        "answer": _as_shown(question.gold, exchange),
        "aliases": question.aliases,
        "original_answer": question.gold,
        "upstream_answer": question.upstream_gold,
        "task": variant.task,
        "variant": variant.label,
        "options_format": variant.template.options_format,
        "padding": variant.is_padding(question),
    }
    if exchange.keys() - {question.gold, row["answer"]}:  # another program's shuffle
        row["original_options"] = question.options
    if request := responses.request(index, column):
        row |= {"system": request.system, "shots": request.turns, "prompt": request.prompt}
    outcome = responses.outcomes[index][column] if responses.outcomes else None
    return row | _reply_cells(responses.replies[index][column], outcome)


def _reply_cells(reply: ReplyText | None, outcome: Outcome | None) -> Row:
    if isinstance(outcome, Failure):
        return {"finish": outcome.kind, "error": outcome.message}
    if reply is None:
        return {"finish": NO_RESPONSE}
    answer = after_thinking(reply.text)
    cells: Row = {"reply": answer, "cut_off": reply.cut_off}
    if answer != reply.text:
        cells |= {
            "raw_reply": reply.text,
            "thinking": without_marks(reply.text.removesuffix(answer)),
        }
    if reply.first:
        cells |= {"upstream_reply": reply.first.text, "upstream_cut_off": reply.first.cut_off}
    if isinstance(outcome, Response):
        thinking, written, thought = outcome.thinking, outcome.new_tokens, outcome.thinking_tokens
        # Some servers count thinking and answer only together.
        is_split = thought is not None or not thinking
        cells |= {
            "thinking": thinking or None,
            "finish": outcome.finish,
            "prompt_tokens": outcome.prompt_tokens,
            "thinking_tokens": thought,
            "answer_tokens": written - (thought or 0) if is_split and written is not None else None,
        }
    return cells | {"finish": "length"} if reply.cut_off else cells


def _reading(
    judge: Judge,
    reply: ReplyText | None,
    question: Question,
    variant: Variant,
    is_upstream: bool,
) -> Row:
    answer, grade = judge.read(reply, question, variant)
    # Upstream undoes the exchange for the right option only.
    exchange = {} if is_upstream and grade != RIGHT else variant.exchange(question)
    shown = _as_shown(answer, exchange)
    return {"answer_read": shown, "original_answer_read": answer, "verdict": _VERDICTS[grade]}


def _as_shown(answer: str | None, exchange: Mapping[str, str]) -> str | None:
    return next((shown for shown, original in exchange.items() if original == answer), answer)


def _span(
    judge: Judge, graded: str, shown: str, question: Question, variant: Variant
) -> tuple[int, int] | None:
    """Find the answer in the reply as it is shown, which is the end of the graded text."""
    span, hidden = (
        judge.locate(ReplyText(graded, None), question, variant),
        len(graded) - len(shown),
    )
    is_shown = span and graded.endswith(shown) and span[0] >= hidden
    return (span[0] - hidden, span[1] - hidden) if span and is_shown else None


def _run_folder(path: Path) -> Path | None:
    """Find the folder of the run of ours that a path stands for, if there is one."""
    folders = [path, path.parent] if path.name in (PLAN, RESULT) else [path]
    if path.suffix.lower() == ".json" and path.name not in (PLAN, RESULT):
        with suppress(SteelyardError):
            folders.append(Path(RobustnessScores.load(path).details.get("folder", path)))
    return next((folder for folder in folders if (folder / PLAN).is_file()), None)


def _marks(
    datasets: Sequence[Responses], folder: Path | None, protocol: ProtocolName, progress: bool
) -> Sequence[Marks | None]:
    """Mark each dataset, unless the run's Result has its marks."""
    result = _saved_result(folder) if folder else None
    found = []
    for responses in datasets:
        marks = result and _saved_marks(responses, result, protocol)
        if not marks:
            title = f"Grading {responses.questions.design.title}"
            with track(title, len(responses.replies), show=progress) as advance:
                marks = mark(responses, protocol, advance)
        found.append(marks)
    return found


def _saved_result(folder: Path) -> RobustnessScores | None:
    """Read the Result of a run's last command, if that got as far as one in this release."""
    with suppress(SteelyardError, OSError):
        # A command writes its plan first. The seconds allow for a folder that was copied.
        if (folder / RESULT).stat().st_mtime > (folder / PLAN).stat().st_mtime - 2:
            result = RobustnessScores.load(folder / RESULT)
            return result if result.provenance.versions.get("steelyard") == __version__ else None
    return None


def _saved_marks(
    responses: Responses, result: RobustnessScores, protocol: ProtocolName
) -> Marks | None:
    """Give a Result's marks if they are of these very replies, and a sample is graded alike now."""
    questions, columns = responses.questions, responses.columns
    saved = result.details["datasets"].get(questions.dataset)
    digests = [question.digest for question in questions.questions]
    is_graded_alike = result.provenance.settings.get("grader") == questions.grader
    if not saved or not is_graded_alike or saved["items"]["digest"] != digests:
        return None
    marks = stored_marks(saved, protocol)
    for task, indices in columns.items():
        missing = [[row[index] is None for index in indices] for row in responses.replies]
        if marks.keys() != columns.keys() or marks[task].where(MISSING).tolist() != missing:
            return None
    step = max(1, len(digests) // _CHECKED_QUESTIONS)
    few = replace(questions, questions=questions.questions[::step])
    sample = mark(Responses(few, responses.variants, responses.replies[::step]), protocol)
    is_current = all(
        (now.variants, now.grades, now.agreeing)
        == (marks[task].variants, marks[task].grades[::step], marks[task].agreeing[::step])
        for task, now in sample.items()
    )
    return marks if is_current else None
