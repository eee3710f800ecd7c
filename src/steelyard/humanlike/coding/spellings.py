"""The ways in which an answer is written, as patterns without capturing groups."""

import re

from steelyard.humanlike.coding.text import clean, vocabulary

_CANNOT = r"(?:can ?not|can'?t|unable to|impossible to|not possible to|no way (?:to|of)|hard to)"
DONT_KNOW = (
    r"(?:(?:i|we) (?:really )?)?(?:do ?n'?t|do not) (?:really )?know|dunno|idk|no (?:idea|clue)|"
    r"(?:i'm |i am )?(?:not (?:\w+ly )?(?:sure|certain)|unsure)|unknown|uncertain|unclear|"
    rf"(?:(?:i|we) )?{_CANNOT} (?:be )?(?:tell|say(?! yes| no)|know\w*|determined?|"
    r"infer\w*|sure|certain)|"
    r"(?:not enough|insufficient|no) (?:information|indication|mention)|not necessarily"
)
_NOT_STATED = (
    r"(?:not|\w{2,4}n't) (?:\w+ly )?(?:say|stated?|specif(?:y|ied)|mention(?:ed)?|clear|known|"
    r"(?:provide|give) (?:enough |any )?information)"
    # "It doesn't say so, but yes" concedes; it does not answer.
    r"(?![^.!?\n]{0,120}\byes\b)"
)
_KNOWN = {
    "spiky": r"spi(?:ky|cky|key|ckey)",
    "yes": r"yes|yeah?|yep|yup",
    # Not the "no" of "no doubt" or "no one".
    "no": r"no(?! (?!(?:or|and|nor|because|since|as|but|is|he|she|it|they|the|i|there|not)\b)[a-z])"
    r"(?!-\w)|nope|nah|no way(?! [a-z])|"
    r"(?:probably|certainly|definitely) not(?! [a-z])|i (?:don't|do not) think so",
    "don't know": f"{DONT_KNOW}|{_NOT_STATED}",
}
OPENERS = vocabulary("""
    i i'm am we really do does did is was it don't dont doesn't isn't wasn't didn't not no can
    cannot can't cant unable impossible possible hard way to of be enough insufficient provide give
    any probably certainly definitely think option number choice first second one two word
    ending
""")
"""Words inside the longer spellings: text made of them may yet turn out to be an answer."""

_PLACES = {1: ("one", "first|1st|former"), 2: ("two", "second|2nd|latter")}
_LABEL = r"(?:option|number|choice):? #?"
_NO_STEP = r"(?!\(?\d[.)] (?!(?:because|it|this|that)\b)\w)"  # not "1. Read the sentence"
_BEFORE_PLACE = (
    rf"(?:^\W{{0,4}}|[.?] ){_NO_STEP}|#|\b(?=option|number|choice|the )|"
    r"\b(?:(?:answer|choice)(?::| is)?|choose|pick|say|with|prefer|or|and|not|than) "
)
_AFTER_PLACE = r"(?![\w/-]|[.,]\d| (?!(?:or|and|is|because|since|as|sounds|seems|fits)\b)[a-z])"


def pattern(answer: str) -> str:
    text = clean(answer).strip().rstrip("!?") or answer
    if known := _KNOWN.get(text.casefold().rstrip(".")):
        return f"(?:{known})"
    if len(text) == 1 and text.isalpha():  # "A", but not the article
        follows = r"(?! (?!(?:or|and|is|because)\b)[a-z])" if text in "AaIi" else ""
        return rf"(?<!'){text}(?!'){follows}"
    if text.isdigit():  # not in a decimal, a range, or the end of a scale
        return rf"(?<!\d[.,/-])(?<!\d to )(?<!out of ){text}(?![.,-]\d| to \d)"
    if re.fullmatch(r"[A-Z](?:[./][A-Z])+\.?", text):  # "US" is "U.S.", but "us" is not
        dotted, letters = re.escape(text.rstrip(".")), re.sub(r"\W", "", text)
        return rf"{dotted}(?:\.(?= (?-i:[a-z])))?|(?-i:{letters})"
    return "[ -]".join(map(re.escape, re.split(r"[ -]+", text.rstrip(".") or text)))


def position(number: int) -> re.Pattern[str]:
    """An option named by its place in the list. Group 1 is the text before it."""
    cardinal, ordinal = _PLACES[number]
    return re.compile(
        rf"({_BEFORE_PLACE})(?:{_LABEL}(?:{number}|{cardinal})|\(?{number}\)?|{cardinal}(?=\.?$)|"
        rf"the (?:{ordinal})(?: (?:one|option|choice|word|ending))?|"
        rf"(?:{ordinal})(?: one| option|(?!,))){_AFTER_PLACE}",
        re.I | re.M,
    )
