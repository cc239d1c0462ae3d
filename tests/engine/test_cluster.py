"""Real schedulers and workers, and real kills."""

import importlib
import shutil
import signal
import socket
import subprocess
import sys

import dask.array as da
import numpy as np
import psutil
import pytest
import xarray as xr
from distributed import Client, get_task_stream

from file_samples import written
from kmeans_dask import KMeans
from kmeans_dask.errors import WorkerError
from processes import Cluster, Command, wait_for
from support import blobs, centres, column, refusal, run, store, write_job


@pytest.fixture
def job(tmp_path):
    data = store(tmp_path / "x.zarr", np.random.default_rng(0).random((40_000, 4)), 5000)
    return write_job(tmp_path, data, 30, model={"init": "random", "tol": 0, "max_iter": 60})


def on(cluster, timeout=60):
    return "--set", f"compute={{scheduler: '{cluster.address}', timeout: {timeout}}}"


def test_losing_and_gaining_workers_changes_no_byte(job, tmp_path):
    expected = run(job, "--set", "name=threads").bytes
    with Cluster(tmp_path) as cluster:
        command = Command(job, *on(cluster), "--set", "compute.workers=2").until("Iteration 3:")
        cluster.workers[0].kill()
        command.until("Iteration 15:")
        cluster.workers[1].kill()
        cluster.add_worker()
        assert command.end().bytes == expected


def test_a_killed_scheduler_exits_75_and_the_rerun_resumes(job, tmp_path):
    expected = run(job, "--set", "name=threads").bytes
    with Cluster(tmp_path, workers=1) as cluster:
        command = Command(job, *on(cluster, 20)).until("Iteration 3:")
        cluster.scheduler.kill()
        command.end(75)
    resumed = run(job)
    assert resumed.summary["resumed_from"] >= 3
    assert len(resumed.iterations) == resumed.summary["n_iter"] - resumed.summary["resumed_from"]
    assert resumed.bytes == expected


def test_a_local_cluster_listens_on_loopback_only_and_matches_threads(job):
    expected = run(job, "--set", "name=threads").bytes
    command = Command(job, "--set", "compute={scheduler: local, workers: 2}").until("Iteration 1:")
    parent = psutil.Process(command.process.pid)
    sockets = [s for process in (parent, *parent.children(True)) for s in process.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
    assert command.end().bytes == expected


def test_library_use_on_a_long_lived_cluster(tmp_path):
    rows, _ = blobs(30_000)
    expected = KMeans(5).fit(rows)
    with Cluster(tmp_path) as cluster, Client(cluster.address) as client:
        client.wait_for_workers(2, timeout=120)
        for data in (rows, da.from_array(rows, chunks=4000), store(tmp_path / "x.zarr", rows, 999)):
            model = KMeans(5).fit(data)
            assert model.cluster_centers_.tobytes() == expected.cluster_centers_.tobytes()
            np.testing.assert_array_equal(model.labels_, expected.labels_)
        for shift in range(4):  # The labels' graph arrives while the fit's is being released.
            KMeans(5, max_iter=1).fit(da.from_array(rows + shift, chunks=4000)).labels_.compute()
        for shift in (0, 100):
            path = store(tmp_path / "y.zarr", column(0, 1, 10, 11) + shift, 2)
            assert centres(KMeans(2).fit(path)) == [0.5 + shift, 10.5 + shift]
        with pytest.raises(ValueError, match="row 1"):
            KMeans(2).fit(store(path, column(0, np.nan, 1, 2), 2))
        wait_for(
            lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        )


def test_no_workers_and_a_worker_without_the_package(job, tmp_path):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/sitecustomize.py").write_text("import sys; sys.modules['kmeans_dask'] = None")
    with Cluster(tmp_path, workers=0) as cluster:
        assert "no workers after 1 s" in refusal("run", job, *on(cluster, 1), code=75)
        cluster.add_worker({"PYTHONPATH": str(tmp_path / "bare")})
        said = refusal("run", job, *on(cluster), code=1)
    assert "Worker tcp://127.0.0.1:" in said
    assert "lacks the package kmeans-dask" in said


def test_a_worker_needs_our_pyarrow_and_our_version_of_a_reader_that_it_has(job, tmp_path):
    def pretend(package, version):
        importlib.import_module(package).__version__ = version

    with Cluster(tmp_path, workers=1) as cluster, Client(cluster.address) as client:
        client.wait_for_workers(1, timeout=120)
        for package in ("pyarrow", "h5py"):
            ours = importlib.import_module(package).__version__
            client.run(pretend, package, "0.1")
            with pytest.raises(WorkerError, match=f"version 0.1 of the package {package}"):
                KMeans(2).fit(tmp_path / "x.zarr")
            client.run(pretend, package, ours)
        client.run(lambda: sys.modules.update(h5py=None))
        assert KMeans(2, max_iter=1).fit(tmp_path / "x.zarr").n_iter_ == 1


def test_an_unreachable_scheduler_exits_75(job):
    with socket.socket() as silent:  # Bound, so that nothing else answers there.
        silent.bind(("127.0.0.1", 0))
        setting = f"compute={{scheduler: 'tcp://127.0.0.1:{silent.getsockname()[1]}', timeout: 1}}"
        assert "Cannot reach" in refusal("run", job, "--set", setting, code=75)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl for a certificate")
def test_tls_through_dasks_configuration_and_a_signal_on_a_cluster(job, tmp_path, monkeypatch):
    key, cert = str(tmp_path / "key.pem"), str(tmp_path / "cert.pem")
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run(["openssl", *request, "-keyout", key, "-out", cert], check=True)
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION", "True")
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TLS__CA_FILE", cert)
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        monkeypatch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{role}__KEY", key)
        monkeypatch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{role}__CERT", cert)
    with Cluster(tmp_path, workers=1, protocol="tls") as cluster:
        assert cluster.address.startswith("tls://")
        command = Command(job, *on(cluster)).until("Iteration 2:")
        command.process.send_signal(signal.SIGTERM)
        command.end(143)
        assert Command(job, *on(cluster)).end().summary["resumed_from"] >= 2


@pytest.mark.filterwarnings("ignore:.*zarr v2")
def test_workers_read_convert_and_export_each_kind_of_file(tmp_path):
    exports = {
        "events": "parquet",
        "vectors.csv": "csv",
        "cloud.tif": "geotiff",
        "four.nc": "netcdf",
    }
    exports |= {"counts.h5ad": "csv", "counts.npz": "parquet"}
    with Cluster(tmp_path) as cluster, Client(cluster.address, set_as_default=False) as client:
        for name, export in exports.items():
            job = write_job(
                tmp_path,
                written(tmp_path, name),
                3,
                name,
                input={"chunk_rows": 50},
                output={"export": export},
            )
            with get_task_stream(client) as stream:
                found = run(job, *on(cluster))
            assert any("kmeans-call" in str(task["key"]) for task in stream.data)
            expected = run(job, "--set", f"name=threads-{name}")
            assert found.bytes == expected.bytes
            [ours], [theirs] = (done.folder.glob("labels.[!z]*") for done in (found, expected))
            if export == "netcdf":  # HDF5 does not always put a variable's header in one place.
                datasets = (xr.load_dataset(path, decode_cf=False) for path in (ours, theirs))
                xr.testing.assert_identical(*datasets)
            else:
                assert ours.read_bytes() == theirs.read_bytes()
