"""Optimiser steps that give the same result whether or not the run is stopped and resumed."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from steelyard.core.checkpoint import Checkpoint
from steelyard.core.errors import SteelyardError


class Optimiser:
    """Wraps a torch optimiser of one tensor, as one stage of a checkpoint."""

    def __init__(self, inner: torch.optim.Optimizer, seed: int, checkpoint: Checkpoint) -> None:
        ((self._parameter,),) = (group["params"] for group in inner.param_groups)
        self._inner, self._seed = inner, seed
        found, self._update = checkpoint.stage()
        parts: dict[str, dict[str, Tensor]] = {"own": {}, "inner": {}, "notes": {}}
        for key, array in found.items():
            part, _, name = key.partition(".")
            parts[part][name] = torch.tensor(array)
        self.done = int(parts["own"].get("done", 0))
        self.notes = parts["notes"]
        """Whatever else the caller needs to carry on."""
        if found:
            self._parameter.detach().copy_(parts["own"]["parameter"])
            inner.load_state_dict(inner.state_dict() | {"state": {0: parts["inner"]}})

    @contextmanager
    def step(self) -> Iterator[torch.Generator]:
        """Gives the step's own random numbers. The body fills the gradient."""
        self._inner.zero_grad()
        (entropy,) = np.random.SeedSequence([self._seed, self.done]).generate_state(1)
        with torch.enable_grad():
            yield torch.Generator().manual_seed(int(entropy))
        if not self._parameter.grad.isfinite().all():
            raise SteelyardError(
                "The model gave gradients that are not finite. Try --dtype float32."
            )
        self._inner.step()
        self.done += 1

    def keep(self) -> None:
        """Mark this as a point to carry on from."""
        parts = {
            "own": {"done": torch.tensor(self.done), "parameter": self._parameter},
            "inner": self._inner.state[self._parameter],
            "notes": self.notes,
        }
        self._update(
            {
                f"{part}.{name}": tensor.detach().to("cpu", copy=True).numpy()
                for part, tensors in parts.items()
                for name, tensor in tensors.items()
            }
        )
