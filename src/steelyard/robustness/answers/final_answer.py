"""Finding the final answer in a worked solution."""

import re
from typing import NamedTuple

from steelyard.robustness.answers.boxes import closing_braces
from steelyard.robustness.answers.languages import RESULT_IS, in_english

BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s{0,9}\{")

_WINDOW, _MOST_STATEMENTS = 400, 1000
# A box whose backslash was lost, or taken with its b for a backspace, is still a box.
_ANY_BOX = re.compile(
    r"(?:(?<![A-Za-z])boxed|\x08oxed|\\fbox|\\framebox)\s{0,9}\{"
    r"|\\boxed(?: {1,9}|(?=[\d\\]))(?P<bare>[^\s${][^\n$]{0,80})"
)
# A hedge of which only one half is in a box.
_FIRST_GUESS = re.compile(r"\b[Ee]ither \$?(-?\d+)\$? or \W{0,4}$")
_SECOND_GUESS = re.compile(
    r"(?:[ ,$]|\\\)){1,4}or (?:maybe |perhaps |possibly )?\$?(\d+)\$?(?:\.(?!\d)|\n|$)"
)
_PLACEHOLDER = re.compile(
    r"(?:\\[a-z]+(?=\{)|[\s{}\[\]<>()_.?$]|\\[ ,;_]|\\[lc]?dots|\\q?quad|"
    r"the|your|final|insert|answer|result|here)*+",
    re.IGNORECASE,
)
_STATEMENT = re.compile(
    r"(?:\banswer(?: to (?:the|this) \w+)?[* ]{0,4}(?:(?:is|would be|must be)\b|[:=])|"
    r"\bfinal answer[* ]{0,4}(?=\n)|\bfinal (?:result|value) is\b|<answer>|"
    # GSM8K's mark. At the start of a line it may also be a heading, as in "#### 1. Setup".
    r"(?<=[^\s#]) {0,4}####(?!#)|^ {0,4}####(?-i:(?=(?:\\[a-z]+|[^\nA-Za-z#]|\b[a-z]\b)*+$"
    r"|[ $]*-?[\d,.]{0,30}\d(?: [a-z]+){1,2}\.?$)))",
    re.IGNORECASE | re.MULTILINE,
)
# A sentence that ends on a word or an operator has been cut off.
_RESULT = re.compile(
    rf"(?:(?i:\b(?:solutions?|result)(?: is| are|:))|{RESULT_IS})[ :*]*"
    r"((?:[-\d$\\]|[a-z] ?=).*?)(?<=[\d.!$*)}\]])\s*$"
)
# "So, the area is 20 square units."
_CONCLUSION = re.compile(
    r"^\W{0,3}(?:So|Thus|Therefore|Hence|In (?:total|conclusion))\b"
    r"(?!.*(?:n't|\b(?:not|if|might|may|maybe|could|perhaps|but|next|now|first|still|far)\b))"
    r".*\b(?:is|are|was|were|be|equals|ha(?:s|ve)|makes?|costs?|takes?|earns?|pays?|spends?)"
    r"(?: equal to| a total of)?[ :*]+((?:[-\d$\\]|[a-z] ?=).*)(?<=[.!$*)\]])\s*$"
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
_VAGUE = re.compile(
    r"(?i)(?:I (?:am|do|don't|can|cannot|can't|need)|I'm|sorry|"
    r"correct|unclear|as follows|based|given|[^\n]*boxed)\b"
)
_A_COUNT = re.compile(r"\**-?[\d.,/]*\d(?: ?[^\W\d]{1,20}){1,2}[.*]*")
_ONLY_MATHS = re.compile(
    r"(?:\\(?:text|begin|end) ?\{[a-z ]+\}|\\[A-Za-z]+|sqrt|pi|[A-Za-z](?![A-Za-z])|[^A-Za-z\n])++"
)


class Box(NamedTuple):
    value: str
    lead: str
    """The text between the box before it and this one."""


def boxes(text: str) -> list[Box]:
    """The complete boxes that hold something other than a placeholder."""
    openings = list(_ANY_BOX.finditer(text))
    closing = closing_braces(text) if openings else {}
    complete, reached, previous = [], 0, 0
    for box in openings:
        if box.start() < reached:
            continue
        if box["bare"]:
            value = re.split(r"\\[)\]]|\.(?!\d)| [a-z]{2}", box["bare"])[0]
            end = box.start("bare") + len(value)
        elif box.end() - 1 in closing:
            reached = closing[box.end() - 1]
            value, end = text[box.end() : reached], reached + 1
        else:
            continue
        if not _PLACEHOLDER.fullmatch(value):
            complete.append(Box(value.strip(), text[previous : box.start()]))
            previous = end
    if complete and (first := _FIRST_GUESS.search(complete[-1].lead[-40:])):
        complete[-1:] = [Box(first[1], ""), Box(complete[-1].value, " or ")]
    if complete and (hedge := _SECOND_GUESS.match(text, previous)) and complete[-1].value.isdigit():
        complete.append(Box(hedge[1], " or "))
    return complete


def stated_answers(text: str, *, in_words: bool = False) -> list[str]:
    """The value of the last statement that has one, of a closing result, or of a bare response.

    An answer `in_words` may hold full stops, as `St. Louis` does, so each place where it could end
    is given, from the first.
    """
    text = in_english(text)
    windows = [text[found.end() : found.end() + _WINDOW] for found in _STATEMENT.finditer(text)]
    for rest in list(dict.fromkeys(reversed(windows)))[:_MOST_STATEMENTS]:
        if values := _values(_LEAD.sub("", rest, count=1), in_words):
            return values
    last_sentence = re.split(r"[.!?]\s+(?=\S)|\n(?=\S)", text[-_WINDOW:])[-1]
    result = _RESULT.search(last_sentence) or _CONCLUSION.search(last_sentence)
    if result and (values := _values(result[1], in_words)):
        return values
    is_short = len(text) <= 80 and "box" not in text
    last_line = text.rpartition("\n")[2]
    if in_words and ((is_short and last_line == text) or last_line.startswith("#### ")):
        return _values(_LEAD.sub("", last_line[:_WINDOW].lstrip("# "), count=1), in_words)
    is_maths = _ONLY_MATHS.fullmatch(text) and re.search(r"\d|\\[a-z]|[a-z] ?[-+*/^]", text)
    if is_short and (is_maths or _A_COUNT.fullmatch(text)):
        return _values(text.lstrip("* "), in_words)
    return []


def _values(rest: str, in_words: bool) -> list[str]:
    rest = _DELIMITED.sub(lambda maths: f"${_inside(maths)}$", rest)
    if not in_words:
        return list(filter(None, [_stated_value(rest)]))
    line = rest.partition("\n")[0]
    ends = [found.start() for found in _END.finditer(line)][:5]
    phrases = [line[:end].strip(" *,.\"'\u201c\u201d$") for end in (*ends, len(line))]
    return [] if _PLACEHOLDER.fullmatch(phrases[0]) or _VAGUE.match(phrases[0]) else phrases


def _stated_value(rest: str) -> str | None:
    """The value that `rest` begins with, or the only one in its first sentence."""
    sentence = _END.split(rest, maxsplit=1)[0].strip(" *,")
    if _NO_VALUE.search(sentence) or _PLACEHOLDER.fullmatch(sentence):
        return None
    words = re.findall(r"(?<![\\A-Za-z])[^\W\d_]{2,}", _DELIMITED.sub("", sentence))
    if set(words) <= {"and", "or"} or re.match(r"[-\d$\\]", sentence):
        return re.sub(r"(?<!\\)\$", "", sentence).strip()
    if len(words) <= 2 and not re.search(r"[\d$]", sentence):
        vague = re.match(r"(?i)(?:the|as|an?|in|to|that|given|correct|unknown|unclear)\b", sentence)
        return None if vague else sentence
    values = [_inside(maths) for maths in _DELIMITED.finditer(sentence)]
    values = values or re.findall(r"(?<![A-Za-z\d_.])-?\d(?:[\d,./]*\d)?%?", sentence)
    return values[0] if len(values) == 1 else None


def _inside(maths: re.Match[str]) -> str:
    return " ".join("".join(maths.groups("")).split())
