"""Writing a reply token by token, so that it depends on the request's seed and not on the batch.

Batching changes logits in their last digits. Sampling by the cumulative distribution would magnify
that, since every rare token's interval moves with the sum before it. So this uses the Gumbel-max
trick: the token with the largest probability divided by an exponential draw wins, which rounding
changes only in a near tie. To save draws, it picks a block of the vocabulary first, then a token.
"""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from steelyard.core.errors import SteelyardError
from steelyard.core.hashing import digest
from steelyard.models.generation.backend import Request, Response, Stop
from steelyard.models.generation.prompts import Prompt, Prompter
from steelyard.models.generation.thinking import after_thinking, without_marks
from steelyard.models.layers import wide


def random_stream(request: Request) -> np.random.Generator:
    """Seed a generator by the prompt too, so that different prompts' samples are independent."""
    return np.random.Generator(
        np.random.PCG64(int(digest([request.messages, int(request.seed)]), 16))
    )


def log_distribution(logits: Tensor, request: Request) -> Tensor:
    """Return the log-probabilities [..., vocabulary] after temperature, top-k and top-p."""
    logits = logits.to(wide(logits.dtype))
    scaled = (logits - logits.amax(-1, keepdim=True)) / request.temperature
    if request.top_k is not None and request.top_k < scaled.shape[-1]:
        least = scaled.topk(request.top_k).values[..., -1:]
        scaled = scaled.masked_fill(scaled < least, -torch.inf)
    if request.top_p < 1:
        ordered = scaled.sort(descending=True).values
        n_short = (ordered.softmax(-1).cumsum(-1) < request.top_p).sum(-1, keepdim=True)
        least = ordered.gather(-1, n_short.clamp(max=scaled.shape[-1] - 1))
        scaled = scaled.masked_fill(scaled < least, -torch.inf)
    return scaled.log_softmax(-1)


def draw(logits: Tensor, request: Request, streams: Sequence[np.random.Generator]) -> list[int]:
    """Sample one token for each random stream, from logits [vocabulary]."""
    width = math.isqrt(len(logits) - 1) + 1
    probabilities = log_distribution(logits, request).exp()
    blocks = functional.pad(probabilities, (0, width**2 - len(logits))).view(width, -1).cpu()
    times = -np.log(np.stack([stream.random((2, width)) for stream in streams]))
    block = (blocks.sum(1).numpy() / times[:, 0]).argmax(1)
    return (block * width + (blocks.numpy()[block] / times[:, 1]).argmax(1)).tolist()


@dataclass(eq=False)
class Reply:
    """A reply that is being written.

    It is written in rounds of doubling length, so that a large allowance for thinking takes cache
    memory only if it is used.
    """

    index: int
    request: Request
    prompt: Prompt
    limit: int
    """The most tokens that the request and the context allow."""
    tokens: list[int] = field(default_factory=list)
    answer_token: int = 0
    answer_start: int | None = None
    """Where the thinking ended: `answer_token` counts tokens, and `answer_start` characters."""

    def __post_init__(self) -> None:
        self.is_thinking = self.prompt.opens_thinking
        self.round_end = min(self.limit, 2 * (self.request.answer_tokens or self.limit))

    @cached_property
    def stream(self) -> np.random.Generator:
        return random_stream(self.request)

    @property
    def context(self) -> tuple[int, ...]:
        return (*self.prompt.tokens, *self.tokens)

    @property
    def room(self) -> int:
        """The tokens that are left in this round."""
        return self.round_end - len(self.tokens)

    @property
    def is_full(self) -> bool:
        """Whether the whole reply or its answer has reached its limit."""
        n_answer = 0 if self.is_thinking else len(self.tokens) - self.answer_token
        most = self.request.answer_tokens or self.limit
        return len(self.tokens) >= self.limit or n_answer >= most

    def begin_round(self) -> None:
        """Double the length at which the reply is next interrupted."""
        self.round_end = min(self.limit, 2 * self.round_end)


@dataclass(frozen=True)
class Writer:
    """Chooses each reply's next token, and decides when the reply ends."""

    prompter: Prompter
    end_tokens: Set[int]

    def advance(self, replies: Sequence[Reply], logits: Tensor) -> list[Response | None]:
        """Add a token to replies that share their logits [vocabulary] and sampling settings.

        Returns the response of each reply that ends, and None for one that goes on in this round.
        """
        request = replies[0].request
        top, best = logits.max(0)
        if not top.isfinite():
            raise SteelyardError("The model gives logits that are not finite. Try --dtype float32.")
        if request.is_greedy:
            tokens = [int(best)] * len(replies)
        else:
            tokens = draw(logits, request, [reply.stream for reply in replies])
        texts: dict[int, str] = {}
        verdicts: dict[tuple[int, Stop], bool] = {}

        def text_of(reply: Reply, token: int) -> str:
            if token not in texts:
                ended = token in self.end_tokens
                texts[token] = self.prompter.decode(reply.tokens[:-1] if ended else reply.tokens)
            return texts[token]

        def finish_of(reply: Reply, token: int) -> str | None:
            if token in self.end_tokens:
                return "stop"
            if (stop := reply.request.stop) and not reply.is_thinking:
                if (token, stop) not in verdicts:
                    text = text_of(reply, token)[reply.answer_start :]
                    # A character of several tokens may be half written.
                    verdicts[token, stop] = not text.endswith("\ufffd") and stop.is_decided(text)
                if verdicts[token, stop]:
                    return "decided"
            return "length" if reply.is_full or not reply.room else None

        responses: list[Response | None] = []
        for reply, token in zip(replies, tokens, strict=True):
            reply.tokens.append(token)
            if mark := self.prompter.new_mark(reply.tokens):
                closes, rest = mark
                reply.is_thinking, reply.answer_token = not closes, len(reply.tokens)
                if self.prompter.is_made_to_think or reply.prompt.opens_thinking:
                    reply.answer_start = len(text_of(reply, token).removesuffix(rest))
            finish = finish_of(reply, token)
            responses.append(
                self._response(reply, text_of(reply, token), finish) if finish else None
            )
        return responses

    def _response(self, reply: Reply, text: str, finish: str) -> Response:
        start = len(text) if reply.is_thinking else reply.answer_start
        counts = len(reply.prompt.tokens), len(reply.tokens)
        n_thinking = len(reply.tokens) if reply.is_thinking else reply.answer_token
        response = Response(
            text, finish, *counts, reply.prompt.ignored, None, start, thinking_tokens=n_thinking
        )
        if start is None:
            return response
        # Without its special tokens, a channel's name runs into the thinking.
        tokens = [token for token in reply.tokens[:n_thinking] if token not in self.end_tokens]
        whole = self.prompter.tokenizer.decode(tokens)
        begun = "" if reply.is_thinking else after_thinking(whole)  # a mark may end within a token
        thought = without_marks(whole.removesuffix(begun))
        return response if thought == response.thinking else replace(response, reasoning=thought)
