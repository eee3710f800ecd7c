"""Copying a decoder's weights into the form that a CPU multiplies by fastest.

A step with few rows takes as long as reading the weights does. Most checkpoints are saved in 16
bits, so their float32 weights fit in half the bytes. FBGEMM reads those, and widens them as it
goes: the activations, the products and the sums are all float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from steelyard.models.decoder import Block, Decoder
from steelyard.models.kernels import calls
from steelyard.models.layers import MLP, Linear, Projection
from steelyard.models.memory import available_memory
from steelyard.models.products import Product, prepacked

_ROUNDING = 2.0**-24  # of float32
# float16 holds a bfloat16 exactly only between 0.00001 and 65,504, so small weights are scaled up.
_SCALES = (1, 2**10)
_CHECKED_WEIGHTS = 2**18  # at once, so that they stay in the processor's cache


def uses_fbgemm(x: Tensor) -> bool:
    """Whether torch's FBGEMM kernels, which are for x86 processors, should take such tensors."""
    is_free = calls.backend() in ("auto", "compiled")
    is_present = torch.backends.quantized.engine in ("x86", "fbgemm")
    return is_free and is_present and x.is_cpu and x.dtype == torch.float32


def packed_product(weight: Tensor, bias: Tensor | None) -> Product | None:
    """Do as `prepacked` does, but keep the copy in 16 bits if that loses nothing."""
    fitting = (scale for scale in _SCALES if uses_fbgemm(weight) and _fits_half(weight, scale))
    if (scale := next(fitting, None)) is None:
        return prepacked(weight, bias)
    scaled = (weight * scale).contiguous(), None if bias is None else bias * scale
    try:
        halves = torch.ops.quantized.linear_prepack_fp16(*scaled)
        product = torch.ops.quantized.linear_dynamic_fp16.default
    except (AttributeError, RuntimeError):  # this build of torch lacks the operator
        return prepacked(weight, bias)
    return lambda x: product(x, halves) if scale == 1 else product(x, halves).div_(scale)


def _fits_half(weight: Tensor, scale: int) -> bool:
    """Whether float16 changes the scaled weights by less than float32's own rounding."""
    parts = (part * scale for part in weight.split(max(_CHECKED_WEIGHTS // weight.shape[1], 1)))
    return all((part.half().float() - part).norm() <= _ROUNDING * part.norm() for part in parts)


def packed(decoder: Decoder) -> Decoder:
    """Copy the weights into the CPU kernel's layout, if there is one and memory allows."""
    if decoder.device.type != "cpu" or decoder.n_bytes > available_memory() // 3:
        return decoder
    return replace(
        decoder,
        blocks=[_packed_block(block) for block in decoder.blocks],
        unembedding=_packed_linear(decoder.unembedding),
    )


@dataclass(frozen=True)
class _PackedLinear(Linear):
    product: Product = field(kw_only=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x)


def _packed_linear(part: Linear) -> Linear:
    product = packed_product(part.weight, part.bias)
    return _PackedLinear(part.weight, part.bias, product=product) if product else part


def _packed_block(block: Block) -> Block:
    block = replace(block, out=_packed_linear(block.out))
    if isinstance(mlp := block.mlp, MLP):
        up, down = _packed_linear(mlp.up), _packed_linear(mlp.down)
        gate = mlp.gate and _packed_linear(mlp.gate)
        in_place = Tensor.mul_ if mlp.product is torch.mul else mlp.product
        block = replace(block, mlp=replace(mlp, up=up, down=down, gate=gate, product=in_place))
    paired = _with_neighbouring_pairs(block)
    parts = list(paired.qkv.values())
    biases = [p.weight.new_zeros(p.weight.shape[:2]) if p.bias is None else p.bias for p in parts]
    bias = None if all(part.bias is None for part in parts) else torch.cat(biases).flatten()
    weight = torch.cat([part.weight for part in parts])  # [heads of q, k and v, d_head, d_model]
    if (product := packed_product(weight.flatten(0, 1), bias)) is None:
        return block
    n_heads, d_head = [len(part.weight) for part in parts], weight.shape[1]

    def project(x: Tensor) -> Sequence[Tensor]:
        results = product(x).view(len(x), -1, d_head).transpose(0, 1).split_with_sizes(n_heads)
        return [part.finish(result) for part, result in zip(parts, results, strict=True)]

    return replace(block, fused_qkv=project, attention=paired.attention)


def _with_neighbouring_pairs(block: Block) -> Block:
    """Reorder the coordinates of queries and keys alike, so that they turn as complex numbers."""
    attention, rotary = block.attention, block.attention.rotary
    has_norms = attention.q_norm or attention.k_norm or type(block.q) is not Projection
    if rotary is None or rotary.interleaved or has_norms or not block.q.weight.is_cpu:
        return block
    order = torch.arange(block.q.weight.shape[1], device="cpu")
    n_pairs = rotary.angles(order[:1], torch.float32)[0].shape[1]
    order[: 2 * n_pairs] = torch.stack([*rotary.pairs(order, n_pairs)], 1).flatten()
    q, k = (
        Projection(part.weight[:, order], None if part.bias is None else part.bias[:, order])
        for part in (block.q, block.k)
    )
    attention = replace(attention, rotary=replace(rotary, interleaved=True))
    return replace(block, q=q, k=k, attention=attention)
