"""The user's own word on which names are one model."""

from steelyard.core.files import StrPath
from steelyard.core.tables import read_table


def read_aliases(path: StrPath) -> dict[str, str]:
    """From a name as some table writes it to the name that it stands for."""
    rows = read_table(path, {"alias": (), "model": ()}).rows
    return {row.text("alias"): row.text("model") for row in rows}
