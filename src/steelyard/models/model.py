"""A loaded model: its decoder, its tokenizer, and where it came from."""

from dataclasses import dataclass, field
from typing import Any

from steelyard.core.errors import SteelyardError
from steelyard.models.decoder import Decoder


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    """The hub id or the folder."""
    decoder: Decoder = field(repr=False)
    module: Any = field(repr=False)
    """The transformers model whose weights the decoder shares; None for InterpBench's layout."""
    tokenizer: Any = field(default=None, repr=False)
    commit: str | None = None
    reloadable: bool = True
    """False when it was handed over in memory, so that its name may not bring it back."""

    @property
    def dtype_name(self) -> str:
        return str(self.decoder.dtype).removeprefix("torch.")

    def encode(self, text: str) -> list[int]:
        """The text's tokens, with no special token added."""
        if self.tokenizer is None:
            raise SteelyardError(
                f"{self.name} has no tokenizer, so it needs token ids in place of text."
            )
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_prompt(self, text: str) -> list[int]:
        """The text's tokens after exactly one BOS. A model without one uses its end-of-text."""
        tokens = self.encode(text)
        bos = self.tokenizer.bos_token_id
        bos = self.tokenizer.eos_token_id if bos is None else bos
        if bos is None:
            raise SteelyardError(
                f"The tokenizer of {self.name} has neither a BOS nor an EOS token."
            )
        return tokens if tokens[:1] == [bos] else [bos, *tokens]
