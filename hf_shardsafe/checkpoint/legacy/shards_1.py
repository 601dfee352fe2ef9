"""Shards as they were read when version 1 states were saved, so that such a state resumes with the same records."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from hf_shardsafe.checkpoint.state import data_of
from hf_shardsafe.formats.base import no_field
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.reader.opening import open_catalog, take_sample
from hf_shardsafe.sources.shard_files import ShardFiles
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session


def with_shards_of_version_1(node: Node, data: str) -> Node:
    """The pipeline with its shards listed as version 1 did. `data` is the state's key of that name."""
    candidate = node.map_tree(partial(_old_source, plain_names_only=False))
    if data != data_of(candidate):
        fewer = node.map_tree(partial(_old_source, plain_names_only=True))
        return fewer if data == data_of(fewer) else candidate
    return candidate


def _old_source(node: Node, *, plain_names_only: bool) -> Node:
    if not isinstance(node, ShardFiles):
        return node
    catalog = _old_catalog(node.catalog, plain_names_only=plain_names_only)
    parsing = replace(node.parsing, keep_hidden=catalog.parsing.keep_hidden, usual=catalog.parsing.usual)
    return replace(node, catalog=catalog, parsing=parsing)


def _old_catalog(catalog: Catalog, *, plain_names_only: bool) -> Catalog:
    """The same shards under the version 1 rule, in which hidden members are records. The identity stays.

    From a folder or a card, version 1 also took only names that end like a tar's, if there were any: it read
    `a.tar`, and left out `b.tar.000`. Pass `plain_names_only` if the state does not fit without it.
    """
    if not isinstance(catalog.shard_format, Tar):
        return catalog
    if plain_names_only:
        catalog = _with_plain_names(catalog)
    parsing = replace(catalog.parsing, keep_hidden=True)
    with Session() as session:
        headers_only = replace(parsing, wanted=no_field)
        sample = take_sample(session, catalog.storage, catalog.shards, catalog.shard_format, headers_only)
    # Both of these depend on which members are records, and shape the order or the count.
    return replace(catalog, parsing=replace(parsing, usual=sample.usual_fields), record_bytes=sample.record_bytes)


def _with_plain_names(catalog: Catalog) -> Catalog:
    plain = [shard for shard in catalog.shards if not shard.parts and Tar.file_names.search(shard.name)]
    if len(plain) in (0, len(catalog.shards)):
        return catalog
    storage = catalog.storage
    fewer, _ = open_catalog(
        tuple(plain),
        catalog.shard_format,
        storage,
        Lister(storage),
        catalog.parsing,
        index="auto",
        sampled_fields=no_field,
        key_split_is_explicit=True,
    )
    return replace(fewer, cuttable=fewer.cuttable and catalog.cuttable)
