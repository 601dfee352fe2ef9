"""The package as users get it: built, and installed away from the checkout, where torch cannot be imported."""

import shutil
import site
import subprocess
import venv
from pathlib import Path

import pytest
from support.launch import ROOT, finish, python, start

pytestmark = pytest.mark.slow

PROGRAM = """
import importlib.util, pathlib, sys
import hf_shardsafe
from datasets.distributed import split_dataset_by_node

assert importlib.util.find_spec("torch") is None
home = pathlib.Path(hf_shardsafe.__file__).parent
assert home.is_relative_to(sys.prefix) and (home / "py.typed").exists()
assert list(home.parent.glob("hf_shardsafe-*.dist-info/licenses/LICENSE"))
dataset = hf_shardsafe.load_dataset("webdataset", data_files=sys.argv[1], split="train", streaming=True).shuffle(seed=0)
parts = [[row["cls"] for row in split_dataset_by_node(dataset, rank, 4)] for rank in range(4)]
print([len(part) for part in parts], len({number for part in parts for number in part}))
try:
    hf_shardsafe.DataLoader
except ImportError as error:
    print(error)
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_without_torch(tmp_path, uneven, origin):
    source, home = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "hf_shardsafe", source / "hf_shardsafe", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    if origin == "git":
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy the package"]):
            subprocess.run([*git, *command], check=True, capture_output=True, timeout=30)
    python("-m", "pip", "wheel", *offline, "-w", tmp_path, f"git+{source.as_uri()}" if origin == "git" else source)
    venv.create(home)
    python("-m", "pip", "--python", home / "bin" / "python", "install", *offline, *tmp_path.glob("*.whl"))
    # The dependencies are borrowed from this environment, so that nothing is downloaded.
    (packages,) = home.glob("lib/*/site-packages")
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if not any(word in entry.name.lower() for word in ("torch", "shardsafe", "__pycache__")):
            (packages / entry.name).symlink_to(entry)
    output = finish(start([home / "bin" / "python", "-c", PROGRAM, uneven], cwd=tmp_path)).stdout
    assert output.startswith("[26, 26, 26, 26] 103\nhf_shardsafe.DataLoader needs PyTorch")
    assert "records  103" in finish(start([home / "bin" / "hf-shardsafe", "inspect", uneven], cwd=tmp_path)).stdout
