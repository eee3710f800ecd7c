"""Generated questions and templates of our own, with which SCORE runs without a download."""

from steelyard.robustness.starter.rows import questions, templates

__all__ = ["questions", "templates"]
