"""However a table is saved it reads the same, and whatever a file holds there is no crash."""

import csv
import io
import math
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steelyard import SteelyardError
from steelyard.agreement import read_scores
from steelyard.agreement.names import parse
from tests.support.scores import wide_csv

quick = settings(max_examples=120, derandomize=True, database=None, deadline=None)

MODELS = [
    "GPT-4",
    "net 2 (70B)",
    'the "big" one',
    "=a+b",
    "org/net,v2",
    "a;b",
    "Zephyr-β",
    "模型-7",
]
BENCHMARKS = ["Sums", "Humanity's Quiz", "pass@1", "Q&A, hard", "2024 set", "Größe"]
CELLS = [
    *("", " ", "-", "N/A", "1", "85,2", "1.234", "1,234.5", "0.5", "7%", "3 ± 1", "1e999", "-2"),
    *("model", "Model", "score", "benchmark", "source", "stderr", "±", "size", "Average", "rank"),
    *(
        "lower_is_better",
        "gpt-4",
        "MMLU",
        "x",
        '"',
        "[a](b)",
        "<b>",
        "# note",
        "Unnamed: 0",
        "\\\\",
    ),
]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "scores.csv"

    def read(content):
        path.write_bytes(content)
        return read_scores(path)

    return read


def drawn_table(random):
    models, benchmarks = (
        random.sample(names, random.randint(2, 5)) for names in (MODELS, BENCHMARKS)
    )

    # Fractions or percentages, since a column that mixes the two is refused.
    ranges = random.choice([[(0, 0), (-100, 100)], [(0, 0), (-9999, 0), (101, 9999), (101, 9999)]])

    def score():
        return random.randint(*random.choice(ranges)) / 100

    # The first row and column are full, so that every model and benchmark has a score.
    rows = [
        [random.choice([score(), math.nan]) if i and j else score() for j in range(len(benchmarks))]
        for i in range(len(models))
    ]
    return models, benchmarks, rows


def saved(random, models, benchmarks, rows):
    def one_of(*choices):
        return random.choice(choices)

    mark, gap = one_of(".", ","), one_of("", "-", "\u2013", "\u2014", "N/A")
    form, linked = one_of("{}", "{}%", " {} ", "{} ± 1", "**{}**"), one_of("{}", "[{}](http://x/y)")
    models = [linked.format(model) for model in models]
    cells = [
        [gap if math.isnan(v) else form.format(f"{v:.2f}".replace(".", mark)) for v in row]
        for row in rows
    ]
    corner = one_of("model", "Model", "MODEL ")
    wide = [[corner, *benchmarks], *([m, *row] for m, row in zip(models, cells, strict=True))]
    transposed = [["Benchmark", *models], *zip(benchmarks, *cells, strict=True)]
    long = [[corner, "scenario", "score"]]
    long += [[m, *cell] for m, *row in wide[1:] for cell in zip(benchmarks, row, strict=True)]
    lines = one_of(wide, long, transposed)
    if index := one_of(None, [""], ["Unnamed: 0"]):
        lines = [[*index, *lines[0]], *([i, *line] for i, line in enumerate(lines[1:]))]
    lines = [*one_of([], [["Results, final"], []]), *lines[:2], *one_of([], [[]]), *lines[2:]]
    text = io.StringIO()
    style = {"delimiter": one_of(",", ";", "\t"), "lineterminator": one_of("\n", "\r\n")}
    csv.writer(text, quoting=one_of(csv.QUOTE_MINIMAL, csv.QUOTE_ALL), **style).writerows(lines)
    return text.getvalue().encode(one_of("utf-8", "utf-8-sig", "utf-16"))


@quick
@given(st.integers(0, 2**32))
def test_every_way_of_saving_reads_alike_and_so_does_the_export(read, seed):
    random = Random(seed)
    models, benchmarks, rows = drawn_table(random)
    first = read(saved(random, models, benchmarks, rows))
    for found in (first, read(wide_csv(first).encode())):
        assert (list(found.models), list(found.benchmarks)) == (models, benchmarks)
        np.testing.assert_array_equal(found.scores, rows)


@quick
@given(
    st.sampled_from(["", "model,a,b\n", "model,benchmark,score\n", "task,gpt-4,claude-2\n"]),
    st.lists(st.lists(st.sampled_from(CELLS), max_size=4), max_size=6),
    st.just(b"") | st.binary(max_size=8),
)
def test_any_file_gives_a_table_or_a_message_that_names_it(read, header, lines, tail):
    try:
        table = read((header + "\n".join(map(",".join, lines))).encode() + tail)
    except SteelyardError as error:
        if "scores.csv" not in str(error):
            raise
        return
    assert table.scores.shape == (len(set(table.models)), len(set(table.benchmarks)))
    assert np.isfinite(table.scores).any()
    assert not np.isinf(table.scores).any()
    assert all([*table.models, *table.benchmarks])


PARTS = ["Llama", "gpt", "org/", "3", "3.1", "70B", "v0.2", "it", "chat", "hf", "0613", "(05/13)"]


@quick
@given(st.lists(st.sampled_from(PARTS), min_size=1, max_size=5), st.sampled_from("-_ "))
def test_the_key_of_a_key_is_that_key(parts, separator):
    key = parse(separator.join(parts)).key
    assert parse(key).key == key
