"""Decide which names in several tables mean the same model.

First each name is reduced to a key that all its spellings share. Then it is judged among the
others: it may be short for one of them, a near miss, or an alias that the user has declared.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.rows import vocabulary
from steelyard.core.table_formats import only_sheet, visible
from steelyard.core.tables import MAX_TITLE_ROWS, TableSource, read_sheets, table_name

# Who makes which families of models, so that `owner/` is dropped only where it says nothing.
_FAMILIES = {
    "meta metallama metaai facebook": "llama codellama opt",
    "huggingfaceh4": "zephyr",
    "openai openaicommunity": "gpt chatgpt o",
    "anthropic": "claude",
    "google googledeepmind deepmind": "gemini gemma palm flan ul codegemma recurrentgemma",
    "mistral mistralai": "mistral mixtral codestral ministral pixtral magistral devstral",
    "qwen alibaba alibabacloud": "qwen qwq codeqwen",
    "deepseek deepseekai": "deepseek",
    "microsoft": "phi orca",
    "cohere cohereforai coherelabs": "command aya",
    "xai": "grok",
    "01ai zerooneai": "yi",
    "tii tiiuae": "falcon",
    "databricks": "dbrx dolly",
    "allenai ai2": "olmo tulu",
    "eleutherai": "pythia",
    "ai21 ai21labs": "jamba jurassic",
    "amazon aws": "nova titan",
    "ibm ibmgranite": "granite",
    "nvidia": "nemotron",
    "mosaicml": "mpt",
    "bigscience": "bloom bloomz",
    "lmsys": "vicuna",
    "thudm zhipu zhipuai zaiorg zai": "glm chatglm",
    "moonshot moonshotai": "kimi",
    "snowflake": "arctic",
}
MAKERS = {
    family: frozenset(makers.split())
    for makers, families in _FAMILIES.items()
    for family in families.split()
}
MAKERS["codellama"] |= {"codellama"}
# EleutherAI's GPT-J and GPT-NeoX begin as OpenAI's models do.
MAKERS["gpt"] |= {"eleutherai"}

HOSTS = vocabulary(
    "accounts anyscale azure bedrock chutes deepinfra fireworks fireworksai groq hf "
    "huggingface huggingfaceco models openrouter replicate together togetherai vertex "
    "vertexai vllm"
)
"""Services that offer other makers' models under the makers' names."""

EDITIONS = vocabulary(
    "air base chat code coder distill flash haiku instruct large lite math max medium mini moe "
    "nano nemo next opus plus preview pro small sonnet thinking tiny turbo vision vl a o r"
)
"""Words in makers' names for models. A stranger's model named with only these mimics one."""


_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_YEAR, _MONTH, _DAY = r"20[23]\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_DATE = re.compile(
    rf"(?=\d)(?<!\d)(?<!\d\.)(?:(?P<y>{_YEAR})[-_./ ]?(?P<m>{_MONTH})[-_./ ]?(?P<d>{_DAY})"
    rf"|(?P<m1>{_MONTH})[-_/](?P<d1>{_DAY})[-_/](?P<y1>{_YEAR})"
    rf"|(?P<y2>2[2-9])(?P<m2>{_MONTH})(?P<d2>{_DAY})"
    rf"|(?P<y3>{_YEAR})[-_/](?P<m3>{_MONTH})|(?P<m4>{_MONTH})[-_/](?P<y4>{_YEAR})"
    rf"|(?P<y6>2[2-9])/(?P<m6>{_MONTH})(?![-_/.]\d)"
    rf"|(?P<m5>{_MONTH})[-_/]?(?P<d5>{_DAY}))(?![a-z\d]|\.\d)"
)
_WRITTEN_DATE = re.compile(
    rf"(?<![a-z])({_MONTHS.replace(' ', '|')})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
    r"[-_. ]+(?:(\d\d?),?[-_ ]+20|20|')([23]\d)(?!\d)"
)
_FOOTNOTE = re.compile(r"(?:\s*(?:[*†‡§¶¹²³⁰⁴-⁹]|\[\d\d?\]))+$")
_OWNER = re.compile(r"(?:https?://)?((?:[\w.-]+/)+)(?=[^\W\d]|\d+-?[^\W\d_]|(?<!\d/)\d)")
# A size keeps its point, since Qwen-1.8B is not Qwen1-8B. A version does not: 3.5 is 3-5.
_SIZE = r"(?:\d+x)?\d+(?:\.\d+)?[bmkt](?![a-z])"
_TOKEN = re.compile(
    rf"({_SIZE})|(?:(?<![a-z\d])v)?(\d+(?:(?:\.|[-_ ](?!{_SIZE}))\d+(?![\dx]))*)"
    r"|([a-z]+|[^\W\d_a-z]+|[+#])"
)
_POINTS = str.maketrans("-_ ", "...")
_SIGNS = str.maketrans(
    {"\u03b1": "-alpha", "β": "-beta", "\u00d7": "x", "\u2212": "-"}
    | dict.fromkeys(map(chr, range(0x2010, 0x2016)), "-")
)
_WORDS = {"it": "instruct", "ins": "instruct", "inst": "instruct", "+": "plus", "hf": ""}
_RESPELLINGS = [
    (hint, re.compile(pattern), spelling)
    for hint, pattern, spelling in [
        ("omni", r"gpt[-_ ]?4[-_ ]?omni", "gpt-4o"),
        ("0-2024", r"gpt-4-?0(?=-2024-?05-?13)", "gpt-4o"),  # a zero for the letter
        ("35", r"gpt[-_ ]?35(?=[-_ ]turbo)", "gpt-3.5"),
        ("tuned", r"instruct(?:ion)?[-_ ]tuned", "instruct"),
        ("v0", r"(?<![a-z])v0([1-9])(?!\d)", r"v0.\1"),
        ("p", r"(?<=\d)p(?=\d(?!\d))", "."),  # v3p1, where a host allows no point
        ("_", r"(?<=-\d)_(?=\db(?![a-z]))", "."),  # Qwen-1_8B
        ("c4ai", r"c4ai[-_ ](?=command|aya)", ""),
        ("__", r"^([a-z\d-]+)__(?=[a-z])", r"\1/"),  # as harnesses name their folders
    ]
]
_TUNINGS = ("instruct", "chat")
_FREE_ORDER = ("claude", "gemini")  # Claude 4 Opus and Claude Opus 4


class ModelName(NamedTuple):
    """A model's name, taken apart."""

    stem: str
    """Family, version, edition, size and tuning."""
    owner: str = ""
    """Empty for the family's maker and for hosts."""
    year: str = ""
    day: str = ""
    """MMDD."""
    lookalike: bool = False
    """Whether the name, without its owner, would be that of the maker's original."""

    @property
    def key(self) -> str:
        """A key that is equal for all spellings of one model. The key of a key is that key."""
        dated = f"{self.stem}-{self.year}{self.day}" if self.day else self.stem
        return f"{self.owner}/{dated}" if self.owner else dated


def benchmark_key(name: str) -> str:
    """Give a key that is equal for all spellings of one benchmark."""
    key = re.sub(r"(?<=\d)\.(?=\d)", "point", scenario_key(name))
    return re.sub(r"[^\w+#]|_", "", key) or name


def plain(name: str) -> str:
    """Normalise only a name's letter case and its choice of separator."""
    return re.sub(r"[\s_-]+", "-", unicodedata.normalize("NFKC", name).strip().casefold())


def parse(name: str) -> ModelName:
    """Take a model's name apart into its stem, owner and date."""
    text = _respell(name)
    owners: list[str] = []
    if "/" in text and (path := _OWNER.match(text)):
        owners, text = re.sub(r"[-_.]", "", path[1]).split("/")[:-1], text[path.end() :]
    text, year, day = _take_date(text)
    words, sizes, tunings = _tokens(text)
    if not words:
        return ModelName(name.strip().casefold())
    words = _without_maker(words)
    makers = MAKERS.get(words[0], frozenset())
    owner = "/".join(part for part in owners if part not in makers and part not in HOSTS)
    lookalike = bool(owner and makers) and all(w in EDITIONS or w[0].isdigit() for w in words[1:])
    if words[0] in _FREE_ORDER and len(words) > 2 and _is_late_version(words):
        words[1:3] = words[2], words[1]
    return ModelName("-".join([_stem(words), *sizes, *tunings]), owner, year, day, lookalike)


def _respell(name: str) -> str:
    text = name.strip()
    if not text[-1:].isascii() or text.endswith(("*", "]")):
        text = _FOOTNOTE.sub("", text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", re.sub("[™®]", "", text)).casefold().translate(_SIGNS)
    text = text.lower()
    for hint, pattern, spelling in _RESPELLINGS:
        if hint in text:
            text = pattern.sub(spelling, text)
    return text


def _take_date(text: str) -> tuple[str, str, str]:
    """Split a name into the rest, the year and the day. A month alone stays in it, as YYMM."""
    if "20" in text or "'" in text:
        text = _WRITTEN_DATE.sub(_in_figures, text)
    dates = list(_DATE.finditer(text))
    if len(dates) != 1:
        return _DATE.sub(_compact, text) if dates else text, "", ""
    date = dates[0]
    parts = {name[0]: value for name, value in date.groupdict().items() if value}
    before, after = text[: date.start()], text[date.end() :]
    if "d" not in parts:
        return f"{before},{parts['y'][-2:]}{parts['m']}{after}", "", ""
    return (
        f"{before},{after}",
        "20" + parts["y"][-2:] if "y" in parts else "",
        parts["m"] + parts["d"],
    )


def _compact(date: re.Match[str]) -> str:
    """Rewrite one of a name's several dates without separators, where it stands."""
    return f",{re.sub('[-_./ ]', '', date[0])},"


def _in_figures(date: re.Match[str]) -> str:
    month = f"20{date[3]}-{_MONTHS.index(date[1]) // 4 + 1:02}"
    return f"{month}-{int(date[2]):02}" if date[2] else month


def _tokens(text: str) -> tuple[list[str], list[str], list[str]]:
    """Split a name into words and versions, sizes, and tunings. The last two may stand anywhere."""
    words: list[str] = []
    sizes, tunings = [], []
    for size, number, word in _TOKEN.findall(text):
        if size:
            sizes.append(size.replace(".0b", "b"))
        elif number:
            number = number.translate(_POINTS)
            while number.endswith(".0"):
                number = number[:-2]
            words.append(number)
        elif not words:
            words.append(word)
        elif (word := _WORDS.get(word, word)) in _TUNINGS:
            tunings.append(word)
        elif word:
            words.append(word)
    return words, sizes, tunings


def _without_maker(words: list[str]) -> list[str]:
    """Shorten `Meta Llama 3` to `Llama 3`."""
    for count in (2, 1):
        if count < len(words) and "".join(words[:count]) in MAKERS.get(words[count], ()):
            return _without_maker(words[count:])
    return words


def _is_late_version(words: list[str]) -> bool:
    return words[1] in EDITIONS and re.fullmatch(r"[1-9](\.\d)?", words[2]) is not None


def _stem(words: list[str]) -> str:
    """Join neighbouring words, as in Code Llama, but never neighbouring numbers."""
    stem = words[0]
    for word in words[1:]:
        after_number, is_number = stem[-1].isdigit(), word[0].isdigit()
        stem += (":" if after_number and is_number else "-" * (after_number or is_number)) + word
    return stem


# BenchBench's keys are kept with their faults, because its published figures depend on them.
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
    """Give the key by which BenchBench's leaderboard of July 2024 matches a model."""
    return _replace(_hyphenate(name), _JULY)


def november_model_key(name: str) -> str:
    """Give the key by which BenchBench's code of November 2024 matches a model."""
    key = _replace(july_model_key(name), _NOVEMBER)
    return _replace(key.rpartition("/")[2], _NOVEMBER_AFTER_OWNER)


def scenario_key(name: str) -> str:
    """Give the key by which BenchBench matches a benchmark, which it calls a scenario."""
    return _replace(_hyphenate(name), _SCENARIOS)


def _hyphenate(name: str) -> str:
    return _SPACES.sub("-", name.strip().lower()).replace("(", "").replace(")", "")


def _replace(text: str, replacements: Mapping[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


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


def match_names(names: Iterable[str]) -> dict[str, str]:
    """Give each name a key that is equal where the names mean one model.

    A name that gives no year or no owner joins the one that does, unless there are several.
    """
    parsed = {name: parse(name) for name in dict.fromkeys(names)}
    groups: dict[tuple[str, str], set[ModelName]] = defaultdict(set)
    for model in parsed.values():
        groups[model.stem, model.day].add(model)
    return {
        name: _completed(model, groups[model.stem, model.day]).key for name, model in parsed.items()
    }


def _completed(model: ModelName, group: set[ModelName]) -> ModelName:
    if len(group) == 1 or (model.owner and (model.year or not model.day)):
        return model
    years = {other.year for other in group if other.year}
    owners = {other.owner for other in group if other.owner}
    if not model.year and len(years) == 1:
        model = model._replace(year=years.pop())
    if not model.owner and len(owners) == 1 and not any(other.lookalike for other in group):
        model = model._replace(owner=owners.pop())
    return model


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


_HEADING = re.compile(
    r"(?:(?:alias(?:es)?|canonical|catalog|from|key|model|my|name|new|old|raw|same|as|to|your|yours)"
    r"[\W_]*)+",
    re.IGNORECASE,
)


def read_aliases(source: TableSource) -> dict[str, str]:
    """Read a table of two columns, with a header or not: a name, and the model that it means.

    A JSON object from names to models will do too.
    """
    sheet = only_sheet(read_sheets(source)[0], table_name(source))
    lines = [(number, cells) for number, cells in sheet.lines if not cells[0].startswith("#")]
    header = next((i for i, line in enumerate(lines[:MAX_TITLE_ROWS]) if _is_header(line[1])), None)
    order = (0, 1)
    if header is not None:
        named = [place for place, cell in enumerate(lines[header][1]) if cell.strip()]
        is_reversed = "alias" in lines[header][1][named[1]].casefold()
        order = (named[1], named[0]) if is_reversed else (named[0], named[1])
        lines = lines[header + 1 :]
    elif sheet.unit == "record" and len(lines) == 2:
        lines = [(1, pair) for pair in zip(lines[0][1], lines[1][1], strict=True)]
    pairs = []
    for number, cells in lines:
        alias, model = (visible(cells[i]) if i < len(cells) else "" for i in order)
        if not alias or not model or (header is None and any(map(str.strip, cells[2:]))):
            raise SteelyardError(
                f"{sheet.place(number)}: expected a name and the model that it stands for, found "
                f"{quote(', '.join(cells))}."
            )
        pairs.append((alias, model))
    _follow(pairs)  # to fail here, on contradictions that a dict would hide
    return dict(pairs)


def _is_header(cells: tuple[str, ...]) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()][:2]
    return len(names) == 2 and all(len(name) < 40 and _HEADING.fullmatch(name) for name in names)


def alias_targets(aliases: Mapping[str, str]) -> dict[str, str]:
    """Map the `plain` spelling of each alias to the model at the end of its chain."""
    return _follow(aliases.items())


def _follow(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    direct: dict[str, str] = {}
    for alias, model in pairs:
        earlier = direct.setdefault(plain(alias), model)
        if plain(earlier) != plain(model):
            raise SteelyardError(
                f"The alias {quote(alias)} stands for both {quote(earlier)} and {quote(model)}."
            )
    for alias, model in direct.items():
        seen = {alias}
        while plain(further := direct.get(plain(model), model)) != plain(model):
            if plain(model) in seen:
                raise SteelyardError(f"The aliases of {quote(model)} go round in a circle.")
            seen.add(plain(model))
            model = further
        direct[alias] = model
    return direct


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
