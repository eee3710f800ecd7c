"""An operator's offer, as a board reads it: its settings, its data and its rules."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from steelyard.core.board import Offer, Workplace
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.files import is_folder, make_folder, write_atomically
from steelyard.core.problems import Problem, count

PUBLIC = ("official", "starter", "open")
GENERATED, PRIVATE, PUBLISHED = "generated", "private", "published"
"""What `provenance.data` says of items from the secret, the operator's, and a published board's."""

_DATA = {
    "official": "official data",
    "starter": "starter data",
    "open": "open human data",
    GENERATED: "generated private data",
    PRIVATE: "the operator's private data",
    PUBLISHED: "as published",
}

Settings = TypeVar("Settings", bound=BaseModel)


def read_settings(kind: type[Settings], offer: Offer) -> Settings:
    for name in offer.settings:
        if choose("setting", name, kind.model_fields) != name:
            raise SteelyardError(
                f"Write the setting {quote(name)} in lower case, with underscores."
            )
    try:
        return kind.model_validate(offer.settings)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SteelyardError(f"The setting {problem['loc'][0]}: {problem['msg']}.") from error


def is_private(offer: Offer) -> bool:
    return offer.data not in PUBLIC


def data_kind(offer: Offer) -> str:
    """The data's public name, which is never a path."""
    return offer.data if offer.data in (*PUBLIC, GENERATED) else PRIVATE


def require_data(offer: Offer, available: Collection[str], subject: str) -> None:
    """Refuse built-in data that `subject` lacks. The operator's folder always serves."""
    if data_kind(offer) not in (*available, PRIVATE):
        choices = "".join(f"{name}, " for name in available)
        raise SteelyardError(
            f"{subject} has no {offer.data} data. Offer {choices}{'or ' * bool(choices)}a folder."
        )


def locate_data(
    offer: Offer,
    workplace: Workplace,
    generate: Callable[[int], Mapping[str, Iterable[Mapping[str, Any]]]],
) -> str:
    """What a benchmark takes as `data`. `generate` gives each file's rows from the seed."""
    if offer.data == GENERATED:
        folder = workplace.scratch / GENERATED
        for name, rows in generate(workplace.seed).items():
            make_folder((folder / name).parent)
            write_atomically(folder / name, "".join(json.dumps(row) + "\n" for row in rows))
        return str(folder)
    return private_folder(offer, workplace) if is_private(offer) else offer.data


def private_folder(offer: Offer, workplace: Workplace) -> str:
    if workplace.private is None or not is_folder(workplace.private):
        raise SteelyardError(
            f"There is no folder {workplace.private or offer.data} of private data."
        )
    return str(workplace.private.absolute())


def conditions(
    protocol: str, data: str | None, split: str | None, limit: int | None, *others: str | None
) -> str:
    parts = (
        f"{protocol} protocol",
        _DATA.get(data or "", "own data"),
        split and f"{split} split",
        limit and f"limit {limit}",
        *others,
    )
    return ", ".join(part for part in parts if isinstance(part, str))


def coverage(
    cells: Collection[tuple[str, str]], what: str, min_tasks: int, min_models: int
) -> Iterator[Problem]:
    """`cells` are the task and the model of each valid one."""
    for index, (kind, least) in enumerate((("task", min_tasks), ("model", min_models))):
        names = sorted({cell[index] for cell in cells})
        if len(names) < least:
            found = f"only {', '.join(names)}" if names else "none"
            yield Problem(".", f"valid {what} for at least {count(least, kind)}", found, True)


def require_satisfiable(cells: Collection[tuple[str, str]], offer: Offer) -> None:
    for problem in coverage(cells, "cells", offer.min_tasks, offer.min_models):
        raise SteelyardError(
            f"A submission needs {problem.expected}, and the offer has {problem.found}. Offer more "
            "cells, or lower min_tasks and min_models."
        )
