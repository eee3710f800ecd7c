"""The options that the causal commands share."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from steelyard.cli.options import writes
from steelyard.core.errors import SteelyardError, quote

_DATA, _SITES, _OUTPUT = "Data", "Sites", "Output"
_MAX_LAYER = 9999

TASK_HELP = "ioi, mcqa, arc_easy, arithmetic, ravel, or custom for your own pairs."
Task = Annotated[str, Option("--task", help=TASK_HELP, rich_help_panel=_DATA)]
Variable = Annotated[
    str | None,
    Option(
        "--variable",
        help="ioi: output_token, output_position. mcqa, arc_easy: answer_pointer, answer. "
        "arithmetic: ones_carry. ravel: Country, Continent, Language.",
        rich_help_panel=_DATA,
    ),
]
Limit = Annotated[
    int | None,
    Option("--limit", min=1, help="Rows of each split, before filtering.", rich_help_panel=_DATA),
]
TrainData = Annotated[
    str | None,
    Option(
        "--train-data", help="Rows to train and fit on; by default --data.", rich_help_panel=_DATA
    ),
]
TrainLimit = Annotated[
    int | None,
    Option(
        "--train-limit", min=1, help="Rows to train on; by default --limit.", rich_help_panel=_DATA
    ),
]
Sets = Annotated[
    str | None,
    Option(
        "--sets", help="Counterfactual sets, as a,b; by default the task's.", rich_help_panel=_DATA
    ),
]
Filter = Annotated[
    bool,
    Option(
        "--filter/--no-filter",
        help="Keep only pairs whose base and source the model answers correctly.",
        rich_help_panel=_DATA,
    ),
]
Balance = Annotated[
    bool | None,
    Option(
        "--balance/--no-balance",
        help="In ravel, let half the pairs ask about the variable. Off for a single file.",
        rich_help_panel=_DATA,
    ),
]
NewTokens = Annotated[
    int | None,
    Option(
        "--new-tokens", min=1, help="To generate; by default the task's.", rich_help_panel=_DATA
    ),
]
Coefficients = Annotated[
    Path | None,
    Option(
        "--coefficients",
        help="IOI's linear model, as MIB's JSON; by default it is fitted.",
        rich_help_panel=_DATA,
    ),
]

Layers = Annotated[
    str | None,
    Option("--layers", "--layer", help="As 0-3,7; by default all.", rich_help_panel=_SITES),
]
Positions = Annotated[
    str | None,
    Option(
        "--positions", "--position", help="As a,b; by default the task's.", rich_help_panel=_SITES
    ),
]
Heads = Annotated[
    str | None,
    Option(
        "--heads",
        help="Patch these heads together, as 7.3,7.9; for ioi by default MIB's four.",
        rich_help_panel=_SITES,
    ),
]
MibResults = Annotated[
    Path | None,
    Option(
        "--mib-results",
        help="Write MIB's result JSON to this folder.",
        callback=writes("a folder"),
        rich_help_panel=_OUTPUT,
    ),
]


def names(text: str | None) -> list[str]:
    return re.findall(r"[^\s,;]+", text or "")


def layers(text: str | None) -> list[int] | None:
    if text is None:
        return None
    found: list[int] = []
    for part in names(text):
        ends = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part, re.ASCII)
        if ends is None or int(ends[1]) > int(ends[2] or _MAX_LAYER):
            raise SteelyardError(f"Layers are written as 0-3,7, not as {quote(part)}.")
        found += range(int(ends[1]), int(ends[2] or ends[1]) + 1)
    return found


def heads(text: str | None) -> list[tuple[int, int]] | None:
    if text is None:
        return None
    found = [re.fullmatch(r"(\d{1,4})[.:](\d{1,4})", part, re.ASCII) for part in names(text)]
    if not found or not all(found):
        raise SteelyardError(
            f"Heads are written as layer.head, such as 7.3,7.9, not {quote(text)}."
        )
    return [(int(head[1]), int(head[2])) for head in found if head]
