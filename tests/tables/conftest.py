import pytest

from hf_shardsafe.cli.main import main
from hf_shardsafe.tables import small_fields


@pytest.fixture
def index():
    def run(source, *flags):
        assert main(["index", str(source), *map(str, flags)]) == 0

    return run


@pytest.fixture
def reads(monkeypatch):
    """The names of the shards whose keys or small fields have been read."""
    read, real = [], small_fields.Scanner.__call__

    def noting(scanner, number):
        read.append(scanner.catalog.shards[number].name)
        return real(scanner, number)

    monkeypatch.setattr(small_fields.Scanner, "__call__", noting)
    return read
