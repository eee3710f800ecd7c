"""Simulate how often Humanlikeness's intervals cover the truth, and how often its gate fails.

The models and the people are synthetic: each item has random true shares, from which their replies
are drawn. The counts then go through the code that `humanlike score` and `compare` use.
"""

import argparse
import warnings
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

from steelyard import SteelyardWarning, humanlike
from steelyard.core.intervals import Floats, bootstrap_sum_of_means
from steelyard.core.result import Provenance, Score
from steelyard.humanlike import scoring
from steelyard.humanlike.data import StimulusSet
from steelyard.humanlike.options import SimilarityOptions
from steelyard.humanlike.replies import Observation, Tallies, tally
from steelyard.humanlike.results import HumanlikeScores, has_ratings
from steelyard.humanlike.similarity import similarity
from steelyard.humanlike.trials import CellName

PEOPLE = 30


@dataclass(frozen=True)
class Study:
    experiments: int
    cells: int
    """In each experiment."""
    points: int
    """Two points are a plain closed question, and more are a rating scale."""
    samples: int

    def draw(self, rng: np.random.Generator, size: int, spoilt: float = 0) -> list[Floats]:
        """Draw counts [cells, codes] of people, of two runs of a model, and of a worse model."""
        truth, noise = rng.dirichlet(np.ones(self.points), (2, size))
        people = np.c_[truth, np.zeros(size)]
        model = np.c_[0.95 * (0.7 * truth + 0.3 * noise), np.full(size, 0.05)]
        worse = (1 - spoilt) * model + spoilt * np.eye(self.points + 1)[0]
        sides = (PEOPLE, people), *((self.samples, one) for one in (model, model, worse))
        return [rng.multinomial(n, shares).astype(float) for n, shares in sides]

    def score(self, model: Floats, people: Floats) -> HumanlikeScores:
        options = SimilarityOptions()
        source = Provenance.of(None, options, overall=options.averaged_over)
        data = StimulusSet("synthetic", people=self._tallies(people))
        # A comparison reads none of a run's own intervals, which take nearly all of the time.
        with patch.multiple(scoring, bootstrap_sum_of_means=_bare, correlation=lambda *_: None):
            return scoring.score_tallies(self._tallies(model), data, options, source)

    def _tallies(self, counts: Floats) -> Tallies:
        codes, scale = [*map(str, range(1, self.points + 1)), "Other"], f"1 to {self.points}"
        scale = scale if self.points > 2 else "no"
        records = (
            Observation(CellName(f"x{row // self.cells}", str(row)), code, n, scale=scale)
            for row, line in enumerate(counts)
            for code, n in zip(codes, line, strict=True)
        )
        return tally("synthetic", records)


def _bare(strata: list[Floats], seed: int) -> Score:
    return Score(value=sum(one.mean() for one in strata))


def _overall(result: HumanlikeScores) -> Score:
    """Give the overall score the interval that `score` gives it."""
    records = result.details["experiments"].values()
    strata = [np.array([cell["similarity"] for cell in one["cells"]]) for one in records]
    mean = bootstrap_sum_of_means([one / len(strata) for one in strata], seed=0)
    return scoring.widened(mean, strata) if any(map(has_ratings, records)) else mean


def simulate(study: Study, trials: int, spoilt: float) -> str:
    rng, many = np.random.default_rng(0), 200_000
    people, model, _, worse = study.draw(rng, many, spoilt)
    scales = [tuple(range(study.points))] * many
    truth, lower = (similarity(people, one, scales=scales).mean() for one in (model, worse))
    found = []
    for _ in range(trials):
        people, *sides = study.draw(rng, study.experiments * study.cells, spoilt)
        first, *others = (study.score(side, people) for side in sides)
        same, drop = (humanlike.compare(first, one, fail_if_worse=True) for one in others)
        pairs = (_overall(first), truth), (drop.scores["overall"], lower - truth)
        found.append(
            [(score.low or 0) <= value <= (score.high or 0) for score, value in pairs]
            + [one.details["gate"]["verdict"] == "failed" for one in (same, drop)]
            + [same.details["gate"]["verdict"] == "undecided"]
        )
    rates = " | ".join(f"{rate:.1%}" for rate in np.mean(found, axis=0))
    return f"| {study} | {truth - lower:.3f} | {rates} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--spoilt", type=float, default=0.4, help="the worse model's fault")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", SteelyardWarning)
    print("| Study | Drop | Covers score | Covers drop | False alarm | Caught | Undecided |")
    # Redraws give the ceilings, and a cost of sampling that is the same for both runs.
    with patch("steelyard.humanlike.similarity.DRAWS", 2):
        for study in (Study(1, 12, 5, 20), Study(1, 40, 7, 100), Study(4, 20, 2, 20)):
            print(simulate(study, arguments.trials, arguments.spoilt), flush=True)


if __name__ == "__main__":
    main()
