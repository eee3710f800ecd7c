"""Scores replies that are already there. No model is needed."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.result import Provenance, Result
from steelyard.core.tables import Table
from steelyard.humanlike import upstream
from steelyard.humanlike.cells import Names, text_of
from steelyard.humanlike.comparing import RESULT
from steelyard.humanlike.replies import Reader, read_rows
from steelyard.humanlike.scoring.result import Rules, build_result
from steelyard.humanlike.sources.loading import built_in, load_stimuli, with_people
from steelyard.humanlike.sources.source import Source

REPLIES = "replies.csv"

_SHARES = TypeAdapter(dict[str, Annotated[float, Field(ge=0, le=1)]])
_COUNTS = TypeAdapter(dict[str, int])


def score(
    file: StrPath,
    human: StrPath | None = None,
    *,
    data: StrPath | None = None,
    recode: bool = False,
    other: str = "keep",
    overall: str | None = None,
    protocol: str = "corrected",
    seed: int = 0,
) -> Result:
    """Score a model's table of replies, codes, counts or probabilities against people's.

    Args:
        file: the table, a run's folder, or one of upstream's results files, which is only read.
        human: a table of the same kinds, `official` or `open`. By default the people of `data`.
        data: the stimuli. By default those that a run's table names, or else `official`.
        recode: code the model's replies again, whatever codes the table holds.
        other: `keep` it as a third code, or `drop` it on both sides.
        overall: the mean of the `experiments` or of the `cells`.
    """
    rules, path = Rules.of(other, overall, protocol, seed), as_path(file)
    if upstream.is_results_file(path):
        if human is not None or data is not None:
            raise SteelyardError(f"{file} holds scores and no replies. Give it alone to read it.")
        return upstream.read_upstream(path)
    path = path / REPLIES if is_folder(path) else path
    table = read_rows(path)
    source, people = _stimuli(table, data, human, rules)
    reader = Reader(source.trials, rules.protocol)
    if people is not None:
        source = with_people(source, people, reader, rules.protocol)
    if source.people:
        reader.know(source.people)
    model = reader.read(str(path), table, recode=recode)
    flags: dict[str, Any] = {"human": human and os.fspath(human), "data": data and os.fspath(data)}
    flags |= {"recode": recode} if recode else {}
    provenance = Provenance(
        model=_only(table, "Model") or str(path),
        settings=flags,
        command=command(["score", os.fspath(file)], flags, rules),
    )
    result = build_result(model, source, rules, provenance)
    if path.name == REPLIES and text_of(table.rows[0], "Steelyard format"):
        _add_asking(result, path.with_name(RESULT))
    return result


def _add_asking(result: Result, file: Path) -> None:
    """A run's table has no row for a request that failed, and does not say how it was sampled."""
    if not file.is_file() or (run := Result.load(file)).provenance.model != result.provenance.model:
        return
    try:
        result.details["unfinished"] = _SHARES.validate_python(run.details.get("unfinished", {}))
        if ignored := _COUNTS.validate_python(run.provenance.settings.get("ignored", {})):
            result.provenance.settings["ignored"] = ignored
    except ValidationError as error:
        raise SteelyardError(f"{file} is not as its run wrote it. Move it away.") from error


def command(words: Sequence[str], flags: Mapping[str, Any], rules: Rules) -> str:
    arguments = ["steelyard", "humanlike", *words]
    every = {**flags, **rules.flags, "protocol": rules.protocol, "seed": rules.seed}
    for name, value in every.items():
        if value is not None and value is not False:
            flag = "--" + name.replace("_", "-")
            arguments += [flag] if value is True else [flag, str(value)]
    return shlex.join(arguments)


def _stimuli(
    table: Table, data: StrPath | None, human: StrPath | None, rules: Rules
) -> tuple[Source, StrPath | None]:
    """The source, and the people to set beside it if they are not its own."""
    written = _only(table, "Data") if text_of(table.rows[0], "Steelyard format") else ""
    if written and built_in(data) not in (None, written):
        raise SteelyardError(f"These replies are to the stimuli of {written}, not of {data}.")
    data = data or built_in(written) or ("open" if built_in(human) == "open" else None)
    if written and data is None and human is None:
        raise SteelyardError(
            f"These replies are to the stimuli of {quote(written, 200)}. Name that table with "
            "--data, or people's replies to it with --human."
        )
    if data is None:
        return Source(written or "your table"), human or "official"
    experiments = None
    if built_in(data) and written:  # so that a part of a run needs only that part's files
        names = Names()
        experiments = sorted({names.cell(row).experiment for row in table.rows} - {"E51"})
    return load_stimuli(data, experiments, rules.protocol), human


def _only(table: Table, column: str) -> str:
    values = sorted({text_of(row, column) for row in table.rows} - {""})
    if len(values) > 1:
        raise SteelyardError(
            f"The column {column!r} holds both {quote(values[0])} and {quote(values[1])}. "
            "Score one at a time."
        )
    return values[0] if values else ""
