"""A model family. The entry point's name is the `model_type` in the model's config."""

from typing import Any

from steelyard.models import Decoder
from steelyard.models.families import llama


def seed_oss(model: Any) -> Decoder:
    """It keeps its parts where Llama does. Loading checks the Decoder against the model."""
    return llama(model)
