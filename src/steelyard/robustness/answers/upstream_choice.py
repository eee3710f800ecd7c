"""A multiple-choice response as lm-eval reads it."""

import re

from steelyard.robustness.answers.labels import LABELS, LETTERS

_CUE = "the best answer is"


def read_choice(response: str | None, options_format: str | None = None) -> str:
    """The word after the cue, or else the whole response; in capitals either way."""
    answer = response or ""
    if _CUE in (lower := answer.lower()):
        word = re.split("[\n ]", lower.rpartition(_CUE + " ")[2], maxsplit=1)[0]
        answer = re.sub("[^a-z0-9]", "", word)
    answer = answer.upper()
    if options_format and "numeral" in options_format:
        shown = LABELS["roman" if "roman" in options_format else "numeral"][:10]
        if answer in shown:
            return LETTERS[shown.index(answer)]
    return answer
