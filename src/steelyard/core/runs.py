"""The folder in which a run of SCORE or Humanlikeness is kept, and the rules for `--out`.

    result.json   the Result of the last command that finished
    responses/    every response that any command here has had
    responses.2/  those of an endpoint that was asked afresh, and so on

Each benchmark adds files of its own. `models.generation.store.RunStores` chooses the folder of
responses, which `--responses` or STEELYARD_RESPONSES may put elsewhere.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from steelyard.core.errors import SteelyardError
from steelyard.core.files import (
    StrPath,
    as_path,
    check_name,
    check_outputs,
    is_folder,
    make_folder,
)
from steelyard.core.hashing import digest, safe_name
from steelyard.core.progress import note
from steelyard.core.result import Provenance, Result

DEFAULT_PARENT = "steelyard-runs"
RESULT = "result.json"


@dataclass(frozen=True)
class RunFolder:
    """The folder of one model's run."""

    path: Path
    copy: Path | None = None
    """A file that gets a copy of the Result."""

    @classmethod
    def choose(cls, out: StrPath | None, label: str, model: str, data: str) -> Self:
        """Take the folder that `out` names, or else the default one for this model and data.

        The default's name begins with `label` and never varies, so the same command resumes.
        """
        folder, copy = _split(out)
        words = (safe_name(Path(name).name, 40, trim=False) for name in (model, data))
        default = Path(DEFAULT_PARENT, "-".join([label, *words, digest([model, data])[:6]]))
        return cls(folder or default, copy)

    @property
    def result_file(self) -> Path:
        return self.path / RESULT

    def saved_run(self, benchmark: str) -> Provenance | None:
        """Give the provenance of the Result that is saved here, if it is one of this benchmark."""
        try:
            result = Result.load(self.result_file)
        except SteelyardError:
            return None
        return result.provenance if result.benchmark == benchmark else None

    def claim(self, model: str, earlier: str | None) -> None:
        """Make the folder, unless that would put another run or another file at risk.

        `earlier` is the model whose run the folder already holds, if it holds one.
        """
        make_folder(self.path)
        if earlier not in (None, model):
            raise SteelyardError(f"{self.path} holds a run of {earlier}. Choose another --out.")
        if earlier is None and self.result_file.exists():
            raise SteelyardError(f"{self.result_file} is not this run's. Choose another --out.")

    def save(self, result: Result, *, progress: bool = False) -> None:
        """Write the Result into the folder, and to the file that `--out` named, if any."""
        result.save(self.result_file)
        self.save_copy(result, progress=progress)

    def save_copy(self, result: Result, *, progress: bool = False) -> None:
        """Write the Result only to the file that `--out` named, if any."""
        if self.copy is not None:
            result.save(self.copy)
            if progress:
                note(f"Saved the result to {self.copy}")


def check_run_outputs(
    out: StrPath | None,
    outputs: Iterable[StrPath | None],
    inputs: Iterable[object],
    kept: Iterable[str],
) -> None:
    """Refuse, before any work, an output that cannot be written or would overwrite another file.

    Args:
        out: the run's folder, or a `.json` file for a copy of the Result.
        outputs: other files to write, such as a report. They may go into the run's folder.
        inputs: what the run reads. Anything but a path is ignored.
        kept: the names of the benchmark's own files in the run's folder.
    """
    folder, copy = _split(out)
    files = [as_path(path) for path in outputs if path is not None]
    protected = [path for path in inputs if isinstance(path, str | Path)]
    if folder is not None:
        protected += [folder / name for name in (RESULT, *kept)]
        if not folder.exists():
            check_name(out, "a folder")
            files = [file for file in files if file.absolute().parent != folder.absolute()]
    check_outputs([copy, *files], protected)


def unanswered(count: int) -> list[str]:
    """Word the failure of a run in which `count` requests could succeed on another try.

    This is a run's `Result.failures`: the command prints the partial scores, then exits with 2.
    """
    if not count:
        return []
    return [
        f"{count:,} requests got no response, so these scores are partial. "
        "The same command asks for those alone."
    ]


def _split(out: StrPath | None) -> tuple[Path | None, Path | None]:
    """Read `--out` as a folder and a file, of which at most one is given."""
    if not out:
        return None, None
    path = as_path(out)
    return (None, path) if path.suffix.lower() == ".json" and not is_folder(path) else (path, None)
