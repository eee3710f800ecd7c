"""Find the models of a catalog that a short name stands for, or that an unknown one may mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steelyard.agreement.names import match_names, parse
from steelyard.core.errors import quote

# Only these families are served under a name that leaves the snapshot open. Elsewhere a date
# makes another model: DeepSeek-V3-0324 is not DeepSeek-V3.
_SERVED = re.compile(r"gpt-[3-9]|gptoss|o-\d|claude|gemini|grok")
_EFFORT = re.compile(
    r"(?<![a-z\d])(?:(?:x?high|medium|low|minimal)(?:[-_ ]?(?:effort|thinking))?|nothinking|base"
    r"|thinking(?:[-_ ](?:\d+k|auto))?|(?<=_)\d+k)(?![a-z\d])"
)
_PREVIEW = re.compile(r"(?<![a-z])preview(?![a-z])")
_MONTH_AND_YEAR = re.compile(r"(?<![\d.])(?<!\d\d[-_/])(?:0[1-9]|1[0-2])-20[23]\d(?!\d)")
_TUNING = re.compile(r"-(instruct|chat)$")


class _NameParts(NamedTuple):
    """The core of a name, and each of the parts that people leave out of it."""

    core: str
    date: str = ""
    preview: bool = False
    effort: str = ""
    tuning: str = ""


def full_names(names: Sequence[str], sources: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    """Map each of a user's `names` that is short for a model in `sources` to its names there.

    A short name leaves out the date, `preview`, the reasoning effort or `Instruct`. It stands for
    the snapshots and efforts of one model, and never for one that another of `names` means.
    """
    parts = {name: _parts(name) for name in {*names}.union(*sources)}
    by_core, holders = defaultdict(list), defaultdict(set)
    for name in dict.fromkeys(name for source in sources for name in source):
        by_core[parts[name].core].append(name)
    key = match_names([*names, *(other for name in names for other in by_core[parts[name].core])])
    for place, source in enumerate(sources):
        for name in key.keys() & source:
            holders[key[name]].add(place)
    names_tunings = any(parts[name].tuning for name in names)
    found = {}
    for name in names:
        kin = by_core[parts[name].core]
        longer = _nearest(parts[name], {other: parts[other] for other in kin})
        if key[name] in holders:
            # It is a model in its own right, unless it only lacks a date that no source sets apart.
            longer = [n for n in longer if parts[n]._replace(date="") == parts[name]]
            if any(holders[key[n]] & holders[key[name]] for n in longer if key[n] != key[name]):
                continue
        elif names_tunings or " " not in name or by_core.get(_parts(f"{name} base").core):
            # `Qwen2-7B` is the base model's whole id. Only a paper's `Qwen2 7B` may be short.
            longer = [other for other in longer if parts[other].tuning == parts[name].tuning]
        if {key[other] for other in longer} - {key[name]}:
            found[name] = [n for n in kin if n in longer or key[n] == key[name]]
    dated = sum(bool(parts[name].date) for name in names)
    if dated >= len(found):  # a table that gives dates as a rule means its other names as they are
        found = {name: longer for name, longer in found.items() if key[name] not in holders}
    meant = {name: {key[name], *map(key.__getitem__, found.get(name, ()))} for name in names}
    claims = Counter(one for keys in meant.values() for one in keys)
    return {name: found[name] for name in found if all(claims[k] == 1 for k in meant[name])}


def _parts(name: str) -> _NameParts:
    model = parse(name)
    if not _SERVED.match(model.stem):
        tuning = _TUNING.search(model.stem)
        core = model._replace(stem=_TUNING.sub("", model.stem)).key
        return _NameParts(core, tuning=tuning[1] if tuning else "")
    text = name.casefold()
    effort = re.sub(r"[\W_]|effort", "", "".join(_EFFORT.findall(text)))
    month = "".join(_MONTH_AND_YEAR.findall(text))
    if model.stem.startswith("o-1-preview"):  # a model of its own, which o1 replaced
        return _NameParts(model._replace(year="", day="").key, model.day)
    model = parse(_MONTH_AND_YEAR.sub(" ", _PREVIEW.sub(" ", _EFFORT.sub(" ", text))))
    core = model._replace(year="", day="").key
    return _NameParts(core, model.day or month, bool(_PREVIEW.search(text)), effort)


def _nearest(short: _NameParts, known: dict[str, _NameParts]) -> list[str]:
    """Find the known names that hold all that `short` says, and add no more than they must."""
    previews = {parts.date for parts in known.values() if parts.preview} - {""}

    def added(parts: _NameParts) -> tuple[bool, bool, bool]:
        is_preview = (parts.preview or parts.date in previews) and not short.preview
        return parts.tuning != short.tuning, is_preview, parts.effort != short.effort

    fitting = {
        name: parts
        for name, parts in known.items()
        if all(not given or given == part for given, part in zip(short, parts, strict=True))
    }
    least = min(map(added, fitting.values()), default=None)
    nearest = [name for name, parts in fitting.items() if added(parts) == least]
    return nearest if {known[name].tuning for name in nearest} <= {short.tuning, "instruct"} else []


LEAST_SIMILARITY = 0.6
_SIZE_IN_STEM = re.compile(r"(?<=-)[\d.x]+[bm](?![a-z])")
_VERSION = re.compile(r"(?<![\d.x])\d{1,3}(?:\.\d+)*(?![\d.]|[bmktx](?![a-z])|x\d|-e(?![a-z]))")
_TIER = re.compile(r"(?<![a-z])(?:opus|sonnet|haiku|pro|flash|lite|mini|nano|small|large)(?![a-z])")


def near_misses(names: Sequence[str], known: Sequence[str], most: int = 3) -> dict[str, list[str]]:
    """Suggest for each name the known ones that share most runs of three letters with it.

    They are only shown, never merged. Another size or version is another model, and is left out.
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
    size = _SIZE_IN_STEM.search(model.stem)
    version = _VERSION.findall(model.stem) + _TIER.findall(name.casefold())
    return runs, size[0] if size else "", " ".join(version)


def spelling_hint(unmatched: dict[str, list[str]]) -> str:
    """Write a sentence on the unmatched names' near misses, or nothing if there are none."""
    near = [f"{quote(name)} may be {quote(known[0])}" for name, known in unmatched.items() if known]
    return f" Among the unmatched names, {'; '.join(near[:3])}: see --aliases." if near else ""
