import gc

import pytest

from ilp_planner.solver import stopping
from tests.support.stopping import no_deadline


def pytest_collection_finish():
    """Spares each garbage collection from walking all that torch's import made."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def searches_end_by_counted_work_alone():
    """The clock never cuts a search short, whatever its timeout.

    Tests of the solver pass a `StoppingRule` in. This covers those that go through a public name.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stopping, "deadline_in", no_deadline)
        yield


@pytest.fixture
def deadline_has_passed(monkeypatch):
    """Makes every timeout end at once."""

    def passed(seconds):
        if seconds is None:
            return stopping.Deadline()
        readings = iter([0.0])
        return stopping.Deadline(seconds, clock=lambda: next(readings, seconds))

    monkeypatch.setattr(stopping, "deadline_in", passed)
