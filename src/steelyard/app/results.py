"""The Results of `demo`, `report`, `doctor` and `data`."""

from typing import Any, NotRequired

from pydantic import BaseModel
from typing_extensions import TypedDict

from steelyard.core.result import Result, Tables
from steelyard.core.result import check_finished as check_finished


class SurveyPart(BaseModel, frozen=True):
    """One benchmark's Result in a survey, or the reason that there is none."""

    benchmark: str
    label: str = ""
    result: Result | None = None
    file: str | None = None
    reason: str | None = None
    failed: bool = False


class SurveyPartRecord(TypedDict):
    """A `SurveyPart` as it is stored."""

    benchmark: str
    label: str
    result: dict[str, Any] | None
    file: str | None
    reason: str | None
    failed: bool


class Finding(TypedDict):
    """A sentence on one benchmark. If its claim is not `shown` by the data, it says so."""

    benchmark: str
    shown: bool
    sentence: str


class SurveyDetails(TypedDict):
    """The runs of a survey. Only the demo has `findings`, a `home` and a `site`."""

    warnings: list[str]
    parts: list[SurveyPartRecord]
    findings: NotRequired[list[Finding]]
    home: NotRequired[str]
    site: NotRequired[str]


class Survey(Result[SurveyDetails]):
    """Runs of several benchmarks: the demo, or a report on one model."""

    @property
    def parts(self) -> list[SurveyPart]:
        """Each run with its own Result."""
        return [SurveyPart.model_validate(record) for record in self.details["parts"]]

    @property
    def failures(self) -> list[str]:
        """The benchmarks that apply and could not be run, or all of them if none was run."""
        return [
            f"{part['benchmark']} did not run, and the same command tries again. {part['reason']}"
            for part in self.details["parts"]
            if part["failed"] or not self.scores
        ]

    def tables(self) -> Tables:
        parts = self.parts
        scores = [
            {"benchmark": part.benchmark, "label": part.label, **row}
            for part in parts
            if part.result
            for row in part.result.tables()["scores"]
        ]
        return {"scores": scores, "parts": [part.model_dump(exclude={"result"}) for part in parts]}


class _Gpu(TypedDict):
    name: str
    memory: int


class _Memory(TypedDict):
    total: int
    available: int


class _Sandbox(TypedDict):
    available: bool
    problem: str | None


class _Hub(TypedDict):
    cache: str
    free: int
    token: bool
    offline: bool


class _Folder(TypedDict):
    path: str
    exists: bool


class _FileCount(TypedDict):
    files: int
    here: int


class CachedModel(TypedDict):
    """A model in the hub's cache, which may have only its config and no weights."""

    name: str
    bytes: int
    weights: bool


class MachineDetails(TypedDict):
    """What the doctor found. Sizes are in bytes."""

    system: str
    device: str
    threads: int
    gpus: list[_Gpu]
    memory: _Memory
    sandbox: _Sandbox
    extras: dict[str, bool]
    hub: _Hub
    models: list[CachedModel]
    data_folder: _Folder | None
    data: dict[str, _FileCount]


class MachineCheck(Result[MachineDetails]):
    """What `steelyard doctor` found on this machine."""

    def tables(self) -> Tables:
        data = [{"dataset": name, **counts} for name, counts in self.details["data"].items()]
        versions = [{"package": k, "version": v} for k, v in self.provenance.versions.items()]
        found: Tables = {"models": self.details["models"], "gpus": self.details["gpus"]}
        return super().tables() | found | {"data": data, "versions": versions}


class ListedFile(TypedDict):
    """A file that can be downloaded. Its `path` is None if it is not on this machine."""

    dataset: str
    name: str
    url: str
    path: str | None
    credit: str


class DataListingDetails(TypedDict):
    """The folder that `STEELYARD_DATA` names, and the files."""

    folder: str | None
    files: list[ListedFile]


class DataListing(Result[DataListingDetails]):
    """The files of `steelyard data list` or `steelyard data fetch`."""

    def tables(self) -> Tables:
        return super().tables() | {"files": self.details["files"]}


def kind_of(result: Result) -> type[Result] | None:
    """Tell which of the classes above a Result belongs to."""
    kinds: dict[str, type[Result]] = {"doctor": MachineCheck, "data": DataListing}
    return (kinds | {"demo": Survey, "report": Survey}).get(result.benchmark)
