"""Counting the tokens that a run uses and what they cost, and keeping it within a budget."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NotRequired, Self, cast

from typing_extensions import TypedDict

from steelyard.core.errors import SteelyardError, count
from steelyard.core.view import Grid
from steelyard.models.generation.backend import Outcome, Request, Response, with_unmarked_thinking
from steelyard.models.options import SpendingOptions

_CHARACTERS_PER_TOKEN = 4
_HIGHEST_PRICE = 10**12
_RAMP = 8  # under a budget, a batch is at most this many times the replies that have arrived


class RunStoppedError(SteelyardError):
    """A run stopped at its budget, or because its first replies were useless. It can resume."""


class Tokens(TypedDict):
    """The tokens of some replies, and their cost if prices were given."""

    replies: int
    prompt_tokens: int
    answer_tokens: int
    thinking_tokens: int
    uncounted: int
    """The replies that came without token counts, and whose tokens are estimated."""
    unsplit: int
    """The replies whose count did not tell thinking from answer, so that the split is estimated."""
    cost: NotRequired[float]


class Usage(Tokens):
    """The tokens of a whole run. For a dry run, they are the most that the rest could take."""

    stored: NotRequired[Tokens]
    """For a dry run, what the stored replies took."""
    with_thinking: NotRequired[Tokens]
    """For a dry run, the most that asking again with room for thinking could add."""


@dataclass(frozen=True)
class Prices:
    """The prices of a million tokens."""

    prompt: float
    output: float

    def __post_init__(self) -> None:
        if not all(0 <= price <= _HIGHEST_PRICE for price in (self.prompt, self.output)):
            raise SteelyardError(f"A price must be from 0 to {_HIGHEST_PRICE:,}.")

    @classmethod
    def of(cls, options: SpendingOptions) -> Self | None:
        """Take the prices from a command's options, if it has both."""
        if options.input_price is None or options.output_price is None:
            return None
        return cls(options.input_price, options.output_price)

    def cost(self, counts: Counter[str]) -> float:
        """Give the cost of the tokens that `tokens_of` counted."""
        output = counts["answer_tokens"] + counts["thinking_tokens"]
        return (counts["prompt_tokens"] * self.prompt + output * self.output) / 1e6


def with_room(request: Request, thinking_tokens: int) -> Request:
    """Make the request that asks a second time, with room for thinking beside the answer."""
    limit = request.max_tokens
    return replace(request, max_tokens=limit + thinking_tokens, answer_tokens=limit)


def guess_tokens(request: Request) -> int:
    """Estimate the tokens of a prompt without a tokenizer."""
    return -(-request.n_characters // _CHARACTERS_PER_TOKEN)


def _guess(text: str) -> int:
    return -(-len(text) // _CHARACTERS_PER_TOKEN)


def tokens_of(request: Request, response: Response) -> Counter[str]:
    """Count one reply in the fields of `Tokens`, estimating whatever its back end did not count."""
    prompt, new, thinking = response.prompt_tokens, response.new_tokens, response.thinking_tokens
    # Some servers fill in zeros where they have not counted.
    has_prompt, has_new = (prompt or 0) > 0, (new or 0) > 0 or (new == 0 and not response.text)
    if new is None or not has_new:
        written = _guess(response.text) + (thinking or _guess(response.reasoning or ""))
        new = request.max_tokens if response.finish == "length" else written
    is_unsplit = thinking is None and response.shows_thinking
    if is_unsplit and (thought := response.thinking):
        thinking = round(new * len(thought) / (len(thought) + len(response.answer)))
    elif is_unsplit:
        thinking = new - _guess(response.answer)
    thinking = min(max(thinking or 0, 0), new)
    return Counter(
        replies=1,
        prompt_tokens=prompt if prompt and has_prompt else guess_tokens(request),
        answer_tokens=new - thinking,
        thinking_tokens=thinking,
        uncounted=int(not (has_prompt and has_new)),
        unsplit=int(is_unsplit),
    )


def paid_for(
    requests: Iterable[Request], stored: Mapping[str, Response], thinking_tokens: int | None
) -> Iterator[tuple[Request, Response]]:
    """Find the stored replies to a run's requests: equal ones once, and any second asking too."""
    for key, request in {request.key: request for request in requests}.items():
        if first := stored.get(key):
            yield request, first
            # Even a finished sample is asked again if the server ignores seeds.
            if thinking_tokens and (first.is_cut_off or not request.is_greedy):
                roomy = with_room(request, thinking_tokens)
                if again := stored.get(roomy.key):
                    yield roomy, again


def usage_of(
    requests: Iterable[Request],
    stored: Mapping[str, Response],
    thinking_tokens: int | None,
    prices: Prices | None,
) -> Usage:
    """Total what the stored replies to a run's requests took."""
    counts: Counter[str] = Counter()
    paid = list(paid_for(requests, stored, thinking_tokens))
    replies = with_unmarked_thinking([response for _, response in paid])
    for (request, _), reply in zip(paid, replies, strict=True):
        counts.update(tokens_of(request, cast(Response, reply)))
    return totals(counts, prices)


def totals(counts: Counter[str], prices: Prices | None) -> Usage:
    """Put counts in the form that a Result stores."""
    fields = {name: counts[name] for name in Tokens.__annotations__ if name != "cost"}
    return cast(Usage, fields | ({"cost": prices.cost(counts)} if prices else {}))


class Meter:
    """Counts replies as they arrive, and lets requests go only while the budget lasts.

    The budget is the whole run's, so stored replies count too, and a retry cannot spend it again.
    """

    def __init__(self, options: SpendingOptions, thinking_tokens: int | None) -> None:
        self._room = thinking_tokens or 0
        self.prices, self._budget = Prices.of(options), options.budget
        self.this_command: Counter[str] = Counter()
        self.keys: set[str] = set()
        """The keys of the requests that this command got replies to."""
        self._earlier: Counter[str] = Counter()
        self._dearest = 0.0

    def start_from(self, stored: Iterable[tuple[Request, Response]]) -> None:
        """Count the replies that earlier commands paid for, in place of any counted so far."""
        self._earlier = Counter()
        for request, response in stored:
            self._earlier.update(tokens_of(request, response))

    def add(self, key: str, request: Request, response: Response) -> None:
        """Count a reply that has just arrived."""
        self.keys.add(key)
        self.this_command.update(counts := tokens_of(request, response))
        if self.prices:
            self._dearest = max(self._dearest, self.prices.cost(counts))

    def batches(
        self, requests: Mapping[str, Request], found: Mapping[str, Outcome]
    ) -> Iterator[Mapping[str, Request]]:
        """Split requests into batches that the budget covers even if each reply fills its limit.

        The last batches hold one request each, so only one reply can pass the budget, and none is
        under way when this raises. The first are small, to learn what the server really counts.
        Replies that were cut off while thinking are asked again next, so that the budget buys
        answers. `found` must hold a batch's outcomes when the next is drawn.
        """
        if self._budget is None or self.prices is None:
            yield requests
            return
        waiting, n_sent, room = deque(requests.items()), 0, self._room_for(found.values())
        while waiting:
            left = self._budget - self.prices.cost(self._earlier + self.this_command)
            if left <= 0:
                raise RunStoppedError(self._spent(self._budget, self.prices))
            most = max(_RAMP * max(self.this_command["replies"], n_sent), 1)
            batch: dict[str, Request] = {}
            while waiting and len(batch) < most:
                left -= max(self.prices.cost(_at_most(waiting[0][1], room)), self._dearest)
                if batch and left < 0:
                    break
                batch.update([waiting.popleft()])
            n_sent += len(batch)
            yield batch
            room = room or self._room_for(found[key] for key in batch)
            for key, request in batch.items():
                is_cut_off = isinstance(reply := found[key], Response) and reply.is_cut_off
                if room and is_cut_off and not request.answer_tokens:
                    again = with_room(request, room)
                    waiting.extendleft([] if again.key in found else [(again.key, again)])

    def _room_for(self, outcomes: Iterable[Outcome]) -> int:
        return self._room * any(isinstance(o, Response) and o.shows_thinking for o in outcomes)

    def _spent(self, budget: float, prices: Prices) -> str:
        counts = self._earlier + self.this_command
        estimated = " Replies without token counts are estimated." * bool(counts["uncounted"])
        return (
            f"Stopped at the budget of {money(budget)}, before the run was finished. Its "
            f"{counts['replies']:,} replies have cost {money(prices.cost(counts))}, of which this "
            f"command spent {money(prices.cost(self.this_command))}.{estimated} They are stored: "
            "to go on, give the same command a larger --budget."
        )


def _at_most(request: Request, room: int) -> Counter[str]:
    """Bound a reply's tokens, and those of a second asking. No token is shorter than a byte."""
    size = sum(len(m["content"].encode(errors="replace")) for m in request.messages)
    once = Counter(prompt_tokens=size, answer_tokens=request.max_tokens)
    is_twice = room and not request.answer_tokens
    return once + once + Counter(thinking_tokens=room) if is_twice else once


def money(amount: float) -> str:
    """Write an amount in hundredths, or to three digits if it is below one."""
    decimals = max(2, 2 - int(f"{amount:e}".partition("e")[2]))
    whole, _, part = f"{amount:,.{decimals}f}".partition(".")
    return f"{whole}.{part.rstrip('0'):0<2}"


def forecast_line(usage: Usage) -> str:
    """Word a dry run's cost in a few sentences."""
    line = (
        f"{usage['replies']:,} requests to ask will cost up to about {money(usage['cost'])}, if "
        "every answer fills its token limit."
    )
    if thinking := usage.get("with_thinking"):
        line += f" If the model thinks, that could add up to {money(thinking['cost'])}."
    if usage["stored"]["replies"]:
        line += f" The stored replies have cost {money(usage['stored']['cost'])}."
    return line


def share_line(own: Tokens) -> str:
    """Word what one command took of a run whose other replies were stored."""
    cost = f", at a cost of {money(own['cost'])}" if "cost" in own else ""
    replies, prompt, *new = _figures(own)
    tokens = f"{prompt:,} prompt and {sum(new):,} new tokens"
    return f"This command got {count(replies, 'response')}, with {tokens}{cost}."


def usage_grid(usage: Usage) -> Grid:
    """Lay out the tokens and cost of a run, or those that a dry run foresees."""
    parts: dict[str, Tokens | None]
    if "stored" in usage:
        title, remarks = (
            "Cost at most",
            ["The most is reached only if every reply fills its token limit."],
        )
        parts = {
            "To ask, at most": usage,
            "Thinking, at most": usage.get("with_thinking"),
            "Stored": usage["stored"] if usage["stored"]["replies"] else None,
        }
    else:
        title, remarks, parts = "Tokens used", [], {"Whole run": usage}
    counted = usage.get("stored", usage)
    if n := counted["uncounted"]:
        remarks.append(
            f"{n:,} of {counted['replies']:,} replies came without token counts, and are estimated "
            "at four characters a token."
        )
    if n := counted["unsplit"]:
        remarks.append(f"For {n:,} of the replies, the share of thinking is estimated.")
    rows = [
        [
            label,
            *(f"{n:,}" for n in _figures(part)),
            *([money(part["cost"])] if "cost" in part else []),
        ]
        for label, part in parts.items()
        if part
    ]
    header = ["Tokens", "Replies", "Prompt", "Answer", "Thinking", *["Cost"] * ("cost" in usage)]
    return Grid(title, header, rows, " ".join(remarks))


def _figures(part: Tokens) -> tuple[int, ...]:
    return part["replies"], part["prompt_tokens"], part["answer_tokens"], part["thinking_tokens"]
