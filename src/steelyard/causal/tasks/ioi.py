"""IOI: which name comes next, and whether it was the first or the second to be mentioned."""

import re

from steelyard.causal.causal_model import CausalModel, Setting
from steelyard.causal.tasks import checkers
from steelyard.causal.tasks.task import CausalTask, Reader, Recipe
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.result import ProtocolName
from steelyard.core.rows import Row
from steelyard.tasks import ioi
from steelyard.tasks.sources import Rows

SETS = ("s1_io_flip", "s2_io_flip", "s1_ioi_flip_s2_ioi_flip")
HEADS = ((7, 3), (7, 9), (8, 6), (8, 10))
"""GPT-2's S-inhibition heads, which MIB uses for every model unless told otherwise."""


def _token_signal(name_A: str, name_B: str, name_C: str, output_token: str) -> int:
    if output_token not in (name_A, name_B):
        raise SteelyardError(f"the source's answer {quote(output_token)} is not a name of the base")
    return -1 if output_token == name_C else 1


CAUSAL_MODEL = CausalModel(
    {
        "output_token": lambda name_A, name_B, name_C: name_B if name_C == name_A else name_A,
        "output_position": lambda name_A, name_C: int(name_C == name_A),
        "token_signal": _token_signal,
        "position_signal": lambda name_A, name_C, output_position: (
            1 if output_position == int(name_C == name_A) else -1
        ),
        "raw_output": lambda output_token: output_token,
    }
)


def task(protocol: ProtocolName, model: str | None) -> CausalTask:
    upstream = protocol == "upstream"
    space = "" if upstream else " "
    batch_size = 1024 if model == "gpt2" else 256

    def rivals(base: Setting) -> tuple[str, str]:
        return space + base["output_token"], space + base["name_C"]

    def reader(found: Rows) -> Reader:
        return _subject_first if upstream else _as_written

    return CausalTask(
        name="ioi",
        causal_model=CAUSAL_MODEL,
        variables=("output_token", "output_position"),
        positions={},
        checker=checkers.substring if upstream else checkers.starts_with,
        sets=SETS,
        recipe=lambda variable: Recipe(None, batch_size, 1.0, 32, 0.0, mib_epochs=2),
        reader=reader,
        source=ioi.TASK,
        heads=HEADS,
        rivals=rivals,
    )


def _as_written(row: Row, prefix: str) -> Setting:
    prompt = row.text(f"{prefix}prompt").strip()
    names = [row.text(f"metadata.{role}").strip() for role in ("subject", "indirect_object")]
    found = re.findall(rf"(?<!\w)({'|'.join(map(re.escape, names))})(?!\w)", prompt)
    if len(found) < 3 or found[0] == found[1]:
        raise row.error(
            f"'{prefix}prompt' should name {quote(names[0])} and {quote(names[1])}, "
            "then one of them again"
        )
    return {"raw_input": prompt, "name_A": found[0], "name_B": found[1], "name_C": found[2]}


def _subject_first(row: Row, prefix: str) -> Setting:
    """MIB takes a base's subject to be named first, whatever its text says."""
    setting = _as_written(row, prefix)
    if prefix or setting["name_A"] == setting["name_C"]:
        return setting
    swapped = {"name_A": setting["name_B"], "name_B": setting["name_A"]}
    return {**setting, **swapped, "note": _WRONG_ORDER}


_WRONG_ORDER = (
    "The indirect object is named first. As in MIB, the upstream protocol takes the subject to be, "
    "so the labels for output_position are reversed."
)
