"""Every case gives its rows or its error: read plainly, split over ranks, and built into Arrow."""

import io
import re

import numpy as np
import pytest
from datasets.distributed import split_dataset_by_node
from PIL import Image
from support.shard_cases import CASES, Picture, Skip, build
from support.shards import load

from hf_shardsafe import ShardSafeError, compat

pytestmark = pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")

#: The cases that allow either outcome, and for which we choose the error.
REFUSED = {"no_end_blocks", "concatenated_tars", "non_adjacent_by_type"}
#: What no Arrow type holds. Without a Json feature, that is every value of mixed type.
NOT_IN_ARROW = {"latin1_names", "json_unsigned_and_huge"} | (
    set() if compat.Json else {"json_text_then_list_late", "json_mixed_list"}
)


def comparable(value, nulls):
    if isinstance(value, Picture):
        value = Image.open(io.BytesIO(value.data))
    if isinstance(value, Image.Image):
        return value.size, value.tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: comparable(item, nulls) for key, item in value.items() if nulls or item is not None}
    return [comparable(item, nulls) for item in value] if isinstance(value, list) else value


def read(files, mode):
    if mode == "arrow":
        return list(load(files, streaming=False))
    dataset = load(files, remainder="keep", index="off" if mode == "bytes" else "auto")
    if mode == "plain":
        return list(iter(dataset))
    return [row for rank in range(3) for row in split_dataset_by_node(dataset, rank, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["plain", "records", "bytes", "arrow"])
@pytest.mark.parametrize("name", CASES)
def test_case(tmp_path, name, mode):
    try:
        folder, expect = build(tmp_path, name)
    except Skip as why:
        pytest.skip(str(why))
    files = expect.source.replace("@", str(folder)) if expect.source else sorted(map(str, folder.iterdir()))
    if (name, mode) == ("non_adjacent_by_type", "bytes"):
        pytest.skip("only a scan can see a key return in another reader's bytes")
    if not expect.rows or name in REFUSED or (mode == "arrow" and name in NOT_IN_ARROW):
        with pytest.raises(ShardSafeError) as caught:
            read(files, mode)
        for words in expect.error or [("features=",)]:
            assert re.search("|".join(map(re.escape, words)), str(caught.value), re.IGNORECASE)
        return

    def cleaned(rows):
        case = str.lower if expect.any_case else str
        fields = [{case(k): v for k, v in row.items() if v is not None and k != "__url__"} for row in rows]
        rows = comparable(fields, nulls=mode != "arrow")
        return sorted(rows, key=lambda row: row["__key__"]) if mode == "bytes" else rows

    assert cleaned(read(files, mode)) == cleaned(expect.rows)
