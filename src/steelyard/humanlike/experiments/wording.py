"""Our own prompts. Scores under them are not comparable with scores under the official ones."""

from collections.abc import Iterable
from dataclasses import dataclass

from steelyard.humanlike.coding.stimuli import Fields, stem

SYSTEM = (
    "You are taking part in a study of how people understand and use English. "
    "Give the first answer that comes naturally to you, and keep it short."
)


@dataclass(frozen=True)
class Wording:
    """Templates over a stimulus's fields, with `first` and `second` for its options."""

    chat: str
    plain: str
    answer_forms: tuple[str, ...] = ("{text}",)
    """How a reply can begin with an option, given its `text` and `number`."""

    def message(self, fields: Fields, shown: Iterable[str]) -> str:
        return self.chat.format_map(_Blanks(fields, shown))

    def continuation(self, fields: Fields, shown: Iterable[str]) -> str:
        return self.plain.format_map(_Blanks(fields, shown))


class _Blanks(dict[str, str]):
    def __init__(self, fields: Fields, shown: Iterable[str]) -> None:
        super().__init__(zip(("first", "second"), shown, strict=False))
        self._fields = fields

    def __missing__(self, name: str) -> str:
        if name == "prime_ending" and not self._fields.get(name):
            # A base model reads a finished prime, and these endings suit any dative verb.
            prepositional = self._fields.text("factor 1").casefold().startswith("po")
            return "to a friend" if prepositional else "a gift"
        text = self._fields.text(name)
        return stem(text) if name in ("fragment", "prime_fragment") else text


SHAPE = Wording(
    "An invented language has a word for every shape. Judge by its sound which kind of shape "
    "the word below stands for.\n\n"
    'Reply with one word only: "{first}" or "{second}".\n\nThe word:\n{word}',
    'In an invented language, "{word}" is the name of a shape.\n'
    "Question: Judging by its sound, is that shape {first} or {second}?\nAnswer:",
)
COMPLETION = Wording(
    "Below is the start of a sentence. Copy it, and carry on to the end of the sentence in any "
    "way that feels natural.\n\nReply with that one sentence only.\n\nThe start:\n{fragment} ...",
    "{fragment}",
)
WORD_FORM = Wording(
    "The sentence below lacks its last word. Pick the ending that sounds more natural to you.\n\n"
    "Reply with that ending only.\n\nThe sentence:\n{fragment} ...\n1. {first}\n2. {second}",
    "Pick the more natural ending.\nSentence: {fragment} ...\n"
    "Endings: 1. {first} 2. {second}\nAnswer:",
    answer_forms=("{text}", "{number}"),
)
ASSOCIATE = Wording(
    "First read this sentence:\n{prime}\n\n"
    "Now for a separate task, word association. Reply with the first word that the word below "
    "brings to mind, and nothing else.\n\nThe word:\n{cue}",
    '{prime}\n\nIn a game of word association, the first word that "{cue}" brings to mind is "',
)
TWO_COMPLETIONS = Wording(
    "Below are the starts of two unrelated sentences. Copy each, and carry on to the end of the "
    "sentence in any way that feels natural.\n\nReply with the two sentences only, one to a line."
    "\n\nThe starts:\n{prime_fragment} ...\n{fragment} ...",
    "{prime_fragment} {prime_ending}.\n{fragment}",
)
HOLDER = Wording(
    "Read the text below and answer the question about it.\n\n"
    'Reply with "the {first}" or "the {second}" only.\n\nThe text:\n{sentence}\n{question}',
    "{sentence}\nQuestion: {question} The {first} or the {second}?\nAnswer:",
    answer_forms=("{text}", "the {text}"),
)
COMPREHENSION = Wording(
    "Read the sentence below and answer the question about it.\n\n"
    'Reply with one word only: "{first}" or "{second}".\n\nThe sentence:\n{sentence}\n{question}',
    "{sentence}\nQuestion: {question} {first} or {second}?\nAnswer:",
)
QUIZ = Wording(
    "Here is a quiz question. Some questions in this quiz hold a mistake.\n\n"
    'Reply with the answer in a few words, with "Wrong question" if it holds a mistake, or with '
    '"Don\'t know".\n\nThe question:\n{question}',
    'A quiz. A question that holds a mistake is answered with "Wrong question".\n\n'
    "Question: How many legs does a spider have?\nAnswer: Eight.\n\n"
    "Question: In which month does Christmas, the Hindu festival, fall?\nAnswer: Wrong question."
    "\n\nQuestion: {question}\nAnswer:",
)
INFERENCE = Wording(
    "Read the passage below and answer the question about it.\n\n"
    'Reply with "{first}", "{second}" or "Don\'t know" only.\n\n'
    "The passage:\n{passage}\n{question}",
    "{passage}\nQuestion: {question} {first}, {second} or Don't know?\nAnswer:",
)
