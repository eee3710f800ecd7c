"""A model must fit its device once, not twice: no job may copy its weights."""

from dataclasses import fields, is_dataclass

import pytest
import torch

from steelyard import load_model
from steelyard.circuits import discover, evaluate
from steelyard.models.hooked import MemoryMeter
from steelyard.tasks import Pair
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")

PAIRS = [Pair([1, 7, 8], [1, 9, 8], 4, 5)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def tensors_in(part):
    if isinstance(part, torch.Tensor):
        return [part]
    if isinstance(part, torch.nn.Module):
        return list(part.parameters())
    if is_dataclass(part):
        part = [getattr(part, field.name) for field in fields(part)]
    if not isinstance(part, list | tuple):
        return []
    return [found for x in part for found in tensors_in(x)]


@pytest.fixture
def one_thread():
    """A second worker's tensors would go uncounted."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_every_tensor_of_the_decoder_is_a_parameter_of_the_model(model):
    ours, theirs = tensors_in(model.decoder), model.module.parameters()
    assert set(map(address, ours)) == set(map(address, theirs))


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(
    ("family", "dtype"),
    [*((family, torch.float32) for family in tiny.CONFIGS), ("llama", torch.bfloat16)],
    ids=str,
)
def test_no_job_holds_or_keeps_a_copy(family, dtype):
    # Wide enough that a layer's weights dwarf the activations of three tokens.
    sizes = {"hidden_size": 512, "num_hidden_layers": 4}
    sizes |= {"head_dim": 128} if "head_dim" in tiny.CONFIGS[family] else {}
    sizes |= {"n_inner" if family == "gpt2" else "intermediate_size": 256}
    module = tiny.build(family, **sizes).to(dtype)
    for parameter in module.parameters():
        parameter.data /= 8  # tiny's scale suits a width of 24
    load_model(module)  # the trial of matrix products is made once, and is not a job's
    layer = sum(parameter.nbytes for parameter in module.parameters()) / 4

    with MemoryMeter() as memory:
        model = load_model(module)
        circuit = discover(model, PAIRS, "eap-ig-inputs", steps=2, progress=False)
        evaluate(model, PAIRS, circuit, progress=False)
    assert 0 < memory.peak < 2 * layer  # the live heads of one layer are gathered, then let go
    assert memory.used < layer / 50
    assert all(parameter.grad is None for parameter in module.parameters())
