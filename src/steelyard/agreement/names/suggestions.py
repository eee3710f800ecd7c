"""Known names that an unmatched one may have meant. They are only ever shown, never merged."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from steelyard.agreement.names.spelling import parse

LEAST_SIMILARITY = 0.6
_SIZE = re.compile(r"(?<=-)[\d.x]+[bm](?![a-z])")
_VERSION = re.compile(r"(?<![\d.x])\d{1,3}(?:\.\d+)*(?![\d.]|[bmktx](?![a-z])|x\d|-e(?![a-z]))")
_TIER = re.compile(r"(?<![a-z])(?:opus|sonnet|haiku|pro|flash|lite|mini|nano|small|large)(?![a-z])")


def near_misses(names: Sequence[str], known: Sequence[str], most: int = 3) -> dict[str, list[str]]:
    """For each name, the known ones that share most runs of three letters.

    Another size or version is another model, and is never among them.
    """
    if not names or not known:
        return {name: [] for name in names}
    described = [_describe(name) for name in known]
    holders = defaultdict(list)
    for place, (runs, *_) in enumerate(described):
        for run in runs:
            holders[run].append(place)
    lengths = np.array([len(runs) for runs, *_ in described])
    sizes = np.array([size for _, size, _ in described])
    versions = np.array([version for *_, version in described])

    def nearest(name: str) -> list[str]:
        runs, size, version = _describe(name)
        places = [place for run in runs for place in holders.get(run, ())]
        shared = np.bincount(np.array(places, dtype=np.intp), minlength=len(known))
        similarity = 2 * shared / (lengths + len(runs))
        near = np.flatnonzero(similarity >= LEAST_SIMILARITY)
        near = near[(sizes[near] == size) | (sizes[near] == "") | (not size)]
        is_first = np.char.startswith(versions[near], "0.") & (not version)  # Mixtral's v0.1
        near = near[(versions[near] == version) | is_first]
        return [known[i] for i in near[np.argsort(-similarity[near], kind="stable")][:most]]

    return {name: nearest(name) for name in names}


def _describe(name: str) -> tuple[set[str], str, str]:
    model = parse(name)
    text = f"  {model.stem} "
    runs = {text[i : i + 3] for i in range(len(text) - 2)} | {model.day} - {""}
    size = _SIZE.search(model.stem)
    version = _VERSION.findall(model.stem) + _TIER.findall(name.casefold())
    return runs, size[0] if size else "", " ".join(version)
