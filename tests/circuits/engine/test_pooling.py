import pytest
import torch

from steelyard import load_model, tasks
from steelyard.circuits import discover
from steelyard.circuits.engine import single
from steelyard.circuits.engine.pooling import pooled_effects
from tests.support import families, tiny

NOISE = 1e-5
TOLERANCE = (-3 * NOISE, 3 * NOISE)


class Quadratic:
    """Changes that are mostly slight, and a metric with curvature and rounding."""

    def __init__(self, seed, n=3000):
        self.generator = torch.Generator().manual_seed(seed)
        self.sizes = (2 * self.normal(n) - 16).exp()
        self.linear, self.bend = self.sizes.sqrt() * self.normal(n), self.sizes * self.normal(n)
        self.n_passes, self.run_in, self.progress = 0, set(), []

    def normal(self, n):
        return torch.randn(n, generator=self.generator, dtype=torch.float64)

    def run(self, pools):
        self.n_passes += len(pools)
        self.run_in |= set(pools[pools >= 0].tolist())
        sums = (self.linear + self.bend)[pools].where(pools >= 0, 0).sum(1)
        return sums + NOISE * self.normal(len(pools))

    def errors(self):
        advance = self.progress.append
        effects = pooled_effects(self.sizes, self.linear, TOLERANCE, self.run, 1, advance)
        return (effects - self.linear - self.bend).abs()


@pytest.mark.parametrize("seed", range(5))
def test_pools_save_passes_and_err_no_more_than_single_passes(seed):
    changes = Quadratic(seed)
    errors = changes.errors()
    assert errors.square().mean().sqrt() < NOISE
    assert errors.max() < 6 * NOISE
    assert changes.n_passes < len(errors) / 3
    assert changes.run_in == set(range(len(errors)))
    assert sum(changes.progress) == pytest.approx(1)


def test_a_slight_change_with_a_large_effect_is_found():
    changes = Quadratic(0)
    changes.bend[changes.sizes.argsort()[[0, 700, 701]]] = torch.tensor([1e-3, 1, -1]).double()
    assert changes.errors().max() < 6 * NOISE


def test_a_gradient_that_is_wrong_or_undefined_costs_only_time():
    changes = Quadratic(0)
    for linear in (changes.linear + 1, changes.linear * torch.nan):
        effects = pooled_effects(changes.sizes, linear, TOLERANCE, changes.run, 1, lambda _: None)
        assert (effects - changes.linear - changes.bend).abs().max() < 6 * NOISE


@pytest.fixture
def pool_sizes(monkeypatch):
    sizes = []

    def counted(lengths, linear, tolerance, run, *rest):
        def counting(pools):
            sizes.extend((pools >= 0).sum(1).tolist())
            return run(pools)

        return pooled_effects(lengths, linear, tolerance, counting, *rest)

    monkeypatch.setattr(single, "pooled_effects", counted)
    return sizes


def test_gpt2s_pooled_edges_are_those_of_single_passes(gpt2, pool_sizes):
    @torch.no_grad()
    def last_layer(problem):
        given = problem.setup, problem.runner, problem.graph, "edge", problem.pairs[0]
        ablations = single.SingleAblations(*given, lambda _: None)
        pooled = ablations.edges_into(11)
        ablations._may_pool = False
        alone = ablations.edges_into(11)
        torch.testing.assert_close(pooled, alone, atol=1e-4, rtol=0)
        # An error in the clean pass adds to a score once, as it does without pools.
        ablations._may_pool, ablations.full = True, ablations.full + 1e-4
        torch.testing.assert_close(ablations.edges_into(11), alone, atol=1e-4 + 1e-4, rtol=0)
        return pooled

    discover(gpt2, tasks.load("ioi", "starter", limit=1), last_layer)
    assert len(pool_sizes) < sum(pool_sizes) / 2


def test_a_model_that_rounds_badly_is_not_pooled(pool_sizes):
    @torch.no_grad()
    def one_layer(problem):
        given = problem.setup, problem.runner, problem.graph, "edge", problem.pairs[0]
        return single.SingleAblations(*given, lambda _: None).edges_into(3)

    discover(load_model("EleutherAI/pythia-70m"), tasks.load("ioi", "starter", limit=1), one_layer)
    assert set(pool_sizes) == {1}


def test_nothing_is_pooled_that_could_jump_or_is_coarsely_rounded(tiny_folder, llama, pool_sizes):
    def through_numpy(logits, rows):
        return torch.from_numpy(logits.numpy()[:, 5].round(2))

    pairs = tiny.task(llama)[:1]
    discover(llama, pairs, "exact", metric=through_numpy)
    discover(load_model(tiny_folder("llama"), device="cpu", dtype="bfloat16"), pairs, "exact")
    experts = load_model(families.build("mixtral"))
    discover(experts, tiny.pairs(1), "exact")
    assert not pool_sizes
    discover(llama, pairs, "exact")
    assert pool_sizes
