"""Our own copy of a transformers model, which shares its weights and can be changed freely."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

# What accelerate puts on a module to move its inputs. They are bound to the original.
_DISPATCH = ("_hf_hook", "_old_forward", "forward", "to", "cuda")


def working_copy(module: Any) -> Any:
    """Copy a model's modules and configs, but not its weights.

    The copy is in evaluation mode and its weights take no gradient. Hooks that are added to it, and
    settings that are changed, do not reach the original. If the model is spread over devices, the
    copy takes and gives tensors on `home_device`, and each part runs where its weights are.
    """
    copied = _copied(module, {}, {})
    _dispatch(copied, home_device(copied))
    return copied


def home_device(module: Any) -> torch.device:
    """Return where a model's activations are kept: its first accelerator, or else the CPU."""
    devices = [weight.device for weight in module.parameters()]
    return next((d for d in devices if d.type not in ("cpu", "meta")), devices[0])


def _copied(module: nn.Module, copies: dict[int, Any], offloaded: dict[str, Any]) -> nn.Module:
    """`offloaded` has the weights that accelerate keeps on the CPU or on disk, by their names."""
    if id(module) in copies:
        return copies[id(module)]
    new = copies[id(module)] = object.__new__(type(module))
    hook = getattr(module, "_hf_hook", None)
    for name, value in vars(module).items():
        if isinstance(value, transformers.PreTrainedConfig | transformers.GenerationConfig):
            value = copy.deepcopy(value, copies)
        elif isinstance(value, dict | set):
            value = value.copy()
        if hook is None or name not in _DISPATCH:
            vars(new)[name] = value
    for part in getattr(hook, "hooks", [hook]):
        if getattr(part, "offload", False):
            named = module.state_dict() if part.place_submodules else module._parameters
            offloaded = {name: part.weights_map[name] for name in named if name in part.weights_map}
    for name, weight in module._parameters.items():
        if weight is not None and id(weight) not in copies:
            data = offloaded.get(name, weight) if weight.is_meta else weight
            copies[id(weight)] = _frozen(data)
        new._parameters[name] = None if weight is None else copies[id(weight)]
    for name, child in module._modules.items():
        prefix = f"{name}."
        own = {k.removeprefix(prefix): v for k, v in offloaded.items() if k.startswith(prefix)}
        new._modules[name] = None if child is None else _copied(child, copies, own)
    new.training = False
    return new


def _frozen(weight: Tensor) -> Any:
    # A quantised weight is of a class of its own, and takes no gradient as it is.
    is_plain = type(weight) in (nn.Parameter, Tensor)
    return nn.Parameter(weight.detach(), requires_grad=False) if is_plain else weight


def _dispatch(module: nn.Module, home: torch.device) -> None:
    """Send the inputs of each largest part that lies on another device there, and back."""
    devices = {weight.device for weight in module.parameters()}
    if len(devices) == 1 and home not in devices and not isinstance(module, nn.ModuleList):
        (device,) = devices
        _move_buffers(module, device, recurse=True)
        module.register_forward_pre_hook(lambda _, *both: moved(both, device), with_kwargs=True)
        module.register_forward_hook(lambda _, __, output: moved(output, home), prepend=True)
        return
    _move_buffers(module, home, recurse=False)
    for child in module.children():
        _dispatch(child, home)


def _move_buffers(module: nn.Module, device: torch.device, *, recurse: bool) -> None:
    for part in module.modules() if recurse else [module]:
        part._buffers = moved(part._buffers, device)


def moved(value: Any, device: torch.device) -> Any:
    """Move every tensor in some nested tuples, lists and dictionaries."""
    return tree_map_only(Tensor, lambda x: x.to(device), value)
