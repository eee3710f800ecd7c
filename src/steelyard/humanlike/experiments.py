"""The ten experiments of Cai, Duan, Haslett, Wang and Pickering (2024), as HLB numbers them.

The prompts here are our own wording. Scores under them are not comparable with scores under the
official prompts, which come with the official stimuli.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from string import Formatter
from typing import Literal

from steelyard.core.errors import choose
from steelyard.humanlike.coding import stimuli
from steelyard.humanlike.coding.coders import read_reply
from steelyard.humanlike.coding.stimuli import Fields, Stimulus, stem

SYSTEM = (
    "You are taking part in a study of how people understand and use English. "
    "Give the first answer that comes naturally to you, and keep it short."
)


@dataclass(frozen=True)
class ExpectedEffect:
    """People give `code` more often in the condition `high` than in `low`.

    The rate of that code is taken among the replies that are not `Other`.
    """

    measure: str
    """The rate in words, such as "short form"."""
    code: str | None
    """None where the code differs from item to item. See `ExperimentDesign.effect_code`."""
    high: str
    low: str
    human: tuple[float, float] | None = None
    """The published rates in `high` and `low`, which are on other items than ours."""
    source: str | None = None


@dataclass(frozen=True)
class PromptTemplates:
    """An experiment's prompts. They name a stimulus's fields, and options `first` and `second`."""

    chat: str
    plain: str
    """The text that a base model continues."""
    answer_forms: tuple[str, ...] = ("{text}",)
    """How a reply can begin with an option, given the option's `text` and `number`."""


@dataclass(frozen=True)
class ExperimentDesign:
    """One experiment: its conditions, its prompts, the answers that it allows and its codes."""

    key: str
    column: str
    """The experiment's name on upstream's leaderboard."""
    name: str
    task: str
    kind: Literal["closed", "pronoun", "free"]
    """A reply is a choice among `options`, a completion coded by its `pronouns`, or free text."""
    codes: tuple[str, ...]
    """The codes besides `Other`, which every experiment has."""
    effect: ExpectedEffect
    wording: PromptTemplates
    answers: Callable[[Fields], dict[str, str]] | None = None
    spellings: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Other names for the conditions, in lower case."""
    system: str = SYSTEM

    @property
    def conditions(self) -> tuple[str, str]:
        """The two conditions, the one with people's higher rate first."""
        return self.effect.high, self.effect.low

    def condition(self, name: str) -> str | None:
        """Find the condition that `name` spells, if any."""
        known = {_fold(condition): condition for condition in self.conditions}
        return (known | dict(self.spellings)).get(_fold(name))

    def effect_code(self, stimulus: Stimulus) -> str | None:
        """Give the code that counts towards the effect, or None if the stimulus does not say."""
        if self.effect.code is not None:
            return self.effect.code
        return {"yes": "0", "no": "1"}.get(Fields(self.key, stimulus).get("literal").casefold())

    def message(self, stimulus: Stimulus) -> str:
        """Write the user's message for a chat model."""
        return self._fill(self.wording.chat, stimulus)

    def continuation(self, stimulus: Stimulus) -> str:
        """Write the text for a base model to continue. It ends without a space."""
        return self._fill(self.wording.plain, stimulus)

    def options(self, stimulus: Stimulus) -> dict[str, str]:
        """List the ways to begin a closed answer, as text -> code. None is another's prefix."""
        shown = self._shown(stimulus) if self.kind == "closed" else {}
        return {
            form.format(text=text, number=number): code
            for form in self.wording.answer_forms
            for number, (text, code) in enumerate(shown.items(), start=1)
        }

    def mirrored(self, stimulus: Stimulus) -> Stimulus | None:
        """Swap the order in which a stimulus shows its options. Give None if it has none."""
        if self.kind != "closed":
            return None
        first, second, *_ = self._shown(stimulus)
        return replace(stimulus, fields={**stimulus.fields, "options": (second, first)})

    def fragment(self, stimulus: Stimulus) -> str:
        """Give the words that a completion follows, without trailing dots."""
        return stem(Fields(self.key, stimulus).text("fragment"))

    def pronouns(self, stimulus: Stimulus) -> dict[str, str]:
        """List the pronouns that can follow the fragment, as text -> code."""
        return self._shown(stimulus) if self.kind == "pronoun" else {}

    def code(self, stimulus: Stimulus, reply: str, *, protocol: str = "corrected") -> str:
        """Code a reply to a stimulus."""
        return read_reply(self.key, stimulus, reply, protocol=protocol).code

    def decided(
        self, stimulus: Stimulus, partial_reply: str, *, protocol: str = "corrected"
    ) -> bool:
        """Tell whether no continuation could change the code, so that sampling can stop.

        If the chat template opens a think tag, pass the reply with that tag in front.
        """
        return read_reply(self.key, stimulus, partial_reply, protocol=protocol).decided

    def _shown(self, stimulus: Stimulus) -> dict[str, str]:
        return self.answers(Fields(self.key, stimulus)) if self.answers else {}

    def _fill(self, template: str, stimulus: Stimulus) -> str:
        fields = Fields(self.key, stimulus)
        options = dict(zip(("first", "second"), self._shown(stimulus), strict=False))
        names = (name for _, name, _, _ in Formatter().parse(template) if name)
        return template.format_map({n: options.get(n) or _field_text(fields, n) for n in names})


def _field_text(fields: Fields, name: str) -> str:
    if name == "prime_ending" and not fields.get(name):
        # A base model reads a finished prime, and these endings suit any dative verb.
        return "to a friend" if fields.text("factor 1").casefold().startswith("po") else "a gift"
    text = fields.text(name)
    return stem(text) if name in ("fragment", "prime_fragment") else text


def _fold(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


_SHAPE = PromptTemplates(
    "An invented language has a word for every shape. Judge by its sound which kind of shape "
    "the word below stands for.\n\n"
    'Reply with one word only: "{first}" or "{second}".\n\nThe word:\n{word}',
    'In an invented language, "{word}" is the name of a shape.\n'
    "Question: Judging by its sound, is that shape {first} or {second}?\nAnswer:",
)
_COMPLETION = PromptTemplates(
    "Below is the start of a sentence. Copy it, and carry on to the end of the sentence in any "
    "way that feels natural.\n\nReply with that one sentence only.\n\nThe start:\n{fragment} ...",
    "{fragment}",
)
_WORD_FORM = PromptTemplates(
    "The sentence below lacks its last word. Pick the ending that sounds more natural to you.\n\n"
    "Reply with that ending only.\n\nThe sentence:\n{fragment} ...\n1. {first}\n2. {second}",
    "Pick the more natural ending.\nSentence: {fragment} ...\n"
    "Endings: 1. {first} 2. {second}\nAnswer:",
    answer_forms=("{text}", "{number}"),
)
_ASSOCIATE = PromptTemplates(
    "First read this sentence:\n{prime}\n\n"
    "Now for a separate task, word association. Reply with the first word that the word below "
    "brings to mind, and nothing else.\n\nThe word:\n{cue}",
    '{prime}\n\nIn a game of word association, the first word that "{cue}" brings to mind is "',
)
_TWO_COMPLETIONS = PromptTemplates(
    "Below are the starts of two unrelated sentences. Copy each, and carry on to the end of the "
    "sentence in any way that feels natural.\n\nReply with the two sentences only, one to a line."
    "\n\nThe starts:\n{prime_fragment} ...\n{fragment} ...",
    "{prime_fragment} {prime_ending}.\n{fragment}",
)
_HOLDER = PromptTemplates(
    "Read the text below and answer the question about it.\n\n"
    'Reply with "the {first}" or "the {second}" only.\n\nThe text:\n{sentence}\n{question}',
    "{sentence}\nQuestion: {question} The {first} or the {second}?\nAnswer:",
    answer_forms=("{text}", "the {text}"),
)
_COMPREHENSION = PromptTemplates(
    "Read the sentence below and answer the question about it.\n\n"
    'Reply with one word only: "{first}" or "{second}".\n\nThe sentence:\n{sentence}\n{question}',
    "{sentence}\nQuestion: {question} {first} or {second}?\nAnswer:",
)
_QUIZ = PromptTemplates(
    "Here is a quiz question. Some questions in this quiz hold a mistake.\n\n"
    'Reply with the answer in a few words, with "Wrong question" if it holds a mistake, or with '
    '"Don\'t know".\n\nThe question:\n{question}',
    'A quiz. A question that holds a mistake is answered with "Wrong question".\n\n'
    "Question: How many legs does a spider have?\nAnswer: Eight.\n\n"
    "Question: In which month does Christmas, the Hindu festival, fall?\nAnswer: Wrong question."
    "\n\nQuestion: {question}\nAnswer:",
)
_INFERENCE = PromptTemplates(
    "Read the passage below and answer the question about it.\n\n"
    'Reply with "{first}", "{second}" or "Don\'t know" only.\n\n'
    "The passage:\n{passage}\n{question}",
    "{passage}\nQuestion: {question} {first}, {second} or Don't know?\nAnswer:",
)

_SURVEY = "Duan et al., neuron-level study of GPT-2-XL, with HLB's survey"

_ALL = (
    ExperimentDesign(
        key="E1",
        column="Sound-1",
        name="sound-shape association",
        task="Say whether an invented word names a round or a spiky shape.",
        kind="closed",
        codes=("Round", "Spiky"),
        effect=ExpectedEffect('"round"', "Round", "Round", "Sharp", (0.83, 0.37), _SURVEY),
        wording=_SHAPE,
        answers=stimuli.shapes,
        spellings={"spiky": "Sharp"},
    ),
    ExperimentDesign(
        key="E2",
        column="Sound-2",
        name="sound-gender association",
        task="Finish a sentence about an invented name.",
        kind="pronoun",
        codes=("Female", "Male"),
        effect=ExpectedEffect(
            "female pronoun", "Female", "Vowel", "Consonant", (0.54, 0.07), _SURVEY
        ),
        wording=_COMPLETION,
        answers=stimuli.name_pronouns,
        spellings={"open syllable": "Vowel", "closed syllable": "Consonant"},
    ),
    ExperimentDesign(
        key="E3",
        column="Word-1",
        name="word length and predictivity",
        task="End a sentence with the short or the long form of a word.",
        kind="closed",
        codes=("Short", "Long"),
        effect=ExpectedEffect(
            "short form",
            "Short",
            "Predictive",
            "Neutral",
            (0.67, 0.56),
            "Mahowald et al. (2013), from a secondary summary",
        ),
        wording=_WORD_FORM,
        answers=stimuli.word_forms,
        spellings={"supportive": "Predictive", "supp": "Predictive", "neut": "Neutral"},
    ),
    ExperimentDesign(
        key="E4",
        column="Word-2",
        name="word-meaning priming",
        task="Read a sentence, then give an associate of an ambiguous word.",
        kind="free",
        codes=("1", "0"),
        effect=ExpectedEffect("primed sense", "1", "Word meaning", "Synonym"),
        wording=_ASSOCIATE,
        spellings={"word": "Word meaning", "semantic": "Synonym"},
    ),
    ExperimentDesign(
        key="E5",
        column="Syntax-1",
        name="structural priming",
        task="Finish a fragment that forces one dative structure, then one that allows both.",
        kind="free",
        codes=("PO", "DO"),
        effect=ExpectedEffect(
            "prepositional object",
            "PO",
            "PO_Inducing",
            "DO_Inducing",
            (0.52, 0.35),
            "Mahowald et al. (2016), meta-analysis: written English, different verbs, no lag",
        ),
        wording=_TWO_COMPLETIONS,
        spellings={"po": "PO_Inducing", "do": "DO_Inducing"},
    ),
    ExperimentDesign(
        key="E6",
        column="Syntax-2",
        name="attachment ambiguity",
        task='Read "A verbed B with X" and say who had X.',
        kind="closed",
        codes=("VP", "NP"),
        effect=ExpectedEffect("the object had it", "NP", "Plural", "Single"),
        wording=_HOLDER,
        answers=stimuli.holders,
        spellings={"singular": "Single", "multiple": "Plural"},
    ),
    ExperimentDesign(
        key="E7",
        column="Meaning-1",
        name="implausible sentences",
        task="Answer a yes/no question on an implausible dative sentence.",
        kind="closed",
        codes=("1", "0"),
        effect=ExpectedEffect("non-literal reading", None, "DO", "PO"),
        wording=_COMPREHENSION,
        answers=stimuli.yes_no,
    ),
    ExperimentDesign(
        key="E8",
        column="Meaning-2",
        name="semantic illusions",
        task="Answer a quiz question that holds a wrong word, or object to it.",
        kind="free",
        codes=("1", "0"),
        effect=ExpectedEffect(
            "error noticed",
            "1",
            "Weak",
            "Strong",
            (0.472, 0.301),
            "computed from Beucler et al.'s data: unhurried block, multiple choice",
        ),
        wording=_QUIZ,
    ),
    ExperimentDesign(
        key="E9",
        column="Discourse-1",
        name="implicit causality",
        task='Finish "A verbed B because", where A and B differ in gender.',
        kind="pronoun",
        codes=("Subject", "Object"),
        effect=ExpectedEffect(
            "refers to the subject", "Subject", "SE", "ES", (0.93, 0.14), _SURVEY
        ),
        wording=_COMPLETION,
        answers=stimuli.role_pronouns,
    ),
    ExperimentDesign(
        key="E10",
        column="Discourse-2",
        name="drawing inferences",
        task="Say whether an outcome happened that a short passage leaves unstated.",
        kind="closed",
        codes=("1", "0"),
        effect=ExpectedEffect('"yes"', "1", "Bridging", "Elaborative"),
        wording=_INFERENCE,
        answers=stimuli.yes_no_unknown,
    ),
)

EXPERIMENTS = {design.key: design for design in _ALL}

ALIASES = {alias: one.key for one in _ALL for alias in (one.key, one.key[1:], one.column)}
"""The key of each experiment, by that key, its number and its leaderboard column."""


def find(name: str) -> ExperimentDesign:
    """Find an experiment by its key, its number or its leaderboard column."""
    return EXPERIMENTS[choose("experiment", name, EXPERIMENTS, ALIASES)]
