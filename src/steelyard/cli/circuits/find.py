"""Finding a circuit and scoring it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from steelyard import circuits, models, tasks
from steelyard.cli import options as o
from steelyard.cli.cluster import executor_at
from steelyard.core import defaults
from steelyard.core.errors import SteelyardError
from steelyard.core.files import check_outputs
from steelyard.core.progress import note

app = Typer()

_METHODS = (
    "eap, eap-ig-inputs, eap-ig-activations, clean-corrupted, exact, nap, nap-ig, "
    "information-flow-routes, ugs, mask, random, or your own as file.py:function."
)


@app.command()
def discover(
    context: Context,
    out: o.CircuitOut,
    method: Annotated[str, Option(help=_METHODS)] = "eap-ig-inputs",
    objective: Annotated[str | None, Option(help="For mask: cpr (the default) or cmd.")] = None,
    steps: Annotated[
        int | None,
        Option(
            "--steps",
            "--ig-steps",
            min=1,
            max=10**6,
            help="Of an integral or of training; by default the method's.",
        ),
    ] = None,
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
    split: o.Split = "train",
    limit: o.Limit = None,
    counterfactual: o.Counterfactual = None,
    verbatim: o.Verbatim = False,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    report: o.Report = None,
) -> None:
    """Score every edge, node or neuron of a model, and write the scores as a circuit file.

    Without --limit, it uses the first 100 official or starter pairs, or all of your own.
    """
    check_outputs([out, report], filter(None, [ablation_file, *tasks.local_files(data)]))
    from steelyard.circuits.jobs import discover_to_file
    from steelyard.cli.output import show

    if limit is None and data in defaults.BUILT_IN_DATA:
        limit = defaults.DISCOVERY_PAIRS
    result = discover_to_file(
        out,
        models.ModelSpec(model, revision, device, dtype),
        _pairs(task, data, split, limit, counterfactual, verbatim),
        method,
        objective=objective,
        steps=steps,
        level=level,
        ablation=ablation,
        ablation_file=ablation_file,
        metric=metric,
        seed=seed,
        batch_size=batch_size,
        protocol=protocol,
        executor=executor_at(context, cluster),
    )
    note(f"Saved the circuit to {out}")
    show(result, circuits.view(result), as_json=as_json, report=report)


@app.command()
def evaluate(
    context: Context,
    source: Annotated[
        str,
        Argument(
            help="A circuit file with scores (.json or .pt), one cell's folder, or a submission: "
            "a folder or a hub repository."
        ),
    ],
    selection: Annotated[str, Option(help="How edges are taken: top-n or greedy.")] = "top-n",
    members: Annotated[
        bool,
        Option("--members", help="Give the faithfulness of the one circuit that the file flags."),
    ] = False,
    level: o.Level = None,
    ablation: o.Ablation = "patching",
    ablation_file: o.AblationFile = None,
    metric: o.Metric = "logit-difference",
    model: Annotated[
        list[str] | None,
        Option(
            help="A hub id or a folder; by default the one in the folder's name, or gpt2. For a "
            "submission, only these models, where LABEL=SOURCE loads one from elsewhere.",
            rich_help_panel="Model",
        ),
    ] = None,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    cluster: o.Cluster = None,
    batch_size: o.BatchSize = None,
    task: Annotated[
        list[str] | None,
        Option(
            help="As for discover; by default the one in the folder's name, or ioi. For a "
            "submission, only these tasks.",
            rich_help_panel="Data",
        ),
    ] = None,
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
    """Measure the CPR and CMD of a circuit, or of each cell of a submission, with intervals."""
    check_outputs([out, report], filter(None, [source, ablation_file, *tasks.local_files(data)]))
    from steelyard.circuits.cells import cell_of_file
    from steelyard.circuits.jobs import evaluate_file
    from steelyard.circuits.submissions.sources import check_outside, is_submission
    from steelyard.cli.output import show
    from steelyard.models.names import hub_id

    scoring: dict[str, Any] = {
        "selection": selection,
        "level": level,
        "ablation": ablation,
        "ablation_file": ablation_file,
        "metric": metric,
        "seed": seed,
        "batch_size": batch_size,
        "protocol": protocol,
    }
    if members and (is_submission(source) or selection != "top-n"):
        raise SteelyardError("--members runs the flags of one file, and takes no --selection.")
    if is_submission(source):
        check_outside(source, [out, report])
        result = circuits.evaluate_submission(
            source,
            model=model,
            task=task,
            revision=revision,
            device=device,
            dtype=dtype,
            data=data,
            split=split,
            limit=limit,
            counterfactual=counterfactual,
            verbatim=verbatim,
            executor=executor_at(context, cluster),
            **scoring,
        )
    else:
        cell = cell_of_file(source)
        # As with any other option, the last one given counts.
        spec = models.ModelSpec(model[-1] if model else hub_id(cell.model), revision, device, dtype)
        pairs = _pairs(
            task[-1] if task else cell.task, data, split, limit, counterfactual, verbatim
        )
        executor = executor_at(context, cluster)
        result = evaluate_file(source, spec, pairs, executor, members=members, **scoring)
    show(result, circuits.view(result), as_json=as_json, out=out, report=report)
    circuits.check_finished(result)


@app.command()
def train_ablation(
    context: Context,
    out: Annotated[Path, Option(help="The file to write, .safetensors.")],
    steps: Annotated[int, Option(min=1, max=10**6, help="At most, for each sublayer.")] = 1000,
    model: o.Model = defaults.MODEL,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    cluster: o.Cluster = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Prompts in a step; by default 8.")
    ] = None,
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
    """Learn the vectors of the optimal ablation, for --ablation-file."""
    check_outputs([out, report], tasks.local_files(data))
    from steelyard.circuits.jobs import train_ablation_to_file
    from steelyard.cli.output import show

    result = train_ablation_to_file(
        out,
        models.ModelSpec(model, revision, device, dtype),
        _pairs(task, data, split, limit, counterfactual, verbatim),
        steps=steps,
        seed=seed,
        batch_size=batch_size,
        protocol=protocol,
        executor=executor_at(context, cluster),
    )
    note(f"Saved the ablation to {out}")
    show(result, circuits.view(result), as_json=as_json, report=report)


def _pairs(
    task: str, data: str, split: str, limit: int | None, counterfactual: str | None, verbatim: bool
) -> "Callable[[], tasks.Pairs]":
    load = partial(tasks.load, task, data, split=split, limit=limit)
    return partial(load, counterfactual=counterfactual, verbatim=verbatim)
