"""A hypothesis about how a task is solved: variables, each a function of its parents."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from steelyard.core.errors import SteelyardError

Setting = Mapping[str, Any]
"""Values of variables. `raw_input` is the prompt and `raw_output` the expected continuation."""

Mechanisms = dict[str, Callable[..., Any]]


class CausalModel:
    """A mechanism's parameters name its parents. A parent with no mechanism is an input.

    >>> adder = CausalModel({"carry": lambda a, b: a + b > 9, "tens": lambda carry: int(carry)})
    >>> adder.interchange({"a": 1, "b": 2}, {"a": 7, "b": 8}, "carry")["tens"]
    1
    """

    def __init__(self, mechanisms: Mapping[str, Callable[..., Any]]) -> None:
        self.mechanisms = dict(mechanisms)
        self.parents = {
            name: tuple(inspect.signature(mechanism).parameters)
            for name, mechanism in mechanisms.items()
        }
        try:
            self.variables = tuple(TopologicalSorter(self.parents).static_order())
        except CycleError as error:
            cycle = " -> ".join(error.args[1])
            raise SteelyardError(f"The causal model has a cycle: {cycle}.") from None
        self.inputs = tuple(name for name in self.variables if name not in self.mechanisms)

    def run(self, setting: Setting) -> dict[str, Any]:
        """Every variable. One that `setting` gives keeps that value, whatever its mechanism."""
        if missing := [name for name in self.inputs if name not in setting]:
            raise SteelyardError(f"The causal model needs a value for {', '.join(missing)}.")
        values = dict(setting)
        for name in self.variables:
            if name not in values:
                parents = {parent: values[parent] for parent in self.parents[name]}
                values[name] = self.mechanisms[name](**parents)
        return values

    def interchange(
        self, base: Setting, source: Setting, variables: str | Iterable[str]
    ) -> dict[str, Any]:
        """The run on `base` with `variables` held at the values that they take on `source`."""
        names = [variables] if isinstance(variables, str) else variables
        taken = self.run(source)
        return self.run({**base, **{name: taken[name] for name in names}})
