"""How to enter a board of the causal variable track: its commands and an example."""

from pathlib import Path

from steelyard.causal.board import DEFAULT
from steelyard.causal.cells import SHAPES, OfferedCell, read_cells
from steelyard.causal.options import FULL_VECTOR, CodePolicy
from steelyard.causal.tasks.registry import known_task
from steelyard.core.board import Offer
from steelyard.core.guides import Guide, Way
from steelyard.core.options import command_line
from steelyard.tasks.guides import data_flag, own_rows

_ENTRY, _ROWS = "causal-entry", 16


def guide(offer: Offer) -> Guide:
    """Explain how to enter under a public offer."""
    cells, settings = read_cells(offer.cells or DEFAULT.cells), offer.settings
    data = {c.task: data_flag(offer, c.task, known_task(c.task).source.built_in) for c in cells}
    usual = {"method": FULL_VECTOR, "limit": _ROWS, "no_filter": True, "protocol": offer.protocol}
    commands = [
        command_line(
            ["causal", "train"],
            {**cell._asdict(), "data": data[cell.task], **usual, **_heads(cell), "out": _ENTRY},
        )
        for cell in cells
    ]
    way = Way(
        "Make an entry",
        "These enter the baseline that swaps the whole vector, which needs no training. To learn "
        "a subspace, write `--method das` and leave out `--limit` and `--no-filter`. Your own "
        "method is `--method file.py:NAME`. An entry has one method for each cell, so give each "
        f"method its own `--out`.{own_rows(data)}",
        _ENTRY,
        commands,
    )
    kept = "Only those that the model answers" if settings.get("filter", True) else "All"
    rules = {"Split": str(settings.get("split", "test")), "Pairs": kept}
    if offer.allow_code:
        seconds = settings.get("code_seconds", CodePolicy.seconds)
        memory = settings.get("code_memory_gb", CodePolicy.memory_gb)
        rules["A script's limits"] = f"{seconds} seconds a step, and {memory} GB"
    return Guide(
        rules,
        "`cell.json` names the task, the variable, the model and the sites. Each site has a "
        "`featurizer`, such as `identity` or `subspace`, the `indices` of the features to swap, "
        "and the name of its safetensors file if it has weights. An IOI cell also has the "
        "`coefficients` of its linear model.",
        f"{_ENTRY}/TASK_MODEL_VARIABLE/METHOD/\n  cell.json\n  SITE.safetensors",
        "It swaps the whole vector at arbitrary sites of each cell.",
        [way],
    )


def write_example(offer: Offer, folder: Path) -> None:
    """Write, for each cell, the identity at one position of every layer, or at a head."""
    from steelyard.causal import Intervention, LinearModel, Site, cell_format
    from steelyard.causal.submissions.layout import read_model
    from steelyard.core.redaction import public_name

    for cell in read_cells(offer.cells or DEFAULT.cells):
        task, model = known_task(cell.task), read_model(cell.model)
        assert model.shape is not None  # only a bare class has none
        record = cell_format.ModelRecord(
            name=public_name(cell.model), architecture=model.architecture, shape=model.shape
        )
        layers, positions = range(record.shape.n_layers), list(task.positions)
        sites = [Site(0, head=0)] if task.heads else [Site(n, positions[-1]) for n in layers]
        written = cell_format.save_cell(
            folder,
            task=cell.task,
            variable=cell.variable,
            method="example",
            model=record,
            interventions=list(map(Intervention, sites)),
            coefficients=LinearModel(bias=0, token_coeff=1, position_coeff=1)
            if task.rivals
            else None,
        )
        # `save_cell` would name a folder of this name by its path on the server.
        file = written / cell_format.FILE_NAME
        manifest = cell_format.Manifest.load(file).model_copy(update={"model": record})
        file.write_text(manifest.model_dump_json(indent=2))


def _heads(cell: OfferedCell) -> dict[str, str]:
    """Name a head that any model has, unless the model is known to have the task's own."""
    return {"heads": "0.0"} if known_task(cell.task).heads and cell.label not in SHAPES else {}
