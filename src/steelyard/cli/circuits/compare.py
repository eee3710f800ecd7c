"""Comparing, combining and drawing circuits."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from steelyard import circuits, models, tasks
from steelyard.cli import options as o
from steelyard.cli.cluster import executor_at
from steelyard.core import defaults
from steelyard.core.files import check_outputs
from steelyard.core.progress import note

app = Typer()


@app.command()
def compare(
    context: Context,
    files: Annotated[
        list[Path], Argument(help="Two or more circuit files, or Results saved by evaluate.")
    ],
    name: Annotated[
        list[str] | None, Option(help="What to call a file; give it once for each.")
    ] = None,
    selection: Annotated[str, Option(help="How edges are taken: top-n or greedy.")] = "top-n",
    level: o.Level = None,
    ablation: o.Ablation = "patching",
    ablation_file: o.AblationFile = None,
    metric: o.Metric = "logit-difference",
    model: o.Model = defaults.MODEL,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    cluster: o.Cluster = None,
    batch_size: o.BatchSize = None,
    task: o.Task = "ioi",
    data: o.Data = "official",
    split: o.Split = "validation",
    limit: o.Limit = None,
    counterfactual: o.Counterfactual = None,
    verbatim: o.Verbatim = False,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Put circuits side by side: curves, paired differences and edge overlap.

    Circuit files are evaluated on the same pairs. Saved Results need no model or data.
    """
    check_outputs([out, report], filter(None, [*files, ablation_file, *tasks.local_files(data)]))
    from steelyard.cli.output import show

    load = partial(tasks.load, task, data, split=split, limit=limit)
    result = circuits.compare(
        files,
        models.ModelSpec(model, revision, device, dtype),
        partial(load, counterfactual=counterfactual, verbatim=verbatim),
        names=name or (),
        level=level,
        ablation=ablation,
        ablation_file=ablation_file,
        metric=metric,
        selection=selection,
        seed=seed,
        batch_size=batch_size,
        protocol=protocol,
        executor=executor_at(context, cluster),
        announce=True,
    )
    show(result, circuits.view(result), as_json=as_json, out=out, report=report)


@app.command()
def ensemble(
    files: Annotated[list[Path], Argument(help="Two or more circuit files with scores.")],
    out: o.CircuitOut,
    scale: Annotated[
        str,
        Option(
            help="magnitude divides each file by its mean magnitude, rank averages ranks, "
            "and none leaves the scores as they are."
        ),
    ] = "magnitude",
    weight: Annotated[
        list[float] | None, Option(help="How much a file counts; give it once for each.")
    ] = None,
    level: o.Level = None,
    as_json: o.Json = False,
    report: o.Report = None,
) -> None:
    """Average the scores of several circuit files on a common scale."""
    check_outputs([out, report], files)
    from steelyard.cli.output import show

    result = circuits.ensemble(files, scale=scale, weights=weight, level=level, out=out).discovery
    assert result is not None
    note(f"Saved the circuit to {out}")
    show(result, circuits.view(result), as_json=as_json, report=report)


@app.command()
def draw(
    file: Annotated[Path, Argument(help="A circuit file, .json or .pt.")],
    top: Annotated[int, Option(help="How many edges at most.")] = defaults.DRAWN_EDGES,
    signed: Annotated[
        bool, Option("--signed", help="Take the highest scores, not the largest magnitudes.")
    ] = False,
    pruned: Annotated[
        bool, Option("--pruned", help="Keep only edges on a path from the input to the logits.")
    ] = False,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = Path(defaults.DRAWING),
) -> None:
    """Draw a circuit's strongest edges, and a heat map of its heads. No model is needed."""
    check_outputs([out, report], [file])
    from steelyard.cli.output import show

    result = circuits.draw(file, top=top, signed=signed, pruned=pruned)
    show(result, circuits.view(result), as_json=as_json, out=out, report=report)
