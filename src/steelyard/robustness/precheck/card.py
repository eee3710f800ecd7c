"""The two checks that read the model card."""

import re
from pathlib import Path
from typing import Any

from steelyard.core.errors import SteelyardError, first_line, quote
from steelyard.core.files import decode, read_bytes
from steelyard.robustness.precheck.findings import Finding

# The length that Hugging Face's leaderboards ask of a card.
_SHORTEST = 200
_UNFILLED = "[More Information Needed]"

# Families of the hub's licence identifiers.
_OPEN = re.compile(
    r"(?:apache|mit|bsd|isc|[al]?gpl|mpl|epl|eupl|ecl|afl|osl|artistic|bsl|ncsa|zlib|unlicense|"
    r"wtfpl|cc0|pddl|odc-by|odbl|cdla|openmdw|postgresql|ms-pl|cc-by(?:-sa)?(?=-\d))(?:-.*)?"
)
_CLOSED = ("unknown", "proprietary", "none", "closed", "unlicensed", "all-rights-reserved")


def check_card(readme: Path) -> dict[str, Finding]:
    try:
        metadata, text = _read(readme)
    except SteelyardError as error:
        return {
            "licence": Finding("failed", "There is no model card to name a licence."),
            "model_card": Finding("failed", str(error)),
        }
    return {"licence": _licence(metadata), "model_card": _filled_in(text)}


def _read(readme: Path) -> tuple[dict[str, Any], str]:
    from huggingface_hub import ModelCard

    if not readme.is_file():
        raise SteelyardError("There is no README.md.")
    content, _ = decode(read_bytes(readme, limit_mb=5), readme)
    try:
        card = ModelCard(content, ignore_metadata_errors=True)
    except Exception as error:  # the YAML parser's, or the hub client's own
        raise SteelyardError(f"The header of README.md is broken: {first_line(error)}") from error
    return card.data.to_dict(), card.text


def _licence(metadata: dict[str, Any]) -> Finding:
    stated = metadata.get("license") or []
    names = [str(name).strip().lower() for name in (stated if type(stated) is list else [stated])]
    if not names:
        return Finding("failed", "Add a line such as `license: mit` to the header of README.md.")
    if closed := [name for name in names if name in _CLOSED]:
        return Finding("failed", f"The licence is given as {quote(closed[0])}.")
    if all(_OPEN.fullmatch(name) for name in names):
        return Finding("passed", ", ".join(names))
    name = metadata.get("license_name") or ", ".join(names)
    return Finding("review", f"{quote(name)} is not a standard open licence; read its conditions.")


def _filled_in(text: str) -> Finding:
    visible = re.sub(r"<!--.*?(?:-->|\Z)", "", text, flags=re.DOTALL)
    prose = [line.strip() for line in visible.splitlines() if not line.startswith("#")]
    length = sum(len(line) for line in prose if _UNFILLED not in line)
    if (blanks := visible.count(_UNFILLED)) > sum(map(bool, prose)) / 2:
        return Finding("failed", f"README.md is still the template, with {blanks} fields empty.")
    if length < _SHORTEST:
        return Finding("failed", f"README.md has {length} characters of text; write {_SHORTEST}.")
    return Finding("passed", f"{length:,} characters of text")
