"""Writing a reply token by token, so that it depends on the request's seed and not on the batch.

Batching changes logits in their last digits. Sampling by the cumulative distribution would magnify
that, since every rare token's interval moves with the sum before it. So this uses the Gumbel-max
trick: the token with the largest probability divided by an exponential draw wins, which rounding
changes only in a near tie. To save draws, it picks a block of the vocabulary first, then a token.
"""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from steelyard.core.errors import SteelyardError
from steelyard.core.hashing import digest
from steelyard.models.generation.backend import Request, Response, Stop
from steelyard.models.generation.prompts import Prompt, Prompter
from steelyard.models.generation.step import sent
from steelyard.models.generation.thinking import after_thinking, without_marks
from steelyard.models.layers import wide

_NOT_FINITE = -1  # in place of a token; it is an error only if a reply takes it
_CPU_ROWS = 8  # sampled at once, so that their logits stay in the processor's cache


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
        if scaled.is_cpu:  # NumPy sorts many times faster
            ordered = torch.from_numpy(np.sort(scaled.numpy())).flip(-1)
        else:
            ordered = scaled.sort(descending=True).values
        n_short = (ordered.softmax(-1).cumsum(-1) < request.top_p).sum(-1, keepdim=True)
        least = ordered.gather(-1, n_short.clamp(max=scaled.shape[-1] - 1))
        scaled = scaled.masked_fill(scaled < least, -torch.inf)
    return scaled.log_softmax(-1)


def draw(logits: Tensor, request: Request, rows: Tensor, times: Tensor) -> Tensor:
    """Sample a token from each of these `rows` of logits [rows, vocabulary].

    `times` are the exponential draws for each sample's block and its token, [samples, 2, width].
    """
    width = times.shape[-1]
    probabilities = log_distribution(logits, request).exp_()
    blocks = functional.pad(probabilities, (0, width**2 - logits.shape[1])).unflatten(
        1, (width, -1)
    )
    block = (blocks.sum(-1)[rows] / times[:, 0]).argmax(1)
    return block * width + (blocks[rows, block] / times[:, 1]).argmax(1)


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
        self._times: dict[int, NDArray[np.float32]] = {}

    @cached_property
    def stream(self) -> np.random.Generator:
        return random_stream(self.request)

    def times(self, width: int) -> NDArray[np.float32]:
        """Return the draws for the next token. A step that is run again gets the same ones."""
        if (n := len(self.tokens)) not in self._times:
            self._times = {n: -np.log(self.stream.random((2, width))).astype(np.float32)}
        return self._times[n]

    @property
    def sampling(self) -> tuple[float, float, int | None] | None:
        """The settings under which its tokens are drawn, or None if it is greedy."""
        request = self.request
        return None if request.is_greedy else (request.temperature, request.top_p, request.top_k)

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


def choose(logits: Tensor, readers: Sequence[Sequence[Reply]]) -> list[list[int]]:
    """Choose a next token for the replies that read each row of logits [rows, vocabulary].

    A row's readers share their sampling settings. An accelerator is waited for only once.
    """
    alike: dict[object, list[int]] = {}
    for row, replies in enumerate(readers):
        if replies:
            alike.setdefault(replies[0].sampling, []).append(row)
    width = math.isqrt(logits.shape[1] - 1) + 1
    size = _CPU_ROWS if logits.is_cpu else len(logits)
    batches = [rows[i : i + size] for rows in alike.values() for i in range(0, len(rows), size)]
    on_device = partial(sent, device=logits.device)
    found = []
    for rows in batches:
        own = logits.index_select(0, on_device(np.array(rows)))
        places = on_device(np.repeat(np.arange(len(rows)), [len(readers[row]) for row in rows]))
        if (request := readers[rows[0]][0].request).is_greedy:
            top, best = own.max(1)
            tokens = best[places]
        else:
            times = [reply.times(width) for row in rows for reply in readers[row]]
            top, tokens = own.amax(1), draw(own, request, places, on_device(np.stack(times)))
        found.append(tokens.where(top.isfinite()[places], _NOT_FINITE))
    in_turn = iter(torch.cat(found).tolist() if found else [])
    chosen = {row: list(islice(in_turn, len(readers[row]))) for rows in batches for row in rows}
    return [chosen.get(row, []) for row in range(len(readers))]


@dataclass(frozen=True)
class Writer:
    """Adds tokens to replies, and decides when a reply ends."""

    prompter: Prompter
    end_tokens: Set[int]

    def advance(self, replies: Sequence[Reply], logits: Tensor) -> list[Response | None]:
        """Choose a token for replies that share their logits [vocabulary], and `add` it."""
        return self.add(replies, choose(logits[None], [replies])[0])

    def add(self, replies: Sequence[Reply], tokens: Sequence[int]) -> list[Response | None]:
        """Add a token to each of some replies that are the same so far.

        Returns the response of each reply that ends, and None for one that goes on in this round.
        """
        if _NOT_FINITE in tokens:
            raise SteelyardError("The model gives logits that are not finite. Try --dtype float32.")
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
