"""The `hf-shardsafe` command. Each subcommand is a module with `run(arguments) -> Report`."""

from __future__ import annotations

from typing import Any, NamedTuple


class Report(NamedTuple):
    """The same result for `--json` and for people."""

    data: dict[str, Any]
    lines: list[str]
    status: int = 0
