"""What agreeing on a step costs one rank, through a real TCPStore, on 8 to 4,096 ranks.

The measured rank and the store each have a process. The other ranks are played by a third, which leaves their reports
and arrives for them. One of them is always last, and in the second column it is a second late.
"""

import multiprocessing
import time
from datetime import timedelta

import torch.distributed as dist

from hf_shardsafe.checkpoint.progress import RankProgress
from hf_shardsafe.distributed.job import RankInfo
from hf_shardsafe.distributed.store import JobStore
from hf_shardsafe.loading.barrier import Decision, StepBarrier, StepReport, Verdict
from hf_shardsafe.loading.workload import Channel
from hf_shardsafe.pipeline.indexed import UnreadIndexes
from hf_shardsafe.plan.schedule import Read

WORLD_SIZES = (8, 64, 1024, 4096)
WORKERS, PROMPT_STEPS, LATE_STEPS, LATE_SECONDS = 8, 12, 3, 1.0
STEPS = 1 + PROMPT_STEPS + LATE_STEPS


class CountingStore:
    """Counts the bytes that come from the store. A reply with no value counts as 8."""

    def __init__(self, store):
        self._store, self.received = store, 0

    def __getattr__(self, name):
        def call(*arguments):
            reply = getattr(self._store, name)(*arguments)
            self.received += 8 + (len(reply) if isinstance(reply, bytes) else 0)
            return reply

        return call


def reports(rank):
    """One for each step. A step moves one worker's position."""
    positions = [UnreadIndexes((Read((10**9, 2 * 10**9), 10**9 + rank, 2 * 10**9),))] * WORKERS
    for step in range(STEPS):
        positions[step % WORKERS] = UnreadIndexes((Read((10**9, 2 * 10**9), 10**9 + step, 2 * 10**9),))
        yield StepReport(step, RankProgress(tuple(positions), step % WORKERS), rows=32)


def all_have_a_batch(exhausted, get_reports):
    return Decision(Verdict())


def barrier_of(store, rank, world_size):
    channel = Channel(JobStore(store, "job", may_block=True), 600, world_size, lambda: None)
    return StepBarrier(channel, RankInfo(rank, world_size), 1, "the start")


def connect(port):
    return dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=600))


def serve(pipe):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    pipe.recv()


def play_the_others(port, world_size, may_leave):
    store = connect(port)
    barriers = [barrier_of(store, rank, world_size) for rank in range(1, world_size)]
    for report in reports(1):
        for barrier in barriers:
            if barrier is barriers[-1] and report.step > PROMPT_STEPS:
                time.sleep(LATE_SECONDS)
            barrier.arrive(report, all_have_a_batch)
        for barrier in barriers:
            barrier.await_verdict(report.step)
    may_leave.wait()
    for barrier in barriers:
        barrier.leave("finished")


def measure(port, world_size):
    store, may_leave = CountingStore(connect(port)), multiprocessing.Event()
    keys_before = store.num_keys()
    others = multiprocessing.Process(target=play_the_others, args=(port, world_size, may_leave))
    others.start()
    barrier, costs = barrier_of(store, 0, world_size), []
    for report in reports(0):
        received, cpu = store.received, time.process_time()
        barrier.exchange(report, all_have_a_batch)
        costs.append((store.received - received, time.process_time() - cpu))
    start = time.perf_counter()
    if len(barrier.ranks_at(report)) != world_size:
        raise SystemExit("The state lacks a rank.")
    state_seconds = time.perf_counter() - start
    barrier.leave("finished")
    may_leave.set()
    others.join()

    def mean(steps):
        received, seconds = (sum(column) / len(steps) for column in zip(*steps, strict=True))
        return f"{received:5.0f} B {seconds * 1000:5.2f} ms"

    prompt, late = mean(costs[1 : 1 + PROMPT_STEPS]), mean(costs[1 + PROMPT_STEPS :])
    left = store.num_keys() - keys_before
    print(f"  {world_size:5,}   {prompt}   {late}   {state_seconds * 1000:9.1f} ms   {left:9}", flush=True)


def run(root):
    pipe, servers_end = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(servers_end,), daemon=True)
    server.start()
    port = pipe.recv()
    print(f"\nAgreeing on a step, with {WORKERS} workers a rank: bytes from the store and CPU, for one rank and step")
    print("  ranks   all on time        one is late        all positions   keys left")
    for world_size in WORLD_SIZES:
        measure(port, world_size)
    pipe.send("stop")
    server.join()
