"""Small cases, each standing for a kind of fault that other k-means tools have had."""

import dask
import dask.array as da
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from kmeans_dask import (
    BalancedKMeans,
    HierarchicalKMeans,
    KernelKMeans,
    KMeans,
    MiniBatchKMeans,
    Nystroem,
    choose_k,
    find_duplicates,
    sample_clusters,
)
from kmeans_dask.errors import DataError, DataWarning
from support import EIGHT, blobs, centres, column


@pytest.fixture(autouse=True, params=["cpu", "numpy"])
def backend(request):
    with dask.config.set({"kmeans-dask.device": request.param}):
        yield


def test_the_worked_example_step_by_step():
    model = KMeans(3, init=[(2, 10), (5, 8), (2, 5)]).fit(EIGHT)
    assert model.history_[0].centres.tolist() == [[2, 10], [6, 6], [1.5, 3.5]]
    assert model.history_[1].centres.tolist() == [[3, 9.5], [6.5, 5.25], [1.5, 3.5]]
    final = [[11 / 3, 9], [7, 13 / 3], [1.5, 3.5]]
    assert model.history_[2].centres.tolist() == model.cluster_centers_.tolist() == final
    assert model.labels_.tolist() == [0, 2, 1, 0, 1, 1, 2, 0]
    assert model.inertia_ == pytest.approx(43 / 3)


def test_a_poor_start_ends_in_a_local_optimum():
    model = KMeans(3, init=[(4, 9), (5, 8), (2, 10)]).fit(EIGHT)
    assert model.cluster_centers_.tolist() == [[4.5, 8.5], [4.8, 4], [2, 10]]
    assert model.inertia_ == pytest.approx(45.8)


def test_the_default_start_finds_the_optimum_from_any_seed():
    inertias = [KMeans(3, random_state=seed).fit(EIGHT).inertia_ for seed in range(100)]
    assert inertias == pytest.approx([43 / 3] * 100)


def test_six_values_split_in_the_middle():
    labels = KMeans(2).fit_predict(column(1.1, 1.2, 1.5, 1.9, 2.1, 2.3))
    assert adjusted_rand_score(labels, [0, 0, 0, 1, 1, 1]) == 1


def test_a_large_offset_in_float32():
    X = np.repeat(column(100000, 100001, 100004, 100005, dtype="f4"), 50, axis=0)
    model = KMeans(2).fit(X)
    assert (centres(model), model.inertia_) == ([100000.5, 100004.5], 50)
    np.testing.assert_array_equal(model.predict(X), model.labels_)


def test_twenty_million_threes():
    assert centres(KMeans(1).fit(np.full((20_000_000, 1), 3, "f4"))) == [3]


def test_one_cluster():
    model = KMeans(1).fit(np.repeat(column(0, 2), 5000, axis=0))
    assert (centres(model), model.inertia_) == ([1], 10_000)


@pytest.mark.parametrize("init", ["auto", "k-means||", "k-means++", "random"])
def test_scaling_by_a_power_of_two_changes_nothing(init):
    X, _ = blobs(spread=1)
    plain, tiny = (KMeans(7, init=init).fit(X * factor) for factor in (1, 2.0**-14))
    np.testing.assert_array_equal(plain.labels_, tiny.labels_)
    assert plain.n_iter_ == tiny.n_iter_


@pytest.mark.parametrize("dtype", ["f2", "u1", "i2", "i8", ">f4", ">u2"])
def test_narrow_and_foreign_types(dtype):
    assert centres(KMeans(2).fit(column(0, 1, 200, 201, dtype=dtype))) == [0.5, 200.5]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_an_empty_cluster_moves_to_a_row(metric):
    model = KMeans(3, init=column(100, 110, 500), metric=metric).fit(column(100, 101, 110, 111))
    assert len(set(model.labels_)) == 3
    assert model.inertia_ == (0.5 if metric == "euclidean" else 1)
    assert min(centres(model)) >= 100


def test_fewer_distinct_points_than_clusters():
    with pytest.warns(DataWarning, match="2 distinct points"):
        model = KMeans(3).fit(column(1, 1, 1, 7, 7, 7))
    assert model.inertia_ == 0
    assert model.n_iter_ <= 2


def test_weights():
    model = KMeans(2).fit(column(0, 2, 10, 12, 9999), sample_weight=[1, 3, 1, 1, 0])
    assert (centres(model), model.inertia_) == ([1.5, 11], 5)


def test_empty_and_unknown_chunks():
    empty_first = da.from_array(column(0, 1, 10, 11), chunks=((0, 2, 2), 1))
    whole = da.from_array(column(-5, -5, 0, 1, 10, 11), chunks=2)
    for X in (empty_first, whole[whole[:, 0] >= 0]):
        assert centres(KMeans(2).fit(X)) == [0.5, 10.5]


@pytest.mark.parametrize("n_chunks", [1, 3, 7])
def test_sorted_blobs_in_any_chunks(n_chunks):
    X, truth = blobs(21_000, k=3, spread=100)
    lazy = da.from_array(X[np.argsort(truth)], chunks=(21_000 // n_chunks, -1))
    assert adjusted_rand_score(np.sort(truth), KMeans(3).fit(lazy).labels_.compute()) == 1


@pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans])
def test_a_sample_does_not_hide_a_small_far_group(kind):
    X = np.append(np.random.default_rng(0).normal(size=100_000), [10_000] * 5)[:, None]
    for seed in range(5):
        assert centres(kind(2, random_state=seed).fit(X)) == pytest.approx([0, 10_000], abs=0.05)


@pytest.mark.parametrize("batch_size", [4, 4096])
def test_mini_batches_use_every_cluster(batch_size):
    model = MiniBatchKMeans(12, batch_size=batch_size).fit(column(*range(0, 151, 10)))
    assert len(set(model.labels_)) == 12


def test_cosine():
    X = np.array([(1, 0), (50, 0), (0, 1), (0, 50), (0, 0)])
    with pytest.raises(DataError, match="row 4 is all zeros"):
        KMeans(2, metric="cosine").fit(X)
    model = KMeans(2, metric="cosine", missing="skip").fit(X)
    assert sorted(model.cluster_centers_.tolist()) == [[0, 1], [1, 0]]
    assert model.labels_[4] == -1


def test_manhattan():
    model = KMeans(2, metric="manhattan").fit(column(0, 1, 5, 100, 101, 130))
    assert (centres(model), model.inertia_) == ([1, 101], 35)


def test_choosing_among_three():
    choice = choose_k(column(0, 1, 10, 11, 20, 21), [2, 3, 4])
    assert [row["inertia"] for row in choice.table] == [101.5, 1.5, 1]
    assert choice.n_clusters == 3
    assert choice.table[1]["silhouette"] == pytest.approx(0.898, abs=5e-4)


@pytest.mark.parametrize("landmarks", [(0, 1), (0, 1, 1)])
def test_rbf_features(landmarks):
    a, b = Nystroem(gamma=1, landmarks=column(*landmarks)).fit_transform(column(0, 1))
    assert a @ b == pytest.approx(1 / np.e, abs=1e-12)


def test_the_default_kernel_needs_no_scale():
    truth = np.arange(600) % 2
    X = np.random.default_rng(0).normal(0, 100, (600, 5)) + 2000 * truth[:, None]
    assert adjusted_rand_score(truth, KernelKMeans(2).fit_predict(X)) == 1


def test_the_three_nearest_with_a_tie():
    labels, distances = KMeans.from_centers(column(0, 10, 20)).nearest(column(15), n=3)
    assert (labels.tolist(), distances.tolist()) == ([[1, 2, 0]], [[5, 5, 15]])


def test_balance_gives_a_far_row_company():
    X = column(0, 1, 2, 3, 4, 100)
    model = BalancedKMeans(2).fit(X)
    assert adjusted_rand_score(model.labels_, [0, 0, 0, 1, 1, 1]) == 1
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    with pytest.raises(DataError, match="equal rows always share a cluster"):
        BalancedKMeans(2).fit(np.ones((10, 1)))


def test_a_tree_of_pairs():
    X = column(0, 1, 10, 11, 100, 101, 110, 111)
    tree = HierarchicalKMeans(4, branching=2).fit(X)
    assert adjusted_rand_score(tree.predict(X, level=0), np.arange(8) // 4) == 1
    assert adjusted_rand_score(tree.labels_, np.arange(8) // 2) == 1
    assert tree.inertia_ == 2


def test_a_row_duplicates_the_first_that_is_near():
    X = column(0, 0.01, 5, 0.02, 5.01)
    assert find_duplicates(KMeans(1).fit(X), X, threshold=0.05).tolist() == [-1, 0, -1, 0, 2]


def test_a_small_cluster_gives_a_sample_all_that_it_has():
    X = np.repeat(column(0, 10, 20), [1000, 1000, 10], axis=0)
    drawn = sample_clusters(KMeans(3).fit(X), X, n_rows=110)
    assert np.unique(X[drawn], return_counts=True)[1].tolist() == [50, 50, 10]
