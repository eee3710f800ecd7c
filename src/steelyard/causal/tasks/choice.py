"""Multiple choice: a pointer picks the right option, and the answer is that option's letter."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from steelyard.causal.causal_model import CausalModel, Mechanisms, Setting
from steelyard.causal.tasks import checkers
from steelyard.causal.tasks.positions import ending_at, last_token
from steelyard.causal.tasks.task import CausalTask, Recipe
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.result import ProtocolName
from steelyard.core.rows import Row
from steelyard.tasks import cells, multiple_choice

N_OPTIONS = 4


def _answer(answer_pointer: int, symbol0: str, symbol1: str, symbol2: str, symbol3: str) -> str:
    return " " + (symbol0, symbol1, symbol2, symbol3)[answer_pointer]


def _pointer(
    question: Sequence[str], choice0: str, choice1: str, choice2: str, choice3: str
) -> int:
    return (choice0, choice1, choice2, choice3).index(question[0])


_ANSWERING: Mechanisms = {"answer": _answer, "raw_output": lambda answer: answer}
MCQA_MODEL = CausalModel({"answer_pointer": _pointer, **_ANSWERING})
ARC_MODEL = CausalModel({"answer_pointer": lambda answerKey: answerKey, **_ANSWERING})


def mcqa(protocol: ProtocolName, model: str | None) -> CausalTask:
    symbol = _first_capital if protocol == "upstream" else _option_line
    return CausalTask(
        name="mcqa",
        causal_model=MCQA_MODEL,
        variables=("answer_pointer", "answer"),
        positions={
            "correct_symbol": ending_at(symbol),
            "correct_symbol_period": ending_at(symbol, offset=1),
            "last_token": last_token,
        },
        checker=checkers.substring if protocol == "upstream" else checkers.starts_with,
        sets=("answerPosition", "randomLetter", "answerPosition_randomLetter"),
        recipe=partial(_recipe, 8, 64),
        reader=lambda found: _read_colours,
        source=multiple_choice.MCQA,
        admits=lambda row: len(cells.labels(row, "choices.label")) == N_OPTIONS,
    )


def arc_easy(protocol: ProtocolName, model: str | None) -> CausalTask:
    like = mcqa(protocol, model)
    return replace(
        like,
        name="arc_easy",
        causal_model=ARC_MODEL,
        positions={name: like.positions[name] for name in ("correct_symbol", "last_token")},
        recipe=partial(_recipe, 2, 48),
        reader=lambda found: _read_key,
        source=multiple_choice.ARC_EASY,
        shuffled=True,
        train_splits=("train", "validation"),
    )


def _recipe(epochs: int, batch_size: int, variable: str) -> Recipe:
    return Recipe(None, batch_size, 0.01, 0.5 if variable == "answer" else 16, 0.0, epochs)


def _read_key(row: Row, prefix: str) -> Setting:
    symbols = _four(row, f"{prefix}choices.label")
    return {
        "raw_input": cells.prompt(row, f"{prefix}prompt", verbatim=False),
        "answerKey": multiple_choice.answer_index(row, prefix, symbols),
        **{f"symbol{i}": symbol for i, symbol in enumerate(symbols)},
    }


def _read_colours(row: Row, prefix: str) -> Setting:
    setting, choices = _read_key(row, prefix), _four(row, f"{prefix}choices.text")
    text = setting["raw_input"].lower()
    noun, _, rest = text.partition(" is " if " is " in text else " are ")
    colour = rest.partition(".")[0].strip()
    # Where the question is worded so that no colour can be read from it, the key gives it.
    colour = colour if colour in choices else choices[setting["answerKey"]]
    options = {f"choice{i}": choice for i, choice in enumerate(choices)}
    return {**setting, "question": (colour, noun.strip()), **options}


def _four(row: Row, column: str) -> list[str]:
    found = cells.labels(row, column)
    if len(found) != N_OPTIONS:
        raise row.error(f"{column!r} should list {N_OPTIONS} options, not {len(found)}")
    return found


def _first_capital(setting: Setting) -> int:
    """MIB's rule, which finds the "A" of "A plant..." in the question."""
    capitals = re.finditer(r"\b[A-Z]\b", setting["raw_input"])
    ends = [match.end() for match in capitals if match[0] == setting["answer"].strip()]
    return ends[0] if ends else _option_line(setting)


def _option_line(setting: Setting) -> int:
    """The last such line, since worked examples come before the question."""
    symbol = setting["answer"].strip()
    line = rf"^[ \t]*\(?{re.escape(symbol)}(?=[.):])"
    ends = [match.end() for match in re.finditer(line, setting["raw_input"], re.MULTILINE)]
    if not ends:
        raise SteelyardError(f"no line of the prompt begins with the option {quote(symbol + '.')}")
    return ends[-1]
