from dataclasses import replace

from support.simulation import DictStore

from hf_shardsafe.distributed.job import RankInfo
from hf_shardsafe.distributed.store import JobStore
from hf_shardsafe.loading.barrier import StepBarrier
from hf_shardsafe.loading.workload import Channel


def keys_after_leaving(*, forked):
    store = JobStore(DictStore(), "job")
    store = replace(store, owner=store.owner - 1) if forked else store
    StepBarrier(Channel(store, 1, 2, lambda: None), RankInfo(0, 2), 1, "the start").leave("left")
    return list(store.store.values)


def test_a_forked_process_that_collects_its_parents_pass_says_nothing_on_their_socket():
    assert keys_after_leaving(forked=False)
    assert not keys_after_leaving(forked=True)
