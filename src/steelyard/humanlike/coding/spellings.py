"""The ways in which an answer is written, as patterns without capturing groups."""

import re

from steelyard.humanlike.coding.text import clean, vocabulary

_CANNOT = r"(?:can ?not|can'?t|unable to|impossible to|not possible to|no way (?:to|of)|hard to)"
DONT_KNOW = (
    r"(?:(?:i|we) (?:really )?)?(?:do ?n'?t|do not) (?:really )?know|dunno|idk|no (?:idea|clue)|"
    r"(?:i'm |i am )?(?:not (?:\w+ly )?(?:sure|certain)|unsure)|unknown|uncertain|unclear|"
    rf"(?:(?:i|we) )?{_CANNOT} (?:be )?(?:tell|say(?! yes| no)|know\w*|determined?|sure|certain)|"
    r"(?:not enough|insufficient|no) information"
)
_NOT_STATED = (
    r"(?:not|\w{2,4}n't) (?:\w+ly )?(?:say|stated?|specif(?:y|ied)|mention(?:ed)?|clear|known|"
    r"(?:provide|give) (?:enough |any )?information)"
    # "It doesn't say so, but yes" concedes; it does not answer.
    r"(?![^.!?\n]{0,120}\b(?:but|however|yes)\b)"
)
_KNOWN = {
    "spiky": r"spi(?:ky|cky|key|ckey)",
    "yes": r"yes|yeah|yep|yup",
    # Not the "no" of "no doubt" or "no one".
    "no": r"no(?! (?!(?:or|and|nor|because|since|as|but|is|he|she|it|they|the|i|there|not)\b)[a-z])"
    r"(?!-\w)|nope|nah|(?:probably|certainly|definitely) not(?! [a-z])|i (?:don't|do not) think so",
    "don't know": f"{DONT_KNOW}|{_NOT_STATED}",
}
OPENERS = vocabulary("""
    i i'm am we really do does did is was it don't dont doesn't isn't wasn't didn't not no can
    cannot can't cant unable impossible possible hard way to of be enough insufficient provide give
    any probably certainly definitely think option number choice first second one word ending
""")
"""Words inside the longer spellings: text made of them may yet turn out to be an answer."""

_ORDINALS = {1: "first|1st|former", 2: "second|2nd|latter"}


def pattern(answer: str) -> str:
    text = clean(answer).strip().rstrip("!?") or answer
    if known := _KNOWN.get(text.casefold().rstrip(".")):
        return f"(?:{known})"
    if len(text) == 1 and text.isalpha():  # "A", but not the article
        follows = r"(?! (?!(?:or|and|is|because)\b)[a-z])" if text in "AaIi" else ""
        return rf"(?<!'){text}(?!'){follows}"
    if text.isdigit():
        return rf"(?<!\d[.,]){text}(?![.,]\d)"
    if re.fullmatch(r"[A-Z](?:[./][A-Z])+\.?", text):  # "US" is "U.S.", but "us" is not
        dotted, letters = re.escape(text.rstrip(".")), re.sub(r"\W", "", text)
        return rf"{dotted}(?:\.(?= (?-i:[a-z])))?|(?-i:{letters})"
    return "[ -]".join(map(re.escape, re.split(r"[ -]+", text.rstrip(".") or text)))


def position(number: int) -> re.Pattern[str]:
    """An option named by its place in the list. Group 1 is the text before it."""
    lead = r"^\W{0,4}|[.?] |#|\b(?:answer:?|answer is|choose|pick|say|with|prefer|or|and|not|than) "
    return re.compile(
        rf"({lead}|\b(?=option|number|choice|the ))(?:(?:option|number|choice):? #?)?"
        rf"(?:\(?{number}\)?|(?:the )?(?:{_ORDINALS[number]})(?: (?:one|option|choice|word|ending))?)"
        r"(?![\w/-]|[.,]\d| (?!(?:or|and|is|because|since|as|sounds|seems|fits)\b)[a-z])",
        re.I | re.M,
    )
