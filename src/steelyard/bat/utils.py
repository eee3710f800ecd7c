"""Load the table that BenchBench's walk-through compares with."""

from steelyard.agreement.catalogs import load_catalog
from steelyard.agreement.tables.reading import read_scores
from steelyard.bat.benchmark import Benchmark
from steelyard.core.files import StrPath

_PACKAGED = "assets/combined_holistic_20240708.csv"


def get_holistic_benchmark(file_name: StrPath = _PACKAGED) -> Benchmark:
    """Load the holistic table of July 2024, downloaded on first use, or else a file of yours."""
    tables = load_catalog("holistic").tables if file_name == _PACKAGED else [read_scores(file_name)]
    benchmark = Benchmark.from_tables(tables)
    benchmark.df = benchmark.df.drop(columns="tag")
    return benchmark
