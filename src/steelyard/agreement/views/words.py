"""How names and numbers are written in tables and charts."""

import html
from collections.abc import Mapping
from typing import Any

from steelyard.core.result import Score, format_score

Row = Mapping[str, Any]

CORRELATIONS = {"kendall": "Kendall's tau", "pearson": "Pearson's r", "spearman": "Spearman's rho"}
AGGREGATES = {"mean-win-rate": "mean win rate", "bradley-terry": "Bradley-Terry"}
NONE = "-"


def marked(row: Row) -> str:
    return f"{row['name']} (yours)" if row["yours"] else row["name"]


def label(text: str, width: int = 200) -> str:
    """For Plotly, which reads tags and fills in `%{...}`."""
    cut = text if len(text) <= width else text[: width - 1] + "…"
    return html.escape(cut, quote=False).replace("%{", "%&#123;")


def interval(row: Row) -> str:
    return format_score(Score(value=row["value"], low=row["low"], high=row["high"]), 2)


def p_value(p: float) -> str:
    if p < 1e-99:
        return "<1e-99"
    return f"{p:.3f}" if p >= 0.001 else f"{p:.0e}"


def verdict(row: Row) -> str:
    return NONE if row["verdict"] is None else row["verdict"] + "?" * (not row["firm"])


def models_used(settings: Row) -> str:
    k, strategy = settings["k"], settings["strategy"]
    if not k:
        return "all shared models"
    return f"{k} {strategy} models" if strategy in ("random", "adjacent") else f"the {strategy} {k}"
