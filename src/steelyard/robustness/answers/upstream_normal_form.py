"""The form to which lm-eval reduces a mathematical answer, losses included."""

import re

_WRAPPERS = ("text", "mathrm", "mathcal", "textbf", "textit")
_REPLACEMENTS = {
    "\\!": "",
    "\\%": "%",
    "\\$": "$",
    "$": "",
    "%": "",
    "^{\\circ}": "",
    " or ": " , ",
    " and ": " , ",
    "million": "*10^6",
    "billion": "*10^9",
    "trillion": "*10^12",
}
# Removed one after another, even from inside words. The dots of p.m. match any character.
_UNITS = [
    re.compile(unit + r"(?:es)?s? *(?:\^[0-9]+)?")
    for unit in re.findall(
        r"\S+",
        "degree cm centimeter meter mile second minute hour week month year foot feet inch yard "
        "p.m. PM",
    )
]
_WEEKDAY = re.compile("(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def normal_form(answer: str) -> str:
    text = _without_text(answer.replace("\\left", "").replace("\\right", ""))
    if "\\in " in text:
        text = text.split("\\in ")[1].strip()
    for wrapper in _WRAPPERS:
        text = text.replace("\\\\" + wrapper, "")
        if whole := re.match(rf"\\{wrapper}\{{(.+)\}}$", text):
            text = whole[1]
    text = _without_units(text)
    if text.startswith("{") and text.endswith("}"):
        text = text[1:-1]
    text = _braced_fractions(re.sub(r"\\sqrt(\s*\w+)", r"\\sqrt{\1}", text))
    text = re.sub("([0-9]) +([0-9])", r"\1+\2", re.sub("- +", "-", text))
    text = re.sub(r"(?<!\d)(\d+) *\\frac\{(\d+)\}\{(\d+)\}", r"\1+\2/\3", text)
    return _as_integer(text.replace(" ", ""))


def _without_text(text: str) -> str:
    pieces = re.split(r"\\text\{\s*(?:or|and)\s*\}\s*", text)
    text = ",".join([*(piece.rstrip() for piece in pieces[:-1]), pieces[-1]])
    text = re.sub(r",\s*,", ",", text)
    value, *units = re.split(r"\\text\s*\{\s*", text)
    if len(units) == 1 and value not in ("", "("):
        return value
    if "\\text{" in text:
        closed = text.rfind("}") + 1
        return re.sub(r"\\text\{([^}]+)\}", r"\1", text[:closed]) + text[closed:]
    # lm-eval stops with an error at a second \mbox.
    return text.partition("\\mbox{")[0]


def _without_units(text: str) -> str:
    for old, new in _REPLACEMENTS.items():
        text = text.replace(old, new)
    for unit in _UNITS:
        text = unit.sub("", text)
    if not _WEEKDAY.search(text):
        text = re.sub("days?", "", text)
    return re.sub(r"\^ *\\circ", "", text)


def _braced_fractions(text: str) -> str:
    text = re.sub(r"\\frac +", r"\\frac", text)
    head, *tails = text.split("\\frac")
    if any(len(tail) < 2 and tail != "{" for tail in tails):
        return text
    return "\\frac".join([head, *map(_braced_arguments, tails)])


def _braced_arguments(tail: str) -> str:
    if tail[0] == "{":
        return tail
    return f"{{{tail[0]}}}" + (tail[1:] if tail[1] == "{" else f"{{{tail[1]}}}{tail[2:]}")


def _as_integer(text: str) -> str:
    try:
        value = float(_THOUSANDS.sub("", text))
        if abs(value - round(value)) > 1e-7:
            return text
        return str(int(float(text.replace(",", "").partition("_")[0])))
    except (ValueError, OverflowError):
        return text
