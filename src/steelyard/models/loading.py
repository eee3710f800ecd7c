"""Loading a model from the hub, a folder or memory, and checking our forward pass on it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from steelyard.core.downloads import explain
from steelyard.core.errors import DownloadError, SteelyardError, choose, first_line, quote
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.models import names
from steelyard.models.checking import network_of
from steelyard.models.decoder import Model
from steelyard.models.interpbench import LensConfig, load_decoder
from steelyard.models.names import MODELS, hub_id
from steelyard.models.options import ModelOptions

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_GPT2_VOCABULARY = 50257


def load_model(
    model: StrPath | transformers.PreTrainedModel,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    tokenizer: Any = None,
    track: str = "circuits",
) -> Model:
    """Load a causal language model and check our forward pass against its own.

    Args:
        model: one of MIB's short names, a hub id, a folder, or a transformers model, which is used
            as it is and not changed.
        revision: a branch, tag or commit on the hub.
        device: any torch device. By default a GPU if CUDA finds one, else the CPU.
        dtype: float32 by default.
        tokenizer: for a transformers model. Without one, prompts must be token ids.
        track: "circuits" or "causal", whose `llama3` is the Instruct model.
    """
    if spec := spec_if_named(model, revision, device, dtype, tokenizer, track):
        return spec.load()
    module: Any = model
    name = module.config.name_or_path or type(module).__name__
    return Model(name, network_of(module, name, track), module, tokenizer, reloadable=False)


def model_from(options: ModelOptions, track: str = "circuits") -> "Model | ModelSpec":
    """Return the model that the options name, without loading it. A model object passes through."""
    model = options.model
    if isinstance(model, Model | ModelSpec):
        options.refuse_for_object(("revision", "device", "dtype"))
        return model
    if not isinstance(model, str | os.PathLike):
        raise SteelyardError(
            f"The model should be a name or come from load_model, not {quote(model)}."
        )
    return ModelSpec(os.fspath(model), options.revision, options.device, options.dtype, track)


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
        """Read the config of any causal model that transformers can run without remote code."""
        with self._explained():
            kind = json.loads(self._config_file.read_bytes()).get("model_type")
            if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
                raise SteelyardError(
                    f"{self.name} has the architecture {kind!r}, which transformers "
                    f"{transformers.__version__} does not know as a causal language model. "
                    "Code in a model's repository is never run."
                )
            return transformers.AutoConfig.from_pretrained(
                self._config_file.parent, trust_remote_code=False
            )

    def placement(self) -> tuple[torch.device, torch.dtype]:
        """Return the device and the dtype as torch objects."""
        return choose_device(self.device), _choose_dtype(self.dtype)

    @property
    def commit(self) -> str | None:
        """The hub commit, which names the snapshot's folder in the cache; None for a folder."""
        with self._explained():
            return None if self.folder else self._config_file.parent.name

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
        """Load the transformers model alone. It may be of a family that our decoder lacks."""
        device, dtype = self.placement()
        with self._explained(), _quiet_transformers():
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self.folder or self.name,
                config=config,
                revision=self.commit,
                dtype=dtype,
                output_loading_info=True,
                trust_remote_code=False,
            )
            module, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise SteelyardError(
                    f"The checkpoint of {self.name} lacks {len(missing)} of the model's weights, "
                    f"such as {missing[0]}."
                )
            return module.to(device)

    def load_tokenizer(self) -> Any:
        """Load the tokenizer, or return None if the model has none."""
        # Given no files, transformers makes up an empty tokenizer rather than failing.
        if self.folder and not any((self.folder / name).exists() for name in _TOKENIZER_FILES):
            return None
        with self._explained(), _quiet_transformers():
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.folder or self.name, revision=self.commit, trust_remote_code=False
            )
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None

    @cached_property
    def folder(self) -> Path | None:
        """The model's folder; None for a model on the hub."""
        path = as_path(self.name)
        if os.path.lexists(path) and not is_folder(path):
            raise SteelyardError(f"{self.name} is a file. Name the model's folder.")
        if is_folder(path) and self.revision is not None:
            raise SteelyardError(f"{self.name} is a folder, so it has no revision to choose.")
        return path if is_folder(path) else None

    @cached_property
    def interpbench_files(self) -> names.InterpBenchFiles | None:
        """The model's files if they are in TransformerLens's layout; otherwise None."""
        with self._explained():
            return names.find_files(self.name, self.folder, self.revision)

    @cached_property
    def _config_file(self) -> Path:
        if self.folder is None:
            return Path(
                huggingface_hub.hf_hub_download(self.name, "config.json", revision=self.revision)
            )
        if not (self.folder / "config.json").is_file():
            raise SteelyardError(f"{self.name} is not a model's folder: it has no config.json.")
        return self.folder / "config.json"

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
        if isinstance(error, torch.OutOfMemoryError):
            return SteelyardError(f"{self.name} does not fit the device. Try --dtype bfloat16.")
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


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named device after checking that it works. `auto` takes a CUDA card if it can."""
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SteelyardError(f"Cannot use the device {str(name)!r}: {first_line(error)}") from error
    return probe.device


def _choose_dtype(name: str | torch.dtype | None) -> torch.dtype:
    spelled = str(name or "float32").removeprefix("torch.")
    return getattr(torch, choose("dtype", spelled, _DTYPES, _DTYPE_ALIASES))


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


@contextmanager
def without_dropout(module: Any) -> Iterator[None]:
    """Put a module in evaluation mode, and restore each part's mode afterwards."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
