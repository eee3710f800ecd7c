"""The folder of a run.

run.json      the plan of the last command that ran here
responses/    every response that any command here has had
responses.2/  those of an endpoint that was asked afresh, and so on
result.json   the Result of the last command that finished
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from steelyard.core.errors import SteelyardError
from steelyard.core.files import make_folder, read_json, too_new, write_atomically
from steelyard.models.generation.backend import digest
from steelyard.models.generation.store import ResponseStore, RunStores
from steelyard.robustness.plans import FORMAT, RunPlan

DEFAULT_PARENT = "steelyard-runs"
MAX_MB = 1024


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def default(cls, model: str, data: str) -> "RunFolder":
        """The same for the same model and data, so that running a command again resumes it."""
        words = (re.sub(r"[^\w.-]+", "-", Path(name).name)[:40] for name in (model, data))
        return cls(Path(DEFAULT_PARENT, "-".join(["score", *words, digest([model, data])[:6]])))

    @property
    def plan_file(self) -> Path:
        return self.path / "run.json"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    def store_name(self, stores: RunStores) -> str:
        """Our own folder goes by a relative name, so that the run can be moved."""
        path = stores.path or self.path
        return str(path) if stores.is_shared else path.name

    def store(self, plan: RunPlan) -> ResponseStore:
        return ResponseStore(self.path / plan.store)

    def claim(self, model: str) -> None:
        """Make the folder, unless that would put another model's run, or another file, at risk."""
        make_folder(self.path)
        if self.plan_file.exists():
            if (other := self.read_plan().provenance.model) != model:
                raise SteelyardError(f"{self.path} holds a run of {other}. Choose another --out.")
        elif self.result_file.exists():
            raise SteelyardError(f"{self.result_file} is not this run's. Choose another --out.")

    def write_plan(self, plan: RunPlan) -> None:
        write_atomically(self.plan_file, json.dumps(plan.model_dump()) + "\n")

    def read_plan(self) -> RunPlan:
        record = read_json(self.plan_file, limit_mb=MAX_MB)
        written = record.get("format") if isinstance(record, dict) else None
        if isinstance(written, int) and written > FORMAT:
            raise too_new(self.plan_file, "run", written, FORMAT)
        try:
            return RunPlan.model_validate(record)
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"]))
            raise SteelyardError(
                f"{self.plan_file} is not the plan of a robustness run ({field}: {problem['msg']})."
            ) from error
