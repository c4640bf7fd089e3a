from unittest import mock

import pytest

from mpcache.runtime import progress


@pytest.fixture
def work(monkeypatch):
    """Does steps that take these seconds under a limit of 100, and returns how many it finished."""
    clock = mock.Mock(now=0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(progress, "time", clock)

    def run(durations):
        with progress.time_limit(100), progress.progress("Working", len(durations)) as advance:
            for finished, seconds in enumerate(durations):
                clock.now += seconds
                try:
                    advance(1)
                except progress.OutOfTimeError:
                    return finished
        return len(durations)

    return run


def test_a_slow_start_is_not_taken_for_the_rate(work):
    assert work([20] + [0.5] * 100) == 101


def test_work_that_cannot_finish_stops_as_soon_as_its_rate_is_known(work):
    assert work([1] * 1000) == 5


def test_work_stops_at_the_limit_at_the_latest(work):
    assert work([1] * 9 + [200]) == 9
