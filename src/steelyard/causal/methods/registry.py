"""The methods by name."""

from functools import partial

from steelyard.causal.featurizers import Featurizer
from steelyard.causal.methods.learners import (
    COUPLING_HIDDEN,
    Das,
    Mask,
    Method,
    NonlinearDas,
    over_coordinates,
    over_latents,
    over_singular_vectors,
)
from steelyard.core.errors import choose
from steelyard.core.plugins import Registry, named

FULL_VECTOR = "full_vector"
"""Swaps the whole vector, and so has nothing to train."""

SAE = Method("dbm-sae", over_latents, lambda width, _: 16 * width**2)

_BUILT_IN = {
    method.name: method
    for method in (
        Method("das", Das),
        Method("dbm", over_coordinates, lambda width, _: 4 * width),
        Method("dbm-pca", partial(over_singular_vectors, standardised=True), lambda d, _: 3 * d**2),
        Method(
            "dbm-svd", partial(over_singular_vectors, standardised=False), lambda d, _: 3 * d**2
        ),
        SAE,
        Method("nonlinear", NonlinearDas, lambda d, k: 4 * d * (k + 4 * COUPLING_HIDDEN)),
    )
}
METHODS = Registry("featurizer", _BUILT_IN, named(Method))

_ALIASES = {
    **{name.replace("-", "+"): name for name in _BUILT_IN},
    "full": FULL_VECTOR,
    "non-linear": "nonlinear",
    "coupling": "nonlinear",
}


def choose_method(method: str | Method | Featurizer) -> Method | None:
    """None for the full vector. A featurizer stands for a mask over its features."""
    if isinstance(method, str):
        return METHODS.get(choose("method", method, [*METHODS, FULL_VECTOR], _ALIASES))
    if isinstance(method, Method):
        return method
    name = f"dbm-{type(method).__name__.lower()}"
    return Method(name, partial(Mask, featurizer=method))
