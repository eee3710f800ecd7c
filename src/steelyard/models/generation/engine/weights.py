"""A decoder whose matrices are copied into the layout that a CPU multiplies fastest."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from steelyard.models.decoder import Block, Decoder
from steelyard.models.layers import Linear
from steelyard.models.matmul import Product, prepacked
from steelyard.models.memory import available_memory


@dataclass(frozen=True)
class _Packed(Linear):
    product: Product = field(kw_only=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x)


def packed(decoder: Decoder) -> Decoder:
    """The decoder as it is where there is no such layout, or no memory to spare for a copy."""
    if decoder.n_bytes > available_memory() // 3:
        return decoder
    return replace(
        decoder,
        blocks=[_block(block) for block in decoder.blocks],
        unembedding=_linear(decoder.unembedding),
    )


def _linear(part: Linear) -> Linear:
    product = prepacked(part.weight, part.bias)
    return _Packed(part.weight, part.bias, product=product) if product else part


def _block(block: Block) -> Block:
    parts, mlp = list(block.qkv.values()), block.mlp
    biases = [part.bias for part in parts if part.bias is not None]
    weight = torch.cat([part.weight for part in parts])  # [heads of q, k and v, d_head, d_model]
    product = prepacked(weight.flatten(0, 1), torch.cat(biases).flatten() if biases else None)
    if product is None:
        return block
    n_heads, d_head = [len(part.weight) for part in parts], weight.shape[1]
    return replace(
        block,
        fused_qkv=lambda x: product(x).view(len(x), -1, d_head).transpose(0, 1).split(n_heads),
        out=_linear(block.out),
        mlp=replace(
            mlp, up=_linear(mlp.up), down=_linear(mlp.down), gate=mlp.gate and _linear(mlp.gate)
        ),
    )
