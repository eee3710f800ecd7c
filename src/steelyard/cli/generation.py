"""The options of the commands that generate text, and the back end that they describe."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from steelyard.core.errors import SteelyardError

if TYPE_CHECKING:
    from steelyard.core.executor import Executor
    from steelyard.models.generation import Backend

_MODEL, _ENDPOINT = "Model", "Endpoint"

Model = Annotated[
    str,
    Option(
        "--model",
        help="A hub id or a folder; with --endpoint, the server's name for the model.",
        rich_help_panel=_MODEL,
    ),
]
ChatTemplate = Annotated[
    bool,
    Option(
        "--chat-template/--no-chat-template",
        help="Whether a local model that has a chat template gets it.",
        rich_help_panel=_MODEL,
    ),
]
CacheMb = Annotated[
    int | None,
    Option(
        "--cache-mb",
        min=1,
        help="Memory for a local model's keys and values; by default, what is free allows.",
        rich_help_panel=_MODEL,
    ),
]
Endpoint = Annotated[
    str | None,
    Option(
        "--endpoint",
        help="An OpenAI-compatible address, such as http://localhost:8000/v1.",
        rich_help_panel=_ENDPOINT,
    ),
]
KeyVariable = Annotated[
    str | None,
    Option(
        "--key-variable",
        help="The environment variable that holds the key; by default OPENAI_API_KEY.",
        rich_help_panel=_ENDPOINT,
    ),
]
Concurrency = Annotated[
    int | None,
    Option(
        "--concurrency",
        min=1,
        help="Requests under way at once; by default 8.",
        rich_help_panel=_ENDPOINT,
    ),
]
RequestsPerMinute = Annotated[
    float | None,
    Option("--requests-per-minute", help="Send no faster than this.", rich_help_panel=_ENDPOINT),
]
Timeout = Annotated[
    float | None,
    Option(
        "--timeout",
        help="Seconds to wait for one reply; by default 600.",
        rich_help_panel=_ENDPOINT,
    ),
]
Responses = Annotated[
    Path | None,
    Option(
        "--responses",
        help="The folder that keeps responses, so that none is asked for twice.",
        rich_help_panel="Output",
    ),
]
Reuse = Annotated[
    bool,
    Option(
        "--reuse",
        help="Keep the responses of a finished run. By default the endpoint is asked afresh.",
        rich_help_panel=_ENDPOINT,
    ),
]
ThinkingTokens = Annotated[
    int | None,
    Option(
        "--thinking-tokens",
        min=0,
        help="Room for a reasoning model's thinking, beside the limit of its answer. By default "
        "16,384, or none if you give a limit.",
        rich_help_panel=_MODEL,
    ),
]


def backend(
    model: str,
    *,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "float32",
    chat_template: bool = True,
    cache_mb: int | None = None,
    endpoint: str | None = None,
    key_variable: str | None = None,
    concurrency: int | None = None,
    requests_per_minute: float | None = None,
    timeout: float | None = None,
    executor: "Executor | None" = None,
) -> "Backend":
    """Each argument is the option of that name. No weights are loaded, and nothing is sent."""
    from steelyard.models import generation

    remote: dict[str, Any] = {
        "key_variable": key_variable,
        "concurrency": concurrency,
        "requests_per_minute": requests_per_minute,
        "timeout": timeout,
    }
    remote = {name: value for name, value in remote.items() if value is not None}
    if endpoint is not None:
        local = {
            "--revision": revision is not None,
            "--device": device != "auto",
            "--dtype": dtype != "float32",
            "--no-chat-template": not chat_template,
            "--cache-mb": cache_mb is not None,
            "--cluster": executor is not None,
        }
        if given := [name for name, is_given in local.items() if is_given]:
            raise SteelyardError(f"{given[0]} is for a local model, not for an --endpoint.")
        return generation.Endpoint(endpoint, model, **remote)
    if remote:
        raise SteelyardError(f"--{next(iter(remote)).replace('_', '-')} needs an --endpoint.")
    if model.startswith(("http://", "https://")):
        raise SteelyardError("Give the address as --endpoint, and the model's name as --model.")
    make: Any = generation.LocalModel
    if executor is not None:
        make = partial(generation.SpreadModel, executor=executor)
    return make(
        model,
        revision=revision,
        device=device,
        dtype=dtype,
        chat_template=chat_template,
        cache_mb=cache_mb,
    )
