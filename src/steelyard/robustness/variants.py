"""The variants of a question: its wordings, the orders of its options and its random seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from string import Formatter
from typing import Any

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path, file_hash, is_folder, read_json
from steelyard.robustness.answers.labels import LABELS, LETTERS, LabelStyle
from steelyard.robustness.data import TEMPLATES, find_pinned
from steelyard.robustness.options import DESIGNS, SEEDS
from steelyard.robustness.questions import Question, QuestionSet
from steelyard.robustness.wordings import starter_templates

MAX_MB = 4
MAX_PROMPTS = 1000
OPTIONS_FORMAT = "\n{letter}: {option}"

_LISTED, _OTHER_TASKS = "prompt_robustness", ("option_order_robustness", "non_greedy_robustness")
_KEYS = ("prompt", "options_format", "system", "reply")
_REMARKS = ("name", "id", "title", "description", "note", "notes", "comment", "author", "version")
_PROMPT_FIELDS = ("question", "options", "category")
_OPTION_FIELDS = ("option", "letter", "lower_case_letter", "numeral", "roman_numeral")
_REPLY_FORMS = {
    "\\boxed": "$\\boxed{{{answer}}}$",
    "best answer is": "The best answer is {answer}",
    "answer is": "The answer is {answer}",
}
_LABELS = [
    {"letter": letter, "lower_case_letter": letter.lower(), "numeral": n, "roman_numeral": roman}
    for letter, n, roman in zip_longest(LETTERS, LABELS["numeral"], LABELS["roman"])
]


@dataclass(frozen=True)
class Template:
    """One wording of a question."""

    prompt: str
    options_format: str = ""
    """How each option is listed. It is empty for mathematics."""
    system: str | None = None
    """The system message. Its one field is `{category}`."""
    reply: str | None = None
    """How a shot states its `{answer}`. By default, in the form that the prompt asks for."""

    @property
    def labels(self) -> LabelStyle:
        """The style in which this template labels the options."""
        if "letter}" in self.options_format:
            return "letter"
        return "roman" if "{roman_numeral}" in self.options_format else "numeral"

    def render(self, question: str, options: Sequence[str], category: str) -> str:
        """Write the prompt for a question."""
        listed = _listed(self.options_format, tuple(options))
        return self.prompt.format(question=question, options=listed, category=category)

    def render_reply(self, question: Question) -> str:
        """Write the right reply to a question, after its working, for use as a shot."""
        answer = question.gold
        if question.options:
            labels = _LABELS[LETTERS.index(answer)]
            answer = next(
                text for name, text in labels.items() if f"{{{name}}}" in self.options_format
            )
        asked = (form for cue, form in _REPLY_FORMS.items() if cue in self.prompt.casefold())
        statement = (self.reply or next(asked, "{answer}")).format(answer=answer)
        return "\n".join(filter(str.strip, f"{question.working}\n{statement}".splitlines()))

    def render_system(self, category: str) -> str | None:
        """Write the system message, if the template has one."""
        if not self.system:
            return None
        try:
            _fields(self.system, ["category"], "The system message")
        except SteelyardError:  # its braces are not doubled, so they stand for themselves
            return self.system.replace("{category}", category)
        return self.system.format(category=category)


@dataclass(frozen=True)
class Templates:
    """The templates of one dataset, by task."""

    source: str
    """`official`, `starter` or the user's path."""
    prompt: tuple[Template, ...]
    choice_order: Template
    non_greedy: Template


@dataclass(frozen=True)
class Variant:
    """One way of asking a question that should not change its answer."""

    task: str
    label: str
    """The prompt's number, the slot's letter, the random seed or the paraphrase's number."""
    template: Template

    def is_padding(self, question: Question) -> bool:
        """Tell whether the question lacks this slot or paraphrase, and so is asked as written."""
        if self.task == "paraphrase":
            return int(self.label) > len(question.paraphrases)
        return self.task == "choice_order" and LETTERS.index(self.label) >= len(question.options)

    def exchange(self, question: Question) -> dict[str, str]:
        """Map each of the two letters whose options change places to the other."""
        if self.task != "choice_order" or self.is_padding(question):
            return {}
        return {self.label: question.gold, question.gold: self.label}

    def as_shown(self, letter: str, question: Question) -> str:
        """Give the letter under which this variant shows one of the question's options."""
        return next((at for at, own in self.exchange(question).items() if own == letter), letter)

    def options(self, question: Question) -> list[str]:
        """List the options in the order in which they are shown."""
        options = list(question.options)
        for here, there in self.exchange(question).items():
            options[LETTERS.index(here)] = question.options[LETTERS.index(there)]
        return options

    def prompt(self, question: Question) -> str:
        """Write the prompt that asks the question in this way."""
        is_reworded = self.task == "paraphrase" and not self.is_padding(question)
        text = question.wordings[int(self.label)] if is_reworded else question.text
        return self.template.render(text, self.options(question), question.category)


def variants_of(
    questions: QuestionSet, templates: Templates, tasks: Sequence[str]
) -> tuple[Variant, ...]:
    """List the variants of the chosen tasks. Every question of a dataset has the same ones."""
    most = max(len(question.options) for question in questions.questions)
    slots = questions.design.slots or most
    wordings = max(len(question.wordings) for question in questions.questions)
    reworded = range(wordings if wordings > 1 else 0)
    every = (
        *(Variant("prompt", str(n), template) for n, template in enumerate(templates.prompt)),
        *(Variant("choice_order", slot, templates.choice_order) for slot in LETTERS[:slots]),
        *(Variant("non_greedy", str(seed), templates.non_greedy) for seed in SEEDS),
        *(Variant("paraphrase", str(n), templates.non_greedy) for n in reworded),
    )
    if any(len(LABELS[variant.template.labels]) < most for variant in every):
        raise SteelyardError(f"Roman numerals label 10 options at most, and a question has {most}.")
    return tuple(variant for variant in every if variant.task in tasks)


def load_templates(dataset: str, source: StrPath, near: Path | None = None) -> Templates:
    """Read official, starter or a user's templates. The official ones may also lie in `near`."""
    design = DESIGNS[dataset]
    if source == "starter":
        return _parse(starter_templates(design.templates), "starter", dataset)
    pinned = TEMPLATES.get(design.templates)
    if source == "official":
        if pinned is None:
            raise SteelyardError("SCORE has no templates for free text. Use starter or your own.")
        return _parse(read_json(find_pinned(pinned, near), limit_mb=MAX_MB), "official", dataset)
    path = as_path(source)
    if is_folder(path):
        names = [f"{dataset}.json", f"{dataset}/prompt_templates.json"]
        # Free text may be asked with the templates of the other questions that have no options.
        names.append("/".join(Path(pinned.name).parts[-2:]) if pinned else "custom_math.json")
        found = next((path / name for name in names if (path / name).is_file()), None)
        if found is None:
            raise SteelyardError(f"{path} has no templates for {dataset}, such as {names[0]}.")
        path = found
    elif not path.exists():
        raise SteelyardError(
            f"There is no file or folder {str(source)!r}. "
            "The templates are official, starter or a path."
        )
    record = read_json(path, limit_mb=MAX_MB)
    is_official = pinned is not None and file_hash(path) == pinned.sha256
    return _parse(record, "official" if is_official else str(path), dataset)


@lru_cache(maxsize=64)
def _listed(options_format: str, options: tuple[str, ...]) -> str:
    """List the options. It is cached, since most variants of a question list them alike."""
    pairs = zip(options, _LABELS, strict=False)
    return "".join(options_format.format(option=option, **labels) for option, labels in pairs)


def _parse(record: Any, source: str, dataset: str) -> Templates:
    record = {_LISTED: record} if isinstance(record, list) else record
    listed = record.get(_LISTED) if isinstance(record, dict) else None
    if not isinstance(listed, list) or not 1 <= len(listed) <= MAX_PROMPTS:
        raise SteelyardError(
            f"{source} should hold a list of 1 to {MAX_PROMPTS:,} templates, "
            "alone or under the key 'prompt_robustness'."
        )
    _check_keys(record, (_LISTED, *_OTHER_TASKS, "system"), source)
    system = record.get("system")
    prompts = tuple(
        _template(entry, system, f"{source}, prompt {index}", dataset)
        for index, entry in enumerate(listed)
    )
    choice_order, non_greedy = (
        _template(record[key], system, f"{source}, {key}", dataset) if key in record else prompts[0]
        for key in _OTHER_TASKS
    )
    return Templates(source, prompts, choice_order, non_greedy)


def _check_keys(record: Mapping[str, Any], known: Sequence[str], where: str) -> None:
    if unknown := [key for key in record if key not in (*known, *_REMARKS)]:
        raise SteelyardError(
            f"{where} has the key {quote(unknown[0])}, which would not be used. "
            f"The keys are {', '.join(known)}."
        )


def _template(entry: Any, system: Any, where: str, dataset: str) -> Template:
    """Check and read one template. `system` is the file's message, which a template may replace."""
    entry = entry if isinstance(entry, dict) else {"prompt": entry}
    _check_keys(entry, _KEYS, where)
    if not isinstance(system := entry.get("system", system), str | None):
        raise SteelyardError(f"{where}: 'system' should be text, not {quote(system)}.")
    if system and ("{question}" in system or "{options}" in system):
        raise SteelyardError(f"{where}: {{question}} and {{options}} go in 'prompt', not 'system'.")
    prompt, options_format = entry.get("prompt"), entry.get("options_format", OPTIONS_FORMAT)
    used = _fields(prompt, _PROMPT_FIELDS, f"{where}, 'prompt'")
    has_options = DESIGNS[dataset].has_options
    if "question" not in used:
        raise SteelyardError(f"{where} has no {{question}}.")
    if ("options" in used) != has_options:
        raise SteelyardError(
            f"{where} has {'no ' * has_options}{{options}}, so it does not fit {dataset}. Choose "
            "other questions with --dataset, or give a folder with a file for each dataset."
        )
    reply = entry.get("reply")
    if reply is not None and not _fields(reply, ["answer"], f"{where}, 'reply'"):
        raise SteelyardError(f"{where}: 'reply' has no {{answer}}.")
    if not has_options:
        return Template(prompt, system=system, reply=reply)
    shown = _fields(options_format, _OPTION_FIELDS, f"{where}, 'options_format'")
    if "option" not in shown or len(shown) < 2:
        raise SteelyardError(f"{where}: 'options_format' needs a label and {{option}}.")
    return Template(prompt, options_format, system, reply)


def _fields(text: object, known: Sequence[str], where: str) -> set[str]:
    """Name the fields that a template fills in, and refuse any that is not `known`."""
    if not isinstance(text, str):
        raise SteelyardError(f"{where} should be text, not {quote(text)}.")
    advice = f"Use {', '.join(f'{{{name}}}' for name in known)}, and double any other brace."
    try:
        fields = [field for _, *field in Formatter().parse(text) if field[0] is not None]
    except ValueError as error:
        raise SteelyardError(f"{where} has a brace without its partner. {advice}") from error
    for name, specification, conversion in fields:
        if name not in known or specification or conversion:
            raise SteelyardError(f"{where} cannot fill in {quote(f'{{{name}}}')}. {advice}")
    return {str(name) for name, *_ in fields}
