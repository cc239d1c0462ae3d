"""`sample_size`: the centres come from a weighted sample, and the results cover every row."""

import dask
import numpy as np
import pytest
from distributed import Client
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score

from kmeans_dask import HierarchicalKMeans, KernelKMeans, KMeans, open_points
from kmeans_dask.errors import FormatError, SettingError
from kmeans_dask.model.assigners import EUCLIDEAN
from kmeans_dask.solvers import sample_sizes
from kmeans_dask.solvers.statistics import column_statistics
from kmeans_dask.solvers.training import open_training
from processes import Cluster
from support import STREAMED, CountingStore, bits_of, blobs, store

X, TRUTH = blobs(12_000, spread=10)
NOISE = np.random.default_rng(0).normal(size=(12_000, 3))


@pytest.fixture
def large(monkeypatch):
    """Leave any sample of over 100 rows with the partitions."""
    monkeypatch.setattr(sample_sizes, "MOST_HELD_VALUES", 300)
    monkeypatch.setattr(sample_sizes, "_MOST_GROWN_VALUES", 300)


@pytest.fixture(params=["held", "large"])
def any_sample(request):
    if request.param == "large":
        request.getfixturevalue("large")


def assert_covers_every_row(model, rows, weights=None):
    labels = model.predict(rows)
    np.testing.assert_array_equal(model.labels_, labels)
    np.testing.assert_array_equal(model.cluster_sizes_, np.bincount(labels[labels >= 0]))
    assert model.inertia_ == -model.score(rows, sample_weight=weights)


@pytest.mark.parametrize(
    "model",
    [
        *(KMeans(5, init=init, n_init=2) for init in ("auto", "k-means++", "k-means||")),
        KMeans(5, init="random", n_init=12),
        KMeans(5, init=X[np.unique(TRUTH, return_index=True)[1]]),
        KMeans(5, init=lambda rows, k, random_state: KMeans(k).fit(rows[:99]).cluster_centers_),
        KMeans(5, metric="cosine"),
        KMeans(5, metric="manhattan"),
        KMeans(5, scale="standard"),
        HierarchicalKMeans(5),
        HierarchicalKMeans(5, branching=2),
        KernelKMeans(5, n_components=60),
        KernelKMeans(5, kernel="rbf", n_components=30),
    ],
)
def test_a_sample_finds_nearly_the_clusters_of_all_rows(model, any_sample):
    whole, model = clone(model).fit(X), clone(model).set_params(sample_size=1000).fit(X)
    assert_covers_every_row(model, X)
    assert adjusted_rand_score(model.labels_, whole.labels_) > 0.98
    assert model.inertia_ == pytest.approx(whole.inertia_, rel=0.03, abs=1e-6)


def test_sparse_rows_are_sampled(any_sample):
    model = KMeans(5, sample_size=1000).fit(csr_array(X))
    assert_covers_every_row(model, csr_array(X))
    assert adjusted_rand_score(model.labels_, TRUTH) == 1


def test_weights_count_and_rows_without_weight_or_values_do_not(any_sample):
    rows, weights = NOISE.copy(), np.where(NOISE[:, 0] > 0, 9.0, 1.0)
    rows[::7], weights[::7], rows[1::7] = 1e6, 0, np.nan
    model = KMeans(1, sample_size=2000, missing="skip").fit(rows, sample_weight=weights)
    assert_covers_every_row(model, rows, weights)
    assert (model.labels_[1::7] == -1).all()
    np.testing.assert_allclose(model.cluster_centers_, [[0.64, 0, 0]], atol=0.1)


def test_fewer_usable_rows_than_the_sample_are_all_used(any_sample):
    rows = np.where(np.arange(len(X))[:, None] % 4000 == 7, X, np.nan)
    assert KMeans(3, sample_size=500, missing="skip").fit(rows).inertia_ == pytest.approx(0)


def test_the_forms_of_a_size():
    def bits(size):
        return bits_of(KMeans(30, sample_size=size).fit(NOISE))

    assert bits(0.25) == bits(np.int64(3000)) != bits(None)
    assert bits("auto") == bits(320 * 30) != bits(None)
    assert bits(1.0) == bits(len(NOISE)) == bits(10**12) == bits(None)
    assert bits(1e-9) == bits(30)


@pytest.mark.parametrize("kind", [KMeans, HierarchicalKMeans, KernelKMeans])
def test_a_bad_size_is_refused(kind):
    for size in (4, 0, -1, 0.0, 1.5, 100.0, np.nan, True, "all", [100]):
        with pytest.raises(SettingError, match="sample_size must be"):
            kind(5, sample_size=size).fit(X)


def test_a_sample_has_about_its_size_and_the_weight_of_all_rows(any_sample):
    with open_points(X) as points, open_training(points, EUCLIDEAN, 5, 0, 2000) as training:
        found = column_statistics(training.points)
    assert found.n_rows == pytest.approx(2000, rel=0.2)
    assert found.weighted.weight == pytest.approx(len(X), rel=0.1)


@pytest.mark.parametrize("kind", [KMeans, HierarchicalKMeans])
def test_a_small_far_group_is_never_missed(kind, any_sample):
    rows = np.vstack([NOISE, 300 + NOISE[:3]])
    for seed in range(8):
        sizes = kind(2, sample_size=200, random_state=seed).fit(rows).cluster_sizes_
        assert sorted(sizes) == [3, len(NOISE)]


@pytest.mark.parametrize(("size", "n_far"), [(100, 150), (20_000, 4000), (None, 4000)])
def test_far_rows_that_the_rough_clustering_missed_do_not_crowd_out_the_others(size, n_far):
    # With so little weight, they are as rare as in a far larger input.
    rows = np.vstack([X, X, 1e7 + NOISE[:n_far, [0, 1, 2, 0]]])
    weights = np.repeat([1, 1e-4], [2 * len(X), n_far])
    for seed in range(6):
        model = KMeans(6, sample_size=size, random_state=seed).fit(rows, sample_weight=weights)
        assert adjusted_rand_score(model.labels_, [*TRUTH, *TRUTH, *[5] * n_far]) == 1


def test_far_rows_whose_sensitivity_overflows_are_drawn():
    rows = np.zeros((20_000, 1))
    rows[::1000] = 1e150
    for seed in range(8):
        assert KMeans(2, sample_size=15, random_state=seed).fit(rows).inertia_ < 1e280


@pytest.mark.parametrize("scale", ["none", "standard"])
@pytest.mark.parametrize("kind", [KMeans, HierarchicalKMeans])
def test_a_store_that_cannot_be_cached_is_scanned_three_times(kind, scale):
    counted = CountingStore(NOISE, 3000)
    with dask.config.set(STREAMED):
        kind(5, sample_size=1000, scale=scale, n_init=2).fit(counted.array)
    assert counted.reads == 3


def test_partitions_keep_a_large_sample_if_they_have_room(large):
    rows = np.random.default_rng(0).normal(size=(100_000, 8))
    model, reads, found = KMeans(5, sample_size=1000, min_improvement=1e-6), [], set()
    for room in (1_000_000, 0):
        counted = CountingStore(rows, 25_000)
        with dask.config.set({"kmeans-dask.spill": "none"}), open_points(counted.array) as points:
            points.executor.set_cache(room)
            reads.append(model.fit(points) and counted.reads)
            found.add(bits_of(model))
    assert reads[0] == 3 < model.n_iter_ < reads[1]
    assert len(found) == 1


@pytest.mark.parametrize(
    "model",
    [KMeans(5), KMeans(5, metric="manhattan", max_iter=3), HierarchicalKMeans(9, branching=3)],
    ids=str,
)
def test_chunks_without_a_sampled_row_and_resuming_change_no_bit(model, any_sample):
    model, rows, states = clone(model).set_params(sample_size=150), NOISE[:2000], []
    expected = bits_of(model.fit(rows, callback=states.append))
    assert bits_of(model.fit(open_points(rows, chunk_rows=23))) == expected
    for state in states:
        assert bits_of(model.fit(rows, resume=state)) == expected
    with pytest.raises(FormatError, match="sample_size=150"):
        model.set_params(sample_size=None).fit(rows, resume=states[0])


def test_worker_processes_give_the_same_bits(tmp_path, request):
    path = store(tmp_path / "x.zarr", NOISE, 3000)
    models = KMeans(8, min_improvement=1e-4), KMeans(8, sample_size=2000)
    expected = [bits_of(model.fit(NOISE)) for model in models]
    with Cluster(tmp_path) as cluster, Client(cluster.address) as client:
        client.wait_for_workers(2, timeout=120)
        assert [bits_of(model.fit(path)) for model in models] == expected
        request.getfixturevalue("large")
        on_workers = bits_of(models[1].fit(path))
    assert on_workers == bits_of(models[1].fit(NOISE)) != expected[1]
