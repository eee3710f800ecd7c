"""What a column's name says of its content."""

import re
from collections.abc import Iterable, Sequence

from steelyard.agreement.names.makers import MAKERS


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# In order of preference, as `word` spells them.
MODEL = _words(
    "model models modelname modelnames modelid llm llms llmmodel llmname languagemodel aimodel "
    "modelversion modelnameorpath modelpath modelsystem modelagent modell modèle modele modelo "
    "modello модель 模型 模型名称 モデル 모델"
)
MODEL_OR_NOT = _words(
    "name fullname system systemname method methods agent checkpoint submission approach baseline "
    "engine"
)
BENCHMARK = _words(
    "scenario scenarios scenarioname benchmark benchmarks benchmarkname benchmarkmetric bench "
    "dataset datasets datasetname task tasks taskname eval evals evalname evaluation "
    "evaluationname test testset metric metrics metricname variable"
)
LABEL = MODEL + MODEL_OR_NOT + BENCHMARK
SCORE = _words("score scores value metricvalue result")
SOURCE = _words("source datasource")
TAG = _words("tag category")
METRIC = _words("metric metrics metricname")
SETTING = _words(
    "subset subtask subject split language shots shot nshot nshots numfewshot fewshot filter "
    "setting mode"
)
"""What tells two scores of one model on one benchmark apart."""
EDITION = _words(
    "size modelsize params param parameters paramsb parametersb sizeb variant version modelversion "
    "precision quantization quantisation dtype reasoningeffort effort org organization "
    "organisation owner"
)
"""What tells two models of one name apart."""
_NEVER_SCORES = {*EDITION} - {"precision"} | {
    *_words(
        "rank rankub rankstylectrl sizegb releasedate submissiondate timestamp knowledgecutoff "
        "cutoff trainingtokens license licence url notes provider modeltype aggragatedfrom "
        "aggregatedfrom lowerbound upperbound lowerisbetter higherisbetter source temperature"
    )
}
# With fractions in them these are benchmarks: POS is a tagging task, and Date is one of BBH's.
_WHOLE_NUMBERS = _words(
    "ranking position pos place no nr index idx id row level0 year releaseyear date released "
    "context contextlength contextwindow contextsize ctx maxtokens votes likes downloads hub n "
    "count samples nsamples numsamples nexamples nitems nquestions ntotal seed run runid trial "
    "link note comment comments type direction shots shot nshot nshots numfewshot"
)
_ABOUT = re.compile(
    r"(?<![a-z])(?:n?params?|parameters?|price|cost|sha|hash|revision|ci(?:95)?"
    r"|confidence interval)(?![a-z])",
    re.IGNORECASE,
)
_ERROR = re.compile(
    r"(?:^|[\W_]+)(?:std[\W_]?(?:err(?:or)?|dev)?|stdev|standard[\W_](?:error|deviation)"
    r"|s\.?e\.?m?|sd)(?:,none)?\W*$|\W*(?:±|\+/-)\W*$",
    re.IGNORECASE,
)
_LOWER = re.compile(r"[↓⬇▼]|(?:lower|smaller|less)[\W_]+(?:is[\W_]+)?better", re.IGNORECASE)
_HIGHER = re.compile(r"[↑⬆▲]|higher[\W_]+(?:is[\W_]+)?better", re.IGNORECASE)
_OFTEN_LOWER = re.compile(
    r"(?<![a-z])(perplexity|ppl|loss|errors?|wer|cer|latency|mae|r?mse|ece|fid|bpb|brier|"
    r"cost|rank|toxicity|hallucinations?)(?![a-z])",
    re.IGNORECASE,
)
_SUMMARY = _words("average avg mean median total overall grandtotal")
_BESIDE_SUMMARY = _words("sum std stdev sd min max minimum maximum")
_FAMILIES = "|".join(family for family in MAKERS if len(family) > 3)
_LIKE_MODEL = re.compile(
    rf"(?<![a-z])(?:{_FAMILIES}|(?:gpt|phi|yi|opt|glm|mpt|llm)[\W_]?\d|o[134]\b|model(?![a-z]))"
    r"|\d[bm](?![a-z])",
    re.IGNORECASE,
)
_LIKE_BENCHMARK = re.compile(
    r"bench|eval|mmlu|gsm|qa\b|swag|winog|arena|(?<![a-z])(?:arc|bbh|math|aime|mbpp|drop|squad|glue|"
    r"boolq|task|coding|reasoning|accuracy|f1|bleu)(?![a-z])",
    re.IGNORECASE,
)


def word(name: str) -> str:
    """In a corner such as `Model \\ Task`, the first part names the rows."""
    return re.sub(r"[\W_]+", "", re.split(r"[\\/]", name.casefold(), maxsplit=1)[0])


def first_of(names: Sequence[str], words: tuple[str, ...]) -> int | None:
    """The column that has the most preferred of `words` as its name, less any brackets."""
    spelled = [word(name.partition("(")[0]) for name in names]
    return next((spelled.index(wanted) for wanted in words if wanted in spelled), None)


def is_nameless(name: str) -> bool:
    return not name or re.fullmatch(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__", name) is not None


def describes_models(name: str, cells: Sequence[str] = ()) -> bool:
    """A column that may hold numbers, but no scores."""
    bare = word(name.partition("(")[0].replace("/", " "))  # org/net is no organisation
    if bare in _WHOLE_NUMBERS:
        return not any(
            re.fullmatch(r"\d\d?(\.\d*[1-9]0*|,\d\d?)|0,\d+|.*%", cell) for cell in cells[:200]
        )
    return name in ("#", "№") or bare in _NEVER_SCORES or bool(_ABOUT.search(name))


def error_of(name: str) -> str | None:
    """For a column of standard errors, what is left of its name: the benchmark's, or nothing."""
    found = _ERROR.search(name)
    return name[: found.start()] if found else None


def says_lower(name: str) -> bool:
    return bool(_LOWER.search(name))


def hints_lower(name: str) -> bool:
    return bool(_OFTEN_LOWER.search(name)) and not _HIGHER.search(name)


def summaries(names: Iterable[str]) -> set[str]:
    """Those that sum up the models. Max or SD alone may be a model."""
    spelled = {name: name.casefold().replace(" ", "").rstrip(".:") for name in set(names)}
    if set(_SUMMARY).isdisjoint(spelled.values()):
        return set()
    return {name for name, text in spelled.items() if text in _SUMMARY + _BESIDE_SUMMARY}


def model_likeness(names: list[str]) -> float:
    """From 1, where all the names look like models', to -1, where all look like benchmarks'."""
    sample = [name[:200] for name in names if name][:200]
    votes = [bool(_LIKE_MODEL.search(n)) or -bool(_LIKE_BENCHMARK.search(n)) for n in sample]
    return sum(votes) / max(len(votes), 1)
