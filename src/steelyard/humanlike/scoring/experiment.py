"""Everything that is reported about one experiment."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from steelyard.core.intervals import Floats
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.scoring import baselines, effects
from steelyard.humanlike.scoring.effects import dump
from steelyard.humanlike.scoring.pairing import Paired
from steelyard.humanlike.scoring.resampling import mean
from steelyard.humanlike.scoring.similarity import shares, similarity
from steelyard.humanlike.tallies import Tallies

TREATMENTS = ("keep", "drop")
USUAL_SAMPLES = 100


@dataclass(frozen=True)
class Scored:
    record: dict[str, Any]
    """Its entry in a Result's details."""
    similarities: dict[str, Floats]
    """For each treatment of `Other`, of the cells that have one."""


def score_experiment(paired: Paired, people: Tallies | None, other: str, seed: int) -> Scored:
    rate, human = effects.rate_of(paired), paired.human
    design = EXPERIMENTS.get(paired.name)
    record: dict[str, Any] = {
        "title": design.name if design else "",
        "measure": paired.measure,
        "codes": list(paired.codes),
        "rate": rate.name,
        "replies": int(paired.model.sum()) if paired.measure == "sampled" else None,
        "other_rate": {"model": _other_rate(paired.model), "human": None},
        "effect": effects.effect(paired, rate, seed),
    }
    columns = {"model_rate": rate.of(paired.model, paired.codes)}
    defined = {}
    if human is not None and people is not None:
        # A next word that is no pronoun is not yet `Other`, so neither side can keep that code.
        keeps = {"keep": paired.measure != "next-word", "drop": False}
        by_cell = {
            name: similarity(human, paired.model, keep_other=keeps[name]) for name in TREATMENTS
        }
        defined = {name: values[np.isfinite(values)] for name, values in by_cell.items()}
        columns |= {"human_rate": rate.of(human, paired.codes), "similarity": by_cell[other]}
        if paired.name not in people.respondents:
            record["other_rate"]["human"] = _other_rate(human)
        record |= {
            "similarity": {
                name: dump(mean(values, seed)) if len(values) else None
                for name, values in defined.items()
            },
            "correlation": dump(
                effects.correlation(columns["model_rate"], columns["human_rate"], seed)
            ),
            "baselines": _baselines(paired, human, people, by_cell[other], keeps[other], seed),
        }
    return Scored(record | {"cells": _cells(paired, columns)}, defined)


def _baselines(
    paired: Paired, counts: Floats, people: Tallies, scores: Floats, keep_other: bool, seed: int
) -> dict[str, float | None]:
    """Over the cells that have a score, so that they can be read beside it."""
    kept = np.isfinite(scores)
    if not kept.any():
        return {}
    human, model = counts[kept], paired.model[kept]
    cells = [cell for cell, keep in zip(paired.cells, kept, strict=True) if keep]
    n_human = human.sum(axis=1) if people.measures[paired.name] == "sampled" else None
    if paired.name in people.respondents:
        n_human = np.full(len(human), float(people.respondents[paired.name]))
    n_model = model.sum(axis=1) if paired.measure == "sampled" else None

    def redrawn(second: Floats, n_first: Floats | None, n_second: Floats | None) -> float | None:
        return baselines.redrawn(human, second, n_first, n_second, keep_other=keep_other, seed=seed)

    found = baselines.floors(human, keep_other=keep_other)
    found["ceiling"] = None if n_human is None else redrawn(human, n_human, n_model)
    found["exact_ceiling"] = None if n_human is None else redrawn(human, n_human, None)
    found["split_half"] = baselines.split_half(
        people.trials.get(paired.name, ()), cells, paired.codes, keep_other=keep_other, seed=seed
    )
    usual = np.full(len(human), float(USUAL_SAMPLES))
    found["if_sampled"] = redrawn(model, None, usual) if paired.measure == "exact" else None
    return found


def _cells(paired: Paired, columns: dict[str, Floats]) -> list[dict[str, Any]]:
    return [
        {
            "id": cell.id,
            "item": paired.items[row],
            "condition": paired.conditions[row],
            "model": paired.model[row].tolist(),
            "human": None if paired.human is None else paired.human[row].tolist(),
            **{name: float(v[row]) if np.isfinite(v[row]) else None for name, v in columns.items()},
        }
        for row, cell in enumerate(paired.cells)
    ]


def _other_rate(counts: Floats) -> float:
    return float(shares(counts)[:, -1].mean())
