"""Arguments, output and exit status."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from hf_shardsafe import __version__
from hf_shardsafe.errors import ShardSafeWarning, printable, redact

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


def _at_least(least: int) -> Any:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} up, not {text!r}")
        return int(text)

    return parse


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)b?", text.lower())
    if not match or (size := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GB, not {text!r}")
    return size


def _object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError("expected a JSON object") from None  # the text may hold a secret


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-shardsafe",
        description="Index, inspect, check and repack WebDataset and TFRecord shards.",
        epilog="Exit status: 0 for success, 1 if verify found a problem, 2 for any other failure.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *, splits: bool = True, jobs: bool = False) -> Any:
        one = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        add = one.add_argument
        add("source", metavar="SOURCE", help="a folder, a quoted glob or brace range, a URL, or a Hub repo id")
        add("--json", action="store_true", help="print the result as JSON")
        add("--revision", help="the branch, tag or commit of a Hub repo")
        add("--storage-options", type=_object, default={}, metavar="JSON", help="options for the fsspec file system")
        add("--limits", type=_object, metavar="JSON", help="limits to change, such as '{\"retries\": 20}'")
        add("--ignore-zeros", action="store_true", help="read past end-of-archive blocks, as in concatenated tars")
        add("--debug", action="store_true", help="show a traceback on failure")
        if splits:
            add("--config", help="the dataset card's config to use")
            add("--split", help="only this split")
        if jobs:
            add(
                "--jobs",
                type=_at_least(1),
                default=min(os.cpu_count() or 1, 16),
                help="shards at a time (default: %(default)s)",
            )
        return add

    add = command("index", "write record counts and offsets to .shardsafe/ beside the shards", splits=False, jobs=True)
    add("--output", metavar="PLACE", help="write to this folder or URL instead, for load_dataset(index=PLACE)")
    add("--push", nargs="?", const="", metavar="REPO", help="upload to a Hub repo (default: the source)")
    add("--card", action="store_true", help="also write features and split counts into README.md")
    add("--force", action="store_true", help="scan unchanged shards too")

    command("inspect", "show splits, shards, records, fields, features and the state of the index")

    add = command("explain", "show what each rank would read, without reading it")
    add("--world-size", type=_at_least(1), required=True, metavar="N", help="number of ranks")
    add("--num-workers", type=_at_least(0), default=0, metavar="N", help="DataLoader workers on each rank (default: 0)")
    add("--batch-size", type=_at_least(1), metavar="N", help="records in a rank's batch (default: 1)")
    add("--remainder", choices=["pad", "drop", "keep"], help="what to do when records do not divide (default: pad)")
    add("--drop-last", action="store_true", help="leave out a short last batch")
    add("--shuffle", action="store_true", help="plan a shuffled epoch")

    command("verify", "read and decode everything, and list every problem", jobs=True)

    add = command("repack", "write even, plain, indexed shards; the input is never touched", jobs=True)
    add("output", metavar="OUTPUT", help="a local folder that is new or empty")
    add("--shards", type=_at_least(1), metavar="N", help="shards for each split (default: by --shard-size)")
    add("--shard-size", type=_size, default="1GB", metavar="SIZE", help="about how large a shard is (default: 1GB)")
    add("--on-error", choices=["raise", "skip"], default="raise", help="skip: leave out what is damaged, and list it")
    add("--prefix-keys", action="store_true", help="put each input shard's number before its keys, if keys repeat")
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {printable(redact(str(message)))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ShardSafeWarning)
            warnings.showwarning = _show_warning
            report = import_module(f"hf_shardsafe.cli.{arguments.command}").run(arguments)
        if report.lines or report.data:
            print(
                json.dumps(report.data, indent=2) if arguments.json else "\n".join(map(printable, report.lines)),
                flush=True,
            )
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader of the output has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except Exception as error:
        if arguments.debug:
            raise
        expected = isinstance(error, ValueError | OSError | ImportError)
        text = " ".join(str(error).split()) if expected else f"{type(error).__name__}: {error} (--debug shows where)"
        print(f"error: {printable(redact(text))}", file=sys.stderr)
        return 2
    return int(report.status)
