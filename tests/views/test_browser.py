import pytest
import torch
from support.shards import batches, flat, load, numbers, write_shards

from hf_shardsafe import ShardSafeError, browse


@pytest.mark.parametrize("index", ["auto", "off"])
def test_random_access(uneven, index):
    view = browse(load(uneven, index=index).map(lambda row: {"twice": 2 * row["cls"]}))
    assert (len(view), view[60]["twice"], view[-1]["cls"], view["000081"]["twice"]) == (103, 120, 102, 162)
    assert (numbers(view[48:53]), numbers(view[::-50]), numbers(view[10:20][2:4])) == (
        [48, 49, 50, 51, 52],
        [102, 52, 2],
        [12, 13],
    )
    assert numbers(view.sample(9, seed=1)) == numbers(view.sample(9, seed=1)) != numbers(view.sample(9, seed=2))
    assert sorted(numbers(view.sample(999))) == list(range(103))
    with pytest.raises(IndexError, match="103"):
        view[103]
    with pytest.raises(KeyError, match="nope"):
        view["nope"]


def test_a_view_follows_the_datasets_order(uneven):
    dataset = load(uneven).shuffle(seed=0, buffer_size=30)
    view = browse(dataset)
    assert [view[i]["cls"] for i in range(103)] == numbers(dataset)
    assert view["000007"]["cls"] == 7
    with pytest.raises(ShardSafeError, match="before filter"):
        browse(dataset.filter(bool))


def test_each_row_is_one_ranged_read(hub):
    write_shards(hub.root, [300], payload=10_000)
    view = browse(load(f"{hub.files_url}/shard-000.tar"))
    len(view)
    hub.reset()
    assert view[211]["cls"] == 211
    assert hub.stats() == {"requests": 1, "files": 1, "body_bytes": 12_800}


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_view_is_a_map_style_dataset(uneven, context):
    view = browse(load(uneven))
    view[0]
    seen = flat(
        batches(torch.utils.data.DataLoader(view, 8, shuffle=True, num_workers=2, multiprocessing_context=context))
    )
    assert sorted(seen) == list(range(103)) != seen
