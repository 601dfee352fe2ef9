"""A pipeline as it is read for a display."""

from __future__ import annotations

from dataclasses import replace

import datasets

from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.transforms.decoders import with_decoders
from hf_shardsafe.pipeline.node import Node


def with_encoded_images(spec: DatasetSpec) -> Node:
    """Images that no step looks at stay bytes, unchecked. A broken one then spoils only its own thumbnail."""
    node = spec.for_step(OutputFormat("arrow")).node
    return replace(spec, node=with_decoders(node, _unchecked)).decoded_for(OutputFormat("arrow")).node


def _unchecked(decoder: Decode) -> Decode:
    if decoder.target != "arrow":
        return decoder
    images = [name for name, feature in decoder.features.items() if isinstance(feature, datasets.Image)]
    features = datasets.Features({**decoder.features, **dict.fromkeys(images, datasets.Image(decode=False))})
    return replace(decoder, features=features, decode_media=False)
