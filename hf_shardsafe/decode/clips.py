"""Decoders for long sound and video that fetch only the parts of their member that are played."""

from __future__ import annotations

import inspect
import io
import os
from functools import cache, partial
from itertools import takewhile
from typing import Any

import datasets
import orjson

from hf_shardsafe.decode.aliases import Feature
from hf_shardsafe.decode.containers import FrameTable, WavLayout, frame_table, wav_layout
from hf_shardsafe.decode.media import StoredMedia, pickle_as_stored
from hf_shardsafe.errors import StorageError, raise_if_machine_fault
from hf_shardsafe.formats.deferred import Deferred

#: As much as torchcodec reads at a time.
_BLOCK = 1 << 16
_HEADER_BLOCKS, _MOST_BLOCKS = 2, 512
#: The first request for a clip takes the member's size over this, since each further one is a wait for the server.
_CLIPS_IN_A_MEMBER = 48
_WITH_FRAME_TABLE = ("mp4", "mov", "m4v")
#: Longer than any packet of a WAV, so that the one in which a clip begins is whole.
_BEFORE_A_CLIP_BYTES = 1 << 17


def can_play_clips(feature: Feature, extension: str) -> bool:
    """Whether a decoder of such a member can start without reading all of it. Those of datasets 3 cannot."""
    if type(feature) not in (datasets.Audio, datasets.Video) or not hasattr(feature, "stream_index"):
        return False
    needs_every_frame = getattr(feature, "seek_mode", "") == "exact"
    return bool(feature.decode) and (not needs_every_frame or extension in _WITH_FRAME_TABLE)


class MemberFile(io.RawIOBase):
    """A seekable view of a member in its shard. It fetches no byte twice, and more at a time as it reads on."""

    def __init__(self, payload: Deferred) -> None:
        self._payload = payload
        self._blocks: dict[int, memoryview] = {}
        self._position = 0
        self._run = range(0)  # the blocks of the latest requests, as far as each went on from the one before
        self.fewest_blocks = _HEADER_BLOCKS
        #: Offsets whose bytes the reader only throws away. It gets zeros for them.
        self.unneeded = range(0)

    def __len__(self) -> int:
        return self._payload.size

    def __getitem__(self, part: slice, /) -> bytes:
        if self._payload.held:
            return self._payload[part]
        start, stop, _ = part.indices(len(self))
        numbers = range(start // _BLOCK, -(-stop // _BLOCK))
        pieces = []
        for number in numbers:
            if number not in self._blocks:
                self._fetch(number, numbers.stop)
            pieces.append(self._blocks[number][max(start - number * _BLOCK, 0) : stop - number * _BLOCK])
        return b"".join(pieces)

    def _fetch(self, first: int, needed_stop: int) -> None:
        run_start = self._run.start if first == self._run.stop else first
        ahead = min(max(first - run_start, self.fewest_blocks), _MOST_BLOCKS)
        numbers = list(
            takewhile(lambda number: number not in self._blocks, range(first, max(first + ahead, needed_stop)))
        )
        data = memoryview(self._payload[first * _BLOCK : (numbers[-1] + 1) * _BLOCK])
        self._blocks.update((number, data[n * _BLOCK : (n + 1) * _BLOCK]) for n, number in enumerate(numbers))
        self._run = range(run_start, numbers[-1] + 1)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: len(self)}[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        start, stop = self._position, len(self) if size < 0 else min(self._position + size, len(self))
        data = bytes(stop - start) if start in self.unneeded and stop in self.unneeded else self[start:stop]
        self._position += len(data)
        return data


def _stored(file: MemberFile, path: str) -> StoredMedia:
    return {"path": path, "bytes": file[:]}


class _OnMemberFile:
    """Mixed into a decoder of torchcodec's that reads from a `MemberFile`."""

    _file: MemberFile
    metadata: Any

    @property
    def _hf_encoded(self) -> StoredMedia:
        """Where `datasets` looks for a decoder's bytes, when it puts the decoder into a table."""
        return _stored(self._file, self.metadata.path)


class _OnWavFile(_OnMemberFile):
    """torchcodec reads sound from its start, and drops what precedes a clip. In a WAV, no sample depends on that."""

    _layout: WavLayout

    def get_samples_played_in_range(self, start_seconds: float = 0.0, stop_seconds: float | None = None) -> Any:
        start, bytes_per_second = self._layout
        self._file.unneeded = range(start, start + int(start_seconds * bytes_per_second) - _BEFORE_A_CLIP_BYTES)
        return super().get_samples_played_in_range(start_seconds, stop_seconds)  # type: ignore[misc]


@cache
def _subclass(mixin: type, decoder_class: type) -> type:
    return type(decoder_class.__name__, (mixin, decoder_class), {})


def _with_frames(feature: Feature, file: MemberFile, table: FrameTable) -> Any:
    """A decoder that is told what stock's finds by reading the whole file. None if FFmpeg's header disagrees."""
    from torchcodec.decoders import VideoDecoder

    if "custom_frame_mappings" not in inspect.signature(VideoDecoder).parameters:  # before torchcodec 0.7
        return None
    columns = zip(table.starts.tolist(), table.durations.tolist(), table.is_key.tolist(), strict=True)
    frames = [{"pts": start, "duration": duration, "key_frame": is_key} for start, duration, is_key in columns]
    options = {
        name: getattr(feature, name) for name in ("stream_index", "dimension_order", "num_ffmpeg_threads", "device")
    }
    decoder = VideoDecoder(file, custom_frame_mappings=orjson.dumps({"frames": frames}), **options)
    start = round(decoder.metadata.begin_stream_seconds_from_header * table.ticks_per_second)
    if (start, decoder.metadata.num_frames_from_header) != (table.starts[0], table.stored):
        return None
    _describe_content(decoder, table)
    return decoder if len(decoder) == len(frames) else None


def _describe_content(decoder: Any, table: FrameTable) -> None:
    """torchcodec decodes by the frames that it is given, but keeps the header's figures. A scan replaces those."""
    metadata, count = decoder.metadata, len(table.starts)
    begin = int(table.starts[0]) / table.ticks_per_second
    end = int(table.starts[-1] + table.durations[-1]) / table.ticks_per_second
    metadata.num_frames = metadata.num_frames_from_content = decoder._num_frames = count
    metadata.begin_stream_seconds = metadata.begin_stream_seconds_from_content = decoder._begin_stream_seconds = begin
    metadata.end_stream_seconds = metadata.end_stream_seconds_from_content = decoder._end_stream_seconds = end
    metadata.duration_seconds, metadata.average_fps = end - begin, count / (end - begin)


def _opened(feature: Feature, file: MemberFile, path: str) -> Any:
    if getattr(feature, "seek_mode", "") == "exact":
        table = frame_table(file)
        decoder = table and _with_frames(feature, file, table)
        if decoder is None:
            return None
    else:
        decoder = feature.decode_example({"bytes": file, "path": path})
    file.fewest_blocks = max(len(file) // _CLIPS_IN_A_MEMBER // _BLOCK, _HEADER_BLOCKS)
    decoder.metadata.path, decoder._file = path, file
    pickle_as_stored(decoder, feature, partial(_stored, file, path))  # and not as the way there, with its credentials
    # FFmpeg also finds compressed sound, such as DTS, in what the header calls plain samples.
    decoder._layout = wav_layout(file) if decoder.metadata.codec.startswith("pcm_") else None
    decoder.__class__ = _subclass(_OnWavFile if decoder._layout else _OnMemberFile, decoder.__class__)
    return decoder


def clip_decoder(feature: Feature, file: MemberFile, path: str) -> Any:
    """The decoder that stock would give, but on a view of the shard. None if it needs all of the member's bytes."""
    try:
        return _opened(feature, file, path)
    except StorageError:
        raise
    except Exception as error:  # the usual way to decode it says what is wrong
        raise_if_machine_fault(error)
        return None
