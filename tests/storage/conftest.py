import tempfile

import pytest

from hf_shardsafe.storage import retry


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.005)
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 0.5)


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """Each test has its own shared links, and has not been warned of any outage."""
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(retry, "_warned_at", {})
    return folder
