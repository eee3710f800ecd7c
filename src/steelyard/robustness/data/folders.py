"""Which files of a folder hold questions, and what their names say of them."""

import re
from pathlib import Path

from steelyard.core.errors import SteelyardError
from steelyard.core.tables import SUFFIXES
from steelyard.robustness.benchmark import DATASET_ALIASES, DESIGNS
from steelyard.robustness.data.layouts import subject_name
from steelyard.tasks.sources import choose_split

MAX_FILES = 1000

_SPLIT = re.compile(r"(?:.*[_-])?(train|validation|valid|val|dev|test)(?:-\d+-of-\d+)?")
_NOT_QUESTIONS = re.compile(r"prompt_templates|to_be_fixed_questions|dataset_infos?|[.~].*")


def question_files(folder: Path, split: str, datasets: list[str]) -> list[Path]:
    """The tables under the folders that are named for datasets, or else all, in this split."""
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
        if path.suffix.lower() in SUFFIXES
        and not any(_NOT_QUESTIONS.fullmatch(p) for p in (*path.relative_to(root).parts, path.stem))
        and _split_of(path) in (None, split)
    ]
    if not files:
        raise SteelyardError(
            f"{folder} has no table of questions for the {split} split, such as {split}.jsonl."
        )
    if len(files) > MAX_FILES:
        raise SteelyardError(f"{folder} has more than the limit of {MAX_FILES:,} tables.")
    return files


def subject_of(file: Path) -> str:
    """`sat_en` for `sat-en.jsonl` and for `agieval-sat-en/data/test-00000-of-00001.parquet`."""
    if not re.fullmatch(r"[a-z]+(-\d+-of-\d+)?", file.stem.lower()) or _split_of(file) is None:
        return subject_name(file.stem)
    folders = [folder.name for folder in file.absolute().parents if folder.name != "data"]
    return subject_name(folders[0]) or file.stem


def _dataset_of(name: str) -> str | None:
    folded = name.casefold().replace("-", "_")
    return folded if folded in DESIGNS else DATASET_ALIASES.get(folded)


def _split_of(file: Path) -> str | None:
    match = _SPLIT.fullmatch(file.stem.lower())
    return choose_split(match[1]) if match else None
