"""Every parameter of every estimator changes something. Where it cannot, the fit says so."""

import re

import numpy as np
import pytest
from sklearn.base import BaseEstimator

import kmeans_dask
from kmeans_dask import KernelKMeans, KMeans, MiniBatchKMeans, Nystroem, evaluate, open_points
from kmeans_dask.errors import DataError, DataWarning, SettingError
from support import ROOT, CountingStore, bits_of

X = np.random.default_rng(0).random((300, 3)) * [1, 2, 3]
GAPPY = np.vstack([X, [[0, np.nan, 0]]])
PUBLIC = [getattr(kmeans_dask, name) for name in kmeans_dask.__all__]
ESTIMATORS = [kind for kind in PUBLIC if isinstance(kind, type) and issubclass(kind, BaseEstimator)]
#: A start and a kernel under which every parameter has a use, for the estimators that take them.
USUAL = {"init": "random", "batch_size": 32, "kernel": "polynomial", "n_components": 12}
#: Another value for each parameter. A new parameter fails the test until it is here.
OTHER = {
    "n_clusters": 5,
    "init": "k-means++",
    "n_init": 8,
    "max_iter": 1,
    "tol": 1e3,
    "min_improvement": 0.5,
    "sample_size": 100,
    "batch_size": 64,
    "metric": "cosine",
    "scale": "standard",
    "prepare": kmeans_dask.Prepare(log=[0]),
    "missing": "skip",
    "random_state": 1,
    "kernel": "rbf",
    "n_components": 20,
    "gamma": 0.5,
    "degree": 2,
    "coef0": 5.0,
    "landmarks": "kmeans",
    "branching": 2,
    "n_probe": 1,
    "size_min": 20,
    "size_max": 60,
    "oversampling_factor": 0.5,
    "init_max_iter": 1,
    "init_size": 20,
    "max_no_improvement": None,
}
#: The start under which a parameter has a use, where that is not the usual one.
INITIALIZERS = {
    "oversampling_factor": "k-means||",
    "init_max_iter": "k-means||",
    "init_size": "auto",
}
#: Those that change no centre, which test_drop_in.py covers, and those that the manual lists as
#: ignored.
ELSEWHERE = {"verbose", "compute_labels"}
IGNORED = {"algorithm", "copy_x", "n_jobs", "precompute_distances", "reassignment_ratio"}


def result_of(model, data):
    try:
        return model.fit(data).transform(X).tobytes()
    except DataError:
        return None


@pytest.mark.parametrize("as_points", [False, True])
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_every_parameter_changes_the_result(kind, as_points):
    names = kind().get_params()
    for name in set(names) - ELSEWHERE - IGNORED:
        usual = {name: value for name, value in USUAL.items() if name in names}
        usual |= {"init": INITIALIZERS[name]} if name in INITIALIZERS else {}
        usual |= {"tol": 0, "max_iter": 30} if name == "max_no_improvement" else {}
        # A search finds the same centres each time, and leaves nothing for further iterations.
        usual |= {"n_clusters": 80, "n_probe": 2} if "n_probe" in names else {}
        rows = GAPPY if name == "missing" else X
        data = open_points(rows) if as_points else rows
        other = result_of(kind(**usual | {name: OTHER[name]}), data)
        assert other not in (None, result_of(kind(**usual), data)), name


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (KMeans(3, init=X[:3], n_init=4), "n_init"),
        (MiniBatchKMeans(3, init=X[:3], n_init=4), "n_init"),
        (KernelKMeans(3, n_components=30, degree=2), "degree"),
        (KernelKMeans(3, kernel="rbf", n_components=9, coef0=0), "coef0"),
        (KernelKMeans(3, n_components=2, landmarks=X[:30]), "n_components"),
        (Nystroem("laplacian", n_components=9, degree=2), "degree"),
        (Nystroem(n_components=9, landmarks=X[:30]), "n_components"),
    ],
)
def test_a_parameter_that_cannot_have_an_effect_is_named_once(model, name):
    with pytest.warns(DataWarning, match=f"{name}=.* has no effect") as caught:
        model.fit(X)
    assert len(caught) == 1


@pytest.mark.parametrize(("init", "count"), [("random", 10), ("k-means++", 1), (X[:3], 1)])
def test_n_init_auto_is_scikit_learns(init, count):
    starts = set()
    KMeans(3, init=init, n_init="auto").fit(X, callback=lambda state: starts.add(state.start))
    assert len(starts) == count


def test_an_estimator_skips_rows_of_points_without_changing_them():
    model = KMeans(3, missing="skip")
    with open_points(GAPPY) as points:
        assert bits_of(model.fit(points)) == bits_of(KMeans(3, missing="skip").fit(GAPPY))
        assert model.predict(points)[-1] == -1
        assert evaluate(model, points)["inertia"] == -model.score(points) == model.inertia_
        with pytest.raises(DataError, match="row 300"):
            KMeans(3).fit(points)
        with pytest.raises(SettingError, match="missing must be"):
            KMeans(3, missing="drop").fit(points)


def test_points_that_skip_already_keep_their_cache():
    counted = CountingStore(GAPPY, 100)
    with open_points(counted.array, missing="skip") as points:
        KMeans(3, missing="skip").fit(points).score(points)
    assert counted.reads == 1


def test_the_manual_lists_what_is_ignored():
    section = (ROOT / "docs/library.md").read_text().partition("| Accepted and ignored")[2]
    cells = [line.split("|")[1] for line in section.partition("\n\n")[0].splitlines()[2:]]
    assert set(re.findall(r"`(\w+)`", "".join(cells))) == IGNORED


def test_editing_the_offsets_that_were_returned_leaves_the_model_alone():
    model = kmeans_dask.BalancedKMeans(3).fit(X)
    before = model.offsets_.tolist()
    model.offsets_[:] = -1
    assert model.offsets_.tolist() == before
