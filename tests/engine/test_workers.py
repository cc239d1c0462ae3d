"""No wait on a cluster is endless, and calls work wherever they are made."""

import contextlib
import ctypes
import multiprocessing
import os
import platform
import signal
import threading
import time

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

from kmeans_dask import KMeans, Listener
from kmeans_dask.engine import cluster as engine
from kmeans_dask.errors import ClusterUnavailableError, DataError
from kmeans_pipeline import compute
from kmeans_pipeline.config.schema import ComputeSection
from processes import Cluster, Command, wait_for
from support import bits_of, blobs, run, store, write_job

X, _ = blobs(40_000, spread=1)
SLOW = {"init": "random", "tol": 0, "max_iter": 12}
#: Shorter than any of Dask's own limits, so a wait that only those would end fails the test.
PATIENCE = 28


@pytest.fixture(scope="module")
def expected():
    return bits_of(KMeans(20, **SLOW).fit(X))


@pytest.fixture
def client(tmp_path):
    with Cluster(tmp_path) as cluster, Client(cluster.address) as client:
        client.wait_for_workers(2, timeout=120)
        client.processes = cluster
        yield client


def within_patience(work):
    """The result of `work`, on a thread that a hang cannot keep alive."""
    found = []

    def attempt():
        try:
            found.append(work())
        except Exception as error:
            found.append(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert found, "it hangs"
    if isinstance(found[0], Exception):
        raise found[0]
    return found[0]


def fit_and_strike(data, strike):
    def callback(state):
        if state.current.iteration == 3:
            strike()

    return within_patience(lambda: KMeans(20, **SLOW).fit(data, callback=callback))


def pause(client, paused, **where):
    """As Dask does when a worker is short of memory."""

    def set_fraction(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9 if paused else 0.99

    client.run(set_fraction, **where)
    status, count = "paused" if paused else "running", len(where.get("workers", "ab"))
    wait_for(lambda: [w["status"] for w in workers_of(client).values()].count(status) >= count)


def workers_of(client):
    return client.sync(client.scheduler.identity)["workers"]


def test_a_fit_inside_a_task_runs_on_that_tasks_thread(client, expected):
    def task(rows):
        model = KMeans(20, **SLOW).fit(rows)
        ours = [t.name for t in threading.enumerate() if t.name.startswith("kmeans-dask")]
        return (
            model.cluster_centers_.tobytes(),
            model.predict(rows).tobytes(),
            model.inertia_,
        ), ours

    futures = [client.submit(task, X, pure=False) for _ in range(2)]
    assert within_patience(lambda: client.gather(futures)) == [(expected, [])] * 2


def test_a_fit_goes_on_without_a_frozen_worker(client, expected, tmp_path):
    path, frozen = store(tmp_path / "x.zarr", X, 5000), client.processes.workers[0]
    with dask.config.set({"kmeans-dask.timeout": 5}):
        model = fit_and_strike(path, lambda: frozen.send_signal(signal.SIGSTOP))
    frozen.send_signal(signal.SIGCONT)
    assert len(workers_of(client)) == 2
    assert bits_of(model) == expected


def test_a_job_whose_only_worker_freezes_exits_75(tmp_path):
    job = write_job(
        tmp_path, store(tmp_path / "x.zarr", X, 5000), 20, model=SLOW | {"max_iter": 300}
    )
    with Cluster(tmp_path, workers=1) as cluster:
        wait_for(lambda: "Registered to" in (tmp_path / "dask.log").read_text())
        command = Command(job, "--set", f"compute={{scheduler: '{cluster.address}', timeout: 2}}")
        command.until("Iteration 2:")
        cluster.workers[0].send_signal(signal.SIGSTOP)
        within_patience(lambda: command.end(75))
    assert run(job).summary["resumed_from"] >= 2


def test_a_local_worker_that_freezes_as_it_starts_exits_75(tmp_path):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", X, 5000))
    command = Command(job, "--set", "compute={scheduler: local, workers: 1, timeout: 2}")
    parent = psutil.Process(command.process.pid)
    [worker] = wait_for(
        lambda: [p for p in parent.children() if "spawn_main" in str(p.as_dict(["cmdline"]))]
    )
    worker.suspend()
    try:
        command.end(75)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    assert "did not start" in command.log


def test_a_worker_that_is_killed_for_not_starting_is_not_restarted(tmp_path, monkeypatch):
    """Some releases of Dask restart it, and it would then outlive the job in a caller's process."""
    monkeypatch.setattr(compute, "_MIN_START_SECONDS", 3)
    monkeypatch.setattr(compute, "_CLOSING_SECONDS", 1)
    earlier = set(multiprocessing.active_children())

    def new_workers():
        return set(multiprocessing.active_children()) - earlier

    threading.Thread(
        target=lambda: psutil.Process(wait_for(new_workers).pop().pid).suspend()
    ).start()
    settings = ComputeSection(scheduler="local", workers=1, timeout=1)
    with (
        pytest.raises(ClusterUnavailableError, match="did not start"),
        compute.computing(settings, Listener()),
    ):
        pass
    time.sleep(2)  # A restart would take a few milliseconds.
    assert not new_workers()


def test_a_death_while_the_others_are_paused(client, expected, tmp_path):
    by_pid = {pid: address for address, pid in client.run(os.getpid).items()}
    dying, survivor = client.processes.workers
    others = [by_pid[survivor.pid]]

    def strike():
        pause(client, True, workers=others)
        dying.kill()
        threading.Timer(3, pause, (client, False), {"workers": others}).start()

    assert bits_of(fit_and_strike(store(tmp_path / "x.zarr", X, 5000), strike)) == expected


def test_workers_that_stay_paused_are_an_error(client):
    with (
        dask.config.set({"kmeans-dask.timeout": 1}),
        pytest.raises(ClusterUnavailableError, match="paused"),
    ):
        fit_and_strike(X, lambda: pause(client, True))


def test_a_worker_that_dies_while_it_is_checked(client, expected, tmp_path):
    def die_when_checked():
        platform.python_version_tuple = lambda: os._exit(1)

    client.run(die_when_checked, workers=list(workers_of(client))[:1])
    assert bits_of(within_patience(lambda: KMeans(20, **SLOW).fit(X))) == expected


def test_a_shuffle_that_a_lost_worker_makes_again_is_noticed(client):
    lazy = da.from_array(X, chunks=10_000).map_blocks(
        lambda block: np.random.default_rng().permutation(block)
    )
    with pytest.raises(DataError, match="Store it first"):
        fit_and_strike(lazy, client.processes.workers[0].kill)


def test_an_adaptive_cluster_is_asked_for_workers(expected, tmp_path):
    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=0, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=options
    ) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=5)
        job = write_job(tmp_path, store(tmp_path / "x.zarr", X, 5000), 20, model=SLOW)
        done = run(
            job, "--set", f"compute={{scheduler: '{cluster.scheduler_address}', timeout: 25}}"
        )
        assert done.summary["inertia"] == expected[2]
        with Client(cluster) as client:
            wait_for(lambda: not workers_of(client))
            assert bits_of(within_patience(lambda: KMeans(20, **SLOW).fit(X))) == expected


def test_an_adaptive_cluster_grows_in_a_long_fit_and_shrinks_after_it(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "_SECONDS_TO_PAY_FOR_A_THREAD", 0.2)
    monkeypatch.setattr(engine, "_LEAST_TASK_SECONDS", 0.001)
    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(1, 1, host="127.0.0.1", scheduler_kwargs=options) as cluster,
        Client(cluster) as client,
    ):
        cluster.adapt(minimum=1, maximum=2, interval="100ms")

        def wait_for_growth(state):
            if state.current.iteration == 40:
                wait_for(lambda: len(workers_of(client)) == 2, PATIENCE)

        model = KMeans(50, **SLOW | {"max_iter": 45})
        assert (
            model.fit(store(tmp_path / "x.zarr", X, 5000), callback=wait_for_growth).n_iter_ == 45
        )
        wait_for(lambda: len(workers_of(client)) == 1)


@pytest.mark.parametrize("is_stored", [True, False])
def test_another_clients_blocked_worker_survives(client, expected, tmp_path, is_stored):
    blocked = [min(workers_of(client))]
    with Client(client.scheduler.address, set_as_default=False) as other:
        held = other.scatter("a result", workers=blocked)
        tasks = []

        def block():  # A call that keeps the GIL stops the worker's heartbeats.
            tasks.append(other.submit(lambda: ctypes.PyDLL(None).sleep(11), workers=blocked))
            wait_for(lambda: time.time() - workers_of(client)[blocked[0]]["last_seen"] > 1)

        with dask.config.set({"kmeans-dask.timeout": 5}):
            model = fit_and_strike(store(tmp_path / "x.zarr", X, 5000) if is_stored else X, block)
        assert other.gather([*tasks, held]) == [0, "a result"]
    assert bits_of(model) == expected
