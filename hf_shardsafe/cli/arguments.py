"""The commands and their flags. This imports no heavy library, so that `--help` is quick."""

from __future__ import annotations

import json
import os
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable

from hf_shardsafe import __version__

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_MOST_DEFAULT_JOBS = 16


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise ArgumentTypeError(f"expected a whole number from {least} up, not {text!r}")
        return int(text)

    return parse


def _size(text: str) -> int:
    match = re.fullmatch(r"(?P<number>\d+(\.\d+)?) ?(?P<unit>[kmgt]?)b?", text.lower())
    size = int(float(match["number"]) * _UNITS[match["unit"]]) if match else 0
    if size < 1:
        raise ArgumentTypeError(f"expected a size such as 500MB or 2GB, not {text!r}")
    return size


def _object(text: str) -> dict[str, object]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise ArgumentTypeError("expected a JSON object") from None  # the text may hold a secret


def _add_source(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder, a quoted glob or brace range, a URL, or a Hub repo id")
    add("--revision", help="the branch, tag or commit of a Hub repo")
    add("--storage-options", type=_object, default={}, metavar="JSON", help="options for the fsspec file system")
    add("--limits", type=_object, metavar="JSON", help="limits to change, such as '{\"retries\": 20}'")
    add("--ignore-zeros", action="store_true", help="read past end-of-archive blocks, as in concatenated tars")
    add("--no-parse", action="store_true", help="take TFRecords as bytes, if they are not Example messages")
    add("--key-split", choices=["first", "last"], help="the dot of a member's name that ends its key (default: first)")


def _add_splits(parser: ArgumentParser) -> None:
    parser.add_argument("--config", help="the dataset card's config to use")
    parser.add_argument("--split", help="only this split")


def _add_jobs(parser: ArgumentParser) -> None:
    jobs = min(os.cpu_count() or 1, _MOST_DEFAULT_JOBS)
    parser.add_argument("--jobs", type=_at_least(1), default=jobs, help="shards at a time (default: %(default)s)")


def _add_output(parser: ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help="a local folder that is new or empty")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier output")
    parser.add_argument("--shards", type=_at_least(1), metavar="N", help="shards for each split")
    parser.add_argument("--shard-size", type=_size, metavar="SIZE", help="about how large a shard is (default: 1GB)")


def _index(parser: ArgumentParser) -> None:
    _add_source(parser)
    _add_jobs(parser)
    add = parser.add_argument
    add("--output", metavar="PLACE", help="write to this folder or URL instead, for load_dataset(index=PLACE)")
    add("--push", nargs="?", const="", metavar="REPO", help="upload to a Hub repo (default: the source)")
    add("--card", action="store_true", help="also write features and split counts into README.md")
    add("--metadata", action="store_true", help="also write a table of keys, small fields and sizes, as Parquet")
    add("--force", action="store_true", help="scan unchanged shards too")


def _inspect(parser: ArgumentParser) -> None:
    _add_source(parser)
    _add_splits(parser)


def _explain(parser: ArgumentParser) -> None:
    _add_source(parser)
    _add_splits(parser)
    add = parser.add_argument
    add("--world-size", type=_at_least(1), required=True, metavar="N", help="number of ranks")
    add("--num-workers", type=_at_least(0), default=0, metavar="N", help="DataLoader workers on each rank (default: 0)")
    add("--batch-size", type=_at_least(1), metavar="N", help="records in a rank's batch (default: 1)")
    add("--remainder", choices=["pad", "drop", "keep"], help="what to do when records do not divide (default: pad)")
    add("--drop-last", action="store_true", help="leave out a short last batch")
    add("--shuffle", action="store_true", help="plan a shuffled epoch")


def _verify(parser: ArgumentParser) -> None:
    _add_source(parser)
    _add_splits(parser)
    _add_jobs(parser)
    parser.add_argument("--duplicates", action="store_true", help="also list records whose media is identical")


def _repack(parser: ArgumentParser) -> None:
    _add_source(parser)
    _add_output(parser)
    _add_splits(parser)
    _add_jobs(parser)
    add = parser.add_argument
    add("--on-error", choices=["raise", "skip"], default="raise", help="skip: leave out what is damaged, and list it")
    add("--prefix-keys", action="store_true", help="put each input shard's number before its keys, if keys repeat")


def _pack(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="FOLDER", help="files in class folders, with a metadata.csv, or with captions of one name")
    _add_output(parser)
    add("--key-split", choices=["first", "last"], default="last", help="first: a.mask.png belongs to a.jpg")
    add("--encoding", metavar="NAME", help="of a metadata file that is not UTF-8, such as windows-1252")
    add("--exclude", action="append", default=[], metavar="PATTERN", help="leave out such files and folders")
    add("--skip-unmatched", action="store_true", help="leave out the files that belong to no record")
    add("--split", metavar="NAME", help="put all files into this split, whatever their folders are named")
    add("--labels", choices=["name", "path", "none"], help="what names a class: its folder's name, or its whole path")
    add("--push", metavar="REPO", help="also upload to this Hub repo, which is created as private if it is new")


_COMMANDS = [
    ("index", "write record counts and offsets to .shardsafe/ beside the shards", _index),
    ("inspect", "show splits, shards, records, fields, features and the state of the index", _inspect),
    ("explain", "show what each rank would read, without reading it", _explain),
    ("verify", "read and decode everything, and list every problem", _verify),
    ("repack", "write even, plain, indexed shards; the input is never touched", _repack),
    ("pack", "write even, indexed shards from a folder of loose files", _pack),
]


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="hf-shardsafe",
        description="Index, inspect, check, pack and repack WebDataset and TFRecord shards.",
        epilog="Exit status: 0 for success, 1 if verify found a problem, 2 for any other failure.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose, add_flags in _COMMANDS:
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        add_flags(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--debug", action="store_true", help="show a traceback on failure")
    return parser
