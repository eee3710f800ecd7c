"""Finding the final answer of a worked solution and grading it, under the corrected protocol."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from steelyard.core.errors import SteelyardError, quote
from steelyard.robustness.answers.algebra import OutOfTimeError, time_limit
from steelyard.robustness.answers.equivalence import (
    Compound,
    equivalent,
    is_words,
    rounds_to,
    shape,
)
from steelyard.robustness.answers.languages import RESULT_IS, in_english, writes_decimal_commas
from steelyard.robustness.answers.notation import tidy, with_decimal_point
from steelyard.robustness.answers.text import closing_braces, outermost, reply_text

_LONGEST, _MOST_BOXES, _LONGEST_JOINT = 1000, 12, 80
_GROUPED_DIGITS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_COMMA_NUMBER = re.compile(r"(?<![\d.])(?<!\d,)\d+(?:,|\{,\})\d+(?![,.]?\d)")
_THOUSANDS_IN_POINTS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}\.\d{3}(?![,.]?\d)")

# What stands between two boxes.
_TYPESETTING = re.compile(r"\\(?:text|mbox|q?quad|left|right)\b|\\[^A-Za-z]|\\$|[${}*~]")
_NAMING = re.compile(r"(?<![\w\\])(?P<letter>[A-Za-z])(?:_\w{1,3})? ?= ?$")
_CORRECTION = re.compile(
    r"(?i)\b(?:wait|no|actually|rather|sorry|oops|mistake|error|wrong|incorrect|correction|instead|"
    r"slip\w*|re-?check\w*|however|but|only|reject\w*|discard\w*|extraneous)\b"
)
_ALTERNATIVE = re.compile(
    r"(?i)\b(?:or|alternatively|otherwise|maybe|perhaps|possibly|"
    r"(?:could|might|may) (?:also )?be)\b"
)
_INFERENCE = re.compile(r"(?i)\b(?:so|thus|hence|therefore|then|final|giv\w+)\b")
_CONJUNCTION = re.compile(
    r"(?i)[\s,;&/]*|(?: [a-z]+)?[\s,]*(?:and(?: also)?|as well as|\\approx)\s*"
)


class Box(NamedTuple):
    """The contents of a box in a response, with the text that leads up to it."""

    value: str
    lead: str
    """The text between the box before it and this one."""


def read_math(response: str | None, gold: str = "") -> str | None:
    """Give a response's final answer as it was written, or None if it has none.

    That is the last complete box with an answer in it, along with the boxes that are joined to it,
    else the value that a closing statement gives. Thinking does not count. `gold` shows what kind
    of answer is asked for: words, one value or several.
    """
    text, gold = reply_text(response), gold if len(gold) <= _LONGEST else ""
    if found := _boxes(text):
        answers = [_joined(found[-_MOST_BOXES:], gold)]
    else:
        answers = _stated_answers(text, in_words=gold.isalpha() or is_words(tidy(gold)))
    if not answers:
        return None
    if len(answers[0]) <= _LONGEST and re.search(r"\d[,.{]", answers[0]):
        rewritten = _with_decimal_points(answers[0], gold, text)
        answers.insert(0 if _parts(gold) == 1 else 1, rewritten)
    if len(set(answers)) == 1:
        return answers[0]
    return next((answer for answer in answers if same_math(answer, gold)), answers[0])


def grade_math(response: str | None, gold: str) -> bool:
    """Tell whether a response's final answer equals `gold`, which is LaTeX or plain text."""
    return same_math(read_math(response, str(gold)), str(gold))


def same_math(a: str | None, b: str | None) -> bool:
    """Tell whether two answers are the same, in either order. A missing answer matches nothing.

    Answers of over 1,000 characters, or too costly to work out, are the same only if they are
    written alike.
    """
    if a is None or b is None or not (a := a.strip()) or not (b := b.strip()):
        return False
    if a == b or max(len(a), len(b)) > _LONGEST:
        return a == b
    return _same(*sorted((a, b)))


def math_gold(solution: str, problem: str, fixes: Iterable[Mapping[str, str]] = ()) -> str:
    """Give a MATH row's reference answer. `fixes` are the rows of `to_be_fixed_questions.json`."""
    answers: list[str] = []
    for box in map(str.strip, outermost(solution, _BOX)):
        if box and not any(same_math(box, answer) for answer in answers):
            answers.append(box)
    if len(answers) > 1:
        fixed = (fix["answer"] for fix in fixes if fix["problem"] == problem)
        return next(fixed, ", ".join(answers))
    gold = answers[0] if answers else "\\boxed" in solution and read_math(solution)
    if not gold:
        raise SteelyardError(f"The solution of {quote(problem)} has no \\boxed{{}} answer.")
    return gold


def _joined(found: list[Box], gold: str) -> str:
    """Join the last box and the boxes that belong with it into one list.

    Two roots then make up an answer, and a hedge between two values is neither of them.
    """
    found = [box for box in found if not re.search(r"\bnot\W{0,6}$", box.lead[-20:])] or found
    values, names, is_either = [found[-1].value], [_name(found[-1])], False
    is_short = _parts(found[-1].value) < _parts(gold)
    is_one_each = is_short and len(found) == _parts(gold)
    for earlier, later in reversed(list(pairwise(found))):
        # `in_english` knows a conjunction by the values on both sides of it.
        joint = in_english(f"0{_TYPESETTING.sub('', later.lead[-_LONGEST:])} 0")[1:-1]
        joint = _NAMING.sub("", joint.rstrip(" "))
        if _CORRECTION.search(joint):
            break
        is_near = len(joint) <= _LONGEST_JOINT and not _INFERENCE.search(joint)
        is_alternative = is_near and bool(_ALTERNATIVE.search(joint))
        # In "x = 3 and y = 12" one value may be a step towards the other.
        is_one_kind = len({name[0] for name in (_name(earlier), _name(later)) if name}) < 2
        if not (is_short or is_alternative or (is_one_kind and _CONJUNCTION.fullmatch(joint))):
            break
        is_either |= is_alternative
        if is_one_each or not any(
            _repeats(earlier, *kept) for kept in zip(values, names, strict=True)
        ):
            values.insert(0, earlier.value)
            names.insert(0, _name(earlier))
    if len(values) == 2 and (rounds_to(*map(tidy, values)) or rounds_to(*map(tidy, values[::-1]))):
        # An exact value and its decimal are one answer.
        return next((value for value in values if same_math(value, gold)), values[0])
    if len(values) > 1 and len(set(names)) == len(names):
        values = [name + value for name, value in zip(names, values, strict=True)]
    is_a_range = all(re.search(r"[<>]|\\[lg]e", value) for value in values)
    return (" and " if is_a_range and not is_either else ", ").join(values)


def _name(box: Box) -> str:
    """Give the `x =` that comes before a box, if any."""
    found = _NAMING.search(_TYPESETTING.sub("", box.lead[-30:]).rstrip())
    return found[0] if found else ""


def _repeats(box: Box, value: str, name: str) -> bool:
    names = {one[0] for one in (_name(box), name) if one}
    return len(names) < 2 and same_math(box.value, value)


def _parts(answer: str) -> int:
    """Count the values that an answer lists."""
    try:
        with time_limit():
            whole = shape(_readings(answer)[0]) if answer and len(answer) <= _LONGEST else ""
    except (OutOfTimeError, RecursionError, IndexError):
        return 1
    is_listed = isinstance(whole, Compound) and whole.kind in ("list", "set", "union", "()")
    return len(whole.items) if isinstance(whole, Compound) and is_listed else 1


def _with_decimal_points(answer: str, gold: str, response: str) -> str:
    """Rewrite `2,5` as `2.5`. Only the rest of the response can show what `1,234` means."""
    if re.match(r"(?:\w ?= ?)?(?:\\left)?(?:[(\[]|\\\{)", answer) and ";" not in answer:
        return answer
    if not _GROUPED_DIGITS.search(answer.replace("{,}", ",")) and _COMMA_NUMBER.search(answer):
        return _COMMA_NUMBER.sub(with_decimal_point, answer)
    pattern = _THOUSANDS_IN_POINTS if gold.strip("- ").isdigit() else _COMMA_NUMBER
    if (
        pattern.search(answer)
        and re.fullmatch(r"-?[\d.]+", gold)
        and writes_decimal_commas(response)
    ):
        return pattern.sub(with_decimal_point, answer)
    return answer


@lru_cache(maxsize=1 << 16)
def _same(a: str, b: str) -> bool:
    try:
        with time_limit():
            return any(
                equivalent(shape(one), shape(other))
                for one in _readings(a)
                for other in _readings(b)
            )
    except (OutOfTimeError, RecursionError):
        return False


@lru_cache(maxsize=1 << 12)
def _readings(answer: str) -> tuple[str, ...]:
    """List an answer's possible readings: `1,234` is one number or two, `(C) 12` a label or 12."""
    text = tidy(answer)
    readings = [_GROUPED_DIGITS.sub(lambda digits: digits[0].replace(",", ""), text), text]
    readings.append(re.sub(r"(?<=\d)[eE]([-+]?\d+)", r"*10^{\1}", text))
    if labelled := re.fullmatch(r"(\([A-E]\)) (.+)", text):
        readings += labelled.groups()
    return tuple(filter(None, dict.fromkeys(readings)))


_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s{0,9}\{")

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


def _boxes(text: str) -> list[Box]:
    """Find the complete boxes that hold something other than a placeholder."""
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


def _stated_answers(text: str, *, in_words: bool = False) -> list[str]:
    """Read an unboxed answer from the last statement, a closing result or a bare response.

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
    """Give the value that `rest` begins with, or the only value in its first sentence."""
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
