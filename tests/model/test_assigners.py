"""What holds for `KMeans` holds for the models that have a tree or offsets."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from sklearn.base import clone

from kmeans_dask import (
    BalancedKMeans,
    HierarchicalKMeans,
    KMeans,
    choose_k,
    dump_state,
    evaluate,
    load_model,
    load_state,
    match_clusters,
    open_points,
)
from kmeans_dask.errors import FormatError, SettingError
from support import STREAMED, bits_of, blobs, store

X = blobs(2400, 5, 9, spread=2)[0]


@pytest.fixture(
    params=[
        HierarchicalKMeans(30, branching=4, n_probe=2),
        HierarchicalKMeans(30, metric="cosine"),
        BalancedKMeans(6, scale="standard"),
        BalancedKMeans(6, metric="cosine", size_max=450),
    ],
    ids=str,
)
def model(request):
    return clone(request.param)


def test_chunks_and_memory_change_no_bit(model, tmp_path):
    expected = bits_of(model.fit(X))
    assert bits_of(model.fit(da.from_array(X, chunks=(333, -1)))) == expected
    with dask.config.set(STREAMED):
        stored = open_points(store(tmp_path / "x.zarr", X, 1000), chunk_rows=170)
        assert bits_of(model.fit(stored)) == expected


def test_a_saved_or_pickled_model_gives_the_same_labels(model, tmp_path):
    model.fit(X).save(tmp_path / "model.zarr")
    for copy in (load_model(tmp_path / "model.zarr"), pickle.loads(pickle.dumps(model))):
        assert type(copy) is type(model) and copy.get_params() == model.get_params()
        np.testing.assert_array_equal(copy.predict(X), model.labels_)
        assert evaluate(copy, X)["inertia"] == model.inertia_


def test_a_fit_resumes_from_any_state_but_not_in_another_algorithm(model):
    states = []
    model.set_params(n_init=2).fit(X, callback=lambda s: states.append(load_state(dump_state(s))))
    expected = bits_of(model)
    for state in (states[0], states[2], states[-2], states[-1]):
        assert bits_of(model.fit(X, resume=state)) == expected
    flat = KMeans(model.n_clusters, metric=model.metric, scale=model.scale)
    with pytest.raises(FormatError, match="another algorithm"):
        flat.fit(X, resume=states[1])


def test_taking_over_other_numbers_keeps_the_clusters(model):
    before = model.fit(X).labels_
    order = np.random.default_rng(0).permutation(model.n_clusters)
    previous = clone(KMeans(model.n_clusters, metric=model.metric, scale=model.scale)).fit(X)
    previous.cluster_centers_ = model.cluster_centers_[order]
    match_clusters(model, previous, X)
    np.testing.assert_array_equal(order[model.labels_], before)
    np.testing.assert_array_equal(model.predict(X), model.labels_)


def test_other_centres_and_a_choice_of_k_are_refused(model):
    with pytest.raises(SettingError, match="from_centers"):
        model.cluster_centers_ = model.fit(X).cluster_centers_[::-1]
    with pytest.raises(SettingError, match="for KMeans"):
        choose_k(X, [2, 3], estimator=model)
