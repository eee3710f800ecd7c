"""Hypothesis strategies that spoil a sound file, the same way on every run."""

import io
import json
import zipfile

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

quickly = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

_ODD = [None, True, 0, -1, 1, 2**40, 10**30, 0.5, float("nan"), float("inf"), "", "..", "\0"]
JSON = st.sampled_from([*_ODD, "\ud800", "../a.safetensors", [], {}, [[]], [0.5], {"a": None}])
TENSORS = st.builds(
    lambda shape, value, dtype: torch.full(shape, value).to(dtype),
    st.lists(st.sampled_from([0, 1, 4, 64]), max_size=3),
    st.sampled_from([0.0, 1.0, 1e30, float("nan")]),
    st.sampled_from(
        [torch.float32, torch.float64, torch.half, torch.long, torch.bool, torch.cfloat]
    ),
)
NAMES = st.text("ab_-.,() é\n\x1b<%", min_size=1, max_size=6).filter(lambda name: name.strip("."))


def spoil(data, file):
    """Change one part of what the file holds, or else some of its bytes."""
    content = file.read_bytes()
    if data.draw(st.integers(0, 3)) == 3 or file.suffix == ".safetensors":
        at = data.draw(st.integers(0, len(content)))
        rest = content[at + data.draw(st.sampled_from([0, 1, 8, len(content)])) :]
        file.write_bytes(content[:at] + data.draw(st.binary(max_size=8)) + rest)
    elif zipfile.is_zipfile(file):
        torch.save(_changed(data, torch.load(io.BytesIO(content)), JSON | TENSORS), file)
    else:
        file.write_text(json.dumps(_changed(data, json.loads(content), JSON)))


def _changed(data, value, others):
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 7)) == 7:
        return data.draw(others)
    key = data.draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
    if data.draw(st.integers(0, 7)) == 7:
        del value[key]
    else:
        value[key] = _changed(data, value[key], others)
    return value
