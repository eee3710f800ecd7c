"""A circuit's contents as tables and charts, for any Result that lists them."""

from collections.abc import Mapping
from typing import Any

from steelyard.circuits.pictures.edges import edge_picture
from steelyard.circuits.pictures.nodes import node_map
from steelyard.core.result import Result, provenance_grid
from steelyard.core.view import Chart, Grid, View

_NODE_ROWS = 40
_NODE_TITLES = {
    "edge": "Heads and MLPs, by their strongest outgoing edge",
    "node": "Heads and MLPs, by their scores",
    "neuron": "Heads and MLPs, by the sum of their neurons' scores",
}


def drawing_view(result: Result) -> View:
    """For the Result of `draw`."""
    details = result.details
    parts = [details["graph"], f"{result.provenance.settings['level']} level"]
    if details["n_flagged"]:
        parts.append(f"{details['n_flagged']:,} edges flagged")
    return View(
        details["file"] or "Circuit",
        " · ".join(parts),
        strongest_grids(details),
        [*pictures(result), provenance_grid(result.provenance)],
        details["warnings"],
    )


def ensemble_view(result: Result) -> View:
    """For the `discovery` of an ensemble."""
    details, settings = result.details, result.provenance.settings
    rows = [
        [member["name"], f"{member['weight']:.3g}", f"{member['mean_magnitude']:.3g}"]
        for member in details["members"]
    ]
    return View(
        f"Ensemble of {len(rows)} circuits",
        f"{details['graph']} · {settings['level']} level · scale: {settings['scale']}",
        [Grid("Members", ["Circuit", "Weight", "Mean magnitude"], rows), *strongest_grids(details)],
        [*pictures(result), provenance_grid(result.provenance)],
        details["warnings"],
    )


def pictures(result: Result) -> list[Chart | Grid]:
    """The drawing of the edges, the map of the nodes, and the numbers behind the first of them."""
    details, level = result.details, result.provenance.settings["level"]
    blocks: list[Chart | Grid] = []
    if details["strongest_edges"]:
        blocks.append(edge_picture(details["strongest_edges"]))
    if "nodes" in details and details.get("ranked", True):
        blocks.append(node_map(details["nodes"], _NODE_TITLES[level]))
    elif "nodes" in details:
        blocks.append(node_map(details["nodes"], "Heads and MLPs, by the share that is kept"))
    return [*blocks, *strongest_grids(details, len(details["strongest_edges"]) or _NODE_ROWS)]


def strongest_grids(details: Mapping[str, Any], n: int = 10) -> list[Grid]:
    """A table of the first `n` edges, or else nodes; none if there are neither."""
    kind, is_ranked = "edge", details.get("ranked", True)
    scores = [(f"{e['source']}->{e['receiver']}", e["score"]) for e in details["strongest_edges"]]
    if not scores:
        kind = "node"
        scores = [(node["node"], node["score"]) for node in details.get("nodes", ())]
        scores = sorted((item for item in scores if item[1]), key=lambda item: -abs(item[1]))
    if is_ranked:
        header = [kind.capitalize(), "Score"]
        rows = [[name, f"{score:+.4g}"] for name, score in scores[:n]]
    else:
        header, rows = [kind.capitalize()], [[name] for name, _ in scores[:n]]
    title = f"{len(rows)} {'strongest' if is_ranked else 'of the kept'} {kind}s"
    return [Grid(title, header, rows)] if rows else []
