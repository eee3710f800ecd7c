"""Stand-ins for what a submitted script imports from MIB's library and from pyvene.

Class names, attributes and the keys of state dicts are the originals', since files record them.
Each behaves as its original does, so they are not described again here.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import orthogonal


class LowRankRotateLayer(nn.Module):
    def __init__(self, n: int, m: int, init_orth: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(
            nn.init.orthogonal_(torch.empty(n, m)) if init_orth else torch.eye(n, m)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.weight) @ self.weight


class RotateLayer(LowRankRotateLayer):
    def __init__(self, n: int, init_orth: bool = True) -> None:
        super().__init__(n, n, init_orth)


class IdentityFeaturizerModule(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None


class IdentityInverseFeaturizerModule(nn.Module):
    def forward(self, x: Tensor, error: None) -> Tensor:
        return x


class _Rotating(nn.Module):
    def __init__(self, rotate_layer: LowRankRotateLayer) -> None:
        super().__init__()
        self.rotate = rotate_layer


class SubspaceFeaturizerModule(_Rotating):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rotation = self.rotate.weight.to(x)
        features = x @ rotation
        return features, x - features @ rotation.T


class SubspaceInverseFeaturizerModule(_Rotating):
    def forward(self, f: Tensor, error: Tensor | None) -> Tensor:
        inside = f @ self.rotate.weight.to(f).T
        return inside if error is None else inside + error


class _Autoencoding(nn.Module):
    def __init__(self, sae: Any) -> None:
        super().__init__()
        self.sae = sae


class SAEFeaturizerModule(_Autoencoding):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        latents = self.sae.encode(x)
        return latents, x - self.sae.decode(latents)


class SAEInverseFeaturizerModule(_Autoencoding):
    def forward(self, features: Tensor, error: Tensor) -> Tensor:
        return self.sae.decode(features) + error


class Featurizer:
    def __init__(
        self,
        featurizer: nn.Module | None = None,
        inverse_featurizer: nn.Module | None = None,
        *,
        n_features: int | None = None,
        id: str = "null",
    ) -> None:
        self.featurizer = IdentityFeaturizerModule() if featurizer is None else featurizer
        self.inverse_featurizer = (
            IdentityInverseFeaturizerModule() if inverse_featurizer is None else inverse_featurizer
        )
        self.n_features, self.id = n_features, id

    def featurize(self, x: Tensor) -> Any:
        return self.featurizer(x)

    def inverse_featurize(self, x: Tensor, error: Tensor | None) -> Any:
        return self.inverse_featurizer(x, error)

    def save_modules(self, path: str) -> tuple[str, str]:
        modules = {"featurizer": self.featurizer, "inverse_featurizer": self.inverse_featurizer}
        info: dict[str, Any] = {f"{role}_class": type(m).__name__ for role, m in modules.items()}
        info |= {"n_features": self.n_features, "additional_config": {}}
        if type(self.featurizer) is SubspaceFeaturizerModule:
            rotation = self.featurizer.rotate.weight.detach().clone()
            info["additional_config"] = {"rotation_matrix": rotation, "requires_grad": False}
        for role, module in modules.items():
            torch.save({"model_info": info, "state_dict": module.state_dict()}, f"{path}_{role}")
        return f"{path}_featurizer", f"{path}_inverse_featurizer"

    @classmethod
    def load_modules(cls, path: str) -> "Featurizer":
        info = torch.load(f"{path}_featurizer", "cpu", weights_only=True)["model_info"]
        if info["featurizer_class"] == SubspaceFeaturizerModule.__name__:
            return SubspaceFeaturizer(
                rotation_subspace=info["additional_config"]["rotation_matrix"]
            )
        if info["featurizer_class"] == IdentityFeaturizerModule.__name__:
            return Featurizer(n_features=info["n_features"])
        raise NotImplementedError(f"load_modules cannot build a {info['featurizer_class']}")


class SubspaceFeaturizer(Featurizer):
    def __init__(
        self,
        *,
        shape: Sequence[int] = (),
        rotation_subspace: Tensor | None = None,
        trainable: bool = True,
        id: str = "subspace",
    ) -> None:
        width, n_features = shape if rotation_subspace is None else rotation_subspace.shape
        layer: Any = LowRankRotateLayer(width, n_features)
        if rotation_subspace is not None:
            layer.weight = nn.Parameter(rotation_subspace.detach().float().clone())
        layer = orthogonal(layer).requires_grad_(trainable)
        pair = SubspaceFeaturizerModule(layer), SubspaceInverseFeaturizerModule(layer)
        super().__init__(*pair, n_features=n_features, id=id)


class SAEFeaturizer(Featurizer):
    def __init__(self, sae: Any, *, trainable: bool = False) -> None:
        pair = SAEFeaturizerModule(sae), SAEInverseFeaturizerModule(sae)
        super().__init__(*pair, n_features=sae.cfg.to_dict()["d_sae"], id="sae")


class LMPipeline:
    """Offers the tokenizer alone. A position has no use for the model but to cheat."""

    def __init__(self, tokenizer: Callable[[], Any]) -> None:
        self._tokenizer = tokenizer

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer()

    def load(self, input: Any, *, max_length: int | None = None, **options: Any) -> Any:
        items = [input] if isinstance(input, str | Mapping) else input
        prompts = [item if isinstance(item, str) else item["raw_input"] for item in items]
        if max_length:
            options |= {"max_length": max_length, "padding": "max_length", "truncation": True}
        return self.tokenizer(
            prompts, return_tensors="pt", **{"padding": len(prompts) > 1} | options
        )


class CausalModel:
    def __init__(self, id: str, variables: list[str], run_forward: Callable[..., Any]) -> None:
        self.id, self.variables, self.run_forward = id, variables, run_forward


class ComponentIndexer:
    def __init__(self, indexer: Callable[[Any], Any], id: str = "null") -> None:
        self.indexer, self.id = indexer, id

    def index(self, input: Any, batch: bool = False) -> Any:
        return list(map(self.indexer, input)) if batch else self.indexer(input)


class TokenPosition(ComponentIndexer):
    def __init__(self, indexer: Callable[[Any], Any], pipeline: Any, id: str = "null") -> None:
        super().__init__(indexer, id)
        self.pipeline = pipeline


def get_last_token_index(input: Any, pipeline: LMPipeline) -> list[int]:
    return [pipeline.load(input)["input_ids"].shape[1] - 1]


FEATURIZERS = (
    *(Featurizer, SubspaceFeaturizer, SAEFeaturizer),
    *(IdentityFeaturizerModule, IdentityInverseFeaturizerModule),
    *(SubspaceFeaturizerModule, SubspaceInverseFeaturizerModule),
    *(SAEFeaturizerModule, SAEInverseFeaturizerModule),
)
_LIBRARY: dict[str, Sequence[Any]] = {
    "neural.featurizers": FEATURIZERS,
    "neural.LM_units": (TokenPosition, get_last_token_index, Featurizer, LMPipeline),
    "neural.model_units": (ComponentIndexer, Featurizer),
    "neural.pipeline": (LMPipeline,),
    "causal.causal_model": (CausalModel,),
}


def install() -> None:
    """Make the names importable in this process, with and without the library's prefix."""
    for name, members in _LIBRARY.items():
        for prefix in ("", "CausalAbstraction."):
            vars(_module(prefix + name)).update({member.__name__: member for member in members})
    layers = {layer.__name__: layer for layer in (LowRankRotateLayer, RotateLayer)}
    vars(_module("pyvene.models.layers")).update(layers)


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        sys.modules[name] = module = ModuleType(name)
        module.__path__ = []
        parent, _, last = name.rpartition(".")
        if parent:
            setattr(_module(parent), last, module)
    return sys.modules[name]
