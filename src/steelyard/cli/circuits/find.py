"""Finding a circuit and scoring it."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from steelyard import circuits, models, tasks
from steelyard.cli import options as o
from steelyard.core import defaults
from steelyard.core.files import check_outputs
from steelyard.core.progress import note

app = Typer()


@app.command()
def discover(
    out: o.CircuitOut,
    method: Annotated[str, Option(help="eap-ig-inputs, eap or random.")] = "eap-ig-inputs",
    steps: Annotated[int, Option(min=1, max=10_000, help="Of the integral in eap-ig-inputs.")] = 5,
    model: o.Model = defaults.MODEL,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    batch_size: o.BatchSize = None,
    task: o.Task = "ioi",
    data: o.Data = "official",
    split: o.Split = "train",
    limit: o.Limit = None,
    counterfactual: o.Counterfactual = None,
    verbatim: o.Verbatim = False,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    report: o.Report = None,
) -> None:
    """Score every edge of a model, and write the scores as a circuit file.

    Without --limit, it uses the first 100 official or starter pairs, or all of your own.
    """
    check_outputs([out, report], tasks.local_files(data))
    from steelyard.circuits.jobs import discover_to_file
    from steelyard.cli.output import show

    if limit is None and data in defaults.BUILT_IN_DATA:
        limit = defaults.DISCOVERY_PAIRS
    result = discover_to_file(
        out,
        models.ModelSpec(model, revision, device, dtype),
        partial(
            tasks.load,
            task,
            data,
            split=split,
            limit=limit,
            counterfactual=counterfactual,
            verbatim=verbatim,
        ),
        method=method,
        steps=steps,
        seed=seed,
        batch_size=batch_size,
        protocol=protocol,
    )
    note(f"Saved the circuit to {out}")
    show(result, circuits.view(result), as_json=as_json, report=report)


@app.command()
def evaluate(
    file: Annotated[
        Path, Argument(help="A circuit file with a score for each edge, .json or .pt.")
    ],
    selection: Annotated[str, Option(help="How edges are taken: top-n or greedy.")] = "top-n",
    model: o.Model = defaults.MODEL,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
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
    """Measure a circuit's CPR and CMD under patching, with intervals."""
    check_outputs([out, report], [file, *tasks.local_files(data)])
    from steelyard.circuits.jobs import evaluate_file
    from steelyard.cli.output import show

    result = evaluate_file(
        file,
        models.ModelSpec(model, revision, device, dtype),
        partial(
            tasks.load,
            task,
            data,
            split=split,
            limit=limit,
            counterfactual=counterfactual,
            verbatim=verbatim,
        ),
        selection=selection,
        seed=seed,
        batch_size=batch_size,
        protocol=protocol,
    )
    show(result, circuits.view(result), as_json=as_json, out=out, report=report)
