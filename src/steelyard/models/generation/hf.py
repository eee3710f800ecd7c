"""Generating through transformers' `generate`, for models that our decoder cannot run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from steelyard.models.generation.backend import Response, Tokens
from steelyard.models.generation.sampling import Reply, Writer
from steelyard.models.loading import without_dropout

_MAX_BATCH = 16


class TransformersEngine:
    """The slow stand-in for `scheduler.BatchingEngine`, with the same two methods."""

    def __init__(self, module: Any, writer: Writer, cache_bytes: int) -> None:
        self._module, self._writer, self._cache_bytes = module, writer, cache_bytes

    def write(self, replies: Sequence[Reply]) -> Iterator[tuple[int, Response]]:
        """Yield each reply's index and response as its batch finishes."""
        for batch in self._batches(replies):
            yield from self._write_batch(batch).items()

    def logits_after(
        self, queries: Sequence[tuple[Tokens, Sequence[Tokens]]]
    ) -> Iterator[tuple[int, dict[Tokens, Tensor]]]:
        """For each prompt, yield the logits after every prefix of each of its continuations."""
        for index, (prompt, continuations) in enumerate(queries):
            found: dict[Tokens, Tensor] = {}
            for tokens in sorted(continuations, key=len, reverse=True):
                if tokens not in found:
                    ids = torch.tensor([prompt + tokens], device=self._module.device)
                    with self._plain(), torch.no_grad():
                        logits = self._module(ids).logits[0, len(prompt) - 1 :].clone()
                    found |= {tokens[:i]: row for i, row in enumerate(logits)}
            yield index, found

    def _batches(self, replies: Sequence[Reply]) -> Iterator[list[Reply]]:
        """Batch only prompts of one length, since not every architecture can ignore padding."""
        config = self._module.config.get_text_config()
        width = getattr(config, "hidden_size", 4096) * getattr(config, "num_hidden_layers", 32)
        n_tokens = self._cache_bytes // (2 * width * self._module.dtype.itemsize)
        batch: list[Reply] = []
        for reply in sorted(replies, key=lambda reply: len(reply.context)):
            length = len(reply.context)
            size = min(_MAX_BATCH, n_tokens // (length + reply.room))
            if batch and (len(batch) >= size or len(batch[0].context) != length):
                yield batch
                batch = []
            batch.append(reply)
        if batch:
            yield batch

    def _write_batch(self, batch: Sequence[Reply]) -> dict[int, Response]:
        done: dict[int, Response] = {}

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            """Sample with our own sampler, and force `generate` to take that token."""
            forced = torch.zeros_like(logits)
            for row, reply in enumerate(batch):
                if reply.index not in done:
                    if response := self._writer.advance([reply], logits[row])[0]:
                        done[reply.index] = response
                    forced[row, reply.tokens[-1]] = 1
            return forced

        def are_done(ids: Tensor, *scores: Any, **more: Any) -> Tensor:
            return torch.tensor([reply.index in done for reply in batch], device=ids.device)

        ids = torch.tensor([reply.context for reply in batch], device=self._module.device)
        with self._plain():
            self._module.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max(reply.room for reply in batch),
                logits_processor=transformers.LogitsProcessorList([choose]),
                stopping_criteria=transformers.StoppingCriteriaList([are_done]),
            )
        return done

    @contextmanager
    def _plain(self) -> Iterator[None]:
        """Turn off dropout, and the checkpoint's own penalties and sampling settings."""
        module = self._module
        saved = module.generation_config
        module.generation_config = transformers.GenerationConfig(do_sample=False)
        try:
            with without_dropout(module):
                yield
        finally:
            module.generation_config = saved
