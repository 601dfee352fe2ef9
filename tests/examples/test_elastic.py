import re

import pytest
from support.launch import ROOT, python


@pytest.mark.slow
def test_a_filtered_job_with_no_index_loses_a_machine_and_sees_every_record():
    output = python(ROOT / "examples" / "elastic.py").stdout
    assert re.findall(r"(\d) ranks begin at step (\d+)", output) in ([("3", "0"), ("2", step)] for step in "78")
    assert output.count("1 new shard(s), from shards/train-001.tar on, are blended in") == 1
    lost, repeated = map(int, re.search(r"keep 9\d\d records: (\d+) lost, (\d+) repeated", output).groups())
    assert lost == 0
    assert repeated <= 1083 / 100 + 2 * 32
