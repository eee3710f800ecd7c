"""The built-in methods, and looking a method up by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from steelyard.causal.featurizers import Featurizer, Identity, Subspace
from steelyard.causal.methods.learners import (
    COUPLING_HIDDEN,
    Das,
    Learner,
    Mask,
    NonlinearDas,
    Start,
)
from steelyard.causal.options import FULL_VECTOR
from steelyard.core.errors import choose
from steelyard.core.plugins import Registry, named


@dataclass(frozen=True)
class Method:
    """Names a way of learning which features of a site hold a variable."""

    name: str
    learner: Callable[[Start], Learner]
    n_floats: Callable[[int, int], int] = lambda width, n_features: 4 * width * n_features
    """Estimates the memory that one site's training takes, and so how many are trained at once."""


def _mask_singular_vectors(standardised: bool, start: Start) -> Mask:
    # As in MIB, standardising serves only to find the vectors, which are applied to the raw data.
    vectors = start.moments().singular_vectors(standardised=standardised)
    return Mask(start, Subspace(vectors.to(start.device)))


SAE = Method("dbm-sae", lambda start: Mask(start, start.sae()), lambda width, _: 16 * width**2)
_BUILT_IN = (
    Method("das", Das),
    Method("dbm", lambda start: Mask(start, Identity()), lambda width, _: 4 * width),
    Method("dbm-pca", partial(_mask_singular_vectors, True), lambda width, _: 3 * width**2),
    Method("dbm-svd", partial(_mask_singular_vectors, False), lambda width, _: 3 * width**2),
    SAE,
    Method("nonlinear", NonlinearDas, lambda width, k: 4 * width * (k + 4 * COUPLING_HIDDEN)),
)
METHODS = Registry("featurizer", {method.name: method for method in _BUILT_IN}, named(Method))
_ALIASES = {method.name.replace("-", "+"): method.name for method in _BUILT_IN}
_ALIASES |= {"full": FULL_VECTOR, "non-linear": "nonlinear", "coupling": "nonlinear"}


def choose_method(method: str | Method | Featurizer) -> Method | None:
    """Find a method, or None for the full vector. A featurizer means a mask over its features."""
    if isinstance(method, str):
        return METHODS.get(choose("method", method, [*METHODS, FULL_VECTOR], _ALIASES))
    if isinstance(method, Method):
        return method
    return Method(f"dbm-{type(method).__name__.lower()}", partial(Mask, featurizer=method))
