"""Checking and opening a model that someone has submitted to a leaderboard."""

import fnmatch
import os
import re
from functools import partial
from pathlib import Path

import torch
import transformers

from steelyard.core.board import Entry, Offer, Problem, refuse
from steelyard.core.errors import SteelyardError, first_line, quote
from steelyard.core.executor import is_worker, resident
from steelyard.models.generation import LocalModel
from steelyard.models.loading import ModelSpec
from steelyard.models.names import hub_id

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def naming_problems(entry: Entry, offer: Offer) -> list[Problem]:
    """Check the model's name. A folder on the server counts only if the operator lists it."""
    name = entry.address or ""
    if name not in offer.models and (not _HUB_ID.fullmatch(name) or os.path.lexists(name)):
        return [Problem(".", "a model's id on the hub, such as OWNER/NAME", quote(name, 200))]
    spellings = {name.casefold(), hub_id(name).casefold()}
    patterns = [hub_id(pattern).casefold() for pattern in offer.models]
    if patterns and not any(fnmatch.filter(spellings, pattern) for pattern in patterns):
        offered = ", ".join(model for model in offer.models if not Path(model).is_absolute())
        return [Problem(name, f"one of the offered models ({offered})", "another", True)]
    return []


def loading_problems(entry: Entry, max_parameters: int | None) -> list[Problem]:
    """Check the config and the tokenizer, without fetching weights or running the model's code."""
    spec = ModelSpec(str(entry.address), entry.commit)
    config = spec.config()
    if spec.load_tokenizer() is None:
        return [Problem(spec.name, "a tokenizer", "none")]
    if max_parameters is not None and (size := _parameters(spec.name, config)) > max_parameters:
        return [Problem(spec.name, f"at most {max_parameters:,} parameters", f"{size:,}", True)]
    return []


def open_submitted(entry: Entry, offer: Offer) -> LocalModel:
    """Open a submitted model as a back end. A cluster's worker keeps it for the next job."""
    refuse("The submission", naming_problems(entry, offer))
    load = partial(
        LocalModel,
        str(entry.address),
        revision=entry.commit,
        device=offer.device,
        dtype=offer.dtype,
    )
    key = (entry.address, entry.commit, offer.device, offer.dtype, "generating")
    return resident(key, load) if is_worker() else load()


def _parameters(name: str, config: transformers.PreTrainedConfig) -> int:
    try:
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # each architecture has its own way of failing
        raise SteelyardError(f"The config of {name} makes no model: {first_line(error)}") from error
    return empty.num_parameters()
