"""The tables of the demo, a report on one model, the doctor and the data commands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from steelyard.app.results import DataListing, MachineCheck, MachineDetails, Survey
from steelyard.circuits.scoring import marked
from steelyard.core.axes import side_by_side
from steelyard.core.downloads import DATA_VARIABLE
from steelyard.core.result import Result, Score, format_score, provenance_grid
from steelyard.core.view import Grid, View, data_label
from steelyard.humanlike.results import ANSWERED, beside

_TITLES = {
    "circuits": "Circuits",
    "causal": "Causal variables",
    "robustness": "Robustness (SCORE)",
    "humanlike": "Humanlikeness",
    "agreement": "Benchmark agreement",
}
_CAPTIONS = {
    "circuits": "The task is IOI. CPR: higher is better. CMD: lower is better.",
    "causal": "IIA is the share of swaps that work. Higher is better.",
    "robustness": "In percent, over the variants of each question. Consistency is the share of "
    "pairs of answers that agree.",
    "humanlike": "A similarity of 1 is people's own distribution of replies. When answered is the "
    "similarity of only the replies in the asked form.",
    "agreement": "With the aggregate of the other benchmarks: the first and the last ranks.",
    "MSE": "MSE is the mean squared error of the logit difference. Lower is better.",
    "Effect": "An effect is the difference between two conditions in the rate of a reply.",
}
"""A table's caption, by the last word of its first score or else by its benchmark."""
_BENCHMARKS_SHOWN = 3

_Line = tuple[str, Mapping[str, Score]]


def view(result: Result) -> View:
    """Lay out the Result of the demo, a report, the doctor or a data command."""
    typed = result.typed()
    if isinstance(typed, Survey):
        return _survey_view(typed)
    if isinstance(typed, MachineCheck):
        return _doctor_view(typed)
    return _data_view(typed) if isinstance(typed, DataListing) else typed.view()


def _survey_view(result: Survey) -> View:
    parts, source = result.parts, result.provenance
    summary, sections = [], []
    for benchmark, title in _TITLES.items():
        runs = [(p.label, p.result) for p in parts if p.benchmark == benchmark and p.result]
        views = [replace(run.view(), title=f"{title}: {label}") for label, run in runs]
        sections += side_by_side(views)
        if lines := [line for label, run in runs for line in _lines(benchmark, label, run)]:
            summary.append(_headline(benchmark, lines, runs[0][1].provenance.data))
    absent = [
        [": ".join(filter(None, [_TITLES[part.benchmark], part.label])), part.reason]
        for part in parts
        if part.reason
    ]
    if absent:
        summary.append(Grid("Not run", ["Not run", "Why"], absent, numeric=False))
    title = "Steelyard's demo" if result.benchmark == "demo" else f"Report on {source.model}"
    subtitle = f"{source.protocol} protocol · 95% intervals in brackets"
    subtitle += " · not comparable with published scores" * (source.data == "starter")
    warnings = result.details["warnings"]
    found = [(_TITLES[f["benchmark"]], f["sentence"]) for f in result.details.get("findings", ())]
    details = [provenance_grid(source)]
    return View(title, subtitle, summary, details, warnings, sections, findings=found)


def _headline(benchmark: str, lines: Sequence[_Line], data: str | None) -> Grid:
    on = "open data (other studies' participants)" if data == "open" else data_label(data)
    names = list(dict.fromkeys(name for _, scores in lines for name in scores))
    caption = f"On {on}. " * bool(on and benchmark != "agreement")
    caption += _CAPTIONS.get("".join(names[:1]).rpartition(" ")[2], _CAPTIONS[benchmark])

    def text(name: str, score: Score | None) -> str:
        percent = name.endswith("(%)")
        digits = 1 if percent else 3 if benchmark == "humanlike" else 2
        return format_score(score, digits, percent=percent) if score else "-"

    rows = [[label, *(text(name, scores.get(name)) for name in names)] for label, scores in lines]
    return Grid(_TITLES[benchmark], [_TITLES[benchmark], *names], rows, caption)


def _lines(benchmark: str, label: str, result: Result) -> Iterator[_Line]:
    """Yield a run's lines in its benchmark's summary: a label, and scores by their column."""
    scores, details, label = result.scores, result.details, label.rpartition("/")[2]
    if benchmark == "circuits":
        for cell in details["cells"]:
            found = Result(**cell["result"]).scores
            method = marked(details["methods"][cell["method"]]["label"], cell["result"]["details"])
            yield method, {name.upper(): found[name] for name in ("cpr", "cmd") if name in found}
    elif benchmark == "causal":
        key = "selected" if "selected" in scores else "best"
        measure = "MSE" if details["metric"] == "mse" else f"{key} IIA"
        name = f"{result.provenance.task} {details['variable']}, {measure}"
        yield label, {name: scores[key]}
    elif benchmark == "robustness":
        for dataset in details["datasets"]:
            keys = {f"{n} (%)": f"{dataset}/{n.lower()}" for n in ("Accuracy", "Consistency")}
            yield f"{label}, {dataset}", {n: scores[k] for n, k in keys.items() if k in scores}
    elif benchmark == "humanlike" and "overall" in scores:
        others = {
            name + " (%)" * (name == ANSWERED): Score(value=value)
            for name, value in beside(result, "overall").items()
        }
        yield label, {"Similarity to people": scores["overall"], **others}
    elif benchmark == "humanlike":
        yield from ((f"{label}, {n.partition('/')[0]}", {"Effect": s}) for n, s in scores.items())
    else:
        names = [row["name"] for row in details["benchmarks"]]
        for name in dict.fromkeys(names[:_BENCHMARKS_SHOWN] + names[-_BENCHMARKS_SHOWN:]):
            yield name, {f"Correlation, in {label}": scores[name]}


def _doctor_view(result: MachineCheck) -> View:
    found = result.details
    models = [
        [model["name"], _size(model["bytes"]) if model["weights"] else "no weights"]
        for model in found["models"]
    ]
    data = [[name, "{here} of {files}".format_map(n)] for name, n in found["data"].items()]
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


def _machine(found: MachineDetails) -> Iterator[tuple[str, str]]:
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


def _data_view(result: DataListing) -> View:
    files, folder = result.details["files"], result.details["folder"]
    rows = [[file["dataset"], file["name"], file["path"] or "not downloaded"] for file in files]
    credits = " ".join(dict.fromkeys(f"{file['dataset']}: {file['credit']}." for file in files))
    grid = Grid("Files", ["Dataset", "File", "On this machine"], rows, credits, numeric=False)
    return View("Data", f"{DATA_VARIABLE} is {folder or 'not set'}", [grid])


def _size(n_bytes: int) -> str:
    return f"{n_bytes / 1e9:.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.0f} MB"
