"""Submissions to MIB's circuit track: a folder of circuits for each task and model."""
