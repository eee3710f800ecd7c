"""The options that several commands share, so that each is spelled and explained once."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

_MODEL, _DATA, _OUTPUT = "Model", "Data", "Output"


def writes(written: str) -> Callable[[Path | None], Path | None]:
    """An output option's callback, which refuses the name of another format before any work."""

    def check(path: Path | None) -> Path | None:
        if path is not None:
            from steelyard.core.files import check_name  # pydantic would slow `--help`

            check_name(path, written)
        return path

    return check


Model = Annotated[str, Option("--model", help="A hub id or a folder.", rich_help_panel=_MODEL)]
Revision = Annotated[
    str | None,
    Option("--revision", help="A branch, tag or commit on the hub.", rich_help_panel=_MODEL),
]
Device = Annotated[
    str,
    Option(
        "--device",
        help="Any torch device; auto takes a CUDA card if there is one.",
        rich_help_panel=_MODEL,
    ),
]
Dtype = Annotated[
    str, Option("--dtype", help="float32, bfloat16, float16 or float64.", rich_help_panel=_MODEL)
]
BatchSize = Annotated[
    int | None,
    Option(
        "--batch-size",
        min=1,
        help="Pairs in a batch; by default, what memory allows.",
        rich_help_panel=_MODEL,
    ),
]
Cluster = Annotated[
    str | None,
    Option(
        "--cluster",
        metavar="ADDRESS",
        help="Run on the workers of this Dask scheduler, such as tcp://10.0.0.1:8786.",
        rich_help_panel=_MODEL,
    ),
]

Task = Annotated[
    str,
    Option(
        "--task",
        help="ioi, mcqa, arithmetic_addition, arithmetic_subtraction, arc_easy, arc_challenge, "
        "or custom for your own pairs.",
        rich_help_panel=_DATA,
    ),
]
Data = Annotated[
    str,
    Option(
        "--data", help="official, starter, or a file or folder of your rows.", rich_help_panel=_DATA
    ),
]
Split = Annotated[
    str,
    Option(
        "--split", help="train, validation or test. A file is used whole.", rich_help_panel=_DATA
    ),
]
Limit = Annotated[
    int | None,
    Option("--limit", min=1, help="Use only the first so many pairs.", rich_help_panel=_DATA),
]
Counterfactual = Annotated[
    str | None,
    Option(
        "--counterfactual",
        help="Which of a row's counterfactuals; by default MIB's.",
        rich_help_panel=_DATA,
    ),
]
Verbatim = Annotated[
    bool,
    Option(
        "--verbatim", help="Take text as written: trim and add no spaces.", rich_help_panel=_DATA
    ),
]

Level = Annotated[
    str | None,
    Option("--level", help="edge, node or neuron; by default the method's or the file's own."),
]
Ablation = Annotated[
    str,
    Option(
        "--ablation",
        help="What stands in for an absent edge: patching, zero, mean, mean-positional or optimal.",
    ),
]
AblationFile = Annotated[
    Path | None,
    Option("--ablation-file", help="The vectors of the optimal ablation, from train-ablation."),
]
Metric = Annotated[str, Option("--metric", help="logit-difference, probability-difference or kl.")]

Seed = Annotated[int, Option("--seed", min=0, max=2**63 - 1, help="For everything random.")]
Protocol = Annotated[
    str,
    Option("--protocol", help="corrected, or upstream for the published definitions."),
]

Json = Annotated[
    bool,
    Option("--json", help="Print the Result as JSON, and nothing else.", rich_help_panel=_OUTPUT),
]
Out = Annotated[
    Path | None,
    Option(
        "--out", help="Save the Result as JSON.", callback=writes("JSON"), rich_help_panel=_OUTPUT
    ),
]
CircuitOut = Annotated[
    Path, Option("--out", help="The circuit file to write, .json or .pt.", rich_help_panel=_OUTPUT)
]
Report = Annotated[
    Path | None,
    Option(
        "--report",
        help="Write a self-contained HTML report.",
        callback=writes("HTML"),
        rich_help_panel=_OUTPUT,
    ),
]
