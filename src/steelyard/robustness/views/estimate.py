"""What a run would cost."""

from steelyard.core.result import Result, provenance_grid
from steelyard.core.view import Grid, View, data_label
from steelyard.robustness.benchmark import DESIGNS

_ROWS = {
    "questions": "Questions",
    "requests": "Requests",
    "distinct": "Distinct requests",
    "stored": "Already stored",
    "to_ask": "To ask",
    "prompt_tokens": "Prompt tokens",
    "max_new_tokens": "New tokens, at most, before thinking",
}


def estimate_view(result: Result) -> View:
    details, source = result.details, result.provenance
    columns = {DESIGNS[name].title: own for name, own in details["datasets"].items()}
    is_exact = all(own["exact"] for own in columns.values())
    if len(columns) > 1:
        columns["Total"] = details["estimate"]
    rows = [
        [label, *(f"{own[name]:,}" for own in columns.values())] for name, label in _ROWS.items()
    ]
    counted = "by the model's tokenizer" if is_exact else "at four characters each"
    caption = f"Tokens are those of the requests to ask, counted {counted}."
    if source.settings["margin"]:
        caption += " The margin takes about this many questions at worst, and often fewer."
    return View(
        "Dry run: nothing was asked",
        f"{source.model} · {data_label(source.data)}",
        [Grid("Cost", ["", *columns], rows, caption)],
        [provenance_grid(source)],
        details["warnings"],
    )
