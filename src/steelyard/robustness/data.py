"""Loading questions from the official downloads, the starter generators or a user's tables."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from steelyard.core.downloads import Dataset, HubFile, RemoteFile, WebFile, fetch, locate
from steelyard.core.errors import DownloadError, SteelyardError, choose, quote
from steelyard.core.files import as_path, is_folder, read_json
from steelyard.core.hosting import GENERATED
from steelyard.core.options import DECLARED, accepts
from steelyard.core.rows import TableRow, column_key, refuse_unread, unread_columns
from steelyard.core.runs import DEFAULT_PARENT
from steelyard.core.table_formats import DataFrameLike
from steelyard.core.tables import SUFFIXES, Table, TableSource, read_table, table_name
from steelyard.robustness import starter, user_data
from steelyard.robustness.answers import maths, upstream
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.options import DATASET_ALIASES, DESIGNS, OFFICIAL, PLAN, QuestionOptions
from steelyard.robustness.questions import (
    Question,
    QuestionSet,
    as_text,
    checked_options,
    first_column,
    read_level,
    read_list,
    whole_number,
)
from steelyard.tasks.options import BUILT_IN_DATA
from steelyard.tasks.sources import choose_split

_COLUMNS = {"question": user_data.QUESTION_COLUMNS, "answer": user_data.KEY_COLUMNS}


Fixes = Sequence[Mapping[str, str]]
"""SCORE's answers to the MATH problems whose solutions box several values."""


@dataclass(frozen=True)
class LoadedQuestions:
    """The questions of each dataset, and where they came from."""

    source: str
    """`official`, `starter`, the user's path or `DataFrame`."""
    sets: list[QuestionSet]
    notes: list[str]
    """Warnings about what had to be guessed or left out."""


@accepts(QuestionOptions)
def load_data(data: TableSource = DECLARED, *, options: QuestionOptions) -> LoadedQuestions:
    """Load the questions of the chosen datasets, subjects and levels."""
    wanted, split = options.datasets or (), choose_split(options.split)
    source = str(table_name(data)) if isinstance(data, DataFrameLike) else os.fspath(data)
    notes: list[str] = []
    if isinstance(data, DataFrameLike):
        found = _read([(data, "questions")], source, notes, options.grader)
    elif isinstance(data, str) and data in BUILT_IN_DATA:
        if split != "test":
            raise SteelyardError(f"SCORE has only a test split, not a {split} split.")
        names = [name for name in wanted or OFFICIAL if name in OFFICIAL]
        if data == "starter":
            found = {name: _starter(name) for name in names}
        else:
            pinned = [item for name in names for item in QUESTIONS[name].items()]
            found = _read([(fetch(file), subject) for subject, file in pinned], source, notes)
    else:
        source = f"./{source}" if source in BUILT_IN_DATA else source
        files = [(file, _subject_of(file)) for file in _files(source, split, wanted)]
        found = _read(files, source, notes, options.grader)
    if absent := [name for name in wanted if name not in found]:
        held = f" It has {', '.join(found)}." if found else ""
        raise SteelyardError(f"The data {source!r} has no {absent[0]} questions.{held}")
    sets = {name: _numbered(found[name]) for name in wanted or DESIGNS if name in found}
    if options.subjects:
        sets = _in_subjects(sets, options.subjects)
    if options.levels:
        sets = _at_levels(sets, options.levels)
    kept = [QuestionSet.whole(name, questions) for name, questions in sets.items() if questions]
    return LoadedQuestions(source, kept, notes)


def load_shots(data: TableSource, grader: object) -> LoadedQuestions:
    """Load the questions to draw shots from. Of a folder, take the validation or training split."""
    is_folder_of_splits = not isinstance(data, DataFrameLike) and is_folder(as_path(data))
    held = set(map(_split_of, table_name(data).rglob("*.*"))) if is_folder_of_splits else ()
    split = next((name for name in ("validation", "train") if name in held), "test")
    return load_data(data, split=split, grader=grader)


def secret_data(dataset: str, secret: int) -> LoadedQuestions:
    """Generate a private set of questions from a server's secret."""
    return LoadedQuestions(
        GENERATED, [QuestionSet.whole(dataset, _numbered(_starter(dataset, secret)))], []
    )


def _numbered(questions: Sequence[Question]) -> list[Question]:
    """Keep the questions' ids if all are distinct, or else number them within their subject."""
    if len({question.id for question in questions} - {""}) == len(questions):
        return list(questions)
    seen: Counter[str] = Counter()
    renamed = []
    for question in questions:
        renamed.append(replace(question, id=f"{question.subject}/{seen[question.subject]}"))
        seen[question.subject] += 1
    return renamed


def _starter(dataset: str, secret: int | None = None) -> list[Question]:
    rows = [
        TableRow(f"starter {dataset}, row {number}", {column_key(k): v for k, v in record.items()})
        for number, record in enumerate(starter.questions(dataset, secret), 1)
    ]
    return user_data.read_questions(rows, [])[1]


def _read(
    files: Sequence[tuple[TableSource, str]], source: str, notes: list[str], grader: object = None
) -> dict[str, list[Question]]:
    """Read questions by dataset. Each table comes with the subject that its name suggests."""
    fixes = cache(partial(_math_fixes, source, notes))
    found: dict[str, list[Question]] = {}
    for file, subject in files:
        table = read_table(file, _COLUMNS)
        dataset, questions = _questions(table, subject, fixes, grader, pinned=source == "official")
        found.setdefault(dataset, []).extend(questions)
        notes += table.notes
    return found


def _questions(
    table: Table, subject: str, fixes: Callable[[], Fixes], grader: object, *, pinned: bool
) -> tuple[str, list[Question]]:
    """Read one table in whichever layout it has. A `pinned` file is read whole, as lm-eval does."""
    rows = table.rows if pinned else user_data.drop_totals(table.rows, table.notes)
    dataset, columns = _official_layout(rows)
    if dataset is None or (not pinned and _has_more_to_send(rows)):
        rows = user_data.drop_repeats(rows, table.notes)
        return user_data.read_questions(rows, table.notes, table.separator, grader)
    if dataset == "mmlu_pro":
        questions = list(map(_mmlu_pro_question, rows))
    elif dataset == "agieval":
        questions = [_agieval_question(row, subject) for row in rows]
    else:
        questions = [_math_question(row, fixes) for row in rows]
    if not pinned:
        texts, options = [q.text for q in questions], [q.options for q in questions]
        roles = user_data.more_options(options, ()), user_data.more_text(texts, options)
        refuse_unread(rows, unread_columns(rows, columns), *roles)
    return dataset, questions


def _math_fixes(source: str, notes: list[str]) -> Fixes:
    path = as_path(source)
    near = path if source not in BUILT_IN_DATA and is_folder(path) else None
    try:
        return read_json(find_pinned(MATH_FIXES, near), limit_mb=1)
    except DownloadError:
        if source == "official":
            raise
        notes.append(
            "SCORE's answers to 11 MATH problems could not be downloaded, so a solution that boxes "
            "several values has them all as its answer."
        )
        return ()


def _in_subjects(
    sets: dict[str, list[Question]], names: Sequence[str]
) -> dict[str, list[Question]]:
    known = dict.fromkeys(_subject_name(q.subject) for qs in sets.values() for q in qs)
    chosen = {choose("subject", _subject_name(name), known) for name in names}
    return {
        name: [q for q in questions if _subject_name(q.subject) in chosen]
        for name, questions in sets.items()
    }


def _at_levels(sets: dict[str, list[Question]], names: Sequence[str]) -> dict[str, list[Question]]:
    """Keep the questions of these levels. A dataset without levels is left as it is."""
    known = sorted({q.level for qs in sets.values() for q in qs if q.level is not None})
    chosen = [whole_number(name.casefold().removeprefix("level")) for name in names]
    for name, number in zip(names, chosen, strict=True):
        if number not in known:
            others = f"Choose from: {', '.join(map(str, known))}" if known else "None has a level"
            raise SteelyardError(f"No question is of level {quote(name)}. {others}.")
    return {
        name: [q for q in qs if q.level in chosen] if any(q.level for q in qs) else qs
        for name, qs in sets.items()
    }


# Which files of a folder hold questions

MAX_FILES = 1000

_SPLIT = re.compile(r"(?:.*[_-])?(train|validation|valid|val|dev|test)(?:-\d+-of-\d+)?")
_NOT_QUESTIONS = re.compile(
    rf"prompt_templates|to_be_fixed_questions|dataset_infos?|{DEFAULT_PARENT}|[.~].*"
)


def _files(source: str, split: str, datasets: Sequence[str]) -> list[Path]:
    """List the tables of a split. Where subfolders are named for datasets, only those are read."""
    folder = as_path(source)
    if not source or not os.path.lexists(folder):
        raise SteelyardError(
            f"There is no file or folder {source!r}. The data is official, starter or a path."
        )
    if not is_folder(folder):
        return [folder]
    named = {
        child: dataset
        for child in sorted(folder.glob("*/"))
        if (dataset := _dataset_of(child.name))
    }
    roots = [child for child, dataset in named.items() if dataset in datasets] or list(named)
    files = [
        path
        for root in roots or [folder]
        for depth in ("*", "*/*", "*/*/*")
        for path in sorted(root.glob(depth))
        if _holds_questions(path, root) and _split_of(path) in (None, split)
    ]
    if not files:
        raise SteelyardError(
            f"{folder} has no table of questions for the {split} split, such as {split}.jsonl."
        )
    if len(files) > MAX_FILES:
        raise SteelyardError(f"{folder} has more than the limit of {MAX_FILES:,} tables.")
    return files


def _holds_questions(path: Path, root: Path) -> bool:
    """Tell a table of questions from the other files under `root`, such as those of a run."""
    within = path.relative_to(root)
    return (
        path.suffix.lower() in SUFFIXES
        and not any(map(_NOT_QUESTIONS.fullmatch, (*within.parts, path.stem)))
        and not any((root / folder / PLAN).is_file() for folder in within.parents[:-1])
    )


def _subject_of(file: Path) -> str:
    """Find `sat_en` in `sat-en.jsonl` or `agieval-sat-en/data/test-00000-of-00001.parquet`."""
    if not re.fullmatch(r"[a-z]+(-\d+-of-\d+)?", file.stem.lower()) or _split_of(file) is None:
        return _subject_name(file.stem)
    folders = [folder.name for folder in file.absolute().parents if folder.name != "data"]
    return _subject_name(folders[0]) or file.stem


def _dataset_of(name: str) -> str | None:
    folded = name.casefold().replace("-", "_")
    return folded if folded in DESIGNS else DATASET_ALIASES.get(folded)


def _split_of(file: Path) -> str | None:
    match = _SPLIT.fullmatch(file.stem.lower())
    return choose_split(match[1]) if match else None


# Rows of MMLU-Pro, AGIEval and MATH, read as lm-eval reads them. Their text is never trimmed.

_AGIEVAL_LABEL = re.compile(r"\A(?:\([A-E]\)|[A-E]\?? )")
_LAYOUTS = (
    ("mmlu_pro", ("question_id", "question", "options", "answer_index", "category")),
    ("agieval", ("query", "choices", "gold")),
    ("agieval", ("passage", "question", "options", "label", "other")),
    ("math", ("problem", "solution", "level", "type")),
)


def _official_layout(rows: Sequence[TableRow]) -> tuple[str | None, Sequence[str]]:
    """Name the dataset whose columns the rows have, if any, and those columns."""
    present = {key for row in rows for key in row.cells}
    fitting = (one for one in _LAYOUTS if present.issuperset(map(column_key, one[1])))
    return next(fitting, (None, ()))


def _has_more_to_send(rows: Sequence[TableRow]) -> bool:
    """Tell whether rows have paraphrases or system messages, which no official layout has."""
    return bool(
        user_data.paraphrase_columns(rows)
        or first_column(rows, [user_data.system_column(rows, [])])
    )


def _subject_name(text: str) -> str:
    """Spell `Counting & Probability` or `agieval-sat-en` as the hub names such a subset."""
    name = re.sub(r"[\W_]+", "_", text.casefold().replace("&", "and")).strip("_")
    return name.removeprefix("agieval_")


def _mmlu_pro_question(row: TableRow) -> Question:
    options = checked_options(row, "options", read_list(row, "options"))
    # Not the `answer` column, which is wrong in one official row.
    gold = _letter(row, "answer_index", row.require("answer_index"), options)
    category = row.text("category")
    return Question(
        id=as_text(row.require("question_id")),
        subject=category,
        text=row.text("question"),
        gold=gold,
        upstream_gold=gold,
        options=options,
        category=category,
    )


def _agieval_question(row: TableRow, subset: str) -> Question:
    """Read a row with the hub's columns, or with those of AGIEval's own files."""
    if row.get("query") is not None:
        text = row.text("query").split(" Answer Choices:")[0].removeprefix("Q: ")
        choices = checked_options(row, "choices", read_list(row, "choices"))
        golds = read_list(row, "gold") if "[" in str(row.get("gold")) else [row.require("gold")]
        gold = _letter(row, "gold", golds[0] if len(golds) == 1 else golds, choices)
    else:
        passage = row.get("passage")
        text = f"{passage}Q: {row.text('question')}" if passage else row.text("question")
        choices = checked_options(row, "options", read_list(row, "options"))
        gold = row.text("label").strip().upper()
        if gold not in tuple(LETTERS[: len(choices)]):
            raise row.error(f"'label' should be an option's letter, not {quote(gold)}")
    options = tuple(_AGIEVAL_LABEL.sub("", choice) for choice in choices)
    return Question("", subset, text, gold, gold, options)


def _math_question(row: TableRow, fixes: Callable[[], Fixes]) -> Question:
    """Read a MATH row. `fixes` is called only if it could matter, since it may download a file."""
    problem, solution = row.text("problem"), row.text("solution")
    known = fixes() if solution.count("\\boxed") > 1 else ()
    try:
        gold = maths.math_gold(solution, problem, known)
        upstream_gold = upstream.math_gold(solution, problem, known)
    except SteelyardError as error:
        raise row.error("'solution' has no \\boxed{} answer") from error
    subject = _subject_name(row.text("type"))
    return Question("", subject, problem, gold, upstream_gold, level=read_level(row))


def _letter(row: TableRow, name: str, value: object, options: Sequence[str]) -> str:
    index = whole_number(value)
    if index is None or index >= len(options):
        raise row.error(
            f"{name!r} should be a position from 0 to {len(options) - 1}, not {quote(value)}"
        )
    return LETTERS[index]


# The official files, at pinned versions: questions, templates and corrections to MATH

_PARQUET = "test-00000-of-00001.parquet"
_MMLU_PRO = "TIGER-Lab/MMLU-Pro", "b189ec765aa7ed75c8acfea42df31fdae71f97be"
_MATH = "EleutherAI/hendrycks_math", "21a5633873b6a120296cce3e2df9d5550074f4a3"
_GITHUB = "https://raw.githubusercontent.com"
_AGIEVAL = f"{_GITHUB}/ruixiangcui/AGIEval/5c77d073fda993f1652eaae3cf5d04cc5fd21d40/data/v1"
_LM_EVAL = f"{_GITHUB}/EleutherAI/lm-evaluation-harness/4e7e0d47f33bc71070c1d38394bafbb52b117163"

_AGIEVAL_CHECKSUMS = {
    "aqua-rat": "cff42e946e6082dacb27285dae19cb4be98408ab760fe43c6c462e543be50572",
    "logiqa-en": "63d0e8efaca1944e7eac5037903650f92ca9c036155a66b4e95bf2aa06da1702",
    "lsat-ar": "3b3e3fe09a07c695326adb82f38da0d67d5bbaadab41551f198c3102f1ea9dc8",
    "lsat-lr": "c6acb4d843db7b515da4d853e52bb8e6e5f776910f2e35a1805634db24bf94ea",
    "lsat-rc": "0eed491b3099d66b8110d4fabb98ce43285a6ac61ea5643285eec11b8abce202",
    "sat-en": "33fe87b32ff16ae7ba52b27bb398190b082253b3617a3eb9737005262ba12dd4",
    "sat-math": "9cde4c0522b6196852a5562db6e72bf8817b4802822db0fc10013d1becdab3c3",
}

QUESTIONS: dict[str, Mapping[str, RemoteFile]] = {
    "agieval": {
        name.replace("-", "_"): WebFile(f"agieval/{name}.jsonl", f"{_AGIEVAL}/{name}.jsonl", sha256)
        for name, sha256 in _AGIEVAL_CHECKSUMS.items()
    },
    "mmlu_pro": {"test": HubFile(*_MMLU_PRO, f"data/{_PARQUET}")},
    "math": {name: HubFile(*_MATH, f"{name}/{_PARQUET}") for name in DESIGNS["math"].sizes},
}
"""The files of questions, by dataset and then by subset."""


def _in_lm_eval(name: str, sha256: str) -> WebFile:
    return WebFile(f"score/templates/{name}", f"{_LM_EVAL}/lm_eval/tasks/score/{name}", sha256)


TEMPLATES = {
    "agieval": _in_lm_eval(
        "agi_eval/prompt_templates.json",
        "e0d9af0d982854c455b053837dc9a21320231e7079fa98509f032d2660daeee2",
    ),
    "mmlu_pro": _in_lm_eval(
        "mmlu_pro/prompt_templates.json",
        "f4861ab573f38c7e4c9b165d84fd072bfc90e68ecae3cba7027d3fe83d8b9ef4",
    ),
    "math": _in_lm_eval(
        "math/prompt_templates.json",
        "b31b7581e2bb39c627a6f69910ad4658a08e3d61caf72c88bbc1ff756c027f4c",
    ),
}
MATH_FIXES = _in_lm_eval(
    "math/to_be_fixed_questions.json",
    "1a6a64b2e9f58326d7bf2d4033713e5472556a245206945484ff55ede15475a8",
)

_CREDITS = {
    "agieval": "AGIEval (Zhong et al., 2023), MIT licence; its AQuA questions are Apache-2.0 and "
    "its LogiQA questions CC BY-NC-SA 4.0",
    "mmlu_pro": "MMLU-Pro (Wang et al., 2024), Apache-2.0 licence in its repository",
    "math": "MATH (Hendrycks et al., 2021), MIT licence",
}

DATASETS: dict[str, Dataset] = {
    **{name: Dataset(list(files.values()), _CREDITS[name]) for name, files in QUESTIONS.items()},
    "score-templates": Dataset(
        [*TEMPLATES.values(), MATH_FIXES], "SCORE (Nalbandyan et al., 2025), Apache-2.0 licence"
    ),
}


def find_pinned(file: WebFile, near: Path | None = None) -> Path:
    """Find one of SCORE's files in `near` or in lm-eval, or download it. Its checksum must fit."""
    # Finding lm-eval's folder does not import it, which would take seconds.
    installed = find_spec("lm_eval")
    roots = installed.submodule_search_locations if installed else None
    folders = [*filter(None, [near]), *(Path(root, "tasks", "score") for root in roots or ())]
    copies = (copy for folder in folders for copy in file.matches(folder))
    advice = "install lm-eval 0.4.13, or use our wording with --templates starter or --data starter"
    return next(copies, None) or locate(file) or fetch(file, advice)
