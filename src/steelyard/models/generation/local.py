"""The back ends that run a model themselves, on this machine or on a cluster's workers."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from steelyard.core.errors import SteelyardError, quote, require_at_least
from steelyard.core.executor import Executor, resident
from steelyard.core.files import StrPath
from steelyard.core.hashing import digest
from steelyard.core.progress import note
from steelyard.core.units import Unit, run_unit, run_units
from steelyard.models.adapters import merged
from steelyard.models.anatomy import steady_length
from steelyard.models.checking import network_of
from steelyard.models.copies import home_device
from steelyard.models.decoder import Decoder, Model, end_tokens
from steelyard.models.devices import device_name
from steelyard.models.generation.backend import (
    Continuations,
    Description,
    Failure,
    Outcome,
    Query,
    Request,
    ThinkingWatch,
    Tokens,
)
from steelyard.models.generation.fallback import TransformersEngine
from steelyard.models.generation.prompts import Prompter
from steelyard.models.generation.sampling import Reply, Writer, log_distribution
from steelyard.models.generation.scheduler import BatchingEngine
from steelyard.models.identity import weights_id
from steelyard.models.loading import ModelSpec, refreshed, spec_if_named
from steelyard.models.memory import free_memory
from steelyard.models.options import ReasoningOptions

REVISION = 1
"""Raise this when replies would change, so that stored ones are not mixed with new ones."""

_GENERATION_WINDOW = 8192  # requests whose tokens are held in memory at once
_SCORING_WINDOW = 64  # queries whose distributions are held in memory at once
_LEAST_CPU_CACHE = 2 * 2**30

# A worker's batch is large enough to share prompts, and small enough that losing one costs little.
_LEAST_UNITS, _SMALLEST_UNIT, _LARGEST_UNIT = 8, 8, 512

T = TypeVar("T")


class LocalModel:
    """A causal language model as a back end. Its weights are loaded when they are first needed.

    Args:
        model: the hub id or folder of a model or an adapter, a `Model`, or a transformers model or
            `PeftModel` with its `tokenizer`.
        revision, device, dtype: as for `load_model`, for a model that is named.
        chat_template: False gives the bare prompt even to a model that has a template.
        cache_mb: the memory for keys and values. By default, what is free allows.
        reasoning: `reasoning_effort`, `thinking` and `chat_template_kwargs`. Each is refused if
            the chat template does not use it.
    """

    def __init__(
        self,
        model: StrPath | ModelSpec | Model | torch.nn.Module,
        *,
        revision: str | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        tokenizer: Any = None,
        chat_template: bool = True,
        cache_mb: int | None = None,
        **reasoning: Any,
    ) -> None:
        if (told := ReasoningOptions(**reasoning)).extra_body:
            raise SteelyardError("--extra-body needs an --endpoint.")
        require_at_least("cache budget in MB", cache_mb, 1)
        source = spec_if_named(model, revision, device, dtype, tokenizer) or merged(model)
        self._source = source = refreshed(source) if isinstance(source, Model) else source
        commit, reloadable = None, False
        if isinstance(source, ModelSpec):
            self.name, self._config = source.name, source.config()
            commit, reloadable = source.commit, True
            device, (_, dtype) = source.device_name, source.placement()
            tokenizer = source.load_tokenizer()
        else:
            module = _generating_module(source)
            self._config, device, dtype = module.config, home_device(module), module.dtype
            self.name = module.config.name_or_path or type(module).__name__
            if isinstance(source, Model):
                self.name, commit, reloadable = source.name, source.commit, source.reloadable
                device = device_name(source)
                tokenizer = source.tokenizer if tokenizer is None else tokenizer
        if tokenizer is None:
            raise SteelyardError(f"{self.name} has no tokenizer, so it cannot generate text.")
        self.tokenizer, self._dtype, self._cache_mb = tokenizer, str(dtype), cache_mb
        self._prompter = Prompter(tokenizer, self.name, chat_template=chat_template, reasoning=told)
        self._description = Description(
            model=self.name,
            commit=commit,
            dtype=self._dtype.removeprefix("torch."),
            device=str(device),
            chat_template=bool(self._prompter.template),
            settings=told.stated(),
            reloadable=reloadable,
        )
        self._thinking = ThinkingWatch(self._description)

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
            # RWKV's replies of revision 1 mixed the rows of their batch.
            "revision": REVISION + (self._config.model_type == "rwkv"),
            # Such a model's stored replies must record where their thinking ends.
            **({"thinks": True} if self._prompter.is_made_to_think else {}),
            **self._description.settings,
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
                for engine, own in self._shared_out(
                    replies.values(), lambda r: len(r.context) + r.room
                ):
                    for index, response in engine.write(own):
                        if not response.is_cut_off or replies[index].is_full:
                            del replies[index]
                            self._thinking.see(response)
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
        lengths = [len(prompt) + max(map(len, ends)) for prompt, ends in tokenized]
        for engine, own in self._shared_out(fitting, lengths.__getitem__):
            for place, logits in engine.logits_after([tokenized[index] for index in own]):
                index = own[place]
                stacked = torch.stack([row.cpu() for row in logits.values()])
                rows = log_distribution(stacked, queries[index][0])
                after = dict(zip(logits, rows.float().numpy(), strict=True))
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

    def _shared_out(
        self, items: Iterable[T], length_of: Callable[[T], int]
    ) -> Iterator[tuple[BatchingEngine | TransformersEngine, list[T]]]:
        """Give our decoder every text that it can run, and transformers the rest."""
        fast: list[T] = []
        slow: list[T] = []
        for item in items:
            fits = self._decoder is not None and length_of(item) <= self._decoder.max_length
            (fast if fits else slow).append(item)
        if fast:
            yield self._fast_engine, fast
        if slow:
            yield self._slow_engine, slow

    @cached_property
    def _decoder(self) -> Decoder | None:
        source, module = self._source, self._module
        try:
            if not isinstance(source, Model):
                source = Model(self.name, network_of(module, self.name), module)
            return source.decoder
        except SteelyardError as error:
            note(f"{error} Generating through transformers instead, which is slower.")
            return None

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self._prompter, end_tokens(self._module, self.tokenizer))

    @cached_property
    def _fast_engine(self) -> BatchingEngine:
        assert self._decoder is not None
        return BatchingEngine(self._decoder, self._writer, *self._cache_bytes())

    @cached_property
    def _slow_engine(self) -> TransformersEngine:
        steady = steady_length(self._config.get_text_config())
        if self._decoder is not None:
            steady = self._decoder.max_length
            note(f"Texts that may pass {steady:,} tokens go through transformers, which is slower.")
        return TransformersEngine(self._module, self._writer, self._cache_bytes()[0], steady)

    def _cache_bytes(self) -> tuple[int, int]:
        """Return the size of the key-value cache, and the most that one long reply may take.

        Main memory, which MPS uses too, is shared with the user's other work. On a CPU, larger
        batches also gain little.
        """
        if self._cache_mb:
            return self._cache_mb * 2**20, self._cache_mb * 2**20
        device = home_device(self._module)
        free = free_memory(device)
        most, enough = free * 2 // 3, max(self._module.get_memory_footprint(), _LEAST_CPU_CACHE)
        return {"cpu": min(free // 2, enough), "mps": free // 2}.get(device.type, most), most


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
        name = partial(getattr, self._source, "device_name")
        return run_unit(Unit("device", None, name, device=self._device), self._executor)

    def _spread(self, method: str, items: Sequence[Any]) -> Iterator[tuple[int, list[Any]]]:
        """Call a `LocalModel` method on batches of items, yielding each start and results."""
        size = min(max(len(items) // _LEAST_UNITS, _SMALLEST_UNIT), _LARGEST_UNIT)
        key = digest([self.identity(), repr(self._options)])
        work = partial(_call_on_worker, key, self._options, method)
        assert isinstance(self._source, ModelSpec)
        unit = partial(Unit, method, None, reads=self._source.folders, device=self._device)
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
