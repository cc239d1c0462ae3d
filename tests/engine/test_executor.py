"""Scans, caches and threads. Reads and bytes are counted, so the figures hold on any machine."""

import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.threaded
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

from kmeans_dask import (
    KernelKMeans,
    KMeans,
    MiniBatchKMeans,
    assess,
    choose_k,
    evaluate,
    open_points,
    scene_of,
    write_labels,
)
from support import NO_CACHE, STREAMED, CountingStore, bits_of, blobs, store

X, TRUTH = blobs(20_000, spread=1.5)
ESTIMATORS = [
    *(KMeans(4, metric=m, max_iter=6) for m in ("euclidean", "cosine", "manhattan", "mahalanobis")),
    *(KMeans(4, init=init, max_iter=6) for init in ("k-means||", "k-means++", "random")),
    *(MiniBatchKMeans(4, metric=m, batch_size=64) for m in ("euclidean", "cosine", "mahalanobis")),
    *(KernelKMeans(3, kernel=k, n_components=24) for k in ("adaptive", "rbf", "laplacian")),
    KernelKMeans(3, kernel="polynomial", n_components=24),
]


@pytest.mark.filterwarnings("ignore::kmeans_dask.errors.DataWarning")
@pytest.mark.parametrize("scale", ["none", "standard"])
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
@settings(max_examples=4)
@given(seed=st.integers(0, 999), n=st.sampled_from([9000, 700]))
def test_any_chunking_gives_the_same_bits(estimator, scale, seed, n):
    rng = np.random.default_rng(seed)
    rows, truth = blobs(n, 3, spread=2, seed=seed)
    rows = (rows * 10.0 ** rng.integers(-2, 3, 3) + rng.choice([0, 1e4])).astype(
        rng.choice(["f4", "f8"])
    )
    options = {"reference": truth, "weights": rng.pareto(2, n) if rng.random() < 0.5 else None}
    if rng.random() < 0.5:
        rows[100:300], options["missing"] = np.nan, "skip"
    edges = np.unique([0, 100, 300, n, *rng.integers(n, size=6)])
    uneven = da.from_array(rows, chunks=(tuple(np.diff(edges)), 2))
    results = []
    for data, chunk_rows, threads in ((rows, n, 1), (uneven, int(rng.integers(150, 900)), 3)):
        model = clone(estimator).set_params(scale=scale, random_state=seed)
        with (
            dask.config.set(num_workers=threads),
            open_points(data, chunk_rows=chunk_rows, **options) as points,
        ):
            model.fit(points)
            history = [entry.inertia for entry in model.history_]
            results.append((bits_of(model), history, evaluate(model, points)))
    assert results[0] == results[1]


def test_choosing_k_and_partial_fits_do_not_depend_on_the_chunks():
    results = []
    for chunk_rows in (333, 20_000):
        points = open_points(X, weights=np.abs(X[:, 0]), chunk_rows=chunk_rows)
        model = MiniBatchKMeans(5).fit(X[:99]).partial_fit(points)
        results.append((bits_of(model), choose_k(points, [3, 5], scale="standard")))
    assert results[0] == results[1]


@pytest.mark.parametrize("limit", [None, NO_CACHE])
def test_threads_that_share_open_points_get_what_they_get_alone(limit, tmp_path):
    path = store(tmp_path / "x.zarr", X, 1000)
    models = [
        KMeans(30, init="random", tol=0, max_iter=25),
        KMeans(30, init="random", tol=0, max_iter=25, scale="standard", random_state=1),
        KMeans(9, metric="cosine", tol=0, max_iter=25),
        KMeans(5, metric="manhattan", max_iter=5),
    ]
    alone = [bits_of(clone(model).fit(path)) for model in models]
    with (
        dask.config.set({"kmeans-dask.memory-limit": limit}),
        open_points(path) as points,
        ThreadPoolExecutor(4) as pool,
    ):
        for _ in range(3):
            assert list(pool.map(lambda model: bits_of(model.fit(points)), models)) == alone


@pytest.mark.parametrize("limit", [None, NO_CACHE])
def test_the_cache_saves_every_read_but_the_first(limit):
    counted = CountingStore(X, 1000)
    with dask.config.set(STREAMED if limit else {}):
        model = KMeans(6, scale="standard", tol=0, max_iter=7).fit(counted.array)
    # Before the iterations: moments with the rough sample, then the coreset. After: the inertia.
    assert counted.reads == (2 + model.n_iter_ + 1 if limit else 1)


def test_labels_scores_and_plots_take_one_read_after_a_fit(tmp_path):
    counted = CountingStore(X, 1000)
    with (
        dask.config.set(STREAMED),
        open_points(counted.array, reference=TRUTH) as points,
    ):
        model = KMeans(6, scale="standard").fit(points)
        before = counted.reads
        found = assess(model, points, tmp_path / "labels.zarr", distances=True)
        scene_of(model, points)
        assert counted.reads == before + 1
    assert found.metrics == evaluate(model, open_points(X, reference=TRUTH))
    written = zarr.open_group(tmp_path / "labels.zarr")
    np.testing.assert_array_equal(written["labels"], model.predict(X))
    np.testing.assert_array_equal(written["distance"], model.transform(X).min(axis=1))


@pytest.mark.parametrize("limit", [None, NO_CACHE])
def test_a_dask_array_is_held_or_else_computed_for_each_read(limit):
    computed = itertools.count()

    def counting(block):
        next(computed)
        return block

    lazy = da.from_array(X, chunks=2000).map_blocks(counting, meta=X[:0])
    with dask.config.set(STREAMED if limit else {}):
        model = KMeans(6, init=X[:6], tol=0, max_iter=7).fit(lazy)
    assert next(computed) == 10 * (1 + 7 + 1 if limit else 1)
    assert bits_of(model) == bits_of(clone(model).fit(X))


@pytest.mark.parametrize("n_partitions", [9, 70])
def test_a_tree_of_merges_loses_no_partition(n_partitions, tmp_path):
    """Partitions share the store's three blocks too, so merges complete and write those."""
    path, merges = store(tmp_path / "x.zarr", X, 7000), set()

    def scheduler(graph, keys, **options):
        names = (str(key) for key in (graph if isinstance(graph, dict) else ()))
        merges.update(name.split("-")[1] for name in names if "kmeans-merge" in name)
        return dask.threaded.get(graph, keys)

    expected = KMeans(6, init=X[:6], max_iter=3).fit(X)
    with dask.config.set(scheduler=scheduler, num_workers=n_partitions):
        points = open_points(path, chunk_rows=100)
        assert bits_of(clone(expected).fit(points)) == bits_of(expected)
        write_labels(expected, points, tmp_path / "labels.zarr")
    assert len(merges) == (1 if n_partitions == 9 else 2)
    np.testing.assert_array_equal(zarr.open(tmp_path / "labels.zarr")["labels"], expected.labels_)


@pytest.mark.parametrize("scale", ["none", "standard"])
def test_what_a_fit_allocates_stays_within_its_plan(scale, tmp_path):
    rows = np.random.default_rng(0).random((2_000_000, 16), np.float32)
    points = open_points(
        store(tmp_path / "x.zarr", rows, 20_000, compressors=None), chunk_rows=20_000
    )
    model, limit = KMeans(40, init=rows[:40], max_iter=2, scale=scale), 680_000_000
    clone(model).fit(rows[:1000])  # Loading compiled code is no part of it.
    plan = points.memory(2, limit)
    with dask.config.set({"num_workers": 2, "kmeans-dask.memory-limit": limit}):
        tracemalloc.start()
        try:
            model.fit(points)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert plan.cache / 2 < peak < plan.working + plan.cache < rows.nbytes


def test_the_tasks_of_a_scan_stop_growing_with_the_store():
    counts = set()
    for n in (10**9, 2 * 10**9):
        array = zarr.create_array(
            {}, shape=(n, 64), chunks=(10**6, 64), dtype="f4", fill_value=np.nan
        )
        with open_points(array) as points:
            assert sum(partition.n_rows for partition in points.executor.partitions) == n
            counts.add(len(points.executor.partitions))
    assert len(counts) == 1
