"""`run_job`: the command's work from Python, without changing the caller's process."""

import datetime
import json
import logging
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from distributed import Client

from kmeans_dask import Listener, load_model
from kmeans_dask.engine import config
from kmeans_dask.errors import DataError
from kmeans_pipeline import run_job
from kmeans_pipeline.errors import ChecksFailedError, JobError
from processes import Cluster
from support import Run, blobs, cli, run, store, write_job

X, _ = blobs(2000)


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path, store(tmp_path / "x.zarr", X, 500), 3)


def test_a_file_or_a_dict_gives_what_the_command_gives(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = run(job, "--set", "model.n_clusters=5", "--set", "name=command")
    result = run_job(str(job), {"model.n_clusters": np.int64(5)})
    assert result.summary() == expected.summary | {"run_dir": result.run_dir}
    assert Run(result.summary()).bytes == expected.bytes
    values = json.loads(job.read_text()) | {"input": {"path": tmp_path / "x.zarr"}}
    skipped = run_job([values, {"model": {"n_clusters": 5}}])
    assert (skipped.status, skipped.inertia) == ("skipped", result.inertia)
    assert run_job(job, force=True).status == "succeeded"
    planned = run_job(job, dry_run=True).plan
    assert json.loads(json.dumps(planned)) == json.loads(
        cli("run", job, "--dry-run", "--json").stdout
    )
    dated = run_job(
        job, {"date": datetime.datetime(2027, 1, 31, 2)}, dry_run=True, listener=Quiet()
    )
    assert dated.plan["job"]["date"] == "2027-01-31"
    assert len(load_model(result.run_dir).cluster_centers_) == 5
    assert len(load_model(tmp_path / "runs" / "job").cluster_centers_) == 3


class Quiet(Listener):
    warning = Listener.notice


@pytest.mark.parametrize(
    ("overrides", "kind", "code", "has_run"),
    [
        ({"model.n_cluster": 5}, JobError, 2, False),
        ({"model.init": object()}, JobError, 2, False),
        ({"input.path": "absent.zarr"}, DataError, 3, False),
        ({"evaluate.checks": {"silhouette": {"min": 0.999}}}, ChecksFailedError, 4, True),
    ],
)
def test_an_error_has_the_exit_code_and_the_folder(job, overrides, kind, code, has_run):
    with pytest.raises(kind) as raised:
        run_job(job, overrides)
    raised.value.__cause__ = raised.value.__context__ = None  # Zarr's errors cannot be unpickled.
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.exit_code, bool(error.run_dir)) == (code, has_run)


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "kmeans_dask", "distributed")]
    levels = [(each.level, [(h, h.level) for h in each.handlers]) for each in loggers]
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return (
        levels,
        handlers,
        dask.config.get("scheduler", None),
        dict(dask.config.get("kmeans-dask")),
    )


def test_jobs_in_two_threads_keep_their_own_settings_and_leave_the_process_alone(job):
    before, both = process_state(), threading.Barrier(2, timeout=120)

    class Watcher(Listener):
        def progress(self, message):
            if message == "Stage: fit":
                both.wait()
                self.seen = config.configured_memory_limit(), bool(config.usable_client())
                self.state = process_state()
                both.wait()

    def work(name, **compute):
        done = run_job(job, {"name": name, "compute": compute}, listener=(watcher := Watcher()))
        return watcher.seen, watcher.state, done.inertia

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(work, "a", memory_limit="2GB")
        second = pool.submit(work, "b", memory_limit="3GB", scheduler="local", workers=1)
    assert first.result() == ((2 * 10**9, False), before, second.result()[2])
    assert second.result()[:2] == ((3 * 10**9, True), before)


def test_the_callers_client_does_the_work_and_stays_open(job, tmp_path):
    with Cluster(tmp_path, workers=1) as cluster, Client(cluster.address) as client:

        def n_tasks():
            return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)

        on_threads = run_job(job)  # An open client is not used unless it is given.
        assert n_tasks() == 0
        assert run_job(job, client=client, force=True).inertia == on_threads.inertia
        assert n_tasks() > 0
    with pytest.raises(JobError, match="an open distributed"):
        run_job(job, client=client, force=True)
