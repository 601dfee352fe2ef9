import re

import pytest
from support.launch import ROOT, python


@pytest.mark.slow
def test_with_num_streams_1_2_and_4_ranks_and_a_resume_between_them_have_one_loss_curve(tmp_path):
    picture = tmp_path / "curve.svg"
    done = python(ROOT / "examples" / "draw_loss_curve.py", picture, env={"HF_DATASETS_CACHE": str(tmp_path / "cache")})
    without, pinned = map(
        float, re.search(r"largest gaps: (\S+) without num_streams, (\S+) with", done.stdout).groups()
    )
    assert pinned < 1e-3  # only the order of the sums differs
    assert without > 0.1
    assert picture.read_text().count("<polyline") == 8
