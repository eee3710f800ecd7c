"""Scoring a circuit against one that is known to be true."""
