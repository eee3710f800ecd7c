"""What MIB's two tracks share: the paper's citation and its titles for the tasks."""

CITATION = r"""@inproceedings{mueller2025mib,
  title = {{MIB}: A Mechanistic Interpretability Benchmark},
  author = {Mueller, Aaron and Geiger, Atticus and Wiegreffe, Sarah and Arad, Dana and
    Arcuschin, Iv{\'a}n and Belfki, Adam and Chan, Yik Siu and Fiotto-Kaufman, Jaden and
    Haklay, Tal and Hanna, Michael and Huang, Jing and Gupta, Rohan and Nikankin, Yaniv and
    Orgad, Hadas and Prakash, Nikhil and Reusch, Anja and Sankaranarayanan, Aruna and
    Shao, Shun and Stolfo, Alessandro and Tutek, Martin and Zur, Amir and Bau, David and
    Belinkov, Yonatan},
  booktitle = {Proceedings of the 42nd International Conference on Machine Learning},
  year = {2025},
  eprint = {2504.13151},
  archivePrefix = {arXiv}
}"""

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
    """Spell a task as MIB's paper does, or return any other name unchanged."""
    return _TITLES.get(task, task)
