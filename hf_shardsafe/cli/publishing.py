"""Putting files beside a dataset: on disk, in a bucket, or in one commit to the Hub."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from hf_shardsafe.errors import StorageError, redact
from hf_shardsafe.storage.atomic import write_atomically
from hf_shardsafe.storage.filesystem import open_filesystem
from hf_shardsafe.storage.retry import RetryPolicy
from hf_shardsafe.storage.shard import StorageConfig


def write_file(url: str, content: bytes, storage: StorageConfig) -> None:
    try:
        if "://" in url:
            filesystem, path = open_filesystem(url, storage)
            RetryPolicy(url, storage.limits).run(lambda: filesystem.pipe_file(path, content))
        else:
            write_atomically(Path(url), [content])
    except OSError as error:
        raise StorageError(
            f"Cannot write {redact(url)} ({error.strerror or error}). Pass --output with a writable place."
        ) from None


def remove_file(url: str, storage: StorageConfig) -> None:
    if "://" in url:
        filesystem, path = open_filesystem(url, storage)
        filesystem.rm_file(path)
    else:
        os.unlink(url)


def push(
    repo: str, revision: str | None, files: Mapping[str, bytes], outdated: Sequence[str], storage: StorageConfig
) -> None:
    options = storage.options_for("hf")
    operations = [
        *(CommitOperationAdd(path, content) for path, content in files.items()),
        *(CommitOperationDelete(path) for path in outdated),
    ]
    api = HfApi(endpoint=options["endpoint"], token=options["token"])
    api.create_commit(repo, operations, commit_message="Index the shards", repo_type="dataset", revision=revision)  # type: ignore[arg-type,unused-ignore]
