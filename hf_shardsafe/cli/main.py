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

#: Messages name the options of `load_dataset`. These have flags of another name.
_FLAGS = {"parse=False": "--no-parse", "ignore_zeros=True": "--ignore-zeros"}
_REPACK_FLAGS = {**_FLAGS, 'on_error="skip"': "--on-error skip"}


def _with_flags(text: str, command: str) -> str:
    for option, flag in (_REPACK_FLAGS if command == "repack" else _FLAGS).items():
        text = text.replace(option, f"{option} ({flag})")
    return text


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {printable(redact(str(message)))}", file=sys.stderr)


def _show_error(error: Exception, command: str) -> None:
    if isinstance(error, ValueError | OSError | ImportError):
        text = _with_flags(" ".join(str(error).split()), command)
    else:
        text = f"{type(error).__name__}: {error} (--debug shows where)"
    print(f"error: {printable(redact(text))}", file=sys.stderr)


def _show_report(report: Report, command: str, *, as_json: bool) -> None:
    if not report.lines and not report.data:  # a rank of torchrun that only helped
        return
    lines = (printable(_with_flags(line, command)) for line in report.lines)
    print(json.dumps(report.data, indent=2) if as_json else "\n".join(lines), flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `hf-shardsafe` with these arguments, or with those of the process. Returns the exit status."""
    arguments = make_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ShardSafeWarning)
            warnings.showwarning = _show_warning
            report: Report = import_module(f"hf_shardsafe.cli.{arguments.command}").run(arguments)
        _show_report(report, arguments.command, as_json=arguments.json)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader of the output has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except Exception as error:
        if arguments.debug:
            raise
        _show_error(error, arguments.command)
        return 2
    return report.status
