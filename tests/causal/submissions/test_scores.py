import json
import shlex

import numpy as np
import pandas as pd
import pytest
import torch

import steelyard
from steelyard import causal
from tests.support import featurizers as f
from tests.support import planted
from tests.support.featurizers import MCQA, STREAM

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")
POINTER = "mcqa/answer_pointer"


@pytest.fixture(scope="module")
def chooser(tmp_path_factory):
    return f.Chooser.save(tmp_path_factory.mktemp("chooser"))


@pytest.fixture
def scored(cli, chooser):
    def run(folder, *flags):
        code, out, err = cli("causal", "evaluate", folder, *chooser.flags, "--json", *flags)
        assert code == 0, err
        return steelyard.Result(**json.loads(out))

    return run


def mixed(chooser):
    """The pointer's four directions, then four others."""
    return torch.linalg.qr(torch.cat([chooser.pointer, f.rotation(288, 4)], 1)).Q


def save(folder, chooser, featurizer, indices=None, method="das"):
    return causal.save_cell(
        folder,
        task="mcqa",
        variable="answer_pointer",
        method=method,
        model=steelyard.load_model(chooser.model),
        interventions=[causal.Intervention(causal.Site.parse(STREAM), featurizer, indices)],
    )


@pytest.mark.parametrize("task", ["ioi", "ravel"])
def test_the_submission_that_upstream_trained(shared, monkeypatch, task):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    folder = shared / "expected" / "causal"
    wanted = json.loads((folder / "submission_scores.json").read_text())
    result = causal.evaluate_submission(
        folder / "submission",
        task=task,
        data=wanted[f"{task}_rows"],
        protocol="upstream",
        new_tokens=1,
        baselines=False,
    )
    cells = result.details["submission"]["cells"]
    assert {cell["folder"] for cell in cells} == {k for k in wanted["cells"] if k.startswith(task)}
    for cell in cells:
        sets = wanted["cells"][cell["folder"]]
        means = {
            name.removesuffix("_test"): item[0]["average_score"] for name, item in sets.items()
        }
        (ours,) = result.details["cells"][cell["name"]]["details"]["sites"]
        assert ours["sets"] == pytest.approx(means, rel=1e-3)
        best = result.scores[f"{task}/{cell['variable']}/best"].value
        assert best == pytest.approx(np.mean(list(means.values())), rel=1e-3)


def test_indices_choose_the_features(chooser, scored, tmp_path):
    def best(indices):
        f.write_subspace(tmp_path / MCQA, STREAM, mixed(chooser), indices)
        return scored(tmp_path, "--no-baselines").scores[f"{POINTER}/best"].value

    assert best([0, 1, 2, 3]) == 1
    # Swapping nothing is right only on the set that leaves the pointer alone.
    assert best([]) == best([4, 5, 6, 7]) == pytest.approx(1 / 3)


def test_only_submitted_sites_are_scored_and_the_folder_is_left_alone(chooser, scored, tmp_path):
    folder, results = tmp_path / "mine", tmp_path / "results"
    for site in (STREAM, STREAM.replace("-0", "-1")):
        f.write_subspace(folder / MCQA, site, chooser.pointer)
    before = f.snapshot(folder)
    result = scored(folder, "--mib-results", results)
    sites = result.details["cells"][POINTER]["details"]["sites"]
    assert [(item["layer"], item["position"]) for item in sites] == [
        (n, "last_token") for n in (0, 1)
    ]
    assert result.scores[f"{POINTER}/average"].value == pytest.approx((1 + 1 / 3) / 2)
    assert result.scores[f"{POINTER}/control/best"].value < 0.5
    assert f.snapshot(folder) == before
    assert [file.name for file in results.iterdir()] == [
        "4_answer_MCQA_GPT2LMHeadModel_submission_answer_pointer__results.json"
    ]


def test_what_train_writes_is_scored_the_same_and_the_command_repeats(cli, chooser, tmp_path):
    words = ("--task", "mcqa", "--variable", "answer_pointer", "--positions", "last_token")
    words += ("--epochs", 2)
    code, out, err = cli("causal", "train", *words, *chooser.flags, "--out", tmp_path, "--json")
    assert code == 0, err
    trained = json.loads(out)["scores"]
    first = json.loads(cli("causal", "evaluate", tmp_path, "--data", chooser.rows, "--json")[1])
    for name in ("best", "average"):
        assert first["scores"][f"{POINTER}/{name}"] == trained[name]
    again = cli(*shlex.split(first["provenance"]["command"])[1:], "--json")[1]
    assert json.loads(again)["scores"] == first["scores"]


def test_two_methods_of_a_cell_are_told_apart(chooser, scored, tmp_path):
    save(tmp_path, chooser, causal.Subspace(chooser.pointer))
    save(tmp_path, chooser, causal.Identity(), [], method="dbm")
    scores = scored(tmp_path).scores
    assert scores[f"{POINTER}/das/best"].value > scores[f"{POINTER}/dbm/best"].value
    assert scored(tmp_path, "--method", "das").scores[f"{POINTER}/best"].value == 1


def test_a_set_that_the_filter_empties_is_an_error(cli, chooser, tmp_path):
    rows = planted.choice_rows(3, seed=1)
    for row in rows:
        row["randomLetter_counterfactual"]["choices"]["label"] = list("WXYZ")
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    f.write_site(tmp_path / "mine" / MCQA, STREAM)
    flags = ("--model", chooser.model, "--data", tmp_path / "rows.json")
    code, out, err = cli("causal", "evaluate", tmp_path / "mine", *flags)
    assert (code, out) == (2, "")
    assert "rows.json, the set randomLetter keeps 0 of its 3 pairs" in err


def test_a_cell_that_fails_does_not_lose_the_others(cli, chooser, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "mcqa.jsonl").write_bytes(chooser.rows.read_bytes())
    (tmp_path / "data" / "arithmetic.json").write_text(json.dumps(planted.sum_rows(3, seed=0)))
    f.write_subspace(tmp_path / "mine" / MCQA, STREAM, chooser.pointer)
    sums = tmp_path / "mine" / "arithmetic_GPT2LMHeadModel_ones_carry"
    f.write_site(sums, STREAM.replace("last_token", "last"))
    flags = ("--model", chooser.model, "--data", tmp_path / "data", "--json")
    code, out, _ = cli("causal", "evaluate", tmp_path / "mine", *flags)
    assert code == 2
    assert json.loads(out)["scores"][f"{POINTER}/best"]["value"] == 1
    assert list(json.loads(out)["details"]["failures"]) == ["arithmetic_addition/ones_carry"]
    assert f"{POINTER}: already done" in cli("causal", "evaluate", tmp_path / "mine", *flags)[2]


@pytest.mark.parametrize("indices", [None, [1, 6, 2], []])
@pytest.mark.parametrize("kind", ["subspace", "identity"])
def test_an_export_swaps_the_same_for_a_loader_that_drops_indices(chooser, tmp_path, kind, indices):
    featurizer = causal.Subspace(mixed(chooser)) if kind == "subspace" else causal.Identity()
    save(tmp_path / "ours", chooser, featurizer, indices)
    assert causal.export_submission(tmp_path / "ours", tmp_path / "mib").details["valid"]
    assert (tmp_path / "mib" / MCQA / f"{STREAM}_indices").read_text() == "null"

    saved = torch.load(tmp_path / "mib" / MCQA / f"{STREAM}_featurizer", weights_only=True)
    matrix = torch.eye(288)
    if saved["state_dict"]:  # MIB's loader takes the state dict through torch's parametrization
        layer = torch.nn.Module()
        layer.weight = torch.nn.Parameter(matrix[:, : saved["model_info"]["n_features"]].clone())
        holder = torch.nn.ModuleDict({"rotate": torch.nn.utils.parametrizations.orthogonal(layer)})
        holder.load_state_dict(saved["state_dict"])
        matrix = layer.weight.detach()
    base, source = torch.randn(2, 5, 288, generator=torch.Generator().manual_seed(0))
    wanted = causal.Intervention(causal.Site(0), featurizer, indices)(base, source)
    torch.testing.assert_close(base + (source - base) @ matrix @ matrix.T, wanted)


def test_an_export_keeps_iois_coefficients_under_the_models_class(cli, tmp_path):
    code, _, err = cli("causal", "export", f.write_ioi(tmp_path / "a"), "--out", tmp_path / "b")
    assert code == 0, err
    written = json.loads((tmp_path / "b" / "ioi_linear_params.json").read_text())
    assert written == {"GPT2LMHeadModel": f.COEFFICIENTS}
    code, _, err = cli("causal", "export", tmp_path / "a", "--out", tmp_path / "b")
    assert code == 2
    assert "already there" in err


def test_what_mib_cannot_load_is_not_exported(cli, chooser, tmp_path):
    weights = torch.zeros(1, 288, 2), torch.zeros(1, 2), torch.zeros(1, 2, 288)
    save(tmp_path / "ours", chooser, causal.Coupling(chooser.pointer, *weights))
    code, _, err = cli("causal", "export", tmp_path / "ours", "--out", tmp_path / "mib")
    assert code == 2
    assert f"a Coupling at {STREAM}" in err
    assert [path.name for path in tmp_path.iterdir()] == ["ours"]


def test_reports_show_scores_and_problems_as_text(cli, chooser, scored, open_report, tmp_path):
    folder = tmp_path / "mine"
    f.write_subspace(folder / MCQA, STREAM, chooser.pointer)
    scored(folder, "--report", tmp_path / "scores.html")
    page = open_report(tmp_path / "scores.html")
    assert "Random subspace" in page.inner_text("body")
    assert page.evaluate("[...document.querySelectorAll('.chart')].some(c => c.data[0].z)")

    f.write_site(folder / "<img src=x>", STREAM)
    cli("causal", "verify", folder, "--model", chooser.model, "--report", tmp_path / "no.html")
    assert "<img src=x>" in open_report(tmp_path / "no.html").inner_text("body")


def test_a_data_frame_scores_as_its_csv(chooser, tmp_path):
    frame = pd.json_normalize(planted.choice_rows(3, seed=1))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    save(tmp_path / "mine", chooser, causal.Subspace(chooser.pointer))
    ours, theirs = (
        causal.evaluate_submission(tmp_path / "mine", data=data, baselines=False, progress=False)
        for data in (frame, tmp_path / "rows.csv")
    )
    assert (ours.scores, ours.provenance.command) == (theirs.scores, None)
