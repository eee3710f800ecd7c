"""Simulated marks of two models on ten wordings of each question. Every number is made up."""

import numpy as np

WORDINGS = 10


def simulate(kind, n, rng):
    """Two models' accuracy on each of `n` questions, most of them very easy or very hard."""
    skill, wording = rng.normal(0.5, 2.5, (n, 1)), rng.normal(size=(n, WORDINGS))
    first, fresh = skill + wording, rng.normal(size=(n, WORDINGS))
    if kind == "another model":
        second = 0.7 * skill + rng.normal(-0.5, 1.8, (n, 1)) + fresh
    elif kind == "a near checkpoint":
        second = first - 0.1 + 0.2 * fresh
    elif kind == "one wording breaks":
        second = first.copy()
        second[rng.random(n) < 0.2, 0] = -1
    elif kind == "a few questions are forgotten":
        second = np.where(rng.random((n, 1)) < 0.03, -1, first)
    elif kind == "resampled, and some are forgotten":
        second = np.where(rng.random((n, 1)) < 0.1, -1, skill + fresh)
    elif kind == "one wording alone":
        first = first[:, :1]
        second = first + rng.normal(-1, 2, (n, 1))
    return (first > 0).mean(axis=1), (second > 0).mean(axis=1)


KINDS = (
    "another model",
    "a near checkpoint",
    "one wording breaks",
    "a few questions are forgotten",
    "resampled, and some are forgotten",
    "one wording alone",
)


def equal_rows(rows, n, rng, wordings=WORDINGS):
    """[rows, n]: the accuracies of models whose true quality is the same."""
    skill = rng.normal(0.5, 2, (n, 1)) + rng.normal(size=(rows, n, 1))
    return (skill + rng.normal(size=(rows, n, wordings)) > 0).mean(axis=-1)
