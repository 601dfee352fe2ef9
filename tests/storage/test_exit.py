import pytest
from support.launch import JOBS, python


@pytest.mark.slow
def test_a_script_may_end_with_live_iterators(tmp_path):
    ended = python(JOBS / "live_iterators.py", tmp_path)
    assert "all begun" in ended.stdout
    assert "Traceback" not in ended.stderr
    assert "Exception ignored" not in ended.stderr
