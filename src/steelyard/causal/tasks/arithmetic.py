"""Two-digit addition, column by column, with the carry from the ones to the tens."""

import re

from steelyard.causal.causal_model import CausalModel, Setting
from steelyard.causal.tasks import checkers
from steelyard.causal.tasks.positions import ending_at, last_token
from steelyard.causal.tasks.task import CausalTask, Recipe
from steelyard.core.result import ProtocolName
from steelyard.core.rows import Row
from steelyard.tasks import arithmetic, cells

_NUMBER = re.compile(r"\d+", re.ASCII)


def _causal_model(padded: bool) -> CausalModel:
    def raw_output(hundreds_out: int, tens_out: int, ones_out: int) -> str:
        digits = f"{hundreds_out}{tens_out}{ones_out}"
        return digits if padded else str(int(digits))

    return CausalModel(
        {
            "ones_carry": lambda op1_ones, op2_ones: int(op1_ones + op2_ones > 9),
            "ones_out": lambda op1_ones, op2_ones: (op1_ones + op2_ones) % 10,
            "tens_sum": lambda op1_tens, op2_tens, ones_carry: op1_tens + op2_tens + ones_carry,
            "tens_out": lambda tens_sum: tens_sum % 10,
            "hundreds_out": lambda tens_sum: int(tens_sum > 9),
            "raw_output": raw_output,
        }
    )


def task(protocol: ProtocolName, model: str | None) -> CausalTask:
    upstream = protocol == "upstream"
    return CausalTask(
        name="arithmetic_addition",
        causal_model=_causal_model(padded=upstream),
        variables=("ones_carry",),
        positions={"op2_last": ending_at(_last_number), "last": last_token},
        checker=checkers.first_number if upstream else checkers.starts_with,
        new_tokens=1 if model == "llama3" else 3,  # Llama has a token for every such sum
        sets=("random", "ones_carry"),
        recipe=lambda variable: Recipe(None, 256, 0.01, 16, 0.0, mib_epochs=1),
        reader=lambda found: _read,
        source=arithmetic.ADDITION,
        admits=_adds_two_digits,
        shuffled=True,
        max_rows=10_000,
    )


def _adds_two_digits(row: Row) -> bool:
    if str(row.get("operator") or "+").strip() != "+":
        return False
    stated = row.get("num_digit")
    return cells.digits(stated) == "2" if stated is not None else min(_operands(row, "")) > 9


def _operands(row: Row, prefix: str) -> list[int]:
    numbers = _NUMBER.findall(row.text(f"{prefix}prompt"))[-2:]
    if len(numbers) < 2 or any(len(number) > 2 for number in numbers):
        raise row.error(f"the last two numbers in '{prefix}prompt' should be below 100")
    return [int(number) for number in numbers]


def _read(row: Row, prefix: str) -> Setting:
    setting: dict[str, object] = {"raw_input": cells.prompt(row, f"{prefix}prompt", verbatim=False)}
    for name, operand in zip(("op1", "op2"), _operands(row, prefix), strict=True):
        setting[f"{name}_tens"], setting[f"{name}_ones"] = divmod(operand, 10)
    return setting


def _last_number(setting: Setting) -> int:
    return [*_NUMBER.finditer(setting["raw_input"])][-1].end()
