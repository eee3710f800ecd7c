"""The sandboxed side: a loop that runs each step, and rebuilds the submitter's modules.

It imports nothing else of Steelyard but `stubs` and `wire`.
"""

import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder, SourceFileLoader
from itertools import islice, product
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import orthogonal

from steelyard.causal.sandbox import stubs, wire
from steelyard.causal.sandbox.wire import SCRATCH_BYTES, WireMessage


class ChildSteps:
    """Carries out the parent's requests. Each public method is a step that the parent can name."""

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
        self._featurizers[key] = rebuild(self._scripts[script], str(stem), width)

    def forget(self, key: str) -> None:
        self._featurizers.pop(key, None)

    @torch.no_grad()
    def featurize(self, key: str, x: Tensor) -> WireMessage:
        output = self._featurizers[key].featurize(x)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise TypeError("a featurizer must return two values, the features and the error")
        return _tensors(features=output[0], **{} if output[1] is None else {"error": output[1]})

    @torch.no_grad()
    def invert(self, key: str, features: Tensor, error: Tensor | None = None) -> WireMessage:
        return _tensors(x=self._featurizers[key].inverse_featurize(features, error))

    def list_positions(self, script: str, task: str, variables: list[str]) -> WireMessage:
        pipeline = stubs.LMPipeline(cache(self._tokenizer))
        model = stubs.CausalModel(task, variables, lambda given: self._ask("run", setting=given))
        found = self._scripts[script].get_token_positions(pipeline, model)
        if not isinstance(found, list | tuple) or not all(hasattr(p, "indexer") for p in found):
            raise TypeError("get_token_positions must return a list of TokenPosition objects")
        self._positions = {position.id: position for position in found}
        return WireMessage({"ids": [position.id for position in found]})

    def index(self, position: str, setting: dict[str, Any]) -> WireMessage:
        found = self._positions[position].index(setting)
        try:
            return WireMessage({"indices": torch.as_tensor(found).flatten().tolist()})
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"{position} must be a list of token indices, not {found!r}") from None

    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        folder = self._folder / self._ask("tokenizer")
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, local_files_only=True)
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
        return tokenizer


def main() -> None:
    """Set the limits, then answer requests until the parent ends this process."""
    # The pipes move aside, so that what a script prints or reads cannot disturb them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def ask(what: str, **fields: Any) -> Any:
        wire.send(replies, WireMessage({"ask": what, **fields}))
        reply = wire.receive(requests).fields
        if "refusal" in reply:
            raise ValueError(reply["refusal"])
        return reply["answer"]

    settings = wire.receive(requests).fields
    folder = Path(settings["folder"])
    torch.set_num_threads(settings["threads"])
    stubs.install()
    if settings["tokenizes"]:
        from transformers import AutoTokenizer  # noqa: F401 (ahead of the limits)
    sys.path.append(str(folder / "scripts"))
    if settings["memory"]:
        _limit(settings["memory"])
    steps = ChildSteps(folder, ask)
    wire.send(replies, WireMessage({}))
    with chdir(folder / "scripts"):
        while True:
            fields, tensors = wire.receive(requests)
            try:
                reply = getattr(steps, fields.pop("step"))(**fields, **tensors) or WireMessage({})
            except BaseException as error:  # sys.exit() too
                said = _describe(error, folder / "scripts")
                is_full = isinstance(error, MemoryError) or "can't allocate memory" in said
                reply = WireMessage({"raised": said, "out_of_memory": is_full})
            wire.send(replies, reply)


def _is_importable(path: Path) -> bool:
    found = PathFinder.find_spec(path.stem) if path.stem.isidentifier() else None
    taken = path.stem in sys.modules or path.stem in sys.builtin_module_names
    return found is not None and found.origin == str(path) and not taken


def _limit(memory: int) -> None:
    """Set hard limits, which a process without privileges cannot raise again."""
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


def _tensors(**values: Any) -> WireMessage:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"the {name} must be a tensor, not {type(value).__name__}")
    return WireMessage({}, {name: value.to_dense() for name, value in values.items()})


def _describe(error: BaseException, scripts: Path) -> str:
    """Name the exception, and the last line of a submitted file that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    submitted = [frame for frame in frames if Path(frame.filename).is_relative_to(scripts)]
    where = (
        f" ({Path(submitted[-1].filename).name}, line {submitted[-1].lineno})" if submitted else ""
    )
    return f"{type(error).__name__}{where}: {str(error)[:500]}".removesuffix(": ")


ROLES = ("featurizer", "inverse_featurizer")
MAX_TRIALS = 500

_WIDTH = re.compile(r"d|dim|width|d_(model|in|head)|(in|input|embed|model)_(dim|size|features)")
_N_FEATURES = re.compile(r"k|(n|num)_features")
_ORIGINAL = "parametrizations.weight.original"

State = Mapping[str, Tensor]


@dataclass(frozen=True)
class _ArgumentClues:
    width: int
    n_features: int | None
    config: Mapping[str, Any]
    state: State

    @property
    def sizes(self) -> list[int]:
        """List every length of a tensor and of a list of layers."""
        lengths = [n for tensor in self.state.values() for n in tensor.shape]
        counts = [int(part) + 1 for key in self.state for part in key.split(".") if part.isdigit()]
        return list(dict.fromkeys(filter(None, [self.width, self.n_features, *lengths, *counts])))

    def known(self, name: str) -> list[Any]:
        """Give the value that an argument's name implies, if it implies one."""
        if name in self.config:
            return [self.config[name]]
        if _WIDTH.fullmatch(name):
            return [self.width]
        return [self.n_features] if self.n_features and _N_FEATURES.fullmatch(name) else []

    def guesses(self, parameter: inspect.Parameter) -> list[Any]:
        name, default = parameter.name, parameter.default
        if known := self.known(name):
            return known if name in self.config else [*known, *self.sizes]
        if name == "shape":
            return [(self.width, n) for n in self.sizes if n != self.width] + [(self.width,) * 2]
        if default is parameter.empty:
            named = [tensor for key, tensor in self.state.items() if key == name]
            return [*named, *_layers(self.state), *self.sizes, *self.state.values()]
        if default is None:
            return [None, *self.sizes, *self.state.values()]
        return [default, *self.sizes] if type(default) is int else [default]


def rebuild(script: ModuleType, stem: str, width: int) -> Any:
    """Rebuild the featurizer whose two files begin with `stem`, for vectors of this width.

    MIB's files record no constructor's arguments. So arguments are tried, likeliest first, until
    the state dict loads with no key or shape amiss.
    """
    wrappers = [
        value
        for value in vars(script).values()
        if isinstance(value, type)
        and issubclass(value, stubs.Featurizer)
        and value not in stubs.FEATURIZERS
    ]
    saved = [torch.load(f"{stem}_{role}", "cpu", weights_only=True) for role in ROLES]
    info, states = saved[0]["model_info"], [record["state_dict"] for record in saved]
    wanted = [info[f"{role}_class"] for role in ROLES]
    config = info.get("additional_config") or {}
    clues = [_ArgumentClues(width, info.get("n_features"), config, state) for state in states]

    def load(made: Any) -> Any:
        for role, name, state in zip(ROLES, wanted, states, strict=True):
            if type(module := getattr(made, role)).__name__ != name:
                raise TypeError(f"its {role} is not a {name}")
            _load(state)(module)
        return made

    for wrapper in wrappers:
        if "load_modules" in vars(wrapper):
            with suppress(NotImplementedError):
                made = wrapper.load_modules(stem)
                if type(made.featurizer.eval()).__name__ == wanted[0]:
                    made.inverse_featurizer.eval()
                    return made
    # A subclass knows what its modules share, and any settings that are in no state dict.
    for wrapper in wrappers:
        with suppress(_NoArgumentsFit):
            return _construct(wrapper, clues[0], load)
    classes: dict[str, Any] = {cls.__name__: cls for cls in stubs.FEATURIZERS}
    for module in (*(v for v in vars(script).values() if isinstance(v, ModuleType)), script):
        classes |= {name: vars(module)[name] for name in wanted if name in vars(module)}
    if absent := [name for name in wanted if name not in classes]:
        raise NameError(f"the files name the class {absent[0]}, which is not defined")
    pair = [
        _construct(classes[name], known, _load(known.state))
        for name, known in zip(wanted, clues, strict=True)
    ]
    return stubs.Featurizer(*pair)


class _NoArgumentsFit(TypeError):
    pass


def _load(state: State) -> Callable[[nn.Module], nn.Module]:
    def load(module: nn.Module) -> nn.Module:
        module.float().load_state_dict(state)
        return module.eval()

    return load


def _construct(cls: type, clues: _ArgumentClues, load: Callable[[Any], Any]) -> Any:
    parameters = [
        p
        for p in inspect.signature(cls).parameters.values()
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    ]
    guesses = {p.name: clues.guesses(p) for p in parameters}
    ranks = islice(product(*(range(len(values)) for values in guesses.values())), 100_000)
    failures = []
    for chosen in sorted(ranks, key=sum)[:MAX_TRIALS]:
        arguments = {name: guesses[name][i] for name, i in zip(guesses, chosen, strict=True)}
        try:
            made = load(cls(**arguments))
        except MemoryError:
            raise
        except Exception as error:
            failures.append(error)
            continue
        for parameter in parameters:
            _check_determined(cls, parameter, arguments, clues, load)
        return made
    first = " ".join(str(failures[0]).split())
    raise _NoArgumentsFit(
        f"no arguments were found with which {cls.__name__} takes its state dict. Record them in "
        f"additional_config, or define load_modules. The first try raised {first[:200]}"
    ).with_traceback(failures[0].__traceback__)


def _check_determined(
    cls: type,
    parameter: inspect.Parameter,
    arguments: dict[str, Any],
    clues: _ArgumentClues,
    load: Callable[[Any], Any],
) -> None:
    """Refuse a guess that the state dict does not confirm: it could give another featurizer."""
    name, value = parameter.name, arguments[parameter.name]
    if value is parameter.default or any(value is known for known in clues.known(name)):
        return
    if name == "shape" or value is clues.state.get(name):
        return
    # Sizes far enough apart to survive halving. A layer or a tensor that a number can stand in
    # for was never needed.
    others = [value + 2, 2 * value + 4] if isinstance(value, int) else [0, 1]
    for other in others:
        try:
            load(cls(**arguments | {name: other}))
        except Exception:
            return
    raise _NoArgumentsFit(
        f"the state dict does not tell the argument {name!r} of {cls.__name__}. Give it a "
        "default, or record it in additional_config"
    )


def _layers(state: State) -> Iterator[nn.Module]:
    """Make a layer with the keys and shapes of each submodule that is a single matrix."""
    for prefix in dict.fromkeys(key.split(".")[0] for key in state):
        if (matrix := state.get(f"{prefix}.{_ORIGINAL}")) is not None:
            n, m = matrix.shape[:2]
            yield orthogonal(stubs.LowRankRotateLayer(n, m, init_orth=False))
        elif (matrix := state.get(f"{prefix}.weight")) is not None and matrix.dim() == 2:
            n, m = matrix.shape
            has_bias = f"{prefix}.bias" in state
            yield (
                nn.Linear(m, n, has_bias)
                if has_bias or "rot" not in prefix
                else stubs.LowRankRotateLayer(n, m)
            )
