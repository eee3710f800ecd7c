import json
import os
import shutil

import pytest
import torch

from steelyard import SteelyardError
from steelyard.circuits import Circuit, verify_submission
from steelyard.circuits.submissions.verification import is_submission
from steelyard.core import SteelyardWarning
from tests.support.server import publish, python_with_hub
from tests.support.submissions import GEMMA, GPT2, flags, scores, write, write_nine

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("valid")
    write(folder / "ioi_gpt2/importances.json", scores(GPT2))
    write(folder / "mcqa_gemma2/importances.pt", scores(GEMMA))
    return folder


@pytest.fixture
def folder(valid, tmp_path):
    return shutil.copytree(valid, tmp_path / "mine")


def problems(folder, **options):
    found = verify_submission(folder, **options).details["problems"]
    return [f"{p['file']} | {p['expected']} | {p['found']}" for p in found]


def test_both_forms_are_valid_among_stray_files(cli, folder):
    write_nine(folder / "arc-easy_gemma2", GEMMA)
    strays = ["README.md", "ioi_gpt2/.DS_Store", "ioi_gpt2/._importances.json", "plots/a.png"]
    for name in [*strays, "__MACOSX/ioi_gpt2/x.pt", ".git/ioi_gpt2/x.json", "ioi_gpt2/notes.txt"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("stray")
    (folder / "again").symlink_to(folder)
    code, out, err = cli("circuits", "verify", folder)
    assert (code, err) == (0, "")
    assert "A valid submission" in out
    assert "nine files of flags" in out


def test_every_problem_is_listed_at_once(cli, folder):
    write(folder / "gpt2_ioi_v2/a.pt", scores(GPT2))
    write(folder / "ioi_mcqa_llama3/a.pt", scores(GPT2))
    write(folder / "ioi_qwen2.5/a.pt", scores(GPT2))
    write(folder / "mcqa_gpt2/a.pt", scores(GPT2))
    write(folder / "ioi_gemma2/a.pt", flags(GEMMA, 10))
    write_nine(folder / "arc-easy_gemma2", GEMMA, extra=[0, 0, 1, 0, 0, 0, 0, 0, 0])
    (folder / "arc-easy_llama3").mkdir()
    for name, text in [("ioi_llama3", '{"cfg'), ("mcqa_llama3", "version https://git-lfs...")]:
        (folder / name).mkdir()
        (folder / name / "a.json").write_text(text)
    (folder / "mcqa_qwen2.5").mkdir()
    os.mkfifo(folder / "mcqa_qwen2.5/a.pt")

    code, out, err = cli("circuits", "verify", folder, "--json")
    details = json.loads(out)["details"]
    found = {p["file"]: f"{p['expected']} | {p['found']}" for p in details["problems"]}
    expected = {
        "ioi_gpt2": "one folder for ioi/gpt2 | a second, beside gpt2_ioi_v2",
        "ioi_mcqa_llama3": "more than one task",
        "ioi_qwen2.5/a.pt": "(24 layers, 14 heads, width 896) | 12 layers, 12 heads, width 768",
        "mcqa_gpt2": "a cell of the track",
        "ioi_gemma2/a.pt": "membership flags alone",
        "arc-easy_gemma2/7.pt": "(0.5% of 74,218) | 372",
        "arc-easy_llama3": "| 0 files",
        "ioi_llama3/a.json": "truncated",
        "mcqa_llama3/a.json": "LFS",
        "mcqa_qwen2.5/a.pt": "an empty file",
    }
    assert (code, details["valid"], found.keys()) == (2, False, expected.keys())
    for file, text in expected.items():
        assert text in found[file]
        assert f"\n  {file}: expected " in err


def test_coverage_counts_only_valid_cells(folder):
    (folder / "mcqa_gemma2").rename(folder / "ioi_gemma2")
    assert problems(folder) == [". | valid circuits for at least 2 tasks | only ioi"]
    (folder / "ioi_gemma2/importances.pt").write_bytes(b"PK broken")
    assert problems(folder)[-1] == ". | valid circuits for at least 2 models | only gpt2"


def test_the_count_of_files(folder):
    nine = write_nine(folder / "ioi_gemma2", GEMMA)
    write(nine / "whole.pt", flags(GEMMA, GEMMA.n_edges))
    with pytest.warns(SteelyardWarning, match="first nine in name order are used, and not whole"):
        assert problems(folder) == []
    (nine / "5.pt").unlink()
    assert any(problem.startswith("ioi_gemma2/whole.pt | at most") for problem in problems(folder))
    (nine / "whole.pt").unlink()
    (problem,) = problems(folder)
    assert "| 8 files (1.pt, 2.pt" in problem


def test_neurons_count_by_their_share(folder):
    nine = folder / "ioi_gpt2"
    shutil.rmtree(nine)
    write_nine(nine, GPT2)
    for n_neurons, is_over in [(384, False), (385, True)]:  # half of 768
        neurons = torch.arange(768).expand(157, -1) < n_neurons
        edges, extras = flags(GPT2, GPT2.n_edges).in_graph, {"neurons_in_graph": neurons}
        write(nine / "1.pt", Circuit(GPT2, torch.zeros(GPT2.shape), edges, extras=extras))
        assert ("(50% of 32,491) | 16,287.81" in " ".join(problems(folder))) == is_over
        assert bool(problems(folder)) == is_over


def test_neurons_in_json_get_a_warning(folder):
    write(folder / "ioi_gpt2/importances.json", scores(GPT2, "neuron"))
    write(folder / "mcqa_gemma2/importances.pt", scores(GEMMA, "neuron"))
    with pytest.warns(SteelyardWarning, match="misreads the neurons") as caught:
        assert problems(folder) == []
    assert ["as in ioi_gpt2" in str(warning.message) for warning in caught] == [True]


def test_levels(folder):
    write(folder / "ioi_gemma2/a.pt", scores(GEMMA, "node"))
    (problem,) = problems(folder)
    assert problem.startswith("ioi_gemma2/a.pt | edge scores, as in ioi_gpt2")
    assert "mcqa_gemma2/importances.pt | node scores, as declared | only edge scores" in (
        problems(folder, level="node")
    )


@pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")
def test_abs_parents_split_a_cell(folder):
    write(folder / "absolute_true/nested/gemma2-ioi/a.pt", scores(GEMMA))
    details = verify_submission(folder).details
    assert details["valid"]
    for text in ("ioi/gemma2 has no circuit for CPR", "misread absolute_true/nested/gemma2-ioi"):
        assert text in " ".join(details["warnings"])
    write(folder / "abs-False/ioi_gemma2/a.pt", scores(GEMMA))
    circuits = verify_submission(folder).details["submission"]["circuits"]
    assert [c["objectives"] for c in circuits[1:3]] == [["cpr"], ["cmd"]]
    write(folder / "abs-True/ioi_gpt2/a.pt", scores(GPT2))
    write(folder / "abs-True/abs-False/arc-easy_gemma2/a.pt", scores(GEMMA))
    assert "both true and false" in problems(folder)[0]
    assert "one folder for ioi/gpt2" in problems(folder)[1]


def test_what_is_not_a_submission(cli, folder, monkeypatch):
    file = folder / "ioi_gpt2/importances.json"
    assert all(map(is_submission, [folder, "lab/circuits", "https://hf.co/lab/c/tree/main/x"]))
    assert not any(map(is_submission, [file, "missing/circuit.pt", "missing"]))
    for source, message in [(file, "is a file"), ("missing", "no folder"), ("", "no folder")]:
        with pytest.raises(SteelyardError, match=message):
            verify_submission(source)
    before = file.read_bytes()
    assert cli("circuits", "verify", folder, "--out", file)[0] == 2
    assert file.read_bytes() == before
    monkeypatch.setattr("steelyard.core.downloads.MAX_ENTRIES", 3)
    with pytest.raises(SteelyardError, match="limit of 3 files"):
        verify_submission(folder)


def test_names_stay_text(cli, folder, tmp_path):
    (folder / "ioi_gpt2").rename(odd := folder / "ioi_gpt2 [red]<img src=x>")
    code, out, _ = cli("circuits", "verify", folder, "--report", tmp_path / "r.html")
    assert (code, odd.name in out) == (0, True)
    assert "<img src=x>" not in (tmp_path / "r.html").read_text()
    odd.rename(folder / "ioi_gpt2\x1b[2J")
    code, out, err = cli("circuits", "verify", folder)
    assert (code, "\x1b" in out + err, "not plain text" in err) == (2, False, True)


def test_an_address_off_the_hub_is_refused_without_a_request(server):
    with pytest.raises(SteelyardError, match="not on the Hugging Face hub"):
        verify_submission(f"{server.url}/lab/circuits")
    assert server.requests == []


def test_a_hub_folder_is_pinned_and_only_its_circuits_are_fetched(server, folder, tmp_path):
    write(folder / "ioi_llama3/huge.pt", scores(GPT2))
    write(tmp_path / "other/ioi_gpt2/a.pt", scores(GPT2))
    (folder / "ioi_gpt2/weights.bin").write_text("weights")
    publish(server, "lab/circuits", tmp_path, COMMIT, {"mine/ioi_llama3/huge.pt": 2**31})
    address = f"{server.url}/lab/circuits/tree/main/mine"
    words = ["-m", "steelyard", "circuits", "verify", address, "--json"]
    done = python_with_hub(server, tmp_path / "home", *words)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    assert [list(p.values())[:3] for p in result["details"]["problems"]] == [
        ["ioi_llama3/huge.pt", "at most 1,024 MB", "2,048 MB"]
    ]
    assert result["provenance"]["command"].endswith(f"/lab/circuits/tree/{COMMIT}/mine")
    assert {path for _, path, _ in server.requests if "/resolve/" in path} == {
        f"/lab/circuits/resolve/{COMMIT}/mine/{name}"
        for name in ("ioi_gpt2/importances.json", "mcqa_gemma2/importances.pt")
    }
    done = python_with_hub(server, tmp_path / "home", *words[:4], "lab/typo")
    assert done.returncode == 2
    assert "There is no folder lab/typo, nor can we read the repository" in done.stderr
