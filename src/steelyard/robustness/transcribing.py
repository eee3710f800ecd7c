"""A run's replies with their questions and verdicts, to export or to look through."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, check_outputs
from steelyard.core.options import ProtocolName, accepts
from steelyard.core.progress import note, track
from steelyard.core.result import Provenance
from steelyard.core.runs import RESULT
from steelyard.core.tables import TableSource, table_name
from steelyard.core.transcripts import (
    NO_RESPONSE,
    TOKENS,
    Columns,
    Item,
    Row,
    Transcripts,
    check_export,
)
from steelyard.models.generation import Failure, Outcome, Response
from steelyard.models.generation.thinking import after_thinking, without_marks
from steelyard.robustness.conditions import files_hash
from steelyard.robustness.graders import grader_name, users_grader
from steelyard.robustness.marks import Judge, Marks, ReplyText, Responses, mark, stored_marks
from steelyard.robustness.options import PLAN, RescoreOptions, TranscriptOptions
from steelyard.robustness.plan import RunPlan
from steelyard.robustness.questions import Question, QuestionSet
from steelyard.robustness.rescoring import located, read_responses
from steelyard.robustness.results import MISSING, RIGHT, UNREADABLE, WRONG, RobustnessScores
from steelyard.robustness.variants import Template, Variant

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
    **dict.fromkeys(TOKENS, int),
    # With the rest, `rescore` gives the run's own scores from the table.
    **dict.fromkeys(("original_answer_read", "original_answer", "upstream_answer"), str),
    "original_options": list,
    **dict.fromkeys(("options_format", "grader", "raw_reply", "upstream_reply"), str),
    **dict.fromkeys(("digest", "protocol"), str),
    **dict.fromkeys(("padding", "cut_off", "upstream_cut_off"), bool),
    **dict.fromkeys(("level", "subject_size", "seed"), int),
}
_VERDICTS = {RIGHT: "right", WRONG: "wrong", UNREADABLE: "unreadable", MISSING: "missing"}


@accepts(TranscriptOptions)
def transcripts(
    folder: TableSource, *, options: TranscriptOptions, progress: bool = True
) -> "pandas.DataFrame":
    """Give a frame with one row for each reply: its question, prompt, thinking and verdict.

    Args:
        folder: a run's folder, or anything else that `rescore` takes.
    """
    return read_transcripts(folder, options, progress=progress).to_frame(progress=progress)


@accepts(TranscriptOptions)
def export(
    folder: TableSource, out: StrPath, *, options: TranscriptOptions, progress: bool = True
) -> None:
    """Write the table that `transcripts` gives. `rescore` reads it too.

    Args:
        folder: a run's folder, or anything else that `rescore` takes.
        out: a .csv, .parquet or .jsonl file.
    """
    check_export(out)
    check_outputs([out], [table_name(folder)])
    read_transcripts(folder, options, progress=progress).write(out, progress=progress)


def read_transcripts(
    source: TableSource, options: TranscriptOptions, *, progress: bool, to_view: bool = False
) -> Transcripts:
    """Read the replies that `rescore` would grade.

    Grading them all takes minutes. So `to_view` takes the verdicts from the run's Result where it
    can, and leaves each answer to `mark_answers`, which reads it when it is shown.
    """
    if progress:
        note(f"Reading {table_name(source)}")
    protocol, saved, sources = options.protocol or "corrected", {}, []
    if isinstance(folder := located(source), Path) and (folder / PLAN).is_file():
        plan = RunPlan.read(folder)
        protocol = options.protocol or plan.provenance.protocol
        sources = [folder, folder / plan.store]
        if to_view and options.grader is None:
            saved = _saved_marks(folder, plan, protocol)
    reading = options.part(RescoreOptions, protocol=protocol)
    provenance, datasets = read_responses(source, reading, progress=progress)
    marks = [
        saved.get(responses.questions.dataset) or _graded(responses, protocol, progress)
        for responses in datasets
        if to_view
    ]
    items = chain.from_iterable(map(partial(_items, provenance), datasets, marks or repeat(None)))
    size = sum(len(responses.replies) for responses in datasets)
    model = provenance.model or str(table_name(source))
    return Transcripts(model, COLUMNS, size, items, sources=sources)


def mark_answers(rows: Sequence[Row]) -> None:
    """Read the answers that `to_view` left in one question's rows, and find each in its reply."""
    for row in rows:
        if "answer_read" in row or row["verdict"] not in ("right", "wrong"):
            continue
        # The question as it was shown, so that no exchange of options has to be undone.
        asked = row["id"], row["subject"], row["question"], row["answer"], row["upstream_answer"]
        question = Question(*asked, tuple(row["options"]), aliases=tuple(row["aliases"]))
        variant = Variant("prompt", "0", Template("", row["options_format"]))
        questions = QuestionSet(row["dataset"], (question,), {}, row.get("grader"))
        judge = Judge(questions, row["protocol"])
        text: str = row.get("raw_reply") or row["reply"]
        text = row.get("upstream_reply", text) if row["protocol"] == "upstream" else text
        row["answer_read"] = judge.read(ReplyText(text, None), question, variant).answer
        row["span"] = _span(judge, text, row["reply"], question, variant)


def _items(provenance: Provenance, responses: Responses, marks: Marks | None) -> Iterator[Item]:
    """Give each question's rows. With `marks` they are for the viewer, and need no grading."""
    questions, protocol, columns = responses.questions, provenance.protocol, responses.columns
    judge, is_users = Judge(questions, protocol), users_grader(questions) is not None
    is_upstream = protocol == "upstream" and not is_users
    of_run: Row = {"model": provenance.model, "dataset": questions.dataset, "seed": provenance.seed}
    of_run |= {"protocol": protocol, "grader": grader_name([questions])}
    seen: Counter[str] = Counter()
    for index, question in enumerate(questions.questions):
        rows = [of_run | _row(responses, index, at) for at in range(len(responses.variants))]
        # A user's function is not at hand when a page is shown, so its answers are read now.
        if marks is None or is_users:
            asked = zip(rows, responses.replies[index], responses.variants, strict=True)
            for row, reply, variant in asked:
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
        yield Item(key, rows, fmean(rates) if rates else None)


def _row(responses: Responses, index: int, column: int) -> Row:
    """Describe one reply, short of grading it. Options and letters are as the model saw them."""
    question, variant = responses.questions.questions[index], responses.variants[column]
    options, exchange = variant.options(question), variant.exchange(question)
    row: Row = {
        "id": question.id,
        "digest": question.digest,
        "subject": question.subject,
        "subject_size": responses.questions.available[question.subject],
        "level": question.level,
        "question": question.text,
        "options": options,
        "answer": variant.as_shown(question.gold, question),
        "aliases": question.aliases,
        "original_answer": question.gold,
        "upstream_answer": question.upstream_gold,
        "task": variant.task,
        "variant": variant.label,
        "options_format": variant.template.options_format,
        "padding": variant.is_padding(question),
    }
    is_swap = exchange.keys() <= {question.gold, row["answer"]}
    if not is_swap or sorted(options) != sorted(question.options):  # as in another program's log
        row["original_options"] = question.options
    if variant.task == "paraphrase" and question.paraphrases and not row["padding"]:
        row["wording"] = question.wordings[int(variant.label)]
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
            "reply": answer.lstrip(),
            "raw_reply": reply.text,
            "thinking": without_marks(reply.text.removesuffix(answer)),
        }
    if reply.first:
        cells |= {"upstream_reply": reply.first.text, "upstream_cut_off": reply.first.cut_off}
    if isinstance(outcome, Response):
        cells |= {
            "thinking": outcome.thinking or None,
            "finish": outcome.finish or None,
            **{name: getattr(outcome, name) for name in TOKENS},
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
    is_undone = grade == RIGHT or not is_upstream
    shown = variant.as_shown(answer, question) if answer and is_undone else answer
    return {"answer_read": shown, "original_answer_read": answer, "verdict": _VERDICTS[grade]}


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


def _saved_marks(folder: Path, plan: RunPlan, protocol: ProtocolName) -> dict[str, Marks]:
    """Give the marks in a run's Result by dataset, if it was scored from these very files."""
    with suppress(SteelyardError):
        result = RobustnessScores.load(folder / RESULT)
        is_current = result.details.get("files_hash") == files_hash(
            folder, plan.store, plan.identity
        )
        if is_current and result.provenance.protocol == protocol:
            datasets = result.details["datasets"].items()
            return {name: stored_marks(dataset, protocol) for name, dataset in datasets}
    return {}


def _graded(responses: Responses, protocol: ProtocolName, progress: bool) -> Marks:
    title = f"Grading {responses.questions.design.title}"
    with track(title, len(responses.replies), show=progress) as advance:
        return mark(responses, protocol, advance)
