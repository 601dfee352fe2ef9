"""Hub URLs: pinning them to a commit, and turning them into resolver requests."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from hf_shardsafe.errors import StorageError
from hf_shardsafe.storage.retry import RetryPolicy
from hf_shardsafe.storage.shard import StorageConfig

_URL = re.compile(
    r"hf://(?!buckets/)(?:(datasets|spaces|models)/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?",
    re.DOTALL,
)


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
    match = _URL.fullmatch(url)
    return match and HubPath(match[1] or "models", match[2], unquote(match[3] or "main"), match[4] or "")


def as_hub_url(url: str, storage: StorageConfig) -> str:
    """A `/resolve/` link of the Hub as an `hf://` URL, so that it gets the token. Others stay as they are."""
    if url.startswith(storage.endpoint + "/") and "/resolve/" in url:
        path = url[len(storage.endpoint) + 1 :].partition("?")[0]
        repo, _, rest = path.partition("/resolve/")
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
        commits[key] = RetryPolicy(url, storage.limits).run(
            lambda: str(api.repo_info(path.repo, repo_type=path.kind[:-1], revision=path.revision).sha)
        )
    return f"hf://{path.root}@{commits[key]}/{path.path}"


def hub_request(url: str, storage: StorageConfig) -> tuple[str, dict[str, str]]:
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined,unused-ignore]

    path = parse_hub(url)
    if path is None or constants.HF_HUB_OFFLINE:
        raise StorageError(f"Cannot read {url}: " + ("HF_HUB_OFFLINE is set." if path else "it names no Hub repo."))
    options = storage.options_for("hf")
    resolver = f"{options['endpoint']}/{path.root}/resolve/{quote(path.revision, safe='')}/{quote(path.path)}"
    headers = build_hf_headers(token=options["token"], library_name="hf_shardsafe")
    return resolver, {name.title(): value for name, value in headers.items()}
