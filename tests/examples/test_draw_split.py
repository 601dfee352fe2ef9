import runpy

import pytest
from support.launch import ROOT


@pytest.mark.slow
def test_the_readmes_picture_shows_what_stock_and_the_plugin_really_do(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    picture = runpy.run_path(str(ROOT / "examples" / "draw_split.py"))["picture"](tmp_path)
    assert "38 / 16 / 4 steps" in picture
    assert "19 / 19 / 19 steps" in picture
    assert picture == (ROOT / "docs" / "split.svg").read_text(), "Run `make notebooks`."
