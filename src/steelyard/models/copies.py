"""Our own copy of a transformers model, which shares its weights and can be changed freely."""

import copy
from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

# What accelerate puts on a module to move its inputs. They are bound to the original.
_DISPATCH = ("_hf_hook", "_old_forward", "forward", "to", "cuda")


@torch.inference_mode(False)  # what is made in inference mode cannot pass gradients on
def working_copy(module: Any) -> Any:
    """Copy a model's modules and configs, but not its weights.

    The copy is uncompiled, in evaluation mode, and its weights take no gradient. Hooks and settings
    that are given to it do not reach the original. If the model is spread over devices, the copy
    takes and gives tensors on `home_device`, and each part runs where its weights are.
    """
    copied = private_copy(module)
    _dispatch(copied, home_device(copied))
    devices = {weight.device.type for weight in copied.parameters()}
    # The fused kernels for experts take no float64, and elsewhere only some widths.
    if devices != {"cuda"} or copied.dtype == torch.float64:
        copied.config._experts_implementation = "eager"
    for part in copied.modules():
        if hasattr(part, "layers_are_rescaled"):
            _unshare_rwkv(part)
    return copied


def _unshare_rwkv(body: Any) -> None:
    """Copy the matrices that RWKV divides in place when it first runs."""
    for block in body.blocks:
        for part in (block.attention.output, block.feed_forward.value):
            part.weight = _frozen(part.weight.clone())


def private_copy(module: Any) -> Any:
    """Make a working copy that is not for running: nothing moves its inputs between devices.

    Weights that accelerate has offloaded are on the CPU, mapped from their files if on disk.
    """
    return _copied(module, {}, {})


def use_eager_attention(copied: Any) -> None:
    """Switch a working copy to the one attention of transformers that honours soft caps."""
    copied.config._attn_implementation = "eager"


def home_device(module: Any) -> torch.device:
    """Return where a model's activations are kept: its first accelerator, or else the CPU."""
    devices = [weight.device for weight in module.parameters()]
    if hasattr(module, "_hf_hook"):  # what looks like the meta device is offloaded
        devices = [torch.device("cpu") if d.type == "meta" else d for d in devices]
    return next((d for d in devices if d.type not in ("cpu", "meta")), devices[0])


def _copied(module: nn.Module, copies: dict[int, Any], offloaded: dict[str, Any]) -> nn.Module:
    """`offloaded` has the weights that accelerate keeps on the CPU or on disk, by their names."""
    if id(module) in copies:
        return copies[id(module)]
    if (compiled := module._modules.get("_orig_mod")) is not None:  # torch.compile's wrapper
        return _copied(compiled, copies, offloaded)
    new = copies[id(module)] = object.__new__(type(module))
    hook = vars(module).get("_hf_hook")  # an adapter's wrapper would answer for what it wraps
    for name, value in _unwrapped(vars(module)).items():
        if isinstance(value, transformers.PreTrainedConfig | transformers.GenerationConfig):
            value = copy.deepcopy(value, copies)
        elif isinstance(value, dict | set | list):
            value = value.copy()
        elif isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, new)
        if hook is None or name not in _DISPATCH:
            vars(new)[name] = value
    if hasattr(type(module), "kernel_layer_name"):  # a hub's kernel may have no backward pass
        vars(new).pop("forward", None)
    for part in getattr(hook, "hooks", [hook]):
        if getattr(part, "offload", False):
            offloaded = _offloaded(module, part)
    for name, weight in module._parameters.items():
        if weight is not None and id(weight) not in copies:
            data = offloaded.get(name, weight) if weight.is_meta else weight
            copies[id(weight)] = _frozen(data)
        new._parameters[name] = None if weight is None else copies[id(weight)]
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.is_meta:
            new._buffers[name] = offloaded.get(name, buffer)
        elif buffer is not None and name.endswith("inv_freq"):  # LongRoPE rewrites it
            new._buffers[name] = buffer.clone()
    for name, child in module._modules.items():
        prefix = f"{name}."
        own = {k.removeprefix(prefix): v for k, v in offloaded.items() if k.startswith(prefix)}
        new._modules[name] = None if child is None else _copied(child, copies, own)
    new.training = False
    return new


def _unwrapped(attributes: dict[str, Any]) -> dict[str, Any]:
    """Leave out compiled code, which would run the original, and a trainer's mixed precision."""
    plain = {name: value for name, value in attributes.items() if name != "_compiled_call_impl"}
    if forward := plain.get("forward"):
        if getattr(forward, "__module__", None) == "accelerate.utils.operations":
            forward = plain.get("_original_forward", forward)
        plain["forward"] = getattr(forward, "_torchdynamo_orig_callable", forward)
    return plain


def _offloaded(module: nn.Module, hook: Any) -> dict[str, Tensor]:
    """Fetch the tensors that one of accelerate's hooks keeps for a module, onto the CPU."""
    weights, prefix = hook.weights_map, ""
    if hasattr(weights, "prefix"):
        weights, prefix = weights.dataset, weights.prefix
    if getattr(weights, "device", None) is not None:  # it would read from disk onto a full card
        weights = copy.copy(weights)
        weights.device = None
    scope = {"recurse": hook.place_submodules, "remove_duplicate": False}
    tensors = [*module.named_parameters(**scope), *module.named_buffers(**scope)]
    return {name: weights[prefix + name] for name, tensor in tensors if tensor.is_meta}


def _frozen(weight: Tensor) -> Any:
    # A quantised weight is of a class of its own, and takes no gradient as it is.
    if type(weight) not in (nn.Parameter, Tensor):
        return weight
    if weight.is_inference():  # a backward pass can use only a normal tensor on the same memory
        layout = weight.storage_offset(), weight.shape, weight.stride()
        weight = weight.new_empty(0).set_(weight.untyped_storage(), *layout)
    return nn.Parameter(weight.detach(), requires_grad=False)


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
