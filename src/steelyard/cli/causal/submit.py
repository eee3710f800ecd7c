"""Folders of featurizers: checking, scoring and export."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from steelyard import causal
from steelyard.cli import options as o
from steelyard.cli.causal import options as c
from steelyard.cli.cluster import executor_at
from steelyard.core.files import check_outputs
from steelyard.core.progress import note

app = Typer()

_CELLS, _CODE = "Cells", "Submitted code"
_USUAL = causal.CodePolicy()

Source = Annotated[
    str,
    Argument(
        metavar="FOLDER", help="A folder, a hub repository, or the address of a folder in one."
    ),
]
Task = Annotated[str | None, Option(help="Only this task's cells.", rich_help_panel=_CELLS)]
Variable = Annotated[str | None, Option(help="Only this variable's.", rich_help_panel=_CELLS)]
Method = Annotated[str | None, Option(help="Only this method's.", rich_help_panel=_CELLS)]
Model = Annotated[
    str | None,
    Option(
        help="Only this model's. If there are none, it stands in for the model of its class.",
        rich_help_panel=_CELLS,
    ),
]
Trust = Annotated[
    bool,
    Option(
        "--trust-code",
        help="Run scripts with your rights, outside the sandbox.",
        rich_help_panel=_CODE,
    ),
]
Seconds = Annotated[
    float, Option(help="What a script may take for one step.", rich_help_panel=_CODE)
]
Memory = Annotated[float, Option(help="A script's memory in GB.", rich_help_panel=_CODE)]


@app.command()
def evaluate(
    context: Context,
    source: Source,
    task: Task = None,
    variable: Variable = None,
    method: Method = None,
    model: Model = None,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    cluster: o.Cluster = None,
    batch_size: o.BatchSize = None,
    data: o.Data = "official",
    split: o.Split = "test",
    limit: c.Limit = None,
    train_data: c.TrainData = None,
    train_limit: c.TrainLimit = None,
    sets: c.Sets = None,
    keep_correct: c.Filter = True,
    balance: c.Balance = None,
    new_tokens: c.NewTokens = None,
    baselines: Annotated[
        bool, Option(help="Also score a random subspace and the full vector at each site.")
    ] = True,
    trust_code: Trust = False,
    private_data: Annotated[
        bool,
        Option(
            "--private-data",
            help="Show nothing that a script says once it has seen the data.",
            rich_help_panel=_CODE,
        ),
    ] = False,
    code_seconds: Seconds = _USUAL.seconds,
    code_memory: Memory = _USUAL.memory_gb,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
    mib_results: c.MibResults = None,
) -> None:
    """Verify a folder of featurizers, ours or MIB's, and score each of its cells."""
    from steelyard.causal.submissions.layout import check_outside
    from steelyard.causal.submissions.native import check_destination
    from steelyard.cli.output import show
    from steelyard.tasks.sources import local_files

    check_outside(source, [out, report, mib_results])
    check_outputs(
        [out, report], [f for rows in (data, train_data) if rows for f in local_files(rows)]
    )
    if mib_results is not None:
        check_destination(mib_results)
    result = causal.evaluate_submission(
        source,
        task=task,
        variable=variable,
        method=method,
        model=model,
        revision=revision,
        device=device,
        dtype=dtype,
        data=data,
        code=causal.CodePolicy(
            trusted=trust_code, private=private_data, seconds=code_seconds, memory_gb=code_memory
        ),
        baselines=baselines,
        batch_size=batch_size,
        executor=executor_at(context, cluster),
        split=split,
        limit=limit,
        train_data=train_data,
        train_limit=train_limit,
        sets=c.names(sets),
        filter=keep_correct,
        balance=balance,
        new_tokens=new_tokens,
        protocol=protocol,
        seed=seed,
    )
    show(result, causal.view(result), as_json=as_json, out=out, report=report)
    if mib_results is not None:
        causal.write_cell_results(result, mib_results)
        note(f"Wrote MIB's result files to {mib_results}")
    causal.check_finished(result)


@app.command()
def verify(
    source: Source,
    task: Task = None,
    variable: Variable = None,
    method: Method = None,
    model: Model = None,
    cells: Annotated[
        str, Option(help="A server's cells, as TASK/VARIABLE/MODEL with commas between.")
    ] = "",
    data: Annotated[
        str, Option(help="The rows to try a script's positions on.", rich_help_panel=_CODE)
    ] = "starter",
    trust_code: Trust = False,
    code_seconds: Seconds = _USUAL.seconds,
    code_memory: Memory = _USUAL.memory_gb,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Check every site of a submission, and list every problem. No weights are needed."""
    from steelyard.causal.submissions.layout import check_outside
    from steelyard.cli.output import show
    from steelyard.tasks.sources import local_files

    check_outside(source, [out, report])
    check_outputs([out, report], local_files(data))
    code = causal.CodePolicy(trusted=trust_code, seconds=code_seconds, memory_gb=code_memory)
    result = causal.verify_submission(
        source,
        task=task,
        variable=variable,
        method=method,
        model=model,
        cells=cells.split(",") if cells else (),
        code=code,
        data=data,
    )
    show(result, causal.view(result), as_json=as_json, out=out, report=report)
    causal.check_valid(result)


@app.command()
def export(
    source: Source,
    out: Annotated[
        Path, Option(help="A new folder.", callback=o.writes("a folder"), rich_help_panel="Output")
    ],
    task: Task = None,
    variable: Variable = None,
    method: Method = None,
    model: Model = None,
    coefficients: Annotated[
        Path | None, Option(help="MIB's JSON of IOI coefficients, in place of the cells' own.")
    ] = None,
    as_json: o.Json = False,
    report: o.Report = None,
) -> None:
    """Write featurizers as a submission folder for MIB's leaderboard."""
    from steelyard.causal.submissions.layout import check_outside
    from steelyard.cli.output import show

    for folder in (source, out):
        check_outside(folder, [report])
    check_outputs([report], [coefficients] if coefficients else [])
    verdict = causal.export_submission(
        source,
        out,
        task=task,
        variable=variable,
        method=method,
        model=model,
        coefficients=coefficients,
    )
    note(f"Wrote the submission to {out}")
    show(verdict, causal.view(verdict), as_json=as_json, report=report)
