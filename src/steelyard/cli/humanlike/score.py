"""The commands that need no model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from steelyard import humanlike
from steelyard.cli import options as o
from steelyard.cli.humanlike import options as h
from steelyard.core.files import check_outputs

app = Typer()


@app.command()
def score(
    file: Annotated[
        Path,
        Argument(
            help="A model's table of replies, codes or counts; a run's folder; or one of "
            "upstream's results files."
        ),
    ],
    human: h.Human = None,
    data: Annotated[
        str | None,
        Option(
            help="official, open, starter or a table of stimuli; by default the run's own, "
            "or official.",
            rich_help_panel="Data",
        ),
    ] = None,
    recode: Annotated[
        bool, Option("--recode", help="Code the model's replies again, whatever their codes.")
    ] = False,
    other: h.Other = "keep",
    overall: h.Overall = None,
    protocol: o.Protocol = "corrected",
    seed: o.Seed = 0,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
    upstream_json: h.UpstreamJson = None,
) -> None:
    """Score a model's replies against people's. No model is run."""
    from steelyard.cli.output import show
    from steelyard.humanlike.rescoring import REPLIES

    check_outputs([out, report, upstream_json], filter(None, [file, file / REPLIES, human, data]))
    result = humanlike.score(
        file,
        human,
        data=data,
        recode=recode,
        other=other,
        overall=overall,
        protocol=protocol,
        seed=seed,
    )
    if upstream_json is not None:
        humanlike.write_upstream(result, upstream_json)
    show(result, humanlike.view(result), as_json=as_json, out=out, report=report)


@app.command()
def compare(
    first: Annotated[Path, Argument(help="A run's folder, or a saved result.")],
    second: Annotated[Path, Argument(help="The same for another model.")],
    seed: o.Seed = 0,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Give the second model's scores less the first's, with paired intervals."""
    from steelyard.cli.output import show
    from steelyard.humanlike.comparing import RESULT

    check_outputs([out, report], [first, second, first / RESULT, second / RESULT])
    result = humanlike.compare(first, second, seed=seed)
    show(result, humanlike.view(result), as_json=as_json, out=out, report=report)
