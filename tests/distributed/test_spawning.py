import json

import pytest
from support.launch import JOBS, python


@pytest.mark.slow
def test_lambdas_and_local_functions_reach_spawned_workers(uneven):
    ours, plain, calls = json.loads(python(JOBS / "spawned.py", uneven).stdout)
    assert ours == plain == [[100, 102, 104, 106]]
    assert calls == 8
