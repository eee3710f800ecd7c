"""Loading a model from the hub, a folder or memory, and checking our forward pass on it."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
)
from transformers.models.auto import modeling_auto

from steelyard.core.downloads import explain
from steelyard.core.errors import DownloadError, SteelyardError, first_line, quote
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.models import adapters, devices, memory, names
from steelyard.models.checking import network_of, outline
from steelyard.models.decoder import Decoder, Model, Sizes, count_updates
from steelyard.models.devices import BALANCED, choose_device
from steelyard.models.interpbench import LensConfig, load_decoder
from steelyard.models.names import MODELS, hub_id
from steelyard.models.options import ModelOptions

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_GPT2_VOCABULARY = 50257
_WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def load_model(
    model: StrPath | torch.nn.Module,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    tokenizer: Any = None,
    track: str = "circuits",
) -> Model:
    """Load a causal language model and check our forward pass against its own.

    Args:
        model: one of MIB's short names, or the hub id or folder of a model or a PEFT adapter. A
            transformers model or a `PeftModel` is used as it is and not changed.
        revision: a branch, tag or commit on the hub. For an adapter, `:` and its base's may follow.
        device: any torch device, or "balanced" for all CUDA cards. By default a CUDA card, else
            Apple's MPS, else the CPU.
        dtype: float32 by default.
        tokenizer: for a transformers model. Without one, prompts must be token ids.
        track: "circuits" or "causal", whose `llama3` is the Instruct model.
    """
    if spec := spec_if_named(model, revision, device, dtype, tokenizer, track):
        return spec.load()
    module = adapters.merged(model)
    name = module.config.name_or_path or type(module).__name__
    return Model(name, network_of(module, name, track), module, tokenizer, reloadable=False)


def model_from(options: ModelOptions, track: str = "circuits") -> "Model | ModelSpec":
    """Return the model that the options name, without loading it. A model object passes through."""
    model = options.model
    if isinstance(model, Model | ModelSpec):
        options.refuse_for_object(("revision", "device", "dtype"))
        return refreshed(model) if isinstance(model, Model) else model
    if not isinstance(model, str | os.PathLike):
        raise SteelyardError(
            f"The model should be a name or come from load_model, not {quote(model)}."
        )
    return ModelSpec(os.fspath(model), options.revision, options.device, options.dtype, track)


def refreshed(model: Model) -> Model:
    """Load a model afresh if it was trained since, as a few of a network's parts are copies."""
    if count_updates(model.module) == model.n_updates:
        return model
    track = "circuits" if isinstance(model.network, Decoder) else "causal"
    return replace(model, network=network_of(model.module, model.name, track), reloadable=False)


def spec_if_named(
    model: object,
    revision: str | None,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    tokenizer: Any,
    track: str = "circuits",
) -> "ModelSpec | None":
    """Return the spec of a hub id or folder, or None for an object. Refuse misplaced arguments."""
    if not isinstance(model, str | os.PathLike):
        if (revision, device, dtype) != (None, None, None):
            raise SteelyardError("A model in memory keeps its own revision, device and dtype.")
        return None
    if tokenizer is not None:
        raise SteelyardError("A model that is loaded by name brings its own tokenizer.")
    return ModelSpec(os.fspath(model), revision, device, dtype, track)


@dataclass(frozen=True)
class ModelSpec:
    """A model that is named but not yet loaded."""

    name: str
    """A folder, a hub id, or one of MIB's short names, which becomes its hub id."""
    revision: str | None = None
    """For an adapter, its own and its base's with a colon between. Either may be empty."""
    device: str | torch.device | None = None
    dtype: str | torch.dtype | None = None
    track: str = "circuits"

    def __post_init__(self) -> None:
        if not is_folder(as_path(self.name)):
            object.__setattr__(self, "name", hub_id(self.name, self.track))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fields alone, since the cached paths are only valid on this machine."""
        return ModelSpec, (self.name, self.revision, self.device, self.dtype, self.track)

    def check(self) -> Any:
        """Return the model's config, after every check that needs no weights."""
        self.placement()
        if self.interpbench_files:
            return LensConfig.load(self.interpbench_files.config)
        with self._explained():
            record = json.loads(self._config_file.read_bytes())
            if record.get("quantization_config"):
                raise SteelyardError(f"{self.name} is quantised; Steelyard needs plain weights.")
        return self.config()

    def config(self) -> Any:
        """Read the config of any causal model that transformers can run without remote code.

        An adapter has that of its base.
        """
        if self.base:
            adapters.require_unquantised(config := self.base.config(), self.name)
            return config
        with self._explained():
            kind = json.loads(self._config_file.read_bytes()).get("model_type")
            if _auto_class(kind):
                config = transformers.AutoConfig.from_pretrained(
                    self._config_file.parent, trust_remote_code=False
                )
                if config._attn_implementation != "eager":  # it may name a kernel on the hub
                    config._attn_implementation = None
                is_multimodal = _auto_class(kind) is not transformers.AutoModelForCausalLM
                if not (is_multimodal and config.is_encoder_decoder):
                    return config
            raise SteelyardError(
                f"{self.name} has the architecture {kind!r}, which transformers "
                f"{transformers.__version__} does not know as a causal language model. "
                "Code in a model's repository is never run."
            )

    def sizes(self) -> Sizes:
        """Return the sizes of the model's graph, or refuse one that has none. No weight is read."""
        if isinstance(c := self.check(), LensConfig):
            return Sizes(c.n_layers, c.num_attention_heads, c.d_model, c.parallel_attn_mlp)
        return outline(empty_model(c), self.name).sizes

    def placement(self) -> tuple[torch.device, torch.dtype]:
        """Return the device, which is the first of several, and the dtype as torch objects."""
        dtype = devices.choose_dtype(self.dtype)
        return choose_device(self.device, dtype), dtype

    @property
    def device_name(self) -> str:
        """The device as a provenance records it."""
        device, _ = self.placement()
        return BALANCED if self.device == BALANCED else str(device)

    @property
    def commit(self) -> str | None:
        """The revision that pins all that is on the hub; None if all is in folders."""
        if self.base and self.base.commit:
            return f"{self.own_commit or ''}:{self.base.commit}"
        return self.own_commit

    @property
    def own_commit(self) -> str | None:
        """The hub commit, which names the snapshot's folder in the cache; None for a folder."""
        return None if self.folder else self._config_file.parent.name

    @property
    def folders(self) -> list[str]:
        """The names of the folders that loading reads: the model's own, and an adapter's base."""
        return [spec.name for spec in (self, self.base) if spec and spec.folder]

    @cached_property
    def adapter(self) -> adapters.Adapter | None:
        """The settings of an adapter; None for a whole model."""
        if self.interpbench_files or self._config_file.name != adapters.CONFIG:
            if ":" in (self.revision or ""):
                raise SteelyardError(f"{self.name} is no adapter, so its revision takes no colon.")
            return None
        with self._explained():
            return adapters.Adapter.read(self._config_file, self.name)

    @cached_property
    def base(self) -> "ModelSpec | None":
        """The model that an adapter is merged into; None for a whole model."""
        if self.adapter is None:
            return None
        name, revision = self.adapter.base, (self.revision or "").partition(":")[2] or None
        if not is_folder(as_path(name)):
            revision = revision or self.adapter.config.revision
        base = ModelSpec(name, revision, self.device, self.dtype)
        try:
            # MIB's short names are not the hub's, so such a base was a folder.
            if "/" not in name and name != "gpt2" and base.name != name:
                raise SteelyardError(f"There is no folder {name}.")
            if base.adapter:
                raise SteelyardError(f"{name} is an adapter itself.")
        except SteelyardError as error:
            raise type(error)(
                f"The adapter {self.name} needs the base_model_name_or_path of its "
                f"{adapters.CONFIG}: a hub id, or a folder as seen from the working one. {error}"
            ) from error
        return base

    def adapter_weights(self) -> Path:
        """Find an adapter's file of weights, downloading it if need be."""
        for name in adapters.WEIGHTS:
            if file := self._file(name):
                return file
        raise SteelyardError(f"The adapter {self.name} has no {adapters.WEIGHTS[0]}.")

    @torch.inference_mode(False)  # weights made in inference mode cannot pass gradients on
    def load(self) -> Model:
        """Load the weights and the tokenizer, and run the load check."""
        config = self.check()
        if files := self.interpbench_files:
            with self._explained():
                decoder = load_decoder(config, files.weights(), *self.placement())
            tokenizer = self.load_tokenizer() if self.folder else None
            if tokenizer is None and config.d_vocab == _GPT2_VOCABULARY:
                tokenizer = ModelSpec(MODELS["gpt2"]).load_tokenizer()
            return Model(self.name, decoder, None, tokenizer, files.commit)
        module = self.load_module(config)
        network = network_of(module, self.name, self.track)
        return Model(self.name, network, module, self.load_tokenizer(), self.commit)

    @torch.inference_mode(False)
    def load_module(self, config: Any) -> Any:
        """Load the transformers model alone, with any adapter merged and no vision tower."""
        if self.adapter and self.base:
            weights, module = self.adapter_weights(), self.base._load_checkpoint(config)
            with self._explained(), _quiet_transformers():
                self.adapter.merge_into(module, weights, self.name)
        else:
            module = self._load_checkpoint(config)
        _drop_encoders(module)
        return module

    def _load_checkpoint(self, config: Any) -> Any:
        device, dtype = self.placement()
        is_spread = self.device == BALANCED
        if not getattr(config, "quantization_config", None):
            size = empty_model(config).num_parameters()
            places = devices.cards() if is_spread else [device]
            stored = config.dtype if isinstance(config.dtype, torch.dtype) else None
            devices.require_room(self.name, size, places, dtype, stored)
        with self._explained(), _quiet_transformers():
            module, report = _auto_class(config.model_type).from_pretrained(
                self.folder or self.name,
                config=config,
                revision=self.own_commit,
                dtype=dtype,
                device_map=BALANCED if is_spread else device,
                output_loading_info=True,
                use_kernels=False,  # they are code from the hub, and may have no backward pass
                trust_remote_code=False,
            )
            if missing := sorted(report["missing_keys"]):
                raise SteelyardError(
                    f"The checkpoint of {self.name} lacks {len(missing)} of the model's weights, "
                    f"such as {missing[0]}."
                )
            if getattr(module, "peft_config", None):
                raise SteelyardError(f"The hub did not say that {self.name} is an adapter. Retry.")
            if any(weight.is_meta for weight in module.parameters()):
                raise torch.OutOfMemoryError  # accelerate offloads what the cards cannot hold
            return module

    def load_tokenizer(self) -> Any:
        """Load the tokenizer, or return None if there is none. An adapter's own comes first."""
        # Given no files, transformers makes up an empty tokenizer rather than failing.
        if (self.folder or self.base) and not any(map(self._file, _TOKENIZER_FILES)):
            return self.base.load_tokenizer() if self.base else None
        with self._explained(), _quiet_transformers():
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.folder or self.name,
                revision=self.own_commit,
                trust_remote_code=False,
                **({"config": self.config()} if self.base else {}),
            )
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None

    @cached_property
    def folder(self) -> Path | None:
        """The model's folder; None for a model on the hub."""
        path = as_path(self.name)
        if os.path.lexists(path) and not is_folder(path):
            raise SteelyardError(f"{self.name} is a file. Name the model's folder.")
        if is_folder(path) and self._own_revision is not None:
            hint = " For its base's, write :REVISION." * (path / adapters.CONFIG).is_file()
            raise SteelyardError(f"{self.name} is a folder, so it has no revision to choose.{hint}")
        return path if is_folder(path) else None

    @cached_property
    def interpbench_files(self) -> names.InterpBenchFiles | None:
        """The model's files if they are in TransformerLens's layout; otherwise None."""
        with self._explained():
            return names.find_files(self.name, self.folder, self.revision)

    @property
    def _own_revision(self) -> str | None:
        return (self.revision or "").partition(":")[0] or None

    @cached_property
    def _config_file(self) -> Path:
        """An adapter's config if there is one, even beside a model's; otherwise the model's."""
        if self.folder is None:
            with self._explained():
                return self._download_config()
        if not (self.folder / adapters.CONFIG).is_file():
            if not (self.folder / "config.json").is_file():
                raise SteelyardError(f"{self.name} is not a model's folder: it has no config.json.")
            return self.folder / "config.json"
        if any(any(self.folder.glob(pattern)) for pattern in _WHOLE_WEIGHTS):
            raise SteelyardError(
                f"{self.name} holds both a whole model and an adapter, which may or may not be "
                "merged into it. Move the adapter's files to a folder of their own."
            )
        return self.folder / adapters.CONFIG

    def _download_config(self) -> Path:
        download = partial(huggingface_hub.hf_hub_download, self.name, revision=self._own_revision)
        try:
            whole = Path(download("config.json"))
        except (EntryNotFoundError, HfHubHTTPError):
            with suppress(EntryNotFoundError, HfHubHTTPError):
                return Path(download(adapters.CONFIG))
            raise
        with suppress(EntryNotFoundError, HfHubHTTPError):  # a cached model needs no network
            return _hub_file(self.name, whole.parent.name, adapters.CONFIG) or whole
        return whole

    def _file(self, name: str) -> Path | None:
        """Find a file that the model may lack, downloading it if need be."""
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        with self._explained():
            return _hub_file(self.name, self._config_file.parent.name, name)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SteelyardError:
            raise
        except Exception as error:  # a broken checkpoint can fail in any of several libraries
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> SteelyardError:
        if isinstance(error, HFValidationError):
            return SteelyardError(
                f"The model {quote(self.name, 200)} is neither a folder nor a hub id."
            )
        if memory.is_out_of_memory(error):
            advice = memory.ways_out(*self.placement())
            return SteelyardError(f"Memory ran out while {self.name} was loading. {advice}")
        if self.folder:
            return SteelyardError(f"Cannot load the model in {self.name}: {first_line(error)}")
        page = f"{huggingface_hub.constants.ENDPOINT}/{self.name}"
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            return DownloadError(
                f"{self.name} is gated. Ask for access at {page}, then set HF_TOKEN to a token of "
                "that account."
            )
        at = f" at revision {self.revision}" if self.revision else ""
        return DownloadError(
            f"Cannot load the model {self.name}{at} from {page} ({explain(error)}). Check the name "
            "and the network, set HF_TOKEN if it is private or gated, or name a local folder."
        )


def _hub_file(repository: str, commit: str, name: str) -> Path | None:
    """Download a file, or return None if the commit has none. The cache remembers which."""
    known = huggingface_hub.try_to_load_from_cache(repository, name, revision=commit)
    if known is None:
        with suppress(RemoteEntryNotFoundError):
            known = huggingface_hub.hf_hub_download(repository, name, revision=commit)
    return Path(known) if isinstance(known, str) else None


def _auto_class(kind: object) -> Any:
    """Return the class that loads a `model_type` with its head for text; None if none does."""
    if kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    is_multimodal = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if is_multimodal else None


def empty_model(config: Any) -> Any:
    """Build a config's model on the meta device, where it has shapes and takes no memory."""
    auto = _auto_class(config.model_type) or transformers.AutoModelForCausalLM
    try:
        with torch.device("meta"), _quiet_transformers():
            return auto.from_config(copy.deepcopy(config), trust_remote_code=False)
    except Exception as error:  # each architecture has its own way of failing
        raise SteelyardError(
            f"The config of {config.name_or_path or config.model_type} makes no model: "
            f"{first_line(error)}"
        ) from error


def _drop_encoders(module: Any) -> None:
    """Free the towers for images and sound, which no text passes through."""
    if "text_config" not in module.config.sub_configs:
        return
    for modality in ("image", "audio"):
        tower = module.get_encoder(modality)
        if tower is not None and module.get_input_embeddings() not in tower.modules():
            for part in tower.modules():
                part._parameters = dict.fromkeys(part._parameters)


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Silence transformers' load report, which repeats our error, and its bars in a log."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": None, "leave": False})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
