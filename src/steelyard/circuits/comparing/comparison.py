"""Several circuits side by side: their curves, their paired differences and their overlap."""

import shlex
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from steelyard.circuits.ablations import Vectors
from steelyard.circuits.cells import OBJECTIVES
from steelyard.circuits.circuit import Circuit
from steelyard.circuits.comparing import checks, paired
from steelyard.circuits.comparing.origins import circuits_of
from steelyard.circuits.comparing.overlap import cuts, overlap
from steelyard.circuits.inputs import Input, name_inputs, path_of, read_input
from steelyard.circuits.scoring import AREAS
from steelyard.core.errors import SteelyardError, require_at_least, warn
from steelyard.core.executor import Executor
from steelyard.core.result import Provenance, Result
from steelyard.tasks.pairs import Pair, Pairs

if TYPE_CHECKING:
    from steelyard.models.decoder import Model
    from steelyard.models.loading import ModelSpec


def compare(
    circuits: Sequence[Input] | Mapping[str, Input],
    model: "Model | ModelSpec | None" = None,
    pairs: Iterable[Pair] | Callable[[], Pairs] | None = None,
    *,
    names: Sequence[str] = (),
    level: str | None = None,
    ablation: str = "patching",
    ablation_file: Vectors | None = None,
    metric: str = "logit-difference",
    selection: str = "top-n",
    seed: int = 0,
    batch_size: int | None = None,
    protocol: str = "corrected",
    executor: Executor | None = None,
    progress: bool = True,
    announce: bool = False,
    resume: bool = True,
) -> Result:
    """Compare two or more circuits on the same pairs.

    The options are those of `evaluate`. All but `seed` apply only to what is not yet evaluated.

    Args:
        circuits: Circuits, Results of `evaluate`, or the files of either; a mapping names them.
        model: needed, like `pairs`, only if some have not been evaluated. A ModelSpec, or a
            function that gives the pairs, is loaded only then.
        names: one for each of a list of circuits; by default they are named after their files.
        executor: evaluates them, in one piece. The model must then be a ModelSpec.
    """
    require_at_least("seed", seed, 0)
    given = name_inputs(circuits, names)
    items = {name: read_input(item) for name, item in given.items()}
    saved = {name: item for name, item in items.items() if isinstance(item, Result)}
    known = {name: item for name, item in items.items() if isinstance(item, Circuit)}
    for name, circuit in known.items():
        circuit.check_uncut(name)
    checks.aligned(saved)
    runs, words = saved, _words(given)
    if not known:
        source = _shared_provenance(saved, words, seed)
    elif model is None or pairs is None:
        raise SteelyardError(
            f"{next(iter(known))} has not been evaluated, so compare needs a model and pairs."
        )
    else:
        from steelyard.circuits.comparing.fresh import evaluate_all  # which loads transformers

        fresh, source = evaluate_all(
            known,
            saved,
            model,
            pairs,
            words,
            level=level,
            ablation=ablation,
            ablation_file=ablation_file,
            metric=metric,
            selection=selection,
            seed=seed,
            batch_size=batch_size,
            protocol=protocol,
            executor=executor,
            progress=progress,
            announce=announce,
            resume=resume,
        )
        runs = {name: (saved | fresh)[name] for name in given}

    found = paired.differences(checks.aligned(runs))
    ranked = {name: dict.fromkeys(OBJECTIVES, circuit) for name, circuit in known.items()}
    for name, run in saved.items():
        if origins := circuits_of(run, path_of(given[name])):
            ranked[name] = origins
    scores = {f"{name}/{key}": run.scores[key] for name, run in runs.items() for key in AREAS}
    for first, second, areas, _ in found:
        scores |= {f"{second} - {first}/{key}": score for key, score in areas.items()}
    return Result(
        benchmark="circuits",
        scores=scores,
        details={
            "runs": {name: run.model_dump() for name, run in runs.items()},
            "differences": list(_by_size(found, runs, ranked)),
            "warnings": [*_inherited(runs, saved), *map(warn, _doubts(runs, ranked))],
        },
        provenance=source,
    )


def _by_size(
    found: Sequence[paired.Difference],
    runs: Mapping[str, Result],
    ranked: Mapping[str, Mapping[str, Circuit]],
) -> Iterator[dict[str, Any]]:
    taken = {name: cuts(each, runs[name].provenance.settings) for name, each in ranked.items()}
    for first, second, _, curves in found:
        shared = None
        if first in taken and second in taken:
            n_edges = ranked[first]["cpr"].graph.n_edges
            shared = {r: overlap(taken[first][r], taken[second][r], n_edges) for r in curves}
        points = {r: [point.model_dump() for point in curve] for r, curve in curves.items()}
        yield {"first": first, "second": second, "faithfulness": points, "overlap": shared}


def _inherited(runs: Mapping[str, Result], saved: Mapping[str, Result]) -> Iterator[str]:
    """The runs' own warnings, once each, and named where they are not everyone's."""
    holders: dict[str, list[str]] = {}
    for name, run in runs.items():
        for text in dict.fromkeys(run.details.get("warnings", ())):
            holders.setdefault(text, []).append(name)
    for text, names in holders.items():
        named = text if len(names) == len(runs) else f"{', '.join(names)}: {text}"
        yield warn(named) if saved.keys() >= set(names) else named  # `evaluate` gave the others


def _doubts(runs: Mapping[str, Result], known: Container[str]) -> Iterator[str]:
    if lost := [name for name in runs if name not in known]:
        yield (
            f"There is no overlap for {', '.join(lost)}: it needs the file of scores that was "
            "evaluated, unchanged, at its old path or beside the Result."
        )
    if len({run.provenance.dtype for run in runs.values()}) > 1:
        yield "The runs differ in dtype, so a part of each difference is rounding."
    if len({run.provenance.settings["level"] for run in runs.values()}) > 1:
        yield "The circuits differ in level. Each one's sizes are shares of its own kind of item."


def _words(given: Mapping[str, Input]) -> list[str] | None:
    """What follows `steelyard circuits` in the command, if everything came from a file."""
    paths = [path for item in given.values() if (path := path_of(item))]
    names = [word for name in given for word in ("--name", name)]
    return ["compare", *paths, *names] if len(paths) == len(given) else None


def _shared_provenance(
    runs: Mapping[str, Result], words: list[str] | None, seed: int
) -> Provenance:
    first, *others = (run.provenance for run in runs.values())
    settings = {
        key: value
        for key, value in first.settings.items()
        if all(other.settings.get(key) == value for other in others)
    }
    command = words and shlex.join(["steelyard", "circuits", *words, "--seed", str(seed)])
    return first.model_copy(update={"settings": settings, "seed": seed, "command": command})
