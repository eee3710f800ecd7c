"""Putting a model through the experiments."""

import re
from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

from steelyard import humanlike
from steelyard.cli import generation as g
from steelyard.cli import options as o
from steelyard.cli.cluster import executor_at
from steelyard.cli.humanlike import options as h
from steelyard.core import defaults
from steelyard.core.files import check_name, check_outputs
from steelyard.core.progress import note

app = Typer()

_DATA, _MEASURE = "Data", "Measure"


@app.command()
def run(
    context: Context,
    model: g.Model = defaults.MODEL,
    data: Annotated[
        str,
        Option(
            help="official, open, starter, a table of stimuli, or a folder of the official files.",
            rich_help_panel=_DATA,
        ),
    ] = "official",
    human: h.Human = None,
    experiments: Annotated[
        list[str] | None,
        Option(
            "--experiments",
            "--experiment",
            help="Such as E1,E3; by default all.",
            rich_help_panel=_DATA,
        ),
    ] = None,
    limit: Annotated[
        int | None,
        Option(min=1, help="The first so many items of each experiment.", rich_help_panel=_DATA),
    ] = None,
    measure: Annotated[
        str,
        Option(
            help="sampled, or exact for a local model's answer probabilities.",
            rich_help_panel=_MEASURE,
        ),
    ] = "sampled",
    samples: Annotated[int, Option(min=1, help="Replies a cell.", rich_help_panel=_MEASURE)] = 100,
    temperature: Annotated[float, Option(help="Above 0.", rich_help_panel=_MEASURE)] = 1.0,
    top_p: Annotated[float, Option(help="1 keeps every token.", rich_help_panel=_MEASURE)] = 1.0,
    max_tokens: Annotated[
        int | None,
        Option(
            min=1,
            help="Of a whole reply. By default its answer has 100, and thinking is apart.",
            rich_help_panel=_MEASURE,
        ),
    ] = None,
    thinking_tokens: g.ThinkingTokens = None,
    whole_replies: Annotated[
        bool,
        Option(
            "--whole-replies",
            help="Go on with a reply after its code is decided.",
            rich_help_panel=_MEASURE,
        ),
    ] = False,
    other: h.Other = "keep",
    overall: h.Overall = None,
    protocol: o.Protocol = "corrected",
    seed: o.Seed = 0,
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
    as_json: o.Json = False,
    out: Annotated[
        Path | None,
        Option(
            help="The folder for the replies and the result; by default one under "
            "steelyard-humanlike. NAME.json saves the result there, and the rest in NAME.",
            rich_help_panel="Output",
        ),
    ] = None,
    responses: g.Responses = None,
    reuse: g.Reuse = False,
    report: o.Report = None,
    upstream_json: h.UpstreamJson = None,
) -> None:
    """Put a model through the experiments, and score it against people.

    The same command resumes a run that was stopped.
    """
    from steelyard.cli.output import show
    from steelyard.humanlike.comparing import RESULT
    from steelyard.humanlike.rescoring import REPLIES
    from steelyard.humanlike.upstream import check_exportable

    saved = out if out is not None and out.suffix.lower() == ".json" else None
    folder = saved.with_suffix("") if saved else out or _default_folder(model, data, measure)
    check_name(None if saved else out, "a folder")
    # A file may go into the run's folder, which is not there before the first run.
    outputs = filter(None, [saved, report, upstream_json])
    check_outputs(
        [
            path
            for path in outputs
            if folder.exists() or path.absolute().parent != folder.absolute()
        ],
        filter(None, [data, human, folder / REPLIES, folder / RESULT]),
    )
    if upstream_json is not None:
        check_exportable(data)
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
    result = humanlike.run(
        backend,
        data,
        human=human,
        out=folder,
        experiments=experiments,
        limit=limit,
        measure=measure,
        samples=samples,
        temperature=temperature,
        top_p=top_p,
        max_tokens=max_tokens,
        thinking_tokens=thinking_tokens,
        whole_replies=whole_replies,
        responses=responses,
        reuse=reuse,
        other=other,
        overall=overall,
        protocol=protocol,
        seed=seed,
    )
    note(f"Saved {REPLIES} and {RESULT} in {folder}")
    show(result, humanlike.view(result), as_json=as_json, out=saved, report=report)
    if upstream_json is not None:
        humanlike.write_upstream(result, upstream_json)


def _default_folder(model: str, data: str, measure: str) -> Path:
    name = "-".join([Path(model).name[:80], Path(data).stem[:80], measure])
    return Path("steelyard-humanlike", re.sub(r"[^\w.-]+", "_", name))
