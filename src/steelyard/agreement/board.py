"""Supply the agreement board's pages. It takes no submissions, so it is not a `core.Board`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from steelyard.agreement import charts, names, short_names, views, wording
from steelyard.agreement.catalogs import CANDIDATES, FILES, Catalog, load_catalog
from steelyard.agreement.joining import join_tables
from steelyard.agreement.options import DEFAULT_CATALOG
from steelyard.agreement.results import RankedBenchmark
from steelyard.agreement.running import clean
from steelyard.agreement.tables import headings
from steelyard.agreement.tables.reading import EXAMPLE, read_scores
from steelyard.agreement.tables.table import Column, ScoreTable
from steelyard.core.board import About
from steelyard.core.downloads import DATA_VARIABLE, locate_all
from steelyard.core.errors import choose
from steelyard.core.result import Result, format_score
from steelyard.core.view import Chart, Grid, View

NAME = "agreement"
TITLE = "Benchmark agreement"
PAPER = "https://arxiv.org/abs/2407.13696"
SIMULATED = "simulated"
NO_CATALOG = (
    "No catalog of real benchmarks is on this server, and a visit never makes it download one. "
    f"Its operator can run `steelyard data fetch catalog-{DEFAULT_CATALOG}`, and the same for "
    f"`catalog-recent`, or set {DATA_VARIABLE} to a folder that holds the files."
)
STRATEGIES = {
    "random": "Random models",
    "top": "Top of the aggregate",
    "middle": "Middle of the aggregate",
    "bottom": "Bottom of the aggregate",
    "adjacent": "Neighbours in the aggregate",
}
MAX_UPLOAD_MB = 2
MAX_UPLOAD_MODELS = 2000
MAX_UPLOAD_BENCHMARKS = 50

ABOUT = About(
    question="Does a benchmark rank models as the others do?",
    method="""\
A catalog is a set of published scores. The catalog 2024-11 is BenchBench's own, and the catalog \
recent joins LiveBench, Epoch AI and LMArena. The others hold older or partial copies of these. A \
server shows those that its operator has fetched, with their dates and licences below the table.

Several benchmarks, the members, are merged into one ranking of models, the aggregate. Every \
benchmark is correlated with the aggregate on the models that they share; a member is left out of \
the aggregate that it is tested against. Intervals are 95% intervals over the models.

A correlation alone has no pass mark, so it is set among those of the catalog's benchmarks: \
z = (its correlation - their mean) / their standard deviation. Among five sources or more, \
a source's sub-scores share one vote. The line is at z = -1, or at a correlation of 0 if that is \
higher. A benchmark agrees if a one-sided test at 5% puts it above the line, and disagrees if one \
puts it below; a question mark means that its interval still reaches the line. Otherwise the \
verdict is unclear, and "+4" means that about four more models would settle it. Ranks follow the \
interval's lower end, so that a few lucky models cannot lead. Neighbouring ranks seldom differ for \
certain.

BenchBench names four pitfalls. There is no standard method, so published tests cannot be \
compared. A single reference is an arbitrary choice, and another one often gives another verdict; \
that is why the reference here is an aggregate. A few models of like strength agree far less than \
a wide sample does. And a correlation is trusted too far: Kendall's and Pearson's differ by more \
than most thresholds allow.

Low agreement need not be a fault. It may mean that a benchmark measures something new.""",
    submitting=f"""\
Upload a table of your benchmark's scores: CSV or xlsx, a row for each model and a column for each \
benchmark, with up to {MAX_UPLOAD_MODELS:,} models and {MAX_UPLOAD_BENCHMARKS} benchmarks in \
{MAX_UPLOAD_MB} MB. It is tested against the catalog that holds most of its models, unless you \
choose another. It needs 5 models in common with the aggregate, and 10 or more for a verdict \
worth having. The page shows how it read the table and matched its names, and you can correct \
both there. The table is shown to your browser alone, joins neither the aggregate nor the public \
board, and stays in the server's memory until you remove it or newer uploads push it out.

On your own machine, `pip install .` in a copy of Steelyard and `steelyard agreement rank \
scores.csv --report report.html` give the same test with every option, and `steelyard agreement \
recommend scores.csv` says which models to evaluate next.""",
    citation="""\
@misc{perlitz2024benchbench,
  title = {Do These {LLM} Benchmarks Agree? Fixing Benchmark Evaluation with {BenchBench}},
  author = {Perlitz, Yotam and Gera, Ariel and Arviv, Ofir and Yehudai, Asaf and Bandel, Elron
            and Shnarch, Eyal and Shmueli-Scheuer, Michal and Choshen, Leshem},
  year = {2024},
  eprint = {2407.13696},
  archivePrefix = {arXiv}
}""",
)


def catalogs_here() -> list[str]:
    """List the catalogs that need no download, the default first and the simulated one last."""
    return [*(name for name, files in FILES.items() if all(locate_all(files))), SIMULATED]


@cache
def catalog(name: str) -> Catalog:
    """Load a catalog, or the simulated example as one, once for each process."""
    if name != SIMULATED:
        return load_catalog(name)
    table = read_scores(EXAMPLE)
    columns = tuple(replace(c, source="simulated example", from_user=False) for c in table.columns)
    return Catalog(name, (replace(table, columns=columns),), credit="Simulated data")


def candidates(here: Sequence[str]) -> tuple[str, ...]:
    """Name the catalogs among which overlap chooses: the command's, or else all the real ones."""
    if {*CANDIDATES} <= {*here}:
        return CANDIDATES
    return tuple(name for name in here if name != SIMULATED) or (SIMULATED,)


def catalog_for(tables: Sequence[ScoreTable], name: str, aliases: Mapping[str, str]) -> Catalog:
    """Choose the catalog for these tables. Real models cannot be tested on the simulated one."""
    chosen = catalog(name)
    if name == SIMULATED and tables:
        models = {model for table in tables for model in table.models}
        if models <= join_tables(tables, chosen, aliases=aliases).unmatched.keys():
            return load_catalog("none")
    return chosen


def table_of(columns: Mapping[Column, Mapping[str, float]]) -> ScoreTable:
    """Build a table from each benchmark's scores by model."""
    models = sorted({model for scores in columns.values() for model in scores})
    scores = [[known.get(model, np.nan) for known in columns.values()] for model in models]
    return ScoreTable(tuple(models), tuple(columns), np.array(scores, dtype=np.float64))


def example(result: Result) -> str:
    """Write a CSV to upload, of a made-up benchmark on models of the Result's aggregate."""
    best_first = list(result.details["aggregate"]["scores"])
    models = best_first[:: max(1, len(best_first) // 20)]
    scores = np.linspace(80, 30, len(models)) + np.random.default_rng(0).normal(0, 6, len(models))
    column = Column("My benchmark (simulated scores)", "example")
    table = table_of({column: dict(zip(models, scores.round(1).tolist(), strict=True))})
    return clean(table).wide_csv()


def histogram(result: Result, name: str) -> Chart:
    """Plot the other benchmarks' correlations, with a line at that of the named one."""
    rows, chosen = result.details["benchmarks"], _benchmark(result, name)
    others = [row for row in rows if row is not chosen]
    correlation = wording.correlation_name(result)
    return _fixed(charts.histogram(others, [chosen], result.details["peers"], correlation))


def benchmark_view(result: Result, name: str) -> View:
    """Lay out the page of one benchmark."""
    row = _benchmark(result, name)
    blocks: list[Chart | Grid] = [histogram(result, name)]
    if "ranks" in row:
        blocks.append(_fixed(charts.scatter([row])))
    if row["disagreements"]:
        blocks.append(views.disagreements_grid([row]))
    correlation, caption = wording.correlation_name(result), wording.standings_caption(result)
    summary = views.standings_grid("Against the aggregate", [row], correlation, caption)
    return View(row["name"], f"From {row['source']}", [summary], blocks)


def pair_grid(matrix: Result) -> Grid:
    """Tabulate the correlation in a matrix of two benchmarks."""
    [(name, score)] = matrix.scores.items()
    shared, p = (matrix.details[key][0][1] for key in ("shared", "p"))
    line = [name, format_score(score, 2), f"{shared:,}", wording.p_value(p)]
    header = ["Pair", wording.correlation_name(matrix), "Models", "p"]
    return Grid("Against each other", header, [line])


def model_scores(model: str, here: Sequence[str]) -> list[Grid]:
    """Tabulate a model's scores in each of these catalogs that has it, under any spelling."""
    repeated = ("epoch", "livebench") if "recent" in here else ()
    return [grid for one in here if one not in repeated and (grid := _scores_in(one, model)).rows]


def forget_names() -> None:
    """Empty the caches that hold the names of visitors' columns and models."""
    for module in (headings, names, short_names):
        for function in vars(module).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()


def _scores_in(name: str, model: str) -> Grid:
    table = joined(name)
    keys = names.match_names([*table.models, model])
    lines = []
    for row in (i for i, known in enumerate(table.models) if keys[known] == keys[model]):
        for column, written, scores in zip(
            table.columns, table.scores[row], table.oriented.T, strict=True
        ):
            if not np.isnan(written):
                place = f"{1 + (scores > scores[row]).sum()} of {(~np.isnan(scores)).sum()}"
                lines.append([column.name, f"{written:g}", place])
    credit = f"As published. From {catalog(name).credit}."
    return Grid(f"In the catalog {name}", ["Benchmark", "Score", "Rank"], lines, credit)


@cache
def joined(name: str) -> ScoreTable:
    """Give a catalog as one table, with a column for each benchmark."""
    return join_tables([], catalog(name)).table


def _benchmark(result: Result, name: str) -> RankedBenchmark:
    rows = {row["name"]: row for row in result.details["benchmarks"]}
    return rows.get(name) or rows[choose("benchmark", name, rows)]


def _fixed(chart: Chart) -> Chart:
    """Remove a chart's menu of benchmarks. On the site, the address says which one is shown."""
    return replace(chart, layout={k: v for k, v in chart.layout.items() if k != "updatemenus"})
