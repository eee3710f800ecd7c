"""Running any transformers model over a batch of texts, a token at a time.

Texts of different lengths can share a batch in two ways. Left padding is the quicker, but many
recurrent, state-space and absolute-position models do not ignore it. In lockstep nothing is padded:
the first pass reads as much of every text as the shortest one has, and the longer ones are fed
their remaining tokens while the others already write. A short trial shows what a model can do.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from steelyard.core.errors import SteelyardError, first_line
from steelyard.models.copies import home_device, moved, working_copy
from steelyard.models.generation.backend import Tokens
from steelyard.models.generation.step import stepping
from steelyard.models.memory import available_memory, is_out_of_memory
from steelyard.models.products import Product, prepacked
from steelyard.models.trial import relative_error

# The lengths of the trial's prompts, and how many tokens follow each. Much padding shows best.
_TRIAL = ((3, 3), (14, 2), (8, 1))
# Relative errors of the logits, in full and in half precision. Beyond the first a result is wrong.
# Padding may have an effect too slight for that, so it is held to a multiple of lockstep's.
_WRONG, _LEAST_ROUNDING = (0.01, 0.3), (5e-6, 0.005)
_ROUNDINGS = 4
# Families that a batch, or padding, changes too little for the trial to see in half precision.
_NEVER_BATCHED, _NEVER_PADDED = ("prophetnet",), ("git", "recurrent_gemma", "roformer", "zaya")
# The states that `reorder_cache` misses: in RecurrentGemma's layers, and in the caches of MiniMax
# and xLSTM.
_LAYER_STATES, _CACHE_STATES = ("conv1d_state", "recurrent_states"), ("linear_cache", "rnn_state")


class Row(ABC):
    """A text that grows by a token each time that it is given logits."""

    @property
    @abstractmethod
    def context(self) -> Tokens:
        """The tokens so far."""

    @property
    @abstractmethod
    def room(self) -> int:
        """The most times that it will still take logits; 0 once it is finished."""

    @abstractmethod
    def take(self, logits: Tensor) -> int | None:
        """Use the logits [vocabulary] after the context. Return the next token, or None to end."""


R = TypeVar("R", bound=Row)


class ForcedRow(Row):
    """Collects the logits after a prompt, and after each token of a given continuation."""

    def __init__(self, prompt: Tokens, continuation: Tokens) -> None:
        self.prompt, self.continuation = prompt, continuation
        self.logits: list[Tensor] = []

    @property
    def context(self) -> Tokens:
        return self.prompt + self.continuation[: len(self.logits)]

    @property
    def room(self) -> int:
        return len(self.continuation) + 1 - len(self.logits)

    def take(self, logits: Tensor) -> int | None:
        self.logits.append(logits.clone())  # a view would keep the whole batch's
        return self.continuation[len(self.logits) - 1] if self.room else None


@dataclass(frozen=True)
class Abilities:
    """What leaves a model's logits as they are for one text alone."""

    caches: bool
    batches: bool
    pads: bool
    joins: bool = False
    """Whether a batch's prompts can be read in groups, whose caches are then put together."""


class Stepper:
    """Drives a working copy of a model as `generate` would, but lets rows fork and leave."""

    def __init__(self, module: Any) -> None:
        self._module = module = working_copy(module)
        self.device = home_device(module)
        module.generation_config = transformers.GenerationConfig(max_new_tokens=1)
        self._held = [
            (part, name)
            for part in module.modules()
            for name in _LAYER_STATES
            if name in vars(part)
        ]
        _pack_weights(module)

    def run(
        self, rows: Sequence[R], *, padded: bool, cached: bool, group: int | None = None
    ) -> Iterator[R]:
        """Run the rows as one batch, and yield each as it finishes.

        The first pass reads at most `group` prompts at once.
        """
        texts = {row: list(row.context) for row in rows}
        width = (max if padded else min)(map(len, texts.values()))
        # Equal beginnings, such as a prompt's samples, are read once.
        starts: dict[Tokens, int] = {}
        places = {row: starts.setdefault(row.context[:width], len(starts)) for row in rows}
        unread = {row: text[width:][::-1] for row, text in texts.items()}
        ids, state, logits = self._read(list(starts), width, cached, group or len(starts))
        while places:
            tokens = []
            for row, place in list(places.items()):
                token = unread[row].pop() if unread[row] else row.take(logits[place])
                if token is None:
                    del places[row]
                    yield row
                else:
                    tokens.append([token])
            if places:
                ids = torch.cat(
                    [self._keep(ids, state, [*places.values()]), ids.new_tensor(tokens)], 1
                )
                places = {row: place for place, row in enumerate(places)}
                logits = self._forward(ids, state, is_first=False)

    def find_abilities(self, longest: int) -> Abilities:
        """Try the model on texts of at most `longest` tokens, alone and then together."""
        is_half, family = self._module.dtype.itemsize < 4, self._module.config.model_type
        wrong, texts = _WRONG[is_half], self._trial_texts(longest)
        for cached in (True, False):
            runs = [self._try([text], padded=False, cached=cached) for text in texts]
            if not (failures := [run for run in runs if isinstance(run, str)]):
                break
        else:
            raise SteelyardError(f"transformers cannot generate with this model: {failures[0]}")
        alone = [run[0] for run in runs if isinstance(run, list)]
        rounding = _error(self._try(texts, padded=False, cached=cached), alone)
        if family in _NEVER_BATCHED or not rounding <= wrong:
            return Abilities(cached, batches=False, pads=False)
        slight = min(_ROUNDINGS * max(rounding, _LEAST_ROUNDING[is_half]), wrong)
        pads = family not in _NEVER_PADDED
        pads = pads and _error(self._try(texts, padded=True, cached=cached), alone) <= slight
        in_groups = self._try(texts, padded=pads, cached=cached, group=2)
        joins = cached and not self._held and _error(in_groups, alone) <= slight
        return Abilities(cached, batches=True, pads=pads, joins=joins)

    def _try(self, texts: Sequence[tuple[Tokens, Tokens]], **way: Any) -> list[Tensor] | str:
        """Return each text's logits [tokens, vocabulary], or why the model could not run."""
        rows = [ForcedRow(*text) for text in texts]
        try:
            list(self.run(rows, **way))
        except Exception as error:  # a model that lacks an ability can fail in any way
            if is_out_of_memory(error) and len(rows) == 1:
                raise
            return first_line(error)
        return [torch.stack(row.logits) for row in rows]

    def _trial_texts(self, longest: int) -> list[tuple[Tokens, Tokens]]:
        """Return prompts and continuations that pad, fork and end at different times."""
        n_tokens = min(self._module.config.get_text_config().vocab_size, 1000) - 3
        tokens = tuple(3 + (8 + 97 * i) % n_tokens for i in range(32))
        texts = [
            (tokens[i : i + max(min(length, longest - 4), 1)], tokens[-n_more:])
            for i, (length, n_more) in enumerate(_TRIAL)
        ]
        return [*texts, (texts[0][0], tokens[:2])]

    @torch.inference_mode()
    def _read(
        self, starts: Sequence[Tokens], width: int, cached: bool, group: int
    ) -> tuple[Tensor, dict[str, Any], Tensor]:
        """Make the first pass, and return the tokens, the model's state and the logits."""
        parts = []
        for first in range(0, len(starts), group):
            ids, state = self._begin(starts[first : first + group], width, cached)
            logits = self._forward(ids, state, is_first=True).clone()
            parts.append((ids, state, logits))
        if len(parts) == 1:
            return parts[0]
        if any(len(start) < width for start in starts):
            for ids, state, _ in parts:
                if state.get("attention_mask") is None:  # this group has no padding
                    state["attention_mask"] = ids.new_ones(len(ids), width + 1)
        states = [state for _, state, _ in parts]
        whole = {name: _joined([each[name] for each in states], -2) for name in states[0]}
        return torch.cat([part[0] for part in parts]), whole, torch.cat([part[2] for part in parts])

    @torch.inference_mode()
    def _begin(
        self, starts: Sequence[Tokens], width: int, cached: bool
    ) -> tuple[Tensor, dict[str, Any]]:
        """Return the tokens [rows, width], and the mask, positions and cache for the model."""
        for part, name in self._held:
            setattr(part, name, None)
        ids = torch.tensor([(0,) * (width - len(start)) + start for start in starts])
        mask = torch.arange(width) >= torch.tensor([[width - len(start)] for start in starts])

        # `generate` prepares all that this architecture needs, and then hands it to this function.
        def prepared(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **state: Any,
        ) -> tuple[Tensor, dict[str, Any]]:
            return input_ids, state

        device = self._module.device
        return self._module.generate(
            ids.to(device),
            attention_mask=mask.long().to(device),
            use_cache=cached,
            custom_generate=prepared,
        )

    @torch.inference_mode()
    def _forward(self, ids: Tensor, state: dict[str, Any], *, is_first: bool) -> Tensor:
        """Return the logits [rows, vocabulary] after `ids`, and bring `state` up to date."""
        module, is_new = self._module, state["use_cache"] and not is_first
        inputs = module.prepare_inputs_for_generation(
            ids, next_sequence_length=1 if is_new else None, is_first_iteration=is_first, **state
        )
        if "state" in inputs and len(ids) > 1:
            inputs["state"][:2] = [x.as_subclass(_RwkvShift) for x in inputs["state"][:2]]
        with stepping(self.device):
            outputs = module(**moved(inputs, self.device), return_dict=True)
        state |= module._update_model_kwargs_for_generation(outputs, state)
        return outputs.logits[:, -1]

    @torch.inference_mode()
    def _keep(self, ids: Tensor, state: dict[str, Any], places: list[int]) -> Tensor:
        """Keep only these rows of the batch, which may repeat, and return their tokens."""
        if places == list(range(len(ids))):
            return ids
        index = ids.new_tensor(places)

        def kept(x: Tensor, dim: int = 0) -> Tensor:
            return x.index_select(dim, index.to(x.device))

        held = list(self._held)
        for name, value in state.items():
            held += [(value, own) for own in _CACHE_STATES if hasattr(value, own)]
            if hasattr(value, "reorder_cache"):
                value.reorder_cache(index)
            elif isinstance(value, list):
                state[name] = tree_map_only(Tensor, kept, value)
            elif isinstance(value, Tensor):  # masks and positions, [..., rows, tokens]
                state[name] = kept(value, -2)
        for holder, name in held:
            setattr(holder, name, tree_map_only(Tensor, kept, getattr(holder, name)))
        return kept(ids)


class _RwkvShift(Tensor):
    """RWKV's previous token. transformers reads it without its time axis, which mixes the rows."""

    def __getitem__(self, index: Any) -> Tensor:
        return self.as_subclass(Tensor)[index][:, None]


def _joined(parts: Sequence[Any], dim: int = 0) -> Any:
    """Put the rows of like tensors together, or those of every tensor within like caches."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(list(parts), dim) if first.dim() > 1 else first  # else it is a count
    if isinstance(first, dict):
        return {key: _joined([part[key] for part in parts]) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(map(_joined, zip(*parts, strict=True)))
    if hasattr(first, "reorder_cache"):
        vars(first).update(_joined([vars(part) for part in parts]))
    return first


def _error(found: Sequence[Tensor] | str, wanted: Sequence[Tensor]) -> float:
    """Return the worst text's relative error, without the offset that a token's logits share."""
    if isinstance(found, str):
        return torch.inf

    def centred(logits: Tensor) -> Tensor:
        logits = logits.float().log_softmax(-1).clamp(min=-1e3)  # some models forbid some tokens
        return logits - logits.mean(-1, keepdim=True)

    errors = map(relative_error, map(centred, found), map(centred, wanted))
    return float(torch.tensor(list(errors)).max())  # unlike Python's, this keeps a NaN


def _pack_weights(module: Any) -> None:
    """Copy the weights into the CPU kernel's layout, if there is one and memory allows."""
    if module.get_memory_footprint() > available_memory() // 3:
        return
    for part in module.modules():
        is_plain = type(part) is nn.Linear and type(part.weight) is nn.Parameter
        if (
            is_plain
            and "forward" not in vars(part)
            and (product := prepacked(part.weight, part.bias))
        ):
            part.forward = partial(_by_rows, product)


def _by_rows(product: Product, x: Tensor) -> Tensor:
    return product(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)
