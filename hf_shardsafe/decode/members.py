"""The bytes of a tar member as a value, chosen by the member's extension."""

from __future__ import annotations

import io
import json
import re
import zipfile
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import orjson

from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.compression import SUFFIXES, detect, inflate_member
from hf_shardsafe.limits import Limits

Decoder = Callable[[bytes], Any]

NPY_START = b"\x93NUMPY"
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 19
_JSON_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def _check_depth(data: bytes, limits: Limits) -> None:
    if data.count(b"[") + data.count(b"{") > limits.json_depth:
        brackets = _JSON_STRING.sub(b"", data).translate(None, _NOT_BRACKETS)
        if max(accumulate(1 if byte in b"[{" else -1 for byte in brackets), default=0) > limits.json_depth:
            raise ShardError(limits.refusal("json_depth", "its JSON nesting depth"))


def json_decoder(limits: Limits) -> Decoder:
    """Accepts and returns just what `json.loads` does."""
    depth, fast = limits.json_depth, orjson.loads

    def decode(data: bytes) -> Any:
        if len(data) > depth:
            _check_depth(data, limits)
        # orjson would round integers past 64 bits, and refuses NaN, a BOM, UTF-16 and lone surrogates.
        if data.translate(_DIGITS_AS_ZEROS).find(_LONG_NUMBER) < 0:
            try:
                return fast(data)
            except ValueError:
                pass
        return json.loads(data)

    return decode


def load_json(data: bytes) -> Any:
    return json_decoder(Limits())(data)


@lru_cache(maxsize=4096)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = io.BytesIO(header)
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def load_npy(data: bytes) -> Any:
    """An array from a .npy file. Parsing its header is most of what `np.load` costs, and headers repeat."""
    # After 6 magic bytes and 2 of version comes the header's length: 2 bytes in version 1, and 4 later.
    length_end = 10 if data[6:7] == b"\1" else 12
    start = length_end + int.from_bytes(data[8:length_end], "little")
    shape, fortran, dtype = _npy_header(data[: min(start, 1 << 14)])
    if dtype.hasobject:
        raise ShardError("it holds pickled Python objects, which are never loaded. Save plain arrays or JSON instead.")
    if dtype.names:  # field names may be UTF-8, which only numpy's own reader handles
        np.frombuffer(data, dtype, prod(shape), start)
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    array = np.frombuffer(data, dtype, prod(shape), start).astype(native)
    return array.reshape(shape, order="F" if fortran else "C")


def empty_like_npy(head: bytes) -> Any:
    """An array with the type and the number of axes of the .npy file that begins so."""
    shape, _, dtype = _npy_header(head)
    return np.zeros([0] * len(shape), dtype)


def _check_expansion(data: bytes, limits: Limits) -> None:
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > limits.expanded_bytes + len(data):
                raise ShardError(limits.refusal("expanded_bytes", "its expanded size"))


def load_npz(data: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.removesuffix(".npy"): load_npy(archive.read(name)) for name in archive.namelist()}


def load_pth(data: bytes) -> Any:
    import torch

    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    return plain(torch.load(io.BytesIO(data), weights_only=True, map_location="cpu"))


def load_tenbin(data: bytes) -> Any:
    from webdataset import tenbin

    return tenbin.decode_buffer(data)


def load_msgpack(data: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(data)


def load_cbor(data: bytes) -> Any:
    import cbor2

    return cbor2.loads(data)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), load_json),
    **dict.fromkeys(("ten", "tb"), load_tenbin),
    **dict.fromkeys(("mp", "msg"), load_msgpack),
    "npy": load_npy,
    "npz": load_npz,
    "cbor": load_cbor,
    "pth": load_pth,
}
#: These never return an array.
PLAIN_DECODERS = (bytes.decode, int, load_json, load_msgpack, load_cbor)


@lru_cache(maxsize=4096)
def content_type(field: str) -> tuple[str, bool]:
    """The extension that says what a field holds, and whether a compression suffix follows it."""
    *rest, last = field.lower().split(".")
    if last in SUFFIXES:
        return rest[-1] if rest else "", True
    return last, False


def _inflated(data: bytes, decode: Decoder | None, limits: Limits) -> Any:
    if (codec := detect(data)) and codec != "zlib":
        data = inflate_member(data, codec, limits)
    elif decode is None:
        raise ShardError("its name says that it is compressed, but its first bytes match no known codec.")
    return data if decode is None else decode(data.removeprefix(BOM_UTF8) if decode is int else data)


def _bounded(data: bytes, decode: Decoder, limits: Limits) -> Any:
    _check_expansion(data, limits)
    return decode(data)


def guarded(decode: Decoder | None, field: str, limits: Limits, *, by_content: bool) -> Decoder:
    """The decoder within the limits, after inflating if the field's name asks for that. None gives the bytes.

    `by_content` also inflates a member whose name does not ask for it.
    """
    if decode is load_json:
        decode = json_decoder(limits)
    elif decode is load_npz or decode is load_pth:
        decode = partial(_bounded, decode=decode, limits=limits)
    compressed = content_type(field)[1]
    if compressed or (by_content and decode):
        return partial(_inflated, decode=decode, limits=limits)
    return decode or bytes
