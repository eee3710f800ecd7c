"""Writing a new folder whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path, check_writable, make_folder


def check_vacant(out: StrPath) -> None:
    target = as_path(out).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SteelyardError(f"{out} is already there. Move it away, or name a new folder.")


@contextmanager
def drafting(out: StrPath) -> Iterator[Path]:
    """The path of a folder to make, which becomes `out` if the block ends well."""
    target = as_path(out).resolve()
    make_folder(target.parent)
    check_writable(target.with_name(f".{target.name}.part"))
    with TemporaryDirectory(prefix=".steelyard-", dir=target.parent) as scratch:
        draft = Path(scratch) / "submission"
        yield draft
        try:
            draft.rename(target)  # which fails rather than replace a folder that holds anything
        except OSError as error:
            raise SteelyardError(f"Cannot write {out}: {error.strerror}.") from error
