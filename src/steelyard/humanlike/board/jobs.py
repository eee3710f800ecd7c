"""Checking a model or its replies, and scoring them, for a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from steelyard.core import hosting
from steelyard.core.board import Entry, Offer, Verdict, Workplace
from steelyard.core.downloads import DATA_VARIABLE
from steelyard.core.errors import DownloadError, SteelyardError
from steelyard.core.hosting import source_of
from steelyard.core.result import Result
from steelyard.core.tables import SUFFIXES
from steelyard.humanlike import rescoring, upstream
from steelyard.humanlike.board.offered import Offered
from steelyard.humanlike.cells import text_of
from steelyard.humanlike.replies import read_rows
from steelyard.humanlike.running import run as running
from steelyard.humanlike.sources.loading import load_stimuli
from steelyard.models import admission

JOB = "all experiments"
"""The one job, since the overall score and its interval take all of them."""


def verify(entry: Entry, offer: Offer) -> Verdict:
    offered = Offered.of(offer)
    if entry.form == "responses":
        return Verdict([JOB], (), _scored(entry, offer).details["warnings"])
    problems = admission.naming_problems(entry, offer)
    problems = problems or admission.loading_problems(entry, offered.settings.max_parameters)
    if not problems and not hosting.is_private(offer):
        with _needing_people():
            load_stimuli(offer.data, offered.experiments, offer.protocol)
    return Verdict([JOB], problems)


def run(entry: Entry, cell: str, offer: Offer, workplace: Workplace) -> Result:
    if entry.form == "responses":
        return _scored(entry, offer)
    offered = Offered.of(offer)
    data, human = _private(offer, workplace) if hosting.is_private(offer) else (offer.data, None)
    return running.run(
        admission.open_submitted(entry, offer),
        data,
        human=human,
        out=workplace.scratch / "run",
        experiments=offered.experiments,
        limit=offer.limit,
        protocol=offer.protocol,
        progress=False,
        **offered.settings.model_dump(exclude={"max_parameters"}),
    )


def _private(offer: Offer, workplace: Workplace) -> tuple[str, str | None]:
    """A table of stimuli and one of people's replies, or else the official files."""
    folder = Path(hosting.private_folder(offer, workplace))
    stimuli, people = (_tables(folder, f"{name}.*") for name in ("stimuli", "human"))
    if not stimuli:
        return str(folder), None
    if len(stimuli) > 1 or len(people) != 1:
        raise SteelyardError(f"{folder} should hold one table named stimuli and one named human.")
    return str(stimuli[0]), str(people[0])


def _scored(entry: Entry, offer: Offer) -> Result:
    """On the public data that the table names, or else on the offer's."""
    top = Path(source_of(entry))
    tables = _tables(top, f"**/{rescoring.REPLIES}") or _tables(top, "**/*")
    if len(tables) != 1:
        raise SteelyardError(f"{top} should hold one table of replies, and has {len(tables)}.")
    if upstream.is_results_file(file := tables[0]):
        raise SteelyardError(f"{file} holds scores and no replies.")
    rows = read_rows(file).rows
    usual = "official" if hosting.is_private(offer) else offer.data
    data = (text_of(rows[0], "Steelyard format") and text_of(rows[0], "Data")) or usual
    if data not in ("official", "open"):
        raise SteelyardError("These replies are to neither the official nor the open stimuli.")
    with _needing_people():
        result = rescoring.score(
            file,
            data=data,
            recode=any(text_of(row, "Response", "Reply") for row in rows),
            other=Offered.of(offer).settings.other,
            protocol=offer.protocol,
        )
    if result.provenance.model == str(file):
        result.provenance.model = None
    return result


def _tables(folder: Path, pattern: str) -> list[Path]:
    def is_table(path: Path) -> bool:
        is_litter = any(
            part.startswith((".", "~", "__")) for part in path.relative_to(folder).parts
        )
        return path.is_file() and path.suffix.lower() in SUFFIXES and not is_litter

    return sorted(filter(is_table, folder.glob(pattern)))


@contextmanager
def _needing_people() -> Iterator[None]:
    try:
        yield
    except DownloadError as error:
        raise DownloadError(
            "This server lacks the human data that Humanlikeness is scored against. Its operator "
            f"can get it with `steelyard data fetch` and set {DATA_VARIABLE}, or offer a folder of "
            f"their own. {str(error).partition(' Without a network')[0]}"
        ) from error
