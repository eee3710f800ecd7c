"""Does a benchmark rank models as the others do? The scores here are simulated.

Leave out catalog="none" to test your own columns against BenchBench's catalog.
"""

import numpy as np

from steelyard import agreement

random = np.random.default_rng(0)
ability = random.normal(size=30)
noise = {"reading": 0.3, "maths": 0.3, "coding": 0.4, "trivia": 0.4, "law": 0.5, "mine": 4.0}
table = agreement.ScoreTable(
    models=tuple(f"model-{number}" for number in range(len(ability))),
    columns=tuple(agreement.Column(name, "simulated", from_user=True) for name in noise),
    scores=ability[:, None] + random.normal(0, list(noise.values()), (len(ability), len(noise))),
)

for name, tau in agreement.rank(table, catalog="none").scores.items():
    print(f"{name}: Kendall's tau {tau.value:.2f} [{tau.low:.2f}, {tau.high:.2f}]")
