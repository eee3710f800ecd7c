"""The track's tasks: causal models, counterfactual sets, token positions and checkers."""
