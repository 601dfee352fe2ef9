"""`hf-shardsafe index`."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence

from hf_shardsafe.cli import Report, publishing
from hf_shardsafe.cli.card import file_key, updated_card
from hf_shardsafe.cli.ranks import launched_ranks
from hf_shardsafe.cli.source import all_shards, hub_repo, root_of, storage_for
from hf_shardsafe.errors import ShardSafeError, redact
from hf_shardsafe.formats.base import ParseOptions
from hf_shardsafe.hf.registration import BUILDERS
from hf_shardsafe.storage.hub import parse_hub
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, is_http
from hf_shardsafe.tables.indexer import Indexer


def _destination(arguments: Namespace, shards: Sequence[Shard]) -> str | None:
    """The repo to push to. Mistakes are refused before the scan, not after it."""
    hub, root = parse_hub(shards[0].url), root_of(arguments)
    if arguments.card and not (hub_repo(arguments.source) or os.path.isdir(arguments.source)):
        raise ShardSafeError("--card needs a local folder or a Hub repo id as SOURCE.")
    if arguments.push is None:
        if not arguments.output and (hub or is_http(shards[0].url)):
            raise ShardSafeError(
                f"Cannot write beside {redact(shards[0].url)}. Pass --output{' or --push' * bool(hub)}."
            )
        if hub and arguments.card:
            raise ShardSafeError("The card of a Hub repo can only be changed with --push.")
        return None
    if arguments.output:
        raise ShardSafeError("Pass either --output or --push.")
    if not hub and not (arguments.push and root and "://" not in root):
        raise ShardSafeError("--push needs a Hub source, or a local folder that mirrors a repo and --push REPO.")
    return str(arguments.push or (hub and hub.repo))


def run(arguments: Namespace) -> Report:
    storage = storage_for(arguments)
    lister = Lister(storage)
    kind, shards = all_shards(arguments, lister)
    repo, root, output = _destination(arguments, shards), root_of(arguments), arguments.output
    output = output and (output.rstrip("/") if "://" in output else os.path.abspath(output))
    parsing = ParseOptions(storage.limits, ignore_zeros=arguments.ignore_zeros)
    with Session() as session:
        indexer = Indexer(session, storage, lister, shards, BUILDERS[kind].FORMAT, parsing, output)
        with launched_ranks(storage.limits.wait_seconds) as (rank, exchange):
            scanned = indexer.scan(arguments.jobs, arguments.force, exchange)
        if rank:
            return Report({}, [])
        files, outdated = indexer.files()
        entries = {file_key(shard.url): indexer.catalog.entry(session, n) for n, shard in enumerate(shards)}
        on_hub = parse_hub(shards[0].url)
        for url, content in files.items() if output or not on_hub else ():
            publishing.write_file(url, content, storage)
        for url in outdated if output or not on_hub else ():
            publishing.remove_file(url, storage)
        if arguments.card and root:
            card = lister.find(root, "README.md")
            text = (card and session.read_if_present(card, storage)) or b""
            entries |= {file_key(os.path.realpath(url)): entry for url, entry in entries.items() if not on_hub}
            files[f"{root}/README.md"] = content = updated_card(text.decode(), arguments, entries).encode()
            if not on_hub:
                publishing.write_file(f"{root}/README.md", content, storage)
    if repo:
        in_repo = {url: file_key(url) if on_hub else os.path.relpath(url, root) for url in [*files, *outdated]}
        removed = [in_repo[url] for url in outdated if on_hub and on_hub.repo == repo]
        revision = on_hub.revision if on_hub else arguments.revision
        publishing.push(repo, revision, {in_repo[url]: content for url, content in files.items()}, removed, storage)
    records = sum(indexer.catalog.entry(session, number).records for number in range(len(shards)))
    written = list(map(redact, files))
    data = {"shards": len(shards), "scanned": scanned, "records": records, "files": written, "pushed_to": repo}
    lines = [f"{records:,} records in {len(shards):,} shards ({scanned:,} new or changed)"]
    return Report(data, lines + [f"{'pushed' if repo else 'wrote'} {url}" for url in written])
