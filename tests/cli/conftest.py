import json

import pytest

from hf_shardsafe.cli.main import main


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        returned = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert returned == status, out + err
        return json.loads(out) if "--json" in arguments else out + err

    return run
