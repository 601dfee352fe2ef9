"""Putting files beside a dataset: on disk, in a bucket, or in one commit to the Hub."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from hf_shardsafe.errors import StorageError, redact
from hf_shardsafe.storage.atomic import write_atomically
from hf_shardsafe.storage.filesystem import open_filesystem
from hf_shardsafe.storage.retry import RetryPolicy
from hf_shardsafe.storage.shard import StorageConfig

#: A file's bytes, or where they lie if they may be too many for memory.
Content = bytes | Path
_COPY_BYTES = 8 << 20


def _write_local(path: Path, content: Content) -> None:
    if isinstance(content, bytes):
        write_atomically(path, [content])
        return
    with content.open("rb") as file:
        write_atomically(path, iter(partial(file.read, _COPY_BYTES), b""))


def _write_remote(url: str, content: Content, storage: StorageConfig) -> None:
    filesystem, path = open_filesystem(url, storage)
    if isinstance(content, bytes):
        upload = partial(filesystem.pipe_file, path, content)
    else:
        upload = partial(filesystem.put_file, str(content), path)
    RetryPolicy(url, storage.limits).run(upload)


def write_file(url: str, content: Content, storage: StorageConfig) -> None:
    try:
        if "://" in url:
            _write_remote(url, content, storage)
        else:
            _write_local(Path(url), content)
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


class HubRepo:
    """A dataset repo to push to."""

    def __init__(self, name: str, revision: str | None, storage: StorageConfig) -> None:
        options = storage.options_for("hf")
        self._api = HfApi(endpoint=options["endpoint"], token=options["token"])
        self.name, self._revision = name, revision

    def file_sizes(self) -> dict[str, int] | None:
        """The size of each file, by its path. None if there is no such repo."""
        tree = self._api.list_repo_tree(self.name, recursive=True, revision=self._revision, repo_type="dataset")
        try:
            return {entry.path: entry.size for entry in tree if hasattr(entry, "size")}
        except RepositoryNotFoundError:
            return None

    def create_private(self) -> None:
        self._api.create_repo(self.name, private=True, repo_type="dataset", exist_ok=True)

    def commit(self, files: Mapping[str, Content], removed: Sequence[str], message: str) -> None:
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            CommitOperationAdd(path, content) for path, content in files.items()
        ]
        operations += [CommitOperationDelete(path) for path in removed]
        self._api.create_commit(
            self.name, operations, commit_message=message, repo_type="dataset", revision=self._revision
        )
