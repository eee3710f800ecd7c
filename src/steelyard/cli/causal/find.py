"""`steelyard causal sweep` and `train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option, Typer

from steelyard import causal, models, tasks
from steelyard.cli import options as o
from steelyard.cli.causal import options as c
from steelyard.cli.cluster import executor_at
from steelyard.core import defaults
from steelyard.core.files import check_outputs
from steelyard.core.progress import note

if TYPE_CHECKING:
    from steelyard.core.result import Result

app = Typer()
_TRAINING = "Training"


@app.command()
def sweep(
    context: Context,
    model: o.Model = defaults.MODEL,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    cluster: o.Cluster = None,
    batch_size: o.BatchSize = None,
    task: c.Task = "ioi",
    variable: c.Variable = None,
    data: o.Data = "official",
    split: o.Split = "test",
    limit: c.Limit = None,
    train_data: c.TrainData = None,
    train_limit: c.TrainLimit = None,
    sets: c.Sets = None,
    keep_correct: c.Filter = True,
    balance: c.Balance = None,
    new_tokens: c.NewTokens = None,
    coefficients: c.Coefficients = None,
    layers: c.Layers = None,
    positions: c.Positions = None,
    heads: c.Heads = None,
    search: Annotated[
        bool, Option("--search", help="Score every subset of the heads.", rich_help_panel="Sites")
    ] = False,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
    mib_results: c.MibResults = None,
) -> None:
    """Swap the whole hidden vector at every site, and see where the variable moves with it."""
    experiment = causal.Experiment(
        task,
        variable,
        data,
        split=split,
        limit=limit,
        train_data=train_data,
        train_limit=train_limit,
        sets=c.names(sets),
        filter=keep_correct,
        balance=balance,
        new_tokens=new_tokens,
        coefficients=coefficients,
        protocol=protocol,
        seed=seed,
    )
    _check(experiment, out, report, mib_results)
    result = causal.sweep(
        models.ModelSpec(model, revision, device, dtype, "causal"),
        experiment,
        layers=c.layers(layers),
        positions=c.names(positions),
        heads=c.heads(heads),
        search=search,
        executor=executor_at(context, cluster),
        batch_size=batch_size,
    )
    _show(result, as_json, out, report, mib_results)


@app.command()
def train(
    context: Context,
    method: Annotated[
        str, Option(help="das, dbm, dbm-pca, dbm-svd, dbm-sae, nonlinear or full_vector.")
    ] = "das",
    model: o.Model = defaults.MODEL,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    cluster: o.Cluster = None,
    eval_batch_size: Annotated[
        int | None,
        Option(
            min=1,
            help="Pairs run at once; by default, what memory allows.",
            rich_help_panel="Model",
        ),
    ] = None,
    task: c.Task = "ioi",
    variable: c.Variable = None,
    data: o.Data = "official",
    split: o.Split = "test",
    limit: c.Limit = None,
    train_data: c.TrainData = None,
    train_limit: c.TrainLimit = None,
    sets: c.Sets = None,
    keep_correct: c.Filter = True,
    balance: c.Balance = None,
    new_tokens: c.NewTokens = None,
    coefficients: c.Coefficients = None,
    layers: c.Layers = None,
    positions: c.Positions = None,
    heads: c.Heads = None,
    epochs: Annotated[
        int | None,
        Option(
            min=1,
            max=10**6,
            help="Passes over the pairs. By default training goes on until held-out loss stops "
            "falling; MIB's own cells keep MIB's number.",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Pairs in a step.", rich_help_panel=_TRAINING)
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="AdamW's.", rich_help_panel=_TRAINING)
    ] = None,
    n_features: Annotated[
        int | None, Option(min=1, help="Dimensions of a subspace.", rich_help_panel=_TRAINING)
    ] = None,
    penalty: Annotated[
        float | None, Option(help="On the sum of a mask's gates.", rich_help_panel=_TRAINING)
    ] = None,
    sae: Annotated[
        str | None,
        Option(
            help="Sparse autoencoders: a file, folder or hub path; {layer} stands for the layer.",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: Annotated[
        Path | None,
        Option(
            help="A submission folder to add the featurizers to, or a .json file for the Result.",
            rich_help_panel="Output",
        ),
    ] = None,
    report: o.Report = None,
    mib_results: c.MibResults = None,
) -> None:
    """Train a featurizer at every site, and score it beside a random one and the full vector."""
    experiment = causal.Experiment(
        task,
        variable,
        data,
        split=split,
        limit=limit,
        train_data=train_data,
        train_limit=train_limit,
        sets=c.names(sets),
        filter=keep_correct,
        balance=balance,
        new_tokens=new_tokens,
        coefficients=coefficients,
        protocol=protocol,
        seed=seed,
    )
    folder, file = (None, out) if out and out.suffix.lower() == ".json" else (out, None)
    o.writes("a folder")(folder)
    _check(experiment, file, report, mib_results)
    if folder is None:
        note("The featurizers will be scored but not saved. --out FOLDER keeps them.")
    trained = causal.train(
        models.ModelSpec(model, revision, device, dtype, "causal"),
        experiment,
        method,
        layers=c.layers(layers),
        positions=c.names(positions),
        heads=c.heads(heads),
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        n_features=n_features,
        penalty=penalty,
        sae=sae,
        out=folder,
        executor=executor_at(context, cluster),
        eval_batch_size=eval_batch_size,
    )
    _show(trained.result, as_json, file, report, mib_results)


def _check(
    experiment: "causal.Experiment", out: Path | None, report: Path | None, folder: Path | None
) -> None:
    named = (experiment.data, experiment.train_data, experiment.coefficients)
    check_outputs(
        [out, report], [file for own in named if own for file in tasks.local_files(str(own))]
    )
    if folder is not None:
        from steelyard.core.files import make_folder

        make_folder(folder)


def _show(
    result: "Result", as_json: bool, out: Path | None, report: Path | None, folder: Path | None
) -> None:
    from steelyard.cli.output import show

    try:
        show(result, causal.view(result), as_json=as_json, out=out, report=report)
    finally:
        if folder is not None:
            note(f"Wrote MIB's result file {causal.write_upstream_results(result, folder)}")
