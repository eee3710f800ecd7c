"""From a model's response to its answer, and from two answers to a verdict."""
