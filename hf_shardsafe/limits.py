"""Bounds on what a file, a server or another rank can make a process do."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from hf_shardsafe.errors import ShardSafeError


@dataclass(frozen=True)
class Limits:
    """The keys of the `limits` option. docs/options.md explains each."""

    member_bytes: int = 64 << 30
    header_bytes: int = 4 << 20
    expanded_bytes: int = 1 << 30
    json_depth: int = 500
    brace_names: int = 1_000_000
    buffer_bytes: int = 512 << 20
    local_scan_bytes: int = 16 << 30
    remote_scan_bytes: int = 32 << 20
    retries: int | None = None  # unless it is set, storage/retry.py chooses by the kind of failure
    outage_seconds: float = 900
    stall_seconds: float = 30
    features_seconds: float = 60
    wait_seconds: float = 1800
    slow_batch_seconds: float = 60

    @classmethod
    def from_option(cls, given: Mapping[str, Any] | None) -> Limits:
        known = [field.name for field in fields(cls)]
        if given is not None and not isinstance(given, Mapping):
            raise ShardSafeError(f"limits must be a dict with keys from {known}, not {given!r}.")
        for name, value in (given or {}).items():
            if name not in known:
                raise ShardSafeError(f"Unknown limit {name!r}. Use one of {known}.")
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**62:
                raise ShardSafeError(f"The limit {name!r} must be a finite number, 0 or more, not {value!r}.")
        values = {name: value if name.endswith("seconds") else int(value) for name, value in (given or {}).items()}
        if "retries" in values:  # then the default time does not cut the attempts short
            values.setdefault("outage_seconds", math.inf)
        return cls(**values)

    def refusal(self, name: str, what: str) -> str:
        return (
            f"{what} is past the limit of {getattr(self, name):,}. If that is intended, raise limits={{'{name}': ...}}."
        )
