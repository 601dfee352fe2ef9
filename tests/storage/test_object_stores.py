"""S3 under s3fs and GCS under gcsfs, on loopback."""

import json
import uuid

import pytest
import s3fs
import torch
from support.cloud_mocks import GcsMock, S3Mock, serving
from support.shards import batches, by_rank, flat, load, numbers, write_shards

from hf_shardsafe import ShardSafeError
from hf_shardsafe.cli.main import main
from hf_shardsafe.storage import retry

COUNTS = [10] * 6
EVERYTHING = list(range(60))


@pytest.fixture(params=[S3Mock, GcsMock], ids=["s3", "gcs"])
def bucket(request, tmp_path, monkeypatch):
    """Six shards at `bucket.shards`."""
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # which would open a gRPC channel
    with serving(request.param()) as bucket:
        bucket.prefix = uuid.uuid4().hex
        bucket.folder = f"{bucket.protocol}://bucket/{bucket.prefix}"
        bucket.shards = f"{bucket.folder}/shard-{{000..005}}.tar"
        write_shards(tmp_path / "in", COUNTS, payload=5000)
        bucket.upload(tmp_path / "in", bucket.prefix)
        yield bucket


@pytest.mark.slow
def test_a_range_takes_one_request(bucket):
    dataset = load(f"{bucket.folder}/*.tar", storage_options=bucket.options, index="off")
    bucket.requests.clear()
    assert numbers(dataset) == EVERYTHING
    assert bucket.requests.keys() == {"read"}
    assert flat(by_rank(dataset, 1)) == EVERYTHING
    with pytest.raises(FileNotFoundError, match="typo"):
        load(f"{bucket.folder}/typo/*.tar", storage_options=bucket.options)


@pytest.mark.slow
@pytest.mark.parametrize("indexed", [False, True])
def test_credentials_that_may_read_but_not_list(bucket, tmp_path, indexed):
    if indexed:
        main(["index", str(tmp_path / "in")])
        bucket.upload(tmp_path / "in", bucket.prefix)
    bucket.may_list = False
    dataset = load(bucket.shards, storage_options=bucket.options, limits={"remote_scan_bytes": 0, "retries": 0})
    assert numbers(iter(dataset)) == EVERYTHING
    if indexed:
        assert len(dataset) == 60
    with pytest.raises(PermissionError, match="right to list"):
        load(f"{bucket.folder}/*.tar", storage_options=bucket.options)
    with pytest.raises(PermissionError, match=r"typo\.tar"):
        load(f"{bucket.folder}/typo.tar", storage_options=bucket.options)


@pytest.mark.slow
@pytest.mark.parametrize("count", [10, 1])
def test_a_replaced_object_is_an_error(bucket, tmp_path, count):
    dataset = load(bucket.shards, storage_options=bucket.options)
    assert numbers(dataset) == EVERYTHING
    write_shards(tmp_path / "new", [count], first=500, payload=5000)
    bucket.upload(tmp_path / "new", bucket.prefix)
    with pytest.raises(ShardSafeError, match="replaced"):
        list(dataset.skip(8))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not being served")
@pytest.mark.parametrize("bucket", [S3Mock], indirect=True)
def test_an_outage_is_waited_out(bucket, monkeypatch):
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 0.01)
    options = {**bucket.options, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
    dataset = load(f"{bucket.folder}/shard-000.tar", storage_options=options, index="off")
    bucket.failures_left = 30
    assert numbers(dataset) == list(range(10))
    assert bucket.failures_left == 0


@pytest.mark.slow
@pytest.mark.parametrize("bucket", [S3Mock], indirect=True)
def test_a_requester_offers_to_pay_for_each_range(bucket, monkeypatch):
    dataset = load(bucket.shards, storage_options={**bucket.options, "requester_pays": True}, index="off")
    assert numbers(dataset) == EVERYTHING
    merged = s3fs.S3FileSystem._get_s3_method_kwargs

    def as_in_2026_2(filesystem, *arguments, **options):
        """That release adds nothing to a call for `requester_pays`."""
        monkeypatch.setattr(filesystem, "req_kw", {})
        return merged(filesystem, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_get_s3_method_kwargs", as_in_2026_2)
    bucket.unpaid_reads = 0
    assert numbers(dataset) == EVERYTHING
    assert bucket.unpaid_reads == 0


@pytest.mark.parametrize("bucket", [GcsMock], indirect=True)
def test_new_metadata_is_no_new_object(bucket):
    dataset = load(bucket.shards, storage_options=bucket.options)
    bucket.metageneration += 1
    assert numbers(dataset) == EVERYTHING


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bucket", "context"), [(S3Mock, "fork"), (S3Mock, "spawn"), (GcsMock, "fork")], indirect=["bucket"]
)
def test_workers(bucket, context):
    dataset = load(bucket.shards, storage_options={bucket.protocol: bucket.options}).shuffle(seed=0)
    loader = torch.utils.data.DataLoader(dataset, 10, num_workers=2, multiprocessing_context=context, timeout=120)
    assert sorted(flat(batches(loader))) == EVERYTHING


@pytest.mark.slow
@pytest.mark.parametrize("bucket", [S3Mock], indirect=True)
def test_an_index_is_written_into_the_bucket(bucket):
    assert main(["index", bucket.folder, "--storage-options", json.dumps(bucket.options)]) == 0
    assert len(load(bucket.shards, storage_options=bucket.options, limits={"remote_scan_bytes": 0})) == 60
