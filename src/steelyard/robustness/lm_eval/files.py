"""The samples files under a folder, and what lm-eval recorded of the run behind each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from steelyard.core.errors import SteelyardError
from steelyard.core.files import read_json
from steelyard.robustness.benchmark import choose_tasks

MAX_MB = 256

_NAME = re.compile(
    r"samples_(?:score_)?(?P<task>prompt|option_order|non_greedy)_robustness_"
    r"(?P<dataset>mmlu_pro|agieval|math)(?:_(?P<subset>[a-z_]+))?(?:_(?P<stamp>\d[\dT.:-]+))?\.jsonl"
)
_SUBSETS = {
    "counting_and_prob": "counting_and_probability",
    "num_theory": "number_theory",
    "precalc": "precalculus",
}


@dataclass(frozen=True)
class SamplesFile:
    path: Path
    dataset: str
    subset: str
    task: str
    stamp: str
    run: Mapping[str, Any]
    """The results file with the same stamp; empty if it is gone."""

    @property
    def config(self) -> Mapping[str, Any]:
        config = self.run.get("config")
        return config if isinstance(config, dict) else {}

    @property
    def model(self) -> str | None:
        folder = self.path.parent.name
        name = self.run.get("model_name") or ("__" in folder and folder.replace("__", "/"))
        return str(name) if name else None

    @property
    def drops_thinking(self) -> bool:
        """Whether lm-eval was told to keep only what follows the end of thinking."""
        return "think_end_token" in str(self.config.get("model_args"))

    @property
    def seed(self) -> str:
        """Which of the non-greedy runs this is. A samples file itself does not say."""
        if self.task != "non_greedy":
            return ""
        named = (re.fullmatch(r"seed[_-]?(\d+)", p.name) for p in self.path.absolute().parents[:2])
        recorded = self.config.get("random_seed", self.stamp)
        return next((match[1] for match in named if match), str(recorded))


def samples_files(path: Path) -> tuple[list[SamplesFile], list[str]]:
    """Of a task that was run twice, the later file, with a note that says so."""
    run_of = cache(_run)
    found = [
        SamplesFile(
            file,
            name["dataset"],
            _SUBSETS.get(name["subset"], name["subset"] or ""),
            choose_tasks(name["task"])[0],
            name["stamp"] or "",
            run_of(file.with_name(f"results_{name['stamp']}.json")),
        )
        for file in (sorted(path.rglob("samples_*.jsonl")) if path.is_dir() else [path])
        if (name := _NAME.fullmatch(file.name))
    ]
    if not found:
        has_results = path.is_dir() and any(path.rglob("results_*.json"))
        raise SteelyardError(
            f"{path} holds neither a run of `steelyard robustness run` nor lm-eval's samples files "
            f"of a SCORE task.{' lm-eval writes them only with --log_samples.' * has_results}"
        )
    if len(models := sorted({file.model for file in found if file.model})) > 1:
        raise SteelyardError(
            f"{path} holds the output of several models ({', '.join(models)}). "
            "Name the folder of one."
        )
    latest = {
        (file.dataset, file.subset, file.task, file.seed): file
        for file in sorted(found, key=lambda file: file.stamp)
    }
    kept = {file.path for file in latest.values()}
    older = [file.path for file in found if file.path not in kept]
    notes = [
        f"{len(older):,} samples files are left out, since the same task was run again later with "
        f"the same seed. The first is {first}."
        for first in older[:1]
    ]
    return list(latest.values()), notes


def _run(path: Path) -> Mapping[str, Any]:
    record = read_json(path, limit_mb=MAX_MB) if path.is_file() else {}
    return record if isinstance(record, dict) else {}
