"""The tables."""

from collections.abc import Sequence
from statistics import fmean

from steelyard.agreement.stats.coverage import ENOUGH, TIERS
from steelyard.agreement.views.words import NONE, Row, interval, marked, p_value, verdict
from steelyard.core.view import Grid

_MOST_ROWS = 300
_MOST_NAMES = 48
_NAMES_A_LINE = 3
_FATES = {
    "used": "Used",
    "untested": "Only in benchmarks that were not tested",
    "outside": "Known, but outside the aggregate",
    "unknown": "Unknown to the catalog",
}


def standings(title: str, rows: Sequence[Row], correlation: str, caption: str = "") -> Grid:
    lines = [
        [
            marked(row),
            interval(row),
            NONE if row["z"] is None else f"{row['z']:+z.2f}",
            verdict(row),
            f"{row['shared']:,}",
            p_value(row["p"]),
        ]
        for row in rows
    ]
    header = ["Benchmark", correlation, "z", "Verdict", "Models", "p"]
    own = [i for i, row in enumerate(rows) if row["yours"]]
    return Grid(title, header, lines, caption, marked=own if len(own) < len(rows) else ())


def standings_caption(details: Row) -> str:
    text = "In brackets: 95% intervals over the models. p tests for any relation at all."
    if (peers := details["peers"]) is None:
        return text
    return (
        f"A benchmark agrees if z > -1, which here is a correlation above {peers['cut']:.2f} (the "
        f"{len(details['benchmarks'])} benchmarks have a mean of {peers['mean']:.2f} and a "
        f"standard deviation of {peers['sd']:.2f}). A question mark means that its interval "
        f"reaches the other side, or 0. {text}"
    )


def disagreements(rows: Sequence[Row]) -> Grid:
    lines = [
        [
            far["model"],
            row["name"],
            f"{far['score']:g}",
            _rank(far["rank"], row),
            _rank(far["aggregate_rank"], row),
        ]
        for row in rows
        for far in row["disagreements"]
    ]
    header = ["Model", "Benchmark", "Score", "Its rank", "Aggregate's"]
    caption = "The models whose two ranks differ most, among those shared. 1 is best."
    return Grid("Largest disagreements", header, lines, caption)


def _rank(rank: float, row: Row) -> str:
    return f"{rank:g} of {row['shared']}"


def suite(details: Row) -> Grid:
    lines, captions = [], []
    if found := details["diversity"]:
        name = f"Diversity of {found['benchmarks']} benchmarks"
        lines.append([name, interval(found), f"{found['models']:,}"])
        captions.append("Diversity is 0 if they all rank alike, and near 1 if they are unrelated.")
    for name, found in details["separability"].items():
        lines.append([f"Separability of {name}", interval(found), f"{found['models']:,}"])
    if details["separability"]:
        captions.append("Separability is the share of model pairs whose 95% intervals lie apart.")
    return Grid("The suite itself", ["Measure", "Value", "Models"], lines, " ".join(captions))


def subsets(rows: Sequence[Row]) -> Grid:
    lines = [
        [
            marked(row),
            f"{row['subset_sd']:.2f}",
            "exact" if row["sampling_error"] is None else f"{row['sampling_error']:.4f}",
        ]
        for row in rows
        if row["subset_sd"] is not None
    ]
    caption = "How far one subset strays from the mean reported, and the error of that mean."
    header = ["Benchmark", "Standard deviation", "Sampling error"]
    return Grid("Subsets of models", header, lines, caption)


def sources(rows: Sequence[Row]) -> Grid:
    lines = [
        [
            marked(row),
            row["source"],
            "lower" if row["lower_is_better"] else "higher",
            "yes" * row["member"],
        ]
        for row in rows
    ]
    return Grid("Sources", ["Benchmark", "Source", "Better", "Member"], lines, numeric=False)


def untested(rows: Sequence[Row]) -> Grid:
    lines = [[marked(row), f"It {row['reason']}.", ", ".join(row["add"])] for row in rows]
    return Grid("Not tested", ["Benchmark", "Why", "Models to add"], lines, numeric=False)


def your_models(details: Row) -> Grid:
    groups = {key: names for key, names in details.get("your_models", {}).items() if names}
    lines = [
        ["" if at else f"{_FATES[key]} ({len(names):,})", ", ".join(names[at : at + _NAMES_A_LINE])]
        for key, names in groups.items()
        for at in range(0, min(len(names), _MOST_NAMES), _NAMES_A_LINE)
    ]
    total = sum(map(len, groups.values()))
    caption = f"{len(groups.get('used', ())):,} of your {total:,} models were used."
    if "outside" in groups:
        caption += " The aggregate holds only models that enough of its members score."
    if any(names[_MOST_NAMES:] for names in groups.values()):
        caption += f" Up to {_MOST_NAMES} of each kind are named here, and all in the JSON."
    return Grid("Your models", ["Your models", "Names"], lines, caption, numeric=False)


def unmatched(details: Row) -> Grid:
    names = list(details["unmatched"].items())
    lines = [[name, ", ".join(near) or NONE] for name, near in names[:_MOST_ROWS]]
    caption = "These are in no other table. If one is, under another name, give an alias file."
    if names[_MOST_ROWS:]:
        caption += f" The JSON lists all {len(names):,}."
    header = ["Your model", "Similar names"]
    return Grid("Unmatched models", header, lines, caption, numeric=False)


def notes(details: Row) -> Grid:
    lines = [["Note", note] for note in details["notes"]]
    lines += [
        ["Repeated", "{benchmark} is from {kept_source}, not {source}.".format_map(dropped)]
        for dropped in details["dropped"]
    ]
    if merged := len(details["merged"]):
        text = f"{merged:,} models have several spellings. The JSON lists them under merged."
        lines.append(["Matched", text])
    if said := len(details["catalog_notes"]):
        lines.append(["Catalog", f"The JSON has {said:,} notes on it under catalog_notes."])
    if details["credit"]:
        lines.append(["Credit", details["credit"]])
    return Grid("How the tables were read", (), lines, numeric=False)


def square(details: Row, correlation: str) -> Grid:
    benchmarks = details["benchmarks"]
    lines = [
        [f"{i + 1} {row['name']}", *(NONE if v is None else f"{v:z.2f}" for v in values)]
        for i, (row, values) in enumerate(zip(benchmarks, details["value"], strict=True))
    ]
    return Grid("All against all", [correlation, *map(str, range(1, len(lines) + 1))], lines)


def neighbours(details: Row, correlation: str) -> Grid:
    benchmarks, lines = details["benchmarks"], []
    for row, values, low in zip(benchmarks, details["value"], details["low"], strict=True):
        others = [j for j, value in enumerate(values) if value is not None]
        if others:
            j = max(others, key=lambda j: values[j] if low[j] is None else low[j])
            mean = fmean(values[j] for j in others)
            line = [marked(row), f"{mean:z.2f}", str(len(others)), benchmarks[j]["name"]]
            lines.append((not row["yours"], -mean, [*line, f"{values[j]:z.2f}"]))
    caption = (
        f"{correlation} with the others, each on the models that they share. The closest is the "
        "one whose 95% interval has the highest lower end."
    )
    header = ["Benchmark", "Mean", "Pairs", "Closest", "With it"]
    return Grid("Each benchmark", header, [line for *_, line in sorted(lines)], caption)


def pairs(details: Row, correlation: str) -> Grid:
    """The pairs with one of the user's benchmarks, strongest first."""
    benchmarks, found = details["benchmarks"], []
    for i, own in enumerate(benchmarks):
        for j, other in enumerate(benchmarks if own["yours"] else ()):
            if details["value"][i][j] is not None and (i < j or not other["yours"]):
                cell = {key: details[key][i][j] for key in ("value", "low", "high", "p", "shared")}
                found.append((f"{own['name']} vs {other['name']}", cell))
    found.sort(key=lambda pair: -pair[1]["value"])
    lines = [
        [name, interval(cell), f"{cell['shared']:,}", p_value(cell["p"])]
        for name, cell in found[:_MOST_ROWS]
    ]
    caption = "In brackets: 95% intervals over the models. p is not adjusted for many pairs."
    if found[_MOST_ROWS:]:
        caption += f" The JSON has all {len(found):,}."
    return Grid("Your pairs", ["Pair", correlation, "Models", "p"], lines, caption)


def recommended(details: Row) -> Grid:
    lines = [
        [
            row["name"],
            str(row["benchmarks"]),
            str(row["tier"] or NONE),
            str(row["references_reached"]),
        ]
        for row in details["models"]
    ]
    caption = (
        f"Evaluate them in this order. Tier 1 is the best of {TIERS} in the aggregate. Within "
        f"reach: the references, of {details['references']}, that then share {ENOUGH} models or "
        f"more with you ({details['references_reached']} do now)."
    )
    return Grid("Models", ["Model", "Benchmarks", "Tier", "Within reach"], lines, caption)
