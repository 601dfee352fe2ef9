"""Timing and printing."""

import gc
import time
from collections.abc import Callable, Iterable

ROUNDS = 5


def drain(rows: Iterable) -> None:
    for _ in rows:
        pass


def race(
    runners: dict[str, Callable[[], object]], clock: Callable[[], float] = time.process_time, slow: float = 1.5
) -> dict[str, float]:
    """Each runner's best time. They take turns, so that noise falls on all alike; slow ones run twice only."""
    best = dict.fromkeys(runners, float("inf"))
    for round_ in range(ROUNDS):
        for name, runner in runners.items():
            if round_ < 2 or best[name] < slow:
                gc.collect()
                start = clock()
                runner()
                best[name] = min(best[name], clock() - start)
    return best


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
