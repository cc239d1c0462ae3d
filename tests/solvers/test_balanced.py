"""`BalancedKMeans`."""

import itertools

import dask
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from kmeans_dask import BalancedKMeans, KMeans, load_model, match_clusters, open_points
from kmeans_dask.errors import DataError, DataWarning, SettingError
from kmeans_dask.solvers import balanced, sample_sizes
from support import CountingStore, bits_of, blobs, column


def least_cost(costs, least, most):
    """Each cluster has `most` seats, and its first `least` are made so cheap that they fill."""
    bonus = 2 * costs.max() * (np.arange(most) < least)
    rows, seats = linear_sum_assignment((costs[:, :, None] - bonus).reshape(len(costs), -1))
    return costs[rows, seats // most].sum()


@settings(max_examples=30)
@given(st.integers(1, 12), st.integers(0, 90), st.integers(1, 5), st.integers(0, 2**32))
def test_labels_are_the_cheapest_that_meet_the_bounds(k, more, d, seed):
    rng, n = np.random.default_rng(seed), k + more
    X = rng.standard_t(2, (n, d)) + 5 * rng.integers(0, 2, (n, 1))
    least, most = int(rng.integers(1, n // k + 1)), int(rng.integers(-(-n // k), n + 1))
    model = BalancedKMeans(k, size_min=least, size_max=most).fit(X)
    costs, sizes = cdist(X, model.cluster_centers_, "sqeuclidean"), np.bincount(model.labels_)
    assert least <= sizes.min() and sizes.max() <= most and len(sizes) == k
    assert model.inertia_ == pytest.approx(least_cost(costs, least, most), rel=1e-9, abs=1e-12)
    np.testing.assert_array_equal(model.labels_, (costs + model.offsets_).argmin(axis=1))


@pytest.mark.parametrize(
    ("bounds", "least", "most"),
    [({}, 8571, 8572), ({"size_max": 9000}, 0, 9000), ({"size_min": 8000}, 8000, 60_000)],
)
def test_more_rows_than_the_sample_meet_the_bounds_exactly(bounds, least, most):
    X = np.random.default_rng(0).lognormal(size=(60_000, 3))
    model = BalancedKMeans(7, **bounds).fit(X)
    sizes = np.bincount(model.predict(X))
    assert least <= sizes.min() and sizes.max() <= most
    np.testing.assert_array_equal(sizes, model.cluster_sizes_)


def test_bounds_that_do_not_bind_cost_nothing():
    X = blobs()[0]
    loose = BalancedKMeans(5, size_min=1).fit(X)
    assert loose.inertia_ == pytest.approx(KMeans(5).fit(X).inertia_)


def test_small_groups_of_equal_rows_go_whole_where_the_bounds_leave_room():
    X = np.random.default_rng(0).integers(0, 30, (3000, 2))
    sizes = BalancedKMeans(6, size_min=490, size_max=510).fit(X).cluster_sizes_
    assert sizes.min() >= 490 and sizes.max() <= 510


def test_skipped_rows_do_not_count():
    X = blobs(1000)[0]
    X[::10, 0] = np.nan
    model = BalancedKMeans(3, size_max=300, missing="skip").fit(X)
    assert np.bincount(model.labels_ + 1).tolist() == [100, 300, 300, 300]


@pytest.mark.parametrize(
    ("bounds", "remedy"),
    [({"size_min": 34}, "Lower size_min to 33"), ({"size_max": 33}, "Raise size_max to 34")],
)
def test_bounds_that_cannot_hold_are_refused_before_any_read(bounds, remedy):
    counted = CountingStore(blobs(100)[0], 50)
    with pytest.raises(DataError, match=remedy):
        BalancedKMeans(3, **bounds).fit(counted.array)
    assert counted.reads == 0


def test_settings_with_no_meaning():
    X = blobs(100)[0]
    with pytest.raises(SettingError, match="weights have no meaning"):
        BalancedKMeans(2).fit(X, sample_weight=np.ones(100))
    with pytest.raises(SettingError, match="size_min=9 is above size_max=8"):
        BalancedKMeans(2, size_min=9, size_max=8).fit(X)


def test_the_numpy_backend_gives_the_same_bits():
    X = blobs(200, k=3)[0]
    expected = bits_of(BalancedKMeans(6).fit(X))
    with dask.config.set({"kmeans-dask.device": "numpy"}):
        assert bits_of(BalancedKMeans(6).fit(X)) == expected


AGES = np.random.default_rng(0).integers(18, 80, (5000, 1))


def test_large_groups_of_equal_rows_go_whole_and_cost_little():
    model = BalancedKMeans(5, size_min=950, size_max=1050).fit(AGES)
    assert 950 <= model.cluster_sizes_.min() <= model.cluster_sizes_.max() <= 1050
    about_means = sum(
        AGES[model.labels_ == c].var() * n for c, n in enumerate(model.cluster_sizes_)
    )
    assert model.inertia_ < 1.05 * about_means


@pytest.mark.parametrize("seed", range(6))
def test_other_numbers_move_no_row_that_lies_on_a_boundary(seed, tmp_path):
    X = np.random.default_rng(seed).integers(18, 80, (5000, 1))
    model = BalancedKMeans(5, size_min=900, size_max=1100).fit(X)
    before = model.labels_
    match_clusters(model, KMeans.from_centers(model.cluster_centers_[::-1]), X)
    model.save(tmp_path / "model.zarr")
    np.testing.assert_array_equal(load_model(tmp_path / "model.zarr").predict(X), 4 - before)


def uneven_fit(X, k, **settings):
    with pytest.warns(DataWarning, match="Equal rows share a label"):
        return BalancedKMeans(k, **settings).fit(X)


def test_equal_rows_get_the_most_even_sizes_that_any_boundaries_give():
    X = np.random.default_rng(0).integers(0, 25, (1000, 1))
    ends = np.bincount(X.ravel()).cumsum()
    every = [np.diff([0, *cuts, len(X)]) for cuts in itertools.combinations(ends[:-1], 3)]
    best = min(every, key=lambda sizes: np.square(sizes).sum())
    assert sorted(uneven_fit(X, 4).cluster_sizes_) == sorted(best)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_counts_are_balanced_far_within_a_group_and_under_any_chunks(metric, monkeypatch):
    monkeypatch.setattr(sample_sizes, "_FLOW_ROWS", 1024)
    monkeypatch.setattr(balanced, "_MOST_FAILURES", 1)
    monkeypatch.setattr(balanced, "_GROUPS_PER_CLUSTER", 32)
    X = 1 + np.random.default_rng(0).poisson(2, (6000, 3))
    model = uneven_fit(X, 4, metric=metric)
    assert np.ptp(model.cluster_sizes_) < np.unique(X, axis=0, return_counts=True)[1].max() / 2
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    chunked = uneven_fit(open_points(X, chunk_rows=1700), 4, metric=metric)
    assert bits_of(chunked) == bits_of(model)


def test_a_group_larger_than_a_cluster_leaves_the_others_even():
    X = np.random.default_rng(0).lognormal(size=(1800, 3))
    X[::2] = 0
    assert sorted(uneven_fit(X, 4).cluster_sizes_) == [300, 300, 300, 900]


def test_bounds_that_equal_rows_cannot_meet_are_an_error():
    with pytest.raises(DataError, match=r"the most even sizes were 4 to 8.*Widen size_min"):
        BalancedKMeans(2, size_min=5).fit(np.repeat([[0], [1], [2]], 4, axis=0))
    with pytest.raises(DataError, match=r"about 8 rows are equal.*Widen size_min"):
        BalancedKMeans(2, size_max=7).fit(np.repeat([[0], [1]], [8, 4], axis=0))


def test_a_far_outlier_is_named_and_is_not_taken_for_equal_rows():
    X = blobs(400)[0]
    X[7] = 1e15
    with pytest.raises(DataError, match="Remove the outlier"):
        BalancedKMeans(4).fit(X)


def test_few_distinct_rows_leave_no_cluster_empty():
    X = np.repeat(column(*range(0, 13)), [1, 6, 19, 20, 29, 27, 26, 20, 3, 6, 2, 3, 1], axis=0)
    assert uneven_fit(X, 7).cluster_sizes_.all()
