"""Simulated pairs of runs, put through the gate's own code. Every number is made up."""

import numpy as np

from steelyard.circuits.scoring import SIZES, repeat_estimates
from steelyard.core import gate
from steelyard.core.intervals import Estimate
from steelyard.core.options import GateOptions
from steelyard.robustness.pairing import PairedDataset

OPTIONS = GateOptions(fail_if_worse=True)
LABELS = {"prompt": "0123456789", "choice_order": "ABCD", "non_greedy": "12345"}
WIDTH, SUBJECTS = 19, 5

NOISE = {"nearly deterministic": (0.05, 0), "noisy": (1, 0), "another model, as good": (1, 1.5)}
"""How much a run adds to each reply's odds, and to each question's."""


def answers(n, noise, rng):
    """Two runs' answers [questions, variants], of which 0 is right. Samples always vary."""
    of_reply, of_question = NOISE[noise]
    shared = rng.normal(1.5, 2.5, (n, 1)) + rng.normal(size=(n, WIDTH)) * (np.arange(WIDTH) < 14)
    spread = np.where(np.arange(WIDTH) < 14, of_reply, max(of_reply, 0.3))
    wrong = rng.choice([1, 2, 3], (n, WIDTH), p=[0.7, 0.2, 0.1])

    def run():
        own = of_question * rng.normal(size=(n, 1)) + spread * rng.normal(size=(n, WIDTH))
        return np.where(shared + own > 0, 0, wrong)

    return run(), run()


def spoiled(given, drop, rng, where="overall"):
    """Turn whole questions wrong, so that accuracy falls by about `drop` in one place."""
    rows = np.arange(len(given)) % SUBJECTS == 0 if where == "subject" else slice(None)
    columns = [3] if where == "prompt" else range(WIDTH)
    inside = np.zeros(given.shape, bool)
    inside[np.ix_(np.arange(len(given))[rows], columns)] = True
    is_hit = rng.random((len(given), 1)) < drop / (given[inside] == 0).mean()
    return np.where(inside & is_hit & (given == 0), 1, given)


def record(given, cut_off=None):
    """What a Result stores of one dataset. `cut_off` masks the replies that gave no answer."""
    n, marks, start = len(given), {}, 0
    given = given if cut_off is None else np.where(cut_off, 4, given)
    for task, labels in LABELS.items():
        of_task, start = given[:, start : start + len(labels)], start + len(labels)
        alike = np.stack([(of_task == answer).sum(axis=1) for answer in range(4)])
        marks[task] = {
            "variants": list(labels),
            "grades": ["".join(row) for row in np.array(list("1000?"))[of_task].tolist()],
            "agreeing": (alike * (alike - 1) // 2).sum(axis=0).tolist(),
            "pairs": [len(labels) * (len(labels) - 1) // 2] * n,
            "cut_off": [[at for at, a in enumerate(row) if a == 4] for row in of_task.tolist()],
        }
    ids, subjects = list(map(str, range(n))), [f"s{i % SUBJECTS}" for i in range(n)]
    return {
        "available": {subject: subjects.count(subject) for subject in set(subjects)},
        "cut_off": 0,
        "items": {"id": ids, "digest": ids, "subject": subjects, "corrected": marks},
    }


def score_gate(*pairs, options=OPTIONS):
    """Judge pairs of records, one for each dataset."""
    names = ("custom", "mmlu_pro", "agieval")
    paired = [
        PairedDataset.of(n, *both, "corrected") for n, both in zip(names, pairs, strict=False)
    ]
    return gate.judge([contest for one in paired for contest in one.contests()], options)


def catches_stated(noise, where, n, rng):
    """Plant in fresh runs the drop that a gate says it could miss, and tell whether it fails there.

    Where it could miss any drop, it promises nothing.
    """
    name = {"overall": "accuracy", "prompt": "prompt 3", "subject": "subject s0"}[where]

    def tested(*runs):
        scores = score_gate(tuple(map(record, runs)))["scores"]
        return next(score for score in scores if score["score"] == name)

    stated = tested(*answers(n, noise, rng))
    if stated["missed"] is None:
        return None
    first, second = answers(n, noise, rng)
    return tested(first, spoiled(second, stated["missed"], rng, where))["verdict"] == "failed"


def circuit_gate(n, repeats, rng, luck=0.0, drop=0.0):
    """Judge circuits on `n` pairs. `luck` is how much the sample that found one moves its curve."""
    empty, full = rng.normal(0, 1, (n, 1)), rng.normal(3, 1.5, (n, 1))
    curve = np.tile(np.linspace(0.1, 0.9, len(SIZES)), 2)

    def side(shift):
        curves = (curve + shift + luck * rng.normal() for _ in range(repeats))
        noise = (
            0.3 * (rng.standard_t(4, (n, 1)) + rng.normal(size=(n, 20))) for _ in range(repeats)
        )
        values = (empty + (full - empty) * c + e for c, e in zip(curves, noise, strict=True))
        return repeat_estimates([np.hstack([empty, full, kept]) for kept in values])

    a, b = side(0), side(-drop)
    contests = [gate.Contest(str(i), a[i], b[i], higher_wins=i == 0, paired=False) for i in (0, 1)]
    return gate.judge(contests, OPTIONS)


def causal_gate(n, metric, rng):
    """Judge two equally good featurizers' selected and average scores on `n` rows."""
    ease = rng.normal(1, 2, (n, 1))

    def side():
        odds = ease + rng.normal(size=(n, 6))
        layers = odds**2 if metric == "mse" else (odds > 0).astype(float)
        scores = layers[:, 0], layers.mean(axis=1)
        return [Estimate.of_mean(one, np.arange(n), is_rate=metric != "mse") for one in scores]

    pairs = zip(("selected", "average"), side(), side(), strict=True)
    contests = [gate.Contest(name, [a], [b], higher_wins=metric != "mse") for name, a, b in pairs]
    return gate.judge(contests, OPTIONS)
