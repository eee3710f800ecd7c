"""Multiple choice, on colours or on ARC's science questions: the answer is an option's label."""

import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from steelyard.core.errors import quote
from steelyard.core.rows import TableRow
from steelyard.tasks.pairs import Dropped, Pair, Task
from steelyard.tasks.sources import (
    STARTER,
    Draws,
    has_counterfactual,
    hub_splits,
    read_labels,
    refuse_unsent,
    untrimmed_prompt,
    whole_number,
)

ROWS = 400
LETTERS = ("A", "B", "C", "D")
TEMPLATES, NOUNS = STARTER["mcqa"]["templates"], STARTER["mcqa"]["nouns"]
COLORS = STARTER["mcqa"]["colors"]

# Each name lists what its version changes.
COUNTERFACTUALS = (
    "symbol",
    "randomLetter",
    "answerPosition",
    "answerPosition_symbol",
    "answerPosition_randomLetter",
    "answerPosition_color",
    "noun",
    "color",
    "noun_color",
)


_NO_SPACE = (
    "As in MIB, an answer is the token of the bare label ('A'), though a model would go on from "
    "these prompts with a space (' A')."
)
_SAME_ANSWER = (
    "The counterfactual {} never changes the answer, so the wrong answer is the next option's "
    "label. Patching will barely move the logit difference."
)


def to_pairs(
    rows: Sequence[TableRow], *, counterfactual: str | None, verbatim: bool
) -> tuple[list[Pair | Dropped], list[str]]:
    """Pair each question with its counterfactual, whose correct label is the incorrect answer."""
    column = f"{counterfactual}_counterfactual"

    def pair(row: TableRow) -> Pair | Dropped:
        clean = untrimmed_prompt(row, "prompt", verbatim)
        if not has_counterfactual(row, column):
            return Dropped.NO_COUNTERFACTUAL
        correct, *rivals = _labels(row, "")
        return Pair(
            clean,
            untrimmed_prompt(row, f"{column}.prompt", verbatim),
            correct,
            _labels(row, f"{column}.")[0],
            rivals=tuple(rivals),
            labels="equal_length",
            where=row.where,
        )

    read = [pair(row) for row in rows]
    pairs = [item for item in read if isinstance(item, Pair)]
    notes = [_NO_SPACE] if any(str(p.clean).endswith((":", "?", ".")) for p in pairs) else []
    if pairs and all(p.correct == p.incorrect for p in pairs):
        # MIB's metric is then 0 whatever the circuit, so there is no figure to stay true to.
        read = [replace(p, incorrect=p.rivals[0]) if isinstance(p, Pair) else p for p in read]
        notes.append(_SAME_ANSWER.format(counterfactual))
    return read, notes


def _labels(row: TableRow, version: str) -> list[str]:
    """Return the options' labels, rotated so that the answer's comes first."""
    labels = read_labels(row, f"{version}choices.label")
    index = answer_index(row, version, labels)
    return labels[index:] + labels[:index]


def answer_index(row: TableRow, version: str, labels: Sequence[str]) -> int:
    """Read `answerKey`, an index or a label. `version` is a counterfactual's prefix, or empty."""
    key = row.require(f"{version}answerKey")
    number = whole_number(key)
    # Datasets other than MIB's give the letter itself.
    if number is None and str(key).strip() in labels:
        return labels.index(str(key).strip())
    if number is not None and 0 <= int(number) < len(labels):
        return int(number)
    raise row.error(
        f"'{version}answerKey' should be an option's index, 0 to {len(labels) - 1}, "
        f"not {quote(key)}"
    )


def generate(split: str, n: int = ROWS, *, secret: int | None = None) -> list[dict[str, Any]]:
    """Generate the first `n` starter rows of a split of MCQA."""
    draws = Draws(f"mcqa/{split}", secret)
    return [_row(split, index, draws) for index in range(n)]


def _row(split: str, index: int, draws: Draws) -> dict[str, Any]:
    # Places and templates take turns, so any first N rows are balanced.
    place = index % len(LETTERS)
    template = TEMPLATES[split][index % len(TEMPLATES[split])]
    noun, other_noun = draws.several(NOUNS[split], 2)
    other_color, *colors = draws.several(COLORS, len(LETTERS) + 1)
    other_place = draws.one([i for i in range(len(LETTERS)) if i != place])
    other_letters = draws.several(string.ascii_uppercase[len(LETTERS) :], len(LETTERS))

    def version(*changes: str) -> dict[str, Any]:
        options, key = list(colors), place
        if "color" in changes:
            options[key] = other_color
        if "answerPosition" in changes:
            key = other_place
            options[place], options[key] = options[key], options[place]
        labels: list[str] | list[int] = list(LETTERS)
        if "symbol" in changes:
            labels = list(range(1, len(LETTERS) + 1))
        if "randomLetter" in changes:
            labels = list(other_letters)
        question = template.format(
            noun=other_noun if "noun" in changes else noun, color=options[key]
        )
        lines = [f"{label}. {option}" for label, option in zip(labels, options, strict=True)]
        return {
            "question": question,
            "prompt": "\n".join([f"Question: {question}", *lines, "Answer:"]),
            "choices": {"label": labels, "text": options},
            "answerKey": key,
        }

    others = {f"{kind}_counterfactual": version(*kind.split("_")) for kind in COUNTERFACTUALS}
    return {"idx": index, **version(), **others}


MCQA = Task(
    columns={"prompt": (), "answerKey": ()},
    to_pairs=to_pairs,
    check=refuse_unsent,
    counterfactuals=COUNTERFACTUALS,
    official=hub_splits(
        "mib-bench/copycolors_mcqa", "682676b0e80d3a80e847a21810157710c1f23e27", "4_answer_choices"
    ),
    official_rows={"train": 110, "validation": 50, "test": 50},
    starter=generate,
    credit="MIB (Mueller et al., 2025), Apache-2.0 licence",
)

ARC_EASY = Task(
    columns=MCQA.columns,
    to_pairs=to_pairs,
    check=refuse_unsent,
    counterfactuals=[
        kind for kind in MCQA.counterfactuals if "noun" not in kind and "color" not in kind
    ],
    official=hub_splits("mib-bench/arc_easy", "be6999b975e8348387cc9a21f3c8b6be8021e7d6"),
    official_rows={"train": 2251, "validation": 570, "test": 1188},
    credit="MIB (Mueller et al., 2025), Apache-2.0 licence, from ARC (Clark et al., 2018)",
)

ARC_CHALLENGE = replace(
    ARC_EASY,
    official=hub_splits("mib-bench/arc_challenge", "ab946b6cf3e2543e590adbeebd531c52b8eb4ff8"),
    official_rows={"train": 1119},
)
