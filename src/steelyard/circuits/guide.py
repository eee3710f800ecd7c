"""How to enter a board of the circuit track: its commands and an example."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path

from steelyard.circuits.board import DEFAULT
from steelyard.circuits.cells import SHAPES, Cell, read_cells
from steelyard.core.board import Offer
from steelyard.core.guides import Guide, Way
from steelyard.core.options import command_line
from steelyard.tasks.guides import data_flag, own_rows
from steelyard.tasks.loading import TASKS

_ENTRY, _PAIRS = "circuits-entry", 16


def guide(offer: Offer) -> Guide:
    """Explain how to enter under a public offer."""
    cells, models = read_cells(offer.cells or DEFAULT.cells)
    data = {cell.task: data_flag(offer, cell.task, TASKS[cell.task].built_in) for cell in cells}
    commands = [shlex.join(["mkdir", "-p", *(f"{_ENTRY}/{cell.folder}" for cell in cells)])]
    for cell in cells:
        flags = {"task": cell.task, "model": models[cell.model], "data": data[cell.task]}
        usual = {"method": "eap", "limit": _PAIRS, "protocol": offer.protocol, "out": _file(cell)}
        commands.append(command_line(["circuits", "discover"], flags | usual))
    way = Way(
        "Make an entry",
        f"These score every edge by attribution patching, on {_PAIRS} pairs. For your own method, "
        "write `--method file.py:function`, or write the files yourself. A row needs every cell "
        f"for a rank.{own_rows(data)}",
        _ENTRY,
        commands,
    )
    return Guide(
        {"Split": str(offer.settings.get("split", "test"))},
        "A `.json` file has `cfg`, with the model's `n_layers`, `n_heads` and `d_model`, and "
        '`edges`, such as `{"m0->a3.h0<q>": {"score": 0.4, "in_graph": false}}`. An edge that is '
        "left out scores 0. A `.pt` file, as `steelyard circuits discover` and EAP-IG write it, "
        "has `cfg`, `src_nodes`, `dst_nodes`, and `edges_scores` and `edges_in_graph` as matrices "
        "of sources by receivers.",
        "\n".join(map(_file, cells)),
        "It has a few arbitrary scores for each cell, as JSON.",
        [way],
    )


def write_example(offer: Offer, folder: Path) -> None:
    """Write, for each cell, a ranking of the edges into and out of the MLPs."""
    from steelyard.circuits.graph import Graph
    from steelyard.circuits.submissions.verification import graphs_of

    cells, models = read_cells(offer.cells or DEFAULT.cells)
    graphs = graphs_of(models)
    for cell in cells:
        graph = graphs.get(cell.model) or Graph(*SHAPES[cell.model])
        names = [e for n in range(graph.n_layers) for e in (f"input->m{n}", f"m{n}->logits")]
        edges = {e: {"score": round(1 / n, 4), "in_graph": False} for n, e in enumerate(names, 1)}
        shape = {name: size for name, size in asdict(graph).items() if size}
        (folder / cell.folder).mkdir()
        text = json.dumps({"cfg": shape, "edges": edges}, indent=1)
        (folder / cell.folder / "importances.json").write_text(text)


def _file(cell: Cell) -> str:
    return f"{_ENTRY}/{cell.folder}/importances.pt"
