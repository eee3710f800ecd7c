"""A run's replies with their prompts and codes: to export, to look through, and to score again.

A run writes two tables. `REPLIES` is the one that people correct, so it has the last word on codes.
`TRANSCRIPTS` adds what would crowd a spreadsheet: prompts, thinking, endings and tokens.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from steelyard.core import transcripts as exports
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path, check_outputs, is_folder, too_new
from steelyard.core.progress import note
from steelyard.core.rows import TableRow, column_key
from steelyard.core.runs import RESULT
from steelyard.core.tables import Table, read_table
from steelyard.core.transcripts import Columns, Item, Row, Transcripts
from steelyard.humanlike.coding.inputs import OTHER
from steelyard.humanlike.columns import FORMAT_COLUMN
from steelyard.humanlike.measures import Measured
from steelyard.humanlike.options import REPLIES, TRANSCRIPTS
from steelyard.humanlike.replies import FORMAT, read_replies
from steelyard.humanlike.results import HumanlikeScores, shares_text
from steelyard.humanlike.scales import SCALE_COLUMN, Scale, scale_text
from steelyard.humanlike.trials import SECOND_COMPLETION, CellName, NameSpellings, Trial, text_of
from steelyard.models.generation import Failure, Response

if TYPE_CHECKING:
    import pandas

COLUMNS: Columns = {
    **dict.fromkeys(("model", "experiment", "cell", "item", "condition", "order"), str),
    **dict.fromkeys(("stimulus", "system", "prompt", "thinking", "reply", "answer_read"), str),
    **dict.fromkeys(("code", "second_code"), str),
    "probability": float,
    **dict.fromkeys(("finish", "error"), str),
    **dict.fromkeys(exports.TOKENS, int),
    "people": str,
    "similarity": float,
    # With the rest, `score` gives the run's own scores from the table.
    **dict.fromkeys(("coded_text", "measure", "data", "rating_scale"), str),
    "cut_off": bool,
}
_ROLES = {"dataset": "experiment", "id": "item", "question": "stimulus", "variant": "condition"}
_ROLES |= {"verdict": "code", "answer": "people"}
_IN_REPLIES = {
    **{name: name for name in ("model", "item", "condition", "measure", "data")},
    "order": "Factor 2",
    "stimulus": "Shown",
    "code": "Coding",
    "rating_scale": SCALE_COLUMN,
}
_MAX_MB = 4096


def transcripts(folder: StrPath, *, progress: bool = True) -> "pandas.DataFrame":
    """Give a frame with one row for each reply of a run: its prompt, thinking, code and tokens."""
    return read_transcripts(folder, progress=progress).to_frame(progress=progress)


def export(folder: StrPath, out: StrPath, *, progress: bool = True) -> None:
    """Write the table that `transcripts` gives as .csv, .parquet or .jsonl. `score` reads it."""
    exports.check_export(out)
    check_outputs([out], [as_path(folder) / TRANSCRIPTS])
    read_transcripts(folder, progress=progress).write(out, progress=progress)


def is_run(folder: Path) -> bool:
    """Tell whether a folder holds the replies of a run, which may have stopped before its end."""
    return any((folder / name).is_file() for name in (REPLIES, TRANSCRIPTS))


def is_run_table(file: Path) -> bool:
    """Tell whether a file is a run's table of replies, or an export of one."""
    columns = {"experiment": (), FORMAT_COLUMN: (exports.FORMAT_COLUMN,)}
    with suppress(SteelyardError):
        return bool(read_table(file, columns, limit_mb=_MAX_MB))
    return False


def read_transcripts(source: StrPath, *, progress: bool = False) -> Transcripts:
    """Read a run's folder, with any corrections that were made in its table of replies."""
    folder = as_path(source)
    if not is_run(folder):
        advice = " If its run was interrupted, the same command resumes it." * is_folder(folder)
        raise SteelyardError(f"There is no {REPLIES} in {source}.{advice}")
    has_replies, has_prompts = ((folder / name).is_file() for name in (REPLIES, TRANSCRIPTS))
    rows = list(_recorded(folder / TRANSCRIPTS)) if has_prompts else []
    if has_replies:
        rows = list(_corrected(rows, _one_a_reply(_listed(folder / REPLIES))))
    if progress and not has_prompts:
        note(
            f"{source} has no {TRANSCRIPTS}, so its prompts, endings and tokens are left empty. "
            "The run's own command adds them from the stored responses; give an endpoint --reuse."
        )
    scored, by_item = _scored_cells(folder), defaultdict(list)
    for row in rows:
        row |= scored.get(row["cell"], {})
        if found := _mention([row.get("answer_read")], row.get("reply") or ""):
            row["span"] = found.span()
        by_item[f"{row['experiment']}.{row.get('item') or row['cell']}"].append(row)
    items = []
    for key, own in by_item.items():
        scores = {row["cell"]: row["similarity"] for row in own if "similarity" in row}
        items.append(Item(key, own, score=fmean(scores.values()) if scores else None))
    return Transcripts(rows[0].get("model") or str(source), COLUMNS, len(items), items, _ROLES)


def write_transcripts(
    path: Path,
    measured: Measured,
    chat: bool,
    of_run: Mapping[str, str],
    scales: Mapping[CellName, Scale],
) -> None:
    """Keep each reply of a run with its prompt, and each request that got none."""
    asked: dict[int, Row] = {}

    def of_trial(trial: Trial) -> Row:
        if id(trial) not in asked:
            (prompt, system), stimulus = trial.messages(chat), trial.stimulus
            asked[id(trial)] = {
                **of_run,
                "experiment": trial.cell.experiment,
                "cell": trial.cell.id,
                "item": stimulus.item,
                "condition": stimulus.condition,
                "order": stimulus.factor,
                "stimulus": trial.shown,
                "system": system,
                "prompt": prompt,
                "rating_scale": scale_text(scales[trial.cell]) if trial.cell in scales else None,
            }
        return asked[id(trial)]

    def replies() -> Iterator[Row]:
        options: dict[int, Mapping[str, str]] = {}
        for one in measured.observations:
            assert one.trial is not None
            row = of_trial(one.trial) | {"experiment": one.cell.experiment, "code": one.code}
            row |= {"measure": one.measure, "coded_text": one.reply}
            if one.response is None:
                yield row | {"probability": one.weight, "answer_read": one.reply}
                continue
            offered = options.get(key := id(one.trial)) or options.setdefault(
                key, one.trial.options
            )
            answer = one.response.answer
            said = _mention([text for text, code in offered.items() if code == one.code], answer)
            if one.reply == answer.strip():
                del row["coded_text"]
            yield row | _response_cells(one.response) | {"answer_read": said and said[0]}

    rows = _one_a_reply(replies()) + [
        of_trial(trial) | {"finish": outcome.kind, "error": outcome.message}
        for trial, outcome in measured.outcomes
        if isinstance(outcome, Failure)
    ]
    Transcripts(of_run["model"], COLUMNS, len(rows), (Item("", [row]) for row in rows)).write(path)


def is_export(table: Table) -> bool:
    """Tell whether `export` wrote a table."""
    return column_key(exports.FORMAT_COLUMN) in table.rows[0].cells


def as_replies(table: Table, name: Path) -> tuple[Table, dict[str, Any]]:
    """Turn an export into a run's table of replies, and the details on those left unfinished."""
    replies, ended = [], []
    for source, row in zip(table.rows, _exported(table, name), strict=True):
        is_failure, is_empty = bool(row.get("error")), not str(row.get("reply", "")).strip()
        is_cut_off = str(row.get("cut_off")).casefold() == "true"
        is_undecided = is_cut_off and OTHER in (row.get("code"), row.get("second_code"))
        is_lost = is_failure or (is_cut_off and is_empty)
        ended.append((NameSpellings().cell_of(source).id, is_lost, is_undecided))
        if is_failure:
            continue
        cells = {column_key(column): row.get(ours) for ours, column in _IN_REPLIES.items()}
        cells |= {key: row.get(key) for key in ("experiment", "cell", "probability")}
        cells |= {"response": _coded_text(row), column_key(FORMAT_COLUMN): FORMAT}
        replies.append(TableRow(source.where, cells))
        if code := row.get("second_code"):
            second = {"experiment": SECOND_COMPLETION, "coding": code}
            replies.append(TableRow(source.where, cells | second))
    if not replies:
        raise SteelyardError(f"No request in {name} got a reply.")
    n_unavailable = sum(text_of(row, "finish") == "unavailable" for row in table.rows)
    return Table(replies, table.notes), unfinished(ended) | {"unavailable": n_unavailable}


def unfinished(ended: Iterable[tuple[str, bool, bool]]) -> dict[str, Any]:
    """Work out the details `unfinished` and `cut_off`.

    Each request gives its cell's id, whether it got no answer, and whether its reply was cut off
    with the code `Other`.
    """
    totals, lost, cut_off = Counter[str](), Counter[str](), Counter[str]()
    for cell, is_lost, is_undecided in ended:
        totals[cell] += 1
        if is_lost or is_undecided:
            (lost if is_lost else cut_off)[cell] += 1
    counts = {"unfinished": lost} | ({"cut_off": cut_off} if cut_off else {})
    return {name: {cell: n / totals[cell] for cell, n in of.items()} for name, of in counts.items()}


def _response_cells(response: Response) -> Row:
    return {
        "thinking": response.thinking or None,
        "reply": response.answer,
        "finish": response.finish,
        "cut_off": response.is_cut_off,
        **{name: getattr(response, name) for name in exports.TOKENS},
    }


def _mention(answers: Iterable[str | None], reply: str) -> re.Match[str] | None:
    """Find where a reply first names one of these answers."""
    spelled = "|".join(map(re.escape, sorted(filter(None, answers), key=len, reverse=True)))
    return re.search(rf"(?<!\w)(?:{spelled})(?!\w)", reply, re.IGNORECASE) if spelled else None


def _coded_text(row: Row) -> str:
    """Give the text that the coder read. A base model's reply is cut where its answer ends."""
    return str(row.get("coded_text", row.get("reply", "")))


def _one_a_reply(rows: Iterable[Row]) -> list[Row]:
    """Join the two rows that a reply to upstream's E5 makes, one for each completion."""
    every, seconds = list(rows), defaultdict[object, deque[Row]](deque)
    for row in every:
        if row["experiment"] == SECOND_COMPLETION:
            seconds[row["cell"].rpartition("_")[0]].append(row)
    for row in every:
        if row["experiment"] == "E5" and (waiting := seconds[row["cell"].rpartition("_")[0]]):
            row["second_code"] = waiting.popleft().get("code")
    return [row for row in every if row["experiment"] != SECOND_COMPLETION]


def _exported(table: Table, name: Path) -> Iterator[Row]:
    """Give an export's rows under our names, with their text as it was and no empty cells."""
    if (written := text_of(table.rows[0], exports.FORMAT_COLUMN)) != str(exports.FORMAT):
        raise too_new(name, "transcript", quote(written), exports.FORMAT)
    keys = {column: column_key(column) for column in COLUMNS}
    for row in table.rows:
        yield {
            column: exports.unescape(cell) if isinstance(cell, str) else cell
            for column, key in keys.items()
            if (cell := row.cells.get(key)) not in (None, "")
        }


def _recorded(file: Path) -> Iterator[Row]:
    needed = dict.fromkeys(("experiment", "cell", exports.FORMAT_COLUMN), ())
    return _exported(read_table(file, needed, limit_mb=_MAX_MB), file)


def _listed(file: Path) -> Iterator[Row]:
    names = NameSpellings()
    for source in read_replies(file).rows:
        cell, text = names.cell_of(source), str(source.get("Response") or "")
        row: Row = {ours: text_of(source, column) or None for ours, column in _IN_REPLIES.items()}
        row |= {"experiment": cell.experiment, "cell": cell.id}
        if (share := source.get("Probability")) is None:
            yield row | {"reply": text}
            continue
        try:
            probability = float(str(share).replace(",", "."))
        except ValueError as error:
            raise source.error(f"a probability is a number, not {quote(share)}") from error
        yield row | {"probability": probability, "answer_read": text, "coded_text": text}


def _corrected(recorded: Iterable[Row], listed: Iterable[Row]) -> Iterator[Row]:
    """Complete each `listed` row from its `recorded` one, whatever was sorted or deleted."""

    def key(row: Row) -> tuple[object, ...]:
        letters = re.sub(r"[\s\0]|\\u[\da-f]{4}|[\ud800-\udfff]", "", _coded_text(row))
        return row["cell"], row.get("order"), letters

    waiting, failures = defaultdict[object, deque[Row]](deque), list[Row]()
    for row in recorded:
        (failures if "error" in row else waiting[key(row)]).append(row)
    for row in listed:
        whole = same.popleft() if (same := waiting[key(row)]) else row
        if whole.get("code") != row["code"]:
            whole.pop("answer_read", None)
        yield whole | {name: row.get(name) for name in ("code", "second_code", "probability")}
    yield from failures


def _scored_cells(folder: Path) -> dict[str, Row]:
    """Give people's shares and the similarity of each cell, from the run's Result if it has one."""
    found: dict[str, Row] = {}
    with suppress(SteelyardError):
        for record in HumanlikeScores.load(folder / RESULT).details["experiments"].values():
            for cell in record["cells"]:
                if cell["human"]:
                    found[cell["id"]] = {"people": shares_text(cell["human"], record["codes"])}
                if (similarity := cell.get("similarity")) is not None:
                    found[cell["id"]]["similarity"] = similarity
    return found
