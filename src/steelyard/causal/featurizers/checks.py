"""Whether an intervention can be trusted to change its features and nothing else."""

import torch
from torch import Tensor

from steelyard.causal.featurizers.featurizer import Intervention
from steelyard.core.errors import SteelyardError, first_line

TOLERANCE = 0.01
"""Wide enough for a rotation that was saved in half precision."""


@torch.no_grad()
def check_intervention(intervention: Intervention, x: Tensor) -> None:
    """`x` [rows, width] is a sample of the site's vectors."""
    site, featurizer = intervention.site, intervention.featurizer
    try:
        features, error = featurizer.featurize(x)
        missed = float((featurizer.inverse_featurize(features, error) - x).norm() / x.norm())
    except RuntimeError as failure:
        raise SteelyardError(
            f"The featurizer of {site} fails at width {x.shape[1]}: {first_line(failure)}"
        ) from failure
    if not missed <= TOLERANCE:
        raise SteelyardError(
            f"The featurizer of {site} does not invert: its relative error is {missed:.2g}."
        )
    # A subspace's error term restores x whatever the matrix, so the matrix is checked itself.
    if isinstance(rotation := getattr(featurizer, "rotation", None), Tensor):
        gram = rotation.float().T @ rotation.float()
        if not torch.allclose(gram, torch.eye(len(gram)).to(gram), rtol=0, atol=TOLERANCE):
            raise SteelyardError(f"The rotation of {site} does not have orthonormal columns.")
    for index in intervention.indices or ():
        if not 0 <= index < features.shape[-1]:
            raise SteelyardError(
                f"The features of {site} are 0 to {features.shape[-1] - 1}, so there is no {index}."
            )
