"""Nyström features and kernel k-means."""

import dask.array as da
import numpy as np
import pytest
import sklearn.kernel_approximation
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles, make_moons
from sklearn.metrics import adjusted_rand_score

from kmeans_dask import KernelKMeans, Nystroem, load_model
from kmeans_dask.errors import DataWarning
from support import EIGHT, blobs

SHAPES = {
    "circles": lambda seed: make_circles(20_000, noise=0.06, factor=0.5, random_state=seed),
    "moons": lambda seed: make_moons(20_000, noise=0.08, random_state=seed),
}


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "polynomial"])
def test_the_gram_matrix_matches_scikit_learns(kernel, tmp_path):
    rows = blobs(400, spread=1)[0]
    options = {"kernel": kernel, "gamma": 0.2, "n_components": 60}
    theirs = sklearn.kernel_approximation.Nystroem(**options, random_state=0).fit(rows)
    Nystroem(**options, landmarks=theirs.components_).fit(rows).save(tmp_path / "map.zarr")
    lazy = load_model(tmp_path / "map.zarr").transform(da.from_array(rows, chunks=150))
    assert isinstance(lazy, da.Array)
    ours, expected = lazy.compute(), theirs.transform(rows)
    np.testing.assert_allclose(ours @ ours.T, expected @ expected.T, rtol=0, atol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_are_solved_and_new_rows_labelled(shape, tmp_path):
    rows, truth = SHAPES[shape](0)
    model = KernelKMeans(2).fit(rows)
    assert adjusted_rand_score(truth, model.labels_) > 0.99
    assert model.eigengap_ > 0.5
    assert model.predict(model.representatives_).tolist() == [0, 1]
    assert not cdist(model.representatives_, rows).min(axis=1).any()
    model.save(tmp_path / "model.zarr")
    loaded, (rows, truth) = load_model(tmp_path / "model.zarr"), SHAPES[shape](1)
    assert adjusted_rand_score(truth, loaded.predict(rows)) > 0.99
    assert loaded.landmark_distances(rows).max() < 0.5 < loaded.landmark_distances([[9.0, 9]])[0]


@pytest.mark.parametrize("kernel", ["adaptive", "rbf"])
@pytest.mark.parametrize("n_components", ["auto", 500])
@pytest.mark.parametrize("repeats", [1, 40])
def test_few_rows_duplicates_and_constant_columns(kernel, n_components, repeats):
    rows = np.tile(np.column_stack([EIGHT, np.ones(8)]), (repeats, 1))
    labels = KernelKMeans(3, kernel=kernel, n_components=n_components).fit_predict(rows)
    assert adjusted_rand_score(labels, [0, 2, 1, 0, 1, 1, 2, 0] * repeats) == 1


def test_identical_rows():
    with pytest.warns(DataWarning, match="1 distinct"):
        assert KernelKMeans(2).fit(np.ones((9, 2))).inertia_ == 0


def test_a_swamping_column_is_named_and_scaling_mends_it():
    rows, truth = make_circles(3000, noise=0.04, factor=0.5, random_state=0)
    with pytest.warns(DataWarning, match="Column 1 varies .*scale: standard"):
        KernelKMeans(2).fit(rows * [1, 100])
    labels = KernelKMeans(2, scale="standard").fit_predict(rows * [1, 100])
    assert adjusted_rand_score(truth, labels) == 1


def test_more_pieces_than_clusters_is_a_warning():
    with pytest.warns(DataWarning, match="4 separate pieces"):
        KernelKMeans(2).fit(blobs(1000, k=4, spread=100)[0])
