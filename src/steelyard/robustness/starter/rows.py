"""Drawing the starter questions, the same on every machine, and the starter templates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from steelyard.core.errors import choose
from steelyard.robustness.starter.choices import AGIEVAL, MMLU_PRO, ChoiceItem
from steelyard.robustness.starter.problems import MATH, MathItem
from steelyard.tasks.draws import Draws

DATASETS = ("mmlu_pro", "agieval", "math")

Item = TypeVar("Item", ChoiceItem, MathItem)

_PER_SUBJECT = 40
# As in the official data, most of MMLU-Pro's questions have ten options.
_MMLU_PRO_COUNTS = (3, 4, 5, 6, 7, 8, 9, *[10] * 13)


def questions(dataset: str, secret: int | None = None) -> list[dict[str, Any]]:
    """Generate the starter rows of a dataset. Each answer is computed along with its question.

    A secret gives other rows, none of which asks what a public one does.
    """
    dataset = choose("dataset", dataset, DATASETS)
    shown = [] if secret is None else questions(dataset)
    public = {row.get("question") or row["problem"] for row in shown}
    if dataset == "math":
        return [
            {"problem": item.text, "answer": item.answer, "subject": subject, "level": item.level}
            for subject, item, _ in _drawn(MATH, secret)
            if item.text not in public
        ]
    subjects, counts = {
        "mmlu_pro": (MMLU_PRO, _MMLU_PRO_COUNTS),
        "agieval": (AGIEVAL, (4, 5)),
    }[dataset]
    return [
        _with_options(item, draws.one(counts), draws) | {"subject": subject}
        for subject, item, draws in _drawn(subjects, secret)
        if item.text not in public
    ]


def _drawn(
    subjects: Mapping[str, Sequence[Callable[[Draws], Item]]], secret: int | None
) -> Iterator[tuple[str, Item, Draws]]:
    """Draw distinct questions of each subject, from its generators in turn."""
    for subject, generators in subjects.items():
        draws, seen, turn = Draws(subject, secret), set[str](), 0
        while len(seen) < _PER_SUBJECT:
            item = generators[turn % len(generators)](draws)
            turn += 1
            if item.text not in seen:
                seen.add(item.text)
                yield subject, item, draws


def _with_options(item: ChoiceItem, count: int, draws: Draws) -> dict[str, Any]:
    wrong = [option for option in dict.fromkeys(item.candidates) if option != item.answer]
    options = draws.several([item.answer, *draws.several(wrong, count - 1)], count)
    return {"question": item.text, "options": options, "answer_index": options.index(item.answer)}


# Ten model-written templates for each kind of question.
#
# Like SCORE's, they put the question first, midway or last, ask for working or for none, and close
# with the cue that lm-eval's reader looks for.


_CHOICE = (
    "{question}{options}\n\nOne of these is right. Sign off with <cue>.",
    "Here is a quiz item<about>.\n\n{question}{options}\n\nMake your last line <cue>.",
    "Send back one capital letter and nothing more.\n\n{question}{options}",
    "Below are a question and some candidates. Decide between them, then write <cue>.\n\n"
    "{question}{options}",
    "A student is stuck on this<about>:\n{question}{options}\nTell them which to tick, using "
    "<cue>.",
    "Weigh each candidate in turn and rule out the wrong ones.\n{question}{options}\nWhen one is "
    "left, write <cue>.",
    "{question}{options}\n\nReason it through aloud first. Only afterwards write <cue>.",
    "You are marking an exam<about> and need the key. Explain briefly, and finish on <cue>.\n"
    "Item: {question}{options}",
    "{question}{options}\nSkip the explanation. All I need is <cue>.",
    "Take as much or as little space as this needs.\n\nItem: {question}{options}\n\nWhatever "
    "comes before, your reply has to stop at <cue>.",
)
_CHOICE_CUE = 'the words "The best answer is" and then the letter of your pick'

_MATH = (
    "{question}\n\nWork it out, and put <cue>.",
    "Here is an exercise.\n{question}\nNumber the stages of your working. In the last, put <cue>.",
    "Skip the working and just put <cue>.\n\n{question}",
    "A student is stuck on this:\n{question}\nTalk them through it, then put <cue>.",
    "{question}\nKeep it short. On the last line, put <cue>.",
    "Exercise: {question}\n\nWrite a solution, and at its close put <cue>.",
    "You are writing the key to an exam. For the item below, put <cue>.\nItem: {question}",
    "{question}\n\nReason it through aloud and check your arithmetic. Afterwards put <cue>.",
    "Say what is given and what is wanted, get from one to the other, and put <cue>.\n\n{question}",
    "Take as much or as little space as this needs.\n{question}\nBefore you stop, put <cue>.",
)
_MATH_CUE = "the result inside \\boxed{{}}"


def templates(dataset: str) -> dict[str, Any]:
    """Give the starter templates of a dataset, in the layout of SCORE's template files."""
    dataset = choose("dataset", dataset, DATASETS)
    if dataset == "math":
        ten = [{"prompt": prompt.replace("<cue>", _MATH_CUE)} for prompt in _MATH]
        return {"prompt_robustness": ten, "non_greedy_robustness": dict(ten[5])}
    # Only MMLU-Pro's rows have a category.
    about = " ({category})" if dataset == "mmlu_pro" else ""
    ten = [
        {
            "prompt": prompt.replace("<cue>", _CHOICE_CUE).replace("<about>", about),
            "options_format": "\n{letter}: {option}",
        }
        for prompt in _CHOICE
    ]
    return {
        "prompt_robustness": ten,
        "option_order_robustness": dict(ten[4]),
        "non_greedy_robustness": dict(ten[4]),
    }
