"""Nyström features and kernel k-means."""

import dask.array as da
import numpy as np
import pytest
import sklearn.kernel_approximation
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles, make_moons
from sklearn.metrics import (
    adjusted_rand_score,
    calinski_harabasz_score,
    davies_bouldin_score,
    silhouette_score,
)
from sklearn.metrics.cluster import contingency_matrix
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import check_estimator

from kmeans_dask import KernelKMeans, KMeans, Nystroem, evaluate, load_model, open_points
from kmeans_dask.errors import DataWarning
from support import EIGHT, bits_of, blobs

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
    assert model.kernel_ == "adaptive"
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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [KernelKMeans(2), KernelKMeans(2, kernel="rbf")], ids=str)
def test_scikit_learns_checks(model):
    reason = "A repeated row draws other random numbers than a weighted one, in scikit-learn too."
    expected = {"check_sample_weight_equivalence_on_dense_data": reason}
    expected["check_sample_weight_equivalence_on_sparse_data"] = "Version 1.6 ignores our tags."
    if model.kernel == "adaptive":
        reason = "It sets n_components=1, and one landmark is refused for two clusters."
        expected["check_methods_sample_order_invariance"] = reason
    check_estimator(model, expected_failed_checks=expected)


def test_a_rows_results_do_not_depend_on_its_place():
    rows, order = make_moons(300, noise=0.05, random_state=0)[0], np.arange(300) * 7 % 300
    model = KernelKMeans(2).fit(rows)
    for method in (model.predict, model.transform):
        np.testing.assert_array_equal(method(rows[order]), method(rows)[order])


def overlapping(seed, n_features=5):
    random = np.random.default_rng(seed)
    return 2.2 * np.eye(3, n_features)[np.arange(900) % 3] + random.normal(size=(900, n_features))


CONVEX = {
    "overlap": overlapping(0),
    "a line": overlapping(1, 1),
    "rounded": np.round(overlapping(2) / 2) * 2,
    "copied rows": overlapping(3)[np.r_[:900, np.arange(300) % 10]],
    "rare flags": np.hstack([overlapping(4), 9 * np.eye(100)[np.arange(900) % 100, :2]]),
    "float32": overlapping(5).astype(np.float32),
}


@pytest.mark.filterwarnings("ignore:The data falls into")
@pytest.mark.parametrize("kind", CONVEX)
def test_without_a_shape_the_labels_are_those_of_k_means(kind):
    ours, plain = (cls(3, random_state=1).fit(CONVEX[kind]) for cls in (KernelKMeans, KMeans))
    assert ours.kernel_ == "linear"
    np.testing.assert_array_equal(ours.labels_, plain.labels_)
    assert ours.inertia_ == pytest.approx(plain.inertia_)


def test_a_model_that_chose_k_means_is_saved_and_keeps_its_bits(tmp_path):
    rows, new = overlapping(0) * [1, 2, 3, 4, 5], overlapping(1)
    model, plain = (cls(3, scale="standard").fit(rows) for cls in (KernelKMeans, KMeans))
    chunked = KernelKMeans(3, scale="standard").fit(open_points(rows, chunk_rows=70))
    assert bits_of(chunked) == bits_of(model)
    model.save(tmp_path / "model.zarr")
    loaded = load_model(tmp_path / "model.zarr")
    assert loaded.kernel_ == "linear"
    np.testing.assert_array_equal(loaded.predict(new), plain.predict(new))
    np.testing.assert_allclose(loaded.transform(new), plain.transform(new))
    np.testing.assert_allclose(loaded.embed(rows), scale(rows), atol=1e-12)
    assert loaded.predict(loaded.representatives_).tolist() == [0, 1, 2]
    assert loaded.landmark_distances(rows).max() < loaded.landmark_distances([[99.0] * 5])[0]


@pytest.mark.filterwarnings("ignore:The data falls into")
@pytest.mark.parametrize("odd", ["outliers", "copies"])
def test_odd_rows_take_no_cluster_from_a_shape(odd):
    rows, truth = make_circles(1000, noise=0.05, factor=0.5, random_state=0)
    far = np.random.default_rng(0).normal(40, 0.1, (12, 2))
    extra = far if odd == "outliers" else np.repeat(rows[:3], 300, axis=0)
    labels = KernelKMeans(2).fit_predict(np.vstack([rows, extra]))
    assert adjusted_rand_score(truth, labels[:1000]) > 0.99


def test_arms_that_meet_at_a_point():
    random, truth = np.random.default_rng(0), np.arange(1600) % 4
    places = random.exponential(size=1600) * (1 + 0.08j * random.normal(size=1600)) * 1j**truth
    rows = np.column_stack([places.real, places.imag])
    assert adjusted_rand_score(truth, KMeans(4).fit_predict(rows)) < 0.3
    assert adjusted_rand_score(truth, KernelKMeans(4).fit_predict(rows)) > 0.8


def assert_solved_by_every_seed(rows, truth):
    """Rows past the end of `truth` belong to no cluster."""
    for seed in range(3):
        labels = KernelKMeans(truth.max() + 1, random_state=seed).fit_predict(rows)[: len(truth)]
        table = contingency_matrix(truth, labels)
        assert len(set(table.argmax(axis=1))) == len(table)
        assert (table.max(axis=1) > 0.9 * table.sum(axis=1)).all()


@pytest.mark.parametrize("n_rows", [1000, 20_000])
@pytest.mark.parametrize("n_large", [1, 3])
def test_a_separate_cluster_of_one_row_in_a_hundred_is_found(n_rows, n_large):
    random = np.random.default_rng(0)
    truth = np.append(np.arange(n_rows) % n_large, np.full(n_rows // 100, n_large))
    centres = np.array([[0, 0], [9, 0], [4.5, 8], [-7, -3]])[[*range(n_large), -1]]
    widths = np.where(truth == n_large, 0.3, 1)[:, None]
    assert_solved_by_every_seed(
        centres[truth] + widths * random.normal(size=(len(truth), 2)), truth
    )


@pytest.mark.filterwarnings("ignore:The data falls into")
def test_scattered_outliers_take_no_cluster_from_convex_ones():
    random, truth = np.random.default_rng(0), np.arange(3000) % 3
    rows = np.array([[0, 0], [6, 0], [3, 5]])[truth] + random.normal(size=(3000, 2))
    assert_solved_by_every_seed(np.vstack([rows, random.uniform(-20, 20, (30, 2))]), truth)


@pytest.mark.parametrize("k", [2, 3])
def test_long_slanted_groups_of_few_rows(k):
    random, truth = np.random.default_rng(0), np.arange(300) % k
    rows = random.normal(size=(300, 2)) * [9, 1] + truth[:, None] * [0, 6]
    assert_solved_by_every_seed(rows @ [[0.8, 0.6], [-0.6, 0.8]], truth)


def test_a_large_ring_around_small_dense_groups():
    random, truth = np.random.default_rng(0), np.repeat(range(5), [600, 100, 100, 100, 100])
    places = np.where(truth, 0.45 * 1j**truth, np.exp(2j * np.pi * random.random(1000)))
    rows = np.column_stack([places.real, places.imag]) + 0.025 * random.normal(size=(1000, 2))
    assert_solved_by_every_seed(rows, truth)


def test_more_shapes_than_random_walks_tell_apart():
    random, truth = np.random.default_rng(0), np.arange(9000) % 18
    places = 6 * (truth // 6 + 1j * (truth // 2 % 3)) + (1 + truth % 2) * np.exp(
        2j * np.pi * random.random(9000)
    )
    rows = np.column_stack([places.real, places.imag]) + 0.03 * random.normal(size=(9000, 2))
    assert_solved_by_every_seed(rows, truth)


@pytest.mark.parametrize("kernel", ["adaptive", "rbf"])
def test_scores_in_the_inputs_space_match_scikit_learns(kernel):
    rows = make_moons(1500, noise=0.06, random_state=0)[0] * [1, 3]
    model = KernelKMeans(2, kernel=kernel, n_components=100, scale="standard").fit(rows)
    found = evaluate(model, rows)
    assert found["score_space"] == "kernel"
    assert found == evaluate(model, open_points(rows, chunk_rows=170))
    for key, space in (("scores", model.embed(rows)), ("input_scores", scale(rows))):
        for score in (silhouette_score, calinski_harabasz_score, davies_bouldin_score):
            ours = found[key][score.__name__.removesuffix("_score")]
            assert ours == pytest.approx(score(space, model.labels_), rel=1e-4)


def test_scores_in_the_inputs_space_stand_for_all_rows():
    rows = make_moons(100_000, noise=0.06, random_state=0)[0]
    model = KernelKMeans(2, n_components=100).fit(rows[:2000])
    found, labels = evaluate(model, rows)["input_scores"], model.predict(rows)
    assert found["sample_rows"] < len(rows)
    assert found["calinski_harabasz"] == pytest.approx(calinski_harabasz_score(rows, labels), 0.03)
    assert found["davies_bouldin"] == pytest.approx(davies_bouldin_score(rows, labels), 0.03)


def test_without_a_kernel_there_is_one_space():
    found = evaluate(KMeans(3).fit(EIGHT), EIGHT)
    assert found["score_space"] == "features"
    assert "input_scores" not in found


def test_only_clusters_of_clearly_different_widths_are_named_inner_and_outer():
    along, side = np.random.default_rng(0).uniform(-1, 1, 3000), np.arange(3000) % 2
    rows = np.column_stack([along + 0.06 * side, along - 0.06 * side])
    found = evaluate(KernelKMeans(2).fit(rows), rows)
    assert [cluster["name"] for cluster in found["clusters"]] == ["near average"] * 2


def test_gaps_between_whole_numbers_do_not_lower_the_cut_ratio():
    rows = np.round(np.random.default_rng(3).normal(size=(4000, 2)) * 1.3)
    found = evaluate(KernelKMeans(2, kernel="rbf").fit(rows), rows)
    assert found["input_scores"]["cut_ratio"] > 0.5
