"""`causal aggregate`: the selected site, and names that must stay text."""

import json

import pytest

from steelyard import causal
from steelyard.causal.board import BOARD
from tests.support import planted


def write(folder, sets, method="DAS", name="a"):
    """`sets` gives each set's score at layers 0, 1 and so on."""
    dataset = {
        key: {
            "model_unit": {
                str(causal.Site(layer, "last_token")): {"Country": {"average_score": score}}
                for layer, score in enumerate(scores)
            }
        }
        for key, scores in sets.items()
    }
    record = {"method_name": method, "model_name": "Gemma2ForCausalLM", "task_name": "RAVEL"}
    (folder / f"{name}__results.json").write_text(json.dumps(record | {"dataset": dataset}))
    return folder


def scores(folder, **options):
    found = causal.aggregate_upstream_results(folder, **options).scores
    return {name.rpartition("/")[2]: score.value for name, score in found.items()}


def test_a_site_is_selected_only_on_sets_that_are_not_scored(tmp_path):
    write(tmp_path, {"attribute_test": [0.2, 0.9], "attribute_testprivate": [0.8, 0.6]})
    assert scores(tmp_path) == {"best": 0.9, "average": 0.55}
    assert scores(tmp_path, private=True) == {"selected": 0.6, "best": 0.8, "average": 0.7}
    assert BOARD.read(tmp_path)[0].results[0].scores["selected"].value == 0.6
    write(tmp_path, {"attribute_validation": [0.7, 0.5]}, name="b")
    assert scores(tmp_path)["selected"] == 0.2
    table = causal.latex_table(causal.aggregate_upstream_results(tmp_path))
    assert r"DAS & 20.0 / 57.5 (70.0) \\" in table


def test_our_own_files_bring_their_selected_score(tmp_path):
    experiment = causal.Experiment("arithmetic", None, planted.sum_rows(20, 0), new_tokens=1)
    result = causal.sweep(planted.adder().model, experiment, progress=False)
    assert causal.view(result).summary[0].rows[0][0].startswith("Selected")
    found = causal.aggregate_upstream_results(causal.write_upstream_results(result, tmp_path))
    assert next(iter(found.scores.values())) == result.scores["selected"]


@pytest.mark.parametrize(
    ("name", "latex"),
    [
        (
            "\x1b]0;x\x07\x9b",
            r"\textbackslash{}u001b]0;x\textbackslash{}u0007\textbackslash{}u009b",
        ),
        ("a\n\nb & 100%", r"a b \& 100\%"),
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("[ours] k<8|*", r"{[}ours] k\textless{}8\textbar{}{*}"),
    ],
)
def test_a_name_stays_text(cli, tmp_path, name, latex):
    write(write(tmp_path, {"attribute_test": [0.5]}, name), {"attribute_test": [1]}, name="b")
    for more in ([], ["--json"]):
        code, out, err = cli("causal", "aggregate", tmp_path, "--latex", tmp_path / "t.tex", *more)
        assert code == 0
        assert (out + err).replace("\n", "").isprintable()
    assert rf"{latex} & 50.0 / 50.0 (50.0) \\" in (tmp_path / "t.tex").read_text().splitlines()
