"""The conditions under which a run was asked and graded, and the ways in which two runs differ."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from steelyard.core.errors import count
from steelyard.core.gate import unlike_conditions
from steelyard.core.hashing import code_hash, digest
from steelyard.core.result import Provenance
from steelyard.models.options import REASONING
from steelyard.robustness.graders import VERDICTS
from steelyard.robustness.marks import Responses
from steelyard.robustness.options import DESIGNS, PLAN, TASKS
from steelyard.robustness.results import (
    DatasetDetails,
    RobustnessScores,
    Wording,
    variant_name,
)
from steelyard.robustness.variants import Variant

SAMPLING = ("temperature", "top_p", "top_k")
_OPTIONAL = ("system", "shots", "grader", *REASONING)
"""The settings that a run of ours lacks if they were not given. An imported run may not know."""
_LIMITS = ("max_new_tokens", "thinking_tokens")
_DRAW = ("margin", "limit")

CONDITIONS = ("templates", *_OPTIONAL, *SAMPLING, *_LIMITS, "chat_template", "version")
"""What two runs must share for a gate to judge them, unless the user means it to vary."""

UNFINISHED = "unfinished"
"""The first word of the gap in the Result of a run that was stopped."""

_START = 48


def wordings_of(responses: Responses) -> dict[str, dict[str, Wording]]:
    """Record how each variant is worded, by task and label, without revealing any question."""
    questions = responses.questions.questions
    row = min(range(len(questions)), key=lambda index: questions[index].digest)
    found: dict[str, dict[str, Wording]] = {}
    for column, variant in enumerate(responses.variants):
        template, asked = variant.template, responses.request(row, column)
        wording: Wording = {}
        if type(variant) is Variant:  # an imported one has only the prompts that were sent
            wording["start"] = _start(template.prompt)
            wording["template"] = digest([*filter(None, vars(template).values())], 12)
        if asked and asked.prompt:
            wording["question"] = questions[row].digest
            wording["sent"] = {
                "templates": digest(sorted(asked.prompt.split()), 12),  # options may be shuffled
                "system": digest(asked.system, 12),
                "shots": digest(len(asked.turns), 12),
            }
        found.setdefault(variant.task, {})[variant.label] = wording
    return found


def files_hash(folder: Path, store: str, identity: Mapping[str, Any]) -> str:
    """Hash all that a run's scores follow from: its plan, its responses and the scoring code.

    Equal runs have equal hashes, wherever their responses are and in whatever order they came.
    """
    responses = (folder / store / digest(identity)).glob("*.jsonl")
    named, lines = f'"store": {json.dumps(store)}'.encode(), set[bytes]()
    for path in (folder / PLAN, folder / VERDICTS, *responses):
        with suppress(OSError), path.open("rb") as file:
            lines.update(sha256(line.replace(named, b"")).digest() for line in file)
    return digest([code_hash(), sha256(b"".join(sorted(lines))).hexdigest()])


def unlike(one: RobustnessScores, other: RobustnessScores, vary: Collection[str]) -> dict[str, str]:
    """Say, by the name of each condition, how the runs differ in it."""
    ours, theirs = _stated(one.provenance), _stated(other.provenance)
    datasets = [
        (name, dataset, other.details["datasets"][name])
        for name, dataset in one.details["datasets"].items()
        if name in other.details["datasets"]
    ]
    if all("wordings" in a and "wordings" in b for _, a, b in datasets):
        ours.pop("templates", None)  # two files may hold the same ones
    limits, rooms = ({ours.get(name), theirs.get(name)} for name in _LIMITS)
    usages = [run.details["usage"] for run in (one, other) if "usage" in run.details]
    # A limit of the user's takes the room for thinking away, and only a model that thinks needs it.
    if None in rooms and (len(limits) > 1 or not any(u["thinking_tokens"] for u in usages)):
        ours.pop("thinking_tokens", None)
    found = unlike_conditions(ours, theirs, vary)
    if "version" in found:
        found["version"] = (
            f"Steelyard {ours['version']} graded the first run and {theirs['version']} the second "
            "(a run's folder is graded again, but a saved Result is not)"
        )
    reworded: dict[str, list[str]] = {}
    for dataset in datasets:
        for condition, variant in _reworded(*dataset):
            reworded.setdefault(condition, []).append(variant)
    for condition, (variant, *others) in reworded.items():
        if condition not in vary:
            more = f" and {count(len(others), 'other variant')}" * bool(others)
            found.setdefault(condition, f"The runs differ in {condition} ({variant}{more})")
    return found


def lacking(first: RobustnessScores, second: RobustnessScores) -> Iterator[str]:
    """Name what the first run asked and the second did not, and what the first never got to."""
    for which, run in (("first", first), ("second", second)):
        gaps = run.details["gaps"]
        yield from (f"The {which} run is {gap}." for gap in gaps if gap.startswith(UNFINISHED))
        yield from (f"In the {which} run, {gap}." for gap in gaps if " is unfinished" in gap)
    ours, theirs = first.details["datasets"], second.details["datasets"]
    draws = [[run.provenance.settings.get(name) for name in _DRAW] for run in (first, second)]
    is_one_margin = draws[0] == draws[1] and bool(first.provenance.settings.get("margin"))
    for name, design in DESIGNS.items():
        if name in ours and name in theirs:
            for what in _lacking_in(ours[name], theirs[name], is_one_margin):
                yield f"{design.title}: the second run lacks {what}."
        elif name in ours:
            yield f"{design.title}: the second run has no replies."
        elif name in theirs and any(
            g.startswith(f"{design.title}:") for g in first.details["gaps"]
        ):
            yield f"{design.title}: the first run was to ask these, but has no replies."


def _start(prompt: str) -> str:
    text = " ".join(re.sub(r"(\{question\}|\{options\})(\s*\{options\})?", " … ", prompt).split())
    return text if len(text) <= _START else text[:_START].rstrip(" …") + "…"


def _stated(source: Provenance) -> dict[str, Any]:
    settings = source.settings
    stated = {} if settings.get("imported") else dict.fromkeys(_OPTIONAL)
    stated |= {name: settings[name] for name in CONDITIONS if name in settings}
    stated |= {name: stated[name] or None for name in _OPTIONAL if name in stated}
    if stated.get("shots") and settings.get("shots_hash"):
        stated["shots"] = f"{stated['shots']} from set {settings['shots_hash']}"
    if "chat_template" in stated:  # an endpoint's is None, and applies one of its own
        stated["chat_template"] = stated["chat_template"] is not False
    if version := source.versions.get("steelyard"):  # its rules read the answers
        stated["version"] = version
    return stated


def _reworded(name: str, one: DatasetDetails, other: DatasetDetails) -> Iterator[tuple[str, str]]:
    """Name each variant that the runs put in different ways, after the condition that differs."""
    ours, theirs = one.get("wordings", {}), other.get("wordings", {})
    for task in (task for task in ours if task in theirs):
        for label in ours[task] | theirs[task]:
            if label in ours[task] and label in theirs[task]:
                differing = _differing(ours[task][label], theirs[task][label])
            else:  # consistency is over all of a run's prompts, so one more changes it
                differing = ["templates"] * (task == "prompt")
            variant = f"{DESIGNS[name].title}, {variant_name(task, label)}"
            yield from ((condition, variant) for condition in differing)


def _differing(one: Wording, other: Wording) -> list[str]:
    if "template" in one and "template" in other:  # their settings tell the rest
        return ["templates"] * (one["template"] != other["template"])
    if "sent" not in one or "sent" not in other or one["question"] != other["question"]:
        return []
    return [name for name, sent in one["sent"].items() if sent != other["sent"].get(name)]


def _lacking_in(one: DatasetDetails, other: DatasetDetails, is_one_margin: bool) -> Iterator[str]:
    ours, theirs = one["items"], other["items"]
    digests, ids = set(theirs["digest"]), set(theirs["id"])
    lost = [
        id_ for id_, held in zip(ours["id"], ours["digest"], strict=True) if held not in digests
    ]
    # A steadier model reaches the margin sooner, with the first part of the same draw.
    is_same_draw = one["available"] == other["available"] and digests <= set(ours["digest"])
    if lost and not (is_one_margin and is_same_draw):
        n_changed = sum(id_ in ids for id_ in lost)
        changed = f", and has another text, answer key or column under {count(n_changed, 'id')}"
        yield f"{len(lost):,} of the first's {count(len(ours['id']), 'question')}" + changed * bool(
            n_changed
        )
    for task, marks in ours["corrected"].items():
        if task not in theirs["corrected"]:
            yield f"the {TASKS[task].lower()} task"
        elif absent := [
            v for v in marks["variants"] if v not in theirs["corrected"][task]["variants"]
        ]:
            yield variant_name(task, ", ".join(absent))
