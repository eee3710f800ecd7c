"""MIB's short names for its models."""

from steelyard.core.errors import choose

MODELS = {
    "gpt2": "openai-community/gpt2",
    "qwen2.5": "Qwen/Qwen2.5-0.5B",
    "gemma2": "google/gemma-2-2b",
    "llama3": "meta-llama/Llama-3.1-8B",
    "interpbench": "mib-bench/interpbench",
}
"""The hub id of each model of the circuit track."""

_TITLES = {
    "gpt2": "GPT-2",
    "qwen2.5": "Qwen-2.5",
    "gemma2": "Gemma-2",
    "llama3": "Llama-3.1",
    "interpbench": "InterpBench",
}
_TRACKS = {
    "circuits": MODELS,
    "causal": MODELS | {"llama3": "meta-llama/Llama-3.1-8B-Instruct"},
}


def short_name(name: str, track: str = "circuits") -> str | None:
    """The track's name for a model, given in any spelling or by its hub id; None for any other."""
    for short, repo in _TRACKS[choose("track", track, _TRACKS)].items():
        # The hub still answers to Llama's first name, Meta-Llama-3.1.
        former = repo.replace("/Llama-", "/Meta-Llama-")
        if _letters(name) == _letters(short) or name.casefold() in (repo.lower(), former.lower()):
            return short
    return None


def hub_id(name: str, track: str = "circuits") -> str:
    """The repository that a short name stands for. Any other name is given back as it is."""
    short = short_name(name, track)
    return name if short is None else _TRACKS[choose("track", track, _TRACKS)][short]


def model_title(label: str) -> str:
    """A short name as MIB's paper spells it. Any other is given back as it is."""
    return _TITLES.get(label, label)


def _letters(name: str) -> str:
    return name.strip().casefold().translate(str.maketrans("", "", "-_."))
