"""The registry of the circuit track's tasks, and loading a task's pairs."""

from collections import Counter
from collections.abc import Sequence

from steelyard.core.errors import SteelyardError, choose, warn
from steelyard.core.options import DECLARED, accepts
from steelyard.core.plugins import Registry, named
from steelyard.core.rows import TableRow, column_key
from steelyard.core.table_formats import DataFrameLike
from steelyard.core.tables import TableSource
from steelyard.tasks import arithmetic, custom, ioi, multiple_choice
from steelyard.tasks.options import PairOptions
from steelyard.tasks.pairs import Dropped, Pair, Pairs, Task, explain_drops
from steelyard.tasks.sources import choose_split, counterfactual_keys, read_rows

_BUILT_IN = {
    "ioi": ioi.TASK,
    "mcqa": multiple_choice.MCQA,
    "arithmetic_addition": arithmetic.ADDITION,
    "arithmetic_subtraction": arithmetic.SUBTRACTION,
    "arc_easy": multiple_choice.ARC_EASY,
    "arc_challenge": multiple_choice.ARC_CHALLENGE,
    "custom": custom.TASK,
}
TASKS = Registry("task", _BUILT_IN, named(Task))

# The spellings of MIB's hub datasets, its causal track and its paper's tables.
TASK_ALIASES = {
    "ioi_task": "ioi",
    "copycolors_mcqa": "mcqa",
    "4_answer_mcqa": "mcqa",
    "simple_mcqa": "mcqa",
    "arithmetic": "arithmetic_addition",
    "addition": "arithmetic_addition",
    "subtraction": "arithmetic_subtraction",
    "arc_e": "arc_easy",
    "arc_c": "arc_challenge",
}
_SUFFIX = "_counterfactual"


@accepts(PairOptions)
def load(task: str = DECLARED, data: TableSource = DECLARED, *, options: PairOptions) -> Pairs:
    """Load a task's pairs from its official or starter data, a file, a folder or a DataFrame.

    The task `custom` takes rows of clean, counterfactual, correct and incorrect.
    """
    name, verbatim = choose_task(task), options.verbatim
    found = read_rows(name, TASKS[name], data, choose_split(options.split), verbatim=verbatim)
    rows, source = found.rows, found.data
    counterfactual = _counterfactual(name, options.counterfactual, rows)
    read, guesses = TASKS[name].to_pairs(rows, counterfactual=counterfactual, verbatim=verbatim)
    pairs = [item for item in read if isinstance(item, Pair)]
    dropped = {index: item for index, item in enumerate(read) if isinstance(item, Dropped)}
    if not pairs:
        reasons = explain_drops(Counter(dropped.values()))
        raise SteelyardError(f"No row of the data {source!r} is usable for {name}: {reasons}.")
    notes = [*found.notes, *guesses]
    cut = options.limit or len(pairs)
    return Pairs(
        tuple(pairs[:cut]),
        tuple(pairs[cut:]),
        dropped=dropped,
        task=name,
        data=source,
        split=found.split,
        options={"limit": cut, "counterfactual": counterfactual, "verbatim": verbatim},
        reloadable=not isinstance(data, DataFrameLike),
        warnings=tuple(map(warn, notes)),
    )


def pairs_from(options: PairOptions, pairs: Pairs | None = None) -> Pairs:
    """Load the pairs that the options name, unless the caller has loaded `pairs` already."""
    if pairs is None:
        return load(options=options.part(PairOptions))
    for name in filter(options.is_changed, PairOptions.model_fields):
        raise SteelyardError(f"Give loaded pairs or the option {name}, not both.")
    return pairs


def choose_task(name: str) -> str:
    """Return the key in `TASKS` that `name` spells, in any case or any of MIB's spellings."""
    return choose("task", name.strip().removeprefix("mib-bench/"), TASKS, TASK_ALIASES)


def _counterfactual(task: str, name: str | None, rows: Sequence[TableRow]) -> str | None:
    """Check that the rows hold the named counterfactual, and return its usual spelling."""
    known = TASKS[task].counterfactuals
    if not known:
        if name is None:
            return None
        raise SteelyardError(f"The task {task} has one counterfactual a row, so none to choose.")
    name = known[0] if name is None else name
    suffix, held = column_key(_SUFFIX), counterfactual_keys(rows)
    # Column keys have lost their underscores and capitals, which the known names bring back.
    spelled = {column_key(kind): kind for kind in known}
    wanted = column_key(name).removesuffix(suffix)
    if wanted in held:
        return spelled.get(wanted, name.strip().removesuffix(_SUFFIX))
    kinds = [spelled.get(key, key) for key in held]
    if kinds and wanted not in spelled:
        return choose("counterfactual", name, kinds)
    raise rows[0].error(
        f"there is no column {spelled.get(wanted, wanted) + _SUFFIX!r}"
        + (f". Choose with --counterfactual from: {', '.join(kinds)}" if kinds else "")
    )
