"""Records how a search goes. Nothing that is recorded here steers it."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ilp_planner.problem.result import PlanResult, Progress

ProgressCallback = Callable[[Progress], None]
logger = logging.getLogger("ilp_planner")


class ProgressLog:
    """Keeps each `Progress` and the seconds of each phase, and passes the progress on."""

    def __init__(self, on_progress: ProgressCallback | None = None) -> None:
        self._on_progress, self._start = on_progress, time.perf_counter()
        self._history: list[Progress] = []
        self._phase_seconds: dict[str, float] = {}

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def report(self, phase: str, goal: str, best: float | None = None, bound: float = 0) -> None:
        progress = Progress(phase, self.seconds, goal, best, bound)
        self._history.append(progress)
        logger.info("%s", progress)
        if self._on_progress:
            self._on_progress(progress)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self.seconds
        try:
            yield
        finally:
            self._phase_seconds[name] = self._phase_seconds.get(name, 0.0) + self.seconds - start

    def added_to(self, result: PlanResult) -> PlanResult:
        """Returns the result with the phases and the progress so far."""
        return replace(
            result, phase_seconds=dict(self._phase_seconds), history=tuple(self._history)
        )
