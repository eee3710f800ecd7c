"""Where a local model comes from: its name, which is enough for a dry run, or memory."""

from functools import cached_property
from typing import Any

from steelyard.core.errors import SteelyardError
from steelyard.core.files import file_hash
from steelyard.core.progress import note
from steelyard.models.decoder import Decoder
from steelyard.models.families import FAMILIES
from steelyard.models.fingerprint import fingerprint
from steelyard.models.generation.requests import digest
from steelyard.models.loading import ModelSpec, load_model
from steelyard.models.model import Model

_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.*", "vocab.*")


class Named:
    reloadable = True

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self.name, self.config, self.commit = spec.name, spec.config(), spec.commit
        self.device, self.dtype = spec.placement()
        self.tokenizer = spec.load_tokenizer()

    @cached_property
    def weights(self) -> str:
        """What tells them from any others."""
        if self._spec.folder is None:
            return f"{self.name}@{self.commit}"
        paths = sorted({path for names in _MODEL_FILES for path in self._spec.folder.glob(names)})
        return digest([(path.name, file_hash(path)) for path in paths])

    def load(self) -> tuple[Any, Decoder | None]:
        note(f"Loading {self.name}")
        module = self._spec.load_module(self.config)
        return module, _decoder_of(module)


class InMemory:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        ours = isinstance(model, Model)
        self._module = model.module if ours else model
        if not hasattr(self._module, "generate"):
            raise SteelyardError(f"This {type(model).__name__} cannot generate text.")
        self._decoder: Decoder | None = model.decoder if ours else _decoder_of(model)
        self.config = self._module.config
        self.name: str = model.name if ours else self.config.name_or_path or type(model).__name__
        self.commit: str | None = model.commit if ours else None
        self.reloadable = ours and model.reloadable
        self.device, self.dtype = self._module.device, self._module.dtype
        self.tokenizer = model.tokenizer if ours and tokenizer is None else tokenizer

    @cached_property
    def weights(self) -> str:
        """Not the name, since the weights may have been changed since they were loaded."""
        settings = self.config.to_dict() | {"_name_or_path": None, "transformers_version": None}
        ends = getattr(self._module.generation_config, "eos_token_id", None)
        weights = fingerprint(list(self._module.state_dict().values()))
        return digest([weights, repr(settings), ends, self.tokenizer.get_vocab()])

    def load(self) -> tuple[Any, Decoder | None]:
        return self._module, self._decoder


def has_fast_path(config: Any) -> bool:
    """The angles of two kinds of rotary embedding change with the length of the text."""
    rotary = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    is_plain = not getattr(config, "quantization_config", None)
    return config.model_type in FAMILIES and is_plain and rotary not in ("dynamic", "longrope")


def _decoder_of(module: Any) -> Decoder | None:
    if not has_fast_path(module.config):
        return None
    try:
        return load_model(module).decoder
    except SteelyardError as error:
        note(f"{error} Generating through transformers instead, which is slower.")
        return None
