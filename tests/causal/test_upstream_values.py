"""Against the values that MIB's own code computed."""

import json
import math
from collections import defaultdict

import numpy as np
import pytest
import torch

import steelyard
from steelyard import causal
from steelyard.causal.data import ExperimentData
from steelyard.causal.engine import PatchPlan
from steelyard.causal.objectives import LogitDifference
from steelyard.causal.study import Study, StudySetup
from steelyard.causal.tasks.task import first_number, loose_attribute, substring

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.filterwarnings("ignore:.*lack the set")


@pytest.fixture
def read(shared, monkeypatch):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    return lambda name: json.loads((shared / "expected" / "causal" / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def models(gpt2, smollm2):
    return {"openai-community/gpt2": gpt2, SMOLLM2: smollm2}


@pytest.fixture(scope="module", autouse=True)
def _each_prompt_is_filtered_once():
    """These tests filter the same rows again and again."""
    outputs, start = defaultdict(dict), Study.__init__

    def init(study, *arguments):
        start(study, *arguments)
        study.outputs = outputs[study.model.name, study.task.new_tokens]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Study, "__init__", init)
        yield


def cosine(width, k):
    i, j = torch.arange(width)[:, None], torch.arange(k)
    return causal.Subspace(math.sqrt(2 / width) * torch.cos(math.pi * (i + 0.5) * (j + 1) / width))


def intervention(method, site, width):
    k = int(method.split("_")[1]) if method.startswith("cosine") else None
    indices = range(0, k, 2) if "even" in method else range(512) if "512" in method else None
    return causal.Intervention(site, cosine(width, k) if k else causal.Identity(), indices)


@pytest.mark.parametrize("name", ["ioi", "4_answer_MCQA", "ARC_easy", "arithmetic", "RAVEL"])
def test_variables_labels_and_positions(read, models, name):
    logic = read("task_logic")
    task, linear = (
        causal.load_task(name, "upstream"),
        causal.LinearModel(**logic["ioi_linear_params"]),
    )
    pairs = causal.load_pairs(task, logic["tasks"][name]["rows"]).pairs
    by_key = {(f"{pair.set}_test", pair.row): pair for pair in pairs}
    assert len(by_key) == len(logic["tasks"][name]["pairs"])
    for wanted in logic["tasks"][name]["pairs"]:
        pair = by_key[wanted["dataset"], wanted["row"]]
        runs = {side: task.causal_model.run(getattr(pair, side)) for side in ("base", "source")}
        for side, run in runs.items():
            ours = json.loads(json.dumps(run | {"logit_diff": name == "ioi" and linear(run)}))
            assert {key: ours[key] for key in wanted[f"{side}_variables"]} == wanted[
                f"{side}_variables"
            ]
        for variable, label in wanted["label"].items():
            run = task.causal_model.interchange(pair.base, pair.source, variable)
            assert (pytest.approx(linear(run)) if name == "ioi" else run["raw_output"]) == label
        for model, positions in wanted.get("index", {}).items():
            encode = models[model].tokenizer.encode
            assert positions == {
                position: {side: find(run, encode) for side, run in runs.items()}
                for position, find in task.positions.items()
            }


def test_checkers(read):
    ours = {"ravel": loose_attribute, "arithmetic": first_number}
    for name, cases in read("task_logic")["checkers"].items():
        check = ours.get(name, substring)
        assert [check(c["output"], c["label"]) for c in cases] == [c["passes"] for c in cases]


@pytest.mark.parametrize(
    "name", ["ravel_gpt2", "ravel_smollm2", "arithmetic_smollm2", "mcqa_smollm2"]
)
def test_patched_tokens_and_logits(read, models, name):
    file = read(name)
    model, width = models[file["model"]], models[file["model"]].decoder.d_model
    methods = [
        key for key in file if key.startswith(("full", "cos", "iden")) and "fault" not in key
    ]
    entries = [(method, entry) for method in methods for entry in file[method]]
    keys = list(dict.fromkeys((m, causal.Site(e["layer"], e["position"])) for m, e in entries))
    experiment = causal.Experiment(
        file["task"],
        next(iter(entries[0][1]["iia"])),
        file["rows"],
        sets=[name.removesuffix("_test") for name in file["pairs"]],
        filter=file["filtered"],
        new_tokens=file["max_new_tokens"],
        protocol="upstream",
    )
    branches = [{site: intervention(method, site, width)} for method, site in keys]
    plan = PatchPlan(branches, model.decoder.n_layers, file["max_new_tokens"])
    setup = StudySetup(
        model, ExperimentData(experiment, ""), [site for _, site in keys], progress=False
    )
    with setup.open() as study:
        examples = study.test.examples
        found = study.runner.patch(
            "", plan, [e.tokens for e in examples], lambda run, _: torch.stack(run.generate(), -1)
        )
    for method, entry in entries:
        picked = [i for i, e in enumerate(examples) if f"{e.pair.set}_test" == entry["dataset"]]
        bases = [pair["base"]["raw_input"] for pair in file["pairs"][entry["dataset"]]]
        assert [examples[i].pair.base["raw_input"] for i in picked] == bases
        ours = found[picked, keys.index((method, causal.Site(entry["layer"], entry["position"])))]
        for steps, tokens, logits, margins in zip(
            ours, entry["token_ids"], entry["top_logit"], entry["margin"], strict=True
        ):
            for step, token, logit, margin in zip(steps, tokens, logits, margins, strict=False):
                assert step[1] == pytest.approx(logit, abs=2e-3)
                if margin <= 0.01:
                    break
                assert step[0] == token
                if token == model.tokenizer.eos_token_id:
                    break


@pytest.mark.parametrize("variable", ["Country", "Language"])
def test_a_sweep_aggregates_and_writes_as_upstream(read, shared, gpt2, variable, tmp_path):
    rows = read("ravel_gpt2")["rows"]
    experiment = causal.Experiment("RAVEL", variable, rows, new_tokens=1, protocol="upstream")
    result = causal.sweep(gpt2, experiment, progress=False)
    wanted = read("aggregated_results")[str(("full_vector", "GPT2LMHeadModel", "RAVEL", variable))]
    assert result.scores["best"].value == pytest.approx(wanted["highest_accuracy"], abs=1e-9)
    assert result.scores["average"].value == pytest.approx(wanted["average_accuracy"], abs=1e-9)
    written = causal.write_upstream_results(result, tmp_path)
    assert json.loads(written.read_text()) == read(f"results/{written.stem}")


def test_an_empty_index_list_swaps_nothing(read, gpt2):
    experiment = causal.Experiment("ravel", "Continent", read("ravel_gpt2")["rows"], new_tokens=1)
    nothing = causal.Intervention(causal.Site(2, "entity_last_token"), indices=[])
    result = causal.evaluate(gpt2, experiment, [nothing], progress=False)
    # The last block's output at the entity is read by nothing.
    plain = causal.sweep(
        gpt2, experiment, layers=[11], positions=[nothing.site.position], progress=False
    )
    assert result.details["items"] == plain.details["items"]
    assert result.scores["best"].value > result.scores["full_vector/best"].value


@pytest.mark.parametrize(
    ("protocol", "column"), [("upstream", "logit_diff"), ("corrected", "logit_diff_spaced")]
)
def test_ioi_logit_differences_and_their_fit(read, gpt2, protocol, column):
    file = read("ioi_gpt2")
    inputs = ExperimentData(
        causal.Experiment("ioi", "output_token", file["rows"], protocol=protocol), ""
    )
    methods = ("full_vector", "full_vector_one_head", "cosine_32")
    sites = {
        m: [causal.Site(layer, head=head) for layer, head in file[m]["heads"]] for m in methods
    }
    branches = [{site: intervention(m, site, 64) for site in sites[m]} for m in methods]
    with StudySetup(gpt2, inputs, sites["full_vector"], progress=False).open() as study:
        examples = study.test.examples
        found = LogitDifference(study.runner, study.task).observe("", examples, branches)
        assert study.linear_model.model_dump() == pytest.approx(file["fit"][column], abs=1e-3)
    for method, ours in zip(methods, found.T, strict=True):
        for name in file[method]["datasets"].keys() - {"same_test"}:
            picked = np.array([f"{e.pair.set}_test" == name for e in examples])
            assert ours[picked] == pytest.approx(file[method]["datasets"][name][column], abs=2e-3)


@pytest.mark.parametrize("variable", ["output_token", "output_position"])
def test_ioi_squared_errors(read, gpt2, variable):
    file = read("ioi_gpt2")
    linear = causal.LinearModel(**file["linear_params"])
    experiment = causal.Experiment(
        "ioi", variable, file["rows"], coefficients=linear, protocol="upstream"
    )
    result = causal.sweep(gpt2, experiment, progress=False)
    wanted = {
        name: file["full_vector"]["datasets"][f"{name}_test"]["mse"][variable]
        for name in result.details["sets"]
    }
    assert result.details["sites"][0]["sets"] == pytest.approx(wanted, rel=1e-3)
    assert result.scores["best"] == result.scores["average"]
    assert result.scores["best"].value == pytest.approx(np.mean(list(wanted.values())), rel=1e-3)


def test_upstreams_result_files_aggregate_to_its_figures(read, shared, cli, tmp_path):
    folder, out = shared / "expected" / "causal" / "results", tmp_path / "all.json"
    code, printed, _ = cli("causal", "aggregate", folder, "--mib-out", out, "--json")
    assert code == 0
    assert json.loads(out.read_text()) == {
        key: pytest.approx(cell, abs=1e-9) for key, cell in read("aggregated_results").items()
    }
    assert steelyard.Result(**json.loads(printed)).scores["ravel/Country/best"].value == 0.8375
