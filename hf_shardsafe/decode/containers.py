"""What the container of a sound or a video states about it, read without FFmpeg."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from hf_shardsafe.plan.hashing import Integers

#: A WAV or AVI that was written to a pipe states a size of about 2 GiB or more.
_UNKNOWN_RIFF_SIZE = 0x7FFF0000
_MATROSKA, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_OGG_PAGE = b"OggS\0"
_OGG_HEADER_BYTES = 27
#: The formats of a WAV whose samples have a fixed size: integers and floats.
_PLAIN_SAMPLES = (1, 3)
_EXTENSIBLE_WAV = 0xFFFE
#: Nine hours at 30 frames a second. A damaged header must not ask for a table of any size.
_MOST_FRAMES = 1_000_000


class Sliceable(Protocol):
    """A file's bytes, which need not be in memory."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> bytes: ...


class Box(NamedTuple):
    """A part of an MP4 or QuickTime file. Its content lies from `start` to `stop`."""

    kind: bytes
    start: int
    stop: int


def boxes(data: Sliceable, start: int, stop: int) -> Iterator[Box]:
    """The boxes that follow each other from offset `start`. In a file that is cut, the last one ends past `stop`."""
    while start + 8 <= stop:
        header = data[start : start + 16]
        size, header_size = int.from_bytes(header[:4], "big") or stop - start, 8
        if size == 1:
            size, header_size = int.from_bytes(header[8:], "big"), 16
        if size < header_size:
            return
        yield Box(header[4:8], start + header_size, start + size)
        start += size


def stated_size(data: bytes) -> int:
    """How many bytes a sound or video file must have, by its container. It is 0 where that does not say."""
    if data.startswith(b"RIFF"):
        size = int.from_bytes(data[4:8], "little")
        return size if size < _UNKNOWN_RIFF_SIZE else 0
    if data[4:8] == b"ftyp":
        return max((box.stop for box in boxes(data, 0, len(data)) if box.kind in (b"mdat", b"moov")), default=0)
    if data.startswith(_MATROSKA):
        return _segment_end(data)
    if data.startswith(_OGG_PAGE):  # each page lists the lengths of its parts, after their number
        lengths = data.rfind(_OGG_PAGE) + _OGG_HEADER_BYTES
        count = sum(data[lengths - 1 : lengths])
        return lengths + count + sum(data[lengths : lengths + count])
    return 0


def _segment_end(data: bytes) -> int:
    """The end of a Matroska file. Its size has one byte more than it has leading zero bits, and all ones if unknown."""
    start = data.index(_MATROSKA_SEGMENT) + len(_MATROSKA_SEGMENT)
    length = 9 - data[start].bit_length()
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(data[start : start + length], "big") & unknown
    return 0 if size == unknown else start + length + size


class WavLayout(NamedTuple):
    """Where the samples of a WAV begin, and how many bytes a second of them takes."""

    start: int
    bytes_per_second: int


def wav_layout(data: Sliceable) -> WavLayout | None:
    """Where a WAV file's samples lie. None unless the file is a WAV of uncompressed samples."""
    if data[:4] not in (b"RIFF", b"RF64") or data[8:12] != b"WAVE":
        return None
    start, bytes_per_second = 12, 0
    while start + 8 <= len(data):
        kind, size = struct.unpack("<4sI", data[start : start + 8])
        start += 8
        if kind == b"data":
            return WavLayout(start, bytes_per_second) if bytes_per_second else None
        if kind == b"fmt ":
            tag, channels, rate, _, _, bits = struct.unpack("<HHIIHH", data[start : start + 16])
            if tag == _EXTENSIBLE_WAV:
                tag = int.from_bytes(data[start + 24 : start + 26], "little")
            bytes_per_second = rate * channels * bits // 8 if tag in _PLAIN_SAMPLES else 0
        start += size + size % 2
    return None


class FrameTable(NamedTuple):
    """The frames that a video shows, in that order. Times are in ticks."""

    starts: Integers
    durations: Integers
    is_key: Integers
    ticks_per_second: int
    #: How many frames are stored. A file that was cut without encoding it anew stores more than it shows.
    stored: int


def frame_table(data: Sliceable) -> FrameTable | None:
    """The frames of an MP4 or QuickTime file, by its header. None wherever a scan by FFmpeg might find others."""
    top = []
    for box in boxes(data, 0, len(data)):
        if box.kind == b"moof" or box.stop > len(data):  # the file is in fragments, or cut
            return None
        top.append(box)
    movies = [data[box.start : box.stop] for box in top if box.kind == b"moov"]
    if len(movies) != 1:
        return None
    tracks = [track for track in _contents(movies[0], b"trak") if _content(track, b"mdia", b"hdlr")[8:12] == b"vide"]
    if len(tracks) != 1:
        return None
    return _frames_of(tracks[0], _ticks_per_second(_content(movies[0], b"mvhd")))


def _frames_of(track: bytes, movie_ticks_per_second: int) -> FrameTable | None:
    ticks_per_second = _ticks_per_second(_content(track, b"mdia", b"mdhd"))
    samples = _content(track, b"mdia", b"minf", b"stbl")
    stored = int.from_bytes(_content(samples, b"stsz")[8:12], "big")
    if not 0 < stored <= _MOST_FRAMES:
        return None
    durations, delays = (_per_frame(_content(samples, kind), stored) for kind in (b"stts", b"ctts"))
    if durations is None or delays is None or durations.min() <= 0:
        return None
    # Where frames are both reordered and uneven, releases of FFmpeg differ on how long the last one is shown.
    if _content(samples, b"ctts") and durations.min() != durations.max():
        return None
    starts = durations.cumsum() - durations + delays
    is_key = np.ones(stored, np.int64)
    if key_numbers := _content(samples, b"stss"):
        is_key = np.isin(np.arange(1, stored + 1), np.frombuffer(key_numbers, ">u4", offset=8)).astype(np.int64)
    shown = starts.argsort(kind="stable")
    if edit_list := _content(track, b"edts", b"elst"):
        edit = _only_edit(edit_list, ticks_per_second / movie_ticks_per_second)
        if edit is None or starts.max() >= edit.stop:
            return None
        shown = shown[starts[shown] >= edit.start]
        starts += edit.wait - starts[shown[0]]
    return FrameTable(starts[shown], durations[shown], is_key[shown], ticks_per_second, stored)


class _Edit(NamedTuple):
    """After `wait` ticks, the track is played from `start` to `stop`."""

    wait: int
    start: int
    stop: int


def _only_edit(edit_list: bytes, ticks_per_movie_tick: float) -> _Edit | None:
    """None if the list plays several stretches, or at another speed."""
    entries = list(struct.iter_unpack(">QqI" if edit_list[0] else ">IiI", edit_list[8:]))
    wait = entries.pop(0)[0] if entries and entries[0][1] == -1 else 0
    if len(entries) != 1:
        return None
    ((length, start, speed),) = entries
    stop = start + round(length * ticks_per_movie_tick)
    return _Edit(round(wait * ticks_per_movie_tick), start, stop) if speed == 1 << 16 else None


def _contents(data: bytes, kind: bytes) -> Iterator[bytes]:
    return (data[box.start : box.stop] for box in boxes(data, 0, len(data)) if box.kind == kind)


def _content(data: bytes, *path: bytes) -> bytes:
    """What the box at the end of a path of kinds holds. It is empty if there is no such box."""
    for kind in path:
        data = next(_contents(data, kind), b"")
    return data


def _ticks_per_second(header: bytes) -> int:
    """From the header of a movie or a track. It follows two dates, whose size depends on the header's version."""
    return int.from_bytes(header[20:24] if header[0] else header[12:16], "big")


def _per_frame(table: bytes, frames: int) -> Integers | None:
    """A value for each frame, from a table of counts and values. All 0 with no table, and None with a wrong one."""
    if not table:
        return np.zeros(frames, np.int64)
    counts, values = np.frombuffer(table, ">i4", offset=8).astype(np.int64).reshape(-1, 2).T
    return values.repeat(counts) if counts.sum() == frames else None
