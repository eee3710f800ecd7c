"""The table of every reply with its code, which `score` reads again."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from steelyard.core.errors import SteelyardError
from steelyard.core.files import write_atomically
from steelyard.core.progress import note
from steelyard.core.result import ProtocolName
from steelyard.core.tables import to_csv
from steelyard.humanlike import priming
from steelyard.humanlike.cells import SECOND_COMPLETION, Cell
from steelyard.humanlike.replies import FORMAT
from steelyard.humanlike.running.asking import Answer
from steelyard.humanlike.tallies import Coded, Tallies, tally

_HEADER = (
    *("Experiment", "Question_ID", "Item", "Condition", "Factor 2", "Shown", "Response", "Coding"),
    *("Probability", "Measure", "Model", "Data", "Steelyard format"),
)


def tally_answers(answers: Sequence[Answer], model: str, protocol: ProtocolName) -> Tallies:
    weights = (1 if one.probability is None else one.probability for one in answers)
    records = [
        Coded(_cell(one), one.code, weight, measure=one.measure)
        for one, weight in zip(answers, weights, strict=True)
    ]
    return tally(model, priming.merge(records, model, protocol)[0])


def write_replies(path: Path, answers: Sequence[Answer], model: str, data: str) -> None:
    """A different table at `path` may hold someone's corrections, so it is moved aside."""
    text = to_csv([_HEADER, *(_row(one, model, data) for one in answers)])
    content = text.encode("utf-8-sig", errors="backslashreplace")  # Excel needs the mark
    try:
        if path.is_file() and path.read_bytes() != content:
            names = (path.with_stem(f"{path.stem}.{number}") for number in count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            note(f"Kept the earlier {path.name} as {kept}")
    except OSError as error:
        raise SteelyardError(f"Cannot replace {path}: {error.strerror}.") from error
    write_atomically(path, content)


def _cell(answer: Answer) -> Cell:
    cell = answer.trial.cell
    return cell._replace(experiment=SECOND_COMPLETION) if answer.second else cell


def _row(answer: Answer, model: str, data: str) -> tuple[object, ...]:
    cell, stimulus = _cell(answer), answer.trial.stimulus
    design = stimulus.item, stimulus.condition, stimulus.factor, answer.trial.shown
    reply = answer.text.replace("\0", ""), answer.code, answer.probability, answer.measure
    return cell.experiment, cell.id, *design, *reply, model, data, FORMAT
