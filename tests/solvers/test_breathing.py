"""The search for centres, on groups that are easy to miss and on awkward values."""

import tracemalloc

import numpy as np
import pytest

from kmeans_dask import HierarchicalKMeans, KMeans
from kmeans_dask.backends import backend_named
from kmeans_dask.errors import DataWarning
from kmeans_dask.model.assigners import EUCLIDEAN
from kmeans_dask.solvers.sample_fit import SampleFit
from kmeans_dask.solvers.sampling import Sample
from support import blobs

X, TRUTH = blobs(5000, spread=20)
KINDS = pytest.mark.parametrize("kind", [KMeans, HierarchicalKMeans])


def with_far_groups(n_rows, n_groups, size):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n_rows + n_groups * size, 8))
    rows[n_rows:] += np.repeat(rng.normal(0, 100, (n_groups, 8)), size, axis=0)
    return rows


@pytest.mark.parametrize("k", [512, 1024])
def test_the_inertia_does_not_jump_with_one_more_cluster(k):
    rows = with_far_groups(30_000, 300, 3)
    fewer, more = (KMeans(count).fit(rows).inertia_ for count in (k, k + 1))
    assert more == pytest.approx(fewer, rel=0.01)
    assert k < 1024 or max(fewer, more) < 59_095  # That of scikit-learn.


@pytest.mark.parametrize("settings", [{}, {"branching": 2}, {"n_probe": 1}], ids=str)
def test_a_tree_finds_small_far_groups(settings):
    rows = with_far_groups(20_000, 10, 5)
    tree = HierarchicalKMeans(16, **settings).fit(rows)
    assert tree.inertia_ < 1.1 * KMeans(16).fit(rows).inertia_


AWKWARD = {
    "huge": X / np.abs(X).max() * 1e150,
    "tiny": X * 1e-140,
    "offset": X + 1e14,
    "constant column": np.column_stack([X, np.full(len(X), 1e20)]),
    "uint8": (X + 128).astype("u1"),
}


@KINDS
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_values_hide_no_group(kind, name):
    assert len(set(zip(kind(5).fit_predict(AWKWARD[name]), TRUTH, strict=True))) == 5


@KINDS
@pytest.mark.parametrize("outlier", [1e9, 1e30])
def test_one_huge_outlier_hides_no_group(kind, outlier):
    labels = kind(6).fit_predict(np.vstack([X, np.full(4, outlier)]))
    assert len(set(zip(labels, [*TRUTH, 5], strict=True))) == len(set(labels)) == 6


@KINDS
@pytest.mark.parametrize("k", [1, 299, 300])
def test_every_cluster_has_rows_up_to_one_each(kind, k):
    assert kind(k).fit(X[:300]).cluster_sizes_.all()


@KINDS
def test_many_more_clusters_than_distinct_rows(kind):
    with pytest.warns(DataWarning, match="only 40 distinct points"):
        assert kind(520).fit(np.repeat(X[:40], 100, axis=0)).inertia_ == 0


def test_equal_centres_are_not_all_compared_with_each_other():
    rows = np.zeros((8000, 1))
    fit = SampleFit(Sample.of(rows, np.ones(8000)), rows, EUCLIDEAN, backend_named("cpu"))
    tracemalloc.start()
    try:
        fit.iterate(1)
        assert tracemalloc.get_traced_memory()[1] < 8 * 8000**2 / 4
    finally:
        tracemalloc.stop()
