"""Checking and opening a model that someone has submitted to a leaderboard."""

import fnmatch
import os
import re
from functools import partial
from pathlib import Path

import huggingface_hub

from steelyard.core.board import Entry, Offer, Problem, refuse
from steelyard.core.downloads import explain
from steelyard.core.errors import DownloadError, quote
from steelyard.core.executor import is_worker, resident
from steelyard.models.generation import LocalModel
from steelyard.models.loading import ModelSpec, empty_model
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


def loading_problems(entry: Entry, offer: Offer, max_parameters: int | None) -> list[Problem]:
    """Check the config and the tokenizer, without loading the model or running its code."""
    return _problems(ModelSpec(str(entry.address), entry.commit), offer, max_parameters)


def open_submitted(entry: Entry, offer: Offer, max_parameters: int | None) -> LocalModel:
    """Open a submitted model as a back end. A cluster's worker keeps it for the next job."""
    refuse("The submission", naming_problems(entry, offer))
    spec = ModelSpec(str(entry.address), entry.commit, offer.device, offer.dtype)
    if spec.adapter:  # the submission does not pin its base, which may have changed since the check
        refuse("The submission", _problems(spec, offer, max_parameters))
    key = (spec.name, spec.commit, offer.device, offer.dtype, "generating")
    load = partial(LocalModel, spec)
    return resident(key, load) if is_worker() else load()


def _problems(spec: ModelSpec, offer: Offer, max_parameters: int | None) -> list[Problem]:
    # The operator vouches for the base of an adapter in a folder, since only they can list one.
    if spec.adapter and not spec.folder and (found := _base_problems(spec.adapter.base, offer)):
        return found
    config = spec.config()
    if spec.load_tokenizer() is None:
        return [Problem(spec.name, "a tokenizer", "none")]
    if max_parameters is None:
        return []
    size = (empty := empty_model(config)).num_parameters()
    if spec.adapter and size <= max_parameters:
        size += spec.adapter.n_parameters(empty, spec.adapter_weights(), spec.name)
    if size > max_parameters:
        return [Problem(spec.name, f"at most {max_parameters:,} parameters", f"{size:,}", True)]
    return []


def _base_problems(name: str, offer: Offer) -> list[Problem]:
    """Hold an adapter's base to all that is asked of a submitted model's name."""
    public = Problem(".", "an adapter whose base is a public model on the hub", quote(name, 200))
    if not _HUB_ID.fullmatch(name) or os.path.lexists(name):
        return [public]
    if problems := naming_problems(Entry("model", address=name), offer):
        return problems
    try:  # the operator's own token may open private repositories
        is_private = huggingface_hub.model_info(hub_id(name), timeout=30).private
    except huggingface_hub.errors.RepositoryNotFoundError:
        is_private = True
    except Exception as error:  # the HTTP clients share no base class
        raise DownloadError(f"Cannot read {name} on the hub ({explain(error)}).") from error
    return [public] if is_private else []
