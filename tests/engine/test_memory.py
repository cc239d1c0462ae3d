"""Memory is planned for every stage. Bytes are counted here, and measured in the benchmarks."""

import json
import pickle
import tracemalloc

import dask
import numpy as np
import pytest
import scipy.optimize
import zarr
from dask.utils import parse_bytes
from sklearn import metrics
from sklearn.base import clone

from kmeans_dask import (
    KMeans,
    MiniBatchKMeans,
    assess,
    load_model,
    machine,
    match_clusters,
    open_points,
    project_memory,
)
from kmeans_dask.analysis.memory import reserve_memory
from kmeans_dask.analysis.scores import Agreement
from kmeans_dask.engine.memory import MemoryPlan
from kmeans_dask.errors import MemoryLimitError
from kmeans_dask.solvers import sample_sizes
from support import NO_CACHE, CountingStore, blobs, cli, refusal, store, write_job


def allocated_by(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_matching_many_clusters_takes_no_k_by_k_matrix():
    rng, k = np.random.default_rng(0), 6000
    centres, order = rng.random((k, 3)), rng.permutation(k)
    old, new = KMeans.from_centers(centres), KMeans.from_centers(centres[order] + 1e-9)
    rows = np.repeat(centres[: k // 2], 2, axis=0)  # Only nearness can pair the other half.
    match_clusters(KMeans.from_centers(centres[:99]), KMeans.from_centers(centres[:99]), rows)
    assert allocated_by(lambda: match_clusters(new, old, rows)) < 2 * k * k
    np.testing.assert_allclose(new.cluster_centers_, centres, atol=1e-8)


@pytest.mark.parametrize("seed", range(10))
def test_matching_keeps_as_many_rows_as_any_numbering_could(seed):
    rng = np.random.default_rng(seed)
    rows = rng.random((600, 2))
    old, new = (KMeans.from_centers(rng.random((k, 2))) for k in rng.integers(2, 60, 2))
    overlap = np.zeros((new.n_clusters, old.n_clusters))
    np.add.at(overlap, (new.predict(rows), old.predict(rows)), 1)
    best = overlap[scipy.optimize.linear_sum_assignment(overlap, maximize=True)].sum()
    drift = match_clusters(new, old, rows)
    assert drift["changed_share"] == pytest.approx(1 - best / 600)
    partners = [c["previous"] for c in drift["clusters"] if c["previous"] is not None]
    assert len(set(partners)) == len(partners) == min(overlap.shape)


def test_many_known_classes_are_counted_in_arrays():
    rng, partials = np.random.default_rng(0), []
    rows = rng.random((30_000, 1))
    known = 2**60 + rng.integers(20_000, size=len(rows))  # Floats would confuse these.
    model = KMeans.from_centers([[0.2], [0.7]])

    class Watched(Agreement):
        def finish(self, partial):
            partials.append(partial)
            return super().finish(partial)

    points = open_points(rows, reference=zarr.array(known), chunk_rows=4000)
    with points:
        scores = points.run(Watched(model._model.assigner))
    labels = model.predict(rows)
    assert scores["ari"] == pytest.approx(metrics.adjusted_rand_score(known, labels))
    assert scores["nmi"] == pytest.approx(metrics.normalized_mutual_info_score(known, labels))
    n_pairs = len(set(zip(labels, known, strict=True)))
    assert sum(array.nbytes for array in partials[0]) == 28 * n_pairs


def test_partial_fit_keeps_only_the_latest_history(tmp_path, monkeypatch):
    monkeypatch.setattr("kmeans_dask.estimators.kmeans._MOST_HISTORY", 5)
    batches = np.random.default_rng(0).random((30, 20, 3))
    model = MiniBatchKMeans.from_centers(batches[0, :2])
    sizes = [len(pickle.dumps(model.partial_fit(batch))) for batch in batches]
    assert sizes[-1] == sizes[10]
    model.save(tmp_path / "model.zarr")
    for twin in (pickle.loads(pickle.dumps(model)), load_model(tmp_path / "model.zarr"), model):
        twin.partial_fit(batches[0])
        assert twin.n_iter_ == 31
        assert [entry.iteration for entry in twin.history_] == [27, 28, 29, 30, 31]
        np.testing.assert_array_equal(twin.history_[-1].centres, twin.cluster_centers_)


def test_tiny_chunks_of_many_rows_are_refused_before_they_are_listed(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((3_000_000, 1), "u1"))
    job = write_job(tmp_path, "x.npy", input={"chunk_rows": 1}, compute={"memory_limit": "1GB"})
    for flags in ([], ["--dry-run"]):
        assert "3,000,000 chunks needs about" in refusal("run", job, *flags, code=2)


def test_a_job_whose_clusters_cannot_fit_is_refused_before_it_starts(tmp_path):
    data = store(tmp_path / "x.zarr", np.full((60_000, 200), np.nan, "f2"), 5000)
    job = write_job(tmp_path, data, 50_000, compute={"memory_limit": "1GB"})
    for flags in ([], ["--dry-run"]):  # Reading a row would end in exit 3.
        assert "ask for fewer clusters" in refusal("run", job, *flags, code=2)

    def least(k):
        flags = "--set", f"model.n_clusters={k}", "--set", "compute.memory_limit=64GB"
        return json.loads(cli("run", job, "--dry-run", "--json", *flags).stdout)["least_memory"]

    assert least(50_000) > least(2) + 10 * 8 * 50_000 * 200


def test_a_large_estimate_takes_its_room_from_the_cache():
    counted = CountingStore(np.random.default_rng(0).random((100_000, 100), np.float32), 5000)
    with (
        dask.config.set({"kmeans-dask.memory-limit": "800MB", "num_workers": 2}),
        open_points(counted.array) as points,
    ):
        small = project_memory(KMeans(2), points, threads=2, limit=800_000_000)
        assert small.most > small.least + points.nbytes
        KMeans(2, init="random", max_iter=2).fit(points)
        assert counted.reads == 1
        KMeans.from_centers(np.zeros((2, 100))).score(points)
        assert counted.reads == 1
        many = KMeans.from_centers(np.random.default_rng(0).random((50_000, 100)))
        many.score(points)
        assert counted.reads == 2


def projected_and_run(model, rows, limit):
    """Run a job that cannot spill. Return its projection, its reads and its peak bytes."""
    config = {"kmeans-dask.memory-limit": limit, "kmeans-dask.spill": "none", "num_workers": 2}
    with dask.config.set(config), open_points(CountingStore(rows, 10_000).array) as points:
        projected = project_memory(model, points, threads=2, limit=parse_bytes(limit))
        reserve_memory(model, points)
        clone(model).fit(rows[:2000])  # Loading the compiled code is no part of the peak.
        peak = allocated_by(lambda: assess(model.fit(points), points))
        return projected, points.traffic().rows_read / len(rows), MemoryPlan(0).least + peak


@pytest.mark.parametrize("sample_size", [None, "auto", 0.5])
def test_the_projection_covers_the_search_and_the_sample(sample_size):
    model = KMeans(40, sample_size=sample_size, max_iter=3)
    projected, reads, peak = projected_and_run(model, blobs(60_000, 16, spread=1)[0], NO_CACHE)
    assert peak <= projected.most
    assert projected.least_reads <= reads <= projected.most_reads == (4 if sample_size else 7)


def test_the_projection_counts_the_rows_that_make_room_for_the_search():
    rows = blobs(500_000, 8, spread=1)[0].astype("f4")
    projected, reads, _ = projected_and_run(KMeans(500, max_iter=1), rows, "640MB")
    assert (projected.cached, projected.least_reads) == (rows.nbytes, 1)
    assert 1 < reads <= projected.most_reads <= 3


@pytest.mark.parametrize("has_room", [True, False])
def test_the_projected_reads_of_a_sample_that_stays_with_the_partitions(has_room, monkeypatch):
    monkeypatch.setattr(sample_sizes, "MOST_HELD_VALUES", 2**12)
    model = KMeans(8, sample_size=0.5, max_iter=3, min_improvement=0)
    rows = blobs(40_000, 8, spread=1)[0]
    projected, reads, _ = projected_and_run(model, rows, "520MB" if has_room else NO_CACHE)
    assert projected.least_reads == 4
    assert reads == projected.most_reads == (4 if has_room else 8)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "1000"}, 1000),
        (
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/memory.max": "700", "slurm/job_7/step_0/memory.max": "max"},
            700,
        ),
        ("0::/user.slice", {"user.slice/memory.high": "50", "memory.max": "60"}, 50),
        ("5:cpu:/a\n4:memory:/slurm/job_7", {"memory/slurm/job_7/memory.limit_in_bytes": "9"}, 9),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "8"}, 8),
        ("0::/", {}, None),
    ],
)
def test_a_cgroups_limit_is_found(membership, files, expected, tmp_path):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.cgroup_memory_limit(tmp_path) == expected


def test_the_cgroups_limit_is_the_default(monkeypatch):
    monkeypatch.setattr(machine, "cgroup_memory_limit", lambda: 100 * 2**20)
    machine.available_memory.cache_clear()
    try:
        with pytest.raises(MemoryLimitError, match=r"limit is 100\.00 MiB"):
            KMeans(2).fit(np.eye(3))
    finally:
        machine.available_memory.cache_clear()


def test_the_restarts_on_a_few_wide_rows_stay_within_the_projection():
    rows, model = np.random.default_rng(0).normal(size=(32, 20_000)), KMeans(16)
    projected = project_memory(model, open_points(rows), threads=2, limit=2**32)
    clone(model).fit(rows)  # Loading the compiled code is no part of the peak.
    assert MemoryPlan(0).least + allocated_by(lambda: model.fit(rows)) <= projected.most
