"""From rows to pairs: the hub's files, spreadsheets, splits and balancing."""

import csv
import io
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from steelyard import SteelyardError, causal
from steelyard.causal.data import ExperimentData, balanced
from steelyard.tasks import ioi, ravel
from steelyard.tasks.sources import read_rows
from tests.support import planted
from tests.support.server import publish_dataset, python_with_hub

RAVEL = "ravel", "53dc7a4dbe84276567b895d8fb608b3f169b9276"
ARC = "arc_easy", "be6999b975e8348387cc9a21f3c8b6be8021e7d6"
ROWS = ravel.generate("validation", 2)
STORE = """
import json
from steelyard.app.doctor import DATASETS
from steelyard.core.downloads import store
print(json.dumps([str(store(DATASETS[name].files[1])) for name in ("ravel", "arc_easy")]))
"""


def parquet():
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), content)
    return content.getvalue()


def test_parquet_is_stored_as_parquet(server, tmp_path):
    for (repo, commit), stem in ((RAVEL, "val"), (ARC, "validation")):
        name = f"data/{stem}-00000-of-00001.parquet"
        publish_dataset(server, repo, commit, {name: ""})
        server.files[f"/datasets/mib-bench/{repo}/resolve/{commit}/{name}"] = parquet()
    done = python_with_hub(server, tmp_path, "-c", STORE, STEELYARD_DATA=tmp_path / "data")
    names = "ravel/data/val-00000-of-00001.parquet", "arc_easy/validation.parquet"
    stored = [tmp_path / "data/mib-bench" / name for name in names]
    assert json.loads(done.stdout or "[]") == list(map(str, stored)), done.stderr
    assert all(pq.read_table(file).to_pylist() == ROWS for file in stored)


@pytest.mark.parametrize("name", ["data/val-00000-of-00001.parquet", "validation.jsonl"])
def test_a_fetched_split_opens_as_official_and_as_a_folder(tmp_path, monkeypatch, name):
    folder = tmp_path / "mib-bench/ravel"
    (folder / "data").mkdir(parents=True)
    (folder / name).write_bytes(parquet())
    monkeypatch.setenv("STEELYARD_DATA", str(tmp_path))
    for data in ("official", folder):
        found = read_rows("ravel", causal.load_task("ravel").source, data, "validation")
        assert [row.text("prompt") for row in found.rows] == [row["prompt"] for row in ROWS]


def flat(row, prefix=""):
    cells = {}
    for key, value in row.items():
        cells |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return cells


@pytest.mark.parametrize("name", ["ioi", "mcqa", "arithmetic_addition", "ravel"])
def test_a_spreadsheet_gives_the_pairs_of_its_json(name, tmp_path):
    task = causal.load_task(name)
    rows = task.source.starter("test")[:6]
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        lines = [[column.upper() for column in flat(rows[0])], []]
        lines += [
            [json.dumps(cell) if isinstance(cell, list) else cell for cell in flat(row).values()]
            for row in rows
        ]
        csv.writer(file, delimiter=";").writerows([["My rows"], *lines])
    assert causal.load_pairs(task, tmp_path / "rows.csv").hash == causal.load_pairs(task, rows).hash


def test_balancing_keeps_as_many_other_questions_as_those_about_the_variable():
    task = causal.load_task("ravel")
    pairs = causal.load_pairs(task, "starter", limit=60)
    kept = balanced(pairs, task.asked, "Language", task.variables, seed=0)
    asked = Counter(p.base[task.asked] for p in kept.pairs if p.set == "attribute")
    assert asked == {"Language": 20, "Country": 10, "Continent": 10}


def test_arc_trains_on_validation_too_and_leaves_out_other_numbers_of_options(tmp_path):
    for seed, split in enumerate(("train", "validation", "test")):
        rows = planted.choice_rows(3, seed)
        rows[0]["choices"]["label"] = list("ABC")
        (tmp_path / f"{split}.json").write_text(json.dumps(rows))
    inputs = ExperimentData(causal.Experiment("ARC_easy", "answer", tmp_path), "")
    assert (len(inputs.train.pairs), len(inputs.test.pairs), inputs.test.outside) == (12, 6, 1)
    assert inputs.validation is None


def test_work_is_resumed_only_on_the_same_rows_and_coefficients(tmp_path):
    def key(data):
        experiment = causal.Experiment("ioi", "output_token", data, coefficients=fit)
        return json.dumps(ExperimentData(experiment, "").key())

    rows, file, fit = ioi.generate("test", 3), tmp_path / "test.json", tmp_path / "fit.json"
    file.write_text(json.dumps(rows))
    fit.write_text("{}")
    keys = [key(file), key(tmp_path)]  # a split is balanced, and a single file is not
    assert key(file) == keys[0]
    file.write_text(json.dumps(rows[::-1]))  # the order decides the halves and the batches
    keys.append(key(file))
    fit.write_text('{"default": {}}')
    assert len({*keys, key(file)}) == 4


def test_official_rows_come_from_the_hub_filtered_and_shuffled_as_in_mib(server, tmp_path):
    sums, cities = planted.sum_rows(9, seed=0), ravel.generate("validation", 2)
    sums[0] = sums[0] | {"prompt": "1 + 2 =", "num_digit": 1}
    commits = "d56d68b7b1d8f9c7e9a262ec1f89331ed52c7516", "53dc7a4dbe84276567b895d8fb608b3f169b9276"
    publish_dataset(server, "arithmetic_addition", commits[0], {"test.json": sums})
    publish_dataset(server, "ravel", commits[1], {"val.json": cities})
    program = """
from steelyard import causal
from steelyard.tasks.sources import read_rows
pairs = causal.load_pairs(causal.load_task("arithmetic"), limit=4, sets=["random"])
cities = read_rows("ravel", causal.load_task("ravel").source, "official", "validation")
print(*(pair.row for pair in pairs.pairs), len(cities.rows))
"""
    done = python_with_hub(server, tmp_path, "-c", program)
    order = 1 + np.random.default_rng(42).permutation(8)[:4]
    assert done.stdout.split() == [*map(str, order), "2"], done.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": "no numbers"}, "row 1.*last two numbers"),
        ({"random_counterfactual": {"prompt": "100 + 12 ="}}, "random_counterfactual.prompt"),
        ({"random_counterfactual": None}, "no source in any of the columns"),
    ],
)
def test_a_bad_row_is_named(change, message):
    row = {"prompt": "21 + 27 =", "random_counterfactual": {"prompt": "19 + 19 ="}} | change
    with pytest.raises(SteelyardError, match=message):
        causal.load_pairs(causal.load_task("arithmetic"), [row])
