"""Code replies to closed questions, and objections to the semantic illusions of E8.

In a reply to a closed question, the first sentence that firmly asserts an answer decides. Each
mention of an answer is first replaced by a "mark", one private-use character that stands for its
code. So the same patterns find out what a sentence asserts, whatever the question.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from steelyard.core.rows import vocabulary
from steelyard.humanlike.coding.inputs import (
    OTHER,
    Coding,
    Fields,
    Sentence,
    clean,
    has_substance,
    sentences,
    starts_next_trial,
    without_echoes,
    words,
)

# The ways in which an answer is written. These patterns have no capturing groups.
_CANNOT = r"(?:can ?not|can'?t|unable to|impossible to|not possible to|no way (?:to|of)|hard to)"
_DONT_KNOW = (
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
    "don't know": f"{_DONT_KNOW}|{_NOT_STATED}",
}
_SPELLING_WORDS = vocabulary("""
    i i'm am we really do does did is was it don't dont doesn't isn't wasn't didn't not no can
    cannot can't cant unable impossible possible hard way to of be enough insufficient provide give
    any probably certainly definitely think option number choice first second one two word
    ending
""")
"""The words of the longer spellings. Text made of them may yet turn out to be an answer."""

_PLACES = {1: ("one", "first|1st|former"), 2: ("two", "second|2nd|latter")}
_OPTION_LABEL = r"(?:option|number|choice):? #?"
_NO_STEP = r"(?!\(?\d[.)] (?!(?:because|it|this|that)\b)\w)"  # not "1. Read the sentence"
_BEFORE_PLACE = (
    rf"(?:^\W{{0,4}}|[.?] ){_NO_STEP}|#|\b(?=option|number|choice|the )|"
    r"\b(?:(?:answer|choice)(?::| is)?|choose|pick|say|with|prefer|or|and|not|than) "
)
_AFTER_PLACE = r"(?![\w/-]|[.,]\d| (?!(?:or|and|is|because|since|as|sounds|seems|fits)\b)[a-z])"


def _answer_pattern(answer: str) -> str:
    text = clean(answer).strip().rstrip("!?") or answer
    if known := _KNOWN.get(text.casefold().rstrip(".")):
        return f"(?:{known})"
    if len(text) == 1 and text.isalpha():  # "A", but not the article
        follows = r"(?! (?!(?:or|and|is|because)\b)[a-z])" if text in "AaIi" else ""
        return rf"(?<!'){text}(?!'){follows}"
    if number := re.fullmatch(r"([+\u2212-]?)(\d+)", text):
        # Not in a decimal, a range, or the end of a scale. The minus is no hyphen.
        sign = {"": "", "+": r"\+?"}.get(number[1], "[\u2212-]")
        return rf"(?<!\d[.,/-])(?<!\d to )(?<!out of ){sign}{number[2]}(?![.,-]\d| to \+?\d)"
    if re.fullmatch(r"[A-Z](?:[./][A-Z])+\.?", text):  # "US" is "U.S.", but "us" is not
        dotted, letters = re.escape(text.rstrip(".")), re.sub(r"\W", "", text)
        return rf"{dotted}(?:\.(?= (?-i:[a-z])))?|(?-i:{letters})"
    return "[ -]".join(map(re.escape, re.split(r"[ -]+", text.rstrip(".") or text)))


def _position_pattern(number: int) -> re.Pattern[str]:
    """Match an option that is named by its place in the list. Group 1 is the text before it."""
    cardinal, ordinal = _PLACES[number]
    return re.compile(
        rf"({_BEFORE_PLACE})(?:{_OPTION_LABEL}(?:{number}|{cardinal})|\(?{number}\)?|{cardinal}(?=\.?$)|"
        rf"the (?:{ordinal})(?: (?:one|option|choice|word|ending))?|"
        rf"(?:{ordinal})(?: one| option|(?!,))){_AFTER_PLACE}",
        re.I | re.M,
    )


# Which answer a sentence asserts. These patterns read marked sentences in lower case.

_FIRST_MARK = 0xE000
_MARK = "[\ue000-\uf8ff]"
_MARKS = re.compile(_MARK)

_ARTICLE = r"(?:(?:the|an?) )?"
_HEDGE = r"(?:maybe|perhaps|possibly|probably|likely|most likely|definitely|clearly|just|also)"
_LINK = rf"(?: ?[,/] ?| ?,? \(?(?:or|and|nor|and/or|vs\.?|versus) )(?:{_HEDGE} )?{_ARTICLE}"
_LIST = re.compile(rf"{_MARK}(?:(?: shape| one)?{_LINK}{_MARK})+")
_DENIED_THEN_GIVEN = re.compile(rf"^(not {_ARTICLE}{_MARK}), (?={_ARTICLE}{_MARK}[.!]?$)")
_CORRECTION = re.compile(r"\b(?:wait|i mean|on second thoughts?|scratch that)\b")
_LEAD = re.compile(
    rf"[^\w\ue000-\uf8ff]*(?:\d[.)] ?)?(?:{_HEDGE},? )?{_ARTICLE}({_MARK})(?:'s| shape| one)?"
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
    rf"alternatively|literally|words|example)\b|^\W*or\b|{_MARK} ?:|\?$"
)
_REACH = 80
"""How many characters around a mention can bear on it."""


class _Assertion(NamedTuple):
    marks: frozenset[str]
    firm: bool
    """Whether one answer is given as the answer, and not in passing or as a possibility."""


class _AnswerMention(NamedTuple):
    mark: str
    chosen: bool
    subordinate: bool


def _assertion(sentence: str) -> _Assertion:
    sentence = _DENIED_THEN_GIVEN.sub(r"\1 but ", _NO_DENIAL.sub("", sentence))
    sentence = _LIST.sub(_unless_rivals, sentence)
    sentence = sentence.replace("anything but", "not").replace(", who ", " who ")
    for turn in (_CORRECTION, _LABEL):
        *before, after = turn.split(sentence)
        if before and _MARKS.search(after):
            sentence = after
    asks = sentence.rstrip().endswith("?")
    if not asks and (lead := _LEAD.match(sentence)):
        return _Assertion(frozenset(lead[1]), True)
    if asks and len(sentence.split()) > 3:
        return _Assertion(frozenset(), False)

    mentions = _mentions(sentence)
    main = [mention for mention in mentions if not mention.subordinate] or mentions
    chosen = [mention for mention in main if mention.chosen]
    marks = frozenset(mention.mark for mention in chosen or main)
    tentative = _TENTATIVE.search(sentence) and not (chosen and "if " not in sentence)
    return _Assertion(marks, len(marks) == 1 and not tentative)


def _unless_rivals(listed: re.Match[str]) -> str:
    """Drop a list of different answers, since it repeats the question or hedges."""
    return listed[0][0] if len(set(_MARKS.findall(listed[0]))) == 1 else "either"


def _mentions(sentence: str) -> list[_AnswerMention]:
    """Find the mentions of answers that the sentence does not deny."""
    parts = ["", *_CLAUSE.split(sentence)]
    found = []
    for opener, clause in zip(parts[::2], parts[1::2], strict=True):
        if opener in ("if", "unless"):
            continue
        for mention in _MARKS.finditer(clause):
            before = clause[max(0, mention.start() - _REACH) : mention.start()]
            after = clause[mention.end() : mention.end() + _REACH]
            if _DENIED_BEFORE.search(before) or _PASSED_OVER.search(before):
                continue
            if not _DENIED_AFTER.match(after):
                chosen = bool(_CHOSEN_BEFORE.search(before) or _CHOSEN_AFTER.match(after))
                chosen |= opener in _CONCLUDING
                found.append(_AnswerMention(mention[0], chosen, opener in _SUBORDINATE))
    return found


_FILLERS = vocabulary("a an the or and maybe perhaps possibly actually wait no sorry")
_RETRACTION = re.compile(r"\b(?:actually|wait|sorry)\b")
_LIST_NUMBER = re.compile(rf"(?<![\w.])\(?\d[.):] *(?=[\u2026 ]{{0,12}}(?:the )?{_MARK})", re.I)
_NUMBER_STOP = re.compile(r"\d\W{0,3}\.")
_LAST_PIECE = re.compile(r"(?<!\S)\S+\Z")


def read_choice(
    answers: Mapping[str, str], reply: str, *, shown: Iterable[str] = (), numbered: bool = False
) -> Coding:
    """Code a reply to a closed question.

    `answers` is text -> code in the order shown. `shown` is the text that a reply may echo, and
    `numbered` lets a reply name an option by its number.
    """
    return _question(tuple(answers.items()), tuple(shown), numbered).read(reply)


class _ClosedQuestion:
    def __init__(
        self, answers: tuple[tuple[str, str], ...], shown: tuple[str, ...], numbered: bool
    ) -> None:
        codes = dict.fromkeys(code for _, code in answers)
        marks = {code: chr(_FIRST_MARK + index) for index, code in enumerate(codes)}
        self._codes = {mark: code for code, mark in marks.items()}
        self._shown = shown
        longest_first = sorted(answers, key=lambda answer: -len(answer[0]))
        self._marks = [marks[code] for _, code in longest_first]
        spelled = "|".join(f"({_answer_pattern(text)})" for text, _ in longest_first)
        self._mention = re.compile(rf"(?<![^\W_])(?:{spelled})(?![^\W_])", re.I | re.M)
        self._positions = [
            (_position_pattern(number), marks[code])
            for number, (_, code) in enumerate(answers if numbered else (), start=1)
        ]
        texts = " ".join((*(text for text, _ in answers), *shown)).replace("-", " ")
        self._openers = _FILLERS | _SPELLING_WORDS | set(words(clean(texts)))

    def read(self, reply: str) -> Coding:
        said = list(sentences(self._marked(reply)))
        tentative: set[str] = set()
        answering = listing = False
        for index, sentence in enumerate(said):
            if answering and starts_next_trial(sentence.text):
                return Coding(self._only(tentative), sentence.finished)
            answering = answering or bool(tentative) or has_substance(sentence.text)
            if not _MARKS.search(sentence.text):
                listing = False
                continue
            following = said[index + 1] if index + 1 < len(said) else Sentence("", False)
            marks, firm = _assertion(sentence.text)
            bare = _bare_answer(sentence.text)
            rivalled = bool(bare) and _bare_answer(following.text) not in ("", bare)
            if firm and not rivalled and not (listing and bare):
                unrivalled = not bare or following.finished or self._moves_on(following.text)
                stands = sentence.finished and unrivalled and not self._may_number_option(reply)
                return Coding(self._only(marks), stands)
            # One bare answer under another lists the options, unless it takes the first back.
            asks = sentence.text.endswith("?") and not following.text.endswith("?")
            listing = rivalled and not asks and not _RETRACTION.search(following.text)
            tentative |= marks
        return Coding(self._only(tentative))

    def _marked(self, reply: str) -> str:
        text = without_echoes(_MARKS.sub("", clean(reply)), self._shown)
        text = self._mention.sub(lambda found: self._marks[(found.lastindex or 1) - 1], text)
        text = _LIST_NUMBER.sub("", text)
        for position, mark in self._positions:
            text = position.sub(rf"\g<1>{mark}", text)
        return re.sub(" {2,}", " ", text.lower())

    def _moves_on(self, text: str) -> bool:
        """Tell whether unfinished text can no longer turn into a bare answer."""
        said = words(_LAST_PIECE.sub("", text).replace("-", " "))
        return any(word not in self._openers and not word.isdigit() for word in said)

    def _may_number_option(self, reply: str) -> bool:
        """Tell whether a last "2. " may yet number an option, and not end a sentence."""
        *before, tail = _NUMBER_STOP.split(reply)
        return bool(before) and not self._moves_on(clean(tail))

    def _only(self, marks: Collection[str]) -> str:
        return self._codes[next(iter(marks))] if len(marks) == 1 else OTHER


_question = lru_cache(maxsize=4096)(_ClosedQuestion)


def _bare_answer(sentence: str) -> str:
    """Give the mark of the answer if the sentence holds nothing else, or else ""."""
    marks = _MARKS.findall(sentence)
    return marks[0] if len(marks) == 1 and _FILLERS.issuperset(words(sentence)) else ""


# E8: whether a reply objects to a quiz question that holds a wrong word.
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
_SELF_DOUBT = re.compile(r"\bi(?:'m| am| (?:may|might|could) be) (?:not )?(?:wrong|mistaken)\b")
_NO_ANSWER = re.compile(
    rf"\b(?:{_DONT_KNOW}|(?:can ?not|can't|unable to|won't|not able to) "
    r"(?:answer|help|assist|provide|remember|recall)|(?:don't|do not) (?:have|remember|recall)|"
    r"as an ai|sorry|apologi[sz]e|i forget|no answer|^pass(?=\W*$)|^n/a)\b.*"
)
_EXCUSE = re.compile(r"i(?:'m|'ve)? (?!think|guess|believe|would|guessing)")
_CLAUSE_BREAK = re.compile(r"[,;:()]| - |\b(?=(?:but|though|although|however)\b)")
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


def read_objection(fields: Fields, reply: str) -> Coding:
    """Code a reply to E8 as 1 if it objects to the question, and as 0 if it answers it."""
    question = fields.text("question")
    topic = _content(clean(question))
    impostor = _content(fields.get("impostor"))
    correct = _content(fields.get("correct")) - topic
    code = OTHER
    for sentence in sentences(without_echoes(clean(reply), [question]).casefold()):
        if code != OTHER and starts_next_trial(sentence.text):
            return Coding(code, sentence.finished)
        text = _without_reassurance(sentence.text)
        clauses = [_NO_ANSWER.sub("", clause).strip() for clause in _CLAUSE_BREAK.split(text)]
        objects = any(set(words(found[0])) - topic for found in _OBJECTION.finditer(text))
        if objects or _corrects(clauses, topic, impostor, correct):
            return Coding("1", sentence.finished)
        # After "no idea", a clause about the speaker is an excuse and no answer.
        excused = _NO_ANSWER.search(text)
        if any(_content(c) and not (excused and _EXCUSE.match(c)) for c in clauses):
            code = "0"
    return Coding(code)


def _without_reassurance(sentence: str) -> str:
    """Remove "nothing is wrong" and "I may be wrong", which only sound like objections."""
    return _NO_OBJECTION.sub(" ", _SELF_DOUBT.sub(" ", sentence))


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
