"""Many methods, tasks and models at once."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

from steelyard import circuits, tasks
from steelyard.cli import options as o
from steelyard.cli.cluster import executor_at
from steelyard.core.files import check_outputs
from steelyard.core.progress import note

app = Typer()


@app.command()
def run(
    context: Context,
    out: Annotated[
        Path,
        Option(help="The folder for the circuits and their results.", rich_help_panel="Output"),
    ],
    method: Annotated[
        list[str] | None,
        Option(
            "--method",
            "--methods",
            help="Methods, by commas or repetition; by default eap-ig-inputs. Options for "
            "finding the circuit follow colons: eap:mean, eap:node, exact:pairs=4, mask:steps=200.",
        ),
    ] = None,
    task: Annotated[
        list[str] | None,
        Option("--task", "--tasks", help="Tasks; by default ioi.", rich_help_panel="Data"),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            "--models",
            help="MIB's names, hub ids or folders; by default gpt2. LABEL=SOURCE names one.",
            rich_help_panel="Model",
        ),
    ] = None,
    all_cells: Annotated[
        bool, Option("--all-cells", help="Also run the cells that the track does not have.")
    ] = False,
    level: o.Level = None,
    ablation: o.Ablation = "patching",
    ablation_file: o.AblationFile = None,
    metric: o.Metric = "logit-difference",
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    cluster: o.Cluster = None,
    batch_size: o.BatchSize = None,
    data: o.Data = "official",
    split: o.Split = "validation",
    limit: o.Limit = None,
    discovery_limit: Annotated[
        int | None,
        Option(
            min=1,
            help="Training pairs to find circuits on; by default 100, or all of your own.",
            rich_help_panel="Data",
        ),
    ] = None,
    counterfactual: o.Counterfactual = None,
    verbatim: o.Verbatim = False,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    report: o.Report = None,
) -> None:
    """Find and score circuits for methods x tasks x models, and print MIB's tables.

    Running it again carries on where it stopped. --ablation, --split and --limit are those of the
    evaluation.
    """
    from steelyard.circuits.grid.run import RESULT, run_grid
    from steelyard.cli.output import show

    # A report may go into the run's folder, which is not there before the first run.
    if out.exists() or report is None or report.absolute().parent != out.absolute():
        check_outputs(
            [report], filter(None, [out / RESULT, ablation_file, *tasks.local_files(data)])
        )
    result = run_grid(
        method or "eap-ig-inputs",
        task or "ioi",
        model or "gpt2",
        out,
        all_cells=all_cells,
        revision=revision,
        device=device,
        dtype=dtype,
        data=data,
        split=split,
        limit=limit,
        discovery_limit=discovery_limit,
        counterfactual=counterfactual,
        verbatim=verbatim,
        level=level,
        ablation=ablation,
        ablation_file=ablation_file,
        metric=metric,
        seed=seed,
        batch_size=batch_size,
        protocol=protocol,
        executor=executor_at(context, cluster),
    )
    note(f"Saved the circuits and {RESULT} in {out}")
    show(result, circuits.view(result), as_json=as_json, report=report)
    circuits.check_finished(result)
