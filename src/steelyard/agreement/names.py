"""Decide which names in several tables mean the same model.

Each name is reduced to a key that all its spellings share. `short_names` goes on to the names
that leave something out.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from steelyard.core.rows import vocabulary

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
    "accounts anyscale azure bedrock chutes deepinfra fireworks fireworksai gemini groq hf "
    "huggingface huggingfaceco models ollama openrouter replicate together togetherai vertex "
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
# Ollama's plain tags are those of the chat models.
_OLLAMA_CHAT = r"^(?:ollama/)?(?:llama|gemma|qwen2|mi[sx]tral)[\w.-]*:(?:[\dx.]+b|scout|maverick)$"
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
        (":", _OLLAMA_CHAT, r"\g<0>-instruct"),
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


@lru_cache(4096)  # a catalog's names are asked for several times
def parse(name: str) -> ModelName:
    """Take a model's name apart into its stem, owner and date."""
    text = respell(name)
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


def respell(name: str) -> str:
    """Write a name in lower case and plain signs, without footnotes or known misspellings."""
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
