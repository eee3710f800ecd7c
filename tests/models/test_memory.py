"""Free memory, and running out of it."""

import pytest
import torch

from steelyard.models import memory

CPU, MPS = torch.device("cpu"), torch.device("mps")


@pytest.mark.parametrize("allocate", [memory.scratch, memory.zeros, torch.empty])
def test_each_way_to_take_main_memory_is_recognised_when_it_fails(allocate):
    with pytest.raises((RuntimeError, MemoryError, OSError)) as caught:
        allocate((2**55,), dtype=torch.float32, device=CPU)
    assert memory.is_out_of_memory(caught.value)


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("MPS backend out of memory (MPS allocated: 17.50 GB, other allocations: 1.00 MB)", True),
        ("Invalid buffer size: 20.00 GiB", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: out of memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_the_errors_of_other_devices_are_known_by_their_text(text, counts):
    assert memory.is_out_of_memory(RuntimeError(text)) is counts


def test_the_advice_leaves_out_what_is_already_in_use():
    assert "--d" not in str(memory.not_even_one("pair", CPU, torch.bfloat16))
    advice = str(memory.not_even_one("prompt", MPS, torch.float32, "fewer tokens"))
    assert "Try --dtype bfloat16, --device cpu, fewer tokens, shorter prompts," in advice


@pytest.mark.parametrize(("available", "free"), [(100, 6), (1, 3)])
def test_mps_has_the_less_of_metals_share_and_main_memory(monkeypatch, available, free):
    for name, size in {
        "recommended_max": 10,
        "current_allocated": 4,
        "driver_allocated": 6,
    }.items():
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size)
    monkeypatch.setattr(memory, "available_memory", lambda: available)
    assert memory.free_memory(MPS) == free


def test_a_containers_limit_is_honoured(tmp_path, monkeypatch):
    limit, statistics = tmp_path / "memory.max", tmp_path / "memory.stat"
    statistics.write_text("anon 3000\nfile 9000\n")
    monkeypatch.setattr(memory, "_CGROUP_FILES", [(limit, statistics, "anon")])
    limit.write_text("10000\n")
    assert memory.available_memory() == 7000
    limit.write_text("max\n")
    assert memory.available_memory() > 2**20
