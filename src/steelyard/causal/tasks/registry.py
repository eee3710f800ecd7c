"""The built-in tasks by name."""

from collections.abc import Callable

from steelyard.causal.tasks import arithmetic, choice, custom, ioi, ravel
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import choose
from steelyard.core.result import ProtocolName, choose_protocol
from steelyard.models.names import short_name
from steelyard.tasks.loading import TASK_ALIASES

TASKS: dict[str, Callable[[ProtocolName, str | None], CausalTask]] = {
    "ioi": ioi.task,
    "mcqa": choice.mcqa,
    "arc_easy": choice.arc_easy,
    "arithmetic_addition": arithmetic.task,
    "ravel": ravel.task,
    "custom": custom.task,
}
"""Each makes its task for a protocol and for MIB's short name of the model, if it has one."""

_ALIASES = {alias: name for alias, name in TASK_ALIASES.items() if name in TASKS}


def choose_task(name: str) -> str:
    aliases = _ALIASES | {"ravel_task": "ravel", "arc": "arc_easy"}
    return choose("task", name.strip().removeprefix("mib-bench/"), TASKS, aliases)


def load_task(name: str, protocol: str = "corrected", model: str = "") -> CausalTask:
    """A built-in task. A few of its defaults depend on the name of the model."""
    return TASKS[choose_task(name)](choose_protocol(protocol), short_name(model, "causal"))
