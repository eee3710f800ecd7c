"""The sample plug-in, installed by pip into a folder of its own."""

import json
import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import transformers

from steelyard.app.registry import boards
from steelyard.core import plugins
from steelyard.core.board import Entry, Workplace
from steelyard.core.errors import SteelyardWarning
from tests.support import quiz, tiny
from tests.support.boards import SEED, save_model

SAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--quiet", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, SAMPLE], check=True)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model of a family that only the plug-in knows."""
    saved = save_model(tmp_path_factory.mktemp("models") / "seed")
    sizes = tiny.CONFIGS["gpt2"] | {"vocab_size": 50257, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model("gpt_neox_japanese", **sizes, pad_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(saved)
    return saved


@pytest.fixture
def install(monkeypatch):
    def put_on_path(site):
        monkeypatch.syspath_prepend(site)
        plugins._installed.cache_clear()

    yield put_on_path
    plugins._installed.cache_clear()


def distribution(site, name, *points):
    info = site / f"{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{plugins.GROUP}]", *points]))
    return site


def test_the_sample_has_one_of_each_kind(target, install):
    install(target)
    kinds = [point.name.partition(".")[0] for point in entry_points(group=plugins.GROUP)]
    assert sorted(kinds) == sorted(plugins.KINDS)


@pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")
def test_a_method_a_task_a_family_and_a_board_work_together(target, install, folder, cli, tmp_path):
    out = tmp_path / "entry" / "years_seed" / "scores.pt"
    out.parent.mkdir(parents=True)
    flags = "--model", folder, "--task", "years", "--data", "starter", "--limit", 4, "--out", out
    assert cli("circuits", "discover", "--method", "late-first", *flags)[0] == 2
    install(target)
    code, printed, errors = cli("circuits", "discover", "--method", "late-first", *flags, "--json")
    assert code == 0, errors
    assert json.loads(printed)["provenance"]["settings"]["method"] == "late-first"

    assert list(boards())[-1] == "years"
    board, entry = boards()["years"], Entry("files", tmp_path / "entry")
    offer = board.default.model_copy(update={"cells": [f"years/{folder}"], "limit": 8})
    (cell,) = board.verify(entry, offer).cells
    result = board.run(entry, cell, offer, Workplace(SEED, None, tmp_path))
    assert [measure.column.key for measure in board.measures(result)] == ["years/seed"] * 2
    assert result.provenance.data == "generated"


@pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")
def test_a_featurizer_is_trained_on_a_causal_task(target, install, folder, cli, tmp_path):
    install(target)
    words = ("cat", "dog", "sun", "pen")
    sides = [{"prompt": f"Say {word}:", "word": word} for word in words]
    rows = [side | {"other_counterfactual": sides[i - 1]} for i, side in enumerate(sides)]
    code, printed, errors = cli(
        *("causal", "train", "--task", "echo", "--method", "random-basis", "--model", folder),
        *("--data", quiz.write(tmp_path / "rows.jsonl", rows), "--no-filter", "--layers", 1),
        *("--out", tmp_path / "submission", "--json"),
    )
    assert code == 0, errors
    assert json.loads(printed)["details"]["method"] == "random-basis"
    assert cli("causal", "verify", tmp_path / "submission")[0] == 0


def test_help_imports_no_plug_in(target):
    path = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-X", "importtime", "-m", "steelyard", "circuits", "--help"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 0
    assert b"steelyard.cli" in done.stderr
    assert b"steelyard_sample" not in done.stderr


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("no_such_module:thing", "ModuleNotFoundError: No module named 'no_such_module'"),
        ("math:no_such_name", "AttributeError"),
        ("math:pi", "should be a steelyard.tasks.pairs.Task, not a float"),
    ],
)
def test_a_broken_plug_in_fails_alone(install, cli, tmp_path, folder, value, cause):
    install(distribution(tmp_path / "site", "broken", f"task.odd = {value}"))
    code, _, errors = cli("circuits", "discover", "--task", "odd", "--out", tmp_path / "a.pt")
    said = " ".join(errors.split())
    assert code == 2
    assert "The plug-in task.odd of the package broken" in said
    assert cause in said
    assert "Traceback" not in said
    assert boards()["circuits"].columns(boards()["circuits"].default)


def test_names_that_clash_or_tell_no_kind(install, tmp_path):
    distribution(tmp_path, "one", "board.twice = math:pi", "board.causal = math:pi", "b = math:e")
    install(distribution(tmp_path, "two", "board.twice = math:pi"))
    with pytest.warns(SteelyardWarning) as caught:
        names = list(iter(boards()))
    assert names[-1] == "twice"
    assert "should be named KIND.NAME" in str(caught[0].message)
    assert "since causal is built in" in str(caught[1].message)
    assert boards()["causal"].title == "Causal variables"
    with pytest.raises(ValueError, match=r"package one .* has the name of one in two"):
        boards()["twice"]
