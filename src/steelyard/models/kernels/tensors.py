"""Tells which tensors a kernel may read behind torch's back."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)


def are_plain(*tensors: Tensor | None) -> bool:
    """Tell whether these tensors are only numbers in memory, and no transform is following them.

    A subclass may hold no numbers. Forward-mode gradients, `torch.func` and a trace would miss the
    kernel's work, and go on to a wrong result.
    """
    for x in tensors:
        if x is not None and not (type(x) in _PLAIN and torch._C._has_storage(x)):
            return False
    return not (
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
    )
