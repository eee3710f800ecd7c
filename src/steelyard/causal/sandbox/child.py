"""The child's loop: take a step, run the scripts' part of it, and reply."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import chdir
from functools import cache
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import torch
from torch import Tensor

from steelyard.causal.sandbox import names, rebuilding, wire
from steelyard.causal.sandbox.bubblewrap import SCRATCH_BYTES
from steelyard.causal.sandbox.wire import Message


class Steps:
    """Each public method is a step that the parent can name."""

    def __init__(self, folder: Path, ask: Callable[..., Any]) -> None:
        self._folder, self._ask = folder, ask
        self._scripts: dict[str, ModuleType] = {}
        self._featurizers: dict[str, Any] = {}
        self._positions: dict[str, Any] = {}

    def run_script(self, script: str) -> None:
        path = self._folder / "scripts" / script
        # A sibling may import it by its name, unless a library has that name.
        name = path.stem if _is_importable(path) else f"submitted_{len(self._scripts)}"
        spec: Any = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
        self._scripts[script] = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._scripts[script])

    def build(self, script: str, key: str, width: int) -> None:
        stem = self._folder / "sites" / key
        self._featurizers[key] = rebuilding.rebuild(self._scripts[script], str(stem), width)

    def forget(self, key: str) -> None:
        self._featurizers.pop(key, None)

    @torch.no_grad()
    def featurize(self, key: str, x: Tensor) -> Message:
        output = self._featurizers[key].featurize(x)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise TypeError("a featurizer must return two values, the features and the error")
        return _tensors(features=output[0], **{} if output[1] is None else {"error": output[1]})

    @torch.no_grad()
    def invert(self, key: str, features: Tensor, error: Tensor | None = None) -> Message:
        return _tensors(x=self._featurizers[key].inverse_featurize(features, error))

    def list_positions(self, script: str, task: str, variables: list[str]) -> Message:
        pipeline = names.LMPipeline(cache(self._tokenizer))
        model = names.CausalModel(task, variables, lambda given: self._ask("run", setting=given))
        found = self._scripts[script].get_token_positions(pipeline, model)
        if not isinstance(found, list | tuple) or not all(hasattr(p, "indexer") for p in found):
            raise TypeError("get_token_positions must return a list of TokenPosition objects")
        self._positions = {position.id: position for position in found}
        return Message({"ids": [position.id for position in found]})

    def index(self, position: str, setting: dict[str, Any]) -> Message:
        found = self._positions[position].index(setting)
        try:
            return Message({"indices": torch.as_tensor(found).flatten().tolist()})
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"{position} must be a list of token indices, not {found!r}") from None

    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        folder = self._folder / self._ask("tokenizer")
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, local_files_only=True)
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
        return tokenizer


def main() -> None:
    # The pipes move aside, so that what a script prints or reads cannot disturb them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def ask(what: str, **fields: Any) -> Any:
        wire.send(replies, Message({"ask": what, **fields}))
        reply = wire.receive(requests).fields
        if "refusal" in reply:
            raise ValueError(reply["refusal"])
        return reply["answer"]

    settings = wire.receive(requests).fields
    folder = Path(settings["folder"])
    torch.set_num_threads(settings["threads"])
    names.install()
    if settings["tokenizes"]:
        from transformers import AutoTokenizer  # noqa: F401 (ahead of the limits)
    sys.path.append(str(folder / "scripts"))
    if settings["memory"]:
        _limit(settings["memory"])
    steps = Steps(folder, ask)
    wire.send(replies, Message({}))
    with chdir(folder / "scripts"):
        while True:
            fields, tensors = wire.receive(requests)
            try:
                reply = getattr(steps, fields.pop("step"))(**fields, **tensors) or Message({})
            except BaseException as error:  # sys.exit() too
                said = _describe(error, folder / "scripts")
                is_full = isinstance(error, MemoryError) or "can't allocate memory" in said
                reply = Message({"raised": said, "out_of_memory": is_full})
            wire.send(replies, reply)


def _is_importable(path: Path) -> bool:
    found = PathFinder.find_spec(path.stem) if path.stem.isidentifier() else None
    taken = path.stem in sys.modules or path.stem in sys.builtin_module_names
    return found is not None and found.origin == str(path) and not taken


def _limit(memory: int) -> None:
    """Hard limits, which a process without privileges cannot raise again."""
    import resource

    for kind, limit in (
        (resource.RLIMIT_AS, psutil.Process().memory_info().vms + memory),
        (resource.RLIMIT_FSIZE, SCRATCH_BYTES),
        (resource.RLIMIT_NOFILE, 64),
        (resource.RLIMIT_CORE, 0),
    ):
        _, hard = resource.getrlimit(kind)
        lowest = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(kind, (lowest, lowest))


def _tensors(**values: Any) -> Message:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"the {name} must be a tensor, not {type(value).__name__}")
    return Message({}, {name: value.to_dense() for name, value in values.items()})


def _describe(error: BaseException, scripts: Path) -> str:
    """The exception, and the last line of a submitted file that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(scripts)]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}{where}: {str(error)[:500]}".removesuffix(": ")
