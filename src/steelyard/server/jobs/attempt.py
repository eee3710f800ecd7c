"""One claimed job on its way through an executor."""

import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from time import monotonic

from steelyard.core.executor import Call as Placed
from steelyard.core.executor import ChildDied, Executor, ExecutorLost
from steelyard.core.files import ran_out_of_room
from steelyard.server.jobs.calls import DISK_FULL, Call, Failure, Report, lacks_room


class Attempt:
    def __init__(
        self,
        executor: AbstractContextManager[Executor],
        make_call: Callable[[], Call],
        minutes: float,
        on_report: Callable[[], None],
    ) -> None:
        self._stack, self._minutes, self._started = ExitStack(), minutes, monotonic()
        self._report: Report | None = None
        self.is_lost = False
        """With its cluster, which is not the job's fault."""
        arguments = (self._stack.enter_context(executor), make_call, on_report)
        threading.Thread(target=self._run, args=arguments, daemon=True).start()

    @property
    def seconds(self) -> float:
        return monotonic() - self._started

    def report(self) -> Report | None:
        """None while it runs within its time."""
        if self._report is None and self.seconds > self._minutes * 60:
            return Failure(f"past the time limit of {self._minutes:g} minutes")
        return self._report

    def stop(self) -> None:
        self._stack.close()

    def _run(
        self, executor: Executor, make_call: Callable[[], Call], on_report: Callable[[], None]
    ) -> None:
        try:
            call = make_call()
            device = None if call.cell is None else call.offer.device or "auto"
            (self._report,) = executor.map([Placed(call, device=device)])
        except ChildDied as error:
            self._report = Failure(DISK_FULL if lacks_room(call.scratch.parent) else error.category)
        except ExecutorLost:
            self.is_lost = True
        except Exception as error:
            said = DISK_FULL if ran_out_of_room(error) else "the server could not run it"
            self._report = Failure(said, traceback.format_exc())
        on_report()
