"""Every long command gives on a cluster what it gives here. Names are relative, so they travel."""

import json
import shutil

import pytest

from steelyard import circuits
from tests.support import planted, talkers, tiny
from tests.support.cluster import KERNEL, Cluster

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        yield made.start([], [])


@pytest.fixture
def both(cli, cluster, tmp_path, monkeypatch):
    """Runs a command in two copies of the test's folder, and gives the cluster's Result."""
    monkeypatch.setenv("STEELYARD_MATMUL", KERNEL)

    def run(command):
        results = []
        for side, more in (("here", []), ("there", ["--cluster", cluster.address])):
            folder = tmp_path.with_name(f"{tmp_path.name}-{side}")
            if not folder.exists():
                shutil.copytree(tmp_path, folder)
            monkeypatch.chdir(folder)
            code, printed, error = cli(*command.split(), "--json", *more)
            assert code == 0, error
            assert str(cluster.folder) not in printed
            results.append(json.loads(printed.replace(str(folder), "")))
        here, there = results
        assert there["scores"] == {
            name: pytest.approx(score, abs=1e-5) for name, score in here["scores"].items()
        }
        assert there["provenance"] == here["provenance"]
        return there

    return run


def test_circuits(both, tiny_folder, pairs_file, tmp_path):
    shutil.copytree(tiny_folder("llama"), tmp_path / "model")
    given = "--model model --task custom --data pairs.jsonl"
    both(f"circuits train-ablation {given} --steps 2 --out vectors.safetensors")
    given += " --ablation optimal --ablation-file vectors.safetensors"
    both(f"circuits discover {given} --method eap --out circuit.json")
    assert circuits.load_circuit("circuit.json").scores.abs().max() > 0
    assert "cpr" in both(f"circuits evaluate circuit.json {given}")["scores"]
    both(f"circuits discover {given} --method random --out random.json")
    assert "circuit/cpr" in both(f"circuits compare circuit.json random.json {given}")["scores"]
    assert len(both(f"circuits run {given} --method eap,random --out run")["scores"]) >= 4


def test_a_report(both):
    scores = both("report gpt2 --benchmark circuits,causal --limit 2")["scores"]
    assert {name.partition("/")[0] for name in scores} == {"circuits", "causal"}


def test_causal_variables(both, tmp_path):
    model = planted.adder().model
    model.module.save_pretrained(tmp_path / "model")
    model.tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    for seed, (split, n) in enumerate({"train": 300, "validation": 20, "test": 30}.items()):
        (tmp_path / "data" / f"{split}.json").write_text(json.dumps(planted.sum_rows(n, seed)))
    given = "--model model --task arithmetic --data data --new-tokens 1"
    both(f"causal sweep {given}")
    trained = both(f"causal train {given} --epochs 2 --out featurizers")
    assert trained["scores"]["best"]["value"] > 0.9
    assert len(trained["details"]["training"]["losses"]) == 4
    scores = both(f"causal evaluate featurizers {given}")["scores"]
    assert scores["arithmetic_addition/ones_carry/best"] == trained["scores"]["best"]


@pytest.mark.parametrize(
    "command",
    [
        "robustness run --model model --datasets mmlu_pro --limit 2 --max-new-tokens 3",
        "humanlike run --model gpt2 --experiments E9 --limit 2 --samples 6 --max-tokens 3",
        "humanlike run --model model --experiments E3,E9 --limit 6 --measure exact",
    ],
    ids=["robustness", "sampled", "exact"],
)
def test_batches_of_requests(both, tmp_path, command):
    tiny.build("llama", max_position_embeddings=2000).save_pretrained(tmp_path / "model")
    talkers.tokenizer().save_pretrained(tmp_path / "model")
    both(f"{command} --data starter --out run")
    stored = [
        sorted(line for path in side.rglob("*.jsonl") for line in path.read_text().splitlines())
        for side in tmp_path.parent.glob(f"{tmp_path.name}-*")
    ]
    assert len(stored[0]) == len(stored[1]) > 8
    assert stored[0] == stored[1] or "exact" in command
