"""The operator's `config.toml`."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel, Field, ValidationError

from steelyard.core.board import Board, Offer
from steelyard.core.errors import SteelyardError, choose
from steelyard.core.files import as_path, decode, is_folder, read_bytes, too_new
from steelyard.core.redaction import is_local, public_name

FORMAT = 1
PUBLIC_DATA = ("starter", "open", "official")
NAMED_DATA = ("generated", *PUBLIC_DATA)


class _Section(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class Limits(_Section, frozen=True):
    upload_mb: int = Field(default=512, gt=0)
    unpacked_mb: int = Field(default=4096, gt=0)
    files: int = Field(default=10_000, gt=0)


class Jobs(_Section, frozen=True):
    workers: int = Field(default=1, ge=1)
    """Cells that run at once. One check runs beside them."""
    attempts: int = Field(default=3, ge=1)
    retry_seconds: float = Field(default=10, ge=0, le=86_400)
    run_minutes: float = Field(default=720, gt=0)
    check_minutes: float = Field(default=20, gt=0)


class BoardConfig(Offer, frozen=True):
    quota: int = Field(ge=0)

    @property
    def offer(self) -> Offer:
        return Offer(**self.model_dump(exclude={"quota"}))

    @property
    def public_offer(self) -> Offer:
        """A setting that is no number, flag or plain word could be an address, a path or a key."""
        plain = re.compile(r"[a-z]{1,16}")
        settings = {
            name: value
            for name, value in self.settings.items()
            if isinstance(value, int | float) or plain.fullmatch(str(value))
        }
        public = {
            "cells": [_public_cell(cell)[0] for cell in self.cells],
            "models": list(map(public_name, self.models)),
            "data": "private" if self.private_folder else self.data,
            "settings": settings,
            "device": None,
        }
        return self.offer.model_copy(update=public)

    @property
    def paths(self) -> dict[str, str]:
        """The folders that it names, in each of their spellings, with their public names."""
        names = {model: public_name(model) for model in self.models if is_local(model)}
        for cell, folder in map(_public_cell, self.cells):
            names |= {folder: cell.rpartition("/")[2]} if folder else {}
        names |= {self.data: "private"} if self.private_folder else {}
        return names | {str(as_path(path).resolve()): name for path, name in names.items()}

    @property
    def private_folder(self) -> Path | None:
        return None if self.data in NAMED_DATA else Path(self.data)


def _public_cell(cell: str) -> tuple[str, str | None]:
    """A cell with a label in place of its model's folder, and that folder if it names one."""
    for mark in re.finditer("[/=]", cell):
        head, source = cell[: mark.start()], cell[mark.end() :].strip()
        if mark[0] == "=" and public_name(source) != source:
            return head, source
        if source and is_local(source):
            return f"{head}/{public_name(source)}", source
    return cell, None


class Config(_Section, frozen=True):
    format: int = FORMAT
    title: str = "Steelyard"
    database: str | None = None
    agreement: bool = True
    """Whether the site has the agreement board, which takes no submissions."""
    limits: Limits = Limits()
    jobs: Jobs = Jobs()
    boards: Mapping[str, BoardConfig] = Field(default_factory=dict)


def default_text(boards: Mapping[str, Board], database: str | None) -> str:
    """What a first start writes: every board, as a CPU can run it."""
    record = Config(database=database).model_dump(exclude_none=True)
    record["boards"] = {name: _defaults(board) for name, board in boards.items()}
    return (
        "# Read when the server starts. docs/hosting.md explains every setting.\n"
        "# A board without a [boards.NAME] table is not offered.\n" + tomlkit.dumps(record)
    )


def read_config(path: Path, boards: Mapping[str, Board]) -> Config:
    """Every board in it has accepted its offer, and private folders are absolute."""
    text, _ = decode(read_bytes(path, limit_mb=1), path)
    try:
        record = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SteelyardError(f"{path} is not valid TOML: {error}.") from error
    written = record.get("format")
    if not isinstance(written, int):
        raise SteelyardError(f"{path} should begin with the line `format = {FORMAT}`.")
    if written > FORMAT:
        raise too_new(path, "config", written, FORMAT)
    try:
        if isinstance(tables := record.get("boards"), dict):
            record["boards"] = dict(_filled(*item, boards, path.parent) for item in tables.items())
        config = Config.model_validate(record)
        for name, table in config.boards.items():
            _check_offer(boards[name], table)
    except ValidationError as error:
        raise SteelyardError(f"{path}: {_explain(error)}") from error
    except SteelyardError as error:
        raise SteelyardError(f"{path}: {error}") from error
    return config


def _defaults(board: Board) -> dict[str, Any]:
    quota = 2 if board.subject == "method" else 5  # a method can be tuned to the private split
    return {"quota": quota} | board.default.model_dump(mode="json", exclude_none=True)


def _filled(name: str, table: Any, boards: Mapping[str, Board], home: Path) -> tuple[str, Any]:
    name = choose("board", name, boards)
    if not isinstance(table, dict):
        return name, table
    # A limit or a setting that suits a CPU must end when the operator deletes its line.
    rules = ("quota", "data", "min_models", "min_tasks")
    table = {key: value for key, value in _defaults(boards[name]).items() if key in rules} | table
    if isinstance(table["data"], str) and table["data"] not in NAMED_DATA:
        folder = home / as_path(table["data"])
        if not is_folder(folder) or home.is_relative_to(folder.resolve()):
            raise SteelyardError(
                f"boards.{name}.data should be {', '.join(NAMED_DATA)} or a folder of private "
                f"items, and {folder} is not one."
            )
        table["data"] = str(folder)
    return name, table


def _check_offer(board: Board, table: BoardConfig) -> None:
    try:
        board.columns(table.offer)
    except SteelyardError as error:
        raise SteelyardError(f"[boards.{board.name}]: {error}") from error


def _explain(error: ValidationError) -> str:
    return " ".join(
        f"{'.'.join(map(str, problem['loc']))}: "
        + ("there is no such setting." if "extra" in problem["type"] else f"{problem['msg']}.")
        for problem in error.errors()
    )
