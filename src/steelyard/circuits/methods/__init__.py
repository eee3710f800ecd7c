"""The methods that score a model's edges, nodes or neurons."""
