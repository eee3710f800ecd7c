"""Submissions to MIB's leaderboard."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from steelyard import circuits
from steelyard.cli import options as o
from steelyard.core.files import check_outputs
from steelyard.core.progress import note, say

app = Typer()

StandIns = Annotated[
    list[str] | None,
    Option(
        "--model", help="LABEL=SOURCE, as in gpt2=FOLDER: hold its cells to that model's shape."
    ),
]


@app.command()
def verify(
    source: Annotated[
        str, Argument(help="A folder, a hub repository, or the address of a folder in one.")
    ],
    level: o.Level = None,
    model: StandIns = None,
    cells: Annotated[
        list[str] | None,
        Option(help="A server's cells in place of MIB's, as TASK/MODEL with commas between."),
    ] = None,
    min_tasks: Annotated[int, Option(min=1, help="Tasks that the cells must cover.")] = 2,
    min_models: Annotated[int, Option(min=1, help="Models that the cells must cover.")] = 2,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Check a submission against MIB's rules, and list every problem. No model is needed."""
    check_outputs([out, report])
    from steelyard.circuits.submissions.sources import check_outside
    from steelyard.cli.output import show

    check_outside(source, [out, report])
    result = circuits.verify_submission(
        source,
        level=level,
        model=model or (),
        cells=cells or (),
        min_tasks=min_tasks,
        min_models=min_models,
    )
    show(result, circuits.view(result), as_json=as_json, out=out, report=report)
    circuits.check_valid(result)


@app.command()
def export(
    sources: Annotated[
        list[str],
        Argument(help="A run's method folder, or circuit files as CELL=PATH, as in ioi_gpt2=a.pt."),
    ],
    out: Annotated[Path, Option(help="A new folder.", rich_help_panel="Output")],
    form: Annotated[
        str | None, Option(help="scores, or members to cut nine circuits; by default as they are.")
    ] = None,
    objective: Annotated[
        str | None, Option(help="Only the circuits for cpr, or for cmd; by default both.")
    ] = None,
    selection: Annotated[str, Option(help="How edges are cut: top-n or greedy.")] = "top-n",
    format: Annotated[str, Option(help="pt or json.", rich_help_panel="Output")] = "pt",
    partial: Annotated[
        bool, Option("--partial", help="Allow fewer than 2 tasks or 2 models.")
    ] = False,
    level: o.Level = None,
    model: StandIns = None,
    as_json: o.Json = False,
    report: o.Report = None,
) -> None:
    """Write circuits as a submission folder for MIB's leaderboard."""
    # A source may be given as CELL=PATH.
    check_outputs([report], [*sources, *(source.partition("=")[2] for source in sources)])
    from steelyard.cli.output import show

    verdict = circuits.export_submission(
        sources,
        out,
        form=form,
        objective=objective,
        selection=selection,
        format=format,
        level=level,
        model=model or (),
        partial=partial,
    )
    note(f"Wrote the submission to {out}")
    show(verdict, circuits.view(verdict), as_json=as_json, report=report)


@app.command()
def export_leaderboard(
    result: Annotated[Path, Argument(help="The saved Result of a run or of an evaluation.")],
    out: Annotated[Path, Option(help="The JSON file to write.", rich_help_panel="Output")],
    method: Annotated[str | None, Option(help="Which of a run's methods.")] = None,
    name: Annotated[str | None, Option(help="The method's name on the board.")] = None,
    description: Annotated[str, Option(help="Of the method.")] = "",
    as_json: o.Json = False,
) -> None:
    """Write faithfulness curves as the JSON that MIB's leaderboard reads."""
    record = circuits.export_leaderboard(
        result, out, method=method, name=name, description=description
    )
    note(f"Wrote the leaderboard's JSON to {out}")
    if as_json:
        from steelyard.core.result import Provenance, Result

        details = {"leaderboard": record}
        written = Result(benchmark="circuits", scores={}, details=details, provenance=Provenance())
        say(written.to_json())
