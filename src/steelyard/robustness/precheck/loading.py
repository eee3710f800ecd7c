"""The two checks that transformers decides. No weights are read and no code of the model's runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from steelyard.core.errors import first_line
from steelyard.robustness.precheck.findings import Finding


def check_loading(folder: Path) -> dict[str, Finding]:
    if not (folder / "config.json").is_file():
        return {
            "loads": Finding("failed", "There is no config.json."),
            "no_remote_code": Finding("skipped", "There is no config.json."),
        }
    model, tokenizer = _attempt(_architecture, folder), _attempt(_tokenizer, folder)
    parts = {"model": model, "tokenizer": tokenizer}
    errors = {part: error for part, error in parts.items() if isinstance(error, Exception)}
    if not errors:
        template = "" if tokenizer.chat_template else "; it has no chat template"
        loads = Finding("passed", f"{type(model).__name__}, {type(tokenizer).__name__}{template}")
        return {
            "loads": loads,
            "no_remote_code": Finding("passed", "transformers has its classes."),
        }
    # transformers raises a plain ValueError for remote code, and names the argument in it.
    if remote := [part for part, error in errors.items() if "trust_remote_code" in str(error)]:
        reason = f"The {remote[0]} loads only with trust_remote_code=True."
        return {"loads": Finding("failed", reason), "no_remote_code": Finding("failed", reason)}
    part, error = next(iter(errors.items()))
    return {
        "loads": Finding("failed", f"The {part} does not load: {first_line(error)}"),
        "no_remote_code": Finding("skipped", f"The {part} does not load."),
    }


def _attempt(load: Callable[[Path], Any], folder: Path) -> Any:
    try:
        return load(folder)
    except Exception as error:  # a broken file can fail in any of several libraries
        return error


def _architecture(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # Eager attention, because a config may name a kernel that would be fetched and run.
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            config, trust_remote_code=False, attn_implementation="eager"
        )


def _tokenizer(folder: Path) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Given no files, transformers makes up an empty tokenizer rather than failing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("its files are missing.")
    return tokenizer
