"""A model that our decoder cannot follow, run by transformers with hooks between its layers."""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steelyard.core.errors import SteelyardError, first_line
from steelyard.models.anatomy import steady_length
from steelyard.models.copies import home_device, use_eager_attention
from steelyard.models.memory import is_out_of_memory, spelled
from steelyard.models.trial import HALF_TOLERANCE

StreamTap = Callable[[int, Tensor], Tensor]
"""Called with a layer and its output [sequences, tokens, d_model]; returns what is passed on."""

Cells = tuple[Tensor, Tensor]
"""The sequence and the position of each of some tokens."""

# The check's relative error. It compares passes of one shape, so only rounding can differ.
_FULL_PRECISION_TOLERANCE = 1e-3
_CHECK_TOKENS = 8
# A hook would also act on another thread's pass.
_ONE_PASS = threading.RLock()


class _Finished(Exception):
    """Ends a pass once its last wanted layer has run."""


@dataclass(frozen=True, eq=False)
class HookedModel:
    """A stack of layers of any kind. Only the residual stream between them can be reached."""

    reason: str
    """A sentence that names the part that our decoder cannot follow."""
    module: Any = field(repr=False)
    layers: Sequence[nn.Module] = field(repr=False)
    """What gives each layer's output. For a layer that text skips, that is the one before it."""
    d_model: int
    vocabulary: int
    max_length: int
    device: torch.device
    dtype: torch.dtype
    n_bytes: int
    layer_norm: bool
    """Whether the stream ends in a LayerNorm, which removes its mean."""
    batch_axis: int
    """The axis of a layer's output that counts the sequences. The next counts the tokens, and any
    others, such as the parallel streams of hyper-connections, are joined into one vector."""
    split_stream: bool = False
    """Whether a layer returns its addition and the stream apart, for the next norm to add up."""
    _peaks: dict[tuple[int, bool], int] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, module: Any, name: str, reason: str) -> Self:
        """Find the layers of a model's working copy, and check that hooks reach its stream."""
        try:
            return cls._found(module, reason, home_device(module))._checked()
        except SteelyardError as error:
            cause = str(error)
        except Exception as error:  # each architecture has its own way of failing
            if is_out_of_memory(error):
                raise
            cause = f"transformers cannot run it on tokens alone ({first_line(error)})"
        raise SteelyardError(f"{reason} Nor can the residual stream of {name} be patched: {cause}.")

    @property
    def n_layers(self) -> int:
        return len(self.layers)

    def padded(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Pad on the right, where no token of a causal model looks: [sequences, tokens]."""
        width = max(map(len, sequences))
        rows = [[*tokens, *[tokens[-1]] * (width - len(tokens))] for tokens in sequences]
        return torch.tensor(rows, device=self.device)

    def logits(self, tokens: Tensor, at: Cells, tap: StreamTap) -> Tensor:
        """Run the model on tokens [sequences, tokens], and give the logits [cells, vocabulary].

        They are the model's own, after any cap or scale. Its head sees only the wanted cells.
        """
        is_narrowed = False

        def narrow(head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            nonlocal is_narrowed
            is_narrowed = inputs[0].shape[:-1] == tokens.shape
            return (inputs[0][at][None], *inputs[1:]) if is_narrowed else inputs

        head = self.module.get_output_embeddings()
        with _ONE_PASS, head.register_forward_pre_hook(narrow, prepend=True):
            logits = self._run(tokens, tap).logits
        return logits[0] if is_narrowed else logits[at]

    def read(self, tokens: Tensor, tap: StreamTap, stop: int, first_position: int = 0) -> None:
        """Run only the layers before `stop`, for `tap` to see their outputs."""

        def until_stop(layer: int, x: Tensor) -> Tensor:
            x = tap(layer, x)
            if layer + 1 == stop:
                raise _Finished
            return x

        given = {}
        if first_position and "position_ids" in inspect.signature(self.module.forward).parameters:
            given["position_ids"] = first_position + torch.ones_like(tokens).cumsum(1) - 1
        with suppress(_Finished):
            self._run(tokens, until_stop, **given)

    def peak_bytes(self, length: int, *, training: bool = False) -> int:
        """Measure the memory of a pass over one sequence, with or without a backward one.

        No formula would do: a scan or a padded chunk can take a thousand times the stream's size.
        """

        def tap(layer: int, x: Tensor) -> Tensor:
            return x.detach().requires_grad_() if training and layer == 0 else x

        if (length, training) not in self._peaks:
            tokens = self._sample(length)[:1]
            with torch.set_grad_enabled(training), MemoryMeter() as meter:
                logits = self.logits(tokens, (tokens.new_zeros(1), tokens.new_zeros(1)), tap)
                if training:
                    logits.sum().backward()
            self._peaks[length, training] = meter.peak
        return self._peaks[length, training]

    def _run(self, tokens: Tensor, tap: StreamTap, **given: Tensor) -> Any:
        with _ONE_PASS, ExitStack() as hooks:
            for index, layer in enumerate(self.layers):
                hooks.enter_context(layer.register_forward_hook(partial(self._hook, tap, index)))
            return self.module(input_ids=tokens, use_cache=False, return_dict=True, **given)

    def _hook(self, tap: StreamTap, index: int, layer: object, inputs: object, output: Any) -> Any:
        parts = [output] if isinstance(output, Tensor) else list(output)
        stream = parts[0] + parts[1] if self.split_stream else parts[0]
        axes = self.batch_axis, self.batch_axis + 1
        by_token = stream.movedim(axes, (0, 1))
        if (patched := tap(index, vectors := by_token.flatten(2))) is vectors:
            return output
        stream = patched.reshape(by_token.shape).movedim((0, 1), axes)
        if self.split_stream:
            parts[:2] = torch.zeros_like(parts[0]), stream.to(parts[1].dtype)
        else:
            parts[0] = stream
        return parts[0] if isinstance(output, Tensor) else type(output)(parts)

    def _sample(self, length: int) -> Tensor:
        """Make two different sequences [2, length]. Low ids are the common tokens of most."""
        size = min(self.vocabulary, len(self.module.get_input_embeddings().weight))
        return (11 + 97 * torch.arange(2 * length, device=self.device).view(2, -1)) % size

    @classmethod
    @torch.no_grad()
    def _found(cls, module: Any, reason: str, device: torch.device) -> Self:
        """Take as the layers the largest list of modules that ran once each, in their order."""
        use_eager_attention(module)
        calls: list[tuple[nn.Module, Any]] = []
        lists = [part for part in module.modules() if isinstance(part, nn.ModuleList)]
        with ExitStack() as hooks:
            for part in {part for members in lists for part in members if part is not None}:
                hooks.enter_context(
                    part.register_forward_hook(lambda part, _, y: calls.append((part, y)))
                )
            tokens = torch.arange(3, 6, device=device)[None]
            logits = module(input_ids=tokens, use_cache=False, return_dict=True).logits
        called = {part for part, _ in calls}
        ran = [members for members in lists if called.intersection(members)]
        layers = max(ran, key=_n_bytes, default=nn.ModuleList())
        calls = [(part, y) for part, y in calls if part in layers]
        stack: list[nn.Module] = list(layers)
        in_order = [part for part in stack if part in called]
        is_once = [part for part, _ in calls] == in_order == list(dict.fromkeys(in_order))
        if not calls or not is_once or layers[0] not in called:
            raise SteelyardError("it has no list of layers that run once each, one after another")
        shape, *others = {(y if isinstance(y, Tensor) else y[0]).shape for _, y in calls}
        axes = [axis for axis in range(len(shape) - 2) if shape[axis : axis + 2] == tokens.shape]
        if others or not axes:
            raise SteelyardError("its layers do not pass on one vector for each token")
        for index, part in enumerate(stack):
            stack[index] = part if part in called else stack[index - 1]
        owner = next(part for part in module.modules() if layers in part.children())
        return cls(
            reason,
            module,
            stack,
            d_model=shape.numel() // tokens.numel(),
            vocabulary=logits.shape[-1],
            max_length=steady_length(module.config.get_text_config(decoder=True)),
            device=device,
            dtype=module.get_input_embeddings().weight.dtype,
            n_bytes=_n_bytes(module),
            layer_norm=any(isinstance(part, nn.LayerNorm) for part in owner.children()),
            batch_axis=axes[0],
        )

    @torch.no_grad()
    def _checked(self) -> Self:
        """Check that the model is causal, and find the way in which its layers pass the stream."""
        tokens = self._sample(min(_CHECK_TOKENS, self.max_length))
        plain = self.module(input_ids=tokens, use_cache=False, return_dict=True).logits
        if not plain.isfinite().all():
            dtype = spelled(self.dtype)
            raise SteelyardError(
                f"its logits are not finite in {dtype}. Check its weights, or try --dtype float32"
            )
        half = tokens.shape[1] // 2
        padded = self.padded([tokens[0, :half].tolist(), tokens[1].flip(0).tolist()])
        if not self._is_close(self._all_logits(padded)[0, :half], plain[0, :half]):
            raise SteelyardError("a token's logits depend on later tokens or on other prompts")
        for candidate in (self, replace(self, split_stream=True)):
            with suppress(TypeError, IndexError):  # the layers return no second tensor
                if candidate._reaches_stream(tokens, plain):
                    return candidate
        raise SteelyardError("what its layers return is not all that its logits are made of")

    def _reaches_stream(self, tokens: Tensor, plain: Tensor) -> bool:
        """Say whether writing the stream back does nothing, and swapping it swaps the logits."""

        def swapped_at(at: int) -> Tensor:
            return self._all_logits(tokens, lambda layer, x: x.flip(0) if layer == at else x)

        return (
            self._is_close(self._all_logits(tokens, lambda layer, x: x.clone()), plain)
            and self._is_close(swapped_at(self.n_layers - 1), plain.flip(0))
            and not torch.equal(swapped_at(0), plain)
        )

    def _all_logits(self, tokens: Tensor, tap: StreamTap = lambda layer, x: x) -> Tensor:
        cells = torch.arange(tokens.numel(), device=self.device)
        at = cells // tokens.shape[1], cells % tokens.shape[1]
        return self.logits(tokens, at, tap).unflatten(0, tokens.shape)

    def _is_close(self, logits: Tensor, wanted: Tensor) -> bool:
        # Centred, since an offset that all logits share could hide a fault.
        found, wanted = (x.float() - x.float().mean(-1, keepdim=True) for x in (logits, wanted))
        tolerance = HALF_TOLERANCE.get(self.dtype, _FULL_PRECISION_TOLERANCE)
        return bool((found - wanted).norm() <= tolerance * wanted.norm())


def _n_bytes(module: Any) -> int:
    return sum(weight.nbytes for weight in module.parameters())


class MemoryMeter(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside its block, on any device."""

    used = peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {storage.data_ptr() for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if storage.data_ptr() not in given:  # else it is a view, or was changed in place
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, n_bytes: int) -> None:
        self.used += n_bytes
        self.peak = max(self.peak, self.used)


def _storages(value: object) -> Iterator[torch.UntypedStorage]:
    return (x.untyped_storage() for x in tree_leaves(value) if isinstance(x, Tensor))
