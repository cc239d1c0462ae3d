"""`HierarchicalKMeans`: the tree above the leaves, and their refinement."""

from dataclasses import replace

import dask
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans as Peer

from kmeans_dask import HierarchicalKMeans, KMeans
from kmeans_dask.errors import DataWarning, SettingError
from kmeans_dask.estimators.base import model_of
from support import bits_of, blobs, column


def by_the_definition(model, rows):
    tree, labels = model_of(model).assigner, []
    for row in rows:
        kept = [-1]
        for nodes, parents in zip([*tree.nodes, tree.centres], model.parents_, strict=True):
            seen = np.flatnonzero(np.isin(parents, kept))
            order = np.argsort(np.square(nodes[seen] - row).sum(axis=1), kind="stable")
            kept = seen[order[: model.n_probe_]]
        labels.append(kept[0])
    return np.array(labels)


@pytest.mark.parametrize(("branching", "n_probe"), [("auto", "auto"), (2, 1), (3, 2), (50, 4)])
def test_labels_and_inertia_are_those_of_the_definition(branching, n_probe):
    X = np.random.default_rng(0).normal(size=(1500, 6))
    weights = np.random.default_rng(1).integers(0, 4, 1500)
    model = HierarchicalKMeans(90, branching=branching, n_probe=n_probe)
    labels = by_the_definition(model.fit(X, sample_weight=weights), X)
    np.testing.assert_array_equal(model.labels_, labels)
    np.testing.assert_array_equal(model.predict(X), labels)
    costs = np.square(X - model.cluster_centers_[labels]).sum(axis=1)
    assert model.inertia_ == pytest.approx(costs @ weights, rel=1e-12)
    assert model.score(X, sample_weight=weights) == -model.inertia_
    if branching != "auto":
        assert max(np.bincount(parents + 1).max() for parents in model.parents_) <= branching
    for level in reversed(range(len(model.parents_))):
        np.testing.assert_array_equal(model.predict(X, level=level), labels)
        labels = model.parents_[level][labels]


def test_probing_every_node_gives_the_flat_labels_of_the_leaves():
    X = blobs(4000, 8, 30, spread=1)[0]
    model = HierarchicalKMeans(200, n_probe=200).fit(X)
    flat = KMeans.from_centers(model.cluster_centers_).predict(X)
    np.testing.assert_array_equal(model.labels_, flat)
    np.testing.assert_array_equal(flat, cdist(X, model.cluster_centers_).argmin(axis=1))


def test_leaves_go_where_they_are_needed():
    """One wide group among tight ones of the same size."""
    rng = np.random.default_rng(0)
    X = np.vstack([rng.normal(1000 * i, 20 if i == 0 else 1, (1000, 3)) for i in range(4)])
    model = HierarchicalKMeans(100, branching=4).fit(X)
    assert len(set(model.labels_[:1000])) > 80


@pytest.mark.parametrize("model", [HierarchicalKMeans(1100), KMeans(1100)], ids=str)
def test_many_clusters_are_better_than_ten_iterations_from_random_rows(model):
    X = blobs(12_000, 8, 300, spread=2)[0]
    peer = Peer(1100, init="random", n_init=1, max_iter=10, random_state=0).fit(X)
    assert model.fit(X).inertia_ < peer.inertia_


@pytest.mark.parametrize("branching", [2, "auto"])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (7, 7), (40, 1), (40, 7)])
def test_few_rows(n, k, branching):
    X = column(*range(n))
    model = HierarchicalKMeans(k, branching=branching).fit(X)
    assert len(set(model.labels_)) == k


def test_fewer_distinct_rows_than_leaves():
    with pytest.warns(DataWarning, match="only 3 distinct points"):
        model = HierarchicalKMeans(10).fit(column(*[0, 5, 9] * 20))
    assert model.inertia_ == 0


def test_values_that_double_make_no_chain():
    model = HierarchicalKMeans(64, branching=2).fit(column(*2.0 ** np.arange(200)))
    assert len(model.parents_) <= 14
    assert len(set(model.labels_)) == 64


def test_the_numpy_backend_gives_the_same_bits():
    X = blobs(900, 5, 12, spread=2)[0].round(1)
    expected = HierarchicalKMeans(40, branching=4, n_probe=2).fit(X)
    with dask.config.set({"kmeans-dask.device": "numpy"}):
        plain = HierarchicalKMeans(40, branching=4, n_probe=2).fit(X)
    assert plain.cluster_centers_.tobytes() == expected.cluster_centers_.tobytes()


def test_refusals():
    X = blobs(200)[0]
    for settings in ({"branching": 1}, {"n_probe": 0}, {"metric": "manhattan"}):
        with pytest.raises(SettingError, match=next(iter(settings))):
            HierarchicalKMeans(4, **settings).fit(X)
    with pytest.raises(SettingError, match="levels 0 to 1"):
        HierarchicalKMeans(4).fit(X).predict(X, level=2)
    with pytest.raises(SettingError, match="from_centers"):
        HierarchicalKMeans(4).cluster_centers_ = X[:4]


def most_children(model):
    return max(np.bincount(parents + 1).max() for parents in model.parents_)


@pytest.mark.parametrize("n_probe", [1, "auto"])
@pytest.mark.parametrize("branching", [2, 5])
def test_equal_leaves_keep_to_the_branching_and_hide_no_other_leaf(branching, n_probe):
    X = np.repeat(blobs(9)[0], 30, axis=0)
    with pytest.warns(DataWarning, match="only 9 distinct points"):
        model = HierarchicalKMeans(100, branching=branching, n_probe=n_probe).fit(X)
    assert (model.inertia_, most_children(model)) == (0, branching)


@pytest.mark.parametrize("min_improvement", [0, 1e-3], ids=["plain", "momentum"])
@pytest.mark.parametrize("settings", [{}, {"n_probe": 1}, {"n_probe": 1, "branching": 3}], ids=str)
def test_a_leaf_that_loses_all_its_rows_is_moved_and_reached(settings, min_improvement):
    X, states = blobs(1500, k=30)[0], []
    model = HierarchicalKMeans(27, min_improvement=min_improvement, **settings)
    start = model.fit(X, callback=states.append) and states[0].current
    centres = np.where(np.arange(27)[:, None] < 4, 1000, start.centres)
    model.fit(X, resume=replace(states[0], current=replace(start, centres=centres)))
    assert model.cluster_sizes_.all()
    np.testing.assert_array_equal(model.labels_, by_the_definition(model, X))
    assert most_children(model) <= settings.get("branching", 27)


@pytest.mark.parametrize("branching", [2, "auto"])
def test_moving_a_leaf_cuts_no_other_row_off_and_can_be_resumed(branching):
    X, states = np.random.default_rng(0).normal(size=(700, 17)), []
    model = HierarchicalKMeans(520, n_probe=1, branching=branching)
    expected = bits_of(model.fit(X, callback=states.append))
    first, last = (state.current.structure for state in (states[0], states[-1]))
    assert str(first) != str(last)
    assert model.cluster_sizes_.all()
    assert model.inertia_ <= model.history_[0].inertia * (1 + 1e-9)
    assert bits_of(model.fit(X, resume=states[1])) == expected
