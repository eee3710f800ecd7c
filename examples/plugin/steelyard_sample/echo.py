"""A task of the causal variable track, whose rows have a `prompt` and the `word` to repeat."""

from steelyard.causal import CausalModel, CausalTask

TASK = CausalTask(
    name="echo",
    causal_model=CausalModel({"raw_output": lambda word: f" {word}"}),
    variables=["word"],
)
