"""Ranking benchmarks, comparing them in pairs, and choosing models for them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer

from steelyard import agreement
from steelyard.cli import options as o
from steelyard.cli.agreement import options as a
from steelyard.core.files import check_outputs
from steelyard.core.progress import note

if TYPE_CHECKING:
    from steelyard.core.result import Result

app = Typer()


@app.command()
def rank(
    tables: a.Tables = None,
    data: a.Data = "official",
    catalog: a.Catalog = None,
    aliases: a.Aliases = None,
    lower_is_better: a.LowerIsBetter = None,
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
    result = agreement.rank(
        **_inputs(tables, data, catalog, aliases, [out, report]),
        lower_is_better=lower_is_better or (),
        members=members or (),
        min_members=min_members,
        aggregate=aggregate,
        correlation=correlation,
        strategy=strategy,
        k=k,
        min_shared=min_shared,
        one_vote_per_source=one_vote_per_source,
        protocol=protocol,
        seed=seed,
        analyses=report is not None,
        progress=True,
    )
    _show(result, as_json, out, report)


@app.command()
def matrix(
    tables: a.Tables = None,
    data: a.Data = "official",
    catalog: a.Catalog = None,
    aliases: a.Aliases = None,
    lower_is_better: a.LowerIsBetter = None,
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
    result = agreement.matrix(
        **_inputs(tables, data, catalog, aliases, [out, report]),
        lower_is_better=lower_is_better or (),
        only=only or (),
        correlation=correlation,
        strategy=strategy,
        k=k,
        min_shared=min_shared,
        protocol=protocol,
        seed=seed,
        progress=True,
    )
    _show(result, as_json, out, report)


@app.command()
def recommend(
    tables: a.Tables = None,
    count: Annotated[int, Option("--count", "--limit", min=1, help="How many models.")] = 20,
    allowed: Annotated[
        Path | None, Option(help="A file of the models that you can run, one on each line.")
    ] = None,
    data: a.Data = "official",
    catalog: a.Catalog = None,
    aliases: a.Aliases = None,
    lower_is_better: a.LowerIsBetter = None,
    members: a.Members = None,
    min_members: a.MinMembers = None,
    aggregate: a.Aggregate = "auto",
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Choose the models to evaluate next, beyond those already in your table."""
    check_outputs([out, report], [allowed] if allowed else [])
    result = agreement.recommend(
        **_inputs(tables, data, catalog, aliases, [out, report]),
        count=count,
        allowed=allowed,
        lower_is_better=lower_is_better or (),
        members=members or (),
        min_members=min_members,
        aggregate=aggregate,
        protocol=protocol,
    )
    _show(result, as_json, out, report)


def _inputs(
    tables: list[Path] | None,
    data: str,
    catalog: str | None,
    aliases: Path | None,
    outputs: list[Path | None],
) -> dict[str, Any]:
    given: list[str | Path] = [*(tables or ()), *([] if data == "official" else [data])]
    check_outputs(outputs, [*given, aliases] if aliases else given)
    return {"table": given, "catalog": catalog, "aliases": aliases}


def _show(result: "Result", as_json: bool, out: Path | None, report: Path | None) -> None:
    from steelyard.agreement.views import remarks
    from steelyard.cli.output import show

    for remark in remarks(result):
        note(remark)
    show(result, agreement.view(result), as_json=as_json, out=out, report=report)
