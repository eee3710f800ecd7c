"""The options that name a model and say how to run it. Importing them loads no torch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from steelyard.core.errors import SteelyardError
from steelyard.core.options import (
    COMMAND_ONLY,
    INPUT,
    UNRECORDED,
    ClusterOptions,
    NameOrObject,
    Options,
)

MODEL = "openai-community/gpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_PARAMETERS = 600_000_000
"""The largest model that a server takes, unless its operator says otherwise."""

ENDPOINT_ONLY = ("key_variable", "concurrency", "requests_per_minute", "timeout")
LOCAL_ONLY = ("revision", "device", "dtype", "chat_template", "cache_mb")
ANY_BACKEND: tuple[str, ...] = ()
"""The options that both kinds of back end take."""


class ModelOptions(ClusterOptions):
    """Which model to load, and where."""

    heading = "Model"

    model: Annotated[NameOrObject, INPUT, COMMAND_ONLY] = MODEL
    """The id on the Hugging Face hub, or the folder, of a model or a PEFT adapter."""
    revision: Annotated[str | None, INPUT, COMMAND_ONLY] = None
    """The branch, tag or commit of the model on the hub."""
    dtype: Annotated[NameOrObject, COMMAND_ONLY] = "float32"
    """The precision of the weights: float32, bfloat16, float16 or float64."""
    device: Annotated[NameOrObject, COMMAND_ONLY] = "auto"
    """The torch device to run on, or balanced for all CUDA cards. With auto, it is a CUDA card,
    else Apple's MPS, else the CPU."""

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of the named options that differ from their defaults."""
        return {name: getattr(self, name) for name in filter(self.is_changed, names)}

    def refuse_for_object(self, names: Iterable[str]) -> None:
        """Refuse options that cannot apply because the model was given as an object."""
        for name in self.given(names):
            raise SteelyardError(f"The option {name} is only for a model that is given by name.")


class EndpointOptions(ModelOptions):
    """How to reach a model that a server runs."""

    heading = "Endpoint"

    endpoint: Annotated[str | None, INPUT, COMMAND_ONLY] = None
    """The address of an OpenAI-compatible server, such as http://localhost:8000/v1."""
    key_variable: Annotated[str | None, UNRECORDED] = None
    """The environment variable that holds the server's key. By default OPENAI_API_KEY."""
    concurrency: Annotated[PositiveInt | None, UNRECORDED] = None
    """How many requests may be under way at once. By default 8."""
    requests_per_minute: Annotated[PositiveFloat | None, UNRECORDED] = None
    """The most requests to send in a minute. By default there is no limit."""
    timeout: Annotated[PositiveFloat | None, UNRECORDED] = None
    """How many seconds to wait for one reply. By default 600."""
    reuse: Annotated[bool, UNRECORDED] = False
    """Reuse the responses of a finished run. By default an endpoint is asked afresh."""


class SpendingOptions(Options):
    """What tokens cost, and when to stop spending them."""

    heading = "Cost"

    input_price: Annotated[NonNegativeFloat | None, UNRECORDED] = None
    """The price of a million tokens of prompt, in any currency."""
    output_price: Annotated[NonNegativeFloat | None, UNRECORDED] = None
    """The price of a million new tokens, thinking included."""
    budget: Annotated[PositiveFloat | None, UNRECORDED] = None
    """Stop once the run has cost this much. A larger budget resumes it."""
    stop_early: Annotated[bool, UNRECORDED] = True
    """Stop if the first replies are all unreadable or cut off."""


class GenerationOptions(SpendingOptions, EndpointOptions):
    """The model that writes replies, either on this machine or behind an endpoint."""

    heading = "Model"

    model: NameOrObject = MODEL
    """A hub id or a folder. With an endpoint, it is the server's name for the model."""
    chat_template: Annotated[bool, COMMAND_ONLY] = True
    """Wrap each prompt in a local model's chat template, if it has one."""
    cache_mb: Annotated[PositiveInt | None, UNRECORDED] = None
    """Megabytes for a local model's key-value cache. By default, what free memory allows."""
    thinking_tokens: NonNegativeInt | None = None
    """Tokens that a reasoning model may spend on thinking, beside the limit of its answer. By
    default 16,384, or none if you set that limit yourself."""
    responses: Annotated[Path | None, UNRECORDED] = None
    """The folder that stores responses, so that none is asked for twice."""

    @model_validator(mode="after")
    def _check_local_or_endpoint(self) -> Self:
        if self.endpoint is not None:
            for name in self.given([*LOCAL_ONLY, "cluster"]):
                flag = "--no-chat-template" if name == "chat_template" else self.flag_of(name)
                raise SteelyardError(f"{flag} is for a local model, not for an --endpoint.")
            return self
        for name in self.given(ENDPOINT_ONLY):
            raise SteelyardError(f"{self.flag_of(name)} needs an --endpoint.")
        if isinstance(self.model, str) and self.model.startswith(("http://", "https://")):
            raise SteelyardError("Give the address as --endpoint, and the model's name as --model.")
        return self
