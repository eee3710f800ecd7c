"""Which answer a sentence asserts.

The sentence is in lower case, and each mention of an answer has been replaced by one private-use
character that stands for its code, so the patterns here serve every closed question.
"""

import re
from typing import NamedTuple

FIRST_MARK = 0xE000
MARK = "[\ue000-\uf8ff]"
MARKS = re.compile(MARK)

_ARTICLE = r"(?:(?:the|an?) )?"
_HEDGE = r"(?:maybe|perhaps|possibly|probably|likely|most likely|definitely|clearly|just|also)"
_LINK = rf"(?: ?[,/] ?| ?,? \(?(?:or|and|nor|and/or|vs\.?|versus) )(?:{_HEDGE} )?{_ARTICLE}"
_LIST = re.compile(rf"{MARK}(?:(?: shape| one)?{_LINK}{MARK})+")
_DENIED_THEN_GIVEN = re.compile(rf"^(not {_ARTICLE}{MARK}), (?={_ARTICLE}{MARK}[.!]?$)")
_CORRECTION = re.compile(r"\b(?:wait|i mean|on second thoughts?|scratch that)\b")
_LEAD = re.compile(
    rf"[^\w\ue000-\uf8ff]*(?:\d[.)] ?)?(?:{_HEDGE},? )?{_ARTICLE}({MARK})(?:'s| shape| one)?"
    r" ?(?:[,;.!(\u2026-]|$|(?:because|since|as|whom?)\b)"
)
_CLAUSE = re.compile(
    r"([,;:()\u2026]| - |\b(?:but|so|however|therefore|thus|hence|yet|and|"
    r"because|since|as(?! opposed| an? [\ue000-\uf8ff])|although|though|while|whereas|if|unless)\b)"
)
_SUBORDINATE = frozenset({"because", "since", "as", "although", "though", "while", "whereas"})
_CONCLUDING = frozenset({"so", "therefore", "thus", "hence"})
_DENIED_BEFORE = re.compile(r"\b(?:not|no|never|neither|nor|cannot|hardly|whether|nothing)\b|n't\b")
_NO_DENIAL = re.compile(r"\b(?:no doubt|no question|not only|can(?:'t|not) help)\b")
_PASSED_OVER = re.compile(
    r"\b(?:than|instead of|over|opposed to|unlike|less|far from|compared (?:to|with)) (?:\w+ )?$"
)
_DENIED_AFTER = re.compile(
    r" (?:\w+n't|cannot|never|(?:is|was|does|did|had|has|would|seems|sounds|feels)"
    r"(?: be| sound)? (?:not|no|nothing|wrong|incorrect|too|less|unlikely)|"
    r"(?:was|got) \w+ed(?= by\b|\W*$))\b"
)
_CHOSEN_BEFORE = re.compile(
    r"\b(?:(?:answer|choice|guess|verdict|response) (?:is|would be|must be)|"
    r"(?<!might )(?<!could )(?<!may )say|choose|chose|pick|"
    r"prefer|select|guess|go (?:with|for)|opt for|lean towards?|it was|belong(?:s|ed) to|"
    rf"(?:held|used|carried|wielded|owned) by) (?:{_HEDGE} )?{_ARTICLE}$"
)
_CHOSEN_AFTER = re.compile(
    rf" (?:who |that |{_HEDGE} |must have )?(?:had|has|held|holds|used|carried|owned|possessed|"
    r"(?:was|is) (?:holding|carrying|using|the one)|"
    r"(?:is|sounds|fits|seems) (?:more|better|best))\b"
)
_LABEL = re.compile(r"\b(?:answer|choice|guess|verdict|response|conclusion) ?: ?")
_TENTATIVE = re.compile(
    r"\b(?:often|usually|typically|generally|commonly|tends?|could|might|may|can|if|either|"
    rf"alternatively|literally|words|example)\b|^\W*or\b|{MARK} ?:|\?$"
)
_REACH = 80
"""How many characters around a mention can bear on it."""


class Claim(NamedTuple):
    marks: frozenset[str]
    firm: bool
    """One answer, given as the answer: not in passing, in general or as a possibility."""


class _Mention(NamedTuple):
    mark: str
    chosen: bool
    subordinate: bool


def claim(sentence: str) -> Claim:
    sentence = _DENIED_THEN_GIVEN.sub(r"\1 but ", _NO_DENIAL.sub("", sentence))
    sentence = _LIST.sub(_unless_rivals, sentence)
    sentence = sentence.replace("anything but", "not").replace(", who ", " who ")
    for turn in (_CORRECTION, _LABEL):
        *before, after = turn.split(sentence)
        if before and MARKS.search(after):
            sentence = after
    asks = sentence.rstrip().endswith("?")
    if not asks and (lead := _LEAD.match(sentence)):
        return Claim(frozenset(lead[1]), True)
    if asks and len(sentence.split()) > 3:
        return Claim(frozenset(), False)

    mentions = _mentions(sentence)
    main = [mention for mention in mentions if not mention.subordinate] or mentions
    chosen = [mention for mention in main if mention.chosen]
    marks = frozenset(mention.mark for mention in chosen or main)
    tentative = _TENTATIVE.search(sentence) and not (chosen and "if " not in sentence)
    return Claim(marks, len(marks) == 1 and not tentative)


def _unless_rivals(listed: re.Match[str]) -> str:
    """Answers named side by side repeat the question or hedge; they assert nothing."""
    return listed[0][0] if len(set(MARKS.findall(listed[0]))) == 1 else "either"


def _mentions(sentence: str) -> list[_Mention]:
    """The mentions that are not denied."""
    parts = ["", *_CLAUSE.split(sentence)]
    found = []
    for opener, clause in zip(parts[::2], parts[1::2], strict=True):
        if opener in ("if", "unless"):
            continue
        for mention in MARKS.finditer(clause):
            before = clause[max(0, mention.start() - _REACH) : mention.start()]
            after = clause[mention.end() : mention.end() + _REACH]
            if _DENIED_BEFORE.search(before) or _PASSED_OVER.search(before):
                continue
            if not _DENIED_AFTER.match(after):
                chosen = bool(_CHOSEN_BEFORE.search(before) or _CHOSEN_AFTER.match(after))
                chosen |= opener in _CONCLUDING
                found.append(_Mention(mention[0], chosen, opener in _SUBORDINATE))
    return found
