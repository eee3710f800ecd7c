"""The tasks by name."""

from collections.abc import Callable

from steelyard.causal.tasks import arithmetic, choice, custom, ioi, ravel
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import choose
from steelyard.core.plugins import Registry, named
from steelyard.core.result import ProtocolName, choose_protocol
from steelyard.models.names import short_name
from steelyard.tasks.loading import TASK_ALIASES

Maker = Callable[[ProtocolName, str | None], CausalTask]
"""Makes a task for a protocol and for MIB's short name of the model, if it has one."""

_BUILT_IN: dict[str, Maker] = {
    "ioi": ioi.task,
    "mcqa": choice.mcqa,
    "arc_easy": choice.arc_easy,
    "arithmetic_addition": arithmetic.task,
    "ravel": ravel.task,
    "custom": custom.task,
}


def _plugged(name: str, value: object) -> Maker:
    task = named(CausalTask)(name, value)
    return lambda protocol, model: task


TASKS = Registry("causal_task", _BUILT_IN, _plugged)
_ALIASES = {alias: name for alias, name in TASK_ALIASES.items() if name in _BUILT_IN}


def choose_task(name: str) -> str:
    aliases = _ALIASES | {"ravel_task": "ravel", "arc": "arc_easy"}
    return choose("task", name.strip().removeprefix("mib-bench/"), TASKS, aliases)


def load_task(name: str, protocol: str = "corrected", model: str = "") -> CausalTask:
    """A built-in task. A few of its defaults depend on the name of the model."""
    return TASKS[choose_task(name)](choose_protocol(protocol), short_name(model, "causal"))
