"""Find the models of a catalog that a short name stands for, or that an unknown one may mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from itertools import chain
from typing import NamedTuple

from steelyard.agreement.names import EDITIONS, MAKERS, match_names, parse, respell
from steelyard.core.errors import quote


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z\d])(?:{pattern})(?![a-z\d])")


# These are served under a name that leaves the snapshot open. Elsewhere a date or `preview`
# makes another model: DeepSeek-V3-0324 is not DeepSeek-V3.
_SERVED = re.compile(
    r"(?:chat)?gpt-[3-9](?![\d.]*[bm]|-all)|gptoss|o-\d|claude|gemini|grok|commanda(?![a-z])"
    r"|qwen[-\d.]*(?:max|plus|turbo|flash)|glm[-\d.]+plus|nova(?:pro|lite|micro)|reka(?:core|flash)"
)
_RELEASED_ONCE = re.compile(r"mistralnemo|ministral-2410|pixtral")
_MODE = (
    r"(?P<off>(?:non?|without|w/o)[-_ ]?(?:extended.)?(?:thinking|reasoning){off})"
    r"|(?P<thinking>(?:with |w/ ?)?(?:extended.|adaptive.)?"
    r"(?:thinking|{reasoning})(?:.auto|.mode)?)"
)
_SERVED_PARTS = _words(
    _MODE.format(off="|base|none", reasoning="reasoning")
    + r"|(?P<level>x?high|medium|low|minimal|(?<=\d[-_(])max|(?<=\d \()max)(?:thinking)?"
    r"|(?P<budget>(?<!gpt.4.)(?<!turbo.)\d\d?k)|(?P<preview>preview|exp|experimental|beta)"
    r"|effort|budget|api|latest"
)
_OPEN_PARTS = _words(
    _MODE.format(off="", reasoning=r"(?<=\()reasoning")  # Phi-4-reasoning is not Phi-4
    + r"|(?P<detail>(?:(?<=\db.)|(?<=\db \())a\d+b|\d+e|(?:(?<=scout.)|(?<=maverick.))17b)"
    r"|(?P<edition>v0[._]\d)"
)
_HOSTING = re.compile(r"^(?:bedrock/)?(?:us|eu|apac|global)\.|(?<!\.v3)-v[12]:0$|:free$")
_OWN_MODEL = re.compile(r"o-1-preview|gemini-2-flashthinking|geminiexp|grokbeta")
_SNAPSHOT = re.compile(r"[-:](?:(?P<revision>00\d)|(?P<year>2[3-9])(?P<month>0[1-9]|1[0-2]))(?!\d)")
_TUNING = re.compile(r"-(instruct|chat)$|(?<=\d)-base(?=-|$)|base(?=-\d|$)")
_SIZE = re.compile(r"-[\d.x]+[bm](?![a-z])")
_OFF, _THINKING = frozenset({"off"}), frozenset({"thinking"})


class _Parts(NamedTuple):
    """The core of a name, and each of the parts that people leave out of it."""

    core: str
    owner: str
    served: bool
    tuning: str
    year: str
    date: str
    """MMDD, a month alone as MM, or a revision such as 002."""
    preview: bool
    effort: frozenset[str]
    """Any of `off`, `thinking`, a level and a budget."""
    detail: frozenset[str]
    """What a mixture of experts adds to its size, as A22B does to 235B."""
    edition: str
    """An open model's v0.1 or v0.2."""

    @property
    def family(self) -> str:
        """The name's first word."""
        return self.core.partition("-")[0]

    @property
    def run(self) -> frozenset[str]:
        """The effort that an entry was run at. Claude and DeepSeek think only when asked to."""
        return self.effort or (_OFF if self.family in ("claude", "deepseek") else self.effort)

    def holds(self, short: "_Parts") -> bool:
        """Say whether this entry has every part that a name of the same core gives."""
        return (
            short.tuning in ("", self.tuning)
            and short.effort <= self.run
            and short.detail <= self.detail
            and short.edition in ("", self.edition)
            and self.date.startswith(short.date)
            and len({short.year, self.year} - {""}) < 2
            and (self.preview or bool(short.date) or not short.preview)
        )


def _parts(name: str) -> _Parts:
    text = _HOSTING.sub("", respell(name))
    if text.startswith(("opus", "sonnet", "haiku")):
        text = f"claude {text}"
    model = parse(text)
    served, own = bool(_SERVED.match(model.stem)), _OWN_MODEL.match(model.stem)
    said: dict[str, set[str]] = defaultdict(set)

    def take(word: re.Match[str]) -> str:
        if own and own[0].endswith(word[0]):
            return word[0]
        said[word.lastgroup or ""].add(word[word.lastgroup or 0])
        return ","

    if (left := (_SERVED_PARTS if served else _OPEN_PARTS).sub(take, text)) != text:
        model = parse(left)
    core, year, date, tuning = model.stem, model.year, model.day, ""
    effort = said["level"] | said["budget"] | (said.keys() & {"off", "thinking"})
    # Only Claude has levels of effort without thinking.
    if said["budget"] or (said["level"] and not core.startswith("claude")):
        effort.add("thinking")
    if not served and (tuned := _TUNING.search(core)):
        core, tuning = _TUNING.sub("", core), tuned[1] or "base"
    if core == "kimik-2" and effort == _THINKING:
        effort, tuning = set(), "thinking"
    if not served and not _RELEASED_ONCE.match(core):
        core += f"@{date}" * bool(date)
        date = ""
    elif not date and (snapshot := _SNAPSHOT.search(core)):
        core, date = _SNAPSHOT.sub("", core), snapshot["revision"] or snapshot["month"]
        year = f"20{snapshot['year']}" if snapshot["year"] else ""
    if core.startswith("nova"):
        core = core.removesuffix("-1")
    if core in ("gpt-4", "gpt-4-turbo") and date in ("1106", "0125"):
        core, said["preview"] = "gpt-4-turbo", {"preview"}
    rest = frozenset(effort), frozenset(said["detail"]), "".join(said["edition"])[-1:]
    return _Parts(core, model.owner, served, tuning, year, date, bool(said["preview"]), *rest)


def _by_core(names: Iterable[str]) -> dict[str, dict[str, _Parts]]:
    groups: dict[str, dict[str, _Parts]] = defaultdict(dict)
    for name in sorted(set(names)):
        parts = _parts(name)
        groups[parts.core][name] = parts
    return groups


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
            if parts.tuning or (parts.family in MAKERS and _SIZE.search(parts.core))
        ]
        return cls(
            2 * sum(dated) >= len(dated) > 0,
            bool(dated),
            "base" in tunings or 2 * tunings.count("") <= len(tunings) > 0,
            {parts.family for parts in models if parts.tuning},
        )

    def may_mean_chat(self, name: str, parts: _Parts) -> bool:
        """Say whether a name without a tuning may mean the chat model."""
        if parts.core.startswith("llama-4") and not parts.detail and self.has_served:
            return True  # as its hosts name it
        is_hub_id = "/" in name or "__" in name or name.casefold().endswith("-hf")
        return not (is_hub_id or self.gives_tunings or parts.family in self.tuned_families)


def full_names(names: Sequence[str], sources: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    """Map each of a user's `names` that is short for a model in `sources` to its names there.

    A short name leaves out the date, `preview`, the reasoning effort, `Instruct` or the detail of
    a mixture of experts. It never stands for an entry that another of `names` means.
    """
    yours, known = _by_core(names), _by_core(chain(*sources))
    habits, found = _Habits.of(yours), {}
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
        same = (short.run, short.tuning, short.detail)
        fits = {e: p for e, p in fits.items() if (p.run, p.tuning, p.detail) == same}
    models = {(parts.tuning, parts.detail) for parts in fits.values()}
    if len(models) != 1 or (is_entry and habits.gives_dates):
        return []
    if (tuning := models.pop()[0]) != short.tuning:
        # `Qwen2-7B` is the base model's whole name. A paper's `Qwen2 7B` is not.
        is_prose = tuning == "instruct" and re.search("[ :]", name)
        is_chat = tuning in ("instruct", "chat") and (habits.has_served or is_prose)
        if not (is_chat and habits.may_mean_chat(name, short)):
            return []
    edition = "1" if short.family == "mixtral" else short.edition  # it has had no other
    entries = [e for e, p in fits.items() if (p.owner, p.edition) == (short.owner, edition)]
    return [entry for entry in entries if short.date or not fits[entry].preview] or entries


def _set_apart(short: _Parts, entry: _Parts, rivals: Collection[_Parts]) -> bool:
    """Say whether the table has a row of its own for an effort or a snapshot that `entry` adds."""
    return any(
        (rival.effort - short.effort) & (entry.run if rival.effort != short.run else entry.effort)
        or (entry.date and rival.date and not short.date and rival.effort == short.effort)
        for rival in rivals
    )


def chat_twins(names: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """Map each name that matches a base model, but may mean its chat model, to that chat model."""
    yours, entries = _by_core(names), _by_core(known)
    habits, twins = _Habits.of(yours), {}
    for core in yours.keys() & entries.keys():
        kin = entries[core]
        key = match_names([*yours[core], *kin])
        keys = {key[entry] for entry in kin}
        for name, short in yours[core].items():
            chats = [
                entry
                for tuning in ("instruct", "chat")
                for entry, parts in kin.items()
                if parts.tuning == tuning and parts.holds(short) and parts.owner == short.owner
            ]
            is_base = key[name] in keys and not short.tuning
            if chats and is_base and habits.may_mean_chat(name, short):
                twins[name] = chats[0]
    return {name: twins[name] for name in names if name in twins}


def same_runs(sources: Sequence[Sequence[str]]) -> dict[str, str]:
    """Map entries to another source's entry for the same model, snapshot and effort.

    One of the two leaves out the model's only date or `preview`, or spells the effort differently.
    """
    held, links = [set(source) for source in sources], {}
    for kin in _by_core(chain(*sources)).values():
        if len(kin) == 1:
            continue
        snapshots = {(parts.date, parts.preview) for parts in kin.values()}
        dates, previews = map(set, zip(*snapshots, strict=True))
        is_one_snapshot = (
            len(dates - {""}) < 2
            and 1 in (len(dates), len(previews))
            and all(len({(kin[n].date, kin[n].preview) for n in s & kin.keys()}) < 2 for s in held)
        )
        runs = defaultdict(list)
        for name, parts in kin.items():
            snapshot = None if is_one_snapshot else parts.date or parts.preview
            runs[
                parts.owner, parts.tuning, parts.detail, parts.edition, parts.run, snapshot
            ].append(name)
        for run in runs.values():
            years = {kin[name].year for name in run} - {""}
            if len(years) < 2 and all(len(source.intersection(run)) < 2 for source in held):
                key = match_names(run)
                target = min(run, key=lambda n: (not kin[n].date, not kin[n].preview, len(n)))
                links |= {name: target for name in run if key[name] != key[target]}
    return links


# How a model was packed, prompted or served, which a user may choose to overlook.
_PACKING = _words(
    r"(?:bf|fp|int)\d\d?|awq|gptq|gguf|q\d(?:_[\dkms])*|\d[-_ ]?bit|(?<=instruct.)turbo|versatile"
    r"|(?<=\db.)instant|(?:\d|zero|few)[-_ ]?shot|cot|new|old|latest|llm|^nvidia(?!/)"
    r"|(?<=mini.)\d+k|(?<=small.)\d+k|(?<=medium.)\d+k"
)
_REMARK = re.compile(r"\(([a-z ]+)\)")
_EDITION = re.compile(r"[-:]2[3-9][01]\d(?!\d)|@\d+")
_NAMED_BY_EDITION = re.compile(r"[a-z]+[sx]tral|olmo|command")


def near_misses(names: Sequence[str], known: Sequence[str], most: int = 3) -> dict[str, list[str]]:
    """Suggest for each name the known ones that may be the same model. They are never merged.

    A suggestion has the name's version, size and tier, and contradicts nothing else in it.
    """
    groups = defaultdict(list)
    for entry in sorted(known):
        parts, edition = _loosely(entry)
        groups[parts.core].append((entry, parts, edition))
    families = {core.partition("-")[0] for core in groups}
    meant: Callable[[str], str] = cache(
        lambda word: next(iter(get_close_matches(word, MAKERS.keys() & families, 1, 0.85)), word)
    )

    def nearest(name: str) -> list[str]:
        short, given = _loosely(name)
        core = short.core
        if short.family not in families and short.family not in MAKERS:  # perhaps a slip
            core = core.replace(short.family, meant(short.family), 1)
        near = {
            entry: parts
            for entry, parts, edition in groups.get(core, ())
            if given <= edition and _agrees(short, parts)
        }
        if any(parts.tuning in ("", "base") and not parts.effort for parts in near.values()):
            is_chat = short.tuning not in ("", "base")
            near = {e: p for e, p in near.items() if (p.tuning not in ("", "base")) == is_chat}
        return sorted(near, key=lambda e: (near[e].preview != short.preview, len(e)))[:most]

    return {name: nearest(name) if groups else [] for name in names}


def _loosely(name: str) -> tuple[_Parts, set[str]]:
    """Take a name apart without its packing and remarks, and give its edition apart."""

    def remark(found: re.Match[str]) -> str:
        matters = _SERVED_PARTS.search(found[1]) or EDITIONS.intersection(found[1].split())
        return found[0] if matters else ""

    parts = _parts(_REMARK.sub(remark, _PACKING.sub("", respell(name))))
    if not _NAMED_BY_EDITION.match(parts.core):
        return parts, set()
    return parts._replace(core=_EDITION.sub("", parts.core)), set(_EDITION.findall(parts.core))


def _agrees(short: _Parts, entry: _Parts) -> bool:
    """Say whether two names of one core differ only in what one of them leaves out."""
    return (
        len({short.owner, entry.owner} - {""}) < 2
        and len({short.year, entry.year} - {""}) < 2
        and (entry.date.startswith(short.date) or short.date.startswith(entry.date))
        and (short.effort <= entry.run or entry.run <= short.effort)
        and short.edition in ("", entry.edition)
        and (short.detail <= entry.detail or entry.detail <= short.detail)
        and (
            not short.tuning or short.tuning == (entry.tuning or "base") or _both_chat(short, entry)
        )
    )


def _both_chat(short: _Parts, entry: _Parts) -> bool:
    return {short.tuning, entry.tuning} == {"instruct", "chat"}


def spelling_hint(unmatched: dict[str, list[str]]) -> str:
    """Write a sentence on the unmatched names' near misses, or nothing if there are none."""
    near = [f"{quote(name)} may be {quote(known[0])}" for name, known in unmatched.items() if known]
    if not near:
        return ""
    return f" Among the unmatched names, {'; '.join(near[:3])}. Confirm a name with --aliases."
