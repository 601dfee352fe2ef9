import re

import pytest
from support.launch import ROOT, python


@pytest.mark.slow
def test_three_formats_are_mixed_by_tokens_and_resume_on_fewer_ranks_with_new_weights():
    output = python(ROOT / "examples" / "text_mix.py").stdout
    jobs = re.findall(r"(\d) ranks: web (\d+)%, books (\d+)%, captions (\d+)%", output)
    assert [list(map(int, job[1:])) for job in jobs] == [
        pytest.approx([60, 30, 10], abs=8),
        pytest.approx([20, 20, 60], abs=8),
    ]
    assert [job[0] for job in jobs] == ["3", "2"]
    assert "32000 tokens: 0 repeated, 0 gaps inside a text" in output
