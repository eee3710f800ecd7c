"""A model that runs on this machine."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from steelyard.core.errors import SteelyardError, require_at_least
from steelyard.core.executor import Call, Executor, resident
from steelyard.core.files import StrPath, existing, file_hash
from steelyard.core.progress import note
from steelyard.models.decoder import Decoder, Model
from steelyard.models.families import FAMILIES
from steelyard.models.generation.backend import (
    Continuations,
    Description,
    Failure,
    Outcome,
    Request,
    Tokens,
    digest,
)
from steelyard.models.generation.hf import TransformersEngine
from steelyard.models.generation.prompts import Prompter
from steelyard.models.generation.sampling import Reply, Writer, log_distribution
from steelyard.models.generation.scheduler import Engine
from steelyard.models.identity import fingerprint
from steelyard.models.loading import ModelSpec, load_model
from steelyard.models.memory import free_memory

_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.*", "vocab.*")


class Named:
    reloadable = True

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self.name, self.config, self.commit = spec.name, spec.config(), spec.commit
        self.device, self.dtype = spec.placement()
        self.tokenizer = spec.load_tokenizer()

    @cached_property
    def weights(self) -> str:
        """What tells them from any others."""
        if self._spec.folder is None:
            return f"{self.name}@{self.commit}"
        paths = sorted({path for names in _MODEL_FILES for path in self._spec.folder.glob(names)})
        return digest([(path.name, file_hash(path)) for path in paths])

    def load(self) -> tuple[Any, Decoder | None]:
        note(f"Loading {self.name}")
        module = self._spec.load_module(self.config)
        return module, _decoder_of(module)


class InMemory:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        ours = isinstance(model, Model)
        self._module = model.module if ours else model
        if not hasattr(self._module, "generate"):
            raise SteelyardError(f"This {type(model).__name__} cannot generate text.")
        self._decoder: Decoder | None = model.decoder if ours else _decoder_of(model)
        self.config = self._module.config
        self.name: str = model.name if ours else self.config.name_or_path or type(model).__name__
        self.commit: str | None = model.commit if ours else None
        self.reloadable = ours and model.reloadable
        self.device, self.dtype = self._module.device, self._module.dtype
        self.tokenizer = model.tokenizer if ours and tokenizer is None else tokenizer

    @cached_property
    def weights(self) -> str:
        """Not the name, since the weights may have been changed since they were loaded."""
        settings = self.config.to_dict() | {"_name_or_path": None, "transformers_version": None}
        ends = getattr(self._module.generation_config, "eos_token_id", None)
        weights = fingerprint(list(self._module.state_dict().values()))
        return digest([weights, repr(settings), ends, self.tokenizer.get_vocab()])

    def load(self) -> tuple[Any, Decoder | None]:
        return self._module, self._decoder


def has_fast_path(config: Any) -> bool:
    """The angles of two kinds of rotary embedding change with the length of the text."""
    rotary = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    is_plain = not getattr(config, "quantization_config", None)
    return config.model_type in FAMILIES and is_plain and rotary not in ("dynamic", "longrope")


def _decoder_of(module: Any) -> Decoder | None:
    if not has_fast_path(module.config):
        return None
    try:
        return load_model(module).decoder
    except SteelyardError as error:
        note(f"{error} Generating through transformers instead, which is slower.")
        return None


REVISION = 1
"""Of the way that replies are made. A change keeps stored ones from being mixed with new ones."""

_WINDOW = 8192  # requests whose tokens are held at once
_SCORING_WINDOW = 64  # queries whose distributions are
_LEAST_CPU_CACHE = 2 * 2**30

Query = tuple[Request, Sequence[str | Sequence[int]]]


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
        model: Any,
        *,
        revision: str | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        tokenizer: Any = None,
        chat_template: bool = True,
        cache_mb: int | None = None,
    ) -> None:
        require_at_least("cache budget in MB", cache_mb, 1)
        self._source: Named | InMemory
        if isinstance(model, str | os.PathLike):
            if tokenizer is not None:
                raise SteelyardError("A model that is loaded by name brings its own tokenizer.")
            self._source = Named(ModelSpec(os.fspath(model), revision, device, dtype))
        elif (revision, device, dtype) != (None, None, None):
            raise SteelyardError("A model in memory keeps its own revision, device and dtype.")
        else:
            self._source = InMemory(model, tokenizer)
        self.name, self.tokenizer = self._source.name, self._source.tokenizer
        if self.tokenizer is None:
            raise SteelyardError(f"{self.name} has no tokenizer, so it cannot generate text.")
        self._prompter = Prompter(self.tokenizer, self.name, chat_template=chat_template)
        self._cache_mb = cache_mb

    @property
    def context_length(self) -> int | None:
        """The most tokens of a prompt and its reply together."""
        config = self._source.config.get_text_config()
        names = ("max_position_embeddings", "max_seq_len", "seq_length")
        return next((n for name in names if (n := getattr(config, name, None) or 0) > 0), None)

    def identity(self) -> Mapping[str, Any]:
        template = self._prompter.template
        return {
            "weights": self._source.weights,
            "dtype": str(self._source.dtype),
            "chat_template": digest(template) if template else None,
            "revision": REVISION,
            # Its replies are of use only with the place where their thinking ends.
            **({"thinks": True} if self._prompter.is_made_to_think else {}),
        }

    def describe(self) -> Description:
        source = self._source
        return Description(
            model=self.name,
            commit=source.commit,
            dtype=str(source.dtype).removeprefix("torch."),
            device=str(source.device),
            chat_template=bool(self._prompter.template),
            reloadable=source.reloadable,
        )

    def render(self, request: Request) -> str:
        """The text that the model reads: the request under its chat template."""
        return self._prompter.prompt(request).text

    def count_tokens(self, request: Request) -> int:
        return len(self._prompter.prompt(request).tokens)

    def thinking_openings(self, request: Request) -> list[Tokens]:
        """The beginnings of a reply that is thinking: the empty one if the template opens that."""
        return [()] if self._prompter.prompt(request).opens_thinking else self._openings

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        for start in range(0, len(requests), _WINDOW):
            replies: dict[int, Reply] = {}
            for index, request in enumerate(requests[start : start + _WINDOW], start):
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
        """For each request in turn, how likely its reply is to begin with each text or token list.

        The probabilities are those that `generate` samples from, so the request's temperature must
        be above zero. Give all queries in one call: they are batched, and share their beginnings.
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
    def _openings(self) -> list[Tokens]:
        return self._prompter.openings()

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        return self._source.load()

    @cached_property
    def _end_tokens(self) -> frozenset[int]:
        module, _ = self._loaded
        named = getattr(module.generation_config, "eos_token_id", None)
        ends = [*(named if isinstance(named, list) else [named]), self.tokenizer.eos_token_id]
        return frozenset(token for token in ends if token is not None)

    @cached_property
    def _ends_word(self) -> NDArray[np.bool_]:
        ends_word = self._prompter.ends_word
        return ends_word | np.isin(np.arange(len(ends_word)), list(self._end_tokens))

    @cached_property
    def _engine(self) -> Engine | TransformersEngine:
        module, decoder = self._loaded
        writer = Writer(self._prompter, self._end_tokens)
        budget, most = (self._cache_mb * 2**20,) * 2 if self._cache_mb else _cache_bytes(module)
        if decoder is None:
            return TransformersEngine(module, writer, budget)
        return Engine(decoder, writer, budget, most)


def _cache_bytes(module: Any) -> tuple[int, int]:
    """The default for a batch, and the most that one long reply may take.

    Main memory is shared with the user's other work, and larger batches gain little there.
    """
    free = free_memory(module.device)
    if module.device.type == "cuda":
        return free * 2 // 3, free * 2 // 3
    return min(free // 2, max(module.get_memory_footprint(), _LEAST_CPU_CACHE)), free * 2 // 3


_LEAST_CALLS, _BATCH_SIZES = 8, (8, 512)
"""Batches are large enough to share prompts, and small enough that losing one costs little."""


class SpreadModel(LocalModel):
    """Its replies are those of a `LocalModel` with the same options, and are stored with them."""

    def __init__(self, model: StrPath, executor: Executor, **options: Any) -> None:
        name = os.fspath(model)
        super().__init__(name, **options)
        self._executor, self._device = executor, str(options.get("device") or "auto")
        self._options = options | {"model": name, "revision": super().describe().commit}

    def describe(self) -> Description:
        return replace(super().describe(), device=self._workers_device)

    @cached_property
    def _workers_device(self) -> str:
        spec = ModelSpec(self.name, device=self._device)
        return next(self._executor.map([Call(partial(_device_of, spec), device=self._device)]))

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        for start, outcomes in self._spread("generate", requests):
            yield from ((start + index, outcome) for index, outcome in outcomes)

    def continuations(self, queries: Sequence[Query]) -> Iterator[Continuations | Failure]:
        early, due = {}, 0
        for start, outcomes in self._spread("continuations", queries):
            early[start] = outcomes
            while due in early:
                yield from early[due]
                due += len(early.pop(due))

    def _spread(self, method: str, items: Sequence[Any]) -> Iterator[tuple[int, list[Any]]]:
        least, most = _BATCH_SIZES
        size = min(max(len(items) // _LEAST_CALLS, least), most)
        work = partial(
            _answer, digest([self.identity(), repr(self._options)]), self._options, method
        )
        calls = (
            Call(
                partial(work, start, items[start : start + size]),
                existing(self._options["model"]),
                device=self._device,
            )
            for start in range(0, len(items), size)
        )
        return self._executor.map(calls)


def _device_of(spec: ModelSpec) -> str:
    return str(spec.placement()[0])


def _answer(
    key: str, options: dict[str, Any], method: str, start: int, items: Sequence[Any]
) -> tuple[int, list[Any]]:
    return start, list(getattr(resident(key, lambda: LocalModel(**options)), method)(items))
