"""One task for each worker, on a cluster that grows and shrinks."""

import os
import pickle
import re
import signal
import threading
import time
import urllib.request

import dask
import numpy as np
import pytest
from distributed import Client, get_task_stream
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

from kmeans_dask import KMeans, open_points
from kmeans_dask.backends.reference.sums import ClusterSums
from kmeans_dask.engine import cluster as cluster_executor
from kmeans_dask.engine.cluster import Placement
from processes import Cluster, Command, wait_for
from support import NO_CACHE, bits_of, blobs, store, write_job

X, _ = blobs(48_000, spread=1)
MODEL = KMeans(20, init="random", n_init=1, tol=0, max_iter=25)


@pytest.fixture(scope="module")
def expected():
    return bits_of(clone(MODEL).fit(X))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return store(tmp_path_factory.mktemp("placement") / "x.zarr", X, 3000)


def rows_by_worker(client):
    """Return the number of rows in each worker's cache, in rising order."""

    def count():
        from kmeans_dask.engine.executor import Partition

        return sum(p.n_rows for p in Partition.instances() if p.cache.memory_bytes)

    return sorted(client.run(count).values())


def at(iteration, action):
    return lambda state: action() if state.current.iteration == iteration else None


def test_a_worker_has_one_task_a_scan_for_all_its_threads(path, expected, tmp_path):
    def our_threads():
        return sum(bool(re.fullmatch(r"kmeans-dask_\d", t.name)) for t in threading.enumerate())

    threads = []
    with Cluster(tmp_path, threads=3) as cluster, Client(cluster.address) as client:
        client.wait_for_workers(2, timeout=120)
        with get_task_stream(client) as stream:
            look = at(5, lambda: threads.extend(client.run(our_threads).values()))
            model = clone(MODEL).fit(path, callback=look)
        assert bits_of(model) == expected
    assert threads == [3, 3]
    # Besides the iterations: the start, and the inertia.
    assert sum("kmeans-map" in str(task["key"]) for task in stream.data) == 2 * (25 + 2)


def test_only_the_sums_that_changed_travel(tmp_path, monkeypatch):
    rows = blobs(20_000, 32, k=150, spread=9)[0]
    model, sizes = KMeans(200, init=rows[:200], tol=0, max_iter=12), []
    merge = cluster_executor.merge_results

    def measuring(payload, *results):
        sizes.append(sum(len(pickle.dumps(result)) for result in results))
        return merge(payload, *results)

    def forget():
        import gc

        from kmeans_dask.engine.cluster import WorkerPartitions

        for held in (thing for thing in gc.get_objects() if isinstance(thing, WorkerPartitions)):
            held._delta_bases.clear()

    alone = bits_of(clone(model).fit(rows))
    monkeypatch.setattr(cluster_executor, "merge_results", measuring)
    with Cluster(tmp_path) as cluster, Client(cluster.address) as client:
        client.wait_for_workers(2, timeout=120)
        one = list(client.nthreads())[:1]
        path = store(tmp_path / "x.zarr", rows, 1250)
        model.fit(path, callback=at(3, lambda: client.run(forget, workers=one)))
        assert bits_of(model) == alone
    first_iteration, last_iteration = sizes[1], sizes[-2]
    assert last_iteration < first_iteration / 4


def test_sums_come_back_whole_from_a_pickle():
    sums = ClusterSums.zeros(5, np.ones((2, 3)))
    sums.limbs[[1, 4], 1], sums.counts[:] = 7, [0, 1, 2, 0, -1]
    copy = pickle.loads(pickle.dumps(sums))
    assert all(np.array_equal(ours, theirs) for ours, theirs in zip(copy, sums, strict=True))


def test_workers_that_join_take_partitions_and_one_that_retires_gives_them_back(
    path, expected, tmp_path
):
    seen = {}
    with Cluster(tmp_path, workers=1) as cluster, Client(cluster.address) as client:

        def grow_to(count, *options):
            while len(cluster.workers) < count:
                cluster.add_worker(options=options)
            # Not `wait_for_workers`, which omits a worker that has paused for lack of memory.
            deadline = time.monotonic() + 120
            while len(client.nthreads()) < count:
                assert time.monotonic() < deadline
                time.sleep(0.1)
            threading.Event().wait(1)  # The fit asks for the workers twice a second.

        def retire():
            client.retire_workers(sorted(client.nthreads())[:1])
            threading.Event().wait(1)

        actions = {
            2: lambda: grow_to(2),
            6: lambda: grow_to(3, "--memory-limit", "320MB"),
            10: lambda: grow_to(5),
            14: retire,
        }

        def callback(state):
            seen[state.current.iteration] = rows_by_worker(client)
            actions.get(state.current.iteration, int)()

        client.wait_for_workers(1, timeout=120)
        with open_points(path) as points:
            model = clone(MODEL).fit(points, callback=callback)
            reads = points.traffic().rows_read / len(X)
        assert bits_of(model) == expected
    assert seen[2] == [len(X)]
    assert seen[6] == [len(X) // 2] * 2
    assert seen[10] == [0, len(X) // 2, len(X) // 2], "one has too little memory"
    assert seen[14] == [0, *[len(X) // 4] * 4]
    assert sum(seen[25]) == len(X)
    # The first read, half for the second worker, a new division, and the retired one's quarter.
    assert reads <= 1 + 0.5 + 1 + 0.25


def test_a_slow_worker_gives_up_rows(path, expected, tmp_path):
    def slow_down():
        import time

        from kmeans_dask.engine.executor import Partition

        run = Partition.run
        Partition.run = lambda *arguments: time.sleep(0.1) or run(*arguments)

    seen = []
    with Cluster(tmp_path) as cluster, Client(cluster.address) as client:
        client.wait_for_workers(2, timeout=120)
        clone(MODEL).fit(path)  # Loading compiled code would count as the cost of a move.
        client.run(slow_down, workers=list(client.nthreads())[:1])
        model = clone(MODEL).fit(path, callback=at(25, lambda: seen.extend(rows_by_worker(client))))
        assert bits_of(model) == expected
    assert seen[0] <= len(X) // 4


@given(
    sizes=st.lists(st.integers(90, 110), min_size=1, max_size=60),
    clusters=st.lists(st.dictionaries(st.sampled_from("abcdef"), st.integers(1, 4), min_size=1)),
)
def test_every_partition_has_one_worker_and_loads_are_even(sizes, clusters):
    placement = Placement(sizes)
    for threads in clusters:
        assignment = placement.assign(threads)
        assert sorted(part for parts in assignment.values() for part in parts) == list(
            range(len(sizes))
        )
        for worker, parts in assignment.items():
            fair = sum(sizes) * threads[worker] / sum(threads.values())
            assert sum(sizes[part] for part in parts) <= fair + 4 * max(sizes)


def test_noise_moves_no_partition_and_a_leaver_moves_only_its_own():
    placement, rng = Placement([100] * 16), np.random.default_rng(0)
    before = placement.assign(threads := dict.fromkeys("abcd", 1))
    for _ in range(200):
        placement.observe({worker: rng.uniform(0.9, 1.1) for worker in threads})
    assert placement.assign(threads) is before
    after = placement.assign(dict.fromkeys("abc", 1))
    assert all(set(before[worker]) < set(after[worker]) for worker in "abc")


def test_workers_spill_to_their_own_folders_and_leave_nothing(path, expected, tmp_path):
    def folders():
        return list(tmp_path.glob("dask-*-space/worker-*/kmeans-dask-spill-*"))

    def kill_one():
        assert len(folders()) == 2
        os.kill(cluster.workers[0].pid, signal.SIGKILL)

    with (
        Cluster(tmp_path, threads=2) as cluster,
        Client(cluster.address) as client,
        dask.config.set({"kmeans-dask.memory-limit": NO_CACHE}),
    ):
        client.wait_for_workers(2, timeout=120)
        with open_points(path) as points:
            clone(MODEL).fit(points)
            assert points.traffic().rows_read == len(X)
            assert points.traffic().spilled_bytes == X.nbytes
        wait_for(lambda: not folders())
        assert bits_of(clone(MODEL).fit(path, callback=at(3, kill_one))) == expected
        cluster.add_worker()
        wait_for(lambda: not folders())


def test_the_log_gives_a_dashboard_on_loopback(path, tmp_path):
    job = write_job(tmp_path, path, 20, model={"init": "random", "tol": 0})
    command = Command(job, "--set", "compute={scheduler: local, workers: 1}")
    line = next(line for line in command.process.stderr if "dashboard" in line)
    address = re.search(r"http://127\.0\.0\.1:\d+", line)[0]
    with urllib.request.urlopen(f"{address}/health", timeout=60) as answer:
        assert answer.status == 200
    command.end()
