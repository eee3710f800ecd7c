"""Starter multiple-choice rows in the hub's layout, from model-written templates and word lists.

The prompt states a thing's colour and asks for it, so the task needs no knowledge. No template or
noun is in two splits. Every noun and colour is one GPT-2 token.
"""

import string
from typing import Any

from steelyard.tasks.draws import Draws

ROWS = 400
LETTERS = ("A", "B", "C", "D")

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

TEMPLATES = {
    "train": (
        "The {noun} is {color}. Which color does the {noun} have?",
        "My new {noun} is {color}. Pick the color of my {noun}.",
        "Her {noun} is {color}. Which option names the color of her {noun}?",
        "The {noun} in the shop is {color}. How would you describe that {noun}?",
        "Our old {noun} is {color}. Select the color of our {noun}.",
    ),
    "validation": (
        "This {noun} is {color}. Choose the color that matches this {noun}.",
        "The {noun} by the window is {color}. Which word fits the {noun}?",
        "His favorite {noun} is {color}. Tell me the color of his {noun}.",
    ),
    "test": (
        "Your {noun} is {color}. Which of these is the color of your {noun}?",
        "The {noun} in the photo is {color}. Identify the color of the {noun}.",
        "Their only {noun} is {color}. How does their {noun} look?",
    ),
}

_NOUNS = {
    "train": "bag basket belt bench bike boat bottle bowl brush bucket cap chair clock coat cup "
    "curtain desk drum fence flag folder glove helmet jacket",
    "validation": "jar kettle ladder lamp mask mat mug notebook pencil phone pillow plate purse "
    "ribbon rope rug",
    "test": "shelf shirt shoe sofa spoon stool sweater tent tie towel tray truck vest wagon "
    "wallet whistle",
}
NOUNS = {split: tuple(nouns.split()) for split, nouns in _NOUNS.items()}
COLORS = ("black", "blue", "brown", "gold", "gray", "green", "pink", "red", "silver", "white")


def generate(split: str, n: int = ROWS, *, secret: int | None = None) -> list[dict[str, Any]]:
    """The split's first `n` rows."""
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
