"""The back ends that run a model themselves, on this machine or on a cluster's workers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from steelyard.core.errors import SteelyardError, quote, require_at_least
from steelyard.core.executor import Executor, resident
from steelyard.core.files import StrPath, existing
from steelyard.core.hashing import digest
from steelyard.core.progress import note
from steelyard.core.units import Unit, run_unit, run_units
from steelyard.models.decoder import Decoder, Model, end_tokens
from steelyard.models.families import FAMILIES
from steelyard.models.generation.backend import (
    Continuations,
    Description,
    Failure,
    Outcome,
    Query,
    Request,
    Response,
    Tokens,
)
from steelyard.models.generation.prompts import Prompter
from steelyard.models.generation.sampling import Reply, Writer, log_distribution
from steelyard.models.generation.scheduler import BatchingEngine
from steelyard.models.identity import weights_id
from steelyard.models.loading import (
    ModelSpec,
    choose_device,
    load_model,
    spec_if_named,
    without_dropout,
)
from steelyard.models.memory import free_memory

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


REVISION = 1
"""Raise this when replies would change, so that stored ones are not mixed with new ones."""

_GENERATION_WINDOW = 8192  # requests whose tokens are held in memory at once
_SCORING_WINDOW = 64  # queries whose distributions are held in memory at once
_LEAST_CPU_CACHE = 2 * 2**30

# A worker's batch is large enough to share prompts, and small enough that losing one costs little.
_LEAST_UNITS, _SMALLEST_UNIT, _LARGEST_UNIT = 8, 8, 512


class LocalModel:
    """A causal language model as a back end. Its weights are loaded when they are first needed.

    Args:
        model: a hub id, a folder, a `Model`, or a transformers model with its `tokenizer`.
        revision, device, dtype: as for `load_model`, for a model that is named.
        chat_template: False gives the bare prompt even to a model that has a template.
        cache_mb: the memory for keys and values. By default, what is free allows.
    """

    def __init__(
        self,
        model: StrPath | ModelSpec | Model | transformers.PreTrainedModel,
        *,
        revision: str | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        tokenizer: Any = None,
        chat_template: bool = True,
        cache_mb: int | None = None,
    ) -> None:
        require_at_least("cache budget in MB", cache_mb, 1)
        self._source = source = spec_if_named(model, revision, device, dtype, tokenizer) or model
        commit, reloadable = None, False
        if isinstance(source, ModelSpec):
            self.name, self._config = source.name, source.config()
            commit, reloadable = source.commit, True
            (device, dtype), tokenizer = source.placement(), source.load_tokenizer()
        else:
            module = _generating_module(source)
            self._config, device, dtype = module.config, module.device, module.dtype
            self.name = module.config.name_or_path or type(module).__name__
            if isinstance(source, Model):
                self.name, commit, reloadable = source.name, source.commit, source.reloadable
                tokenizer = source.tokenizer if tokenizer is None else tokenizer
        if tokenizer is None:
            raise SteelyardError(f"{self.name} has no tokenizer, so it cannot generate text.")
        self.tokenizer, self._dtype, self._cache_mb = tokenizer, str(dtype), cache_mb
        self._prompter = Prompter(tokenizer, self.name, chat_template=chat_template)
        self._description = Description(
            model=self.name,
            commit=commit,
            dtype=self._dtype.removeprefix("torch."),
            device=str(device),
            chat_template=bool(self._prompter.template),
            reloadable=reloadable,
        )

    @property
    def context_length(self) -> int | None:
        """The most tokens of a prompt and its reply together."""
        config = self._config.get_text_config()
        names = ("max_position_embeddings", "max_seq_len", "seq_length")
        return next((n for name in names if (n := getattr(config, name, None) or 0) > 0), None)

    def identity(self) -> Mapping[str, Any]:
        template = self._prompter.template
        return {
            "weights": self._weights_id,
            "dtype": self._dtype,
            "chat_template": digest(template) if template else None,
            "revision": REVISION,
            # Such a model's stored replies must record where their thinking ends.
            **({"thinks": True} if self._prompter.is_made_to_think else {}),
        }

    def describe(self) -> Description:
        return self._description

    def render(self, request: Request) -> str:
        """Return the text that the model reads: the request under its chat template."""
        return self._prompter.prompt(request).text

    def count_tokens(self, request: Request) -> int:
        """Count the tokens of a request's prompt."""
        return len(self._prompter.prompt(request).tokens)

    def thinking_openings(self, request: Request) -> list[Tokens]:
        """Return the tokens that would begin thinking; no tokens if the template begins it."""
        return [()] if self._prompter.prompt(request).opens_thinking else self._prompter.openings

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        for start in range(0, len(requests), _GENERATION_WINDOW):
            replies: dict[int, Reply] = {}
            for index, request in enumerate(requests[start : start + _GENERATION_WINDOW], start):
                prompt = self._prompter.prompt(request)
                if failure := self._refusal(len(prompt.tokens), 1):
                    yield index, failure
                    continue
                left = self.context_length and self.context_length - len(prompt.tokens)
                limit = min(request.max_tokens, left or request.max_tokens)
                replies[index] = Reply(index, request, prompt, limit)
            while replies:
                for index, response in self._engine.write(list(replies.values())):
                    if not response.is_cut_off or replies[index].is_full:
                        del replies[index]
                        yield index, response
                for reply in replies.values():
                    reply.begin_round()

    def continuations(self, queries: Sequence[Query]) -> Iterator[Continuations | Failure]:
        """For each query in turn, give how likely the reply is to begin with each of its texts.

        The probabilities are those that `generate` samples from, so the request's temperature must
        be above zero. Give all queries in one call: they are batched, and share their prefixes.
        """
        for start in range(0, len(queries), _SCORING_WINDOW):
            yield from self._score(queries[start : start + _SCORING_WINDOW])

    def _score(self, queries: Sequence[Query]) -> list[Continuations | Failure]:
        tokenized = [self._tokenized(*query) for query in queries]
        outcomes: dict[int, Continuations | Failure] = {
            index: failure
            for index, (prompt, ends) in enumerate(tokenized)
            if (failure := self._refusal(len(prompt), max(map(len, ends))))
        }
        fitting = [index for index in range(len(queries)) if index not in outcomes]
        for place, logits in self._engine.logits_after([tokenized[index] for index in fitting]):
            index = fitting[place]
            rows = log_distribution(torch.stack(list(logits.values())), queries[index][0])
            after = dict(zip(logits, rows.float().cpu().numpy(), strict=True))
            ends_word = self._ends_word[: rows.shape[1]]
            outcomes[index] = Continuations.of(tokenized[index][1], after, ends_word)
        return [outcomes[index] for index in range(len(queries))]

    def _tokenized(
        self, request: Request, texts: Sequence[str | Sequence[int]]
    ) -> tuple[Tokens, list[Tokens]]:
        if request.is_greedy:
            raise SteelyardError("Exact probabilities need a temperature above 0.")
        if isinstance(texts, str) or not texts:
            raise SteelyardError("Each request needs a list of one or more continuations.")
        prompt = self._prompter.prompt(request)
        ends = [
            self._prompter.continuation(prompt, text) if isinstance(text, str) else tuple(text)
            for text in texts
        ]
        if any(not 0 <= token < len(self.tokenizer) for end in ends for token in end):
            raise SteelyardError(f"A continuation has a token that {self.name} does not know.")
        return prompt.tokens, ends

    def _refusal(self, n_prompt: int, n_more: int) -> Failure | None:
        if n_prompt == 0:
            return Failure("rejected", "The prompt is empty.")
        if self.context_length is None or n_prompt + n_more <= self.context_length:
            return None
        return Failure(
            "too_long",
            f"A prompt of {n_prompt:,} tokens leaves no room for a reply in the context of "
            f"{self.name}, which is {self.context_length:,} tokens.",
        )

    @cached_property
    def _weights_id(self) -> str:
        return weights_id(self._source, self.tokenizer)

    @cached_property
    def _module(self) -> Any:
        if not isinstance(self._source, ModelSpec):
            return _generating_module(self._source)
        note(f"Loading {self.name}")
        return self._source.load_module(self._config)

    @cached_property
    def _ends_word(self) -> NDArray[np.bool_]:
        ends_word, ends = self._prompter.ends_word, end_tokens(self._module, self.tokenizer)
        return ends_word | np.isin(np.arange(len(ends_word)), list(ends))

    @cached_property
    def _engine(self) -> BatchingEngine | TransformersEngine:
        module, decoder = self._module, None
        if has_fast_path(self._config):
            source = self._source
            decoder = source.decoder if isinstance(source, Model) else _decoder_of(module)
        writer = Writer(self._prompter, end_tokens(module, self.tokenizer))
        budget, most = (self._cache_mb * 2**20,) * 2 if self._cache_mb else _cache_bytes(module)
        if decoder is None:
            return TransformersEngine(module, writer, budget)
        return BatchingEngine(decoder, writer, budget, most)


class SpreadModel(LocalModel):
    """A named model that runs on an executor's workers, a batch of requests at a time.

    Its replies are those of a `LocalModel` with the same options, and are stored with them.
    """

    def __init__(self, model: StrPath, executor: Executor, **options: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            raise SteelyardError(
                "A cluster needs the model's hub id or folder, not a loaded model."
            )
        super().__init__(model, **options)
        self._executor, self._device = executor, str(options.get("device") or "auto")
        self._options = options | {"model": os.fspath(model), "revision": self._description.commit}

    def describe(self) -> Description:
        return replace(self._description, device=self._workers_device)

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        for start, outcomes in self._spread("generate", requests):
            yield from ((start + index, outcome) for index, outcome in outcomes)

    def continuations(self, queries: Sequence[Query]) -> Iterator[Continuations | Failure]:
        arrived, due = {}, 0  # batches finish in any order
        for start, outcomes in self._spread("continuations", queries):
            arrived[start] = outcomes
            while due in arrived:
                yield from arrived[due]
                due += len(arrived.pop(due))

    @cached_property
    def _workers_device(self) -> str:
        unit = Unit("device", None, partial(choose_device, self._device), device=self._device)
        return str(run_unit(unit, self._executor))

    def _spread(self, method: str, items: Sequence[Any]) -> Iterator[tuple[int, list[Any]]]:
        """Call a `LocalModel` method on batches of items, yielding each start and results."""
        size = min(max(len(items) // _LEAST_UNITS, _SMALLEST_UNIT), _LARGEST_UNIT)
        key = digest([self.identity(), repr(self._options)])
        work = partial(_call_on_worker, key, self._options, method)
        reads = existing(self._options["model"])
        unit = partial(Unit, method, None, reads=reads, device=self._device)
        units = [unit(partial(work, items[i : i + size])) for i in range(0, len(items), size)]
        return ((done.index * size, done.value) for done in run_units(units, None, self._executor))


def _call_on_worker(
    key: str, options: dict[str, Any], method: str, items: Sequence[Any]
) -> list[Any]:
    return list(getattr(resident(key, lambda: LocalModel(**options)), method)(items))


def _generating_module(model: Any) -> Any:
    """Return the transformers model of a `Model`, or check that `model` is one itself."""
    module = model.module if isinstance(model, Model) else model
    if isinstance(model, Model) and not hasattr(module, "generate"):
        raise SteelyardError(f"This {type(model).__name__} cannot generate text.")
    if not (hasattr(module, "generate") and hasattr(module, "config")):
        raise SteelyardError(
            f"Cannot generate with {quote(model)}. Give a hub id, a folder, a LocalModel, an "
            "Endpoint, or an object with the methods identity, describe and generate."
        )
    return module


def has_fast_path(config: Any) -> bool:
    """Tell whether our decoder can generate with this model.

    It cannot cache keys under the two rotary embeddings whose angles depend on the text's length.
    """
    rotary = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    is_plain = not getattr(config, "quantization_config", None)
    return config.model_type in FAMILIES and is_plain and rotary not in ("dynamic", "longrope")


def _decoder_of(module: Any) -> Decoder | None:
    try:
        return load_model(module).decoder
    except SteelyardError as error:
        note(f"{error} Generating through transformers instead, which is slower.")
        return None


def _cache_bytes(module: Any) -> tuple[int, int]:
    """Return the default size of the key-value cache, and the most that one long reply may take.

    Main memory is shared with the user's other work, and larger batches gain little there.
    """
    free = free_memory(module.device)
    if module.device.type == "cuda":
        return free * 2 // 3, free * 2 // 3
    return min(free // 2, max(module.get_memory_footprint(), _LEAST_CPU_CACHE)), free * 2 // 3
