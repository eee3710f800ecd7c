"""BenchBench's own keys, faults included: its published figures depend on them."""

import re
from collections.abc import Mapping

_JULY = {
    "β": "beta",
    "command-r+": "command-r-plus",
    "dbrx-inst": "dbrx-instruct",
    "-hf": "",
    "-": "_",
}
_NOVEMBER = {"llama_3": "llama3", "ul2": "flan-ul2"}
_NOVEMBER_AFTER_OWNER = {"meta_": "", ".": "_", "v01": "v0_1", "v02": "v0_2", "v03": "v0_3"}
_SCENARIOS = {
    "gsm-8k": "gsm8k",
    "open-book": "open",
    "closed-book": "closed",
    "agi-eval": "agieval",
    "alpacaeval2-wr": "alpacav2",
    "alpacav2,-len-adj": "alpacaeval2-lc",
    "hswag": "hellaswag",
    "obqa": "openbookqa",
    "winogrande": "winog",
    "winog": "winogrande",
    "-": "_",
}
_SPACES = re.compile(" {1,3}")


def july_model_key(name: str) -> str:
    return _replace(_hyphenate(name), _JULY)


def november_model_key(name: str) -> str:
    key = _replace(july_model_key(name), _NOVEMBER)
    return _replace(key.rpartition("/")[2], _NOVEMBER_AFTER_OWNER)


def scenario_key(name: str) -> str:
    return _replace(_hyphenate(name), _SCENARIOS)


def _hyphenate(name: str) -> str:
    return _SPACES.sub("-", name.strip().lower()).replace("(", "").replace(")", "")


def _replace(text: str, replacements: Mapping[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text
