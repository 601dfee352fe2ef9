"""The evaluations that tests/jobs/evaluation.py runs on four ranks, over shards of 27 and 26 records."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Case:
    dispatch: bool | None
    batch_size: int = 5
    workers: int = 0
    records: int = 53
    keeps: Callable[[int], bool] | None = None
    #: With another seed on each rank.
    shuffled: bool = False
    options: dict = field(default_factory=dict)
    #: For Accelerate's DataLoaderConfiguration, or for TrainingArguments.
    config: dict = field(default_factory=dict)
    mixin: bool = False
    refused_for: str = ""
    #: Records that a map raises for, and which are skipped.
    bad: tuple = ()
    #: On a mesh of two data-parallel ranks, each with a replica. Every record is then gathered twice.
    mesh: bool = False
    #: If set, the loader is hf_shardsafe's, with these options.
    ours: dict | None = None

    @property
    def expected(self):
        kept = [number for number in range(self.records) if not self.keeps or self.keeps(number)]
        return sorted([number for number in kept if number not in self.bad] * (1 + self.mesh))


def lopsided(number):
    return number < 20 or number % 7 == 0


def first_three(number):
    return number < 3


KEEP, NO_INDEX = {"remainder": "keep"}, {"index": "off"}
#: Among them are the first and the last record of a rank.
SOME = (3, 14, 20, 21, 22, 23, 24, 25, 39, 52)

ACCELERATE = {
    "own share": Case(False),
    "own share, workers": Case(False, workers=2),
    "own share, no padding": Case(False, batch_size=8, records=52),
    "own share, whole batches": Case(False, batch_size=7),
    "own share, last batch of one": Case(False, batch_size=13),
    "own share, fewer records than ranks": Case(False, records=2),
    "own share, a seed for each rank": Case(False, shuffled=True),
    "own share, another stated batch size": Case(False, workers=2, options={"batch_size": 3}),
    "own share, stateful": Case(False, workers=1, config={"use_stateful_dataloader": True}),
    "own share, keep that divides": Case(False, records=52, options=KEEP),
    "own share, keep": Case(False, options=KEEP, refused_for='remainder="keep"'),
    "own share, filter": Case(False, keeps=lopsided, refused_for="filter()"),
    "own share, no index": Case(False, options=NO_INDEX, refused_for="no index"),
    "split batches": Case(False, batch_size=8, workers=2, config={"split_batches": True}),
    "split batches, filter": Case(False, batch_size=8, workers=2, keeps=lopsided, config={"split_batches": True}),
    "skipped records": Case(False, bad=SOME),
    "skipped records, workers": Case(False, batch_size=3, workers=2, bad=SOME),
    "skipped records, all of a rank": Case(False, bad=tuple(range(14, 27))),
    "skipped records, stateful": Case(
        False, bad=SOME, config={"use_stateful_dataloader": True}, refused_for="use_stateful_dataloader"
    ),
    "mesh": Case(False, mesh=True),
    "mesh, last batch of one": Case(False, batch_size=13, mesh=True),
    "mesh, skipped records": Case(False, bad=SOME, mesh=True),
    "mesh, split batches": Case(False, batch_size=8, mesh=True, config={"split_batches": True}),
    "our loader": Case(None, workers=2, ours={}),
    "our loader, keep": Case(None, batch_size=1, records=9, options=KEEP, ours={}),
    "our loader, fewer records than ranks": Case(None, records=2, ours={}),
    "our loader, global order": Case(None, shuffled=True, ours={"global_order": True}),
    "our loader, filter": Case(None, keeps=lopsided, ours={}),
    "our loader, skipped records, mesh": Case(None, bad=SOME, mesh=True, ours={}),
    "our loader, split batches": Case(None, batch_size=8, config={"split_batches": True}, ours={}),
    "dispatch": Case(None),
    "dispatch, workers": Case(None, workers=2),
    "dispatch, keep": Case(None, options=KEEP),
    "dispatch, filter and workers": Case(None, batch_size=3, workers=2, keeps=lambda number: number % 4 or number > 23),
    "dispatch, lopsided filter and workers": Case(None, batch_size=2, workers=2, keeps=lambda n: n < 3 or n > 26),
}
TRAINER = {
    "own share": Case(False),
    "dispatch": Case(None),
    "own share, no padding": Case(False, batch_size=8, records=52),
    "own share, filter": Case(False, keeps=lopsided),
    "own share, filter, empty ranks and workers": Case(False, workers=2, keeps=first_three),
    "own share, keep": Case(False, options=KEEP),
    "own share, skipped records": Case(False, bad=SOME),
    "own share, no index, by batch": Case(False, options=NO_INDEX, config={"batch_eval_metrics": True}),
    "mixin, own share": Case(False, mixin=True),
    "mixin, own share, filter and workers": Case(False, workers=2, keeps=lopsided, mixin=True),
    "mixin, own share, empty ranks": Case(False, keeps=first_three, mixin=True),
    "mixin, own share, keep": Case(False, batch_size=1, records=9, options=KEEP, mixin=True),
    "mixin, own share, no index": Case(False, options=NO_INDEX, mixin=True),
    "mixin, own share, by batch": Case(False, keeps=lopsided, config={"batch_eval_metrics": True}, mixin=True),
    "mixin, dispatch": Case(None, mixin=True),
    "mixin, dispatch, filter": Case(None, keeps=lopsided, mixin=True),
}
