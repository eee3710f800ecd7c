import io
import os
import pickle
import random

import numpy as np
import pytest
import torch

from steelyard import SteelyardError
from steelyard.models.tensor_files import load_pickle, load_plain, unpickle

CONFIG = {
    "dtype": torch.bfloat16,
    "device": torch.device("cuda:1"),
    "attn_scale": np.sqrt(16),
    "sizes": [np.int64(3), np.float32(0.5), np.bool_(True), None],
}
PLAIN = {"dtype": "bfloat16", "device": "cuda:1", "attn_scale": 4.0, "sizes": [3, 0.5, True, None]}


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def load(tmp_path):
    def read(data):
        (tmp_path / "file.pkl").write_bytes(data)
        return load_pickle(tmp_path / "file.pkl")

    return read


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def saved_as_before_zip(value):
    return saved(value, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_config_becomes_plain_data(protocol):
    loaded = unpickle(pickle.dumps(CONFIG, protocol))
    assert repr(loaded) == repr(PLAIN)


@pytest.mark.parametrize("dump", [pickle.dumps, saved, saved_as_before_zip])
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_tensors_come_to_the_cpu(load, monkeypatch, dump, device):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: device)
    numbers = torch.arange(24.0).view(4, 6)
    tensors = {"view": numbers[1:, 2:].T, "parameter": torch.nn.Parameter(numbers.bfloat16())}
    data = dump(tensors)
    assert device.encode() in data
    torch.testing.assert_close(load(data), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("nested", [False, True])
def test_nothing_is_run(load, tmp_path, nested):
    call = Call(os.mkdir, str(tmp_path / "ran"))
    if nested:
        call = Call(torch.storage._load_from_bytes, saved_as_before_zip(call))
    with pytest.raises(SteelyardError, match=r"file\.pkl: .*could run code"):
        load(pickle.dumps({"hook_embed": call}))
    assert not (tmp_path / "ran").exists()


def test_damage_anywhere_gives_data_or_a_message(load):
    whole, rng, refused = pickle.dumps(CONFIG), random.Random(0), 0
    for at in range(len(whole)):
        with pytest.raises(SteelyardError):
            load(whole[:at])
        try:
            load(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        except SteelyardError:
            refused += 1
    assert refused > len(whole) / 2


def test_a_file_past_the_limit_is_not_read(tmp_path):
    (tmp_path / "file.pkl").write_bytes(pickle.dumps(bytes(2**20)))
    with pytest.raises(SteelyardError, match="larger than the limit"):
        load_plain(tmp_path / "file.pkl", limit_mb=1)
