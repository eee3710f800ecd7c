"""Choosing a token so that the choice depends on the request and its seed, not on the batch.

A batch changes logits in their last digits. Drawing by the cumulative distribution would magnify
that, since every rare token's interval moves with the sum before it. Here tokens race instead: the
winner has the largest probability over an exponential draw, and only a photo finish can change. To
spare a draw for every token, blocks of the vocabulary race first, then the winning block's tokens.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from steelyard.models.generation.requests import Request, digest
from steelyard.models.layers import wide


def random_stream(request: Request) -> np.random.Generator:
    """The prompt is in the seed, or the samples of all prompts would share their luck."""
    return np.random.Generator(
        np.random.PCG64(int(digest([request.messages, int(request.seed)]), 16))
    )


def log_distribution(logits: Tensor, request: Request) -> Tensor:
    """The log-probabilities [..., vocabulary] that a request samples from."""
    logits = logits.to(wide(logits.dtype))
    scaled = (logits - logits.amax(-1, keepdim=True)) / request.temperature
    if request.top_k is not None and request.top_k < scaled.shape[-1]:
        least = scaled.topk(request.top_k).values[..., -1:]
        scaled = scaled.masked_fill(scaled < least, -torch.inf)
    if request.top_p < 1:
        ordered = scaled.sort(descending=True).values
        n_short = (ordered.softmax(-1).cumsum(-1) < request.top_p).sum(-1, keepdim=True)
        least = ordered.gather(-1, n_short.clamp(max=scaled.shape[-1] - 1))
        scaled = scaled.masked_fill(scaled < least, -torch.inf)
    return scaled.log_softmax(-1)


def draw(logits: Tensor, request: Request, streams: Sequence[np.random.Generator]) -> list[int]:
    """One token for each stream, from logits [vocabulary]."""
    width = math.isqrt(len(logits) - 1) + 1
    probabilities = log_distribution(logits, request).exp()
    blocks = functional.pad(probabilities, (0, width**2 - len(logits))).view(width, -1).cpu()
    times = -np.log(np.stack([stream.random((2, width)) for stream in streams]))
    block = (blocks.sum(1).numpy() / times[:, 0]).argmax(1)
    return (block * width + (blocks.numpy()[block] / times[:, 1]).argmax(1)).tolist()
