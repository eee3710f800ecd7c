"""The places in a model where an intervention can be made, and MIB's names for them."""

import re
from dataclasses import dataclass
from typing import Self

from steelyard.core.errors import SteelyardError, quote

ALL = "all"
"""The position that stands for every token. Prompts of unequal length are aligned at their ends."""

# Any one character may follow Layer, Head and Token: file systems differ in which they allow.
_NAME = re.compile(
    r"ResidualStream\(Layer.(\d{1,6}),Token.(.+)\)"
    r"|AttentionHead\(Layer.(\d{1,6}),Head.(\d{1,6}),Token.(.+)\)",
    re.ASCII,
)


@dataclass(frozen=True)
class Site:
    """The output of block `layer`, or with `head` that head's input to the output projection."""

    layer: int
    position: str = ALL
    head: int | None = None

    @classmethod
    def parse(cls, name: str) -> Self:
        match = _NAME.fullmatch(name)
        if match is None:
            raise SteelyardError(
                f"{quote(name, 100)} is not a site. Sites are named like "
                f"{cls(7, 'last_token')} or {cls(7, head=3)}."
            )
        if match[1] is not None:
            return cls(int(match[1]), match[2])
        return cls(int(match[3]), match[5], int(match[4]))

    def __str__(self) -> str:
        if self.head is None:
            return f"ResidualStream(Layer-{self.layer},Token-{self.position})"
        return f"AttentionHead(Layer-{self.layer},Head-{self.head},Token-{self.position})"

    @property
    def by_token(self) -> bool:
        """Whether each token is featurized alone. Otherwise a position's tokens are joined."""
        return self.head is not None or self.position == ALL

    def check(self, n_layers: int, n_heads: int) -> None:
        for kind, index, count in (("layer", self.layer, n_layers), ("head", self.head, n_heads)):
            if index is not None and not 0 <= index < count:
                raise SteelyardError(
                    f"There is no {kind} {index}: the model's {kind}s are 0 to {count - 1}."
                )
