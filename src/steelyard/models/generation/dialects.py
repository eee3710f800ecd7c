"""Where llama.cpp, vLLM and Ollama depart from OpenAI's API, and how to tell which one answers.

Each of them passes over fields that it does not know and has filters of its own, so a reply alone
does not show what was applied. The first reply names the server, and is then asked for again.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import httpx

from steelyard.core.errors import SteelyardError, quote
from steelyard.models.generation import wire
from steelyard.models.generation.backend import Request, Response
from steelyard.models.options import ReasoningOptions

ROUTE = "/chat/completions"

Fields = dict[str, Any]
Trial = tuple[Request, Callable[[int], bool]]
"""A request, and a test of the number of tokens that the server reports for its prompt."""

_EFFORT, _VARIABLES = "reasoning_effort", "chat_template_kwargs"
_NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
_FIRST_OLLAMA = (0, 12, 6)  # that can be told not to cut
_PADDING, _LARGEST_BLOCK = 16, 1024  # tokens


def spellings(options: ReasoningOptions) -> list[Fields]:
    """List the sets of fields that say what the options do, in the order in which to try them."""
    effort, own = options.reasoning_effort, options.stated().get(_VARIABLES)
    switched = options.switches | (own or {})
    ways: dict[str | None, list[tuple[str | None, Fields | None]]] = {
        None: [(effort, own)],
        "off": [("none", switched), ("none", own), (None, switched)],
        "on": [(effort, switched), (effort or "medium", own)],
    }
    extra = options.stated().get("extra_body", {})
    return [
        {name: value for name, value in zip((_EFFORT, _VARIABLES), way, strict=True) if value}
        | extra
        for way in ways[options.thinking]
    ]


@dataclass(frozen=True)
class Dialect:
    """OpenAI's API, as any server speaks it."""

    address: httpx.URL
    version: str | None = None

    unheard: ClassVar[tuple[str, ...]] = ()
    """The settings that cannot reach the model, though the server does not refuse them."""

    @property
    def url(self) -> httpx.URL:
        return self.address.copy_with(path=self.address.path.rstrip("/") + ROUTE)

    def body(self, fields: Fields, spelled: Fields) -> Fields:
        """Return the JSON to send, from a request's fields and those of the user's options."""
        return fields | spelled

    def translated(self, answer: httpx.Response) -> httpx.Response:
        """Return the server's answer in OpenAI's layout."""
        return answer

    def render(self, client: httpx.Client, fields: Fields, variables: Fields) -> Any:
        """Return the prompt that the chat template makes; None if the server does not show it."""
        return None

    def is_suspect(self, request: Request, response: Response, read_whole: Counter[str]) -> bool:
        """Tell whether the prompt may have been cut, given the largest that was read whole.

        The count of a cut prompt is low for its text, or is the round size of a context.
        """
        count, size = response.prompt_tokens or 0, request.n_characters
        is_low = count >= 250 and size > 6 * count
        is_round = count > 1000 and (count + 4) % 1024 <= 8
        return (is_low or is_round) and not Counter(tokens=count, characters=size) <= read_whole

    def trials(self, request: Request, response: Response) -> list[Trial]:
        """List the trials that all succeed only if the prompt was cut."""
        count = response.prompt_tokens
        return [
            (_padded(request, _PADDING), lambda n: n == count),
            # Some servers give every prompt the same count, and some count in blocks.
            (Request("Say OK.", max_tokens=1), lambda n: n != count),
            (_padded(request, _LARGEST_BLOCK), lambda n: n == count),
        ]

    def recognised(
        self, client: httpx.Client, answer: httpx.Response, model: str, *, is_strict: bool
    ) -> "Dialect | None":
        """Return the dialect that a completion shows, unless this one is already known."""
        if type(self) is not Dialect:
            return None
        body = wire.object_in(answer)
        if body.get("system_fingerprint") == "fp_ollama":
            version = str(self._own(client, "/api/version").get("version"))
            is_new = tuple(map(int, re.findall(r"\d{1,4}", version))) >= _FIRST_OLLAMA
            nothing = {"model": model, "messages": [], "stream": False}  # it only loads the model
            if is_new and "message" in self._own(client, "/api/chat", nothing):
                return Ollama(self.address, version)
            return IndirectOllama(self.address)
        if is_strict:
            return None
        if "predicted_n" in str(body.get("timings")):
            return LlamaCpp(self.address)
        return Vllm(self.address) if "prompt_logprobs" in body else None

    def _beside(self, route: str) -> httpx.URL:
        return self.address.copy_with(
            path=self.address.path.rstrip("/").removesuffix("/v1") + route
        )

    def _own(self, client: httpx.Client, route: str, body: Fields | None = None) -> Fields:
        """Ask one of the server's own routes, which a gateway may not pass on."""
        try:
            answer = client.request("POST" if body else "GET", self._beside(route), json=body)
        except (httpx.RequestError, UnicodeError):
            return {}
        return wire.object_in(answer) if answer.is_success else {}


class Vllm(Dialect):
    """vLLM, which fills in what a request leaves out from the checkpoint."""

    def body(self, fields: Fields, spelled: Fields) -> Fields:
        return fields | _NO_PENALTIES | spelled

    def render(self, client: httpx.Client, fields: Fields, variables: Fields) -> Any:
        asked = {"model": fields["model"], "messages": fields["messages"], _VARIABLES: variables}
        return self._own(client, "/tokenize", asked).get("tokens")


class LlamaCpp(Dialect):
    """llama-server, whose flags and GGUF file may turn on any of its samplers."""

    # It would apply the temperature last, and so cut top-p from another distribution.
    _ORDER = "penalties dry temperature top_n_sigma top_k typ_p top_p min_p xtc"
    _NEUTRAL: ClassVar[Fields] = _NO_PENALTIES | {
        "samplers": _ORDER.split(),
        "dry_multiplier": 0.0,
        "dynatemp_range": 0.0,
        "mirostat": 0,
        "top_n_sigma": -1.0,
        "typical_p": 1.0,
        "xtc_probability": 0.0,
    }

    def body(self, fields: Fields, spelled: Fields) -> Fields:
        body = fields | self._NEUTRAL | _with_repeat_penalty(spelled)
        variables = spelled.get(_VARIABLES, {})
        if _EFFORT in spelled and variables.get("enable_thinking") is not False:
            body[_VARIABLES] = variables | {_EFFORT: spelled[_EFFORT]}  # many builds read only this
        return body

    def render(self, client: httpx.Client, fields: Fields, variables: Fields) -> Any:
        return self._own(client, "/apply-template", fields | {_VARIABLES: variables}).get("prompt")


class Ollama(Dialect):
    """Ollama's own API. Its OpenAI route cuts prompts, and takes neither top-k nor penalties."""

    _OPTIONS = ("temperature", "top_p", "top_k", "seed", "min_p", "repeat_penalty", "stop")
    _OWN_FIELDS = ("options", "format", "keep_alive")

    @property
    def url(self) -> httpx.URL:
        return self._beside("/api/chat")

    def body(self, fields: Fields, spelled: Fields) -> Fields:
        spelled, names = _with_repeat_penalty(spelled), (*self._OPTIONS, *_NO_PENALTIES)
        advice = 'Its own settings go under "options", as in {"options": {"num_ctx": 32768}}.'
        _refuse_unheard(spelled, {*names, *self._OWN_FIELDS, _EFFORT, _VARIABLES}, advice)
        given = _NO_PENALTIES | fields | spelled
        options = {name: given[name] for name in names if name in given}
        options["num_predict"] = given.get(wire.LIMIT_NAME) or given[wire.OTHER_LIMIT_NAME]
        options["top_k"] = max(options.get("top_k", 0), 0)
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]
        think = spelled.get(_EFFORT, spelled.get(_VARIABLES, {}).get("enable_thinking"))
        return {
            **{
                name: given[name]
                for name in ("model", "messages", *self._OWN_FIELDS)
                if name in given
            },
            "options": options | spelled.get("options", {}),
            "think": False if think == "none" else think,
            "stream": False,
            "truncate": False,
            "shift": False,
        }

    def translated(self, answer: httpx.Response) -> httpx.Response:
        body = wire.object_in(answer)
        if not (answer.is_success and isinstance(message := body.get("message"), dict)):
            return answer
        choice = {
            "message": {"content": message.get("content"), "reasoning": message.get("thinking")},
            # It gives no reason when it breaks off a reply that repeats one token.
            "finish_reason": body.get("done_reason") or "length",
        }
        counts = body.get("prompt_eval_count"), body.get("eval_count")
        completion = {
            "choices": [choice],
            "usage": dict(zip(("prompt_tokens", "completion_tokens"), counts, strict=True)),
            "model": body.get("model"),
            "system_fingerprint": f"ollama-{self.version}",
        }
        return httpx.Response(200, content=json.dumps(completion))

    def render(self, client: httpx.Client, fields: Fields, variables: Fields) -> Any:
        spelled = {_VARIABLES: variables} | {k: v for k, v in variables.items() if k == _EFFORT}
        asked = self.body(fields | {wire.LIMIT_NAME: 1}, spelled) | {"_debug_render_only": True}
        # It refuses to tell a model to think if that model never does.
        shown = self._own(client, "/api/chat", asked)
        return (shown or self._own(client, "/api/chat", asked | {"think": None})).get("_debug_info")

    def is_suspect(self, request: Request, response: Response, read_whole: Counter[str]) -> bool:
        return False


class IndirectOllama(Dialect):
    """An Ollama that is old, or behind a gateway, so that only its OpenAI route can be used."""

    unheard = ("top_k", "repeat_penalty")

    def body(self, fields: Fields, spelled: Fields) -> Fields:
        heard = {_EFFORT, _VARIABLES, "reasoning", "response_format", "stop", *_NO_PENALTIES}
        _refuse_unheard(spelled, heard, "Only its own API takes that, from version 0.12.6 on.")
        return fields | _NO_PENALTIES | spelled

    def render(self, client: httpx.Client, fields: Fields, variables: Fields) -> Any:
        # All that can reach its template is whether, and how hard, to think.
        is_switched = {"thinking", "enable_thinking"} <= variables.keys()
        return [variables.get(_EFFORT), is_switched]

    def is_suspect(self, request: Request, response: Response, read_whole: Counter[str]) -> bool:
        return True

    def trials(self, request: Request, response: Response) -> list[Trial]:
        # A reply that outgrows the context pushes the prompt out too, so there must be room for it.
        count, written = response.prompt_tokens or 0, response.new_tokens or 0
        return [(_padded(request, _PADDING + written), lambda n: n <= count + written)]


def _refuse_unheard(spelled: Fields, heard: set[str], advice: str) -> None:
    for name in sorted(spelled.keys() - heard):
        raise SteelyardError(f"Ollama would pass over {quote(name)} in --extra-body. {advice}")


def _padded(request: Request, n_tokens: int) -> Request:
    """Lengthen the first user message, which is the first that a server would drop."""
    (user, reply), *later = (*request.turns, (request.prompt, ""))
    *turns, (prompt, _) = [(user + " the" * n_tokens, reply), *later]
    return replace(request, prompt=prompt, turns=tuple(turns), max_tokens=1)


def _with_repeat_penalty(spelled: Mapping[str, Any]) -> Fields:
    """Rename vLLM's penalty, since llama.cpp and Ollama know it by another name."""
    return {"repeat_penalty" if k == "repetition_penalty" else k: v for k, v in spelled.items()}
