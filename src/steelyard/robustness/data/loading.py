"""The questions of each dataset, from the official files, the starter set or a user's tables."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from steelyard.core.defaults import BUILT_IN_DATA
from steelyard.core.downloads import fetch
from steelyard.core.errors import DownloadError, SteelyardError, choose, quote
from steelyard.core.files import StrPath, as_path, is_folder, read_json
from steelyard.core.hosting import GENERATED
from steelyard.core.rows import Row, column_key, refuse_unread, unread_columns
from steelyard.core.tables import Table, read_table
from steelyard.robustness import downloads, starter
from steelyard.robustness.benchmark import DESIGNS, OFFICIAL, Names, choose_datasets, split_names
from steelyard.robustness.data import folders, layouts, own
from steelyard.robustness.data.cells import whole_number
from steelyard.robustness.data.questions import Question, QuestionSet
from steelyard.robustness.data.templates import find_pinned
from steelyard.tasks.sources import choose_split

_COLUMNS = {"question": own.QUESTION_COLUMNS, "answer": own.ANSWER_COLUMNS}


@dataclass(frozen=True)
class Data:
    source: str
    """`official`, `starter` or the user's path."""
    sets: list[QuestionSet]
    notes: list[str]
    """What had to be guessed."""


def load_data(
    data: StrPath = "official",
    *,
    datasets: Names = None,
    subjects: Names = None,
    levels: Names = None,
    split: str = "test",
) -> Data:
    source, wanted, split = os.fspath(data), choose_datasets(datasets), choose_split(split)
    notes: list[str] = []
    if isinstance(data, str) and data in BUILT_IN_DATA:
        if split != "test":
            raise SteelyardError(f"SCORE has only a test split, not a {split} split.")
        names = [name for name in wanted or OFFICIAL if name in OFFICIAL]
        if data == "starter":
            found = {name: _starter(name) for name in names}
        else:
            pinned = [item for name in names for item in downloads.QUESTIONS[name].items()]
            found = _read({fetch(file): subject for subject, file in pinned}, source, notes)
    else:
        source = f"./{source}" if source in BUILT_IN_DATA else source
        files = _files(source, split, wanted)
        found = _read({file: folders.subject_of(file) for file in files}, source, notes)
    if absent := [name for name in wanted if name not in found]:
        held = f" It has {', '.join(found)}." if found else ""
        raise SteelyardError(f"The data {source!r} has no {absent[0]} questions.{held}")
    sets = {name: _numbered(found[name]) for name in wanted or DESIGNS if name in found}
    sets = _at_levels(_in_subjects(sets, split_names(subjects)), split_names(levels))
    return Data(source, [QuestionSet.whole(name, qs) for name, qs in sets.items() if qs], notes)


def secret_data(dataset: str, secret: int) -> Data:
    """A private split from the starter generators."""
    return Data(GENERATED, [QuestionSet.whole(dataset, _numbered(_starter(dataset, secret)))], [])


def _numbered(questions: Sequence[Question]) -> list[Question]:
    """With their own ids if all have one of their own, else with their row in their subject."""
    if len({question.id for question in questions} - {""}) == len(questions):
        return list(questions)
    seen: Counter[str] = Counter()
    renamed = []
    for question in questions:
        renamed.append(replace(question, id=f"{question.subject}/{seen[question.subject]}"))
        seen[question.subject] += 1
    return renamed


def _files(source: str, split: str, datasets: list[str]) -> list[Path]:
    path = as_path(source)
    if not source or not os.path.lexists(path):
        raise SteelyardError(
            f"There is no file or folder {source!r}. The data is official, starter or a path."
        )
    return folders.question_files(path, split, datasets) if is_folder(path) else [path]


def _starter(dataset: str, secret: int | None = None) -> list[Question]:
    rows = [
        Row(f"starter {dataset}, row {number}", {column_key(k): v for k, v in record.items()})
        for number, record in enumerate(starter.questions(dataset, secret), 1)
    ]
    return own.read_own(rows)[1]


def _read(files: Mapping[Path, str], source: str, notes: list[str]) -> dict[str, list[Question]]:
    """The questions by dataset. Each file comes with the subject that its name suggests."""
    fixes = cache(partial(_math_fixes, source, notes))
    found: dict[str, list[Question]] = {}
    for file, subject in files.items():
        table = read_table(file, _COLUMNS)
        dataset, questions = _questions(table, subject, fixes, pinned=source == "official")
        found.setdefault(dataset, []).extend(questions)
        notes += table.notes
    return found


def _questions(
    table: Table, subject: str, fixes: Callable[[], layouts.Fixes], *, pinned: bool
) -> tuple[str, list[Question]]:
    """The `pinned` files are read whole, as upstream reads them."""
    rows = table.rows if pinned else own.untotalled(table.rows, table.notes)
    dataset, columns = layouts.official_layout(rows)
    if dataset is None:
        return own.read_own(own.unrepeated(rows, table.notes), table.separator)
    if dataset == "mmlu_pro":
        questions = list(map(layouts.mmlu_pro_question, rows))
    elif dataset == "agieval":
        questions = [layouts.agieval_question(row, subject) for row in rows]
    else:
        questions = [layouts.math_question(row, fixes) for row in rows]
    if not pinned:
        texts, options = [q.text for q in questions], [q.options for q in questions]
        roles = own.more_options(options, ()), own.more_text(texts, options)
        refuse_unread(rows, unread_columns(rows, columns), *roles)
    return dataset, questions


def _math_fixes(source: str, notes: list[str]) -> layouts.Fixes:
    path = as_path(source)
    near = path if source not in BUILT_IN_DATA and is_folder(path) else None
    try:
        return read_json(find_pinned(downloads.MATH_FIXES, near), limit_mb=1)
    except DownloadError:
        if source == "official":
            raise
        notes.append(
            "SCORE's answers to 11 MATH problems could not be downloaded, so a solution that boxes "
            "several values has them all as its answer."
        )
        return ()


def _in_subjects(sets: dict[str, list[Question]], names: list[str]) -> dict[str, list[Question]]:
    if not names:
        return sets
    known = dict.fromkeys(layouts.subject_name(q.subject) for qs in sets.values() for q in qs)
    chosen = {choose("subject", layouts.subject_name(name), known) for name in names}
    return {
        name: [q for q in questions if layouts.subject_name(q.subject) in chosen]
        for name, questions in sets.items()
    }


def _at_levels(sets: dict[str, list[Question]], names: list[str]) -> dict[str, list[Question]]:
    """A dataset without levels is left as it is."""
    if not names:
        return sets
    known = sorted({q.level for qs in sets.values() for q in qs if q.level is not None})
    chosen = [whole_number(name.casefold().removeprefix("level")) for name in names]
    for name, level in zip(names, chosen, strict=True):
        if level not in known:
            others = f"Choose from: {', '.join(map(str, known))}" if known else "None has a level"
            raise SteelyardError(f"No question is of level {quote(name)}. {others}.")
    return {
        name: [q for q in qs if q.level in chosen] if any(q.level for q in qs) else qs
        for name, qs in sets.items()
    }
