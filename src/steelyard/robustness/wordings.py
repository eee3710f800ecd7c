"""The starter templates: ten model-written wordings for each kind of question.

Like SCORE's, they put the question first, midway or last, ask for working or for none, and close
with the cue that lm-eval's reader looks for.
"""

from typing import Any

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

_TEXT = (
    "{question}\n\nSign off with <cue>.",
    "Here is a quiz item.\n\n{question}\n\nMake your last line <cue>.",
    "Send back the answer alone, in as few words as it takes.\n\n{question}",
    "A student is stuck on this:\n{question}\nHelp them, and finish on <cue>.",
    "{question}\nSkip the explanation. All I need is <cue>.",
    "Question: {question}\n\nKeep it short, and close with <cue>.",
    "You are writing the key to an exam. For the item below, write <cue>.\nItem: {question}",
    "{question}\n\nReason it through aloud first. Only afterwards write <cue>.",
    "Recall what you know of this, settle on one answer, and write <cue>.\n\n{question}",
    "Take as much or as little space as this needs.\n{question}\nYour reply has to stop at <cue>.",
)
_TEXT_CUE = 'the words "The answer is" and then your answer'


def starter_templates(dataset: str) -> dict[str, Any]:
    """Give the starter templates of a dataset, in the layout of SCORE's template files."""
    if dataset in ("math", "text"):
        prompts, cue = (_MATH, _MATH_CUE) if dataset == "math" else (_TEXT, _TEXT_CUE)
        ten = [{"prompt": prompt.replace("<cue>", cue)} for prompt in prompts]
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
