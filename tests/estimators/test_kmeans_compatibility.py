"""Code that was written for scikit-learn or dask-ml runs after changing the import."""

import numpy as np
import pytest
import sklearn.cluster

from kmeans_dask import KMeans, MiniBatchKMeans, load_model
from kmeans_dask.errors import DataWarning, SettingError
from support import bits_of, blobs, documents, store

X = blobs(600)[0]
#: What `dask_ml.cluster.KMeans().get_params()` gives.
DASK_ML = {
    "algorithm": "full",
    "copy_x": True,
    "init": "k-means||",
    "init_max_iter": None,
    "max_iter": 300,
    "n_clusters": 5,
    "n_init": "auto",
    "n_jobs": 1,
    "oversampling_factor": 2,
    "precompute_distances": "auto",
    "random_state": None,
    "tol": 0.0001,
}


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        (KMeans, sklearn.cluster.KMeans(5).get_params()),
        (MiniBatchKMeans, sklearn.cluster.MiniBatchKMeans(5).get_params()),
        (KMeans, DASK_ML),
    ],
)
def test_the_peers_parameters_are_taken_and_saved(kind, parameters, tmp_path):
    model = kind(**parameters).fit(X)
    model.save(tmp_path / "model.zarr")
    assert load_model(tmp_path / "model.zarr").get_params().items() >= parameters.items()
    assert len(set(model.labels_)) == 5


@pytest.mark.parametrize("rows", [X, documents()])
def test_a_function_as_init_gives_scikit_learns_result(rows, tmp_path):
    def first_rows(X, n_clusters, random_state):
        assert isinstance(random_state, np.random.RandomState)
        return (
            X[:n_clusters].toarray() + 1e-3 * np.eye(n_clusters, X.shape[1])
            if hasattr(X, "toarray")
            else X[:n_clusters]
        )

    settings = {"init": first_rows, "n_init": 1, "tol": 0}
    rows = rows * np.random.default_rng(0).uniform(1, 2, rows.shape[1])
    rows = rows.tocsr() if hasattr(rows, "tocsr") else rows
    theirs = rows if isinstance(rows, np.ndarray) else rows.toarray()
    ours = KMeans(4, **settings).fit(rows)
    expected = sklearn.cluster.KMeans(
        4, **settings | {"init": first_rows(rows, 4, np.random.RandomState())}
    )
    np.testing.assert_array_equal(ours.labels_, expected.fit(theirs).labels_)
    ours.save(tmp_path / "model.zarr")
    np.testing.assert_array_equal(load_model(tmp_path / "model.zarr").init, ours.initial_centers_)


def test_a_function_sees_stored_rows_in_their_order_and_units(tmp_path):
    def start(rows, n_clusters, random_state):
        np.testing.assert_array_equal(rows, X)
        return rows[random_state.choice(len(rows), n_clusters, replace=False)]

    model = KMeans(4, init=start, n_init=2, scale="standard")
    assert bits_of(model.fit(store(tmp_path / "x.zarr", X, 70))) == bits_of(model.fit(X))
    with pytest.raises(SettingError, match=r"The result of init has shape \(3, 4\)"):
        KMeans(4, init=lambda rows, k, random_state: rows[:3]).fit(X)


def test_verbose_prints_each_iteration(capsys):
    model = KMeans(5, init="random", verbose=1).fit(X)
    *iterations, last = capsys.readouterr().out.splitlines()
    assert len(iterations) == model.n_iter_
    assert last.startswith(f"The fit stopped after {model.n_iter_} iterations, because")


def test_labels_need_not_be_kept():
    model = MiniBatchKMeans(5, compute_labels=False)
    np.testing.assert_array_equal(model.fit_predict(X), MiniBatchKMeans(5).fit_predict(X))
    assert not hasattr(model, "labels_")


def test_more_patience_means_more_rounds():
    settings = {"batch_size": 16, "tol": 0, "max_iter": 12, "random_state": 3}
    rows = blobs(6000)[0]
    rounds = [
        MiniBatchKMeans(5, max_no_improvement=n, **settings).fit(rows).n_iter_
        for n in (10, 30, None)
    ]
    assert rounds[0] < rounds[1] < rounds[2] == 12


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (KMeans(3, oversampling_factor=4), "oversampling_factor"),
        (KMeans(3, init_max_iter=2), "init_max_iter"),
        (MiniBatchKMeans(3, init="random", init_size=50), "init_size"),
    ],
)
def test_a_setting_of_another_start_is_named(model, name):
    with pytest.warns(DataWarning, match=f"{name}=.* has no effect"):
        model.fit(X)
