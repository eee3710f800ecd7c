"""Which names mean the same model, or the same benchmark."""

from steelyard.agreement.names.aliases import read_aliases
from steelyard.agreement.names.matching import full_names, match_names
from steelyard.agreement.names.spelling import benchmark_key, model_key
from steelyard.agreement.names.suggestions import near_misses
from steelyard.agreement.names.upstream import july_model_key, november_model_key, scenario_key

__all__ = [
    "benchmark_key",
    "full_names",
    "july_model_key",
    "match_names",
    "model_key",
    "near_misses",
    "november_model_key",
    "read_aliases",
    "scenario_key",
]
