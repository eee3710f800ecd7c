"""The kernels stand aside wherever torch must see the work."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from steelyard.models import products
from steelyard.models.kernels import calls
from steelyard.models.layers import Linear, Norm

WEIGHT, X, V = torch.randn(30, 20, generator=torch.Generator().manual_seed(0)).split([20, 5, 5])
LAYERS = {
    "linear": Linear,
    "norm": lambda weight: Norm(weight[0], None, 1e-5, centred=False),
    "batched": lambda weight: lambda x: products.batched_product(x[None], weight[None])[0],
}


class Wrapper(torch.Tensor):
    """Has no memory of its own, like a quantised or a distributed tensor."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


def dual(layer, x, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, v))).tangent


def batched_gradients(layer, x, v):
    y = layer(x := x.clone().requires_grad_())
    return torch.autograd.grad(y, x, torch.stack([v, -v]), is_grads_batched=True)[0]


USES = {
    "dual": dual,
    "batched gradients": batched_gradients,
    "jvp": lambda layer, x, v: torch.func.jvp(layer, (x,), (v,))[1],
    "grad": lambda layer, x, v: torch.func.grad(lambda y: (layer(y) * layer(v)).sum())(x),
    "trace": lambda layer, x, v: torch.jit.trace(lambda y: layer(y), x, check_trace=False)(v),
    "subclass": lambda layer, x, v: layer(Wrapper(x)).inner,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("setting", ["compiled", "onednn"])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("use", USES)
def test_a_transform_gives_what_it_does_in_float64(monkeypatch, setting, layer, use):
    monkeypatch.setenv(calls.BACKEND_VARIABLE, setting)
    ours, wanted = (
        USES[use](LAYERS[layer](WEIGHT.to(dtype)), X.to(dtype), V.to(dtype))
        for dtype in (torch.float32, torch.float64)
    )
    torch.testing.assert_close(ours, wanted.float(), atol=1e-4, rtol=1e-5)
