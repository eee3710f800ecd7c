import csv
import io
import json
import os
import subprocess
import sys

import pytest

MESSY = "Our results\nModel;MMLU;=Bonus\n[Yi](https://x.org);85,2% ± 0,3;-1\n=1+1;N/A;2\n"
CLEAN = "model,MMLU,'=Bonus\nYi,85.2,-1\n'=1+1,,2\n"


@pytest.fixture
def messy(tmp_path):
    path = tmp_path / "messy.csv"
    path.write_text(MESSY, encoding="utf-8")
    return path


def test_the_table_goes_to_stdout_and_the_notes_to_stderr(cli, messy):
    status, out, err = cli("agreement", "clean", messy)
    assert (status, out) == (0, CLEAN)
    assert "semicolons" in err


def test_what_is_saved_reads_back_the_same(cli, messy, tmp_path):
    cli("agreement", "clean", messy, "--out", tmp_path / "clean.csv")
    details = json.loads(cli("agreement", "clean", tmp_path / "clean.csv", "--json")[1])["details"]
    assert details["models"] == ["Yi", "=1+1"]
    assert details["scores"] == [[85.2, -1], [None, 2]]


def test_the_result_keeps_errors_and_directions(cli, messy, tmp_path):
    cli("agreement", "clean", messy, "--lower-is-better", "mmlu", "--out", tmp_path / "t.json")
    details = json.loads((tmp_path / "t.json").read_text())["details"]
    assert details["standard_errors"][0] == [0.3, None]
    assert [benchmark["lower_is_better"] for benchmark in details["benchmarks"]] == [True, False]


def test_the_example_needs_no_file(cli):
    _, out, err = cli("agreement", "clean", "starter", "--column", "Logic")
    assert next(csv.reader(io.StringIO(out))) == ["model", "Logic"]
    assert "simulated" in err


def test_a_mistake_exits_2_and_leaves_the_file_alone(cli, messy):
    for options in (["--out", messy], ["--layout", "round"], ["--sheet", "A"]):
        status, out, err = cli("agreement", "clean", messy, *options)
        assert (status, out, "Traceback" in err) == (2, "", False)
    assert messy.read_text(encoding="utf-8") == MESSY


def test_the_output_is_utf8_whatever_the_locale(tmp_path):
    text = "model,Größe\n模型,1\nZephyr-β,2\n".encode()
    (tmp_path / "t.csv").write_bytes(text)
    command = [sys.executable, "-m", "steelyard", "agreement", "clean", tmp_path / "t.csv"]
    done = subprocess.run(
        command, capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert done.stdout == text
