"""What holds for Parquet and JSON Lines alike: the ways to load them, and the guarantees of a job."""

import pickle
import zipfile

import datasets
import pytest
from support.data_files import SUFFIXES, rows_of, stock_rows, write_files, write_rows
from support.shards import by_rank, flat, load, numbers, write_shards
from support.simulation import simulate

import hf_shardsafe
from hf_shardsafe import ShardSafeError, ShardSafeWarning
from hf_shardsafe.hf.dataset.streaming import StreamingDataset

pytestmark = pytest.mark.parametrize("kind", ["parquet", "json"])
COUNTS = [230, 96, 28]
ALL = list(range(sum(COUNTS)))


@pytest.fixture
def files(tmp_path, kind):
    return write_files(tmp_path / "data", kind, COUNTS)


def test_files_folders_cards_and_repos_are_ours(kind, files, tmp_path, hub):
    write_files(hub.root / "data", kind, COUNTS)
    (tmp_path / "data" / "_SUCCESS").touch()
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: web\n  data_files: data/train-*\n---\n")
    links = f"{hub.files_url}/data/train-{{0..2}}.{SUFFIXES[kind]}"
    for path, options in [
        (kind, {"data_files": files}),
        (kind, {"data_files": f"{tmp_path}/data/*"}),
        (kind, {"data_files": links}),
        (
            kind,
            {"data_dir": str(tmp_path / "data")} if kind == "parquet" else {"data_files": files, "encoding": "utf-8"},
        ),
        (tmp_path / "data", {}),
        (tmp_path, {"name": "web"}),
        (hub.repo, {}),
    ]:
        dataset = hf_shardsafe.load_dataset(path, split="train", streaming=True, **options)
        assert (len(dataset), numbers(pickle.loads(pickle.dumps(dataset)))) == (len(ALL), ALL)
    assert list(load([], kind)) == []


def test_the_features_of_a_card_convert(kind, files, tmp_path):
    features = "  - {name: cls, dtype: float32}\n  - {name: text, dtype: string}\n"
    (tmp_path / "README.md").write_text(f"---\ndataset_info:\n  features:\n{features}---\n")
    ours, stock = (one.load_dataset(str(tmp_path), split="train", streaming=True) for one in (hf_shardsafe, datasets))
    assert (ours.features, repr(list(ours))) == (stock.features, repr(list(stock)))
    assert ours.features["cls"].dtype == "float32"


def test_what_we_lack_stays_with_stock(kind, files, tmp_path):
    hf_shardsafe.register()
    assert type(stock_rows(kind, files)) is datasets.IterableDataset
    with pytest.raises(ShardSafeError, match="Finish that epoch with the stock dataset"):
        load(files, kind).load_state_dict(stock_rows(kind, files).state_dict())
    assert numbers(load(files, kind, streaming=False)) == ALL
    with pytest.raises(ShardSafeError, match="key_split= is for tar"):
        load(files, kind, key_split="last")
    if kind == "json":
        with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
            archive.writestr("rows.jsonl", '{"cls": 7}\n')
        with pytest.warns(ShardSafeWarning, match="zip archives, so datasets itself reads"):
            assert numbers(load(tmp_path / "rows.zip", kind)) == [7]
        with pytest.warns(ShardSafeWarning, match="lacks the option encoding="):
            assert not isinstance(load(files, kind, encoding="latin-1"), StreamingDataset)
        with pytest.raises(ShardSafeError, match=r"lacks the option encoding=.*it lacks on_error="):
            load(files, kind, encoding="latin-1", on_error="skip")


@pytest.mark.parametrize("index", ["auto", "off"])
def test_equal_steps_and_a_resume_on_other_ranks(kind, files, index):
    dataset = load(files, kind, index=index).shuffle(seed=0, buffer_size=50)
    whole = simulate(dataset, 3, workers=2)
    assert len(set(whole.steps)) == 1
    assert sorted(whole.rows_without_padding) == ALL
    before = simulate(dataset, 3, workers=2, steps=7)
    assert simulate(dataset, 3, workers=2, state=before.states[0]).batches == [rest[7:] for rest in whole.batches]
    after = simulate(dataset, 2, state=before.states[0])
    assert sorted(before.rows + after.rows_without_padding) == ALL


@pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")
def test_a_resume_after_a_file_was_added(kind, files, tmp_path):
    before = simulate(load(files, kind).shuffle(seed=0, buffer_size=50), 3, steps=9)
    write_rows(tmp_path / "data" / f"added.{SUFFIXES[kind]}", rows_of(len(ALL), 46), row_group_size=10)
    after = simulate(load(files, kind).shuffle(seed=0, buffer_size=50), 2, state=before.states[0])
    assert sorted(before.rows + after.rows_without_padding) == list(range(400))


def test_a_shuffle_mixes_and_follows_the_epoch(kind, files):
    dataset = load(files, kind).shuffle(seed=0)
    first, second = by_rank(dataset, 2, epoch=0), by_rank(dataset, 2, epoch=1)
    assert sorted(flat(first)) == sorted(flat(second)) == ALL
    assert set(first[0]) != set(second[0])
    assert len({number // 10 for number in first[0][:16]}) >= 6


def test_a_dataset_resumes_by_itself_and_slices(kind, files):
    dataset, resumed = load(files, kind).shuffle(seed=1), load(files, kind).shuffle(seed=1)
    rows = iter(dataset)
    assert len([next(rows) for _ in range(111)]) == 111
    resumed.load_state_dict(dataset.state_dict())
    assert numbers(resumed) == numbers(rows)
    assert numbers(load(files, kind).skip(225).take(10)) == ALL[225:235]


def test_a_mix_with_tars_is_ours(kind, tmp_path):
    tars = load(write_shards(tmp_path / "tars", [30, 10])).select_columns("cls")
    text = load(write_rows(tmp_path / f"text.{SUFFIXES[kind]}", rows_of(40, 50), row_group_size=10), kind)
    mix = datasets.concatenate_datasets([tars, text.select_columns("cls")]).shuffle(seed=0)
    before = simulate(mix, 3, steps=2)
    assert sorted(before.rows + simulate(mix, 2, state=before.states[0]).rows) == list(range(90))


def test_browse_and_explain(kind, files):
    dataset = load(files, kind)
    view = hf_shardsafe.browse(dataset)
    assert (len(view), view[231], numbers(view[-2:])) == (len(ALL), rows_of(231, 1)[0], ALL[-2:])
    assert len(set(numbers(view.sample(20, seed=0)))) == 20
    assert rows_of(0, 1)[0]["text"] in view._repr_html_()
    assert rows_of(0, 1)[0]["text"] in dataset._repr_html_()
    plan = hf_shardsafe.explain(dataset.shuffle(seed=0), world_size=3, batch_size=2)
    assert [(rank.records, rank.steps) for rank in plan.ranks] == [(118, 59)] * 3
    assert sum(rank.bytes for rank in plan.ranks) == pytest.approx(dataset._spec.node.child.stored_bytes, rel=0.05)


def test_features_and_columns_select_and_convert(kind, files):
    features = datasets.Features({"cls": datasets.Value("float32"), "text": datasets.Value("string")})
    ours, stock = load(files, kind, features=features), stock_rows(kind, files, features=features)
    assert (ours.features, list(ours)) == (stock.features, list(stock))
    assert type(next(iter(ours))["cls"]) is float
    assert next(iter(load(files, kind, columns=["cls"]))) == {"cls": 0}
    assert next(iter(load(files, kind).cast_column("cls", datasets.Value("string"))))["cls"] == "0"
    assert next(load(files, kind).with_format("arrow").iter(3)).to_pylist() == rows_of(0, 3)
    with pytest.raises(ShardSafeError, match=r"columns= names \['label'\]"):
        load(files, kind, columns=["label"])
    with pytest.raises(ShardSafeError, match=r"train-0.*(row 0|line 1).*'text'"):
        list(load(files, kind, features=datasets.Features({"text": datasets.Value("int8")})).skip(0))


@pytest.mark.parametrize("format_name", [None, "numpy", "torch"])
def test_lists_of_numbers_are_as_in_stock(kind, tmp_path, format_name):
    rows = [{"ids": list(range(length)), "weights": [0.5] * 20, "grid": [[1, 2], [3, 4]]} for length in (40, 1, 25)]
    path = write_rows(tmp_path / f"rows.{SUFFIXES[kind]}", rows)
    ours, stock = load(path, kind).with_format(format_name), stock_rows(kind, path).with_format(format_name)
    assert repr(list(ours)) == repr(list(stock))
    assert list(load(path, kind).filter(lambda row: type(row["ids"]) is list)) == rows
    assert next(ours.with_format("arrow").iter(3)).to_pylist() == rows
    as_floats = load(path, kind).cast_column("ids", datasets.Sequence(datasets.Value("float64")))
    assert repr(list(as_floats)[1]["ids"]) == "[0.0]"


def test_fields_that_are_null_at_first_or_come_late(kind, tmp_path):
    write_rows(tmp_path / f"0.{SUFFIXES[kind]}", [{"cls": 0, "note": None, "early": 1}])
    write_rows(tmp_path / f"1.{SUFFIXES[kind]}", [{"cls": 0.75, "note": "seen", "late": [1]}])
    with pytest.warns(ShardSafeWarning, match="'late'"):
        rows = list(load(f"{tmp_path}/*.{SUFFIXES[kind]}", kind))
    assert rows == [{"cls": 0, "note": None, "early": 1}, {"cls": 0.75, "note": "seen", "early": None, "late": [1]}]
