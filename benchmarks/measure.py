"""Timing and printing."""

import time
from collections.abc import Callable, Iterable

FEWEST_ROUNDS, MOST_ROUNDS = 2, 30


def drain(rows: Iterable) -> None:
    for _ in rows:
        pass


def race(
    runners: dict[str, Callable[[], object]], clock: Callable[[], float] = time.process_time, budget: float = 3
) -> dict[str, float]:
    """Each runner's best time. They take turns, so that noise falls on all alike, until each has spent `budget`."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for round_ in range(MOST_ROUNDS):
        for name, runner in runners.items():
            if round_ < FEWEST_ROUNDS or sum(times[name]) < budget:
                start = clock()
                runner()
                times[name].append(clock() - start)
    return {name: min(taken) for name, taken in times.items()}


def report(title: str, seconds: dict[str, float], items: int, unit: str = "records/s") -> None:
    """The first entry is ours."""
    print(f"\n{title}")
    ours = next(iter(seconds.values()))
    for name, time_taken in seconds.items():
        print(f"  {name:34}{items / time_taken:12,.0f} {unit}   ours is {time_taken / ours:6.2f}x this", flush=True)


def require_same(results: dict[str, object]) -> None:
    expected = next(iter(results.values()))
    if differing := [name for name, result in results.items() if result != expected]:
        raise SystemExit(f"These do not give the same records as the first: {differing}")
