"""The official files that SCORE downloads: questions, templates and corrections to MATH."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from steelyard.core.downloads import Dataset, HubFile, RemoteFile, WebFile, fetch, locate
from steelyard.robustness.options import DESIGNS

_PARQUET = "test-00000-of-00001.parquet"
_MMLU_PRO = "TIGER-Lab/MMLU-Pro", "b189ec765aa7ed75c8acfea42df31fdae71f97be"
_MATH = "EleutherAI/hendrycks_math", "21a5633873b6a120296cce3e2df9d5550074f4a3"
_GITHUB = "https://raw.githubusercontent.com"
_AGIEVAL = f"{_GITHUB}/ruixiangcui/AGIEval/5c77d073fda993f1652eaae3cf5d04cc5fd21d40/data/v1"
_LM_EVAL = f"{_GITHUB}/EleutherAI/lm-evaluation-harness/4e7e0d47f33bc71070c1d38394bafbb52b117163"

_AGIEVAL_CHECKSUMS = {
    "aqua-rat": "cff42e946e6082dacb27285dae19cb4be98408ab760fe43c6c462e543be50572",
    "logiqa-en": "63d0e8efaca1944e7eac5037903650f92ca9c036155a66b4e95bf2aa06da1702",
    "lsat-ar": "3b3e3fe09a07c695326adb82f38da0d67d5bbaadab41551f198c3102f1ea9dc8",
    "lsat-lr": "c6acb4d843db7b515da4d853e52bb8e6e5f776910f2e35a1805634db24bf94ea",
    "lsat-rc": "0eed491b3099d66b8110d4fabb98ce43285a6ac61ea5643285eec11b8abce202",
    "sat-en": "33fe87b32ff16ae7ba52b27bb398190b082253b3617a3eb9737005262ba12dd4",
    "sat-math": "9cde4c0522b6196852a5562db6e72bf8817b4802822db0fc10013d1becdab3c3",
}

QUESTIONS: dict[str, Mapping[str, RemoteFile]] = {
    "agieval": {
        name.replace("-", "_"): WebFile(f"agieval/{name}.jsonl", f"{_AGIEVAL}/{name}.jsonl", sha256)
        for name, sha256 in _AGIEVAL_CHECKSUMS.items()
    },
    "mmlu_pro": {"test": HubFile(*_MMLU_PRO, f"data/{_PARQUET}")},
    "math": {name: HubFile(*_MATH, f"{name}/{_PARQUET}") for name in DESIGNS["math"].sizes},
}
"""The files of questions, by dataset and then by subset."""


def _in_lm_eval(name: str, sha256: str) -> WebFile:
    return WebFile(f"score/templates/{name}", f"{_LM_EVAL}/lm_eval/tasks/score/{name}", sha256)


TEMPLATES = {
    "agieval": _in_lm_eval(
        "agi_eval/prompt_templates.json",
        "e0d9af0d982854c455b053837dc9a21320231e7079fa98509f032d2660daeee2",
    ),
    "mmlu_pro": _in_lm_eval(
        "mmlu_pro/prompt_templates.json",
        "f4861ab573f38c7e4c9b165d84fd072bfc90e68ecae3cba7027d3fe83d8b9ef4",
    ),
    "math": _in_lm_eval(
        "math/prompt_templates.json",
        "b31b7581e2bb39c627a6f69910ad4658a08e3d61caf72c88bbc1ff756c027f4c",
    ),
}
MATH_FIXES = _in_lm_eval(
    "math/to_be_fixed_questions.json",
    "1a6a64b2e9f58326d7bf2d4033713e5472556a245206945484ff55ede15475a8",
)

_CREDITS = {
    "agieval": "AGIEval (Zhong et al., 2023), MIT licence; its AQuA questions are Apache-2.0 and "
    "its LogiQA questions CC BY-NC-SA 4.0",
    "mmlu_pro": "MMLU-Pro (Wang et al., 2024), Apache-2.0 licence in its repository",
    "math": "MATH (Hendrycks et al., 2021), MIT licence",
}

DATASETS: dict[str, Dataset] = {
    **{name: Dataset(list(files.values()), _CREDITS[name]) for name, files in QUESTIONS.items()},
    "score-templates": Dataset(
        [*TEMPLATES.values(), MATH_FIXES], "SCORE (Nalbandyan et al., 2025), Apache-2.0 licence"
    ),
}


def find_pinned(file: WebFile, near: Path | None = None) -> Path:
    """Find one of SCORE's files in `near` or in lm-eval, or download it. Its checksum must fit."""
    # Finding lm-eval's folder does not import it, which would take seconds.
    installed = find_spec("lm_eval")
    roots = installed.submodule_search_locations if installed else None
    folders = [*filter(None, [near]), *(Path(root, "tasks", "score") for root in roots or ())]
    copies = (copy for folder in folders for copy in file.matches(folder))
    advice = "install lm-eval 0.4.13, or use our wording with --templates starter or --data starter"
    return next(copies, None) or locate(file) or fetch(file, advice)
