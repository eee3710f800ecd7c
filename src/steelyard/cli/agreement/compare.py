"""Ranking benchmarks, comparing them in pairs, and choosing models for them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option, Typer

from steelyard import agreement
from steelyard.cli import options as o
from steelyard.cli.agreement import options as a
from steelyard.core.files import check_outputs
from steelyard.core.progress import note

app = Typer()


@app.command()
def rank(
    context: Context,
    tables: a.Tables = None,
    data: a.Data = "official",
    catalog: a.Catalog = None,
    aliases: a.Aliases = None,
    lower_is_better: a.LowerIsBetter = None,
    higher_is_better: a.HigherIsBetter = None,
    column: a.Column = None,
    model_column: a.ModelColumn = None,
    layout: a.Layout = None,
    sheet: a.Sheet = None,
    decimal: a.Decimal = None,
    members: a.Members = None,
    min_members: a.MinMembers = None,
    aggregate: a.Aggregate = "auto",
    correlation: a.Correlation = "kendall",
    strategy: a.Strategy = "random",
    k: a.K = None,
    min_shared: a.MinShared = 5,
    one_vote_per_source: Annotated[
        bool, Option("--one-vote-per-source", help="A source's sub-scores count as one peer.")
    ] = False,
    protocol: o.Protocol = "corrected",
    seed: o.Seed = 0,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Test each benchmark against an aggregate of the others, and give a verdict."""
    _run("rank", **context.params, analyses=report is not None, progress=True)


@app.command()
def matrix(
    context: Context,
    tables: a.Tables = None,
    data: a.Data = "official",
    catalog: a.Catalog = None,
    aliases: a.Aliases = None,
    lower_is_better: a.LowerIsBetter = None,
    higher_is_better: a.HigherIsBetter = None,
    column: a.Column = None,
    model_column: a.ModelColumn = None,
    layout: a.Layout = None,
    sheet: a.Sheet = None,
    decimal: a.Decimal = None,
    only: Annotated[
        list[str] | None, Option(metavar="A,B", help="These benchmarks and no others.")
    ] = None,
    correlation: a.Correlation = "kendall",
    strategy: a.Strategy = "random",
    k: a.K = None,
    min_shared: a.MinShared = 5,
    protocol: o.Protocol = "corrected",
    seed: o.Seed = 0,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Correlate every benchmark with every other."""
    _run("matrix", **context.params, progress=True)


@app.command()
def recommend(
    context: Context,
    tables: a.Tables = None,
    count: Annotated[int, Option("--count", "--limit", min=1, help="How many models.")] = 20,
    allowed: Annotated[
        Path | None, Option(help="A file of the models that you can run, one on each line.")
    ] = None,
    data: a.Data = "official",
    catalog: a.Catalog = None,
    aliases: a.Aliases = None,
    lower_is_better: a.LowerIsBetter = None,
    higher_is_better: a.HigherIsBetter = None,
    column: a.Column = None,
    model_column: a.ModelColumn = None,
    layout: a.Layout = None,
    sheet: a.Sheet = None,
    decimal: a.Decimal = None,
    members: a.Members = None,
    min_members: a.MinMembers = None,
    aggregate: a.Aggregate = "auto",
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Choose the models to evaluate next, beyond those already in your table."""
    _run("recommend", **context.params)


def _run(
    command: str,
    tables: Sequence[str] | None,
    data: str,
    as_json: bool,
    out: Path | None,
    report: Path | None,
    **options: Any,
) -> None:
    """Every other option has the name of its argument in Python."""
    given = [*(tables or ()), *([] if data == "official" else [data])]
    options = {name: value for name, value in options.items() if value not in (None, ())}
    lists = [options[name] for name in ("aliases", "allowed") if name in options]
    check_outputs([out, report], [*given, *lists])
    from steelyard.agreement.views import remarks
    from steelyard.cli.output import show

    result = getattr(agreement, command)(given, **options)
    for remark in remarks(result):
        note(remark)
    show(result, agreement.view(result), as_json=as_json, out=out, report=report)
