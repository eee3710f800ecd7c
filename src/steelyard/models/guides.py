"""What the guides of the boards whose rows are models have in common."""

import fnmatch
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from steelyard.core.board import Offer
from steelyard.core.guides import Way
from steelyard.models.generation.backend import Description, Outcome, Request, Response
from steelyard.models.options import CHAT_MODEL


def model_rules(offer: Offer, tokens: int, thinking_tokens: int | None) -> dict[str, str]:
    """Word the limits on a model's size and on its replies."""
    most = offer.settings.get("max_parameters")
    thinking = f", and {thinking_tokens:,} more for thinking" if thinking_tokens else ""
    return {
        "Parameters": f"At most {int(most):,} in a model that is run here" if most else "No limit",
        "Tokens": f"At most {tokens:,} a reply{thinking}",
    }


def example_model(offer: Offer) -> str:
    """Name a model that the offer takes, if one is known."""
    if any(fnmatch.fnmatch(CHAT_MODEL, pattern) for pattern in offer.models or ["*"]):
        return CHAT_MODEL
    return next((name for name in offer.models if not re.search(r"[*?[]", name)), "OWNER/NAME")


def hub_way(offer: Offer) -> Way:
    """Explain how to have the server run a model."""
    return Way(
        "Name a model on the hub",
        "This server runs it, and ranks it in the board's first table. There is nothing to make: "
        "put your model's id in the form, or in place of this one.",
        example_model(offer),
    )


@dataclass(frozen=True)
class FixedReply:
    """A back end that gives one text to every request, for an example that needs no model."""

    text: str

    def identity(self) -> Mapping[str, Any]:
        """Tell this back end's stored responses from others'."""
        return {"fixed reply": self.text}

    def describe(self) -> Description:
        """Give a name that no real model has."""
        return Description("example-with-a-fixed-reply")

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        """Answer each request with the text."""
        return ((index, Response(self.text)) for index in range(len(requests)))
