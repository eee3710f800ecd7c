"""A pickled TransformerLens config, held to the features that our decoder has."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.pickles import load_pickle

# Settings that we do not implement, each with the values that leave it off.
_OFF: dict[str, tuple[Any, ...]] = {
    "attention_dir": ("causal",),
    "positional_embedding_type": ("standard",),
    "gated_mlp": (False,),
    "num_experts": (None,),
    "n_key_value_heads": (None,),
    "post_embedding_ln": (False,),
    "load_in_4bit": (False,),
    "attn_scores_soft_cap": (-1, 0),
    "output_logits_soft_cap": (-1, 0),
    "default_prepend_bos": (True,),
}
# The `use_` switches that we implement or that only add hooks. Any other must be off.
_SWITCHES = {
    "use_attn_scale",
    "use_local_attn",
    "use_attn_result",
    "use_attn_in",
    "use_split_qkv_input",
    "use_hook_mlp_in",
    "use_hook_tokens",
}

Activation = Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "solu"]


class LensConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """The fields and defaults are TransformerLens's, where -1 asks for a size to be derived."""

    n_layers: int = Field(gt=0, le=1024)
    d_model: int = Field(gt=0)
    d_head: int = Field(gt=0)
    n_ctx: int = Field(gt=0)
    d_vocab: int = Field(gt=0)
    d_vocab_out: int = -1
    n_heads: int = Field(default=-1, ge=-1)
    d_mlp: int | None = Field(default=None, ge=0)
    act_fn: Activation | None = None
    attn_only: bool = False
    parallel_attn_mlp: bool = False
    normalization_type: Literal["LN", "LNPre", "RMS", "RMSPre"] | None = "LN"
    final_rms: bool = False
    eps: float = Field(default=1e-5, ge=0)
    use_attn_scale: bool = True
    attn_scale: float = -1.0
    scale_attn_by_inverse_layer_idx: bool = False
    use_local_attn: bool = False
    window_size: int | None = Field(default=None, gt=0)
    attn_types: list[Literal["global", "local"]] | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        record = load_pickle(path, limit_mb=1)
        if not isinstance(record, dict):
            raise SteelyardError(f"{path} holds no TransformerLens config.")
        for key, value in record.items():
            is_switch = str(key).startswith("use_") and key not in _SWITCHES
            if value not in _OFF.get(key, (False, None) if is_switch else (value,)):
                raise SteelyardError(
                    f"{path} sets {key} to {quote(value)}, which Steelyard does not implement."
                )
        try:
            config = cls.model_validate(record)
        except ValidationError as error:
            problem = error.errors()[0]
            given = "" if problem["type"] == "missing" else f", not {quote(problem['input'])}"
            raise SteelyardError(f"{path}, {problem['loc'][0]}: {problem['msg']}{given}.") from None
        if fault := config._fault():
            raise SteelyardError(f"{path} {fault}.")
        return config

    def _fault(self) -> str | None:
        if self.d_vocab_out not in (-1, self.d_vocab):
            return "has a d_vocab_out unlike its d_vocab, which Steelyard does not implement"
        if self.num_attention_heads == 0:
            return "has no attention heads"
        if self.act_fn is None and not self.attn_only:
            return "has MLPs but no act_fn"
        if self.use_attn_scale and self.attn_scale == 0:
            return "has an attn_scale of 0"
        if self.use_local_attn and (
            self.window_size is None or len(self.attn_types or ()) < self.n_layers
        ):
            return "sets use_local_attn without a window_size and attn_types for every layer"
        return None

    def attention_scale(self, layer: int) -> float:
        """What the products of queries and keys are multiplied by."""
        divisor = self.d_head**0.5 if self.attn_scale == -1 else self.attn_scale
        scale = 1 / divisor if self.use_attn_scale else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale

    def window(self, layer: int) -> int | None:
        local = self.use_local_attn and self.attn_types and self.attn_types[layer] == "local"
        return self.window_size if local else None

    # A graph is built from a config before any weights are read, by transformers' names.

    @property
    def num_hidden_layers(self) -> int:
        return self.n_layers

    @property
    def num_attention_heads(self) -> int:
        return self.d_model // self.d_head if self.n_heads == -1 else self.n_heads

    @property
    def hidden_size(self) -> int:
        return self.d_model

    @property
    def use_parallel_residual(self) -> bool:
        return self.parallel_attn_mlp
