"""How MIB's files name tasks and models, and which cells its leaderboard has."""

from typing import NamedTuple


class Names(NamedTuple):
    folder: str
    """In the name of a submission's cell."""
    result: str
    """In a result file, and as a causal model's `id`."""


TASK_NAMES = {
    "ioi": Names("ioi_task", "ioi"),
    "mcqa": Names("4_answer_MCQA", "4_answer_MCQA"),
    "arc_easy": Names("ARC_easy", "ARC_easy"),
    "arithmetic_addition": Names("arithmetic", "arithmetic"),
    "ravel": Names("ravel_task", "RAVEL"),
}

MODEL_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "qwen2.5": "Qwen2ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "llama3": "LlamaForCausalLM",
}
"""By short name. MIB's files give only the class, which other models share."""

MODELS_OF = {
    "ioi": ("gpt2", "qwen2.5", "gemma2", "llama3"),
    "mcqa": ("qwen2.5", "gemma2", "llama3"),
    "arc_easy": ("gemma2", "llama3"),
    "arithmetic_addition": ("gemma2", "llama3"),
    "ravel": ("gemma2", "llama3"),
}
"""With each task's variables, the leaderboard's 26 cells. Any other can be scored locally."""
