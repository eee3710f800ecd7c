"""The catalogs that a benchmark can be tested against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from steelyard.agreement.catalogs import layouts
from steelyard.agreement.downloads import CREDITS, FILES
from steelyard.agreement.names import july_model_key, november_model_key
from steelyard.agreement.tables.table import ScoreTable
from steelyard.core.downloads import fetch_all
from steelyard.core.errors import choose


@dataclass(frozen=True)
class Catalog:
    name: str
    tables: tuple[ScoreTable, ...] = ()
    """One for each source. A benchmark may be in several, and models are not matched yet."""
    members: tuple[str, ...] = ()
    """The benchmarks of BenchBench's own aggregate; empty where it defines none."""
    min_members: int | None = None
    """In how many of them BenchBench wants a model."""
    upstream_key: Callable[[str], str] = november_model_key
    credit: str = ""

    def as_published(self) -> "Catalog":
        """As BenchBench reads it: it cannot open lvbench, and never reverses AirBench."""
        tables = tuple(
            replace(table, columns=tuple(replace(c, lower_is_better=False) for c in table.columns))
            for table in self.tables
            if not table.columns[0].source.startswith("lvbench")
        )
        return replace(self, tables=tables)


_HOLISTIC = (
    *("agieval", "alpacaeval2_lc", "alpacav1", "alpacav2", "arc_c", "arena_elo", "arena_hard"),
    *("bbh", "eq_benchv2", "gpt4all", "hugging_6", "llmonitor", "magi", "mixeval", "mmlu"),
    *("mmlu_pro", "mt_bench", "olmes_average"),
)
# BenchBench's list names two more, which its catalog does not hold.
_NOVEMBER = (
    *("AlphacaEval v2lc", "Helm Classic", "Helm Lite", "HF OpenLLM v2", "LMSys Arena"),
    "OpenCompass Academic",
)
_Layout = Callable[[Sequence[Path]], list[ScoreTable]]
_KNOWN: list[tuple[Catalog, _Layout]] = [
    (Catalog("2024-11", members=_NOVEMBER, min_members=2), layouts.november),
    (Catalog("2024-07", (), _HOLISTIC, 5, july_model_key), layouts.july),
    (Catalog("holistic", (), (*_HOLISTIC, "biggen_mwr"), 5, july_model_key), layouts.july),
    (Catalog("epoch"), layouts.epoch),
    (Catalog("livebench"), layouts.livebench),
]
CATALOGS = (*(catalog.name for catalog, _ in _KNOWN), "none")
_ALIASES = {
    **{f"{prefix}-{name}": name for prefix in ("catalog", "benchbench") for name in CATALOGS[:3]},
    "november": "2024-11",
    "july": "2024-07",
    "epoch-2025-12": "epoch",
    "livebench-2026": "livebench",
}


def load_catalog(name: str) -> Catalog:
    """Downloaded on first use. `none` is empty, and needs no network."""
    name = choose("catalog", name, CATALOGS, _ALIASES)
    if name == "none":
        return Catalog(name)
    catalog, layout = _KNOWN[CATALOGS.index(name)]
    paths = fetch_all(FILES[name], "test your columns against each other with --catalog none")
    if name == "holistic":
        paths = [path for path in paths if path.stem.endswith("20240708")]
    return replace(catalog, tables=tuple(layout(paths)), credit=CREDITS[name])
