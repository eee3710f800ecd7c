"""`--cluster` as an executor that lasts as long as the command."""

from typing import TYPE_CHECKING

from typer import Context

if TYPE_CHECKING:
    from steelyard.core.executor import Executor


def executor_at(context: Context, address: str | None) -> "Executor | None":
    from steelyard.core.cluster import connect

    return None if address is None else context.with_resource(connect(address))
