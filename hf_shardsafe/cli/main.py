"""Running a command: its output, its warnings and errors, and the exit status."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from hf_shardsafe.cli import Report
from hf_shardsafe.cli.arguments import make_parser
from hf_shardsafe.errors import ShardSafeWarning, printable, redact


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {printable(redact(str(message)))}", file=sys.stderr)


def _show_error(error: Exception) -> None:
    if isinstance(error, ValueError | OSError | ImportError):
        text = " ".join(str(error).split())
    else:
        text = f"{type(error).__name__}: {error} (--debug shows where)"
    print(f"error: {printable(redact(text))}", file=sys.stderr)


def _show_report(report: Report, *, as_json: bool) -> None:
    if not report.lines and not report.data:  # a rank of torchrun that only helped
        return
    text = json.dumps(report.data, indent=2) if as_json else "\n".join(map(printable, report.lines))
    print(text, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `hf-shardsafe` with these arguments, or with those of the process. Returns the exit status."""
    arguments = make_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ShardSafeWarning)
            warnings.showwarning = _show_warning
            report: Report = import_module(f"hf_shardsafe.cli.{arguments.command}").run(arguments)
        _show_report(report, as_json=arguments.json)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader of the output has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except Exception as error:
        if arguments.debug:
            raise
        _show_error(error)
        return 2
    return report.status
