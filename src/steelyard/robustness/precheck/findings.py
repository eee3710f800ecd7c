"""The outcome of one check."""

from typing import Literal, NamedTuple

TITLES = {
    "loads": "Loads with the Auto classes",
    "public": "Is public",
    "no_remote_code": "Needs no remote code",
    "safetensors": "Has safetensors weights",
    "licence": "Has an open licence",
    "model_card": "Has a model card",
}


class Finding(NamedTuple):
    status: Literal["passed", "failed", "review", "skipped"]
    """`review` leaves the decision to a person; `skipped` means that it could not be checked."""
    message: str
