"""The examples, in real jobs, on shards of 50, 30, 20 and 3 records."""

import json
import re
import sys
from collections import defaultdict
from functools import partial

import pytest
from support.launch import JOBS, ROOT, python, torchrun
from support.shards import flat

pytestmark = pytest.mark.slow

EVERYTHING = set(range(103))


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    __import__("digits").write_shards(tmp_path / "shards", (50, 30, 20, 3))
    del sys.modules["digits"]

    def launch(ranks, kind, *rest, restarts=0):
        """Each run's batches, by rank."""
        arguments = JOBS / "trainers.py", kind, ranks, tmp_path / "shards", tmp_path, *rest
        launcher = partial(torchrun, ranks, restarts=restarts) if restarts else python  # which forks its ranks
        launch.output = launcher(*arguments, env={"TRACE": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}).stdout
        runs = defaultdict(lambda: [[] for _ in range(ranks)])
        for name, entry in re.findall(r"trace (\S+) (\[.*?\]\])", launch.output):
            rank, records = json.loads(entry)
            runs[name][rank].append(records)
        return dict(runs)

    return launch


def assert_epochs(ranks, epochs, steps, expected=EVERYTHING, spare=3):
    assert [len(batches) for batches in ranks] == [epochs * steps] * len(ranks)
    orders = [flat(flat(batches[epoch * steps :][:steps] for batches in ranks)) for epoch in range(epochs)]
    for order in orders:
        assert set(order) == expected
        assert len(order) < len(expected) + spare
    assert len(set(map(tuple, orders))) == epochs


def test_the_demo():
    output = python(ROOT / "examples" / "demo.py").stdout
    rows = re.findall(r"^ +(\d) +450 +29 +([\d,]+)$", output, re.MULTILINE)
    size = int(re.search(r"([\d,]+) bytes", output)[1].replace(",", ""))
    assert [rank for rank, _ in rows] == list("0123")
    assert size * 0.99 < sum(int(read.replace(",", "")) for _, read in rows) < size * 1.1
    assert "1,797 different records" in output
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert losses[-1] < losses[0] / 3


def test_a_killed_rank_restarts_from_the_checkpoint(train):
    runs = train(3, "ddp", restarts=1)
    assert len(runs["attempt0"][1]) == 3
    resumed = [before[: 10 - len(after)] + after for before, after in zip(*runs.values(), strict=True)]
    assert len(runs["attempt1"][0]) in (7, 8)
    assert_epochs(resumed, 2, 5)


def test_accelerate_in_both_modes(train):
    runs = train(3, "accelerate")
    for dispatch in (True, False):
        assert_epochs(runs[f"dispatch={dispatch}"], 2, 5)
        assert_epochs(runs[f"ours={dispatch}"], 1, 5)
        assert len(re.findall(f"refused {dispatch} . This dataset is already split", train.output)) == 3


def test_trainer_without_max_steps_and_its_resume(train):
    runs = train(3, "trainer")
    assert_epochs(runs["stock"], 2, 5)
    assert_epochs(runs["whole"], 2, 5)
    for step in (2, 8):
        assert runs[f"from{step}"] == [batches[step:] for batches in runs["whole"]]


def test_lightning_resumes_from_its_checkpoints(train):
    runs = train(3, "lightning")
    assert_epochs(runs["counted"], 2, 5)
    assert len({len(batches) for batches in runs["filtered"]}) == 1
    assert set(flat(flat(runs["filtered"]))) == {n for n in EVERYTHING if n % 5}
    for name in ("counted", "filtered"):
        for step in (2, 5, 7):
            assert runs[f"{name}{step}"] == [batches[step:] for batches in runs[name]], (name, step)
        fixed = runs[f"fixed-{name}"]
        assert [batches[:6] for batches in runs[name]] == fixed
        for step in (2, 3) if name == "counted" else (4,):
            assert runs[f"fixed-{name}{step}"] == [batches[step:] for batches in fixed], (name, step)
    assert_epochs(runs["peeked"], 2, 5)
    assert [batches[:4] for batches in runs["limited"]] == runs["endless"]
    assert [len(batches) for batches in runs["endless"]] == [4] * 3
    assert len(set(flat(flat(runs["endless"])))) == 4 * 3 * 8
    assert not re.findall(r"warned \S+ This loop", train.output)
    for stop in (2, 38, 71):
        validated = runs[f"validated{stop}"]
        assert len({len(batches) for batches in validated}) == 1
        assert set(flat(flat(validated))) == set(range(stop))
        assert len(flat(flat(validated))) < stop + 3
    assert runs["accumulated3"] == runs["accumulated"]
    assert [batches[4:] for batches in runs["accumulated-1"]] == [batches[4:] for batches in runs["accumulated"]]
    before = flat(flat(batches[:2] for batches in runs["counted"]))
    after = train(2, "lightning", "elastic")["elastic"]
    assert_epochs([batches[:4] for batches in after], 1, 4, EVERYTHING - set(before))
    assert_epochs([batches[4:] for batches in after], 1, 7)
    grown = train(5, "lightning", "elastic")["elastic"]
    assert_epochs([batches[:2] for batches in grown], 1, 2, EVERYTHING - set(before), spare=5)
    assert_epochs([batches[2:] for batches in grown], 1, 3, spare=5)
