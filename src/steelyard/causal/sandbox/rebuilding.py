"""A submitter's modules from their state dicts. MIB's files record no constructor's arguments.

So arguments are tried, likeliest first, until the state dict loads with no key or shape amiss.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import orthogonal

from steelyard.causal.sandbox import names

ROLES = ("featurizer", "inverse_featurizer")
MAX_TRIALS = 500

_WIDTH = re.compile(r"d|dim|width|d_(model|in|head)|(in|input|embed|model)_(dim|size|features)")
_N_FEATURES = re.compile(r"k|(n|num)_features")
_ORIGINAL = "parametrizations.weight.original"

State = Mapping[str, Tensor]


@dataclass(frozen=True)
class _Clues:
    width: int
    n_features: int | None
    config: Mapping[str, Any]
    state: State

    @property
    def sizes(self) -> list[int]:
        """Every length of a tensor and of a list of layers."""
        lengths = [n for tensor in self.state.values() for n in tensor.shape]
        counts = [int(part) + 1 for key in self.state for part in key.split(".") if part.isdigit()]
        return list(dict.fromkeys(filter(None, [self.width, self.n_features, *lengths, *counts])))

    def known(self, name: str) -> list[Any]:
        """The value that an argument's name gives away, if it does."""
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
            own = [tensor for key, tensor in self.state.items() if key == name]
            return [*own, *_layers(self.state), *self.sizes, *self.state.values()]
        if default is None:
            return [None, *self.sizes, *self.state.values()]
        return [default, *self.sizes] if type(default) is int else [default]


def rebuild(script: ModuleType, stem: str, width: int) -> Any:
    """The featurizer whose two files begin with `stem`, for vectors of this width."""
    wrappers = [
        value
        for value in vars(script).values()
        if isinstance(value, type)
        and issubclass(value, names.Featurizer)
        and value not in names.FEATURIZERS
    ]
    saved = [torch.load(f"{stem}_{role}", "cpu", weights_only=True) for role in ROLES]
    info, states = saved[0]["model_info"], [record["state_dict"] for record in saved]
    wanted = [info[f"{role}_class"] for role in ROLES]
    config = info.get("additional_config") or {}
    clues = [_Clues(width, info.get("n_features"), config, state) for state in states]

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
        with suppress(_NoFit):
            return _construct(wrapper, clues[0], load)
    classes: dict[str, Any] = {cls.__name__: cls for cls in names.FEATURIZERS}
    for module in (*(v for v in vars(script).values() if isinstance(v, ModuleType)), script):
        classes |= {name: vars(module)[name] for name in wanted if name in vars(module)}
    if absent := [name for name in wanted if name not in classes]:
        raise NameError(f"the files name the class {absent[0]}, which is not defined")
    pair = [
        _construct(classes[name], own, _load(own.state))
        for name, own in zip(wanted, clues, strict=True)
    ]
    return names.Featurizer(*pair)


class _NoFit(TypeError):
    pass


def _load(state: State) -> Callable[[nn.Module], nn.Module]:
    def load(module: nn.Module) -> nn.Module:
        module.float().load_state_dict(state)
        return module.eval()

    return load


def _construct(cls: type, clues: _Clues, load: Callable[[Any], Any]) -> Any:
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
    raise _NoFit(
        f"no arguments were found with which {cls.__name__} takes its state dict. Record them in "
        f"additional_config, or define load_modules. The first try raised {first[:200]}"
    ).with_traceback(failures[0].__traceback__)


def _check_determined(
    cls: type,
    parameter: inspect.Parameter,
    arguments: dict[str, Any],
    clues: _Clues,
    load: Callable[[Any], Any],
) -> None:
    """A guess that the state dict does not confirm would give another featurizer, silently."""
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
    raise _NoFit(
        f"the state dict does not tell the argument {name!r} of {cls.__name__}. Give it a "
        "default, or record it in additional_config"
    )


def _layers(state: State) -> Iterator[nn.Module]:
    """For each submodule that is a single matrix, a layer with its keys and shapes."""
    for prefix in dict.fromkeys(key.split(".")[0] for key in state):
        if (matrix := state.get(f"{prefix}.{_ORIGINAL}")) is not None:
            n, m = matrix.shape[:2]
            yield orthogonal(names.LowRankRotateLayer(n, m, init_orth=False))
        elif (matrix := state.get(f"{prefix}.weight")) is not None and matrix.dim() == 2:
            n, m = matrix.shape
            has_bias = f"{prefix}.bias" in state
            yield (
                nn.Linear(m, n, has_bias)
                if has_bias or "rot" not in prefix
                else names.LowRankRotateLayer(n, m)
            )
