import os
from itertools import accumulate
from math import inf

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from steelyard.models import products
from steelyard.models.attention import Attention
from steelyard.models.kernels import calls
from steelyard.models.layers import Norm, soft_cap

CAPABILITY = torch.backends.cpu.get_cpu_capability()
PROCESSORS = {"AVX512": ["AVX512", "AVX2"], "AVX2": ["AVX2"]}.get(CAPABILITY, [])
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture(scope="class", params=PROCESSORS)
def _kernels(request):
    """Uses each library that this processor can run, on an odd number of threads."""
    if (library := calls.library(request.param)) is None:
        if os.environ.get("STEELYARD_KERNELS"):
            pytest.fail("the kernels were not built; run scripts/setup")
        pytest.skip("needs the compiled kernels")
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(calls.BACKEND_VARIABLE, "compiled")
        patch.setattr(calls, "library", lambda: library)
        torch.set_num_threads(3)
        yield
        torch.set_num_threads(threads)


def laid_out(layout, *shape):
    """Gives random numbers amid NaN, which any read or write outside them would show."""
    order = {"rows": (0, 1, 2), "columns": (0, 2, 1), "interleaved": (1, 0, 2), "gaps": (0, 1, 2)}
    step, order = 2 if layout == "gaps" else 1, order[layout]
    whole = torch.full([step * shape[axis] + 2 for axis in order], torch.nan)
    part = whole[(slice(1, -1, step),) * 3].permute(order)
    return part.copy_(torch.randn(shape))


def is_contained(part):
    return (~part._base.isnan()).sum() == part.numel()


def near(ours, wanted, scale):
    torch.testing.assert_close(ours.double(), wanted, atol=2e-6 * scale, rtol=1e-5)


def value_and_gradient(function, x):
    y = function(x := x.clone().requires_grad_())
    return y, *torch.autograd.grad(y, x, torch.arange(y.numel()).view_as(y).cos())


layouts = st.sampled_from(["rows", "columns", "interleaved", "gaps"])


@pytest.mark.usefixtures("_kernels")
class TestCompiledKernels:
    @seeded
    @given(
        st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 70), st.integers(1, 150)),
        st.tuples(layouts, layouts, layouts),
        st.sampled_from([None, "bias", "column", "itself"]),
    )
    @example((1, 530, 1100, 70), ("rows", "columns", "rows"), "itself")
    @example((2, 7, 40, 2100), ("rows", "rows", "interleaved"), "bias")
    @example((1, 50, 2100, 1030), ("columns", "columns", "rows"), None)
    def test_a_product_is_torchs_in_any_shape_and_layout(self, shape, layout, start):
        torch.manual_seed(0)
        n, rows, depth, width = shape
        x, weight = laid_out(layout[0], n, rows, depth), laid_out(layout[1], n, depth, width)
        out = laid_out(layout[2], n, rows, width)
        starts = {"bias": torch.randn(width), "column": torch.randn(rows, 1), "itself": out}
        start = starts.get(start)
        wanted = x.double() @ weight.double() + (0 if start is None else start)
        assert calls.takes(x, weight, out, start)
        near(products.batched_product(x, weight, out, start), wanted, 3 * depth**0.5)
        assert is_contained(out)

    def test_a_row_of_a_product_depends_on_no_other_and_not_on_the_threads(self):
        x, weight = torch.randn(100, 1500), torch.randn(333, 1500)
        whole = products.linear(x, weight)
        assert torch.equal(whole[40:43], products.linear(x[40:43], weight))
        assert torch.equal(whole[7:8, :50], products.linear(x[7:8], weight[:50]))

    @pytest.mark.parametrize("transposed", [False, True])
    def test_a_linear_layer_has_torchs_gradient(self, transposed):
        weight = torch.randn(20, 30).T if transposed else torch.randn(30, 20)
        x, bias = torch.randn(2, 7, 20), torch.randn(30)
        ours = value_and_gradient(lambda x: products.linear(x, weight, bias), x)
        assert "_Linear" in ours[0].grad_fn.name()
        torch.testing.assert_close(ours, value_and_gradient(lambda x: x @ weight.T + bias, x))

    def test_shapes_that_do_not_fit_are_refused(self):
        with pytest.raises(RuntimeError, match="size"):
            products.linear(torch.ones(3, 20), torch.ones(5, 19))
        with pytest.raises(RuntimeError, match="size"):
            products.linear(torch.ones(3, 20), torch.ones(5, 1))
        with pytest.raises(RuntimeError, match="size"):
            products.linear(torch.ones(3, 20), torch.ones(5, 20), torch.ones(4))

    def test_other_tensors_are_left_to_torch(self):
        x = torch.ones(2, 3, 3)
        for other in (x.double(), x.bfloat16(), x.to("meta"), x[:0], x.clone().requires_grad_()):
            assert not calls.takes(x, other)

    @seeded
    @given(
        st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(1, 9), st.integers(2, 300)),
        st.sampled_from([0, 0.3, 1]),
        st.booleans(),
        st.sampled_from([None, "layer", "rms"]),
    )
    @example((40, 9, 30, 777), 0.3, False, "layer")
    def test_a_mix_is_a_masked_sum_and_its_norm(self, shape, density, by_row, kind):
        torch.manual_seed(0)
        rows, receivers, slots, width = shape
        weights = torch.randn(rows if by_row else 1, receivers, slots)
        weights *= torch.rand_like(weights) < density
        values, residual = laid_out("rows", rows, slots, width), laid_out("gaps", rows, 1, width)
        wanted, scaling = residual + weights.double() @ values.double(), None
        if kind:
            bias = torch.randn(width) if kind == "layer" else None
            scaling = calls.Scaling(torch.randn(width), bias, 1e-2, kind == "layer")
            wanted = Norm(*scaling)(wanted)
        calls.mix(weights, values, residual, scaling, out := laid_out("rows", *wanted.shape))
        near(out, wanted, 10)
        assert is_contained(out)

    @pytest.mark.parametrize("width", [7, 300, 768])
    @pytest.mark.parametrize("has_norm", [False, True])
    def test_bfloat16_is_summed_in_float32_and_rounded_once(self, width, has_norm):
        torch.manual_seed(0)
        weights, values = (
            torch.randn(1, 4, 9).relu().bfloat16(),
            torch.randn(30, 9, width).bfloat16(),
        )
        residual, gain = torch.randn(30, 1, width).bfloat16(), torch.randn(width).bfloat16()
        residual[0, 0, 0], residual[1, 0, 1] = torch.nan, inf
        scaling = calls.Scaling(gain, gain, 1e-5, True) if has_norm else None
        ours, wanted = values.new_empty(4, 30, width).transpose(0, 1), torch.empty(30, 4, width)
        calls.mix(weights, values, residual, scaling, ours)
        calls.mix(weights, values.float(), residual.float(), scaling, wanted)
        torch.testing.assert_close(ours, wanted.bfloat16(), atol=0, rtol=0, equal_nan=True)

    @pytest.mark.parametrize("centred", [False, True])
    def test_a_norm_is_the_plain_one(self, centred):
        x, gain, bias = laid_out("gaps", 1, 9, 77)[0], torch.randn(77), torch.randn(77)
        norm = Norm(gain, bias if centred else None, 1e-2, centred, offset=1)
        near(calls.normalise(x, norm.scaling), norm(x.double()), 1)

    @seeded
    @given(
        st.lists(st.tuples(st.integers(1, 7), st.integers(1, 150)), min_size=1, max_size=4),
        st.tuples(st.integers(1, 2), st.integers(1, 3), st.sampled_from([5, 16, 24, 64, 80])),
        st.sampled_from([0.1, 3]),
        st.sampled_from([None, 2.0]),
        st.booleans(),
    )
    @example([(32, 700), (1, 2100), (3, 1)], (3, 3, 64), 0.125, None, False)
    def test_attention_is_a_masked_softmax_of_its_own_slot(self, sizes, heads, scale, cap, sinks):
        torch.manual_seed(0)
        (n_kv_heads, group, d_head), (widths, lengths) = heads, zip(*sizes, strict=True)
        firsts = accumulate(widths, initial=0)
        tiles = [*map(calls.Tile, reversed(range(len(sizes))), firsts, widths, lengths)]
        cache = torch.full((2, 2, len(sizes), n_kv_heads, max(lengths), d_head), torch.nan)
        queries = torch.randn(sum(widths), *heads)
        sinks = torch.randn(n_kv_heads * group) if sinks else None
        bias = torch.randn(sum(widths), n_kv_heads * group, max(lengths))
        bias[..., 1:] = bias[..., 1:].where(
            torch.rand(sum(widths), 1, 1) * bias[..., 1:] < 0.3, -inf
        )
        wanted = []
        for slot, first, width, n_keys in tiles:
            rows = slice(first, first + width)
            bias[rows, :, n_keys:] = -inf
            k, v = cache[:, 1, slot, :, :n_keys].normal_().double()
            scores = soft_cap(queries[rows].double() @ k.mT * scale, cap).flatten(1, 2)
            scores, sink = (
                scores + bias[rows, :, :n_keys],
                None if sinks is None else sinks[:, None],
            )
            wanted.append(Attention(scale).pattern(scores, sink).unflatten(1, heads[:2]) @ v)
        attend = calls.attention(tiles, queries, *cache, bias)
        near(attend(1, scale, cap, sinks), torch.cat(wanted), 2 + scale * d_head / 4)


@pytest.mark.parametrize("setting", ["torch", "onednn"])
def test_another_choice_of_kernel_turns_the_compiled_ones_off(monkeypatch, setting):
    monkeypatch.setenv(calls.BACKEND_VARIABLE, setting)
    assert not calls.takes(torch.ones(1))


@needs_onednn
@pytest.mark.parametrize("transposed", [False, True])
def test_onednn_equals_the_plain_product(monkeypatch, transposed):
    monkeypatch.setenv(calls.BACKEND_VARIABLE, "onednn")
    torch.manual_seed(0)
    weight = torch.randn(20, 30).T if transposed else torch.randn(90, 20)[30:60]
    x, bias = torch.randn(7, 40)[:, ::2], torch.randn(30)
    ours = value_and_gradient(lambda x: products.linear(x, weight, bias), x)
    assert "_Linear" in ours[0].grad_fn.name()
    torch.testing.assert_close(ours, value_and_gradient(lambda x: x @ weight.T + bias, x))


def test_a_slice_with_gaps_is_kept_from_onednn(monkeypatch):
    monkeypatch.setenv(calls.BACKEND_VARIABLE, "onednn")
    x, wide = torch.ones(7, 20, requires_grad=True), torch.ones(20, 90)
    for weight in (wide[:, :30].T, wide[:, :20]):
        assert "_Linear" not in products.linear(x, weight).grad_fn.name()


def test_without_the_private_operator_the_plain_product_is_used(monkeypatch):
    def missing(*arguments):
        raise AttributeError("_linear_pointwise")

    monkeypatch.setattr(products, "_onednn", missing)
    assert products._onednn_layouts.__wrapped__("onednn") == frozenset()
