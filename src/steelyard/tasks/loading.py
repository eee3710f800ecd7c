"""A task's pairs from the official files, the starter generator or a user's rows."""

from collections import Counter
from collections.abc import Sequence

from steelyard.core.errors import SteelyardError, choose, require_at_least, warn
from steelyard.core.files import StrPath
from steelyard.core.plugins import Registry, named
from steelyard.core.rows import Row, column_key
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

# As MIB's hub datasets, its causal track and its paper's tables spell them.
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


def choose_task(name: str) -> str:
    """The key in `TASKS` that `name` spells, in any case and in any of MIB's spellings."""
    return choose("task", name.strip().removeprefix("mib-bench/"), TASKS, TASK_ALIASES)


def load(
    task: str,
    data: StrPath = "official",
    *,
    split: str = "validation",
    limit: int | None = None,
    counterfactual: str | None = None,
    verbatim: bool = False,
) -> Pairs:
    """Load a task's pairs.

    Args:
        task: `ioi`, `mcqa`, `arithmetic_addition`, `arithmetic_subtraction`, `arc_easy`,
            `arc_challenge`, or `custom` for rows of clean, counterfactual, correct and incorrect.
        data: `official`, `starter`, a file (used whole, whatever the split), or a folder of files
            named for their splits.
        limit: use the first so many pairs that the model's tokenizer does not rule out.
        counterfactual: X for any column `X_counterfactual` of the rows; by default the benchmark's.
        verbatim: take text exactly as written, with nothing trimmed, added or repaired.
    """
    name, split = choose_task(task), choose_split(split)
    require_at_least("limit", limit, 1)
    found = read_rows(name, TASKS[name], data, split, verbatim=verbatim)
    rows, source = found.rows, found.data
    counterfactual = _counterfactual(name, counterfactual, rows)
    read, guesses = TASKS[name].to_pairs(rows, counterfactual=counterfactual, verbatim=verbatim)
    pairs = [item for item in read if isinstance(item, Pair)]
    dropped = {index: item for index, item in enumerate(read) if isinstance(item, Dropped)}
    if not pairs:
        reasons = explain_drops(Counter(dropped.values()))
        raise SteelyardError(f"No row of the data {source!r} is usable for {name}: {reasons}.")
    notes = [*found.notes, *guesses]
    cut = limit or len(pairs)
    return Pairs(
        tuple(pairs[:cut]),
        tuple(pairs[cut:]),
        dropped=dropped,
        task=name,
        data=source,
        split=found.split,
        options={"limit": cut, "counterfactual": counterfactual, "verbatim": verbatim},
        reloadable=True,
        warnings=tuple(map(warn, notes)),
    )


def _counterfactual(task: str, name: str | None, rows: Sequence[Row]) -> str | None:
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


def pairs_from(options: PairOptions, pairs: Pairs | None = None) -> Pairs:
    """Load the pairs that the options name, unless the caller has loaded `pairs` already."""
    if pairs is None:
        return load(**dict(options.part(PairOptions)))
    for name in filter(options.is_changed, PairOptions.model_fields):
        raise SteelyardError(f"Give loaded pairs or the option {name}, not both.")
    return pairs
