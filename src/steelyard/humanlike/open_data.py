"""Other studies' public data on the same paradigms. Each file is pinned, so its layout is known."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import zip_longest

from steelyard.core.downloads import WebFile, fetch
from steelyard.core.rows import TableRow
from steelyard.core.table_formats import read_workbook
from steelyard.core.tables import read_table
from steelyard.humanlike import downloads
from steelyard.humanlike.coding.text import OTHER
from steelyard.humanlike.experiments import SYSTEM
from steelyard.humanlike.replies import Observation, Tallies, tally
from steelyard.humanlike.trials import CellName, Trial

_Study = tuple[list[Trial], list[Observation]]

_CAUSALITY_RESPONDENTS = 96
_RATING_MIDPOINT = 4  # of the study's scale from 1, masculine, to 7, feminine
# The norms give verbs alone. Each verb gets one of these pairs, in both orders.
_COUPLES = (
    *(("John", "Mary"), ("David", "Susan"), ("Peter", "Laura"), ("Thomas", "Emma")),
    *(("Robert", "Alice"), ("Michael", "Sarah"), ("George", "Helen"), ("Daniel", "Anna")),
)
_STORY = (
    'Read the two sentences below. Do they make one story? Reply with one word only: "{}" or "{}".'
    "\n\n{}"
)


def load_studies(names: Collection[str]) -> tuple[list[Trial], Tallies, str]:
    """Load the trials of these `STUDIES`, their participants' replies and a line of credit."""
    chosen = [name for name in STUDIES if name in names]
    studies = [STUDIES[name]() for name in chosen]
    people = tally("the open human data", (one for _, records in studies for one in records))
    people.respondents["E9"] = _CAUSALITY_RESPONDENTS
    credit = "; ".join(f"{name}: {downloads.OPEN_CREDITS[name]}" for name in chosen)
    return [trial for trials, _ in studies for trial in trials], people, credit


def _name_gender() -> _Study:
    """Load E2, the study's first-name condition. Each name in each of three lists is a cell."""
    rows = [
        row
        for row in _rows(downloads.NAME_TRIALS, "Condition", "NameShown")
        if row.text("Condition") == "first"
    ]
    ratings = {row.text("NameShown"): float(row.text("GenderRating")) for row in rows}
    path = fetch(downloads.NAME_FRAMES)
    sheet = next(s for s in read_workbook(path.read_bytes(), path) if s.name == "Production")
    trials = [
        Trial.of(
            CellName("E2", f"{name}_{number}"),
            name,
            "Feminine name" if ratings[name] > _RATING_MIDPOINT else "Masculine name",
            fragment=re.sub(r"\bX\b", name, cells[0]).rstrip(".\u2026, ") + ",",
        )
        for _, cells in sheet.lines
        for number, name in enumerate(map(str.strip, cells[1:4]), start=1)
        if name in ratings
    ]
    records = [
        Observation(
            CellName("E2", f"{row.text('NameShown')}_{row.text('List')}"),
            "Female" if row.text("She") == "1" else "Male" if row.text("He") == "1" else OTHER,
            participant=row.text("SubjID"),
        )
        for row in rows
    ]
    return sorted(trials, key=lambda trial: trial.cell.order()), records


def _word_length() -> _Study:
    """Load E3. A cell pools both orders of the options."""
    blocks = re.findall(
        r"# LongShort (\d+) (supp|neut)_(short|long)first\s*\n(.+)\n1\. (.+?)\s+2\. (.+)",
        _text(downloads.WORD_ITEMS),
    )
    trials = []
    for item, context, first, fragment, *shown in blocks:
        options = tuple(map(str.strip, shown))
        short, long = options if first == "short" else options[::-1]
        trials.append(
            Trial.of(
                CellName("E3", f"{item}_{context}"),
                item,
                "Predictive" if context == "supp" else "Neutral",
                "SL" if first == "short" else "LS",
                fragment=fragment.strip(),
                options=options,
                short=short,
                long=long,
            )
        )
    records = [
        Observation(
            CellName("E3", f"{row.text('stimulus').split()[1]}_{row.text('context')}"),
            row.text("response").capitalize(),
            participant=row.text("workerid"),
        )
        for row in _rows(downloads.WORD_TRIALS, "stimulus", "context")
    ]
    return trials, records


def _implicit_causality() -> _Study:
    """Load E9. A verb's bias runs from -100, always the object, to 100, always the subject."""
    verbs, biases = (
        _text(file).strip().splitlines() for file in (downloads.VERBS, downloads.VERB_BIASES)
    )
    trials, records = [], []
    for index, (verb, bias) in enumerate(zip(map(str.strip, verbs), biases, strict=True)):
        cell, (man, woman) = CellName("E9", verb.replace(" ", "_")), _COUPLES[index % len(_COUPLES)]
        # The norms give no verb classes, so the sign of the bias stands in for SE and ES.
        kind = "" if float(bias) == 0 else "NP1-biased" if float(bias) > 0 else "NP2-biased"
        for order, (first, second) in {"MF": (man, woman), "FM": (woman, man)}.items():
            fragment = f"{first} {verb} {second} because"
            trials.append(Trial.of(cell, verb, kind, order, fragment=fragment, order=order))
        rate = (100 + float(bias)) / 200
        shares = zip(("Subject", "Object"), (rate, 1 - rate), strict=True)
        records += [Observation(cell, code, share, measure="exact") for code, share in shares]
    return trials, records


def _coherence() -> _Study:
    """Load a task that is related to E10, but differs enough to have its own name."""
    stories, key = (
        dict(line.strip().split("\t")[1:] for line in _text(file).strip().splitlines())
        for file in (downloads.STORIES, downloads.STORY_KEY)
    )
    codes = "Coherent", "Incoherent"
    by_condition = [[item for item in stories if key[item] == code] for code in codes]
    trials = [
        replace(
            Trial.of(CellName("coherence", item), item, key[item], first[0], passage=stories[item]),
            prompt=_STORY.format(first, second, stories[item]),
            system=SYSTEM,
            answers=dict(zip(codes, codes, strict=True)),
        )
        # The conditions alternate, so that the first few items hold both kinds.
        for pair in zip_longest(*by_condition)
        for item in filter(None, pair)
        for first, second in (codes, codes[::-1])
    ]
    records = [
        Observation(
            CellName("coherence", row.text("itemNum")),
            row.text("OptionChosen"),
            1,
            row.text("pKey"),
        )
        for row in _rows(downloads.STORY_TRIALS, "itemNum", "OptionChosen")
    ]
    return trials, records


def _rows(file: WebFile, *columns: str) -> list[TableRow]:
    return read_table(fetch(file), dict.fromkeys(columns, ())).rows


def _text(file: WebFile) -> str:
    return fetch(file).read_text(encoding="utf-8")


STUDIES: dict[str, Callable[[], _Study]] = {
    "E2": _name_gender,
    "E3": _word_length,
    "E9": _implicit_causality,
    "coherence": _coherence,
}
