"""The tasks as MIB's paper heads its columns."""

_TITLES = {
    "ioi": "IOI",
    "mcqa": "MCQA",
    "arithmetic_addition": "Arithmetic (+)",
    "arithmetic_subtraction": "Arithmetic (-)",
    "arc_easy": "ARC (Easy)",
    "arc_challenge": "ARC (Challenge)",
    "ravel": "RAVEL",
}


def task_title(task: str) -> str:
    return _TITLES.get(task, task)
