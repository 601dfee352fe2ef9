import gzip
import io
import tarfile

import datasets
import pytest
from PIL import Image
from support.shard_cases import picture
from support.shards import unregistered
from support.written import members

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


def test_namesakes_form_a_record_and_files_keep_their_format(tmp_path, command):
    buffer = io.BytesIO()
    Image.new("RGB", (4, 4)).save(buffer, "jpeg")
    jpeg = buffer.getvalue()
    files = {"a.jpg": jpeg, "a.txt": "first", "b.JPG": jpeg, "c.jpeg": jpeg, "d.png": picture(0)}
    assert "1 record(s) have 'png' in place of 'jpg'" in command("pack", make(tmp_path / "in", files), tmp_path / "out")
    expected = {"a.jpg": jpeg, "a.txt": b"first", "b.jpg": jpeg, "c.jpg": jpeg, "d.png": picture(0)}
    assert members(tmp_path / "out") == expected


def pictures(*names):
    return {name: picture(number) for number, name in enumerate(names)}


def labels(folder, split="train"):
    names = hf_shardsafe.load_dataset(str(folder), split=split, streaming=True).features["cls"].names
    return [names[number] for _, number in rows(folder, "cls", split=split)]


def test_names_of_notes_may_be_classes_and_records(tmp_path, command):
    classes = ["__background__", "license", "readme", "test_tube"]
    files = pictures(*(f"{name}/license.png" for name in classes)) | {"readme/license.txt": "a caption"}
    command("pack", make(tmp_path / "in", files | {"README.md": "", "LICENSE": "", ".git/a.png": ""}), tmp_path / "out")
    assert labels(tmp_path / "out") == classes
    assert set(members(tmp_path / "out").values()) >= {b"a caption", *map(picture, range(4))}


@pytest.mark.parametrize(
    ("files", "named", "flags", "records"),
    [
        (pictures("a.png") | {"a.caption.txt": ""}, "a.caption.txt", ["--key-split", "first"], {"train": 1}),
        (
            pictures("images/a.png") | {"labels/a.txt": "", "classes.txt": ""},
            "labels/a.txt",
            ["--skip-unmatched"],
            {"train": 1},
        ),
        (pictures("a.png", "b"), "['b']", ["--exclude", "b"], {"train": 1}),
        (
            pictures("train/a.png", "test/b.png") | {"train/metadata.csv": "file_name\na.png"},
            "test/b.png",
            ["--exclude", "test/"],
            {"train": 1},
        ),
        (
            pictures("train/a.png", "test/a.png", "other/a.png"),
            "'test'",
            ["--exclude", "other"],
            {"train": 1, "test": 1},
        ),
        (pictures("a.png", "val/a.png"), "'val'", ["--split", "all_of_it"], {"all_of_it": 2}),
        (pictures("a.png", "test_set/a.png"), "'test_set'", ["--split", "train"], {"train": 2}),
        (pictures("train2017/a.png", "val2017/a.png", "x/a.png"), "'val2017'", ["--split", "train"], {"train": 3}),
        (
            pictures("a.png") | {"metadata.csv": "file_name,v\na.png,ж".encode("cp1251")},
            "--encoding",
            ["--encoding", "cp1251"],
            {"train": 1},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_doubtful_folder_is_refused_until_a_flag_settles_it(tmp_path, command, files, named, flags, records):
    source = make(tmp_path / "in", files)
    refusal = command("pack", source, tmp_path / "out", status=2)
    assert named in refusal
    assert flags[0] in refusal
    assert command("pack", source, tmp_path / "out", "--json", *flags)["records"] == records


@pytest.mark.parametrize(
    "layout",
    [
        "training_data/{split}/{name}",
        "train_test/{split}/{name}",
        "{name}/{split}",
        "{split}2017/images/{name}",
        "{split}set/{name}",
        "{split}Images/{name}",
    ],
)
def test_splits_and_classes_are_found_at_any_depth(tmp_path, command, layout):
    folders = [layout.format(split=split, name=name) for split, name in [("train", "cat"), ("test", "dog")]]
    command("pack", make(tmp_path / "in", pictures(*(f"{folder}/a.png" for folder in folders))), tmp_path / "out")
    assert (labels(tmp_path / "out"), labels(tmp_path / "out", "test")) == (["cat"], ["dog"])


def test_folders_of_one_name_are_one_class_only_if_asked(tmp_path, command):
    source = make(tmp_path / "in", pictures("animals/cat/a.png", "animals/jaguar/a.png", "cars/jaguar/a.png"))
    assert "'animals/jaguar' and 'cars/jaguar'" in command("pack", source, tmp_path / "out", status=2)
    for naming in ("name", "path", "none"):
        command("pack", source, tmp_path / naming, "--labels", naming)
    assert labels(tmp_path / "name") == ["cat", "jaguar", "jaguar"]
    assert labels(tmp_path / "path") == ["animals/cat", "animals/jaguar", "cars/jaguar"]
    assert not any(name.endswith(".cls") for name in members(tmp_path / "none"))


def test_compressed_files_are_copied_as_they_are(tmp_path, command):
    files = {"a.json.gz": gzip.compress(b"[1]"), "a.nii.gz": gzip.compress(b"a scan"), "a.png": picture(0)}
    command("pack", make(tmp_path / "in", files), tmp_path / "out")
    assert members(tmp_path / "out") == files
    assert rows(tmp_path / "out", "json.gz", "nii.gz") == [("a", [1], b"a scan")]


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
    assert "['test/c.png']" in command("pack", make(tmp_path / "in", files), tmp_path / "out", "--skip-unmatched")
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
