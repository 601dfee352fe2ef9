"""`tf.train.Example` and `SequenceExample` messages, parsed by protobuf without TensorFlow."""

from __future__ import annotations

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from hf_shardsafe.errors import ShardError

_Field = descriptor_pb2.FieldDescriptorProto

#: The wire format of both messages, flattened: map entries are read as plain lists, which is cheaper.
#: Each field is "TYPE NAME", after a star if it repeats. Fields are numbered from 1.
_MESSAGES = {
    "Bytes": ["*bytes value"],
    "Floats": ["*float value"],
    "Ints": ["*int64 value"],
    "Feature": ["Bytes bytes_list", "Floats float_list", "Ints int64_list"],
    "Named": ["string key", "Feature value"],
    "Context": ["*Named entries"],
    "Steps": ["*Feature steps"],
    "NamedSteps": ["string key", "Steps value"],
    "Sequences": ["*NamedSteps entries"],
    "Example": ["Context context", "Sequences sequences"],
}
_SCALARS = {
    "bytes": _Field.TYPE_BYTES,
    "float": _Field.TYPE_FLOAT,
    "int64": _Field.TYPE_INT64,
    "string": _Field.TYPE_STRING,
}
_LONGEST_EMPTY_EXAMPLE = 4
_OTHER_MESSAGE = "it is not an Example or SequenceExample message."


def _message_class() -> Any:
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, members in _MESSAGES.items():
        message = schema.message_type.add(name=name)
        for number, member in enumerate(members, 1):
            kind, field_name = member.lstrip("*").split()
            field = message.field.add(name=field_name, number=number, type=_SCALARS.get(kind, _Field.TYPE_MESSAGE))
            field.label = _Field.LABEL_REPEATED if member.startswith("*") else _Field.LABEL_OPTIONAL
            if kind not in _SCALARS:
                field.type_name = f".{kind}"
        if name == "Feature":  # it holds one of its three lists
            message.oneof_decl.add(name="kind")
            for field in message.field:
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)  # type: ignore[no-untyped-call,unused-ignore]
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))  # type: ignore[no-untyped-call,unused-ignore]


_parse = _message_class().FromString


def _values(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind == "int64_list":
        return np.asarray(feature.int64_list.value, np.int64)
    if kind == "float_list":
        return np.asarray(feature.float_list.value, np.float32)
    return feature.bytes_list.value[:] if kind else None


def parse_example(data: bytes) -> dict[str, Any]:
    """The features of a message, by name. Numbers come as arrays, and bytes as lists.

    A feature list is a list of those, one for each step.
    """
    try:
        message = _parse(data)
    except DecodeError:
        raise ShardError(_OTHER_MESSAGE) from None
    row = {entry.key: _values(entry.value) for entry in message.context.entries}
    if message.HasField("sequences"):
        context = set(row)
        for entry in message.sequences.entries:
            name = f"feature_lists.{entry.key}" if entry.key in context else entry.key
            row[name] = [_values(step) for step in entry.value.steps]
    if not row and len(data) > _LONGEST_EMPTY_EXAMPLE:
        raise ShardError(_OTHER_MESSAGE)
    return row
