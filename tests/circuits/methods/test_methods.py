"""The learned methods, a user's own method, and what each method refuses."""

import re
from pathlib import Path

import pytest
import torch

from steelyard import SteelyardError, tasks
from steelyard.circuits import Circuit, Graph, compare, discover, evaluate, load_circuit
from steelyard.circuits.methods.learned import RECIPES, keep_best, sample_mask
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore:The model cannot do this task|Not held out")


def test_a_mask_for_cmd_is_clearly_nearer_to_the_model_than_its_starting_point(llama):
    pairs = tiny.task(llama, 24)
    learned = discover(llama, pairs, "mask", objective="cmd", steps=150)
    found = compare({"start": discover(llama, pairs), "learned": learned}, llama, pairs)
    assert found.scores["learned - start/cmd"].high < 0
    assert learned.scores.min() >= 0  # so that magnitude ranks as the sign does


def test_a_few_steps_on_gpt2_double_the_cpr_on_templates_and_names_it_never_saw(gpt2):
    train, unseen = (tasks.load("ioi", "starter", split=s, limit=8) for s in ("train", "test"))
    found = discover(gpt2, train), discover(gpt2, train, "mask", steps=20)
    start, learned = (evaluate(gpt2, unseen, circuit).scores["cpr"].value for circuit in found)
    assert learned > 2 * start > 2


def test_a_soft_cut_spends_its_budget_whatever_the_scores_do():
    scores = torch.randn(300, generator=torch.Generator().manual_seed(0)).mul(4).requires_grad_()
    kept = keep_best(scores, torch.tensor([1.0, 30, 299]), RECIPES["cpr"])
    assert kept.sum(1).tolist() == pytest.approx([1, 30, 299], abs=0.01)
    assert torch.autograd.grad(kept.sum(), scores, retain_graph=True)[0].abs().max() < 1e-4
    assert torch.autograd.grad(kept[:, ::2].sum(), scores)[0][::2].min() > 0


def test_ugs_keeps_the_edges_that_keep_the_models_answers(llama):
    pairs = tiny.task(llama, 24)
    learned, chance = discover(llama, pairs, "ugs", steps=150), discover(llama, pairs, "random")
    kl = [
        evaluate(llama, pairs, c, metric="kl").details["curves"]["cpr"]["metric"][8]
        for c in (learned, chance)
    ]
    assert kl[0] < kl[1] / 4
    scores = learned.scores[learned.graph.real]
    assert 0 < scores.min() < torch.tensor(1.0).sigmoid() < scores.max() < 1


def test_ugs_samples_are_binary_outside_a_window_in_which_their_slope_is_one():
    kept = torch.full((4,), 0.6, requires_grad=True)  # the window is 0.48 to 0.72
    sample = sample_mask(kept, torch.tensor([0.47, 0.54, 0.66, 0.73]))
    assert sample.tolist() == pytest.approx([1, 0.75, 0.25, 0])
    assert torch.autograd.grad(sample.sum(), kept)[0].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("method", ["mask", "ugs"])
def test_learning_follows_the_seed_and_not_the_order_of_the_rows(llama, method):
    pairs = tiny.pairs(20)
    first, again, other = (
        discover(llama, rows, method, steps=6, seed=seed).scores
        for rows, seed in ((pairs, 1), (pairs[::-1], 1), (pairs, 2))
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_the_manuals_own_method_is_eap_halfway_along_every_edge(cli, llama, pairs_file, tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "methods.md").read_text()
    (code,) = re.findall(r"```python\n(import torch\n.*?)```", manual, re.DOTALL)
    (tmp_path / "mine.py").write_text(code)
    inputs = ["--model", llama.name, "--task", "custom", "--data", pairs_file]
    method, out = f"{tmp_path}/mine.py:halfway", tmp_path / "mine.pt"
    assert cli("circuits", "discover", *inputs, "--method", method, "--out", out)[0] == 0
    (tmp_path / "mine.py").write_text(code.replace("0.5", "1.0"))
    pairs, halfway = tiny.task(llama), load_circuit(out).scores
    at_the_clean_end, eap = (discover(llama, pairs, m).scores for m in (method, "eap"))
    torch.testing.assert_close(at_the_clean_end, eap)
    assert not torch.allclose(halfway, eap, atol=1e-3)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("eap", {"metric": "kl"}, "gradient of KL is zero"),
        ("eap-ig-inputs", {"ablation": "zero"}, "cannot use the ablation zero"),
        ("ugs", {"level": "node"}, "cannot use the level node"),
        ("nap", {"level": "edge"}, "It takes: node, neuron"),
        ("eap", {"objective": "cmd"}, "no objective"),
        ("mask", {"objective": "auroc"}, "Unknown objective"),
        ("eap", {"ablation": "optimal"}, "needs --ablation-file"),
        ("eap", {"ablation_file": "a.safetensors"}, "only with --ablation optimal"),
        ("absent.py:f", {}, "no file absent.py"),
        ("mine.py", {}, "Name the function too"),
        (None, {}, "a name or a function"),
        (lambda model, pairs: None, {}, "should take one argument"),
        ("json:absent", {}, "has no function"),
        ("no_such_module:f", {}, "Cannot import"),
        (lambda problem: torch.zeros(3), {}, r"have shape \[3\]"),
        (lambda problem: None, {}, "should be a tensor"),
        (lambda problem: torch.full(problem.graph.shape, torch.nan), {}, "NaN or infinite"),
        (lambda problem: next(problem.batches())(torch.ones(3)), {}, "A mask has shape"),
    ],
)
def test_what_cannot_be_done_is_refused(llama, method, options, message):
    with pytest.raises(SteelyardError, match=message):
        discover(llama, tiny.pairs(), method, **options)


def test_a_node_without_a_score_is_in_every_circuit(llama):
    graph = Graph.of(llama)
    scores = torch.arange(float(graph.shape[0]))
    scores[[0, 3]] = torch.nan
    kept = Circuit.at_level(graph, "node", scores).top_n(1).nodes_in_graph
    assert kept.nonzero()[:, 0].tolist() == [0, 3, graph.shape[0] - 1]
