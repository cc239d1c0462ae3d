"""Input and output on S3, against a moto server on loopback."""

import json
import os
import pickle
import threading
import time

import fsspec
import numpy as np
import pytest
import zarr

from file_samples import written
from kmeans_dask import KMeans, load_model, open_points
from kmeans_dask.errors import DataError
from kmeans_pipeline.errors import LockedError
from kmeans_pipeline.runs.files import Folder
from kmeans_pipeline.runs.lock import locked
from processes import Command
from servers import Answer, Relay
from support import SECRET, blobs, cli, refusal, run, store, write_job

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_a_job_reads_and_writes_s3(s3, tmp_path):
    rows, _ = blobs()
    store("s3://bucket/x.zarr", rows, 1000)
    output = {"path": "s3://bucket/runs", "keep_last": 1, "export": "parquet", "report": True}
    job = write_job(tmp_path, "s3://bucket/x.zarr", 5, output=output)
    first = Command(job, "--set", "compute={scheduler: local, workers: 2}").end().summary["run_dir"]
    labels = zarr.open(f"{first}/labels.zarr", mode="r")["labels"][:]
    np.testing.assert_array_equal(labels, KMeans(5).fit_predict(rows))
    np.testing.assert_array_equal(labels, load_model(f"{first}/model.zarr").predict(rows))
    assert run(job).status == "skipped"

    zarr.open("s3://bucket/x.zarr")[:10] = 0
    second = run(job)
    assert json.loads(s3.cat("bucket/runs/job/latest.json")) == {"run": second.folder.name}
    assert len(json.loads(cli("runs", job, "--json").stdout)) == 1
    assert not s3.exists(first)
    assert not any(SECRET.encode() in s3.cat(name) for name in s3.find("bucket/runs"))


def test_a_table_on_s3_and_its_lease(s3, tmp_path):
    s3.pipe("bucket/t.csv", b"x\n0\n1\n10\n11\n")
    output = {"path": "s3://bucket/tables", "export": "csv", "carry": ["x"]}
    job = write_job(tmp_path, "s3://bucket/*.csv", output=output)
    with locked(Folder("s3://bucket/tables/job"), 60):
        assert "Another run" in refusal("run", job, code=75)
    left_by_a_kill = json.dumps({"expires": time.time() - 1}).encode()
    s3.pipe("bucket/tables/job/.leases/000000000007", left_by_a_kill)
    assert (done := run(job).summary)["inertia"] == 1
    assert s3.cat(f"{done['run_dir']}/labels.csv").endswith(b",0.5,11\n")


@pytest.mark.filterwarnings("ignore:.*zarr v2")
@pytest.mark.parametrize(
    "name", ["events", "shards", "cloud.tif", "four.nc", "counts.h5ad", "counts.npz"]
)
def test_files_are_read_from_a_url(name, s3, tmp_path):
    s3.put(str(path := written(tmp_path, name)), f"bucket/in/{name}", recursive=True)
    output = {"path": "s3://bucket/out", "export": "geotiff" if name == "cloud.tif" else "parquet"}
    output["partition_by_cluster"] = name == "events"
    done = run(write_job(tmp_path, f"s3://bucket/in/{name}", 3, name, output=output)).summary
    assert done["inertia"] == KMeans(3).fit(path).inertia_
    assert len(
        s3.find(done["run_dir"], prefix="labels.p") or s3.glob(f"{done['run_dir']}/*.tif")
    ) == (3 if name == "events" else 1)


@pytest.fixture
def relay(s3, monkeypatch):
    """S3 is reached through it, and botocore leaves every further attempt to us."""
    with Relay(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])) as relay:
        options = {"endpoint_url": relay.url, "config_kwargs": {"retries": {"max_attempts": 0}}}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        yield relay


@pytest.mark.parametrize("part", ["busy.zarr/c/1", "labels.zarr/labels/c"])
def test_503_is_tried_again_and_then_exits_75(part, s3, relay, tmp_path):
    store("s3://bucket/busy.zarr", blobs(200)[0], 100)
    output = f"bucket/{tmp_path.name}"
    settings = {"output": {"path": f"s3://{output}"}, "compute": {"timeout": 2}}
    job = write_job(tmp_path, "s3://bucket/busy.zarr", **settings)
    relay.fault = lambda request, _: Answer(503) if part in request.path else None
    assert "Service Unavailable" in refusal("run", job, code=75)
    assert not s3.exists(f"{output}/job/latest.json")
    faults = [Answer(503), Answer(500), Answer(None)]
    relay.fault = lambda request, _: faults.pop() if faults and part in request.path else None
    assert run(job, "--set", "compute.timeout=60").status == "succeeded"
    assert not faults


def test_a_lease_outlives_lost_replies_but_not_a_later_lease(s3, relay):
    lost, renewed = set(), threading.Event()

    def lose_the_first_reply_to_each_write(request, _):
        content = request.headers["x-amz-content-sha256"]
        if request.command != "PUT" or content in lost:
            return None
        lost.add(content)
        if len(lost) > 2:
            renewed.set()
        return Answer(None)

    relay.fault = lose_the_first_reply_to_each_write
    with locked(Folder("s3://bucket/lossy"), 3) as confirm:
        assert renewed.wait(30)
        confirm()
        s3.pipe("bucket/lossy/.leases/000000000001", b"{}")
        with pytest.raises(LockedError):
            confirm()


def test_a_renewal_that_hangs_does_not_hold_up_the_end(s3, relay):
    asked = threading.Event()
    with locked(Folder("s3://bucket/hanging"), 3):
        relay.fault = lambda *_: asked.set() or Answer(None, delay=600)
        assert asked.wait(30)


def test_an_open_array_keeps_its_options_and_notices_changes(s3):
    rows = blobs(200)[0]
    store("s3://bucket/options.zarr", rows, 100)
    with Relay(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])) as relay:
        options = {"endpoint_url": relay.url}
        array = zarr.open("s3://bucket/options.zarr", mode="r", storage_options=options)
        points = open_points(array)
        before = points.fingerprint()
        KMeans(2).fit(pickle.loads(pickle.dumps(points)))
        assert relay.gets["/bucket/options.zarr/c/1/0"]
        s3.copy("bucket/options.zarr/c/0/0", "bucket/options.zarr/c/1/0")
        assert points.fingerprint() != before
        with pytest.raises(DataError, match=r"c/1/0 .* has changed"):
            KMeans(2).fit(points)
