"""What ends a search: counted work, which repeats exactly, or else a deadline or Ctrl-C.

Every search is handed a `StoppingRule`, and reads no clock of its own.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from ilp_planner.problem.errors import OutOfTimeError
from ilp_planner.problem.validation import require_timeout
from ilp_planner.solver.parameters import RATES, TUNING

_MARGIN_SECONDS = 0.1
"""A solve that ends this near the deadline was cut by it."""


class Deadline:
    """A limit on wall-clock time, which can also be cancelled. By default there is no limit.

    Attributes:
        cut_short: It stopped some work, so the same input may give another plan next time.
    """

    def __init__(
        self,
        seconds: float = math.inf,
        clock: Callable[[], float] = time.perf_counter,
        whole: "Deadline | None" = None,
    ) -> None:
        """`whole` is the deadline that this one is a `part` of."""
        self.seconds, self._clock, self._start = seconds, clock, clock()
        self._usable_seconds, self._whole = seconds, whole
        self.cut_short = self.cancelled = False
        self._on_cancel: set[Callable[[], None]] = set()

    @property
    def seconds_spent(self) -> float:
        return self._clock() - self._start

    @property
    def seconds_left(self) -> float:
        return self._usable_seconds - self.seconds_spent

    def keep_back(self, share: float, seconds: float) -> None:
        """Leaves a share of the whole time, and so many seconds more, for after the search."""
        self._usable_seconds = self.seconds * (1 - share) - seconds

    def part(self, share: float, least_seconds: float = 0.0) -> "Deadline":
        """Returns an earlier deadline, after a share of the time that is left."""
        return Deadline(max(self.seconds_left * share, least_seconds), self._clock, self)

    def has_passed(self) -> bool:
        """Call this only to stop work, since a yes marks the search as not reproducible."""
        if self.cancelled or self.seconds_left <= 0:
            self._mark_as_cut()
            return True
        return False

    def note_a_cut(self) -> None:
        """A solver that was given the seconds left has stopped, perhaps just before their end."""
        if self.seconds_left <= _MARGIN_SECONDS:
            self._mark_as_cut()

    def _mark_as_cut(self) -> None:
        self.cut_short = True
        if self._whole:
            self._whole._mark_as_cut()

    def cancel(self) -> None:
        self.cancelled = True
        for interrupt in list(self._on_cancel):
            interrupt()

    @contextmanager
    def interrupting(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Calls `interrupt` if the search is cancelled during a step that cannot check for that."""
        self._on_cancel.add(interrupt)
        try:
            yield
        finally:
            self._on_cancel.discard(interrupt)

    def error(self, doing: str) -> OutOfTimeError:
        """Blames the timeout only if that has ended."""
        if self.seconds == math.inf or not (self.cut_short or self.seconds_left <= 0):
            return OutOfTimeError(
                f"The work ran out while {doing}. A plan may well exist: raise "
                "SolverOptions.work (--work)."
            )
        return OutOfTimeError(
            f"Out of time: the budget of timeout_seconds={self.seconds:g} ended while {doing}. "
            "A plan may well exist: raise timeout_seconds (--timeout)."
        )


class StoppingRule:
    """Is met once so much work is counted, or at the deadline, if there is one.

    One unit of work takes about a second on one core of a 2021 server. Work that is counted here
    also counts in the `parent`.
    """

    rates = RATES

    def __init__(
        self, work: float, deadline: Deadline | None = None, parent: "StoppingRule | None" = None
    ) -> None:
        self.work, self.work_done = work, 0.0
        self.deadline, self._parent = deadline or Deadline(), parent

    @property
    def work_left(self) -> float:
        return self.work - self.work_done

    def count(self, work: float) -> None:
        self.work_done += work
        if self._parent:
            self._parent.count(work)

    def count_array_calls(self, calls: int, elements: int) -> None:
        """Counts so many NumPy calls on arrays of this size."""
        self.count(calls * (self.rates.array_call + elements * self.rates.array_element))

    def is_met(self) -> bool:
        return self.work_done >= self.work or self.deadline.has_passed()

    def step(self, work: float, deadline: Deadline | None = None) -> "StoppingRule":
        """Returns the rule for a step that gets this much work, even if less is left here."""
        return StoppingRule(work, deadline or self.deadline, self)

    def at_most(self, work: float) -> "StoppingRule":
        return self.step(min(work, self.work_left))

    def share(self, share: float) -> "StoppingRule":
        """Returns the rule for a step that gets a share of the work that is left."""
        return self.at_most(self.work_left * share)

    def share_with_time(self, share: float = 0.5) -> "StoppingRule":
        """Returns the rule for a step that gets a share of both the work and the time left.

        Half leaves something for each later step, however many there turn out to be.
        """
        return self.step(self.work_left * share, self.deadline.part(share))


class Stall:
    """The one rule by which a search gives up on its gap before the work is spent.

    The wider the gap is beside the asked one, the longer it may stay as it is. So a nearly closed
    gap ends a search soon, and a search for a gap of 0 uses all of its work.
    """

    def __init__(self, asked_gap: float, stop: StoppingRule) -> None:
        self._asked_gap, self._stop = asked_gap, stop
        self._gap, self._work_done = math.inf, stop.work_done

    def is_reached(self, gap: float) -> bool:
        """Is told the gap before each round."""
        stop = self._stop
        if gap < self._gap * (1 - TUNING.progress):
            self._gap, self._work_done = gap, stop.work_done
        idle_work = stop.work_done - self._work_done
        return idle_work * self._asked_gap * TUNING.patient_gap > gap * stop.work


def side_by_side(jobs: Sequence[Callable[[], Any]], deadline: Deadline) -> list[Any]:
    """Runs each job in a thread, and stops them all if one fails. This thread waits for Ctrl-C."""
    with ThreadPoolExecutor(len(jobs), "ilp-planner") as threads:
        try:
            futures = [threads.submit(job) for job in jobs]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            deadline.cancel()
            raise
    return [future.result() for future in futures]


def deadline_in(seconds: float | None) -> Deadline:
    """Every timeout that a user gives becomes a deadline here, and nowhere else."""
    require_timeout(seconds)
    return Deadline(math.inf if seconds is None else seconds)
