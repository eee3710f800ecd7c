"""A user's plain pairs, as the circuit track reads them. The one variable is the answer."""

from steelyard.causal.causal_model import CausalModel, Setting
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.result import ProtocolName
from steelyard.core.rows import Row
from steelyard.tasks import custom

CAUSAL_MODEL = CausalModel({"answer": lambda correct: correct, "raw_output": lambda answer: answer})


def task(protocol: ProtocolName, model: str | None) -> CausalTask:
    return CausalTask(
        name="custom",
        causal_model=CAUSAL_MODEL,
        variables=("answer",),
        new_tokens=3,
        sets=("given",),
        reader=lambda found: _read,
        source=custom.TASK,
        holds=lambda row, name: True,
    )


def _read(row: Row, prefix: str) -> Setting:
    """The counterfactual's own answer is the clean prompt's incorrect one."""
    (pair,), _ = custom.to_pairs([row], counterfactual=None, verbatim=False)
    prompt, answer = (pair.counterfactual, pair.incorrect) if prefix else (pair.clean, pair.correct)
    if not isinstance(prompt, str) or not isinstance(answer, str):
        raise row.error("the causal track needs prompts and answers as text, not as token ids")
    return {"raw_input": prompt, "correct": answer}
