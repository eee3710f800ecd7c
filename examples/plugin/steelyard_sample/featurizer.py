"""A featurizer: a mask that is learnt over a fixed random basis."""

from steelyard.causal import Learner, Mask, Method, Start, Subspace


def _learner(start: Start) -> Learner:
    return Mask(start, featurizer=Subspace.random(start.width, start.width, start.generator))


RANDOM_BASIS = Method("random-basis", _learner, lambda width, n_features: 3 * width**2)
