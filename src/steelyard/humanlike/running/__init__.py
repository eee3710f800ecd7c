"""Puts a model through the experiments."""
