"""Find the models of a catalog that a short name stands for, or that an unknown one may mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache, lru_cache
from itertools import chain
from typing import NamedTuple

from steelyard.agreement import cures
from steelyard.agreement.names import MAKERS, match_names, parse, respell
from steelyard.core.errors import quote


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z\d])(?:{'|'.join(patterns)})(?![a-z\d])")


# These are served under a name that leaves the snapshot open. Elsewhere a date or `preview`
# makes another model: DeepSeek-V3-0324 is not DeepSeek-V3.
_SERVED = re.compile(
    r"(?:chat)?gpt-(?:3\.5|[4-9](?![\d.]*[bm]|-all))|gptoss|o-\d|claude|gemini|grok|commanda\b"
    r"|qwen[-\d.]*(?:max|plus|turbo|flash)|glm[-\d.]+plus|nova(?:pro|lite|micro)|reka(?:core|flash)"
)
_RELEASED_ONCE = re.compile(r"mistralnemo|ministral-2410|pixtral")
_OWN_MODEL = re.compile(r"o-1-preview|gemini-2-flashthinking|geminiexp|grokbeta")
_TUNED_TO_THINK = re.compile(r"kimik-2$|qwen-3-(?:next|vl)|qwen.*2507")

_OFF = r"(?:non?|without|w/o)[-_ ]?(?:extended.)?(?:thinking|reasoning)"
_THINKING = r"(?:with |w/ ?)?(?:extended.|adaptive.)?thinking(?:.auto|.mode)?"
_SERVED_PARTS = _words(
    rf"(?P<off>{_OFF}|none|base)|(?P<thinking>{_THINKING}|reasoning)|(?P<budget>\d\d?k)",
    r"(?P<level>minimal|low|medium|x?high|max)(?:thinking)?|effort|budget|api|latest",
    r"(?P<preview>preview|exp|experimental|beta)",
)
_OPEN_PARTS = _words(
    rf"(?P<off>{_OFF})|(?P<thinking>{_THINKING}|(?<=\()reasoning)",  # but not Phi-4-reasoning
    r"(?P<detail>(?:(?<=\db.)|(?<=\db \())a\d+b|\d+e|(?:(?<=scout.)|(?<=maverick.))17b)",
    r"(?:v0[._:]|(?<=mini.)|(?<=small.)|(?<=medium.))(?P<edition>(?<=0.)\d|\d+k)",
)
# What Bedrock, Vertex and OpenRouter add. Bedrock's deepseek.v3-v1:0 is V3.1, so it stays whole.
_HOSTING = re.compile(
    r"^(?:bedrock/)?(?:us|eu|apac|global)\.|(?<!\.v3)(?<!claude)-v[12](?::0$|(?=@))|-1:0$|:free$"
)
_SNAPSHOT = re.compile(r"[-:](?:(?P<revision>00\d)|(?P<year>2[3-9])(?P<month>0[1-9]|1[0-2]))(?!\d)")
_TUNING = re.compile(r"-(instruct|chat)$|-?base(?=-|$)")
_SIZE = re.compile(r"-[\d.x]+[bm](?![a-z])")
_HUB_ID = re.compile(r"/|__|-hf$|-v0\.\d$", re.IGNORECASE)
_STARTS = re.compile(r"([a-z]{1,3})[a-z]*")
_CLAUDES = ("opus", "sonnet", "haiku")
_CHAT = ("instruct", "chat")


class _Parts(NamedTuple):
    """The core of a name, and each of the parts that people leave out of it."""

    core: str
    owner: str
    served: bool
    tuning: str
    year: str
    date: str
    """MMDD, a month alone as MM, or a revision such as 002."""
    preview: str
    """The first letters of `preview`, `experimental` or `beta`."""
    effort: frozenset[str]
    """Any of `off`, `thinking`, a level and a budget."""
    detail: frozenset[str]
    """What a mixture of experts adds to its size, as A22B does to 235B."""
    edition: str
    """An open model's v0.1 or v0.2, or its length of context."""

    @property
    def family(self) -> str:
        """The name's first word."""
        return self.core.partition("-")[0]

    @property
    def run(self) -> frozenset[str]:
        """The effort that an entry was run at. Claude and DeepSeek think only when asked to."""
        is_off = not self.effort and self.family in ("claude", "deepseek")
        return frozenset({"off"}) if is_off else self.effort

    @property
    def undated(self) -> "_Parts":
        """The parts that all snapshots of one run share."""
        return self._replace(year="", date="", preview="", effort=self.run)

    def holds(self, short: "_Parts") -> bool:
        """Say whether this entry has every part that a name of the same core gives."""
        return (
            short.tuning in ("", self.tuning)
            and short.effort <= self.run
            and short.detail <= self.detail
            and short.edition in ("", self.edition)
            and self.date.startswith(short.date)
            and len({short.year, self.year} - {""}) < 2
            and (short.preview in ("", self.preview) or bool(short.date))
        )


@lru_cache(4096)  # a catalog's names are asked for several times
def _parts(name: str) -> _Parts:
    text = _HOSTING.sub("", respell(name))
    if text.startswith(_CLAUDES):
        text = f"claude {text}"
    model = parse(text)
    served = bool(_SERVED.match(model.stem))
    rest, said = _take_parts(text, model.stem, _SERVED_PARTS if served else _OPEN_PARTS)
    if rest != text:
        model = parse(rest)
    core, year, date, tuning = model.stem, model.year, model.day, ""
    effort = said["level"] | said["budget"] | {mode for mode in ("off", "thinking") if said[mode]}
    # Only Claude has levels of effort without thinking.
    if said["budget"] or (said["level"] and not core.startswith("claude")):
        effort.add("thinking")
    if not served and (tuned := _TUNING.search(core)):
        core, tuning = _TUNING.sub("", core), tuned[1] or "base"
    if said["thinking"] and _TUNED_TO_THINK.match(core):
        effort, tuning = set(), "thinking"
    if not served and not _RELEASED_ONCE.match(core):
        core, date = f"{core}@{date}" if date else core, ""
    elif not date and (snapshot := _SNAPSHOT.search(core)):
        core, date = _SNAPSHOT.sub("", core), snapshot["revision"] or snapshot["month"]
        year = f"20{snapshot['year']}" if snapshot["year"] else ""
    if served and core.startswith("nova"):
        core = core.removesuffix("-1")
    if core in ("gpt-4", "gpt-4-turbo") and date in ("1106", "0125"):
        core, said["preview"] = "gpt-4-turbo", {"preview"}  # as gpt-4-1106-preview is
    preview, edition = (" ".join(sorted(said[kind])) for kind in ("preview", "edition"))
    others = preview[:3], frozenset(effort), frozenset(said["detail"]), edition
    return _Parts(core, model.owner, served, tuning, year, date, *others)


def lineage(name: str) -> tuple[str, str, str]:
    """Give a key that is equal for all efforts and snapshots of one model."""
    parts = _parts(name)
    return parts.core, parts.owner, parts.tuning


def _take_parts(text: str, stem: str, parts: re.Pattern[str]) -> tuple[str, dict[str, set[str]]]:
    """Take the words that `parts` finds out of a name, and give them by kind."""
    said: dict[str, set[str]] = defaultdict(set)

    def take(word: re.Match[str]) -> str:
        # These name a model in Qwen3 Max, gpt-4-base, gpt-4-32k and o1-preview.
        if (
            (word[0] in ("max", "base") and not stem.startswith("claude"))
            or (word.lastgroup == "budget" and not stem.startswith(("claude", "gemini")))
            or ((own := _OWN_MODEL.match(stem)) and own[0].endswith(word[0]))
        ):
            return word[0]
        said[word.lastgroup or ""].add(word[word.lastgroup or 0])
        return ","

    return parts.sub(take, text), said


def _by_core(names: Iterable[str]) -> dict[str, dict[str, _Parts]]:
    groups: dict[str, dict[str, _Parts]] = defaultdict(dict)
    for name in sorted(set(names)):
        parts = _parts(name)
        groups[parts.core][name] = parts
    return groups


def _related(names: Iterable[str], cores: Iterable[str]) -> list[str]:
    """Pass over the names of no known family, which in a large table are most."""
    starts = {core.partition("-")[0][:3] for core in chain(cores, MAKERS, _CLAUDES)}
    return [name for name in names if not starts.isdisjoint(_STARTS.findall(name.casefold()))]


class _Habits(NamedTuple):
    """How a table writes its names, which tells what it means by those that leave a part out."""

    gives_dates: bool
    has_served: bool
    gives_tunings: bool
    tuned_families: set[str]

    @classmethod
    def of(cls, groups: Mapping[str, Mapping[str, _Parts]]) -> "_Habits":
        """Find the habits of a table. One that names a base model as such gives tunings."""
        models = [parts for group in groups.values() for parts in group.values()]
        dated = [bool(parts.date) for parts in models if parts.served]
        tunings = [
            parts.tuning
            for parts in models
            if parts.tuning in (*_CHAT, "base")
            or (parts.family in MAKERS and _SIZE.search(parts.core))
        ]
        # Half are enough, unless served models show that the table is one of chat models.
        needed = (len(tunings) + 1 + bool(dated)) // 2
        return cls(
            2 * sum(dated) >= len(dated) > 0,
            bool(dated),
            "base" in tunings or sum(map(bool, tunings)) >= needed > 0,
            {parts.family for parts in models if parts.tuning},
        )

    def may_mean_chat(self, name: str, parts: _Parts) -> bool:
        """Say whether a name without a tuning may mean the chat model."""
        if parts.core.startswith("llama-4") and not parts.detail and self.has_served:
            return True  # as its hosts name it
        gives_tuning = self.gives_tunings or parts.family in self.tuned_families
        return not (gives_tuning or _HUB_ID.search(name))


def full_names(
    names: Sequence[str], sources: Sequence[Sequence[str]], written: Sequence[str] = ()
) -> dict[str, list[str]]:
    """Map each of a user's `names` that is short for a model in `sources` to its names there.

    A short name leaves out the date, `preview`, the reasoning effort, `Instruct` or the detail of
    a mixture of experts. It never stands for an entry that another of `names` means. If aliases
    have changed some names, the table's habits are read from those that were `written`.
    """
    known = _by_core(chain(*sources))
    yours = _by_core(_related(names, known))
    habits, found = _Habits.of(_by_core(_related(written, known)) if written else yours), {}
    for core in yours.keys() & known.keys():
        key, rivals = match_names([*yours[core], *known[core]]), set(yours[core].values())
        entries, meant = {key[entry] for entry in known[core]}, {}
        for name, short in yours[core].items():
            fitting = _fitting(name, short, known[core], habits, is_entry=key[name] in entries)
            meant[name] = {key[name]} | {
                key[entry] for entry in fitting if not _set_apart(short, known[core][entry], rivals)
            }
        claims = Counter(k for k, _ in {(k, key[name]) for name in meant for k in meant[name]})
        for name, keys in meant.items():
            if len(keys) > 1 and all(claims[k] == 1 for k in keys):
                found[name] = [entry for entry in known[core] if key[entry] in keys]
    return {name: found[name] for name in names if name in found}


def _fitting(
    name: str, short: _Parts, kin: Mapping[str, _Parts], habits: _Habits, *, is_entry: bool
) -> list[str]:
    """Find the entries that a name stands for, or none if they are of more than one model."""
    fits = {entry: parts for entry, parts in kin.items() if parts.holds(short)}
    if is_entry:  # then only the date can be missing
        fits = {e: parts for e, parts in fits.items() if parts.undated == short.undated}
    models = {(parts.tuning, parts.detail) for parts in fits.values()}
    if len(models) != 1 or (is_entry and habits.gives_dates):
        return []
    if (tuning := models.pop()[0]) != short.tuning:
        # `Qwen2-7B` is the base model's whole name. A paper's `Qwen2 7B` is not.
        is_prose = tuning == "instruct" and " " in name
        is_chat = tuning in _CHAT and (habits.has_served or is_prose)
        if not (is_chat and habits.may_mean_chat(name, short)):
            return []
    edition = "1" if short.family == "mixtral" else short.edition  # it has had no other
    entries = [e for e, p in fits.items() if (p.owner, p.edition) == (short.owner, edition)]
    if not short.served:  # its entry for thinking counts only where there is no other
        return [entry for entry in entries if fits[entry].effort == short.effort] or entries
    return [entry for entry in entries if short.date or not fits[entry].preview] or entries


def _set_apart(short: _Parts, entry: _Parts, rivals: Collection[_Parts]) -> bool:
    """Say whether the table has a row of its own for an effort or a snapshot that `entry` adds."""
    return any(
        (rival.effort - short.effort) & entry.run
        or (entry.date and rival.date and not short.date and rival.effort == short.effort)
        for rival in rivals
    )


def chat_twins(names: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """Map each name that matches a base model, but may mean its chat model, to that chat model."""
    entries = _by_core(known)
    yours = _by_core(_related(names, entries))
    habits, twins = _Habits.of(yours), {}
    for core in yours.keys() & entries.keys():
        kin = entries[core]
        key = match_names([*yours[core], *kin])
        keys = {key[entry] for entry in kin}
        for name, short in yours[core].items():
            chats = [e for t in _CHAT for e in kin if kin[e] == short._replace(tuning=t)]
            is_base = key[name] in keys and not short.tuning and "@" not in core
            if chats and is_base and habits.may_mean_chat(name, short):
                twins[name] = chats[0]
    return {name: twins[name] for name in names if name in twins}


def same_runs(sources: Sequence[Sequence[str]]) -> dict[str, str]:
    """Map entries to another source's entry for the same model, snapshot and effort.

    One of the two leaves out the model's only date or `preview`, or spells the effort differently.
    """
    held = [set(source) for source in sources]
    links: dict[str, str] = {}
    for kin in _by_core(chain(*sources)).values():
        if len(kin) == 1:
            continue
        snapshots = {(parts.date, parts.preview) for parts in kin.values()}
        dates, previews = map(set, zip(*snapshots, strict=True))
        is_one_snapshot = (
            max(len(dates - {""}), len(previews - {""})) < 2
            and 1 in (len(dates), len(previews))
            and all(len({(kin[n].date, kin[n].preview) for n in s & kin.keys()}) < 2 for s in held)
        )
        runs = defaultdict(list)
        for name, parts in kin.items():
            snapshot = None if is_one_snapshot else parts.date or parts.preview
            runs[parts.undated, snapshot].append(name)
        for run in runs.values():
            years = {kin[name].year for name in run} - {""}
            if len(years) < 2 and all(len(source.intersection(run)) < 2 for source in held):
                key = match_names(run)
                target = min(run, key=lambda n: (not kin[n].date, not kin[n].preview, len(n)))
                links |= {name: target for name in run if key[name] != key[target]}
    return links


# How a model was packed, prompted or served, which a user may choose to overlook.
_PACKING = _words(
    r"(?:bf|fp|int)\d\d?|awq|gptq|gguf|q\d(?:_[\dkms])*|\d[-_ ]?bit|(?<=instruct.)turbo|versatile",
    r"(?<=\db.)instant|(?:\d|zero|few)[-_ ]?shot|cot|latest|llm|^nvidia(?!/)",
)
# People write these without the release that they mean.
_NAMED_BY_RELEASE = re.compile(r"[a-z]+stral|olmo|command")
_RELEASE = re.compile(r"[-:]2[3-9][01]\d(?!\d)|@\d+")


def near_misses(names: Sequence[str], known: Sequence[str], most: int = 3) -> dict[str, list[str]]:
    """Suggest for each name the known ones that may be the same model. They are never merged.

    A suggestion has the name's version, size and tier, and contradicts nothing else in it.
    """
    groups: dict[str, dict[str, _Parts]] = defaultdict(dict)
    for entry in sorted(known):
        parts = _loosely(entry)
        groups[parts.core][entry] = parts
    families = MAKERS.keys() & {core.partition("-")[0] for core in groups}

    @cache
    def corrected(family: str) -> str:
        slips = get_close_matches(family, families, 1, 0.85)
        return slips[0] if slips and not family.startswith(tuple(MAKERS)) else family

    def nearest(name: str) -> list[str]:
        short = _loosely(name)
        mended = short.core.replace(short.family, corrected(short.family), 1)
        kin = groups.get(short.core) or groups.get(mended, {})
        tunings = _may_be_tuned(name, short, {parts.tuning for parts in kin.values()})
        # An undated entry is probably the snapshot that the catalog knows.
        dated = [parts for parts in kin.values() if parts.date]
        is_new = bool(short.date and dated) and not any(_agrees(short, parts) for parts in dated)
        near = [e for e, parts in kin.items() if parts.tuning in tunings and _agrees(short, parts)]
        near.sort(key=lambda entry: (kin[entry].preview != short.preview, len(entry)))
        return [] if is_new else near[:most]

    related = set(_related(names, groups))
    return {name: nearest(name) if name in related else [] for name in names}


def _loosely(name: str) -> _Parts:
    parts = _parts(_PACKING.sub("", respell(name)))
    if _NAMED_BY_RELEASE.match(parts.core) and (release := _RELEASE.search(parts.core)):
        return parts._replace(core=_RELEASE.sub("", parts.core), date=release[0][1:])
    return parts


def _may_be_tuned(name: str, short: _Parts, held: set[str]) -> Collection[str]:
    """Give the tunings that a name may mean, of a model that the catalog holds with `held`."""
    if (given := short.tuning) in _CHAT:
        return _CHAT
    if given == "base":  # the name without a tuning is the base model only if it has a chat model
        return ("base",) if held.isdisjoint(_CHAT) else ("base", "")
    is_whole = _HUB_ID.search(name) and not _TUNED_TO_THINK.match(short.core)
    has_both = held & {"", "base"} and held - {"", "base"}
    return (given,) if given or is_whole or has_both else held


def _agrees(short: _Parts, entry: _Parts) -> bool:
    """Say whether two names of one core differ only in what one of them leaves out."""
    return (
        len({short.owner, entry.owner} - {""}) < 2
        and len({short.year, entry.year} - {""}) < 2
        and (entry.date.startswith(short.date) or short.date.startswith(entry.date))
        and bool(entry.preview or not short.preview or short.date or not entry.date)
        and (short.effort <= entry.run or entry.run <= short.effort)
        and (short.detail <= entry.detail or entry.detail <= short.detail)
        and (short.edition == entry.edition or not (short.edition or short.date))
    )


def spelling_hint(unmatched: dict[str, list[str]]) -> str:
    """Write a sentence on the unmatched names' near misses, or nothing if there are none."""
    near = [f"{quote(name)} may be {quote(known[0])}" for name, known in unmatched.items() if known]
    if not near:
        return ""
    return f" Among the unmatched names, {'; '.join(near[:3])}.{cures.ALIASES}"
