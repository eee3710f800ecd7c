import csv
import hashlib
import json
import re
from itertools import combinations

import pyarrow
import pyarrow.parquet
import pytest

from steelyard import SteelyardError, SteelyardWarning, tasks
from steelyard.tasks.ioi import COUNTERFACTUALS, NAMES, generate
from steelyard.tasks.sources import SPLITS
from steelyard.tasks.tokens import tokenise
from tests.support.rows import write_jsonl


def pattern(row, prompt):
    """The names in a prompt by their roles: I and S, the fresh a and b, and the third c."""
    roles = ("indirect_object", "subject", "random_a", "random_b", "random_c")
    letters = dict(zip((row["metadata"][role] for role in roles), "ISabc", strict=True))
    return "".join(letters.get(word, "") for word in re.findall(r"\w+", prompt))


def patterns(row):
    versions = {"clean": row} | {name: row[f"{name}_counterfactual"] for name in COUNTERFACTUALS}
    return {
        name: (pattern(row, v["prompt"]), pattern(row, " ".join(v["choices"])), v["answerKey"])
        for name, v in versions.items()
    }


def test_all_eight_counterfactuals():
    first, second = generate("train", 2)
    assert patterns(first) == {
        "clean": ("ISS", "IS", 0),
        "abc": ("ISc", "ISc", -1),
        "random_names": ("abb", "ab", 0),
        "s1_io_flip": ("SIS", "IS", 0),
        "s2_io_flip": ("ISI", "IS", 1),
        "random_names_s1_ioi_flip": ("bab", "ab", 0),
        "random_names_s2_ioi_flip": ("aba", "ab", 1),
        "s1_ioi_flip_s2_ioi_flip": ("SII", "IS", 1),
        "random_names_s1_ioi_flip_s2_ioi_flip": ("baa", "ab", 1),
    }
    assert patterns(second)["clean"] == ("SIS", "IS", 0)


def test_the_generator_has_the_layout_of_the_reference_rows(expected):
    theirs = [json.loads(line) for line in (expected / "ioi_64.jsonl").read_text().splitlines()]
    ours = generate("train", 2)
    for row in theirs:
        assert row.keys() == ours[0].keys()
        assert row["metadata"].keys() == ours[0]["metadata"].keys()
        assert patterns(row) in map(patterns, ours)


def test_splits_share_no_template_and_no_name():
    def used(split):
        rows = generate(split)
        names = {
            v for row in rows for k, v in row["metadata"].items() if k not in ("place", "object")
        }
        return names | {row["template"] for row in rows}

    for one, other in combinations(map(used, SPLITS), 2):
        assert one.isdisjoint(other)


def test_starter_rows_never_change():
    """Scores on starter data can be compared across releases only while this holds."""
    rows = json.dumps([generate(split) for split in SPLITS], sort_keys=True)
    assert hashlib.sha256(rows.encode()).hexdigest()[:16] == "8ddb27083733a6f6"


def test_gpt2_keeps_every_starter_pair(gpt2):
    assert {len(gpt2.encode(f" {name}")) for names in NAMES.values() for name in names} == {1}
    for kind in COUNTERFACTUALS:
        pairs = tasks.load("ioi", "starter", limit=100, counterfactual=f"{kind}_counterfactual")
        assert tokenise(gpt2, pairs).dropped == {}


def test_a_pair_is_the_prompt_its_flip_and_the_two_names():
    row, pair = generate("test", 1)[0], tasks.load("IOI", "starter", split="test")[0]
    assert (pair.clean, pair.counterfactual) == (
        row["prompt"],
        row["s2_io_flip_counterfactual"]["prompt"],
    )
    assert (pair.correct, pair.incorrect) == tuple(f" {name}" for name in row["choices"])


def test_rows_are_filtered_first_and_then_limited(gpt2, tmp_path):
    rows = generate("train", 8)
    rows[1]["metadata"]["random_c"] = "Wolfeschlegelstein"
    rows[2]["s2_io_flip_counterfactual"]["prompt"] += " the"
    rows[7]["prompt"] += " the"  # past the limit, so never counted
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    with pytest.warns(SteelyardWarning, match="Dropped 2 of 6 pairs"):
        tokens = tokenise(gpt2, tasks.load("ioi", path, limit=4))
    assert tokens.dropped == {"unequal_name_length": [1], "unequal_length": [2]}
    assert [gpt2.tokenizer.decode(pair.clean[1:]) for pair in tokens.kept] == [
        rows[i]["prompt"] for i in (0, 3, 4, 5)
    ]


def test_the_hubs_layout_in_every_container(tmp_path):
    rows = generate("train", 6)
    wanted = list(tasks.load("ioi", write_jsonl(tmp_path / "rows.jsonl", rows), split="test"))
    (tmp_path / "dev.json").write_text(json.dumps(rows))
    with (tmp_path / "TEST.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    (tmp_path / "data").mkdir()
    for shard in range(2):
        table = pyarrow.Table.from_pylist(rows[3 * shard : 3 * shard + 3])
        pyarrow.parquet.write_table(table, tmp_path / f"data/train-0000{shard}-of-00002.parquet")
    assert len(wanted) == 6
    for split in SPLITS:
        assert list(tasks.load("ioi", tmp_path, split=split)) == wanted


def test_a_folder_with_no_file_or_two_for_the_split(tmp_path):
    with pytest.raises(SteelyardError, match="no file for the validation split"):
        tasks.load("ioi", tmp_path)
    for name in ("dev.json", "validation.jsonl"):
        write_jsonl(tmp_path / name, generate("train", 1))
    with pytest.raises(SteelyardError, match="several validation files"):
        tasks.load("ioi", tmp_path)


def test_a_bad_row_names_its_line_and_field(tmp_path):
    rows = generate("train", 3)
    del rows[2]["metadata"]["subject"]
    with pytest.raises(SteelyardError, match=r"line 3: 'metadata\.subject' is missing"):
        tasks.load("ioi", write_jsonl(tmp_path / "rows.jsonl", rows))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "ioy"}, "Did you mean 'ioi'"),
        ({"split": "held-out"}, "Unknown split"),
        ({"counterfactual": "abd"}, "Did you mean 'abc'"),
        ({"limit": 0}, "at least 1"),
        ({"data": "startr"}, "no file or folder 'startr'"),
        ({"task": "custom"}, "no starter data"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(SteelyardError, match=message):
        tasks.load(**{"task": "ioi", "data": "starter"} | arguments)


def test_a_slice_keeps_its_label_and_gives_up_its_command():
    pairs = tasks.load("ioi", "starter")[3:5]
    assert (len(pairs), pairs.data, pairs.reloadable, pairs.options["limit"]) == (
        2,
        "starter",
        False,
        None,
    )


def test_a_file_that_only_has_the_official_name_is_exposed(tmp_path, monkeypatch):
    (tmp_path / "mib-bench/ioi").mkdir(parents=True)
    write_jsonl(tmp_path / "mib-bench/ioi/test.json", generate("test", 3))
    monkeypatch.setenv("STEELYARD_DATA", str(tmp_path))
    with pytest.warns(SteelyardWarning, match="has 3 rows, and the official test split has 1,000"):
        tasks.load("ioi", split="test")
