"""What a server hands a newcomer: a board's guide, an example entry, and Steelyard itself."""

import base64
import hashlib
import io
import logging
import traceback
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

from steelyard.core.board import Board, Offer
from steelyard.core.executor import ChildDied, ChildExecutor
from steelyard.core.files import write_atomically
from steelyard.core.guides import Guide, Guided, Way
from steelyard.core.hashing import code_hash, digest
from steelyard.core.hosting import PRIVATE
from steelyard.core.result import __version__
from steelyard.server.config import BoardConfig, Home
from steelyard.server.records import NotFound, Unavailable
from steelyard.server.uploads import pack_folder, write_zip

log = logging.getLogger(__name__)

WHEEL = f"steelyard-{__version__}-py3-none-any.whl"
_HEADER = b"Wheel-Version: 1.0\nGenerator: steelyard\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
# Nothing compiled, which would not suit every entrant's machine.
_SOURCES = (".py", ".pyi", ".typed", ".c", ".h")
_DATA = (".html", ".css", ".js", ".svg", ".json", ".csv", ".toml")


def guide_to(board: Board, table: BoardConfig) -> Guide:
    """Give a board's guide under the operator's offer. Any board has at least one way in."""
    guide = board.guide(table.public_offer) if isinstance(board, Guided) else Guide()
    rules = dict(guide.rules)
    if names := sorted({*table.paths.values()} - {PRIVATE}):
        rules["Not on the hub"] = (
            f"{', '.join(names)}. Ask the operator for a copy, and keep it in a folder of that "
            "name where you run the commands."
        )
    plain = Way("Prepare an entry", "Put its files in a folder, as described above.", "entry")
    return replace(guide, rules=rules, ways=guide.ways or [plain])


def example_of(board: Board, table: BoardConfig, home: Home) -> Path:
    """Give a zip that the board accepts. It is made once, in a child, since that may need torch."""
    if not (isinstance(board, Guided) and guide_to(board, table).example):
        raise NotFound(f"The {board.name} board has no example.")
    key = digest([code_hash(), table.offer.model_dump_json()], 12)
    file = home.scratch / f"example-{board.name}-{key}.zip"
    if not file.exists():
        try:
            with ChildExecutor(home.logs / "jobs.log") as child:
                (made,) = child.map([partial(_make_example, board, table.offer)])
        except ChildDied as error:
            made = str(error)
        if isinstance(made, str):
            log.error("Cannot make the example of %s: %s", board.name, made)
            raise Unavailable("The example could not be made. The operator's log says why.")
        for stale in home.scratch.glob(f"example-{board.name}-{'?' * len(key)}.zip"):
            stale.unlink(missing_ok=True)
        write_atomically(file, made)
    return file


def _make_example(board: Guided, offer: Offer) -> bytes | str:
    """Give the zip, or else the traceback."""
    try:
        with TemporaryDirectory() as scratch:
            (folder := Path(scratch, "example")).mkdir()
            board.write_example(offer, folder)
            pack_folder(folder, packed := io.BytesIO())
    except Exception:
        return traceback.format_exc()
    return packed.getvalue()


@cache
def wheel() -> bytes:
    """Pack the running package for pip, so that an entrant has the server's very version."""
    package, installed = Path(__file__).parents[1], distribution("steelyard")
    files = {
        f"steelyard/{path.relative_to(package).as_posix()}": path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.suffix in (*_SOURCES, *_DATA) and path.is_file()
    }
    info = f"steelyard-{__version__}.dist-info"
    files[f"{info}/WHEEL"] = _HEADER
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(name):
            files[f"{info}/{name}"] = text.encode()
    record = [f"{name},sha256={_checksum(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with write_zip(packed := io.BytesIO()) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


def _checksum(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
