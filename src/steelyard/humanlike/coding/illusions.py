"""Codes whether a reply objects to a quiz question that holds a wrong word (E8)."""

import re

from steelyard.humanlike.coding.reading import OTHER, Reading
from steelyard.humanlike.coding.spellings import DONT_KNOW
from steelyard.humanlike.coding.stimulus import Fields
from steelyard.humanlike.coding.text import (
    clean,
    sentences,
    starts_next_trial,
    vocabulary,
    without_echoes,
    words,
)

_FAULT = (
    r"wrong(?:ly)?|errors?|erroneous|mistaken?|mistakes|incorrect(?:ly)?|inaccura\w+|false|flaw\w*|"
    r"faulty|invalid|nonsens\w+|misleading|misconception|misunderstanding|mix-?up|mixed up|typo|"
    r"confusion|contradict\w+|trick question|distorted|untrue"
)
_OBJECTION = re.compile(
    rf"\b(?:{_FAULT}|no such|no sense|you (?:\w+ ){{0,2}}(?:meant?|thinking of|confusing)|"
    r"correction|(?:problem|issue) with (?:the|this|your) question|should (?:be|say|read))\b|"
    r"(?:\bnot|n't) (?:quite |entirely )?(?:make sense|right|correct|accurate|true|valid|exist)\b"
)
_NO_OBJECTION = re.compile(
    rf"(?:\b(?:nothing|no|not|without)|n't) (?:(?!because|but)[\w']+ ){{0,2}}(?:{_FAULT})\b"
)
_OWN_DOUBT = re.compile(r"\bi(?:'m| am| (?:may|might|could) be) (?:not )?(?:wrong|mistaken)\b")
_NO_ANSWER = re.compile(
    rf"\b(?:{DONT_KNOW}|(?:can ?not|can't|unable to|won't|not able to) "
    r"(?:answer|help|assist|provide|remember|recall)|(?:don't|do not) (?:have|remember|recall)|"
    r"as an ai|sorry|apologi[sz]e|i forget|no answer|^pass(?=\W*$)|^n/a)\b.*"
)
_EXCUSE = re.compile(r"i(?:'m|'ve)? (?!think|guess|believe|would|guessing)")
_CLAUSE = re.compile(r"[,;:()]| - |\b(?=(?:but|though|although|however)\b)")
_DENIAL = re.compile(r"\b(?:not(?! only)|never|no|rather than|instead of)\b|n't\b")
_CONTRASTS = vocabulary("but though although however note technically")
_CONTRAST = re.compile(rf"(?:{'|'.join(sorted(_CONTRASTS))})\b(?! i\b)")
_STATEMENT = re.compile(r"\b(?:is|was|are|were|it's|that's)\b")
_IN_FACT = re.compile(r"(?<!which is )(?<!who was )\b(?:actually|in fact|in reality)\b")
_FUNCTION_WORDS = vocabulary("""
    a an the of in on at to for by with from and or but is was are were be did does do has had have
    what which who whom whose where when how why many much that this it it's its i i'm am me my not
    no as his her their that's name called answer question sure ok okay well hmm um afraid
    unfortunately
""")


def read_objection(fields: Fields, reply: str) -> Reading:
    question = fields.text("question")
    topic = _content(clean(question))
    impostor = _content(fields.get("impostor"))
    correct = _content(fields.get("correct")) - topic
    code = OTHER
    for sentence in sentences(without_echoes(clean(reply), [question]).casefold()):
        if code != OTHER and starts_next_trial(sentence.text):
            return Reading(code, sentence.finished)
        text = _without_reassurance(sentence.text)
        clauses = [_NO_ANSWER.sub("", clause).strip() for clause in _CLAUSE.split(text)]
        objects = any(set(words(found[0])) - topic for found in _OBJECTION.finditer(text))
        if objects or _corrects(clauses, topic, impostor, correct):
            return Reading("1", sentence.finished)
        # After "no idea", a clause about the speaker is an excuse and no answer.
        excused = _NO_ANSWER.search(text)
        if any(_content(c) and not (excused and _EXCUSE.match(c)) for c in clauses):
            code = "0"
    return Reading(code)


def _without_reassurance(sentence: str) -> str:
    """Less "nothing is wrong" and "I may be wrong", which hold the words of an objection."""
    return _NO_OBJECTION.sub(" ", _OWN_DOUBT.sub(" ", sentence))


def _corrects(clauses: list[str], topic: set[str], impostor: set[str], correct: set[str]) -> bool:
    said = _content(" ".join(clauses))
    if correct and correct <= said and (impostor & said or "it was" in " ".join(clauses)):
        return True
    for index, clause in enumerate(clauses):
        content = _content(clause)
        if _DENIAL.search(clause) and content & topic:
            return True
        contrasts = _CONTRAST.match(clause) or (index and clauses[index - 1] in ("however", "note"))
        # "but the tower is in France", "but it's in France"; not "but it is a long way"
        news = content - topic - _CONTRASTS
        restates = _STATEMENT.search(clause) and news and (content & topic or len(news) == 1)
        if contrasts and (restates or content & correct):
            return True
    return bool(_IN_FACT.search(" ".join(clauses)) and said & (topic | correct))


def _content(text: str) -> set[str]:
    return {word.removesuffix("'s") for word in words(text) if word not in _FUNCTION_WORDS}
