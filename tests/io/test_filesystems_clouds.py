"""Input, output and the lock on Google Cloud Storage and Azure, against emulators on loopback."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr

from file_samples import written
from kmeans_dask import KMeans, load_model, open_points
from kmeans_dask.io.filesystems import zarr_store
from kmeans_pipeline.runs.files import Folder
from kmeans_pipeline.runs.lock import locked
from processes import Command, wait_for
from support import SECRET, blobs, refusal, run, store, write_job

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
KEY = base64.b64encode(SECRET.encode()).decode()


def google(port):
    """The emulator's command, and the environment that keeps every client on it."""
    start = ["-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1", "--port", str(port)]
    return [sys.executable, *start, "--in-memory", "--default-bucket", "bucket", "--quiet"], {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It needs Google's gRPC service.
        "NO_GCE_CHECK": "true",
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
    }


def azure(port):
    if not (azurite := shutil.which("azurite-blob", path=Path(sys.executable).parent)):
        pytest.skip("`make test` installs Azurite if npm is there")
    options = ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry", "--silent"]
    account = f"AccountName=ours;AccountKey={KEY};BlobEndpoint=http://127.0.0.1:{port}/ours"
    return [azurite, "--blobHost", "127.0.0.1", "--blobPort", str(port), *options], {
        "AZURITE_ACCOUNTS": f"ours:{KEY}",
        "AZURE_STORAGE_CONNECTION_STRING": f"DefaultEndpointsProtocol=http;{account}",
    }


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module", params=["gs", "az"])
def bucket(request, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words, environment = (google if request.param == "gs" else azure)(port)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (environment | {"NO_PROXY": "127.0.0.1"}).items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
        folder = tmp_path_factory.mktemp("emulator")
        with subprocess.Popen(words, cwd=folder, stdout=subprocess.DEVNULL) as server:
            try:
                wait_for(lambda: is_listening(port))
                if request.param == "az":
                    fs_of("az://").mkdir("bucket")
                yield f"{request.param}://bucket"
            finally:
                server.kill()


def fs_of(url):
    return fsspec.filesystem(url.partition(":")[0], use_listings_cache=False)


def test_a_job_reads_and_writes_a_bucket(bucket, tmp_path):
    rows, fs = blobs()[0], fs_of(bucket)
    fs.put(str(store(tmp_path / "x.zarr", rows, 500, shards=(1000, 4))), bucket, recursive=True)
    output = {"path": f"{bucket}/runs", "keep_last": 1, "export": "parquet", "report": True}
    job = write_job(tmp_path, f"{bucket}/x.zarr", 5, output=output)
    first = Command(job, "--set", "compute={scheduler: local, workers: 2}").end().summary["run_dir"]
    labels = zarr.open(zarr_store(f"{first}/labels.zarr"), mode="r")["labels"][:]
    np.testing.assert_array_equal(labels, KMeans(5).fit_predict(rows))
    np.testing.assert_array_equal(labels, load_model(f"{first}/model.zarr").predict(rows))
    with fs.open(f"{first}/labels.parquet") as file:
        np.testing.assert_array_equal(labels, pd.read_parquet(file)["label"])
    assert run(job).status == "skipped"

    fs.pipe(f"{bucket}/x.zarr/c/0/0", (tmp_path / "x.zarr/c/1/0").read_bytes())
    second = run(job)
    assert json.loads(fs.cat(f"{bucket}/runs/job/latest.json")) == {"run": second.folder.name}
    assert not fs.find(first)
    assert not any(KEY.encode() in fs.cat(name) for name in fs.find(f"{bucket}/runs"))


@pytest.mark.parametrize("name", ["events", "vectors.csv", "shards", "cloud.tif", "four.nc"])
def test_files_are_read_from_a_bucket(bucket, tmp_path, name):
    fs_of(bucket).put(str(path := written(tmp_path, name)), f"{bucket}/in/{name}", recursive=True)
    where = "day > 9 and a > 0" if name == "events" else None
    remote, local = (open_points(own, where=where) for own in (f"{bucket}/in/{name}", path))
    assert KMeans(3).fit(remote).inertia_ == KMeans(3).fit(local).inertia_


def test_parts_of_shards_are_read(bucket, tmp_path):
    rows = blobs()[0]
    path = store(tmp_path / "parts.zarr", rows, 100, shards=(1500, 4))
    fs_of(bucket).put(str(path), bucket, recursive=True)
    part = open_points(f"{bucket}/parts.zarr").source.read((slice(250, 420),))
    np.testing.assert_array_equal(part, rows[250:420])


def test_a_model_is_replaced_whole(bucket):
    for centre in (1.0, 2.0, 3.0):
        KMeans.from_centers([[centre]]).save(f"{bucket}/model.zarr")
        assert load_model(f"{bucket}/model.zarr").cluster_centers_.item() == centre


def test_a_lease_keeps_a_second_run_out(bucket, tmp_path, monkeypatch):
    fs_of(bucket).pipe(f"{bucket}/t.csv", b"x\n0\n1\n10\n11\n")
    job = write_job(tmp_path, f"{bucket}/t.csv", output={"path": f"{bucket}/tables"})
    with locked(Folder(f"{bucket}/tables/job"), 60):
        assert "Another run" in refusal("run", job, code=75)
        if bucket.startswith("az"):  # Google's emulator ignores the condition of a write.
            with monkeypatch.context() as patch:  # As if both had looked before either wrote.
                patch.setattr(Folder, "names", lambda self: [])
                assert "Another run" in refusal("run", job, code=75)
    assert run(job).summary["inertia"] == 1


def test_an_absent_path_and_a_wrong_key_are_named(bucket, tmp_path):
    for name in ("absent.parquet", "absent.zarr", "absent"):
        assert "does not exist" in refusal("run", write_job(tmp_path, f"{bucket}/{name}"), code=3)
    if bucket.startswith("az"):
        name, other = "AZURE_STORAGE_CONNECTION_STRING", base64.b64encode(b"other").decode()
        wrong = os.environ | {name: os.environ[name].replace(KEY, other)}
        job = write_job(tmp_path, f"{bucket}/t.parquet")
        words = [sys.executable, "-c", "from kmeans_pipeline.cli.main import main; main()"]
        done = subprocess.run([*words, "run", job], env=wrong, capture_output=True, text=True)
        assert done.returncode == 3 and "HTTP status 403" in done.stderr, done.stderr
