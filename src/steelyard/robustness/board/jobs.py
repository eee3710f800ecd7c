"""Checking a model or its responses, and scoring one dataset, for a server."""

from dataclasses import replace
from pathlib import Path

from steelyard.core import hosting
from steelyard.core.board import Entry, Offer, Problem, Verdict, Workplace
from steelyard.core.errors import SteelyardError, choose
from steelyard.core.hosting import source_of
from steelyard.core.result import Result
from steelyard.core.tables import SUFFIXES
from steelyard.models import admission
from steelyard.robustness import running
from steelyard.robustness.benchmark import DESIGNS
from steelyard.robustness.board.offered import Offered
from steelyard.robustness.board.reading import by_dataset
from steelyard.robustness.data.loading import Data, load_data, secret_data
from steelyard.robustness.precheck.checks import check_model
from steelyard.robustness.precheck.findings import TITLES
from steelyard.robustness.rescoring import rescore
from steelyard.robustness.run_folder import RunFolder


def verify(entry: Entry, offer: Offer) -> Verdict:
    offered = Offered.of(offer)
    if entry.form == "responses":
        return _verify_responses(entry, offer, offered)
    if problems := admission.naming_problems(entry, offer):
        return Verdict((), problems)
    name = str(entry.address)
    checks = check_model(name, entry.commit).details["checks"]
    problems = [
        Problem(name, f"a model that {TITLES[key][0].lower()}{TITLES[key][1:]}", found, True)
        for key, check in checks.items()
        if check["status"] == "failed"
        for found in [f"otherwise. {check['message'].rstrip('.')}"]
    ]
    notes = [check["message"] for check in checks.values() if check["status"] == "review"]
    problems = problems or admission.loading_problems(entry, offered.settings.max_parameters)
    return Verdict(offered.datasets, problems, notes)


def run(entry: Entry, cell: str, offer: Offer, workplace: Workplace) -> Result:
    offered = Offered.of(offer)
    dataset, settings = choose("dataset", cell, offered.datasets), offered.settings
    if entry.form == "responses":
        return by_dataset(_rescored(entry, offer))[dataset]
    result = running.run(
        admission.open_submitted(entry, offer),
        _questions(dataset, offer, workplace),
        out=workplace.scratch / dataset,
        responses=workplace.scratch / dataset / "responses",
        templates=settings.templates or ("official" if offer.data == "official" else "starter"),
        datasets=dataset,
        limit=offer.limit,
        max_new_tokens=settings.max_new_tokens,
        thinking_tokens=None if offer.protocol == "upstream" else settings.thinking_tokens,
        temperature=settings.temperature,
        protocol=offer.protocol,
        progress=False,
    )
    running.check_finished(result)
    return by_dataset(result)[dataset]


def _questions(dataset: str, offer: Offer, workplace: Workplace) -> Data | str:
    if not hosting.is_private(offer):
        return offer.data
    if offer.data == hosting.GENERATED:
        return secret_data(dataset, workplace.seed)
    folder = Path(hosting.private_folder(offer, workplace))
    named = (folder / f"{dataset}{suffix}" for suffix in ("", *SUFFIXES))
    if (path := next(filter(Path.exists, named), None)) is None:
        raise SteelyardError(f"{folder} has neither a folder nor a table named {dataset}.")
    data = load_data(path)
    if [own.design.has_options for own in data.sets] != [DESIGNS[dataset].has_options]:
        kind = "with" if DESIGNS[dataset].has_options else "without"
        raise SteelyardError(f"{path} should hold questions {kind} options, all in one layout.")
    return Data(hosting.PRIVATE, [replace(data.sets[0], dataset=dataset)], data.notes)


def _verify_responses(entry: Entry, offer: Offer, offered: Offered) -> Verdict:
    result = _rescored(entry, offer)
    held = list(result.details["datasets"])
    cells = [name for name in offered.datasets if name in held]
    if not cells:
        return Verdict(
            (), [Problem(".", f"responses to {', '.join(offered.datasets)}", ", ".join(held))]
        )
    notes = [
        f"This board does not offer {name}, so it is left out."
        for name in held
        if name not in cells
    ]
    return Verdict(cells, (), [*notes, *result.details["warnings"]])


def _rescored(entry: Entry, offer: Offer) -> Result:
    top = Path(source_of(entry))
    runs = [RunFolder(file.parent) for file in sorted(top.rglob(RunFolder(top).plan_file.name))]
    if len(runs) > 1:
        raise SteelyardError(f"{top} holds {len(runs)} runs. Send one.")
    for own in runs:  # a plan can name any folder for its responses
        if not own.store(own.read_plan()).folder.resolve().is_relative_to(top.resolve()):
            raise SteelyardError(
                f"{own.plan_file} keeps its responses outside the run's folder. Run it without "
                "--responses."
            )
    # The seed is of the intervals alone, and those of all rows should be drawn alike.
    return rescore(runs[0].path if runs else top, protocol=offer.protocol, seed=0, progress=False)
