import io
import tarfile

import datasets
import pytest
from PIL import Image
from support.shard_cases import picture
from support.shards import unregistered

import hf_shardsafe


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def rows(folder, *columns, split="train"):
    dataset = hf_shardsafe.load_dataset(str(folder), split=split, streaming=True).decode(False)
    return [tuple(row[column] for column in ("__key__", *columns)) for row in dataset]


def test_class_folders_give_what_imagefolder_gives(tmp_path, command):
    names = ["train/dog/dog.0.png", "train/cat/cat.0.png", "train/cat/cat.1.png", "val/dog/a b.png"]
    source = make(tmp_path / "in", {name: picture(n) for n, name in enumerate(names)} | {".DS_Store": ""})
    assert command("pack", source, tmp_path / "out", "--json")["records"] == {"train": 3, "validation": 1}
    with unregistered():
        loose, packed = (datasets.load_dataset(str(tmp_path / name)) for name in ("in", "out"))
    for split in loose:
        assert packed[split].features["cls"] == loose[split].features["label"]
        expected = [(row["image"].tobytes(), row["label"]) for row in loose[split]]
        assert [(row["png"].tobytes(), row["cls"]) for row in packed[split]] == expected
    with tarfile.open(tmp_path / "out" / "train-000000.tar") as archive:
        assert archive.extractfile("train/cat/cat_1.png").read() == picture(2)
    assert "0 problems" in command("verify", tmp_path / "out")


def test_a_class_may_be_named_train(tmp_path, command):
    command("pack", make(tmp_path / "in", {"bus/a.png": picture(0), "train/a.png": picture(1)}), tmp_path / "out")
    assert rows(tmp_path / "out", "cls") == [("bus/a", 0), ("train/a", 1)]


def test_namesakes_form_a_record_and_formats_share_a_column(tmp_path, command):
    buffer = io.BytesIO()
    Image.new("RGB", (4, 4)).save(buffer, "jpeg")
    files = {"a.png": picture(0), "a.txt": "first", "b.PNG": picture(1), "c.jpeg": buffer.getvalue(), "list.txt": ""}
    assert "left out, such as ['list.txt']" in command("pack", make(tmp_path / "in", files), tmp_path / "out")
    found = [(key, png["bytes"], txt) for key, png, txt in rows(tmp_path / "out", "png", "txt")]
    assert found == [("a", picture(0), "first"), ("b", picture(1), None), ("c", buffer.getvalue(), None)]


def test_the_first_dot_keeps_masks_with_their_pictures(tmp_path, command):
    source = make(tmp_path / "in", {"a.png": picture(0), "a.mask.png": picture(1)})
    command("pack", source, tmp_path / "out", "--key-split", "first")
    ((_, image, mask),) = rows(tmp_path / "out", "png", "mask.png")
    assert (image["bytes"], mask["bytes"]) == (picture(0), picture(1))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "\ufefffile_name;text;n\r\nb.png;é;1,5\r\nsub\\a.png;x;2\r\nb.png;y;\r\n"),
        (
            "metadata.jsonl",
            '{"file_name": "b.png", "text": "é", "n": 1.5}\n{"file_name": "sub/a.png", "text": "x", "n": 2}\n'
            '{"file_name": "./b.png", "text": "y"}',
        ),
    ],
)
def test_metadata_gives_a_record_for_each_row(tmp_path, command, name, content):
    files = {"test/sub/a.png": picture(0), "test/b.png": picture(1), "test/c.png": picture(2), f"test/{name}": content}
    assert "['test/c.png']" in command("pack", make(tmp_path / "in", files), tmp_path / "out")
    assert [(key, png["bytes"], json) for key, png, json in rows(tmp_path / "out", "png", "json", split="test")] == [
        ("test/b", picture(1), {"text": "é", "n": 1.5}),
        ("test/sub/a", picture(0), {"text": "x", "n": 2}),
        ("test/b_2", picture(1), {"text": "y", "n": None}),
    ]


def test_several_file_columns(tmp_path, command):
    files = {"a.png": picture(0), "b.png": picture(1), "metadata.csv": "input_file_name,output_file_name\na.png,b.png"}
    command("pack", make(tmp_path / "in", files), tmp_path / "out")
    ((_, first, second),) = rows(tmp_path / "out", "input.png", "output.png")
    assert (first["bytes"], second["bytes"]) == (picture(0), picture(1))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({".keep": ""}, "no file to pack"),
        ({"a.png": picture(0), "metadata.csv": "file_name\na.png\nb.png"}, "row 2 of"),
        ({"a.png": picture(0), "metadata.csv": "name\na.png"}, "'file_name'"),
        ({"a.png": picture(0), "a.json": "{"}, "Record 'a'"),
    ],
)
def test_mistakes_leave_no_output(tmp_path, command, files, words):
    assert words in command("pack", make(tmp_path / "in", files), tmp_path / "out", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_push_uploads_shards_index_and_card_in_one_commit(tmp_path, command, hub):
    source = make(tmp_path / "in", {"cat/a.png": picture(0), "dog/b.png": picture(1)})
    make(hub.root, {"README.md": "---\nlicense: mit\n---\n# Pets\n"})
    command("pack", source, tmp_path / "out", "--shards", 2, "--push", hub.repo)
    assert hub.stats()["commits"] == 1
    dataset = hf_shardsafe.load_dataset(hub.repo, split="train", streaming=True, limits={"remote_scan_bytes": 0})
    assert (len(dataset), dataset.features["cls"].names) == (2, ["cat", "dog"])
    assert [row["png_bytes"] for row in hf_shardsafe.metadata(dataset)] == [len(picture(0)), len(picture(1))]
    card = (hub.root / "README.md").read_text()
    assert card.startswith("---\nlicense: mit\n")
    assert card.endswith("# Pets\n")
    assert "--overwrite" in command("pack", source, tmp_path / "again", "--push", hub.repo, status=2)
    command("pack", source, tmp_path / "again", "--push", hub.repo, "--overwrite")
    assert [path.name for path in hub.root.glob("*.tar")] == ["train-000000.tar"]


def test_push_creates_a_private_repo_that_stock_loads(tmp_path, command, hub):
    source = make(tmp_path / "in", {"train/cat/a.png": picture(0), "test/dog/b.png": picture(1)})
    hub.options.absent = True
    assert "a new private repo" in command("pack", source, tmp_path / "out", "--push", hub.repo)
    assert (hub.stats()["private_repos"], hub.stats()["commits"]) == (1, 1)
    with unregistered():
        splits = datasets.load_dataset(hub.repo, streaming=True)
        assert {name: [row["cls"] for row in rows] for name, rows in splits.items()} == {"train": [0], "test": [1]}
    assert "index    published" in command("inspect", hub.repo)
