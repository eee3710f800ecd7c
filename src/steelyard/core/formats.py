"""Formats: opening a record by its format number, and writing none under another's name."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path, is_folder, read_json

R = TypeVar("R", bound=BaseModel)

_SUFFIXES = {
    "JSON": ".json",
    "HTML": ".html .htm",
    "CSV": ".csv",
    "LaTeX": ".tex",
    "a zip archive": ".zip",
    "a folder": "",
}
_OTHER_SUFFIXES = """
    .pdf .png .svg .jpg .jpeg .gif .webp .bmp .tif .tiff .eps .ps .pgf .dot .gv
    .md .markdown .rst .rtf .doc .docx .odt .ppt .pptx .ipynb .xml .yaml .yml .toml
    .tsv .xls .xlsx .xlsm .ods .jsonl .ndjson .parquet .feather .arrow .db .sqlite .sql
    .pt .pth .safetensors .pkl .pickle .npy .npz .h5 .hdf5 .mat .rds
    .tar .gz .tgz .bz2 .xz .zst .7z .rar
"""


def check_name(path: StrPath | None, written: str) -> None:
    """Refuse to write one of the `_SUFFIXES` formats under a name that promises another.

    A name that promises nothing, such as `scores`, `run.v2` or `/dev/stdout`, will do.
    """
    if path is None or is_folder(as_path(path)):
        return
    suffix, fitting = Path(path).suffix.lower(), _SUFFIXES[written].split()
    if suffix in " ".join([*_SUFFIXES.values(), _OTHER_SUFFIXES]).split() and suffix not in fitting:
        advice = f"End the name in {fitting[0]}." if fitting else f"Leave out the {suffix}."
        if written == "HTML":
            advice += " The camera button on a chart saves it as SVG, and a browser prints to PDF."
        elif suffix in (".html", ".pdf", ".png", ".svg"):
            advice += " Pictures go to --report FILE.html."
        raise SteelyardError(f"Cannot write {path}: this output is {written}. {advice}")


def too_new(path: object, kind: str, written: object, known: int) -> SteelyardError:
    return SteelyardError(
        f"{path} is in {kind} format {written}, and this version reads up to {known}. "
        "Upgrade Steelyard."
    )


def load_record(shape: type[R], path: Path, kind: str, known: int, *, limit_mb: int) -> R:
    record = read_json(path, limit_mb=limit_mb)
    written = record.get("format") if isinstance(record, dict) else None
    if not isinstance(written, int):
        raise SteelyardError(f"{path} is not a Steelyard {kind}: it has no format number.")
    if written > known:
        raise too_new(path, kind, written, known)
    try:
        return shape.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        # A stranger's keys are printed, and must not be able to drive the terminal.
        shown = field if field.isprintable() else ascii(field)
        raise SteelyardError(f"{path}, field {shown}: {problem['msg']}.") from error
