"""What a `Map`, `Filter` or `Chunks` step applies to its rows, for rewrites that treat the three alike."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hf_shardsafe.pipeline.chunks import Chunks
from hf_shardsafe.pipeline.filter import Filter
from hf_shardsafe.pipeline.map import Map, OnChunk
from hf_shardsafe.pipeline.node import Node


def work_of(node: Node) -> object:
    """None for any other step."""
    if isinstance(node, Map):
        return node.op
    if isinstance(node, Filter):
        return node.keep
    if isinstance(node, Chunks):
        return node.convert.op if isinstance(node.convert, OnChunk) else node.convert
    return None


def with_work(node: Node, work: Any) -> Node:
    if work is work_of(node):
        return node
    if isinstance(node, Map):
        return replace(node, op=work)
    if isinstance(node, Filter):
        return replace(node, keep=work)
    assert isinstance(node, Chunks)
    return replace(node, convert=OnChunk(work) if isinstance(node.convert, OnChunk) else work)
