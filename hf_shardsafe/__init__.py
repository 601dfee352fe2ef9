"""WebDataset and TFRecord shards for Hugging Face `datasets`, split by record.

Importing the package changes nothing and loads neither `datasets` nor `torch`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from hf_shardsafe.errors import ShardError, ShardSafeError, ShardSafeWarning

__version__ = "0.2.0"
__all__ = [
    "ShardError",
    "ShardSafeError",
    "ShardSafeWarning",
    "TFRecord",
    "WebDataset",
    "browse",
    "bucket_batches",
    "explain",
    "from_stock",
    "join",
    "load_dataset",
    "metadata",
    "register",
    "subset",
    "token_blocks",
    "unregister",
    "write",
]  # DataLoader and TrainerMixin are left out, so that `import *` works without torch

_HOMES = {
    "DataLoader": "integrations.torch.loader",
    "TFRecord": "hf.builder.tfrecord",
    "TrainerMixin": "integrations.trainer.mixin",
    "WebDataset": "hf.builder.webdataset",
    "browse": "views.browser",
    "bucket_batches": "hf.dataset.bucket_batches",
    "explain": "views.explanation",
    "from_stock": "hf.dataset.streaming",
    "join": "tables.join",
    "load_dataset": "hf.registration",
    "metadata": "tables.metadata",
    "register": "hf.registration",
    "subset": "tables.subset",
    "token_blocks": "hf.dataset.token_blocks",
    "unregister": "hf.registration",
    "write": "writing.write",
}

if TYPE_CHECKING:
    from hf_shardsafe.hf.builder.tfrecord import TFRecord
    from hf_shardsafe.hf.builder.webdataset import WebDataset
    from hf_shardsafe.hf.dataset.bucket_batches import bucket_batches
    from hf_shardsafe.hf.dataset.streaming import from_stock
    from hf_shardsafe.hf.dataset.token_blocks import token_blocks
    from hf_shardsafe.hf.registration import load_dataset, register, unregister
    from hf_shardsafe.integrations.torch.loader import DataLoader as DataLoader
    from hf_shardsafe.integrations.trainer.mixin import TrainerMixin as TrainerMixin
    from hf_shardsafe.tables.join import join
    from hf_shardsafe.tables.metadata import metadata
    from hf_shardsafe.tables.subset import subset
    from hf_shardsafe.views.browser import browse
    from hf_shardsafe.views.explanation import explain
    from hf_shardsafe.writing.write import write
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*__all__, *_HOMES, "__version__"})
