"""Runs a model with edges ablated. No other part of the package reads the decoder's blocks."""
