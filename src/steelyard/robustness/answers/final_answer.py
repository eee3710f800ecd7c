"""Finding the final answer in a worked solution."""

import re

from steelyard.robustness.answers.boxes import closing_braces

BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s{0,9}\{")

_WINDOW = 400
# A box whose backslash was lost, or taken with its b for a backspace, is still a box.
_ANY_BOX = re.compile(
    r"(?:(?<![A-Za-z])boxed|\x08oxed|\\fbox|\\framebox)\s{0,9}\{"
    r"|\\boxed(?: {1,9}|(?=[\d\\]))(?P<bare>[^\s${][^\n$]{0,80})"
)
_PLACEHOLDER = re.compile(
    r"(?:\\[a-z]+(?=\{)|[\s{}\[\]<>()_.?$]|\\[ ,;_]|\\[lc]?dots|\\q?quad|"
    r"the|your|final|insert|answer|result|here)*+",
    re.IGNORECASE,
)
_STATEMENT = re.compile(
    r"(?:\banswer(?: to (?:the|this) \w+)?[* ]{0,4}(?:(?:is|would be|must be)\b|[:=])|"
    r"\bfinal answer[* ]{0,4}(?=\n)|\bfinal (?:result|value) is\b|<answer>|^####(?= ?-?[\d,.]+$))",
    re.IGNORECASE | re.MULTILINE,
)
_DELIMITED = re.compile(r"(?s)\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_END = re.compile(
    r"\.(?:\s|$)|\n|</answer>|\*\*(?!\w)| \((?=[a-z]{4})"
    r"|,? (?:because|since|which|as|where|when|so|but|(?:and )?not|I (?:hope|think|believe))\b"
)
_LEAD = re.compile(
    r"(?:[\s:*]|(?:therefore|thus|just|simply|exactly|approximately|about|equal to)\b)*+"
)
_NO_VALUE = re.compile(r"boxed|n't|\b(?:not|cannot|than|at least|at most|between)\b", re.I)
_ONLY_MATHS = re.compile(r"(?:\\[A-Za-z]+|sqrt|pi|[A-Za-z](?![A-Za-z])|[^A-Za-z\n])++")


def final_answer(text: str) -> str | None:
    return _last_box(text) or _last_statement(text) or _bare_value(text.strip())


def _last_box(text: str) -> str | None:
    boxes = list(_ANY_BOX.finditer(text))
    closing = closing_braces(text) if boxes else {}
    complete, reached = [], 0
    for box in boxes:
        if box.start() < reached:
            continue
        if box["bare"]:
            complete.append(re.split(r"\\[)\]]|\.(?!\d)| [a-z]{2}", box["bare"])[0])
        elif box.end() - 1 in closing:
            reached = closing[box.end() - 1]
            complete.append(text[box.end() : reached])
    return next(
        (box.strip() for box in reversed(complete) if not _PLACEHOLDER.fullmatch(box)), None
    )


def _last_statement(text: str) -> str | None:
    windows = [text[found.end() : found.end() + _WINDOW] for found in _STATEMENT.finditer(text)]
    for rest in dict.fromkeys(reversed(windows)):
        if value := _stated_value(_LEAD.sub("", rest, count=1)):
            return value
    return None


def _stated_value(rest: str) -> str | None:
    """The value that `rest` begins with, or the only one in its first sentence."""
    rest = _DELIMITED.sub(lambda maths: f"${_inside(maths)}$", rest)
    sentence = _END.split(rest, maxsplit=1)[0].strip(" *,")
    if _NO_VALUE.search(sentence) or _PLACEHOLDER.fullmatch(sentence):
        return None
    words = re.findall(r"(?<![\\A-Za-z])[A-Za-z]{2,}", _DELIMITED.sub("", sentence))
    if not words or re.match(r"[-\d$\\]", sentence):
        return re.sub(r"(?<!\\)\$", "", sentence).strip()
    if len(words) <= 2 and not re.search(r"[\d$]", sentence):
        vague = re.match(r"(?i)(?:the|as|an?|in|to|that|given|correct|unknown|unclear)\b", sentence)
        return None if vague else sentence
    values = [_inside(maths) for maths in _DELIMITED.finditer(sentence)]
    values = values or re.findall(r"(?<![\w.])-?\d(?:[\d,./]*\d)?%?", sentence)
    return values[0] if len(values) == 1 else None


def _inside(maths: re.Match[str]) -> str:
    return " ".join("".join(maths.groups("")).split())


def _bare_value(text: str) -> str | None:
    """A response that is nothing but a value."""
    if len(text) > 80 or "box" in text or not _ONLY_MATHS.fullmatch(text):
        return None
    return _stated_value(text) if re.search(r"\d|\\pi", text) else None
