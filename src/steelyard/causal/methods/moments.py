"""The mean and the second moment of each site's vectors, summed batch by batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steelyard.causal.engine.plan import Plan, TokenPair
from steelyard.causal.engine.runner import Runner
from steelyard.causal.engine.traces import read_sites
from steelyard.causal.featurizers.featurizer import Intervention
from steelyard.causal.sites import Site
from steelyard.core.progress import track

_LEAST_DEVIATION = 1e-6


@dataclass
class Moments:
    count: int
    total: Tensor  # [width]
    products: Tensor  # [width, width]

    def singular_vectors(self, *, standardised: bool) -> Tensor:
        """[width, min(count, width) - 1]: the right singular vectors of the data, largest first."""
        matrix = self.products / self.count
        if standardised:
            mean = self.total / self.count
            matrix = matrix - mean.outer(mean)
            deviation = matrix.diagonal().clamp_min(_LEAST_DEVIATION**2).sqrt()
            matrix = matrix / deviation.outer(deviation)
        vectors = torch.linalg.eigh(matrix).eigenvectors.flip(1)
        return vectors[:, : max(1, min(self.count, len(matrix)) - 1)].float()


def measure_moments(
    runner: Runner, widths: Mapping[Site, int], pairs: Sequence[TokenPair]
) -> dict[Site, Moments]:
    # In float64, since centring cancels most digits of a residual stream's few huge coordinates.
    zeros = torch.zeros((), dtype=torch.float64).new_zeros
    found = {site: Moments(0, zeros(width), zeros(width, width)) for site, width in widths.items()}
    plan = Plan([{site: Intervention(site)} for site in widths], runner.decoder.n_layers)
    with track("Collecting activations", len(pairs), show=runner.progress) as advance:
        for span in runner.batches(plan, pairs):
            own = pairs[span]
            prompts = [prompt for pair in own for prompt in (pair.base, pair.source)]
            places = [
                {name: both[side] for name, both in pair.places.items()}
                for pair in own
                for side in (0, 1)
            ]
            vectors = read_sites(runner.decoder, plan.sites, prompts, places, own[0].pad_token)
            for site, moments in found.items():
                x = (
                    torch.cat([read[site] for read in vectors])
                    .cpu()
                    .double()
                    .view(-1, widths[site])
                )
                moments.count += len(x)
                moments.total += x.sum(0)
                moments.products.addmm_(x.T, x)
            advance(len(own))
    return found
