"""Stored responses, items and folders are found by these values, which release 0.1.0 wrote."""

import pytest

from steelyard.core import item_keys
from steelyard.core.hashing import digest, safe_name
from steelyard.core.intervals import items_hash


def test_stored_hashes_keep_their_values():
    request = [{"role": "user", "content": "héllo"}, 3, 0.5, None]
    assert digest(request) == "d4de61822d9d913af2a3cbbba5eee439"
    assert digest(request, 6) == "d4de61"
    assert digest({"b": 1, "a": [2]}, 64) == (
        "41ff4104bc489a1b119b42f479459c997ebbabb27d88a685fab2a7a52089feb5"
    )
    assert items_hash("abc", ["x", 1]) == (
        "8205cb71592cb9bbb6adef791ccca9dd48ce6062f3d99eda842e24cefcdb357c"
    )
    assert item_keys(["a", "a"]).tolist() == [-2249195574665021422, 5635535206041787705]


@pytest.mark.parametrize(
    ("text", "options", "name"),
    [
        ("Qwen2.5-0.5B", {}, "Qwen2.5-0.5B"),
        ("../my model (v2)", {}, "my-model-v2"),
        ("..", {}, "unnamed"),
        ("dbm+pca", {}, "dbm-pca"),
        ("dbm+pca", {"keep": "+"}, "dbm+pca"),
        ("Zoë's data", {"length": 5}, "Zoë-s"),
        (".rows (1)", {"trim": False}, ".rows-1-"),
    ],
)
def test_safe_names(text, options, name):
    assert safe_name(text, **options) == name
