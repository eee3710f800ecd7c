"""Running SCORE on a model."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

from steelyard import robustness
from steelyard.cli import generation as g
from steelyard.cli import options as o
from steelyard.cli.cluster import executor_at
from steelyard.core.files import check_name, check_outputs, is_folder
from steelyard.robustness.options import TEMPERATURE

app = Typer()

_DATA, _COST, _DECODING = "Data", "Cost", "Decoding"

Templates = Annotated[
    str | None,
    Option(
        help="official, starter, or a file or folder of yours. By default SCORE's datasets get "
        "SCORE's, and other questions the starter ones.",
        rich_help_panel=_DATA,
    ),
]
Datasets = Annotated[
    list[str] | None,
    Option(
        "--datasets",
        "--dataset",
        help="mmlu_pro, agieval or math, by commas or repetition; by default all.",
        rich_help_panel=_DATA,
    ),
]
Tasks = Annotated[
    list[str] | None,
    Option(
        "--tasks",
        "--task",
        help="prompt, choice-order or non-greedy; by default all.",
        rich_help_panel=_DATA,
    ),
]
Subjects = Annotated[
    list[str] | None,
    Option(
        "--subjects", "--subject", help="Such as law, lsat-ar or algebra.", rich_help_panel=_DATA
    ),
]
Levels = Annotated[
    list[str] | None,
    Option("--levels", "--level", help="MATH's levels, 1 to 5.", rich_help_panel=_DATA),
]
Limit = Annotated[
    int | None,
    Option(
        min=1,
        help="Draw so many questions of each dataset, stratified by subject.",
        rich_help_panel=_COST,
    ),
]
Margin = Annotated[
    float | None,
    Option(
        help="Draw questions until every score is known to within this, such as 0.02.",
        rich_help_panel=_COST,
    ),
]
DryRun = Annotated[
    bool,
    Option("--dry-run", help="Count requests and tokens; ask nothing.", rich_help_panel=_COST),
]
MaxNewTokens = Annotated[
    int | None,
    Option(
        "--max-new-tokens",
        "--max-tokens",
        min=1,
        help="Of a whole response. By default its answer has 1,024, and thinking is apart.",
        rich_help_panel=_DECODING,
    ),
]
_SAMPLING = Option(help="For the non-greedy task.", rich_help_panel=_DECODING)
Out = Annotated[
    Path | None,
    Option(
        help="The run's folder; by default one under steelyard-runs. A name that ends in .json "
        "gets a copy of the Result instead.",
        rich_help_panel="Output",
    ),
]


@app.command()
def run(
    context: Context,
    model: g.Model,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    cluster: o.Cluster = None,
    chat_template: g.ChatTemplate = True,
    cache_mb: g.CacheMb = None,
    endpoint: g.Endpoint = None,
    key_variable: g.KeyVariable = None,
    concurrency: g.Concurrency = None,
    requests_per_minute: g.RequestsPerMinute = None,
    timeout: g.Timeout = None,
    data: o.Data = "official",
    split: o.Split = "test",
    templates: Templates = None,
    datasets: Datasets = None,
    tasks: Tasks = None,
    subjects: Subjects = None,
    levels: Levels = None,
    limit: Limit = None,
    margin: Margin = None,
    dry_run: DryRun = False,
    max_new_tokens: MaxNewTokens = None,
    thinking_tokens: g.ThinkingTokens = None,
    temperature: Annotated[float, _SAMPLING] = TEMPERATURE,
    top_p: Annotated[float, _SAMPLING] = 1.0,
    top_k: Annotated[int | None, _SAMPLING] = None,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: Out = None,
    responses: g.Responses = None,
    reuse: g.Reuse = False,
    report: o.Report = None,
) -> None:
    """Ask each question in many ways that should not matter, and score how the answers vary.

    Responses are stored as they arrive. The same command resumes a run that was stopped.
    """
    from steelyard.cli.output import show

    is_file = out is not None and out.suffix.lower() == ".json" and not is_folder(out)
    file, folder = (out, None) if is_file else (None, out)
    if folder and not folder.exists():
        check_name(folder, "a folder")
    # A report may go into the run's folder, which is not there before the first run.
    is_to_come = folder and report and report.parent == folder and not is_folder(folder)
    own = [folder / name for name in ("run.json", "result.json")] if folder else []
    check_outputs([file, None if is_to_come else report], filter(None, [data, templates, *own]))
    backend = g.backend(
        model,
        revision=revision,
        device=device,
        dtype=dtype,
        chat_template=chat_template,
        cache_mb=cache_mb,
        endpoint=endpoint,
        key_variable=key_variable,
        concurrency=concurrency,
        requests_per_minute=requests_per_minute,
        timeout=timeout,
        executor=executor_at(context, cluster),
    )
    result = robustness.run(
        backend,
        data,
        out=folder,
        responses=responses,
        reuse=reuse,
        templates=templates,
        datasets=datasets,
        tasks=tasks,
        subjects=subjects,
        levels=levels,
        split=split,
        limit=limit,
        margin=margin,
        max_new_tokens=max_new_tokens,
        thinking_tokens=thinking_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        protocol=protocol,
        dry_run=dry_run,
    )
    show(result, robustness.view(result), as_json=as_json, out=file, report=report)
    robustness.check_finished(result)
