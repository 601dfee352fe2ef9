"""Records a file for tests/samples/runs with a checkout of a release.

    PYTHONPATH=RELEASE:tests python -m support.record_runs VERSION NEW.jsonl.gz [OLDER.jsonl.gz]

Each line has a run's name, its states, and what that release delivered after loading them. With an older release's
file, each of its runs is taken up and saved again a little later.
"""

import gzip
import json
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path

from support import stored_runs
from support.shards import through_json
from support.stored_runs import ELSEWHERE, Stage, dataset_rest, in_process_group, is_agreed, loader_rest


def state_of_rank(run, data, state, stage, rank):
    loader = run.loader(data, stage.topology, rank)
    if state:
        loader.load_state_dict(state)
    until = stage.until[rank] if isinstance(stage.until, list) else stage.until
    epochs = count() if "steps_per_epoch" in run.loader_options else [0]
    batches = (batch for _ in epochs for batch in loader)
    if isinstance(until, str):
        while until not in json.dumps(loader.state_dict()):
            next(batches)
    else:
        list(islice(batches, until))
    return through_json(loader.state_dict())


def loader_state(run, data, state, stages):
    for stage in stages:
        as_it_was = replace(run, dataset=run.before) if run.before and state is None else run
        one_rank = partial(state_of_rank, as_it_was, data, state, stage)
        if isinstance(stage.until, list):
            state = [one_rank(rank) for rank in range(stage.topology.world_size)]
        else:
            state = in_process_group(stage.topology.world_size, one_rank)[0]
    return state


def dataset_state(run, data, state):
    part = run.part(data)
    if state:
        part.load_state_dict(state)
    else:
        part.set_epoch(1)
    rows = iter(part)
    list(islice(rows, 2 if state else 5))
    return through_json(part.state_dict())


def record(name, data, version, older):
    run = stored_runs.ALL_RUNS[name]
    state = loader_state(run, data, older.get("loader"), [Stage(run.topology, 1)] if older else run.stages)
    sample = {"name": name, "loader": state, "same topology": loader_rest(run, data, state, run.topology)}
    began_with_version_1 = version == 1 or (older and older["loader"]["version"] == 1)
    if run.moves and not (began_with_version_1 and is_agreed(state)):
        sample["other topology"] = loader_rest(run, data, state, ELSEWHERE)
    if not run.loader_options and not run.before:
        sample["dataset"] = dataset_state(run, data, older.get("dataset"))
        sample["dataset rest"] = dataset_rest(run, data, sample["dataset"])
    return sample


def main(version, new_file, older_file=None):
    if older_file:
        runs = stored_runs.read_samples(older_file)
    else:
        runs = {name: {} for name in stored_runs.RECORDED[int(version)]}
    with tempfile.TemporaryDirectory() as folder, gzip.open(new_file, "xt") as out:
        data = stored_runs.write_data(Path(folder))
        for name, older in runs.items():
            print(json.dumps(record(name, data, int(version), older), separators=(",", ":")), file=out)


if __name__ == "__main__":
    main(*sys.argv[1:])
