"""Names for shards whose URLs may hold a password or a signature. Rows and tables show these in place of the URLs."""

from __future__ import annotations

import re
from collections import defaultdict
from urllib.parse import urlsplit

from hf_shardsafe.errors import redact
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.storage.shard import Shard, is_http, split_folder

_FILE_NAME = re.compile(r"\.(tar|t[gbx]z|tzst|tfrecord)", re.IGNORECASE)
#: Parameters that change when a link is signed again: those of S3, Google Cloud, CloudFront and Azure, and the like.
_SIGNING = re.compile(
    r"x-amz-.*|x-goog-.*|expires?|policy|key-pair-id|s[eprtv]|spr|sk(oid|tid|[estv])"
    r"|.*(sig|signature|token|secret|password|pwd|auth|key|accessid|keyid)",
    re.IGNORECASE,
)
_TAG_DIGITS = 12


def _split(url: str) -> tuple[str, str]:
    """The URL without its user, password and query, and the query."""
    if not is_http(url):
        return redact(url), url.partition("?")[2]
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}", parts.query


def _tag(query: str) -> str:
    """Stands for the parameters that choose the file, so it is the same in another list and under another signature."""
    choosing = [pair for pair in query.split("&") if pair and not _SIGNING.fullmatch(pair.partition("=")[0])]
    return f"#{digest(sorted(choosing))[:_TAG_DIGITS]}" if choosing else ""


class Aliases:
    """Gives the shards of one load their aliases. Links that differ only in their query get different ones.

    `https://me:pw@host/a.tar?sig=x` is `https://host/a.tar`, and `https://host/get?id=7` is `https://host/get#` with
    a hash of `id=7`. Links that nothing but a signature tells apart are numbered.
    """

    def __init__(self) -> None:
        #: For each URL without a query: the queries that it was seen with, and the ending of each one's alias.
        self._endings: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._taken: set[str] = set()

    def added_to(self, shards: list[Shard]) -> list[Shard]:
        if not any(not shard.is_local and ("?" in shard.url or "@" in shard.url) for shard in shards):
            return shards
        links = [(shard.url, "") if shard.is_local else _split(shard.url) for shard in shards]
        queries = defaultdict(set)
        for bare, query in links:
            queries[bare].add(query)
        aliases = [self._alias(bare, query, has_namesakes=len(queries[bare]) > 1) for bare, query in links]
        return [
            shard if alias == shard.url else shard._replace(alias=alias)
            for shard, alias in zip(shards, aliases, strict=True)
        ]

    def _alias(self, bare: str, query: str, *, has_namesakes: bool) -> str:
        endings = self._endings[bare]
        if query not in endings:
            path_says_all = not (has_namesakes or endings) and _FILE_NAME.search(split_folder(bare)[1])
            ending = "" if path_says_all else _tag(query)
            endings[query] = f"{ending}#{len(endings) + 1}" if bare + ending in self._taken else ending
            self._taken.add(bare + endings[query])
        return bare + endings[query]
