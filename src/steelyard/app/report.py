"""One model on every benchmark that applies to it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from steelyard import causal
from steelyard.app import steps
from steelyard.app.survey import Part, Step, folder_name, gather, run_steps
from steelyard.core import defaults
from steelyard.core.errors import SteelyardError, choose, require_at_least, warn
from steelyard.core.executor import Executor, LocalExecutor
from steelyard.core.files import StrPath, as_path
from steelyard.core.options import command_line
from steelyard.core.result import Provenance, Result, choose_protocol
from steelyard.models.generation import Backend, Description, as_backend
from steelyard.models.generation.backend import ModelLike
from steelyard.models.identity import pin
from steelyard.models.loading import ModelSpec
from steelyard.robustness.benchmark import split_names
from steelyard.robustness.run_folder import DEFAULT_PARENT

BENCHMARKS = ("circuits", "causal", "robustness", "humanlike")
STARTER_LIMITS = {"circuits": 64, "causal": 64, "robustness": 4, "humanlike": 12}
"""What a small model gets through in minutes on a CPU."""
STARTER_SAMPLES, OFFICIAL_SAMPLES = 10, 100

_AGREEMENT = Part(
    benchmark="agreement",
    reason="It tests a benchmark across many models, and says nothing of a single one.",
)


def report_model(
    model: ModelLike,
    data: str = "starter",
    *,
    benchmarks: str | Sequence[str] | None = None,
    limit: int | None = None,
    max_new_tokens: int | None = None,
    samples: int | None = None,
    folder: StrPath | None = None,
    reuse: bool = False,
    seed: int = 0,
    protocol: str = "corrected",
    executor: Executor | None = None,
    progress: bool = True,
) -> Result:
    """Each benchmark's Result, or the reason that it has none, is in `details["parts"]`.

    Args:
        model: a hub id, a folder, or a back end of `steelyard.models.generation`.
        data: `starter`, with the open human data where it can be had, or `official`.
        limit: pairs, questions or items in each benchmark. By default a few starter ones, or all
            of the official ones.
        max_new_tokens: of a whole response in SCORE. By default 1,024, with room for thinking.
        samples: replies to each stimulus of humanlikeness that has to be sampled.
        folder: keeps the runs, so that calling this again resumes.
        reuse: keep an endpoint's responses from a finished run, which is otherwise asked afresh.
        executor: runs the MIB tracks. For the others to use it too, the model is a `SpreadModel`.
    """
    data, protocol = choose("data", data, defaults.BUILT_IN_DATA), choose_protocol(protocol)
    chosen = [choose("benchmark", name, BENCHMARKS) for name in split_names(benchmarks)]
    require_at_least("limit", limit, 1)
    require_at_least("number of new tokens", max_new_tokens, 1)
    require_at_least("number of samples", samples, 1)
    backend = as_backend(model)
    about, is_starter = backend.describe(), data == "starter"
    runs = as_path(folder or Path(DEFAULT_PARENT, f"report-{folder_name(about.model, None)}"))
    samples = samples or (STARTER_SAMPLES if is_starter else OFFICIAL_SAMPLES)
    asking: dict[str, dict[str, Any]] = {
        "robustness": {"max_new_tokens": max_new_tokens, "reuse": reuse},
        "humanlike": {"samples": samples, "reuse": reuse},
    }
    notes = []

    def parts() -> Iterator[Part]:
        for name in BENCHMARKS:
            if chosen and name not in chosen:
                yield Part(benchmark=name, reason="It was not asked for.")
                continue
            size = limit or (STARTER_LIMITS[name] if is_starter else None)
            options = {"data": data, "limit": size, "seed": seed, "protocol": protocol}
            if name == "humanlike" and is_starter:
                if lack := steps.missing_people():
                    notes.append(warn(lack))
                else:
                    options["data"] = "open"
            try:
                step = _step(name, backend, executor, progress, options | asking.get(name, {}))
            except SteelyardError as error:
                yield Part(benchmark=name, reason=str(error))
                continue
            with LocalExecutor():  # so that one copy of the weights is in memory at a time
                yield from run_steps([step], runs, progress=progress)

    found = [*parts(), _AGREEMENT]
    settings = {
        "benchmark": chosen or None,
        "limit": limit,
        "max_new_tokens": max_new_tokens,
        "samples": samples,
    }
    source = Provenance(
        model=about.model,
        model_commit=about.commit,
        data=data,
        protocol=protocol,
        settings={**settings, "chat_template": about.chat_template, **about.settings},
        seed=seed,
        dtype=about.dtype,
        device=about.device,
        command=_command(about, {"data": data, **settings, "seed": seed, "protocol": protocol}),
    )
    return gather("report", found, source, warnings=notes)


def _step(
    name: str, model: Backend, executor: Executor | None, progress: bool, options: dict[str, Any]
) -> Step:
    """Raises if the benchmark does not apply."""
    about = model.describe()
    if name == "robustness":
        return steps.robustness_step(model, about.model, progress, **options)
    if name == "humanlike":
        return steps.humanlike_step(model, about.model, progress, **options)
    if about.device is None or not about.reloadable:
        raise SteelyardError(
            "It patches activations, so it needs the weights: a hub id or a folder, with no "
            "endpoint."
        )
    spec = ModelSpec(about.model, about.commit, about.device, about.dtype)
    spec.check()
    if name == "circuits":
        pairs = options["limit"] and min(options["limit"], defaults.DISCOVERY_PAIRS)
        methods = ["eap-ig-inputs", "random"]
        step = steps.circuits_step(
            pin(spec), methods, progress, executor, discovery_limit=pairs, **options
        )
    else:  # IOI's sites are heads of GPT-2, whereas every model has a residual stream
        is_gpt2 = spec.name == defaults.MODEL
        task, variable = ("ioi", "output_position") if is_gpt2 else ("ravel", "Country")
        experiment = causal.Experiment(task, variable, **options)
        step = steps.causal_step(pin(spec), experiment, "full_vector", progress, executor)
    return replace(step, needed=False)


def _command(about: Description, options: dict[str, Any]) -> str | None:
    flags = {
        "revision": about.commit,
        "endpoint": about.settings.get("endpoint"),
        "dtype": about.dtype,
        "device": about.device,
        "no_chat_template": about.chat_template is False,
    }
    return command_line(["report", about.model], flags | options) if about.reloadable else None
