"""What a source of replies must offer, and how it appears in a Result."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath
from steelyard.models.generation.requests import Outcome, Request, Response

if TYPE_CHECKING:
    from steelyard.models.model import Model


@dataclass(frozen=True)
class Description:
    """A back end as a Result's provenance records it."""

    model: str
    commit: str | None = None
    dtype: str | None = None
    device: str | None = None
    chat_template: bool | None = None
    """False when the model got the bare prompt; None when only a server knows."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else shaped the replies, as JSON."""
    notes: tuple[str, ...] = ()
    """Sentences that a reader of the scores should see."""
    reloadable: bool = False
    """Whether a command could name the same back end again."""

    @property
    def is_endpoint(self) -> bool:
        """Whether it is a server, which may have other weights under this name by the next run."""
        return "endpoint" in self.settings


@runtime_checkable
class Backend(Protocol):
    def identity(self) -> Mapping[str, Any]:
        """As JSON, all that replies depend on besides the request. They are stored under it."""

    def describe(self) -> Description: ...

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        """Each request's index and outcome, in any order, as soon as it is there."""


ModelLike: TypeAlias = "Backend | Model | StrPath"


def as_backend(model: ModelLike) -> Backend:
    """A back end as it is; a hub id, a folder or a loaded `Model` as a `LocalModel`."""
    if isinstance(model, Backend):
        return model
    from steelyard.models.generation.local import LocalModel
    from steelyard.models.model import Model

    if isinstance(model, str | os.PathLike | Model):
        return LocalModel(model)
    raise SteelyardError(
        f"Cannot generate with {quote(model)}. Give a hub id, a folder, a LocalModel, an Endpoint, "
        "or an object with the methods identity, describe and generate."
    )


def model_served(served_by: str) -> str:
    """Without the fingerprint."""
    return served_by.partition(" ")[0]


def describe(backend: Backend, outcomes: Iterable[Outcome]) -> Description:
    """The back end's description, with what its responses show it to have done."""
    responses = [outcome for outcome in outcomes if isinstance(outcome, Response)]
    stated = backend.describe()
    settings, notes = dict(stated.settings), list(stated.notes)
    if stated.chat_template is False:
        notes.append(f"{stated.model} got the bare prompt, with no chat template.")
    if ignored := Counter(name for response in responses for name in response.ignored):
        settings["ignored"] = dict(sorted(ignored.items()))
    for name, count in sorted(ignored.items()):
        meaning = _IGNORED.get(name, "")
        notes.append(
            f"{stated.model} did not take the {name} setting of {count:,} requests{meaning}."
        )
    if servers := sorted({response.served_by for response in responses if response.served_by}):
        settings["served_by"] = servers
    if len(names := sorted(set(map(model_served, servers)))) > 1:
        raise SteelyardError(
            f"These replies came from both {quote(names[0])} and {quote(names[1])}, so they are "
            "not one model's. Ask afresh, into another folder."
        )
    return replace(stated, settings=settings, notes=tuple(notes))


_IGNORED = {
    "temperature": ": it sampled at its own, also where a greedy reply was asked for",
    "max_tokens": ": it cut them off at a lower limit of its own",
    "system": ": the system message was put in front of the user's",
}
