"""The demo, a model's report and the doctor's findings, as tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

from steelyard.app.survey import Part, parts_of
from steelyard.circuits.scoring import marked
from steelyard.core.downloads import DATA_VARIABLE
from steelyard.core.result import Result, Score, format_score, provenance_grid
from steelyard.core.view import Grid, View, data_label
from steelyard.humanlike.scoring.estimates import beside

_TITLES = {
    "circuits": "Circuits",
    "causal": "Causal variables",
    "robustness": "Robustness (SCORE)",
    "humanlike": "Humanlikeness",
    "agreement": "Benchmark agreement",
}
_CAPTIONS = {
    "circuits": "The task is IOI. CPR: higher is better. CMD: lower is better.",
    "causal": "MSE: lower is better. IIA, the share of swaps that work: higher is better.",
    "robustness": "Over rewordings, reorderings and resamplings of the same questions.",
    "humanlike": "1 is people's own distribution of replies. When answered counts only the "
    "replies in the asked form. An effect is a difference of rates.",
    "agreement": "With the aggregate of the benchmarks; the five highest.",
}
_BENCHMARKS_SHOWN = 5

_Line = tuple[str, Mapping[str, Score]]


def view(result: Result) -> View:
    """For the Result of `run_demo`, `report_model` or `examine`."""
    return _doctor_view(result) if result.benchmark == "doctor" else _survey_view(result)


def _survey_view(result: Result) -> View:
    parts, source = parts_of(result), result.provenance
    by_benchmark = {name: [p for p in parts if p.benchmark == name] for name in _TITLES}
    grids = [
        _headline(name, lines, own[0].result)
        for name, own in by_benchmark.items()
        if (lines := [line for part in own for line in _lines(part)])
    ]
    absent = [
        [": ".join(filter(None, [_TITLES[part.benchmark], part.label])), part.reason]
        for part in parts
        if part.reason
    ]
    if absent:
        grids.append(Grid("Not run", ["Not run", "Why"], absent, numeric=False))
    words = [
        f"{source.protocol} protocol",
        "95% intervals in brackets",
        source.data == "starter" and "not comparable with published scores",
    ]
    return View(
        "Steelyard's demo" if result.benchmark == "demo" else f"Report on {source.model}",
        " · ".join(word for word in words if isinstance(word, str)),
        grids,
        [provenance_grid(source)],
        result.details["warnings"],
        [
            _section(part, part.result)
            for own in by_benchmark.values()
            for part in own
            if part.result
        ],
    )


def _section(part: Part, result: Result) -> View:
    own: View = import_module(f"steelyard.{part.benchmark}").view(result)
    return replace(own, title=f"{_TITLES[part.benchmark]}: {part.label}")


def _headline(benchmark: str, lines: Sequence[_Line], first: Result | None) -> Grid:
    data = first.provenance.data if first and benchmark != "agreement" else None
    on = "open data (other studies' participants)" if data == "open" else data_label(data)
    caption = f"On {on}. " * bool(on) + _CAPTIONS[benchmark]
    names = list(dict.fromkeys(name for _, scores in lines for name in scores))
    rows = [
        [label, *(format_score(scores[name], 2) if name in scores else "-" for name in names)]
        for label, scores in lines
    ]
    return Grid(_TITLES[benchmark], [_TITLES[benchmark], *names], rows, caption)


def _lines(part: Part) -> Iterator[_Line]:
    if part.result is None:
        return
    scores, details = part.result.scores, part.result.details
    label = part.label.rpartition("/")[2]
    if part.benchmark == "circuits":
        for cell in details["cells"]:
            own = Result(**cell["result"]).scores
            method = marked(details["methods"][cell["method"]]["label"], cell["result"]["details"])
            yield method, {name.upper(): own[name] for name in ("cpr", "cmd") if name in own}
    elif part.benchmark == "causal":
        key = "selected" if "selected" in scores else "best"
        measure = "MSE" if details["metric"] == "mse" else f"{key} IIA"
        name = f"{part.result.provenance.task} {details['variable']}, {measure}"
        yield label, {name: scores[key]}
    elif part.benchmark == "robustness":
        for dataset in details["datasets"]:
            keys = {name: f"{dataset}/{name.lower()}" for name in ("Accuracy", "Consistency")}
            yield (
                f"{label}, {dataset}",
                {n: scores[key] for n, key in keys.items() if key in scores},
            )
    elif part.benchmark == "humanlike" and "overall" in scores:
        others = {name: Score(value=n) for name, n in beside(part.result, "overall").items()}
        yield label, {"Similarity to people": scores["overall"], **others}
    elif part.benchmark == "humanlike":
        yield from ((f"{label}, {n.partition('/')[0]}", {"Effect": s}) for n, s in scores.items())
    else:
        for row in details["benchmarks"][:_BENCHMARKS_SHOWN]:
            yield row["name"], {f"Correlation, in {label}": scores[row["name"]]}


def _doctor_view(result: Result) -> View:
    found = result.details
    models = [
        [model["name"], _size(model["bytes"]) if model["weights"] else "no weights"]
        for model in found["models"]
    ]
    data = [[name, "{here} of {files}".format_map(own)] for name, own in found["data"].items()]
    return View(
        "This machine",
        found["system"],
        [
            Grid("Machine", ["", "Found"], list(_machine(found)), numeric=False),
            Grid("Models", ["Cached model", "Size"], models or [["none yet", ""]]),
            Grid(
                "Data",
                ["Dataset", "Files here"],
                data,
                "`steelyard data fetch NAME` downloads one. Starter data is in the package.",
            ),
            Grid("Versions", ["Package", "Version"], list(result.provenance.versions.items())),
        ],
    )


def _machine(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    memory, hub, folder = found["memory"], found["hub"], found["data_folder"]
    yield "Device", f"{found['device']}; CPU threads: {found['threads']}"
    for number, gpu in enumerate(found["gpus"]):
        yield f"cuda:{number}", f"{gpu['name']}, {_size(gpu['memory'])}"
    yield "Memory", f"{_size(memory['available'])} available of {_size(memory['total'])}"
    problem = found["sandbox"]["problem"]
    yield "Sandbox", f"none for submitted code: {problem}" if problem else "bubblewrap works"
    for name, is_there in found["extras"].items():
        advice = f"not installed: pip install 'steelyard[{name}]'"
        yield f"Extra {name}", "installed" if is_there else advice
    yield "Hub cache", f"{hub['cache']}, {_size(hub['free'])} free" + ", offline" * hub["offline"]
    yield "Hub token", "set" if hub["token"] else "not set; only gated models need HF_TOKEN"
    named = folder and folder["path"] + ("" if folder["exists"] else ", which is not a folder")
    yield DATA_VARIABLE, named or "not set"


def _size(n_bytes: int) -> str:
    return f"{n_bytes / 1e9:.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.0f} MB"
