"""S3 and Google Cloud Storage, whose answers name the object's version, so that a range takes one request."""

from __future__ import annotations

import fsspec.asyn

from hf_shardsafe.storage.filesystem import FsspecFile


class S3File(FsspecFile):
    def _read_range(self, start: int, stop: int) -> bytes:
        bucket, key, version_id = self._filesystem.split_path(self._path)
        where = {"Bucket": bucket, "Key": key, **({"VersionId": version_id} if version_id else {})}
        if self._filesystem.requester_pays:  # older releases of s3fs leave this to each caller
            where["RequestPayer"] = "requester"
        try:
            response = self._filesystem.call_s3("get_object", Range=f"bytes={start}-{stop - 1}", **where)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):  # the object has shrunk
                self._inspect()
            raise
        try:
            data: bytes = fsspec.asyn.sync(self._filesystem.loop, response["Body"].read)
        finally:
            self._filesystem.loop.call_soon_threadsafe(response["Body"].close)
        self._confirm(response.get("ETag", "").strip('"'))
        return data


class GcsFile(FsspecFile):
    def _read_range(self, start: int, stop: int) -> bytes:
        url, wanted = self._filesystem.url(self._path), {"Range": f"bytes={start}-{stop - 1}"}
        version = self.metadata.version or ""
        condition = {"ifGenerationMatch": version} if version.isdigit() else {}
        try:
            headers, data = self._filesystem.call("GET", url, headers=wanted, **condition)
        except FileExistsError:  # gcsfs's word for a condition that failed
            self._inspect()
            raise
        self._confirm(headers.get("X-Goog-Generation"))
        return bytes(data)


def file_class(filesystem: object) -> type[FsspecFile]:
    kinds = {kind.__name__ for kind in type(filesystem).__mro__}
    if "S3FileSystem" in kinds and hasattr(filesystem, "call_s3"):
        return S3File
    return GcsFile if "GCSFileSystem" in kinds else FsspecFile
