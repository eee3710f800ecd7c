"""Chat completions as servers really speak them: what to send, and what an answer means."""

import math
import re
import time
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Self

import httpx
from pydantic import BaseModel, Field, ValidationError

from steelyard.models.generation.requests import Request, Response, digest

MAX_WAIT_SECONDS = 120.0

# In the order of blame, where a complaint names several.
_REFUSABLE = ("max_tokens", "top_k", "top_p", "seed", "temperature")
_REFUSAL = re.compile(
    r"unsupported|not support|unrecogni[sz]ed|unknown|unexpected|not (permitted|allowed|enabled)"
    r"|extra_forbidden|cannot both|must alternate"
)
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|(prompt|input) is too long|maximum model length"
)
_NO_ACCESS = re.compile(
    r"api[ _]key|model_not_found|invalid[ _]model|model\b.*not (found|exist)|server is pinned to"
)


def body(request: Request, model: str, refused: Set[str]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """What to send to a server that has `refused` some fields, and the settings thereby lost."""
    messages, ignored = request.messages, []
    if request.system and "system" in refused:
        messages = request.without_system().messages
        ignored.append("system")
    limit = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
    sampling: dict[str, float] = {"temperature": float(request.temperature)}
    if not request.is_greedy:
        # Under one seed, the samples of all prompts would share their luck.
        seed = (int(digest(request.messages), 16) + int(request.seed)) % 2**31
        sampling |= {"top_p": float(request.top_p), "seed": seed}
        sampling |= {"top_k": int(request.top_k)} if request.top_k else {}
    for name in sorted(refused & sampling.keys()):
        if sampling.pop(name) != 1 or name not in ("temperature", "top_p"):
            ignored.append(name)
    fields = {"model": model, "messages": messages, limit: int(request.max_tokens), **sampling}
    return fields, tuple(ignored)


class _Part(BaseModel):
    type: str = "text"
    text: str | None = None


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None
    model: str | None = None
    system_fingerprint: str | None = None


def completion(answer: httpx.Response, ignored: tuple[str, ...]) -> Response | None:
    """None unless the answer is a finished completion. One without content is."""
    try:
        parsed = _Completion.model_validate(_json(answer))
    except ValidationError:
        return None
    choice, usage = parsed.choices[0], parsed.usage or _Usage()
    if choice.finish_reason in ("error", "abort"):
        return None
    text = choice.message.content or ""
    if isinstance(text, list):
        text = "".join(part.text or "" for part in text if part.type == "text")
    finish = "refusal" if choice.message.refusal and not text else choice.finish_reason or "stop"
    served_by = " ".join(filter(None, (parsed.model, parsed.system_fingerprint))) or None
    text = text.encode(errors="replace").decode()  # half a surrogate pair could not be saved
    return Response(text, finish, usage.prompt_tokens, usage.completion_tokens, ignored, served_by)


@dataclass(frozen=True)
class Complaint:
    """An answer that is no completion."""

    status: int
    message: str
    code: str = ""
    param: str = ""

    @classmethod
    def of(cls, answer: httpx.Response) -> Self:
        error = _json(answer)
        if isinstance(error, dict):
            error = error.get("error") or error.get("detail") or error
        if not isinstance(error, dict):
            plain = "a web page" if is_page(answer) else error or answer.text
            return cls(answer.status_code, str(plain or answer.reason_phrase))
        code, param = f"{error.get('code')} {error.get('type')}", str(error.get("param") or "")
        return cls(answer.status_code, str(error.get("message") or error), code, param)

    @property
    def is_transient(self) -> bool:
        return self.status in (200, 408, 409, 429) or (self.status >= 500 and self.status != 501)

    @property
    def is_too_long(self) -> bool:
        return self.status == 413 or (self.status != 429 and bool(_TOO_LONG.search(self._words)))

    @property
    def is_out_of_credit(self) -> bool:
        return self.status == 402 or "insufficient_quota" in self._words

    @property
    def denies_access(self) -> bool:
        """Whether it is about the key or the model, under a status that does not say so."""
        return self.status == 400 and bool(self.param == "model" or _NO_ACCESS.search(self._words))

    def refused(self, sent: dict[str, Any]) -> str | None:
        """The field of `sent` that the server will not take, whatever the prompt."""
        if self.status not in (400, 422) or not _REFUSAL.search(self._words):
            return None
        names = [name for name in _REFUSABLE if name in sent]
        if self.param in names:
            return self.param
        if len(sent["messages"]) > 1 and re.search(r"\bsystem\b|must alternate", self._words):
            return "system"
        return next((name for name in names if re.search(rf"\b{name}\b", self._words)), None)

    @property
    def _words(self) -> str:
        # FastAPI's complaints go on to quote the request, which names every field.
        return f"{self.code} {self.message[:1000]}".lower().split("'input':")[0]


def is_page(answer: httpx.Response) -> bool:
    return "html" in answer.headers.get("content-type", "")


def wait_asked(headers: httpx.Headers) -> float | None:
    """The seconds that a server wants to be left alone for."""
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


def _json(answer: httpx.Response) -> Any:
    try:
        return answer.json()
    except (ValueError, RecursionError):
        return None
