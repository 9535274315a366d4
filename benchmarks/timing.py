"""Time several ways of doing one thing in turns, so that a busy machine slows them alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median


def seconds_in_turns(ways: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """Each way's median time, after one call that is not timed."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + turns):
        for name, way in ways.items():
            started = time.perf_counter()
            way()
            times[name].append(time.perf_counter() - started)
    return {name: median(own[1:]) for name, own in times.items()}
