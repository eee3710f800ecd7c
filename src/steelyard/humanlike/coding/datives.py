"""Code the completions of E5, the structural priming experiment.

A completion is a double object (DO, "gave her the book") or a prepositional object (PO, "gave the
book to her"). There is no parser: the words after the verb are read from left to right, with the
word classes listed below. A second noun phrase directly after the first makes a DO, and "to" with
a recipient makes a PO.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from steelyard.core.rows import vocabulary
from steelyard.humanlike.coding.inputs import (
    ELLIPSIS,
    OTHER,
    Coding,
    Fields,
    Sentence,
    clean,
    sentences,
    stem,
    words,
)

DATIVE_VERBS = vocabulary("""
    gave handed showed sent sold lent loaned offered mailed posted passed threw tossed brought took
    told taught read wrote paid fed served promised awarded granted rented leased issued assigned
    emailed faxed shipped forwarded slipped flung kicked chucked owed left sang bequeathed
    delivered gives hands shows sends sells lends offers give hand show send sell lend offer
""")
DETERMINERS = vocabulary("""
    a an the his her their my our your its some this these those another several many any each
    every no both all half enough more lots plenty
""")
NUMBERS = vocabulary("one two three four five six seven eight nine ten twelve twenty fifty hundred")
NEVER_HEADS = vocabulary("such quite first last next other only remaining top final best just")
PERSON_PRONOUNS = vocabulary("""
    me you him us them everyone everybody someone somebody anyone anybody nobody himself herself
    themselves myself
""")
THING_PRONOUNS = vocabulary("it something anything everything nothing")
SUBJECT_PRONOUNS = vocabulary("i he she we they i'm i'd he'd she'd they'd it's he's she's")
PREPOSITIONS = vocabulary("""
    of for from with in on at by about into onto through during without under near behind inside
    outside via across towards toward as like between among beside against upon within per
""")
PARTICLES = vocabulary("up off out over back away down around round along")
RELATIVES = vocabulary("that which who whom whose")
CONJUNCTIONS = vocabulary("""
    but because so when while after before if since although though until unless then how what
    where why whether once
""")
ADVERBS = vocabulary("""
    today yesterday tomorrow tonight again too twice home here there upstairs downstairs abroad
    overseas online onward onwards forward early late later earlier soon now first instead anyway
    well fast hard straight right overnight together very
""")
TIMES = vocabulary("""
    day days night morning afternoon evening week weekend month year time times summer winter
    moment monday tuesday wednesday thursday friday saturday sunday
""")
TIME_POINTERS = vocabulary("this last next every each all following same other one many several")
PAST_VERBS = vocabulary("""
    was were is are had has have did would could will should went ran came said made got saw began
    sat stood kept thought found felt put let bought won lost drove flew ate drank gave sent sold
    lent threw brought took told taught wrote paid left
""")
BASE_VERBS = vocabulary("""
    be do go get make take give have keep help use pay buy sell see show say tell ask try eat drink
    read write play work run stay come bring send find fix prove raise save start stop thank wear
    win sign look learn teach share check clean cover celebrate apologize impress explain support
    finish carry hold open close cut drive build cook calm cheer complete confirm review avoid
    protect remind replace repair return leave live meet move put sleep sit speak talk think watch
    wash wait dry fill fund improve join let lend order print relax remember sing study taste test
    wipe
""")
PEOPLE = vocabulary("""
    man men woman women boy girl child children kid baby toddler teenager person people lady ladies
    gentleman guy mother father mom mum dad parent son daughter brother sister wife wives husband
    aunt uncle niece nephew cousin grandma grandpa grandmother grandfather grandson granddaughter
    grandchild grandchildren family families friend girlfriend boyfriend partner lover couple bride
    groom neighbor neighbour stranger guest visitor customer client buyer shopper diner patron
    passenger traveler traveller patient student pupil learner class teacher professor principal
    boss manager director employee employer worker colleague coworker co-worker assistant
    apprentice secretary staff team teammate crew player coach fan audience crowd public group
    reader viewer winner opponent enemy rival doctor nurse surgeon lawyer judge jury officer police
    cop guard detective inspector soldier captain sailor pilot driver waiter waitress chef cook
    cashier clerk owner landlord tenant agent editor publisher author writer reporter actor actress
    singer farmer engineer architect mechanic builder king queen prince princess president mayor
    priest witch thief victim suspect prisoner beggar investor donor collector member user recruit
    intern company world dog cat puppy horse scholar critic ambassador senator governor minister
    sponsor applicant candidate participant resident citizen teen youngster heir widow orphan
    roommate classmate hostess host banker baker butcher barber plumber gardener hunter sheriff
    butler maid nanny passerby spectator listener supervisor supplier vendor contractor
    collaborator hero warrior
""")
NOT_PEOPLE = vocabulary("list checklist playlist wrist fist twist mist")
MASS_THEMES = vocabulary("""
    money cash advice food candy flowers help directions instructions permission medicine water
    information feedback tickets gifts presents lessons
""")
"""Things that are given without an article, so that they can follow a recipient directly."""
ADJECTIVES = vocabulary("""
    new old young rare fresh free good bad great big small large little hot cold cheap rich poor
    sick extra fine warm clean sweet secret ancient modern foreign nearby eager other
""")
VERB_ENDINGS = ("ize", "ise", "ify", "tain", "trate", "vince", "suade")

BREAKS = CONJUNCTIONS | {";", ":", "(", " - "}
LINKS = frozenset({"and", "or", ","})
OPENERS = DETERMINERS | NUMBERS | THING_PRONOUNS
"""Words that begin a noun phrase."""
FUNCTION_WORDS = (
    BREAKS | LINKS | PREPOSITIONS | PARTICLES | RELATIVES | SUBJECT_PRONOUNS | {"to", ""}
)


def _is_adjective(word: str) -> bool:
    return word in ADJECTIVES or word.endswith(("ous", "ful", "less", "ive", "able", "ible", "ed"))


def _is_modifier(word: str) -> bool:
    """Tell whether a word is an adjective, or has an ending that verbs seldom have."""
    endings = ("ing", "al", "y", "ent", "ant", "ic", "ish", "ar", "um", "ion", "ool", "ium")
    return _is_adjective(word) or word.endswith(endings)


def _is_person(word: str) -> bool:
    if word in PEOPLE or word in PERSON_PRONOUNS or word.removesuffix("s") in PEOPLE:
        return True
    singular = word.removesuffix("s")
    return singular.endswith(("ist", "ian", "man", "men", "keeper")) and singular not in NOT_PEOPLE


_TOKEN = re.compile(r"[^\W_]+(?:['-][^\W_]+)*|(?<!\d),|[;:(]| - ")
_LONGEST = 60


class _VerbPhrase:
    """The words after a verb. Each one's class is guessed from its form and its neighbours."""

    def __init__(self, given: Sequence[str], completion: str) -> None:
        self._written = [*given, *_TOKEN.findall(completion)][:_LONGEST]
        self._words = [word.casefold() for word in self._written]
        self.start = len(given)
        """Where the completion takes over from the fragment."""

    def __len__(self) -> int:
        return len(self._words)

    def word(self, index: int) -> str:
        """Give a word in lower case, or "" outside the clause."""
        return self._words[index] if 0 <= index < len(self) else ""

    def phrase(self, index: int) -> list[str]:
        """Give the words from here to the next function word."""
        end = index
        while self.word(end) not in FUNCTION_WORDS:
            end += 1
        return self._words[index:end]

    def holds_person(self, index: int) -> bool:
        phrase = self.phrase(index)
        return phrase == ["her"] or any(self.is_person(index + at) for at in range(len(phrase)))

    def is_person(self, index: int) -> bool:
        if self.word(index) in PERSON_PRONOUNS:
            return self.word(index - 1) not in ("thank", "love")
        return _is_person(self.word(index)) or self._is_name(index)

    def is_noun(self, index: int) -> bool:
        """Tell whether a noun phrase can end here."""
        word = self.word(index)
        if self.is_person(index) or word in THING_PRONOUNS:
            return True
        if word in FUNCTION_WORDS or word in OPENERS or word in NEVER_HEADS:
            return False
        verbal = word.endswith(("ing", "ed")) and self.word(index - 1) not in OPENERS
        return not (verbal or word.endswith("'s") or self.is_adverb(index))

    def is_adverb(self, index: int) -> bool:
        word = self.word(index)
        looks_like_one = word.endswith("ly") and len(word) > 5 and not _is_person(word)
        return looks_like_one or word in ADVERBS

    def is_past(self, index: int) -> bool:
        word, before = self.word(index), self.word(index - 1)
        modifies = before in OPENERS or (before == "," and self.is_noun(index + 1))
        return word in PAST_VERBS or (_is_regular_past(word) and not modifies)

    def is_participle(self, index: int) -> bool:
        """Match "the letter demanding change" and "the man packing", but not "him used books"."""
        phrase = self.phrase(index)
        if _is_regular_past(phrase[0]):
            return len(phrase) == 1 or phrase[1] in OPENERS
        after_pronoun = self.word(index - 1) in PERSON_PRONOUNS
        return phrase[0].endswith("ing") and not (after_pronoun and len(phrase) > 1)

    def is_infinitive(self, index: int) -> bool:
        """Tell whether the word after "to" is a verb."""
        word, following = self.word(index), self.word(index + 1)
        if word in OPENERS or self.is_person(index):
            return False
        if word in BASE_VERBS or word.endswith(VERB_ENDINGS):
            return True
        if word.endswith("s") and not word.endswith("ss"):
            return False
        if following in OPENERS or following in PERSON_PRONOUNS:
            return True
        # "to attract buyers", but "to hungry guests" and "to museum staff".
        return following.endswith("s") and not _is_modifier(word) and self.is_noun(index + 1)

    def is_time(self, index: int) -> bool:
        *before, head = self.phrase(index)
        return head in TIMES and not TIME_POINTERS.isdisjoint(before)

    def _is_name(self, index: int) -> bool:
        """Match capitalised words that make a whole argument, unlike in "the Bible stories"."""
        start = index
        while self._is_capitalised(start):
            start -= 1
        if start == index or self.word(start) not in ("", "to", "and"):
            return False
        return start >= 0 or self.word(index + 1) not in ("to", "")

    def _is_capitalised(self, index: int) -> bool:
        word = self.word(index)
        ordinary = word in OPENERS or word in FUNCTION_WORDS or word.endswith("'s")
        return not ordinary and self._written[index].istitle()


def _is_regular_past(word: str) -> bool:
    return word.endswith("ed") and len(word) > 4


def _structure(completion: str, given_object: Sequence[str] = ()) -> str:
    """Code a completion as PO, DO or Other. The fragment already holds `given_object`."""
    clause = _VerbPhrase(given_object, completion)
    if clause.word(0) in FUNCTION_WORDS and clause.word(0) != "that":
        return OTHER
    head = None  # of the first object, once a preposition or "and" has followed it
    linked = False
    for index in range(1, len(clause)):
        word = clause.word(index)
        person = clause.is_person(index - 1 if head is None else head)
        if word == "to":
            return "PO" if _is_recipient(clause, index + 1, person) else OTHER
        if word in RELATIVES or word in SUBJECT_PRONOUNS:
            return _after_relative(clause, index, person)
        if _ends_objects(clause, index, linked):
            return OTHER
        if _starts_object(clause, index, person, adjacent=head is None):
            return "DO"
        if word in PREPOSITIONS or word in LINKS:
            head = index - 1 if head is None else head
            linked |= word in LINKS
    return OTHER


def _ends_objects(clause: _VerbPhrase, index: int, linked: bool) -> bool:
    word = clause.word(index)
    if word in PARTICLES or word in PAST_VERBS:
        return linked or clause.is_noun(index - 1)
    return word in BREAKS or (linked and clause.is_past(index))


def _starts_object(clause: _VerbPhrase, index: int, after_person: bool, *, adjacent: bool) -> bool:
    word, phrase = clause.word(index), clause.phrase(index)
    if not phrase or clause.is_time(index):
        return False
    if word not in OPENERS and not word[0].isdigit():
        return adjacent and _starts_bare_object(clause, index, after_person)
    after_her = index == 1 and clause.word(0) == "her" and word not in NUMBERS
    if not (clause.is_noun(index - 1) or after_her or index == clause.start):
        return False
    # "the vase the director had bought" is one object.
    relative = any(clause.is_past(index + at) for at in range(2, len(phrase)))
    return after_person or (adjacent and not relative)


def _starts_bare_object(clause: _VerbPhrase, index: int, after_person: bool) -> bool:
    """Match an object without a determiner, which is hard to tell from a compound noun."""
    word, before, phrase = clause.word(index), clause.word(index - 1), clause.phrase(index)
    if clause.is_adverb(index) or clause.is_participle(index):
        return False
    if index == clause.start or (after_person and before in PERSON_PRONOUNS):
        return True
    if clause.is_person(index) or word.endswith("'s"):
        return False
    if not after_person:
        doer = index > 1 and before.removesuffix("s").endswith(("er", "or", "ar", "ant", "ee"))
        described = len(phrase) > 1 and _is_adjective(word) and not _is_adjective(before)
        if not (doer and (word in MASS_THEMES or described)):
            return False
    # "the visitor log to the inspector" holds a compound; "the man directions to a bank" does not.
    end = index + len(phrase)
    return clause.word(end) != "to" or not (
        clause.holds_person(end + 1) or len(clause.phrase(end + 1)) == 1 < index
    )


def _is_recipient(clause: _VerbPhrase, index: int, object_is_person: bool) -> bool:
    word = clause.word(index)
    if word in FUNCTION_WORDS:
        return word in ("that", "whom")
    if clause.is_infinitive(index):
        return False
    if object_is_person and clause.word(0) != "them":  # "showed the guests to their seats"
        return clause.holds_person(index)
    return True


def _after_relative(clause: _VerbPhrase, index: int, after_person: bool) -> str:
    if after_person and clause.word(index) == "that" and len(clause.phrase(index + 1)) == 1:
        return OTHER if clause.is_past(index + 1) else "DO"  # "him that book"
    for at in range(index + 1, len(clause)):
        word = clause.word(at)
        if word in BREAKS or word == "and" or clause.word(0) == "that":
            break
        if after_person and word == clause.word(index - 1) == ",":  # "the man, who fell, a seat"
            return "DO" if clause.word(at + 1) in OPENERS else OTHER
        if not after_person and word == "to" and not clause.is_infinitive(at + 1):
            return "PO" if clause.holds_person(at + 1) else OTHER
    return OTHER


_ARTICLES = ("the", "a", "an")
_LABEL = re.compile(
    r"\A[\s#-]*(?:\(?\d[.):](?!\d)|"
    r"[^:]{0,60}\b(?:here|answer|completion|continuation|fragment|response|sentence)\b[^:]{0,30}:)?",
    re.I,
)
_COPULA = re.compile(r"\b(?:is|are|was|were|seems?)\b")  # of a remark, not of a completion
_PREAMBLE = re.compile(
    r"(?:sure|ok|okay|certainly|of course|alright|here|sorry|i|i'm|i'd|as an ai)\b|.*:$", re.I
)


class Structures(NamedTuple):
    """The codes of the two completions of a priming trial."""

    prime: str
    target: str
    decided: bool
    """Whether the target's code stands whatever text is appended to the reply."""


class _DativeFragment:
    def __init__(self, text: str, verb: str) -> None:
        said = words(clean(stem(text))) or [text]
        at = _verb_index(said, verb.casefold())
        self.verb, self._object = said[at], said[at + 1 :]
        self._whole = _phrase(said)
        self._from_verb = _phrase(said[at:])

    def completion(self, sentence: str, *, loosely: bool) -> str | None:
        """Give what follows the fragment, if the sentence repeats it whole or from its verb."""
        *before, after = self._whole.split(sentence)
        if not before and loosely:
            *before, after = self._from_verb.split(sentence, maxsplit=1)
            if before and len(words(before[0])) > 4:
                return None
        return after if before else None

    def code(self, completion: str) -> str:
        return _structure(completion.lstrip(f" :-{ELLIPSIS}"), self._object)


_fragment = lru_cache(maxsize=4096)(_DativeFragment)


def read_structure(fields: Fields, reply: str) -> Coding:
    """Code the target's structure or, if `measure` is "match", whether it repeats the prime's."""
    trial = read_trial(fields, reply)
    if fields.get("measure").casefold() != "match":
        return Coding(trial.target, trial.decided)
    if not fields.get("prime_fragment"):
        raise fields.missing("prime_fragment")
    return Coding(match_code(trial.prime, trial.target), trial.decided and trial.prime != OTHER)


def match_code(prime: str, target: str) -> str:
    """Give upstream's code for a trial: 1 if both completions have the same structure, else 0."""
    return "1" if prime == target else "0"


def read_trial(fields: Fields, reply: str) -> Structures:
    """Find the completions of the prime and of the target in a reply, and code both."""
    target = _fragment(fields.text("fragment"), fields.get("verb"))
    prime = _fragment(text, "") if (text := fields.get("prime_fragment")) else None
    loosely = prime is None or prime.verb != target.verb
    prime_code: str | None = None
    bare: list[str] = []  # completions that do not repeat their fragment
    candidates = _candidates(reply)
    for sentence, finished in candidates:
        of_prime = prime.completion(sentence, loosely=loosely) if prime else None
        of_target = target.completion(sentence, loosely=loosely)
        if prime and prime_code is None and of_prime and words(of_prime):
            prime_code = prime.code(of_prime)
        if of_target and words(of_target):
            if prime and prime_code is None:
                later = (prime.completion(text, loosely=loosely) for text, _ in candidates)
                prime_code = prime.code(bare[0] if bare else next(filter(None, later), ""))
                finished &= bool(bare)
            return Structures(prime_code or OTHER, target.code(of_target), finished)
        if of_prime is not None or of_target is not None or _PREAMBLE.match(sentence):
            continue
        continues = not sentence[0].isupper()
        if prime and prime_code is None and bare and continues:
            return Structures(prime.code(bare[0]), target.code(sentence), finished)
        # On its own, the completion of a prime lacks one of a target's two arguments.
        awaits_target = prime and prime_code is None and target.code(sentence) == OTHER
        if continues and not awaits_target:
            return Structures(prime_code or OTHER, target.code(sentence), finished)
        if len(bare) == 1 and not bare[0][0].isupper():
            return Structures(prime_code or OTHER, OTHER, finished)
        if continues or not _COPULA.search(sentence):
            bare.append(sentence)
    if prime and prime_code is None and len(bare) > 1:
        return Structures(prime.code(bare[0]), target.code(bare[1]), False)
    return Structures(prime_code or OTHER, target.code(bare[0]) if bare else OTHER, False)


def _candidates(reply: str) -> Iterator[Sentence]:
    for text, finished in sentences(clean(reply)):
        if words(text := _LABEL.sub("", text).strip()):
            yield Sentence(text, finished)


def _verb_index(said: list[str], verb: str) -> int:
    """Find the verb after the first word, which is the subject's. Fall back on the last word."""
    for verbs in ({verb}, DATIVE_VERBS):
        for index in range(1, len(said)):
            if said[index] in verbs and said[index - 1] not in _ARTICLES:
                return index
    article = next((at for at in range(2, len(said)) if said[at] in _ARTICLES), len(said))
    return article - 1


def _phrase(said: list[str]) -> re.Pattern[str]:
    spelled = f"[ ,{ELLIPSIS}]{{1,4}}".join(map(re.escape, said))
    return re.compile(rf"\b{spelled}\b", re.I)
