"""Reading a table with one row for each reply: one that a team made itself, or our own export."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from steelyard.core import transcripts
from steelyard.core.errors import SteelyardError, choose, count, quote
from steelyard.core.progress import Advance, note, track
from steelyard.core.result import Provenance
from steelyard.core.rows import TableRow, Unread, column_key, refuse_unread, without_totals
from steelyard.core.tables import TableSource, read_table, table_name
from steelyard.models.generation import Failure, Outcome, Request, Response
from steelyard.robustness.answer_keys import (
    ALIAS_COLUMNS,
    read_aliases,
    right_options,
    right_values,
)
from steelyard.robustness.answers.choice import read_choice
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.graders import dataset_for
from steelyard.robustness.logs import reading
from steelyard.robustness.marks import ReplyText
from steelyard.robustness.options import DESIGNS, RescoreOptions, choose_task
from steelyard.robustness.questions import (
    Question,
    as_text,
    first_column,
    option_columns,
    read_options,
    whole_number,
)
from steelyard.robustness.recorded import (
    ONLY_VARIANT,
    UNLISTED,
    Record,
    RecordedQuestion,
    Shown,
    Source,
    are_letters,
    arrange,
    finish_of,
    letter_of,
    loosely,
    one_model,
    reconcile,
    shown_order,
)
from steelyard.robustness.user_data import KEY_COLUMNS, QUESTION_COLUMNS, drop_repeats

MAX_MB = 4096
_SLOW_MB = 20

# The names of each column, with the one that is preferred first.
_NAMES = {
    "id": (
        *("question_id", "qid", "item_id", "problem_id", "doc_id", "example_id", "id"),
        *("sample_id", "item", "question_number", "idx"),
    ),
    "variant": (
        *("variant", "variant_id", "variant_name", "variation", "prompt_id", "prompt_name"),
        *("prompt_variant", "template_id", "template", "perturbation", "wording", "condition"),
    ),
    "sample": ("sample", "epoch", "seed", "repeat", "repetition", "trial", "attempt"),
    "reply": (
        *("reply", "response", "model_response", "model_reply", "completion", "model_output"),
        *("output", "generation", "generated_text", "model_answer", "prediction", "pred"),
    ),
    # In a table of replies, `correct` is a verdict.
    "answer": (*(name for name in KEY_COLUMNS if name != "correct"), "expected", "reference"),
    "question": QUESTION_COLUMNS,
    "task": ("task",),
    "dataset": ("dataset", "benchmark"),
    "subject": ("subject", "category", "topic"),
    "model": ("model", "model_name", "model_id", "checkpoint"),
    "finish": ("finish", "finish_reason", "stop_reason"),
    "thinking": ("thinking", "reasoning", "reasoning_content"),
}
_REQUIRED = {
    "id": (*_NAMES["id"], *QUESTION_COLUMNS),
    "reply": _NAMES["reply"],
    "answer": _NAMES["answer"],
}
# Beside one of these, `answer` may as well be what was read from the reply.
_RIVAL_KEYS = ("target", "label", "key", "expected", "reference")
_NO_ERROR = ("", "false", "0", "none", "null", "nan")
_NO_SUBJECT = "all"
_FAILURES: dict[str, Any] = {kind: kind for kind in ("too_long", "rejected", "unavailable")}

_Key = tuple[str, str, tuple[str, ...], tuple[str, ...]]
"""A row's dataset, answer, options and aliases."""


def read_reply_table(source: TableSource, options: RescoreOptions, progress: bool) -> Source:
    """Read one model's replies from a table in any format."""
    name = table_name(source)
    if progress and name.is_file() and name.stat().st_size > _SLOW_MB * 2**20:
        note(f"Opening {name}")
    table = read_table(source, _REQUIRED, limit_mb=MAX_MB)
    rows, notes = table.rows, table.notes
    is_export = first_column(rows[:1], [transcripts.FORMAT_COLUMN]) is not None
    named = _columns(rows[:1] if is_export else rows)["model"]
    models = [(_cell if is_export else _text)(row, named) for row in rows]
    model = one_model(models, options.model, name)
    if any(models):
        if "" in models:
            raise rows[models.index("")].error(f"{named!r} is empty, and other rows name a model")
        rows = [row for row, own in zip(rows, models, strict=True) if own == model]
    provenance = Provenance(model=model, data=str(name), settings={"imported": "table"})
    with track("Reading", len(rows), show=progress) as advance:
        if is_export:
            return _read_export(rows, Source(provenance, [], notes, is_of_score=True), advance)
        records = _plain_records(rows, table.separator, options.grader, notes, advance)
    reconcile(records, notes)
    return Source(provenance, arrange(records, notes), notes)


def _columns(rows: Sequence[TableRow]) -> dict[str, str]:
    """Find the column that plays each part. A part that none plays keeps its own name."""
    present = {key for row in rows for key in row.cells}
    listed = {
        part: [n for n in names if column_key(n) in present] for part, names in _NAMES.items()
    }
    return {part: first_column(rows, names) or part for part, names in listed.items()}


def _text(row: TableRow, name: str) -> str:
    return as_text(row.get(name))


def _labels(rows: Sequence[TableRow], name: str, ids: Sequence[str] = ()) -> list[str]:
    """Read a column of names, each in its commonest spelling unless one id has two spellings."""
    texts = [_text(row, name) for row in rows]
    usual: dict[str, str] = {}
    spelled = {
        text: usual.setdefault(loosely(text), text) for text, _ in Counter(texts).most_common()
    }
    merged = [spelled[text] for text in texts]
    return merged if _n_distinct(ids, merged) == _n_distinct(ids, texts) else texts


def _n_distinct(*columns: Sequence[str]) -> int:
    return len(set(zip(*columns, strict=False)))


def _plain_records(
    rows: Sequence[TableRow], separator: str, grader: object, notes: list[str], advance: Advance
) -> list[Record]:
    column = _columns(rows)
    if first_column(rows, [column["reply"], column["finish"], "error"]) is None:
        raise rows[0].error("no row has a reply")
    rows = without_totals(rows, [column["id"]], notes, lambda row: row.get(column["reply"]))
    rows = drop_repeats(rows, notes)
    spelled = {
        key: name for row in rows[:1] for key, name in zip(row.cells, row.names, strict=True)
    }
    cells = (Unread(name, 0, [row.cells.get(key) for row in rows]) for key, name in spelled.items())
    refuse_unread(rows, list(cells))  # a column that marks rows to leave out
    _refuse_two_keys(rows, column["answer"])

    named = first_column(rows, [column["id"]]) or column["question"]
    ids = [as_text(row.require(named)) for row in rows]
    is_ours = all(map(_our_task, {_text(row, "task") for row in rows}))
    datasets, subjects = (_labels(rows, column[name]) for name in ("dataset", "subject"))
    parts = _parts(rows, ids, datasets, subjects, is_ours)
    keys = _keys(rows, parts, column, separator, grader)
    if len(set(parts)) > 1:
        ids = list(map("{}/{}".format, parts, ids))
    variants = _variants(rows, ids, column, is_ours)
    records = []
    for at, (row, name) in enumerate(zip(rows, ids, strict=True)):
        dataset, gold, options, aliases = keys[at]
        subject, text = subjects[at] or parts[at] or _NO_SUBJECT, _text(row, column["question"])
        question = Question(name, subject, text, gold, gold, options, aliases=aliases)
        request = Request(prompt) if (prompt := _text(row, "prompt")) else None
        # A whole prompt may hold a chat template, which differs between models.
        identity = f"id {name}" if column["question"] == "prompt" != named else ""
        (task, label), outcome = variants[at], _outcome(row, column)
        records.append(
            Record(row.where, dataset, question, task, label, outcome, request, identity)
        )
        advance(1)
    empty = [r for r in records if isinstance(r.outcome, Response) and not r.outcome.text.strip()]
    notes += [
        f"The reply is empty in {count(len(empty), 'row')}, from {first.where}, and counts as "
        "unreadable. If the request failed, delete the row or say so in a column named error."
        for first in empty[:1]
    ]
    _refuse_mixed_kinds(records)
    return records


@cache
def _our_task(name: str) -> str | None:
    with suppress(SteelyardError):
        return choose_task(name)
    return None


def _parts(
    rows: Sequence[TableRow],
    ids: Sequence[str],
    datasets: list[str],
    subjects: Sequence[str],
    is_ours: bool,
) -> list[str]:
    """Name the part of the table within which each row's id is unique."""
    parts = datasets
    if not (is_ours or any(parts)):
        parts = [_text(row, "task") for row in rows]
        if _n_distinct(ids, parts) > _n_distinct(ids):
            raise rows[0].error(
                "the same ids come under several values of 'task'. Name that column dataset if "
                "they are different questions, or variant if they are ways of asking one"
            )
    if all(subjects) and _n_distinct(ids, parts, subjects) > _n_distinct(ids, parts):
        return ["/".join(filter(None, names)) for names in zip(parts, subjects, strict=True)]
    return parts


def _variants(
    rows: Sequence[TableRow], ids: Sequence[str], column: dict[str, str], is_ours: bool
) -> list[tuple[str, str]]:
    """Give each row's task and variant. Samples of one prompt are the non-greedy task."""
    wordings = _labels(rows, column["variant"], ids)
    samples = [_text(row, column["sample"]) for row in rows]
    if not is_ours and any(wordings) and "" in wordings:
        raise rows[wordings.index("")].error(
            f"{column['variant']!r} is empty. Give the variant a name, such as original"
        )
    # Seeds make samples only where one prompt was answered under several.
    is_sampled = _n_distinct(ids, wordings, samples) > _n_distinct(ids, wordings)
    usual = "non_greedy" if is_sampled and len(set(wordings)) == 1 else ONLY_VARIANT[0]
    found = []
    for row, wording, sample in zip(rows, wordings, samples, strict=True):
        task = (is_ours and _our_task(_text(row, "task"))) or usual
        label = " #".join(filter(None, (wording, sample * is_sampled)))
        found.append((task, label or ONLY_VARIANT[1]))
    return found


def _keys(
    rows: Sequence[TableRow],
    parts: Sequence[str],
    column: dict[str, str],
    separator: str,
    grader: object,
) -> list[_Key]:
    """Read the answer key, each part's on its own, and each distinct row of it only once."""
    answered, listed = column["answer"], option_columns(rows)
    also = list(filter(ALIAS_COLUMNS.fullmatch, {key: 0 for row in rows for key in row.cells}))
    distinct: dict[tuple[str, bool], dict[str, TableRow]] = defaultdict(dict)
    signs = []
    for row, part in zip(rows, parts, strict=True):
        signs.append(sign := repr([part, *map(row.get, (answered, *listed, *also))]))
        has_options = any(row.get(name) not in (None, [], "[]") for name in listed)
        distinct[part, has_options].setdefault(sign, row)
    keys: dict[str, _Key] = {}
    for (_, has_options), by_sign in distinct.items():
        some = list(by_sign.values())
        written = [as_text(row.require(answered)) for row in some]
        found: list[_Key]
        if has_options:
            options = [read_options(row, listed) for row in some]
            right = zip(right_options(some, answered, options), options, strict=True)
            found = [("custom", LETTERS[index], texts, ()) for index, texts in right]
        elif are_letters(written, grader):
            found = [("custom", str(letter_of(key)), UNLISTED, ()) for key in written]
        else:
            golds = right_values(some, answered, separator)
            if grader is None:
                _refuse_positions(some, column, golds)
            dataset = dataset_for(golds, grader)
            pairs = zip(golds, read_aliases(some, answered, also), strict=True)
            found = [(dataset, gold, (), aliases) for gold, aliases in pairs]
        keys |= zip(by_sign, found, strict=True)
    return [keys[sign] for sign in signs]


def _refuse_two_keys(rows: Sequence[TableRow], answered: str) -> None:
    """Stop where the replies might be graded against the answers that were read from them."""
    if answered != "answer" or not (rival := first_column(rows, _RIVAL_KEYS)):
        return
    for row in rows:
        if loosely(_text(row, rival)) != loosely(_text(row, answered)):
            raise row.error(
                f"'answer' and {row.spelled(rival)!r} differ, and either could be the key. Name "
                "the key's column correct_answer"
            )


def _refuse_positions(
    rows: Sequence[TableRow], column: dict[str, str], keys: Sequence[str]
) -> None:
    """Stop where the key counts options that are not listed, and the replies give their letters."""
    if all(re.fullmatch(r"\d", key) for key in keys):
        replies = [_text(row, column["reply"]) for row in rows]
        lettered = [r for r in replies if not re.search(r"\d", r) and read_choice(r, len(UNLISTED))]
        if 2 * len(lettered) > len(replies):
            raise rows[0].error(
                f"{column['answer']!r} holds numbers, but the replies give letters. Write the key "
                "as letters, or list the options in a column named options"
            )


def _refuse_mixed_kinds(records: Sequence[Record]) -> None:
    first: dict[str, Record] = {}
    for record in records:
        if (other := first.setdefault(record.question.id, record)).dataset != record.dataset:
            raise SteelyardError(
                f"{record.where} and {other.where} have the same id, but only one lists options. "
                "List them in every row of a question, or give the two different ids."
            )


def _outcome(row: TableRow, column: dict[str, str]) -> Outcome | None:
    reply, finish = row.cells.get(column_key(column["reply"])), _text(row, column["finish"])
    if isinstance(reply, list | dict):
        raise row.error(f"{column['reply']!r} should be one reply, as text, not {quote(reply)}")
    text = reply if isinstance(reply, str) else as_text(reply)
    if not text.strip():
        error = _text(row, "error")
        if error.casefold() not in _NO_ERROR or finish.casefold() == "error":
            return Failure("rejected", error.partition("\n")[0][:300] or "error")
        if _text(row, "verdict") == "missing":
            return None
    return Response(text, finish_of(finish), reasoning=_text(row, column["thinking"]) or None)


# Our own export, which records all that grading needs


def _read_export(rows: Sequence[TableRow], source: Source, advance: Advance) -> Source:
    if whole_number(rows[0].get(transcripts.FORMAT_COLUMN)) != transcripts.FORMAT:
        raise rows[0].error("this table was exported by a later Steelyard. Upgrade Steelyard")
    records, sizes, graders = [], {}, {}
    questions: dict[tuple[str, str], Question] = {}
    for row in rows:
        with reading(row.where):
            dataset, name = choose("dataset", _cell(row, "dataset"), DESIGNS), _cell(row, "id")
            question = questions.get((dataset, name)) or _exported_question(row)
            if question.digest != _cell(row, "digest") and row.get("digest"):
                raise row.error(f"the id {quote(name)} belongs to another question further up")
            questions[dataset, name] = question
            records.append(_exported_record(row, dataset, question))
        sizes[dataset, question.subject] = whole_number(row.get("subject_size")) or 0
        graders[dataset] = _cell(row, "grader") or None
        advance(1)
    for responses in arrange(records, source.notes):
        found, dataset = responses.questions, responses.questions.dataset
        available = {name: max(n, sizes[dataset, name]) for name, n in found.available.items()}
        # The grader is set and not loaded, so a function that the table names is never run.
        found = replace(found, available=available, grader=graders[dataset])
        source.per_dataset.append(replace(responses, questions=found))
    seed = _cell(rows[0], "seed")
    source.provenance.seed = int(seed) if re.fullmatch(r"[0-9]{1,19}", seed) else None
    return source


def _cell(row: TableRow, name: str) -> str:
    """Give a cell of an export as the very text that was written."""
    value = row.cells.get(column_key(name))
    return transcripts.unescape(value) if isinstance(value, str) else as_text(value)


def _list(row: TableRow, name: str) -> tuple[Any, ...]:
    value = row.get(name)
    return tuple(value if isinstance(value, list) else json.loads(_cell(row, name) or "[]"))


def _flag(row: TableRow, name: str) -> bool | None:
    return {"true": True, "false": False}.get(_cell(row, name).casefold())


def _exported_question(row: TableRow) -> Question:
    gold, options = _cell(row, "original_answer"), list(map(str, _list(row, "options")))
    if not (gold and row.get("digest")):
        raise row.error(
            "a column of the export is missing or empty. To read the rest as a plain table, "
            f"delete the column {transcripts.FORMAT_COLUMN}"
        )
    if original := _list(row, "original_options"):
        options = list(map(str, original))
    elif options:
        here, there = LETTERS.index(_cell(row, "answer")), LETTERS.index(gold)
        options[here], options[there] = options[there], options[here]
    return RecordedQuestion(
        id=_cell(row, "id"),
        subject=_cell(row, "subject"),
        text=_cell(row, "question"),
        gold=gold,
        upstream_gold=_cell(row, "upstream_answer"),
        options=tuple(options),
        level=whole_number(row.get("level")),
        aliases=tuple(map(str, _list(row, "aliases"))),
        fingerprint=_cell(row, "digest"),
    )


def _exported_record(row: TableRow, dataset: str, question: Question) -> Record:
    answer, options = _cell(row, "answer"), tuple(map(str, _list(row, "options")))
    exchange = {answer: question.gold, question.gold: answer} if answer != question.gold else {}
    if _cell(row, "original_answer") != question.gold or (exchange and not options):
        raise row.error(
            "the answer was changed after the export. To grade by the column answer alone, "
            f"delete the column {transcripts.FORMAT_COLUMN}"
        )
    if row.get("original_options"):
        exchange = (
            shown_order(replace(question, gold=answer, options=options), question) or exchange
        )
    turns = tuple((str(asked), str(replied)) for asked, replied in _list(row, "shots"))
    prompt, system = _cell(row, "prompt"), _cell(row, "system") or None
    outcome, reply = _exported_reply(row)
    return Record(
        row.where,
        dataset,
        question,
        choose_task(_cell(row, "task")),
        _cell(row, "variant"),
        outcome,
        Request(prompt, system, turns=turns) if prompt else None,
        shown=Shown(options * (options != question.options), exchange, not _flag(row, "padding")),
        options_format=_cell(row, "options_format"),
        reply=reply,
    )


def _exported_reply(row: TableRow) -> tuple[Outcome | None, ReplyText | None]:
    finish, text = _cell(row, "finish"), _cell(row, "reply")
    if _cell(row, "verdict") == "missing":
        kind = _FAILURES.get(finish)
        return Failure(kind, _cell(row, "error")) if kind else None, None
    was_cut_off = _flag(row, "upstream_cut_off")
    has_first = was_cut_off is not None or row.get("upstream_reply") is not None
    first = ReplyText(_cell(row, "upstream_reply"), was_cut_off) if has_first else None
    asked, total, thought = (
        whole_number(row.get(f"{part}_tokens")) for part in ("prompt", "new", "thinking")
    )
    reasoning = _cell(row, "thinking") or None
    response = Response(text, finish, asked, total, reasoning=reasoning, thinking_tokens=thought)
    return response, ReplyText(_cell(row, "raw_reply") or text, _flag(row, "cut_off"), first)
