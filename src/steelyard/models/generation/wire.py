"""The chat completions format as real servers use it: what to send, and how to read the answer."""

import math
import re
import time
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Self

import httpx
from pydantic import BaseModel, Field, ValidationError

from steelyard.core.hashing import digest
from steelyard.models.generation.backend import Request, Response

MAX_WAIT_SECONDS = 120.0
LIMIT_NAME = "max_tokens"
OTHER_LIMIT_NAME = "max_completion_tokens"

_NO_TOP_K = (-1, 0)  # every vLLM takes the first, and some servers only the second
# vLLM and llama.cpp would fill these in from the checkpoint or from their own defaults.
_NO_PENALTY = {"repetition_penalty": 1.0, "repeat_penalty": 1.0}
_LENGTH = ("length", "max_tokens", "max_output_tokens", "max_completion_tokens", "model_length")
_MOST_NUMBERS = 8

_RAN_OUT = re.compile(r"could not finish the message|output limit was reached")
_TOO_LONG = re.compile(
    r"context[ _](length|size|window|limit)|(prompt|input) is too long|maximum model length"
    r"|max_model_len|input token count|`inputs` tokens"
)
_NO_ACCESS = re.compile(
    r"api[ _]key|model_not_found|invalid[ _]model|model\b.*not (found|exist)|server is pinned to"
)


def settings(request: Request) -> list[str]:
    """List the settings of a request that a server might refuse, the most important first.

    A server may take a field at one value and not at another, so most are named with their value.
    """
    fields = [_setting(name, value) for name, value in _sampling(request)]
    return [fields[0], *["system"] * bool(request.system), *fields[1:], LIMIT_NAME]


def body(request: Request, model: str, refused: Set[str]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the JSON to send without the `refused` settings, and the settings thereby lost."""
    messages, ignored = request.messages, []
    if request.system and "system" in refused:
        messages = request.without_system().messages
        ignored.append("system")
    limit = OTHER_LIMIT_NAME if LIMIT_NAME in refused else LIMIT_NAME
    fields = {"model": model, "messages": messages, limit: int(request.max_tokens)}
    for name, value in _sampling(request):
        if _setting(name, value) not in refused:
            fields.setdefault(name, value)
        elif not _is_neutral(name, value):
            ignored.append(name)
    return fields, tuple(ignored)


def _sampling(request: Request) -> list[tuple[str, float]]:
    """List the sampling fields. A field's second value is sent if its first is refused."""
    sampling = [("temperature", float(request.temperature))]
    if not request.is_greedy:
        # Under one seed, the samples of all prompts would share their luck.
        seed = (int(digest(request.messages), 16) + int(request.seed)) % 2**31
        top_k = [int(request.top_k)] if request.top_k else _NO_TOP_K
        sampling += [("top_p", float(request.top_p)), ("seed", seed)]
        sampling += [*(("top_k", k) for k in top_k), ("min_p", 0.0)]
    return [*sampling, *_NO_PENALTY.items()]


def _setting(name: str, value: float) -> str:
    return name if name == "seed" else f"{name}={value}"


def _is_neutral(name: str, value: float) -> bool:
    """Whether a field is sent only to keep the server from applying its own default."""
    unasked = [("top_p", 1), ("min_p", 0), *(("top_k", k) for k in _NO_TOP_K)]
    return (name, value) in unasked or name in _NO_PENALTY


class _ContentPart(BaseModel):
    type: str = "text"
    text: str | None = None
    thinking: Any = None


class _ChatMessage(BaseModel):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None

    @property
    def thoughts(self) -> list[Any]:
        """The thinking that is sent beside the text. vLLM may send the same under both names."""
        parts = self.content if isinstance(self.content, list) else []
        apart = self.reasoning_content or self.reasoning
        within = [p.thinking or p.text for p in parts if p.type in ("thinking", "reasoning")]
        return [apart] if apart else within


class _CompletionChoice(BaseModel):
    message: _ChatMessage | None = None
    finish_reason: str | None = None


class _TokenDetails(BaseModel):
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None
    reasoning_tokens: int | None = None

    def model_post_init(self, context: Any) -> None:
        # What is in the total alone is thinking, unless it is the cached part of the prompt.
        cached = self.prompt_tokens_details and self.prompt_tokens_details.cached_tokens
        if cached and cached == self._in_total_alone:
            self.prompt_tokens = (self.prompt_tokens or 0) + cached

    @property
    def thinking_tokens(self) -> int | None:
        details = self.completion_tokens_details or _TokenDetails()
        return details.reasoning_tokens or self.reasoning_tokens or self._in_total_alone or None

    @property
    def new_tokens(self) -> int | None:
        """All that the model wrote. Some servers leave the thinking out of `completion_tokens`."""
        counted, thought = self.completion_tokens or 0, self.thinking_tokens or 0
        left_out = self._in_total_alone or (thought if thought > counted else 0)
        return counted + left_out if left_out else self.completion_tokens

    @property
    def _in_total_alone(self) -> int:
        if not (self.prompt_tokens and self.total_tokens):
            return 0
        return max(self.total_tokens - self.prompt_tokens - (self.completion_tokens or 0), 0)


class _Completion(BaseModel):
    choices: list[_CompletionChoice] = Field(min_length=1)
    usage: _Usage | None = None
    model: str | None = None
    system_fingerprint: str | None = None


def completion(answer: httpx.Response, limit: int, ignored: tuple[str, ...]) -> Response | None:
    """Read a reply that ended or ran out of tokens, even with no text; otherwise None."""
    if answer.status_code != 200:
        ran_out = ServerError.of(answer).ran_out
        return Response("", "length", ignored=ignored) if ran_out else None
    try:
        parsed = _Completion.model_validate(_json(answer))
    except ValidationError:
        return None
    choice, usage = parsed.choices[0], parsed.usage or _Usage()
    finish, message = (choice.finish_reason or "").lower(), choice.message or _ChatMessage()
    if finish in ("error", "abort") or not (finish or choice.message):
        return None
    text = message.content or ""
    thought = bool(message.thoughts or usage.thinking_tokens)
    if isinstance(text, list):
        text = "".join(part.text or "" for part in text if part.type == "text")
    # Some servers say `stop` whatever ended the reply.
    is_full = usage.completion_tokens == limit if text else (usage.completion_tokens or 0) >= limit
    if message.refusal and not text:
        finish = "refusal"
    elif finish in _LENGTH or is_full:
        finish = "length"
    return Response(
        _text_in(text),
        finish or "stop",
        usage.prompt_tokens,
        usage.new_tokens,
        ignored,
        served_by=" ".join(filter(None, (parsed.model, parsed.system_fingerprint))) or None,
        answer_start=0 if thought else None,
        reasoning=_text_in(message.thoughts) or None,
        thinking_tokens=usage.thinking_tokens
        or (usage.new_tokens if thought and not text else None),
    )


def _text_in(value: Any) -> str:
    """Read a text that may come in parts. Half a surrogate pair could not be saved."""
    if isinstance(value, list):
        return "".join(map(_text_in, value))
    if isinstance(value, dict):
        return _text_in(value.get("text") or value.get("content"))
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""


@dataclass(frozen=True)
class ServerError:
    """An HTTP answer that holds no completion, and what its wording says about the cause."""

    status: int
    message: str
    code: str = ""
    param: str = ""

    @classmethod
    def of(cls, answer: httpx.Response) -> Self:
        """Read the error from any of the layouts that servers use."""
        error = _json(answer)
        if isinstance(error, list) and error:  # Gemini's
            error = error[0]
        if isinstance(error, dict):
            error = error.get("error") or error.get("detail") or error
        if not isinstance(error, dict):
            plain = "a web page" if is_page(answer) else error or answer.text
            return cls(answer.status_code, str(plain or answer.reason_phrase))
        code, param = f"{error.get('code')} {error.get('type')}", str(error.get("param") or "")
        return cls(answer.status_code, str(error.get("message") or error), code, param)

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (200, 408, 409, 429) or (self.status >= 500 and self.status != 501)

    @property
    def ran_out(self) -> bool:
        """Whether this is OpenAI's error for a reply that reached its limit before any text."""
        return self.status != 429 and bool(_RAN_OUT.search(self._words))

    @property
    def is_crowded(self) -> bool:
        """Whether llama-server dropped requests that fit its context alone, but not together."""
        return self.status == 500 and "context size has been exceeded" in self._words

    @property
    def is_too_long(self) -> bool:
        is_busy = self.status == 429 or self.is_crowded
        return self.status == 413 or (not is_busy and bool(_TOO_LONG.search(self._words)))

    @property
    def is_out_of_credit(self) -> bool:
        return self.status == 402 or "insufficient_quota" in self._words

    @property
    def denies_access(self) -> bool:
        """Whether it is about the key or the model, though its status does not say so."""
        return self.status == 400 and bool(self.param == "model" or _NO_ACCESS.search(self._words))

    @property
    def may_blame_settings(self) -> bool:
        """Whether a setting may be the cause. A gateway passes refusals on under any status."""
        is_busy = self.status in (408, 409, 429) or self.status > 502 or self.is_crowded
        return not (is_busy or self.is_too_long or "content_filter" in self.code)

    @property
    def names_limit(self) -> bool:
        names_tokens = "token" in self.param + self._words
        return self.is_too_long or (self.status in (400, 422) and names_tokens)

    def names_sampling(self, fields: Mapping[str, Any]) -> bool:
        """Tell whether it mentions a field that was sent. `seed` also occurs in models' names."""
        others = ("model", "messages", "seed", LIMIT_NAME, OTHER_LIMIT_NAME)
        return any(name in self._words for name in fields if name not in others)

    @property
    def numbers(self) -> set[int]:
        """The numbers in the message, such as the lengths of the context and the prompt."""
        found = re.findall(r"\b\d{1,9}\b", re.sub(r"(?<=\d),(?=\d{3})", "", self._words))
        return set(map(int, found[:_MOST_NUMBERS]))

    @property
    def _words(self) -> str:
        # FastAPI's errors go on to quote the request, which names every field.
        return f"{self.code} {self.message[:1000]}".lower().split("'input':")[0]


def is_page(answer: httpx.Response) -> bool:
    """Tell whether the answer is a web page, which suggests a wrong address."""
    return "html" in answer.headers.get("content-type", "")


def wait_asked(headers: httpx.Headers) -> float | None:
    """Return the seconds that the server asks us to wait, up to a limit; None if it names none."""
    readings = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for read in readings:
        with suppress(KeyError, ValueError, OverflowError):
            if not math.isnan(seconds := read()):
                return min(max(seconds, 0), MAX_WAIT_SECONDS)
    return None


def object_in(answer: httpx.Response) -> dict[str, Any]:
    """Return the JSON object of an answer, or an empty one."""
    return parsed if isinstance(parsed := _json(answer), dict) else {}


def _json(answer: httpx.Response) -> Any:
    try:
        return answer.json()
    except (ValueError, RecursionError):
        return None
