"""Which option a response chooses, under the corrected protocol."""

from collections.abc import Sequence
from functools import cache

from steelyard.core.errors import SteelyardError, quote
from steelyard.robustness.answers.implied import Implied
from steelyard.robustness.answers.labels import LABELS, LETTERS, Labels, LabelStyle
from steelyard.robustness.answers.languages import in_english
from steelyard.robustness.answers.markup import reply_text
from steelyard.robustness.answers.phrases import Options
from steelyard.robustness.answers.statements import Statements


def read_choice(
    response: str | None,
    n_options: int,
    *,
    options: Sequence[str] | None = None,
    labels: LabelStyle = "letter",
) -> str | None:
    """The letter of the option that a response chooses, or None if it does not choose one.

    Args:
        response: the model's text.
        n_options: how many options the question has. A letter past them is no answer.
        options: their texts, as shown. With them, an option that is quoted in full also counts.
        labels: how the prompt labelled the options: letter, numeral or roman. The result is a
            letter all the same.
    """
    if n_options not in range(1, len(LETTERS) + 1):
        raise SteelyardError(f"A question has 1 to {len(LETTERS)} options, not {quote(n_options)}.")
    if options is not None and len(options) != n_options:
        raise SteelyardError(f"n_options is {n_options}, but there are {len(options)} options.")
    if labels not in LABELS:
        raise SteelyardError(f"Labels are one of {', '.join(LABELS)}, not {quote(labels)}.")
    text = reply_text(response)
    statements, implied = _readers(labels, int(n_options))
    if letter := statements.usual(text):
        return letter
    english, texts = in_english(text), [] if options is None else list(map(str, options))
    # An option that the response quotes has been rewritten with it.
    shown = Options(texts if english == text else list(map(in_english, texts)), english)
    return statements.read(english, shown) or implied.read(english, shown)


@cache
def _readers(style: LabelStyle, n_options: int) -> tuple[Statements, Implied]:
    labels = Labels(style, n_options)
    statements = Statements(labels)
    return statements, Implied(labels, statements)
