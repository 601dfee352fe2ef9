"""What the plugin changes in `datasets`, and when. A change upstream that concerns the hooks fails here."""

import dataclasses
import inspect
import json

import datasets
import pytest
from support.launch import python
from support.shards import numbers

import hf_shardsafe
from hf_shardsafe import compat
from hf_shardsafe.hf import routing
from hf_shardsafe.hf.builder.options import ShardConfig

HOOKED = ("module", "format", "extensions")

#: The parameters that the plugin was written for, over all supported versions. Ours pass on any that they don't
#: name, so a new one breaks nothing, but someone should see whether it matters for shards.
KNOWN_PARAMETERS = {
    "dataset_module_factory": "path revision download_config download_mode data_dir data_files cache_dir "
    "download_kwargs dynamic_modules_path trust_remote_code _require_default_config_name _require_custom_configs",
    "infer_module_for_data_files": "data_files path download_config",
    "load_dataset": "path name data_dir data_files split cache_dir features download_config download_mode "
    "verification_mode keep_in_memory save_infos revision token streaming num_proc storage_options "
    "trust_remote_code config_kwargs",
    "filter": "self extensions file_names",
    "__init__": "self cache_dir dataset_name config_name hash base_path info features token repo_id data_files "
    "data_dir storage_options writer_batch_size config_id config_kwargs",
    "__setstate__": "self d",
    "_info": "self",
    "_split_generators": "self dl_manager",
    "_generate_tables": "self kwargs",
    "_prepare_split_single": "self gen_kwargs fpath file_format max_shard_size job_id",
    "_use_legacy_cache_dir_if_possible": "self dataset_module",
    "_as_dataset": "self split in_memory",
    "as_dataset": "self split in_memory run_post_process verification_mode",
    "as_streaming_dataset": "self split base_path",
    "download_and_prepare": "self output_dir download_config download_mode verification_mode dl_manager base_path "
    "file_format max_shard_size num_proc storage_options download_and_prepare_kwargs",
    "_resolve_data_files": "self base_path download_config",
}


def overrides(ours, stock):
    """Each method that our classes define and `stock` has too, with stock's."""
    own_classes = [cls for cls in ours.__mro__ if cls.__module__.startswith("hf_shardsafe")]
    return [
        pytest.param(method, getattr(stock, name), id=f"{cls.__name__}.{name}")
        for cls in own_classes
        for name, method in vars(cls).items()
        if inspect.isfunction(method) and inspect.isfunction(getattr(stock, name, None))
        if not (dataclasses.is_dataclass(cls) and name.startswith("__"))
    ]


REPLACEMENTS = [
    pytest.param(routing.find_module, compat.STOCK["module"], id="find_module"),
    pytest.param(routing.infer_format, compat.STOCK["format"], id="infer_format"),
    pytest.param(hf_shardsafe.load_dataset, datasets.load_dataset, id="load_dataset"),
    *overrides(routing._Unfiltered, compat.DataFilesList),
    *overrides(hf_shardsafe.WebDataset, datasets.ArrowBasedBuilder),
    *overrides(ShardConfig, datasets.BuilderConfig),
]


@pytest.mark.parametrize(("ours", "stock"), REPLACEMENTS)
def test_ours_takes_what_stock_does_and_stock_takes_nothing_new(ours, stock):
    theirs = inspect.signature(stock).parameters
    assert set(theirs) <= set(KNOWN_PARAMETERS[stock.__name__].split())
    if stock.__name__ in ("_generate_tables", "__setstate__"):  # our own gen_kwargs, and pickle's one argument
        return
    signature = inspect.signature(ours)
    leading = [stock] if "stock" in signature.parameters else []
    named = [name for name, one in theirs.items() if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    signature.bind(*leading, **dict.fromkeys(named))
    positional = [name for name, one in signature.parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
    assert positional[len(leading) :] == named[: len(positional) - len(leading)]


def test_every_method_that_we_mean_to_override_still_exists():
    assert {case.values[1].__name__ for case in REPLACEMENTS} == set(KNOWN_PARAMETERS)


@pytest.mark.slow
def test_importing_every_module_patches_nothing():
    program = """
import importlib, pkgutil, sys
import datasets, datasets.distributed, datasets.packaged_modules.webdataset.webdataset

def snapshot():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "datasets"]
    holders = [*modules, datasets.IterableDataset, datasets.DatasetBuilder]
    return {(holder.__name__, name): value for holder in holders for name, value in vars(holder).items()}

before, builders = snapshot(), dict(datasets.packaged_modules._PACKAGED_DATASETS_MODULES)
import hf_shardsafe
for module in pkgutil.walk_packages(hf_shardsafe.__path__, "hf_shardsafe."):
    if not module.name.startswith(("hf_shardsafe.__main__", "hf_shardsafe.integrations")):
        importlib.import_module(module.name)
after = snapshot()
assert not (changed := [name for name, value in before.items() if after[name] is not value]), changed
assert builders == datasets.packaged_modules._PACKAGED_DATASETS_MODULES
"""
    python("-c", program)


def test_unregister_puts_back_what_was_there():
    tables = [dict(table) for table in compat.MODULE_TABLES]
    hf_shardsafe.register()
    assert all(getattr(*compat.HOOKS[purpose]) is not compat.STOCK[purpose] for purpose in HOOKED)
    hf_shardsafe.unregister()
    assert all(getattr(*compat.HOOKS[purpose]) is compat.STOCK[purpose] for purpose in HOOKED)
    assert tables == compat.MODULE_TABLES


@pytest.mark.slow
def test_unregister_keeps_the_hooks_for_as_long_as_a_dataset_needs_them(uneven):
    program = """
import gc, sys
import hf_shardsafe
from datasets.distributed import split_dataset_by_node
from hf_shardsafe import compat

dataset = hf_shardsafe.load_dataset("webdataset", data_files=sys.argv[1], split="train", streaming=True)
hf_shardsafe.unregister()
assert [len(split_dataset_by_node(dataset, rank, 4)) for rank in range(4)] == [26] * 4
del dataset
gc.collect()
hf_shardsafe.unregister()
assert {purpose: getattr(*place) for purpose, place in compat.HOOKS.items()} == compat.STOCK
"""
    python("-c", program, uneven)


@pytest.mark.parametrize("when", ["before", "after"])
def test_another_librarys_hook_is_called_and_kept(tmp_path, uneven, when):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "rows.jsonl").write_text(json.dumps({"cls": 1}))
    if when == "after":
        hf_shardsafe.register()
    calls, inner = [], datasets.load.dataset_module_factory

    def theirs(*args, **kwargs):
        calls.append(args[0])
        return inner(*args, **kwargs)

    datasets.load.dataset_module_factory = theirs
    try:
        assert numbers(hf_shardsafe.load_dataset(str(tmp_path / "other"), split="train", streaming=True)) == [1]
        assert len(hf_shardsafe.load_dataset("webdataset", data_files=uneven, split="train", streaming=True)) == 103
        assert calls == [str(tmp_path / "other")]
        hf_shardsafe.unregister()
        assert datasets.load.dataset_module_factory is theirs
        stock = datasets.load_dataset("webdataset", data_files=uneven, split="train", streaming=True)
        assert type(stock) is datasets.IterableDataset
    finally:
        hf_shardsafe.unregister()
        datasets.load.dataset_module_factory = compat.STOCK["module"]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.tar"])
def test_the_hooks_pass_on_arguments_that_they_do_not_know(tmp_path, monkeypatch, name):
    (tmp_path / name).write_text("{}")
    received = []

    def newer_factory(*args, novelty, **kwargs):
        received.append(novelty)
        return compat.STOCK["module"](*args, **kwargs)

    def newer_vote(*args, novelty=None, **kwargs):
        received.append(novelty)
        return compat.STOCK["format"](*args, **kwargs)

    monkeypatch.setattr(*compat.HOOKS["module"], newer_factory)
    monkeypatch.setattr(*compat.HOOKS["format"], newer_vote)
    hf_shardsafe.register()
    try:
        datasets.load.dataset_module_factory(str(tmp_path), novelty="a")
        files = compat.DataFilesDict.from_patterns({"train": [str(tmp_path / name)]})
        datasets.load.infer_module_for_data_files(files, novelty="b")
    finally:
        hf_shardsafe.unregister()
    assert received == ["a", None, "b"]


def test_braces_in_the_name_of_another_formats_file_are_left_alone(tmp_path):
    (tmp_path / "rows{a,b}.jsonl").write_text(json.dumps({"cls": 1}))
    dataset = hf_shardsafe.load_dataset(str(tmp_path), data_files="rows{a,b}.jsonl", split="train", streaming=True)
    assert numbers(dataset) == [1]
