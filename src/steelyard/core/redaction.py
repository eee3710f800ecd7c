"""Making a Result fit to publish: a whitelist for private data, and paths cut to last names."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any, TypeAlias, TypeVar

from pydantic import BaseModel

from steelyard.core.files import as_path
from steelyard.core.hosting import GENERATED, PRIVATE, PUBLIC, PUBLISHED
from steelyard.core.result import Provenance, Result, Score


class Leaf(Enum):
    """The kinds of value that a whitelist can let through."""

    ROUNDED = "numbers, or lists of them, that were measured"
    EXACT = "numbers or flags, or lists of them, that no item sways"
    WORDS = "text that never comes from the data"


ROUNDED, EXACT, WORDS = Leaf
ANY = "*"
"""Stands for every key of a mapping. The keys are published, so they must not be the data's."""

Shape: TypeAlias = "Leaf | Mapping[str, Shape]"
"""A whitelist. A mapping keeps the named keys of a mapping, or of each mapping in a list."""

SCORE: Mapping[str, Shape] = dict.fromkeys(Score.model_fields, ROUNDED)

T = TypeVar("T")

_ROOT = r"(?:(?:file://|~[\w.-]*|\.\.?)?/|[A-Za-z]:[\\/])"
_NAME = r"[^\s/\\'\"`<>()\[\]{},;=]+"
_FURTHER = rf"(?:[/\\]+{_NAME})"
# Not within a word, a formula, a tag or a web address. A cell may end in one: ioi//models/tiny.
_BEGINNING = r"(?:(?<![\w/\\.~<)\]}*%-])|(?<=\w/))"
_IN_TEXT = rf"{_ROOT}(?!\d+/\d){_NAME}{_FURTHER}+"
_ROOTED = re.compile(rf"{_ROOT}|\\\\[\w.-]+\\")
_NO_PATH = re.compile(r"https?://|/\s|\s/|[\n{}]")
_FILE = re.compile(r"\.(jsonl?|csv|tsv|txt|md|xlsx|parquet|pt|safetensors|py|zip|ya?ml|toml)$")
_PLACES = {"data", "out", "folder", "source", "responses", "human", "templates"}
"""The fields and options whose value is a path if it has a slash, where others' is a hub id."""


def redact(
    result: Result,
    scores: Mapping[str, int],
    details: Mapping[str, Shape],
    settings: Mapping[str, Shape],
    digits: int,
) -> Result:
    """Keep only the whitelisted parts of a Result.

    `scores` names the scores to keep, each with its decimals. All else is rounded to `digits`.
    """
    source = result.provenance
    provenance = Provenance(
        **source.model_dump(
            include={"model_commit", "task", "data_hash", "split", "protocol", "dtype", "versions"}
        ),
        model=source.model and public_name(source.model),
        data=source.data if source.data in (*PUBLIC, GENERATED, PUBLISHED) else PRIVATE,
        settings=_keep(source.settings, settings, digits),
    )
    return Result(
        benchmark=result.benchmark,
        scores={
            name: Score(**_keep(score.model_dump(), SCORE, scores[name]))
            for name, score in result.scores.items()
            if name in scores
        },
        details=_keep(result.details, details, digits) | {"warnings": [], "digits": digits},
        provenance=provenance,
    )


def public_name(model: str) -> str:
    """Name a model in public: a hub id as it is, and a folder by its last name."""
    is_path = model.count("/") > 1 or "\\" in model or is_local(model)
    return _last_name(model) if is_path else model


def is_local(name: str) -> bool:
    """Tell whether a name is a path on this machine."""
    return name.startswith(("/", ".", "~")) or os.path.lexists(as_path(name))


class Pathless:
    """Cuts every path in a record down to its last name.

    A path from the root is found in any text. One that is relative or has spaces is found where a
    field holds it whole, and then wherever else the record mentions it.

    Args:
        known: further paths to look for, each with the name to give it.
    """

    def __init__(self, known: Mapping[str, str]) -> None:
        self._known = {path.rstrip("/\\"): name for path, name in known.items()}
        paths = sorted(filter(_has_slash, self._known), key=len, reverse=True)
        whole = [rf"{re.escape(path)}(?![\w-]|\.\w){_FURTHER}*" for path in paths]
        self._pattern = re.compile(rf"{_BEGINNING}(?:{'|'.join([*whole, _IN_TEXT])})[/\\]?")

    def __call__(self, record: T) -> T:
        """Copy a pydantic model, a dataclass, a collection or a text, with its paths cut."""
        found = {path: _last_name(path) for path in _with_folders(_paths_in(record))}
        return (Pathless(found | self._known) if found else self)._cut(record)

    def _cut(self, value: Any, field: str = "") -> Any:
        if isinstance(value, str):
            return self._text(value, field) if _has_slash(value) else value
        if isinstance(value, list | tuple):
            return type(value)([self._cut(item, field) for item in value])
        if isinstance(value, dict):
            return {self._cut(key, "key"): self._cut(item, key) for key, item in value.items()}
        changed = {name: self._cut(item, name) for name, item in _fields(value)}
        if isinstance(value, BaseModel):
            return value.model_copy(update=changed)
        return replace(value, **changed) if changed else value

    def _text(self, text: str, field: str) -> str:
        if field in ("cell", "key") and not _ROOTED.match(text):
            return text  # ioi/gpt2 stays a cell's name, even if a folder has it too
        if field == "command":
            return shlex.join(self._pattern.sub(self._name, word) for word in _words(text))
        cut = self._pattern.sub(self._name, text)
        # One's own folder named `starter` must not pass for the built-in data.
        return f"./{cut}" if field == "data" and cut in (*PUBLIC, GENERATED, PUBLISHED) else cut

    def _name(self, found: re.Match[str]) -> str:
        path = found[0].rstrip(".:")  # those end the sentence
        return (self._known.get(path.rstrip("/\\")) or _last_name(path)) + found[0][len(path) :]


def _paths_in(value: Any, field: str = "") -> Iterator[str]:
    """Yield the values that are paths and nothing else."""
    if isinstance(value, str):
        if field == "command":
            yield from _paths_in_command(_words(value))
        elif _has_slash(value) and _is_path(value, field):
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _paths_in(item, field)
    else:
        # A model that a command loaded has a commit unless it is a folder, such as models/tiny.
        if isinstance(value, Provenance) and value.command and value.dtype:
            yield from _paths_in(value.model, "model" if value.is_from_hub else "folder")
        for name, item in value.items() if isinstance(value, dict) else _fields(value):
            is_setting = field == "settings" and name not in (*_PLACES, "model")
            yield from _paths_in(item, "setting" if is_setting else str(name))


def _paths_in_command(words: list[str]) -> Iterator[str]:
    for before, word in pairwise(words):
        option = before.removeprefix("--") if before.startswith("--") else "source"
        # A list of models or cells may give each as LABEL=SOURCE.
        for part in [word] if option in _PLACES or _ROOTED.match(word) else re.split("[,=]", word):
            yield from _paths_in(part, option if option in (*_PLACES, "model") else "setting")


def _is_path(text: str, field: str) -> bool:
    if _NO_PATH.search(text):
        return False
    if field == "model":
        return public_name(text) != text
    if field in ("setting", "name", "label"):
        return bool(_FILE.search(text) or (_ROOTED.match(text) and _has_slash(text[1:])))
    return field in _PLACES


def _with_folders(paths: Iterable[str]) -> Iterator[str]:
    """A message may name a path's neighbour, which a space in their folder's name would hide."""
    for path in paths:
        yield path
        if _ROOTED.match(path):
            above = (path[: slash.start()] for slash in re.finditer(r"[/\\]", path))
            yield from (folder for folder in above if " " in folder)


def _fields(record: Any) -> Iterable[tuple[str, Any]]:
    if is_dataclass(record):
        return [(field.name, getattr(record, field.name)) for field in fields(record)]
    return record if isinstance(record, BaseModel) else ()


def _words(command: str) -> list[str]:
    with suppress(ValueError):
        return shlex.split(command)
    return command.split()


def _has_slash(text: str) -> bool:
    return "/" in text or "\\" in text


def _last_name(path: str) -> str:
    """Either slash divides, since a Result may have been made on Windows."""
    return PureWindowsPath(path.lstrip("/")).name or "folder"


def _keep(value: Any, shape: Shape, digits: int) -> Any:
    """Apply a whitelist. A value of another type than it expects becomes None."""
    if isinstance(value, list | tuple):
        return [_keep(item, shape, digits) for item in value]
    if isinstance(shape, Mapping):
        if not isinstance(value, Mapping):
            return None
        named = (key for key in value if key in shape or ANY in shape)
        return {
            key: _keep(value[key], shape[key if key in shape else ANY], digits) for key in named
        }
    if not isinstance(value, str if shape is WORDS else int | float):
        return None
    return round(value, digits) + 0.0 if shape is ROUNDED and isinstance(value, float) else value
