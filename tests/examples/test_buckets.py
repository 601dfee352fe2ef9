import re

import pytest
from support.launch import ROOT, python

pytestmark = pytest.mark.slow


def test_aspect_buckets():
    output = python(ROOT / "examples" / "aspect_buckets.py").stdout
    found = re.findall(r"(\d+) batches of shape \((\d+), 3, (\d+), (\d+)\)", output)
    assert sum(int(batches) for batches, *_ in found) == 20
    assert {size for _, size, _, _ in found} == {"16"}
    assert len(found) == 5


def test_length_batches():
    output = python(ROOT / "examples" / "length_batches.py").stdout
    plain, bucketed = (
        list(map(int, line)) for line in re.findall(r"(\d+) tokens in (\d+) batches, (\d+)% padding", output)
    )
    tokens, batches, padding = bucketed
    assert tokens == plain[0]
    assert tokens / batches > 0.9 * 2048
    assert padding < plain[2] / 3
