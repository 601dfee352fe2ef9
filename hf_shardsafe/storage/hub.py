"""Hub URLs: pinning them to a commit, and turning them into resolver requests."""

from __future__ import annotations

import re
from functools import partial
from typing import NamedTuple
from urllib.parse import quote, unquote

from hf_shardsafe.errors import StorageError
from hf_shardsafe.storage.retry import RetryPolicy
from hf_shardsafe.storage.shard import StorageConfig, server_of

#: The Hub's own addresses, to which a mirror may redirect.
HUB_ORIGINS = ("https://huggingface.co", "https://hf.co")

_REPO_URL = re.compile(
    r"hf://(?!buckets/)(?:(?P<kind>datasets|spaces|models)/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)
_BUCKET_URL = re.compile(r"hf://(?P<root>buckets/[^/]+/[^/]+)/(?P<path>.+)", re.DOTALL)


class HubPath(NamedTuple):
    kind: str
    repo: str
    revision: str
    path: str

    @property
    def root(self) -> str:
        """The repo as the Hub's file system spells it."""
        return f"{'' if self.kind == 'models' else self.kind + '/'}{self.repo}"


def parse_hub(url: str) -> HubPath | None:
    """The repo, revision and path in an `hf://` URL. None for other URLs, and for a bucket, which has no revisions."""
    if (match := _REPO_URL.fullmatch(url)) is None:
        return None
    return HubPath(match["kind"] or "models", match["repo"], unquote(match["revision"] or "main"), match["path"] or "")


def is_on_hub(url: str) -> bool:
    """Whether the Hub's resolver serves the file, from a repo or from a bucket."""
    return bool(_REPO_URL.fullmatch(url) or _BUCKET_URL.fullmatch(url))


def as_hub_url(url: str, storage: StorageConfig) -> str:
    """A `/resolve/` link of the Hub as an `hf://` URL, so that it gets the token. Others stay as they are."""
    addresses = HUB_ORIGINS if storage.endpoint in HUB_ORIGINS else (storage.endpoint,)
    address = next((address for address in addresses if url.startswith(address + "/")), None)
    if address and "/resolve/" in url:
        path = url[len(address) + 1 :].partition("?")[0]
        repo, _, rest = path.partition("/resolve/")
        if repo.startswith("buckets/"):
            return f"hf://{repo}/{unquote(rest)}"
        revision, _, name = rest.partition("/")
        return f"hf://{repo}@{revision}/{unquote(name)}"
    return url


def pin(url: str, storage: StorageConfig, commits: dict[tuple[str, str], str]) -> str:
    """Name the commit that the URL's revision points at now. `commits` remembers the answers."""
    from huggingface_hub import HfApi

    path = parse_hub(url)
    if path is None or re.fullmatch(r"[0-9a-f]{40}", path.revision):
        return url
    if (key := (path.root, path.revision)) not in commits:
        options = storage.options_for("hf")
        api = HfApi(endpoint=options["endpoint"], token=options["token"])
        ask = partial(
            api.repo_info,
            path.repo,
            repo_type=path.kind.removesuffix("s"),
            revision=path.revision,
            timeout=storage.limits.stall_seconds,
        )
        commits[key] = str(RetryPolicy(url, storage.limits).run(ask).sha)
    return f"hf://{path.root}@{commits[key]}/{path.path}"


def hub_origins(storage: StorageConfig) -> set[str]:
    """The servers that may see the token."""
    return {*HUB_ORIGINS, server_of(storage.options_for("hf")["endpoint"])}


def hub_request(url: str, storage: StorageConfig) -> tuple[str, dict[str, str]]:
    """The resolver's URL for a file, and the headers that carry the token."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined,unused-ignore]

    if constants.HF_HUB_OFFLINE:
        raise StorageError(f"Cannot read {url}: HF_HUB_OFFLINE is set.")
    if path := parse_hub(url):
        resource = f"{path.root}/resolve/{quote(path.revision, safe='')}/{quote(path.path)}"
    elif bucket := _BUCKET_URL.fullmatch(url):
        resource = f"{bucket['root']}/resolve/{quote(bucket['path'])}"
    else:
        raise StorageError(f"Cannot read {url}: it names no Hub repo or bucket.")
    options = storage.options_for("hf")
    headers = build_hf_headers(token=options["token"], library_name="hf_shardsafe")
    return f"{options['endpoint']}/{resource}", {name.title(): value for name, value in headers.items()}
