"""Stores a user's own featurizer as plain data, and rebuilds it with code that the user names.

No code is stored. So that other code is noticed, the record has what the featurizer did to a few
fixed vectors, and a rebuilt one must do the same.
"""

import copy
import json
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, FiniteFloat, JsonValue
from torch import Tensor

from steelyard.causal.featurizers import (
    TOLERANCE,
    Featurizer,
    attributes_of,
    interchange,
    placed,
    probe,
    tensors_of,
)
from steelyard.core.errors import SteelyardError, first_line, quote
from steelyard.core.plugins import load_reference

_ROWS = len(probe(1))


class OwnRecord(BaseModel, frozen=True):
    """Holds all of a user's featurizer but its tensors and its code."""

    name: Annotated[str, Field(pattern=r"^\w{1,200}$")]
    """The name of its class, which is only compared and never looked up."""
    attributes: dict[str, JsonValue]
    width: Annotated[int, Field(gt=0, le=2**20)]
    behaviour: Annotated[list[FiniteFloat], Field(min_length=_ROWS, max_length=_ROWS)]


def own_code(featurizer: Any) -> Any:
    """Run the file that a user's `featurizer` option names, if it names one."""
    if (is_named := isinstance(featurizer, str)) and ":" not in featurizer:
        raise SteelyardError(f"Name the featurizer as file.py:NAME, not as {quote(featurizer)}.")
    return load_reference(featurizer, "featurizer", "featurizer") if is_named else featurizer


def describe(featurizer: Featurizer, width: int) -> OwnRecord:
    """Make a featurizer's record, after trying that it can be rebuilt from that and its tensors."""
    attributes = {k: v for k, v in attributes_of(featurizer).items() if not isinstance(v, Tensor)}
    for name, value in attributes.items():
        try:
            attributes[name] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):
            raise SteelyardError(
                f"Its attribute {name!r} is a {type(value).__name__}, and only tensors, numbers, "
                "texts and lists of numbers or texts can be stored."
            ) from None
    name, behaviour = type(featurizer).__name__, _behaviour(featurizer, width)
    record = OwnRecord(name=name, attributes=attributes, width=width, behaviour=behaviour)
    rebuild(record, tensors_of(featurizer), featurizer)
    return record


def rebuild(record: OwnRecord, tensors: Mapping[str, Tensor], code: Any) -> Featurizer:
    """Put stored values into a new object of the class `code`, or of the class of that object.

    A torch module's layers come from a copy of `code`, or from calling its class.
    """
    kind = code if isinstance(code, type) else type(code)
    if kind.__name__ != record.name:
        given = "" if code is None else f", not a {kind.__name__}"
        raise SteelyardError(
            f"It holds a featurizer of the class {record.name}{given}. No code is stored with it, "
            "so name yours with --featurizer file.py:NAME."
        )
    values = record.attributes | {name: tensor.detach().clone() for name, tensor in tensors.items()}
    try:
        if issubclass(kind, torch.nn.Module):
            made: Any = kind() if code is kind else copy.deepcopy(code)
            state = {name: values.pop(name) for name in made.state_dict()}
            made.load_state_dict(state, assign=True)
        else:
            made = object.__new__(kind)
        for name, value in values.items():
            object.__setattr__(made, name, value)  # it may be frozen
        found, wanted = torch.tensor([_behaviour(made, record.width), record.behaviour])
    except Exception as error:  # a user's code can do anything
        is_module = code is kind and issubclass(kind, torch.nn.Module)
        advice = " Name an object of that class, built as the saved one was." * is_module
        raise SteelyardError(
            f"The {record.name} cannot be rebuilt from its stored values "
            f"({type(error).__name__}: {first_line(error)}).{advice}"
        ) from error
    if not (found - wanted).norm() <= TOLERANCE * wanted.norm():
        raise SteelyardError(
            f"The rebuilt {record.name} does not do what the saved one did. Its code has changed, "
            "or it depends on something besides its attributes."
        )
    return made


def moved(featurizer: Any, device: torch.device) -> Featurizer:
    """Move the tensors of a featurizer that was just loaded to the device, in place."""
    if isinstance(featurizer, torch.nn.Module):
        featurizer._apply(partial(placed, device=device))
    for name, tensor in tensors_of(featurizer).items():
        if tensor.device != device:
            object.__setattr__(featurizer, name, placed(tensor, device))
    return featurizer


@torch.no_grad()
def _behaviour(featurizer: Featurizer, width: int) -> list[float]:
    """Swap a part of each feature between fixed vectors, and sum up how each vector changes."""
    x = probe(width).to(next((t.device for t in tensors_of(featurizer).values()), "cpu"))
    gate = torch.linspace(1, 0.1, featurizer.featurize(x)[0].shape[-1])
    return ((interchange(featurizer, x, x.roll(1, 0), gate) - x) @ x[2]).tolist()
