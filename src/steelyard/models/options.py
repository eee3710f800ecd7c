"""The options that name a model and say how to run it. Importing them loads no torch."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from steelyard.core.errors import SteelyardError, first_line, quote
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

ENDPOINT_ONLY = ("key_variable", "concurrency", "requests_per_minute", "timeout", "extra_body")
LOCAL_ONLY = ("revision", "device", "dtype", "chat_template", "cache_mb")
ANY_BACKEND = ("reasoning_effort", "thinking", "chat_template_kwargs")
"""The options that both kinds of back end take."""
REASONING = (*ANY_BACKEND, "extra_body")
"""The options that make a model's replies those of another model, in all but name."""
JSON_OPTIONS = {"chat_template_kwargs": "template arguments", "extra_body": "request fields"}
"""Those that hold JSON, and what each is called where only its hash may be shown."""

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_SWITCHES = ("enable_thinking", "thinking")  # as Qwen's and DeepSeek's templates name it
_LONGEST_JSON, _DEEPEST_JSON = 100_000, 32
_SECRET_NAME = re.compile(
    r"((?<!cache.)key(.?id)?|token|secret|pass(word|wd|phrase)|auth(ori[sz]ation)?|credential"
    r"|cookie|signature|salt|connection.?string)s?$",
    re.IGNORECASE,
)
# A header's value, an address or setting that holds a password, or a key of a well-known form.
_SECRET_TEXT = re.compile(
    r"(?i:^(bearer|basic) \S{12,}$|://[^/\s:]*:[^/\s]+@|[?&;][\w-]*(key|token|sig|password)=)"
    r"|PRIVATE KEY-|\b(sk[-_]|hf_|gsk_|gh[pos]_|xai-|nvapi-|AIza|AKIA|eyJ)[\w-]{16}"
)
_MARK = re.compile(r"<.*>|\[.*\]")  # such as the value of eos_token
# Fields that say what is asked, or how the reply is drawn and sent, under any server's name.
_RESERVED = re.compile(
    r"model|messages|prompt|n|stream|temperature|top_p|top_k|seed|max_(completion_)?tokens"
    r"|(n|num)_predict|truncate(_prompt_tokens)?|shift|echo|use_beam_search|generation_config"
    r"|add_generation_prompt|continue_final_message"
)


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
    """Stop once the run, with its stored replies, has cost this much. A larger budget resumes
    it."""
    stop_early: Annotated[bool, UNRECORDED] = True
    """Stop if the first replies are all unreadable or cut off."""

    @model_validator(mode="after")
    def _check_prices(self) -> Self:
        if (self.input_price is None) != (self.output_price is None):
            raise SteelyardError("Give both --input-price and --output-price.")
        if self.budget and not (self.input_price or self.output_price):
            raise SteelyardError("--budget needs --input-price and --output-price.")
        return self


class ReasoningOptions(Options):
    """How a model is told to think, and what else its chat template or its server is given."""

    heading = "Reasoning"

    reasoning_effort: Annotated[Effort | None, COMMAND_ONLY] = None
    """How hard a reasoning model thinks. By default, as its template or server decides."""
    thinking: Annotated[Literal["on", "off"] | None, COMMAND_ONLY] = None
    """Turn thinking on or off, for a model that can do both."""
    chat_template_kwargs: Annotated[str | None, COMMAND_ONLY] = None
    """Variables for the chat template, as a JSON object."""
    extra_body: Annotated[str | None, COMMAND_ONLY] = None
    """More fields for each request to an endpoint, as a JSON object. It is saved with the
    results."""

    @field_validator("thinking", mode="before")
    @classmethod
    def _read_switch(cls, value: Any) -> Any:
        return ("on" if value else "off") if isinstance(value, bool) else value

    @field_validator("chat_template_kwargs", "extra_body", mode="before")
    @classmethod
    def _read_json(cls, value: Any, info: ValidationInfo) -> str | None:
        """Keep an object as JSON text, which a command can repeat. Python may give a dict."""
        return None if value is None else _object_text(value, cls.flag_of(info.field_name or ""))

    @model_validator(mode="after")
    def _check_said_once(self) -> Self:
        effort, stated = self.reasoning_effort, self.stated()
        if effort and self.thinking and (effort == "none") != (self.thinking == "off"):
            raise SteelyardError(f"--thinking {self.thinking} contradicts an effort of {effort}.")
        extra = stated.get("extra_body", {})
        if "chat_template_kwargs" in extra:
            raise SteelyardError("Give chat_template_kwargs as --chat-template-kwargs.")
        if not isinstance(nested := extra.get("options", {}), dict):
            raise SteelyardError("The field options in --extra-body should be a JSON object.")
        for option in JSON_OPTIONS:
            flag, names = self.flag_of(option), [*stated.get(option, {})]
            for name in filter(_RESERVED.fullmatch, names + [*nested] * (option == "extra_body")):
                raise SteelyardError(f"{flag} may not set {name}, which is the benchmark's to set.")
            for name in names if effort or self.thinking else []:
                if name == "reasoning_effort" or (self.thinking and name in _SWITCHES):
                    raise SteelyardError(
                        f"{flag} sets {name}, and so does --thinking or --reasoning-effort."
                    )
        return self

    def stated(self) -> dict[str, Any]:
        """Give those of these options that were given, with their JSON read."""
        given = {name: value for name in REASONING if (value := getattr(self, name))}
        return {k: json.loads(v) if v.startswith("{") else v for k, v in given.items()}

    @property
    def switches(self) -> dict[str, bool]:
        """The template variables that turn thinking on or off."""
        return dict.fromkeys(_SWITCHES, self.thinking == "on") if self.thinking else {}

    @property
    def variables(self) -> dict[str, Any]:
        """All that the chat template is given."""
        return {name: value for group in self._groups.values() for name, value in group.items()}

    def check_effect(self, render: Callable[[dict[str, Any]], object], model: str) -> None:
        """Refuse an option if the prompt is the same with it, without it and with another value.

        `render` gives the prompt under some variables, or None if that is not known.
        """
        if not self.variables or (prompt := render(self.variables)) is None:
            return
        for label, own in self._groups.items():
            rest = {name: value for name, value in self.variables.items() if name not in own}
            other = {name: _another(value) for name, value in own.items()}
            if prompt == render(rest) and prompt == render(rest | other):
                raise SteelyardError(
                    f"{label} would have no effect: the chat template of {model} does not use it."
                )

    @property
    def _groups(self) -> dict[str, dict[str, Any]]:
        """The template's variables, by the option that gives them."""
        groups: dict[str, dict[str, Any]] = {"--thinking": self.switches} if self.thinking else {}
        if self.reasoning_effort:
            groups["--reasoning-effort"] = {"reasoning_effort": self.reasoning_effort}
        for name, value in self.stated().get("chat_template_kwargs", {}).items():
            groups[f"{quote(name)} in --chat-template-kwargs"] = {name: value}
        return groups


def _another(value: Any) -> Any:
    return not value if isinstance(value, bool) else "high" if value == "low" else "low"


def _object_text(value: Any, flag: str) -> str | None:
    """Check a JSON object, and write it in one way. No message repeats a value: it may be a key."""
    try:
        text = value if isinstance(value, str) else json.dumps(dict(value))
        if len(text) > _LONGEST_JSON:
            raise ValueError(f"it has more than {_LONGEST_JSON:,} characters")
        if not isinstance(parsed := json.loads(text or "{}"), dict):
            raise ValueError("it does not begin with a brace")
        text, secrets = json.dumps(parsed, allow_nan=False), list(_secrets_in(parsed))
    except (TypeError, ValueError, RecursionError) as error:
        raise SteelyardError(
            f"""{flag} should be a JSON object, such as '{{"name": true}}' ({first_line(error)})."""
        ) from None
    for name in secrets:
        raise SteelyardError(
            f"{flag} is saved with the results, so it may not hold {quote(name)}. A server's key "
            "goes in the variable that --key-variable names."
        )
    return text if parsed else None


def _secrets_in(value: Any, name: str = "", depth: int = 0) -> Iterator[str]:
    """Yield the name of each field, at any depth, that its name or text shows to be a secret."""
    if depth > _DEEPEST_JSON:
        raise ValueError(f"it is nested more than {_DEEPEST_JSON} deep")
    if isinstance(value, str):
        if _SECRET_TEXT.search(value) or (_SECRET_NAME.search(name) and not _MARK.fullmatch(value)):
            yield name
    elif isinstance(value, dict | list):
        for inner, member in value.items() if isinstance(value, dict) else product([name], value):
            yield from _secrets_in(member, inner, depth + 1)


def reasoning_texts(settings: Mapping[str, Any]) -> dict[str, str]:
    """Pick the reasoning options out of a run's settings, as the command line gives them."""
    given = {name: settings[name] for name in REASONING if settings.get(name)}
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in given.items()}


def run_title(model: str | None, settings: Mapping[str, Any]) -> str:
    """Name a model with its reasoning options, so that runs which differ in them are kept apart."""
    given = [(name.replace("_", " "), settings.get(name)) for name in REASONING]
    words = [
        f"{name} {value if isinstance(value, str) else json.dumps(value, sort_keys=True)}"
        for name, value in given
        if value
    ]
    return f"{model} ({', '.join(words)})" if words else model or ""


class GenerationOptions(SpendingOptions, ReasoningOptions, EndpointOptions):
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
