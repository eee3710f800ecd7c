"""Finding each layer's sparse autoencoder in a folder or in a hub repository."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

import huggingface_hub

from steelyard.causal.featurizers.featurizer import moved
from steelyard.causal.featurizers.sae import SparseAutoencoder
from steelyard.causal.featurizers.sae_files import config_of, hooked_layer, read_sae
from steelyard.causal.sites import Site
from steelyard.core.downloads import HubFile, explain
from steelyard.core.errors import DownloadError, SteelyardError, quote
from steelyard.core.files import as_path, file_hash
from steelyard.models.decoder import Decoder
from steelyard.models.names import short_name

# The sparsity of each layer's canonical Gemma Scope autoencoder of width 16k.
_GEMMA_L0 = (
    *(105, 102, 141, 59, 124, 68, 70, 69, 71, 73, 77, 80, 82),
    *(84, 84, 78, 78, 77, 74, 73, 71, 70, 72, 75, 73, 116),
)
_LAYER = re.compile(r"(?i:layers?)[_.-]?(\d+)|-L(\d+)R-")


def _official(model: str | None, layer: int) -> str:
    """Where the autoencoder that MIB uses is, for a model's short name."""
    if model == "gemma2":
        folder = f"layer_{layer}/width_16k/average_l0_{_GEMMA_L0[layer]}"
        return f"google/gemma-scope-2b-pt-res/{folder}"
    if model == "llama3":
        return f"fnlp/Llama3_1-8B-Base-LXR-8x/Llama3_1-8B-Base-L{layer}R-8x"
    raise SteelyardError(
        "MIB has sparse autoencoders only for Gemma-2 and Llama-3.1. Name this model's with --sae."
    )


class Autoencoders:
    """Those of a run: at `pattern`, where `{layer}` stands for the layer, or else MIB's."""

    def __init__(self, pattern: str | None, model: str) -> None:
        self.pattern, self._model, self._source = pattern, model, cache(_Source)
        self.used: dict[str, str] = {}
        """By layer, the file and its commit or checksum."""

    def check(self, sites: Sequence[Site]) -> None:
        """Find every file now, rather than miss one after hours of training."""
        if any(site.head is not None for site in sites):
            raise SteelyardError("Sparse autoencoders are for the residual stream, not for heads.")
        layers = {site.layer for site in sites}
        if len({(self._of(layer), self._of(layer).find(layer)) for layer in layers}) < len(layers):
            raise SteelyardError(
                f"{self.pattern} is one sparse autoencoder. Name its layer with --layers."
            )

    def load(self, decoder: Decoder, layer: int) -> SparseAutoencoder:
        source = self._of(layer)
        weights = source.find(layer)
        path, config = source.local(weights), config_of(weights)
        sae = read_sae(
            path,
            None if config is None else source.local(config),
            layer=layer,
            width=decoder.d_model,
            layer_norm=decoder.final_norm.centred,
        )
        self.used[str(layer)] = f"{weights} at {source.commit or file_hash(path)}"
        return moved(sae, decoder.device)

    def _of(self, layer: int) -> "_Source":
        name = self.pattern or _official(short_name(self._model, "causal"), layer)
        return self._source(name.replace("{layer}", str(layer)))


class _Source:
    """A weights file, a folder, or `owner/repository[@revision][/folder]` on the hub."""

    def __init__(self, name: str) -> None:
        self._name, self._path = name, as_path(name)
        self._is_local = os.path.lexists(self._path)
        hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", name)
        if not self._is_local and hub is None:
            raise SteelyardError(f"There is no file or folder {quote(name, 200)} for --sae.")
        self._repo, self._revision, self._folder = hub.groups("") if hub else ("", "", "")

    def find(self, layer: int) -> PurePosixPath:
        """The one weights file that is named for the layer, or else the only one."""
        files = [
            file
            for file in self._files
            if file.suffix in (".npz", ".safetensors") and file.stem != "sparsity"
        ]
        found = [file for file in files if _named_layer(file) == layer]
        if not found and len(files) == 1 and _named_layer(files[0]) is None:
            return files[0]
        if not found:
            raise SteelyardError(
                f"{self._name} has no sparse autoencoder for layer {layer}: no .npz or "
                f".safetensors file lies under a name such as layer_{layer} or "
                f"blocks.{layer}.hook_resid_post."
            )
        if len(found) > 1:
            raise SteelyardError(
                f"{self._name} has {len(found)} sparse autoencoders for layer {layer}, such as "
                f"{found[0]} and {found[1]}. Narrow --sae; {{layer}} in it stands for the layer."
            )
        return found[0]

    @cached_property
    def commit(self) -> str | None:
        if self._is_local:
            return None
        with self._explained():
            return huggingface_hub.model_info(self._repo, revision=self._revision or None).sha

    @cached_property
    def _files(self) -> list[PurePosixPath]:
        if self._is_local:
            paths = [self._path] if self._path.is_file() else self._path.rglob("*")
            return sorted(PurePosixPath(p.absolute().as_posix()) for p in paths if p.is_file())
        with self._explained():
            listed = huggingface_hub.list_repo_files(self._repo, revision=self.commit)
        return [file for file in map(PurePosixPath, listed) if file.is_relative_to(self._folder)]

    def local(self, file: PurePosixPath) -> Path:
        if self._is_local:
            return Path(file)
        with self._explained():
            return HubFile(self._repo, str(self.commit), str(file), kind="model").download()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SteelyardError:
            raise
        except Exception as error:  # the HTTP clients share no base class
            raise DownloadError(
                f"{self._name} is no folder here, nor to be had from the hub ({explain(error)})."
            ) from error


def _named_layer(file: PurePosixPath) -> int | None:
    for part in reversed(file.parts):
        if "blocks." in part:
            return -1 if hooked_layer(part) is None else hooked_layer(part)  # -1: another hook
        if named := _LAYER.search(part):
            return int(named[1] or named[2])
    return None
