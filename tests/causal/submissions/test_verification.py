import json
import os
import shutil
from pathlib import PurePosixPath
from urllib.parse import quote

import pytest
import torch

from steelyard import causal
from steelyard.causal.submissions.layout import named_cell
from tests.support import featurizers as f
from tests.support.featurizers import HEAD, IOI, RAVEL, STREAM
from tests.support.server import publish, python_with_hub

pytestmark = pytest.mark.filterwarnings("default::steelyard.core.errors.SteelyardWarning")


@pytest.fixture
def folder(tmp_path):
    return f.write_ioi(tmp_path / "mine")


def write(name, text):
    return lambda top: (top / name).write_text(text)


def remove(name):
    return lambda top: (top / name).unlink()


def site(name, *arguments, cell=IOI, **options):
    return lambda top: f.write_site(top / cell, name, *arguments, **options)


def matrix(values):
    return site(HEAD, f.SUBSPACE, rotation_matrix=values)


def other_inverse(top):
    f.write_subspace(top.parent / "other", HEAD, f.rotation(64, 4, seed=1))
    shutil.copy(top.parent / "other" / f"{HEAD}_inverse_featurizer", top / IOI)


def instead(make):
    def change(top):
        (top / FORWARD).rename(top.parent / "outside")
        make(top / FORWARD, top.parent / "outside")

    return change


INDICES, FORWARD, INVERSE = (
    f"{IOI}/{HEAD}_{role}" for role in ("indices", "featurizer", "inverse_featurizer")
)
PARAMS, R = "ioi_linear_params.json", f.rotation(64, 4)
LAYER_12, HEAD_12 = HEAD.replace("-7", "-12"), HEAD.replace("-3", "-12")
MIDDLE = STREAM.replace("last_token", "middle")
GEMMA = "ravel_task_Gemma2ForCausalLM_Country"

MISTAKES = {
    "layer": (site(LAYER_12), LAYER_12, "no layer 12"),
    "head": (site(HEAD_12), HEAD_12, "no head 12"),
    "negative layer": (site(HEAD.replace("-7", "--1")), "Layer--1", "a site such as"),
    "position": (site(MIDDLE, cell=RAVEL), MIDDLE, "a position among last_token"),
    "stream in IOI": (site(STREAM.replace("last_token", "all")), IOI, "scored at heads"),
    "site twice": (site(HEAD.replace("-", "_")), "Head", "each site once"),
    "index": (write(INDICES, "[0, 4]"), INDICES, "index 4 is out of range"),
    "negative index": (write(INDICES, "[-1]"), INDICES, "index -1 is out of range"),
    "raw index": (site(HEAD, indices=[64]), INDICES, "0 to 63"),
    "mask": (write(INDICES, "[true, false]"), INDICES, "whole numbers"),
    "lists for indices": (
        write(INDICES, str([[]] * 100_001)),
        INDICES,
        "more than a cell can need",
    ),
    "huge archive": (write(FORWARD, "0" * 3 * 2**20), FORWARD, "limit of 2 MB"),
    "huge view": (matrix(torch.zeros(1).expand(64, 2**20)), FORWARD, "at most 2 MB"),
    "cut indices": (write(INDICES, "[0, 1"), INDICES, "not valid JSON"),
    "no indices": (remove(INDICES), INDICES, "found none"),
    "no inverse": (remove(INVERSE), INVERSE, "found none"),
    "scaled": (matrix(R * 1.01), FORWARD, "not orthonormal"),
    "repeated column": (matrix(R[:, [0, 0]]), FORWARD, "not orthonormal"),
    "transposed": (matrix(R.T), FORWARD, "width 4"),
    "too many columns": (matrix(torch.ones(64, 65)), FORWARD, "65 columns"),
    "nan": (matrix(R * torch.nan), FORWARD, "finite"),
    "infinity": (matrix(R / 0), FORWARD, "finite"),
    "vector": (matrix(R[:, 0]), FORWARD, "[width, features]"),
    "other inverse": (other_inverse, INVERSE, "so that it inverts"),
    "other state": (
        site(HEAD, f.SUBSPACE, f.parametrized(f.rotation(64, 4, 1)), rotation_matrix=R),
        FORWARD,
        "another in its state dict",
    ),
    "mixed classes": (site(HEAD, (f.SUBSPACE[0], f.IDENTITY[1])), FORWARD, "its own inverse"),
    "no script": (site(HEAD, ("Mine", "MineInverse")), FORWARD, "that defines Mine"),
    "pickled code": (lambda top: torch.save(os.getcwd, top / FORWARD), FORWARD, "could run code"),
    "not an archive": (write(FORWARD, "PK"), FORWARD, "truncated"),
    "lfs": (write(FORWARD, "version https://git-lfs.github.com"), FORWARD, "git lfs pull"),
    "link out": (instead(lambda file, to: file.symlink_to(to)), FORWARD, "out of the folder"),
    "pipe": (instead(lambda file, _: os.mkfifo(file)), FORWARD, "no plain file"),
    "no coefficients": (remove(PARAMS), PARAMS, "every IOI cell needs"),
    "other model's": (write(PARAMS, json.dumps({"qwen": f.COEFFICIENTS})), PARAMS, "'qwen'"),
    "one missing": (write(PARAMS, '{"gpt2": {"bias": 0, "token_coeff": 1}}'), PARAMS, "position_"),
    "empty cell": (lambda top: (top / RAVEL).mkdir(), RAVEL, "at least one site"),
    "misspelt cell": (site(STREAM, cell=RAVEL + "y"), RAVEL + "y", "tells no cell"),
    "latents": (
        lambda top: (top / GEMMA).mkdir() or (top / GEMMA / f"{STREAM}_indices").write_text("[9]"),
        f"{STREAM}_indices",
        "SAE",
    ),
    "syntax": (write("mine.py", "def f(:"), "mine.py", "syntax error"),
}


@pytest.mark.parametrize("command", ["verify", "evaluate"])
@pytest.mark.parametrize(("change", "file", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_an_error_that_names_its_file(cli, folder, command, change, file, cause):
    change(folder)
    before = f.snapshot(folder)
    code, _, err = cli("causal", command, folder)
    assert code == 2
    assert [line for line in err.splitlines() if file in line and cause in line], err
    assert f.snapshot(folder) == before


@pytest.mark.parametrize("command", ["verify", "evaluate"])
def test_an_empty_folder_is_no_submission(cli, tmp_path, command):
    code, _, err = cli("causal", command, tmp_path)
    assert code == 2
    assert str(tmp_path) in err
    assert "found nothing" in err


def test_every_site_is_checked_and_every_problem_listed(cli, folder):
    for layer in range(12):
        f.write_site(folder / RAVEL, STREAM.replace("-0", f"-{layer}"), indices=[80 * layer])
    code, out, _ = cli("causal", "verify", folder, "--json")
    details = json.loads(out)["details"]
    assert (code, details["valid"]) == (2, False)
    assert [problem["file"] for problem in details["problems"]] == [
        f"{RAVEL}/{STREAM.replace('-0', f'-{layer}')}_indices" for layer in (10, 11)
    ]
    assert [cell["name"] for cell in details["submission"]["cells"]] == ["ioi/output_token"]
    assert cli("causal", "verify", folder, "--task", "ioi")[0] == 0


def described(source):
    details = causal.verify_submission(source, progress=False).details
    assert details["problems"] == []
    (cell,) = details["submission"]["cells"]
    return {key: cell[key] for key in ("name", "sites", "n_parameters", "coefficients")}


def separators(top):
    for file, mark in zip(list((top / IOI).iterdir()), "_:\uf03a", strict=True):
        file.rename(file.with_name(file.name.replace("-", mark)))


def litter(top):
    for name in ("README.md", f"{IOI}/.DS_Store", f"{IOI}/a__results.json", f"{INDICES}.bak"):
        (top / name).write_text("stray")


def unpacked(top):
    top.rename(top.with_name("inner"))
    top.mkdir()
    top.with_name("inner").rename(top / "inner")


HARMLESS = {
    "indented": write(INDICES, "[\r\n  0,\r\n  2\r\n]\r\n"),
    "utf-16": lambda top: (top / INDICES).write_text("[0, 2]", "utf-16"),
    "separators": separators,
    "litter": litter,
    "one folder down": unpacked,
    "half precision": site(HEAD, f.SUBSPACE, None, [0, 2], rotation_matrix=R.bfloat16()),
    "coefficients by another name": lambda top: (top / PARAMS).rename(top / "fit.json"),
    "coefficients by class": write(
        PARAMS, json.dumps({"model_class": "GPT2LMHeadModel", "GPT2LMHeadModel": f.COEFFICIENTS})
    ),
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_files_as_people_leave_them_read_the_same(folder, change):
    change(folder)
    assert described(folder) == {
        "name": "ioi/output_token",
        "sites": [HEAD],
        "n_parameters": 64 * 4 + 2,
        "coefficients": f.COEFFICIENTS | {"score": None},
    }


def test_one_cell_may_be_named_unless_a_script_bears_on_it(cli, folder):
    whole = described(folder)
    f.write_site(folder / RAVEL, MIDDLE)
    assert described(folder / IOI) == whole
    (folder / "positions.py").write_text("")
    code, _, err = cli("causal", "verify", folder / IOI)
    assert code == 2
    assert "'positions.py' may bear on it" in err


def test_mibs_gated_models_are_checked_without_the_network(tmp_path):
    f.write_site(tmp_path / GEMMA, STREAM.replace("-0", "-25"), indices=[2303])
    (cell,) = causal.verify_submission(tmp_path).details["submission"]["cells"]
    assert (cell["official"], cell["layers"], cell["n_layers"]) == (True, [25], 26)


@pytest.mark.parametrize("option", ["--out", "--report"])
def test_no_output_may_lie_in_the_submission(cli, folder, option):
    before = f.snapshot(folder)
    for command in ("verify", "evaluate"):
        code, _, err = cli("causal", command, folder, option, folder / IOI / "result")
        assert code == 2
        assert "lies in the submission" in err
    assert f.snapshot(folder) == before


def test_mibs_result_files_need_a_folder(cli, folder, tmp_path):
    code, _, err = cli("causal", "evaluate", folder, "--mib-results", tmp_path / "results.json")
    assert code == 2
    assert "this output is a folder" in err


def test_a_hub_repository_is_read_at_its_commit(folder, server, tmp_path):
    commit = "c0ffee" + "0" * 34
    publish(server, "someone/featurizers", folder, commit)
    server.files |= {quote(path): content for path, content in server.files.items()}
    words = ("-m", "steelyard", "causal", "verify", "someone/featurizers", "--json")
    ran = python_with_hub(server, tmp_path / "home", *words)
    assert ran.returncode == 0, ran.stderr
    submission = json.loads(ran.stdout)["details"]["submission"]
    assert (submission["commit"], submission["cells"][0]["sites"]) == (commit, [HEAD])


@pytest.mark.parametrize(
    "name", ["Gemma3ForConditionalGeneration", "Qwen3_5ForCausalLM", "Ernie4_5_MoeForCausalLM"]
)
def test_a_folder_can_name_any_class_of_model(name):
    cell = named_cell(PurePosixPath(f"ioi_task_seed_1_{name}_output_token"))
    assert cell.mib_folder == f"ioi_task_{name}_output_token"
