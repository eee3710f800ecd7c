"""Rows from our Results, and from the result files of HLB's leaderboard."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steelyard.core.board import Row
from steelyard.core.hosting import Readers, template_provenance, template_results
from steelyard.core.redaction import public_name
from steelyard.core.result import Result
from steelyard.humanlike.scoring.estimates import OVERALL
from steelyard.humanlike.upstream import OVERALL_KEY, upstream_result


def _ours(result: Result, file: Path) -> Iterator[Row]:
    if result.details["kind"] != "comparison" and OVERALL in result.scores:
        yield Row(public_name(result.provenance.model or file.stem), [result])


def _published(record: Mapping[str, Any], file: Path) -> Iterator[Row]:
    results = template_results(record)
    if OVERALL_KEY in results:
        source = template_provenance(record)
        flat = {key: _bare(value) for key, value in results.items()}
        result = upstream_result({"results": flat}, Path(file.name))  # its notes are shown
        result.provenance = source.model_copy(update={"settings": result.provenance.settings})
        yield Row(str(source.model), [result])


def _bare(value: Any) -> Any:
    """The template puts each number under its metric's name, and HLB does not."""
    return next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value


READERS = Readers("humanlike", _ours, _published)
