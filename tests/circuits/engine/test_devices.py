"""Every engine gives the CPU's results on simulated cards, also when their memory runs out."""

import gc
from functools import cache

import pytest
import torch

from steelyard import SteelyardError, circuits
from steelyard.circuits.engine.batch import PatchSetup
from steelyard.circuits.engine.patching import prepare, run_circuits
from steelyard.circuits.engine.plans import CircuitPlan
from steelyard.tasks.tokens import TokenPair
from tests.support import devices, engines

pytestmark = pytest.mark.filterwarnings("ignore:CARD reports")  # about forking random states
subject_of = cache(engines.Subject)
ROUNDING = 1e-4
# What a family's own parts can change: the passes over its weights, with and without a gradient.
BY_FAMILY = ["exact", "eap, optimal", "own masks", "evaluate", "sweep", "continuations"]


@pytest.fixture
def cards():
    with devices.simulated(float64=False) as found:
        yield found


def disagreeing(subject, model, names):
    errors = {name: subject.error(name, model) for name in names}
    return {name: error for name, error in errors.items() if not error < ROUNDING}


def test_the_cards_are_as_strict_as_real_ones(cards):
    x, cpu = torch.ones(2, device=cards.first), torch.tensor([0, 1])
    assert (x[cpu] + torch.tensor(1.0)).tolist() == [2, 2]
    for mistake in (
        lambda: x + x.to(cards.second),
        lambda: x + cpu,
        lambda: x.index_select(0, cpu),
        lambda: cpu[x.long()],
        lambda: torch.rand(2, device=cards.first, generator=torch.Generator()),
        x.numpy,
        x.double,
    ):
        with pytest.raises((RuntimeError, TypeError), match="card"):
            mistake()


def test_every_job_runs_on_a_model_that_is_spread_over_two_cards(cards):
    # The activations are on the second card, so that a tensor on the default one is noticed too.
    subject = subject_of("llama")
    model = subject.on(cards.second, cards.first)
    assert {weight.device for weight in model.module.parameters()} == {cards.first, cards.second}
    assert disagreeing(subject, model, engines.JOBS) == {}


@pytest.mark.parametrize(("family", "n_cards"), [("gpt2", 1), ("gemma2", 2), ("gpt_oss", 2)])
def test_other_families_run_on_cards(cards, family, n_cards):
    subject = subject_of(family)
    model = subject.on(*[cards.second, cards.first][:n_cards])
    rules = [] if family == "gpt_oss" else ["gim"]  # they cannot reach inside experts
    assert disagreeing(subject, model, [*BY_FAMILY, *rules]) == {}


def test_a_small_fault_does_not_pass_for_rounding(cards):
    subject, names = subject_of("llama"), ["eap", "evaluate", "continuations"]
    model = subject.on(cards.first)
    model.module.model.layers[1].mlp.down_proj.weight.data *= 1.01
    assert list(disagreeing(subject, model, names)) == names


def leave_room(cards, n_bytes):
    gc.collect()
    cards.memory = cards.used[0] + n_bytes


@pytest.mark.parametrize(
    "name",
    [
        *("eap, mean", "information-flow-routes", "exact", "positions, exact", "evaluate"),
        *("mask, cmd", "ugs", "train ablation", "own masks", "own traces", "accuracy"),
    ],
)
def test_running_out_of_memory_changes_no_result(cards, name):
    subject = subject_of("llama")
    model = subject.on(cards.first)
    gc.collect()
    at_rest = cards.peak[0] = cards.used[0]
    subject.run(name, model)
    leave_room(cards, 0.6 * (cards.peak[0] - at_rest))
    assert subject.error(name, model) < ROUNDING
    assert cards.refusals


@pytest.mark.parametrize("name", ["eap, mean", "exact", "ugs", "own traces", "accuracy"])
def test_a_pair_that_cannot_fit_is_explained(cards, name):
    subject = subject_of("llama")
    model = subject.on(cards.first)
    leave_room(cards, 3000)
    with pytest.raises(SteelyardError, match=r"Not even one pair fits.*--dtype bfloat16"):
        subject.run(name, model)


def test_a_method_that_makes_its_own_batch_is_not_tried_again(cards):
    subject = subject_of("llama")
    model = subject.on(cards.first)
    leave_room(cards, 3000)
    with pytest.raises(SteelyardError, match="outside any batch"):
        circuits.discover(model, subject.pairs, lambda problem: problem.masked(problem.pairs))


def test_a_card_is_not_waited_for_while_circuits_run(cards):
    model = subject_of("llama").on(cards.first)
    graph, generator = circuits.Graph.of(model), torch.Generator().manual_seed(0)
    edges = graph.real & (torch.rand(graph.shape, generator=generator) < 0.5)
    plans = [CircuitPlan.of(graph, edges), CircuitPlan.of(graph, graph.real & ~edges)]
    pairs = [TokenPair((1, 2, 3, 4), (1, 2, 5, 4), 6, 7)]
    batch = prepare(PatchSetup(model.decoder), pairs)
    first = run_circuits(batch, plans, lambda share: None).cpu()
    assert cards.waits.total() > 0
    cards.waits.clear()
    again = run_circuits(batch, plans, lambda share: None)
    assert cards.waits.total() == 0
    assert torch.equal(again.cpu(), first)
