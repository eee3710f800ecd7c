"""A model family. The entry point's name is the `model_type` in the model's config."""

from typing import Any

from steelyard.models import Decoder
from steelyard.models.copies import working_copy
from steelyard.models.families import llama


def gpt_neox_japanese(model: Any) -> Decoder:
    """Put its one stray bias where other families keep it. Loading checks the result."""
    model = working_copy(model)
    attention = model.gpt_neox_japanese.layers[-1].attention
    attention.dense.bias, attention.dense_bias = attention.dense_bias, None
    return llama(model)
