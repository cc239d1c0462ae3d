"""Input and output on S3, against a moto server on loopback."""

import json
import time

import numpy as np
import pytest
import s3fs
import zarr
from moto.server import ThreadedMotoServer

from kmeans_dask import KMeans, load_model
from pipeline.runs.files import Folder
from pipeline.runs.lock import locked
from processes import Command
from support import blobs, cli, refusal, run, store, write_job

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SECRET = "not-a-real-secret"


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_PROXY", "127.0.0.1")
        fs = s3fs.S3FileSystem(use_listings_cache=False)
        fs.mkdir("bucket")
        yield fs
    server.stop()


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
    job = write_job(tmp_path, "s3://bucket/*.csv", output={"path": "s3://bucket/tables"})
    with locked(Folder("s3://bucket/tables/job"), 60):
        assert "Another run" in refusal("run", job, code=75)
    left_by_a_kill = json.dumps({"expires": time.time() - 1}).encode()
    s3.pipe("bucket/tables/job/.leases/000000000007", left_by_a_kill)
    assert run(job).summary["inertia"] == 1
