"""Tell from a column's heading what it holds, and which way its scores run."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Literal

from steelyard.agreement.names import MAKERS

Direction = Literal["higher", "lower", "either"]


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Headings for each role of a column, in order of preference and as `word` spells them.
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
"""Columns that tell apart two scores of one model on one benchmark."""
EDITION = _words(
    "size modelsize params param parameters paramsb parametersb sizeb variant version modelversion "
    "precision quantization quantisation dtype reasoningeffort effort org organization "
    "organisation owner"
)
"""Columns that tell apart two models of one name."""
STAGE = _words("step epoch globalstep trainingstep checkpoint ckpt")
"""Columns that tell apart the checkpoints of one training run."""
QUESTION = tuple(
    unit + number
    for unit in _words("question item sample example instance problem doc prompt case query")
    for number in ("", *_words("id idx index no nr num number"))
) + _words("qid qno taskid testid testcase uid uuid")
RUN = tuple(
    unit + number
    for unit in _words("seed randomseed run trial repeat repetition replicate rep fold attempt")
    for number in ("", *_words("id idx index no number"))
)
OF_QUESTION = _words(
    "answer prediction pred predicted gold target label reference response output expected "
    "correctanswer goldanswer modelanswer groundtruth confidence difficulty level"
)
"""Columns that a row for one question holds beside its score."""
_NEVER_SCORES = {*EDITION} - {"precision"} | {
    *_words(
        "rank rankub rankstylectrl sizegb releasedate submissiondate timestamp knowledgecutoff "
        "cutoff trainingtokens license licence url notes provider modeltype aggragatedfrom "
        "aggregatedfrom lowerbound upperbound lowerisbetter higherisbetter source temperature"
    )
}
# With fractions in them these are benchmarks: POS is a tagging task, and Date is one of BBH's.
_WHOLE_NUMBERS = {
    *QUESTION,
    *RUN,
    *STAGE,
    *_words(
        "ranking position pos place no nr index idx id row level0 year releaseyear date released "
        "context contextlength contextwindow contextsize ctx hub link note comment comments type "
        "direction shots shot nshot nshots numfewshot batchsize frames layers open opensource "
        "openweights"
    ),
}
# A name is known by its last word but for these: `Cost per task` is a cost, and `Cost-QA` is not.
_MODIFIERS = _words(
    "avg average mean median total overall none value pct percent percentage in usd dollars b m k "
    "billion billions million millions gb mb ms s sec seconds minutes hours chars words used"
)
_QUALIFIERS = _words(
    "active api blended commit completion confidence context eval git inference input max model n "
    "num output prompt reasoning release response run source task token train training wall"
)
_ALWAYS_ABOUT = _words("cost costs param params nparams parameters tokens length len runtime url")
_ABOUT = _words(
    "ci interval bound price pricing sha hash revision size time duration elapsed steps turns "
    "speed throughput memory vram flops date id link rank version parameter"
)
"""These also end benchmarks' names, as in `Belief Revision`, so the other words must fit too."""
_BOUNDS = _words("lower upper lb ub low high lo hi min max plus minus")
SUCCESSES = _words("correct right solved resolved passed passes success successes wins won")
TOTALS = _words(
    "n total count questions items samples examples problems instances tasks attempts attempted "
    "games battles comparisons"
)
_COUNTED = {
    *SUCCESSES,
    *TOTALS,
    *_words(
        "num number no of incorrect wrong failed losses lost draws ties votes likes downloads "
        "runs seeds trials skipped invalid answered unanswered sample question vote support "
        "nsamples numsamples nexamples nitems nquestions ntotal"
    ),
}
_COUNT = re.compile(
    r"^(?:n|N|[nN]um|nb)_|^#|^(?i:number|no\.?|count)[ _]of[ _]|\(n\)$"
    r"|_(?:count|n|samples|questions|examples)$"
)
_OUTCOMES = _words("pass match em acc accuracy score result outcome win grade verdict ok")
_DEVIATION = r"std[\W_]?(?:err(?:or)?|dev)?|st[\W_]?dev|standard[\W_]?(?:error|deviation)s?"
_ERROR = re.compile(
    rf"(?:^|[\W_]+)(?:{_DEVIATION}|s\.?e\.?m?|sd)(?:,[\w-]+|\W*%)?\W*$|\W*(?:±|\+/-)\W*$"
    rf"|^(?:{_DEVIATION}|sem?|sd)(?:[ _]of)?[ _(]+",
    re.IGNORECASE,
)
_SPREAD = re.compile(
    rf"(?<![a-z])(?:(?:{_DEVIATION})(?![a-z-])|(?:variance|margin.of.error|error.(?:bar|margin)s?"
    r"|p.?value)\W*$)|_(?:var|se|sd|sem)$|±|\+/-",
    re.IGNORECASE,
)
_LOWER = re.compile(r"[↓⬇▼]|(?:lower|smaller|less)[\W_]+(?:is[\W_]+)?better", re.IGNORECASE)
_HIGHER = re.compile(r"[↑⬆▲]|(?:higher|larger|more)[\W_]+(?:is[\W_]+)?better", re.IGNORECASE)
# `1 - WER` and `100-accuracy`, but not `1-shot WER` or `Task 1 - accuracy`.
_COMPLEMENT = re.compile(r"(?:^|\()1(?:00)?%? ?[-\u2212] ?(?!shot)([a-z][^)]*)", re.IGNORECASE)
# Measures that are better when lower wherever they stand in a name, as in `PPL WikiText`.
_LOWER_MEASURES = re.compile(
    r"\b(?:perplexity|ppl|bp[bc]|bits per (?:byte|char\w*)|nll|cross entropy|log ?loss|brier|ece"
    r"|[wcte]er|mae|r?mse|rmsle|s?mape|crps|fid|lpips|f[pn]r|latency|ttft|edit distance"
    r"|time to first token|inaccuracy|(?:wrong|incorrect|unsafe|harmful) (?:answers|responses|rate)"
    r"|(?:err|error|failure|fail|miss|mistake|hallucination|toxicity|violation|jailbreak|defect"
    r"|misclassification|attack success|over ?refusal|false \w+) (?:rate|ratio)s?"
    r"|fehler(?:quote|rate)|taux d erreurs?|tasa de error(?:es)?|taxa de erros?"
    r"|tasso di errore|foutpercentage)\b"
    r"|错误率|困惑度|誤り率|エラー率|오류율"
)
_FAULTS = _words(
    "error errors err loss mistakes failures violations regret incorrect wrong failed hallucinated "
    "misses fehler erreur erreurs errores erro erros errore errori ошибка ошибки ошибок"
)
_EXPENSES = _words("cost costs price rank time duration runtime")
_EITHER_WAY = _words(
    "toxicity hallucination hallucinations bias refusal refusals harm harmfulness asr sycophancy "
    "jailbreak jailbreaks distance risk"
)
_ACHIEVEMENT = re.compile(
    r"^ (?:qa|bench|benchmark|eval|sonar)\b|\b(?:acc|accuracy|f|auc|auroc|recall|precision|pass|win"
    r"|detect\w*|correction|identification|classification|locali[sz]ation|analysis|recovery|handling"
    r"|repair|spotting|finding|fixing|reasoning|prediction|aversion|resistance|robustness|reduction"
    r"|free)\b"
)
"""After a word for errors, one of these makes the name that of a task, or of their absence."""
_NEGATIONS = _words("non no anti inverse neg")
_SUMMARY = _words(
    "average averages avg mean median total totals overall grandtotal subtotal sum std stdev "
    "stddev deviation all gesamt summe mittelwert durchschnitt moyenne promedio média totale "
    "итого среднее всего 平均 平均值 平均値 合计 总计 合計 평균 합계"
)
_OF_SUMMARY = _words(
    "of over across the model models llms score scores result accuracy macro micro weighted grand "
    "column standard dev open closed source proprietary"
)
_BESIDE_SUMMARY = _words("sd se min max minimum maximum best worst count")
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
    """Reduce a heading to letters and digits. Of `Model \\ Task`, only the first part counts."""
    return re.sub(r"[\W_]+", "", re.split(r"[\\/]", name.casefold(), maxsplit=1)[0])


def first_of(names: Sequence[str], words: tuple[str, ...]) -> int | None:
    """Find the column whose name, without any brackets, comes earliest in `words`."""
    spelled = [word(name.partition("(")[0]) for name in names]
    return next((spelled.index(wanted) for wanted in words if wanted in spelled), None)


def is_nameless(name: str) -> bool:
    """Tell whether a heading is blank, or is one that pandas made up for an index."""
    return not name or re.fullmatch(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__", name) is not None


@lru_cache(maxsize=4096)
def terms(name: str) -> tuple[str, ...]:
    """Split a name into words without numbers, however they are joined: `evalLoss`, `eval_loss`."""
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def subject(name: str) -> list[str]:
    """List the words that say what a column holds, the chief one last."""
    text = re.split(r"(?<=\w)[ _]per[ _]| ?[(\[]", name, maxsplit=1)[0]
    return [term for term in terms(text) if term not in _MODIFIERS]


def describes_models(name: str, cells: Sequence[str] = (), beside: Sequence[str] = ()) -> bool:
    """Tell whether a column, such as a size or a cost, holds facts about models and no scores.

    `beside` are the names of the columns next to it.
    """
    bare = word(name.partition("(")[0].replace("/", " "))  # org/net is no organisation
    if bare in _WHOLE_NUMBERS:
        return _are_whole(cells)
    if name.casefold() == "memory":  # with no unit it is an ability
        return False
    if name in ("#", "№") or bare in _NEVER_SCORES or "$" in name:
        return True
    words = subject(name)
    core = [term for term in words if term not in _BOUNDS]
    others = [subject(other) for other in beside if other != name]
    if not core:
        return bool(words) and set(words) <= {"lower", "upper", "lb", "ub"}
    if core != words and core in ([w for w in other if w != "score"] for other in others):
        return True  # `MMLU low` and `MMLU high`, beside `MMLU`
    known = {*_QUALIFIERS, *_ABOUT, *_ALWAYS_ABOUT, *(term for other in others for term in other)}
    if core[-1] in _ALWAYS_ABOUT or (core[-1] in _ABOUT and known.issuperset(core)):
        return True
    # `price_input`, `ci_mmlu` and `MMLU (95% CI)`
    is_led = core[0] in (*_ALWAYS_ABOUT, "price", "ci") and "-" not in name
    rest = [term for term in core[1:] if term not in _QUALIFIERS]
    is_bracketed = core in others and terms(name)[-1] in ("ci", "cost", "tokens", "rank")
    return is_bracketed or (is_led and (not rest or rest in others) and "reasoning" not in core)


def is_count(name: str, cells: Sequence[str] = (), beside: Collection[str] = ()) -> bool:
    """Tell whether a column counts wins, questions or votes. `Total Recall` does not."""
    words = terms(name)
    if is_outcome(name) and are_binary(cells):
        return False
    rest = tuple(term for term in words if term not in _COUNTED)
    is_counted = rest != words and (not rest or rest in map(terms, beside))  # `MMLU correct`
    return (is_counted or bool(_COUNT.search(name))) and _are_whole(cells)


def is_statistic(name: str, cells: Sequence[str] = ()) -> bool:
    """Tell whether a row among benchmarks or metrics is one such as `stderr` or `n_questions`."""
    is_score = not set(terms(name)).isdisjoint(SUCCESSES) or word(name) == "total"
    return is_spread(name) or (is_count(name, cells) and (not is_score or name.startswith("n_")))


def is_outcome(name: str) -> bool:
    """Tell whether a column may say if a model got one question right."""
    return not set(terms(name)).isdisjoint(SUCCESSES + _OUTCOMES)


def are_binary(cells: Iterable[str]) -> bool:
    """Tell whether a column holds only 0 and 1, apart from blanks."""
    return {"0", "1"} >= {cell.strip().removesuffix(".0") for cell in set(cells)} - {""} != set()


def _are_whole(cells: Sequence[str]) -> bool:
    fraction = re.compile(r"\d\d?(\.\d*[1-9]0*|,\d\d?)|0,\d+|.*%|\d{3,}\.\d?[1-9]")
    return not any(fraction.fullmatch(cell.strip()) for cell in cells[:200])


def error_of(name: str) -> str | None:
    """Give the benchmark named by a column of standard errors: "" if none, None if not one."""
    found = _ERROR.search(name)
    return name[: found.start()] + name[found.end() :] if found else None


def is_spread(name: str) -> bool:
    """Tell whether a name is that of a measure of uncertainty. `Bench-SE` is not."""
    return bool(_SPREAD.search(name))


def marked_direction(name: str) -> Direction | None:
    """Read which scores are best from an arrow, or from words such as `lower is better`."""
    return "lower" if _LOWER.search(name) else "higher" if _HIGHER.search(name) else None


def named_direction(name: str) -> Direction | None:
    """Infer which scores are best from a measure's name. `Toxicity` is used either way."""
    text, words = " ".join(terms(name)), subject(name)
    if complement := _COMPLEMENT.search(name):
        if named_direction(complement[1][:80]) in ("lower", "either"):
            return "higher"
        if terms(complement[1])[0] in ("acc", "accuracy", "f", "em", "recall", "precision", "auc"):
            return "lower"
    if not set(_NEGATIONS).isdisjoint(terms(name)):
        return None
    if words[-1:] and words[-1] in _EXPENSES and describes_models(name):
        return "lower"  # a benchmark only because the user has named it as one
    bracketed = subject(name.partition("(")[2])
    if any(part[-1] in _FAULTS for part in (words, bracketed) if part):
        return "higher" if _ACHIEVEMENT.search(" ".join(bracketed)) else "lower"
    if measures := list(_LOWER_MEASURES.finditer(text)):
        return "higher" if _ACHIEVEMENT.search(text[measures[-1].end() :]) else "lower"
    if _ACHIEVEMENT.search(text[len(text.partition(" ")[0]) :]) or _ACHIEVEMENT.match(text):
        return "higher"
    if words[:1] and words[0] in _FAULTS:
        return "lower" if words[1:2] in (["on"], ["val"], ["test"]) else "either"
    words = [term for term in words if term not in ("score", "rate", "index")]
    # A longer name is a title, and says no more of its direction than any other.
    return "either" if 0 < len(words) < 3 and words[-1] in _EITHER_WAY else None


def summaries(names: Iterable[str]) -> set[str]:
    """Find the names, such as `Average`, that sum up the others.

    `Mean Teacher` is a model, and so may `Max` be, unless another summary stands beside it.
    """
    spelled = {name: terms(name.partition("(")[0]) for name in set(names) if len(name) < 80}
    found = {
        name
        for name, words in spelled.items()
        if not set(words).isdisjoint(_SUMMARY)
        and set(words) <= {*_SUMMARY, *_OF_SUMMARY}
        and not re.search(r"[\d-]-?\d*[bmBM]\b|-\d", name)
    }
    return found and found | {name for name in spelled if word(name) in _BESIDE_SUMMARY}


def model_likeness(names: list[str]) -> float:
    """Score names from 1, where all look like models', to -1, where all look like benchmarks'."""
    sample = [name[:200] for name in names if name][:200]
    votes = [bool(_LIKE_MODEL.search(n)) or -bool(_LIKE_BENCHMARK.search(n)) for n in sample]
    return sum(votes) / max(len(votes), 1)
