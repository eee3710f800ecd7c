"""Generation through transformers, for the models and the texts that our decoder cannot run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from steelyard.models.anatomy import setting
from steelyard.models.generation import scheduler
from steelyard.models.generation.backend import Response, Tokens
from steelyard.models.generation.sampling import Reply, Writer
from steelyard.models.generation.stepper import Abilities, ForcedRow, R, Row, Stepper
from steelyard.models.memory import is_out_of_memory, not_even_one

# On a CPU and on an accelerator: the most tokens in a batch's first pass, and how many tokens of a
# prompt could be read in the time that one more step takes.
_FIRST_TOKENS, _STEP_COST = (16_384, 65_536), (16, 256)
# Reading fewer tokens at once needs less memory, and on a CPU it is faster too.
_GROUP_TOKENS = (768, 16_384)
_TYPICAL_REPLY = 128  # most replies end long before their limit


class _ReplyRow(Row):
    def __init__(self, reply: Reply, writer: Writer) -> None:
        self.reply, self._writer = reply, writer
        self.response: Response | None = None

    @property
    def context(self) -> Tokens:
        return self.reply.context

    @property
    def room(self) -> int:
        return 0 if self.response else self.reply.room

    def take(self, logits: Tensor) -> int | None:
        (self.response,) = self._writer.advance([self.reply], logits)
        return None if self.response else self.reply.tokens[-1]


class TransformersEngine:
    """The slower stand-in for `scheduler.BatchingEngine`, with the same two methods.

    Args:
        steady_length: the longest text on which the model treats all positions alike. Beyond it,
            a row's logits may depend on its padding, or on the longest text in its batch.
    """

    def __init__(self, module: Any, writer: Writer, cache_bytes: int, steady_length: int) -> None:
        self._stepper, self._writer, self._dtype = Stepper(module), writer, module.dtype
        self._steady = steady_length
        # Mamba-2 pads every prompt to a whole chunk, which takes far more memory than its cache.
        config = module.config.get_text_config()
        self._chunk = setting(config, "chunk_size") or setting(config, "mamba_chunk_size") or 1
        self._n_entries = cache_bytes // (_entry_size(module.config) * module.dtype.itemsize)

    def write(self, replies: Sequence[Reply]) -> Iterator[tuple[int, Response]]:
        """Yield each reply's index and response as soon as its round ends."""
        for row in self._run([_ReplyRow(reply, self._writer) for reply in replies]):
            assert row.response is not None
            yield row.reply.index, row.response

    def logits_after(
        self, queries: Sequence[tuple[Tokens, Sequence[Tokens]]]
    ) -> Iterator[tuple[int, dict[Tokens, Tensor]]]:
        """For each prompt, yield the logits after every prefix of each of its continuations."""
        indices: dict[ForcedRow, int] = {}
        for index, (prompt, ends) in enumerate(queries):
            inner = {end[:n] for end in ends for n in range(len(end))}
            indices |= {ForcedRow(prompt, end): index for end in sorted(set(ends) - inner)}
        n_left = Counter(indices.values())
        found: dict[int, dict[Tokens, Tensor]] = {index: {} for index in n_left}
        for row in self._run(list(indices)):
            index = indices.pop(row)
            found[index] |= {row.continuation[:n]: logits for n, logits in enumerate(row.logits)}
            n_left[index] -= 1
            if not n_left[index]:
                yield index, found.pop(index)

    @cached_property
    def abilities(self) -> Abilities:
        """What the trial showed."""
        return self._stepper.find_abilities(self._steady)

    def _run(self, rows: list[R]) -> Iterator[R]:
        """Yield the rows as they finish. After memory runs out, they go on from where they are."""
        device = self._stepper.device
        most = scheduler.most_slots(device)
        rows.sort(key=_order)
        while rows:
            batch: list[R] = []
            try:
                batch = self._next_batch(rows, most if self.abilities.batches else 1)
                del rows[: len(batch)]
                yield from self._run_batch(batch)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) <= 1:
                    raise not_even_one("request", device, self._dtype, scheduler.SHORTER) from None
                most = len(batch) // 2
                rows = sorted([*(row for row in batch if row.room), *rows], key=_order)

    def _run_batch(self, batch: list[R]) -> Iterator[R]:
        width, can = len(batch[0].context), self.abilities
        padded = self._pads(width, max(row.room for row in batch))
        group = max(_GROUP_TOKENS[self._stepper.device.type != "cpu"] // max(width, self._chunk), 1)
        return self._stepper.run(
            batch, padded=padded, cached=can.caches, group=group if can.joins else None
        )

    def _next_batch(self, rows: list[R], most: int) -> list[R]:
        """Take the longest rows, until their unequal lengths would cost more than another batch."""
        is_fast = self._stepper.device.type != "cpu"
        width, room, waste, n_read, previous = len(rows[0].context), 0, 0, 0, None
        for count, row in enumerate(rows[:most]):
            context, room = row.context, max(room, row.room)
            gap, n_steps = width - len(context), min(room, _TYPICAL_REPLY)
            if context != previous:
                waste, n_read, previous = waste + gap, n_read + width, context
            # In lockstep, every token of the gap takes a step.
            cost = waste if self._pads(width, room) else max(waste, gap * _STEP_COST[is_fast])
            if count and (
                cost > n_steps * _STEP_COST[is_fast]
                or (n_read > _FIRST_TOKENS[is_fast] and not self.abilities.joins)
                or (count + 1) * (width + room) > self._n_entries
                or len(context) <= self._steady < width  # LongRoPE reads these two differently
                or (len(context) == 1 and n_read > 1)  # a recurrent model takes that for a step
            ):
                return rows[:count]
        return rows[:most]

    def _pads(self, width: int, room: int) -> bool:
        return self.abilities.pads and width + room <= self._steady


def _order(row: Row) -> tuple[int, Tokens]:
    return -len(context := row.context), context


def _entry_size(config: Any) -> int:
    """Estimate the numbers that one token takes in the cache. A recurrent model needs fewer."""
    config = config.get_text_config()
    width, n_layers = getattr(config, "hidden_size", 4096), getattr(config, "num_hidden_layers", 32)
    # These may differ by layer, and then asking the config itself for them raises.
    heads = [vars(config).get(f"num_{kind}_heads") for kind in ("attention", "key_value")]
    if isinstance(heads[0], int) and isinstance(heads[1], int):
        width = heads[1] * (vars(config).get("head_dim") or width // heads[0])
    return 2 * n_layers * width
