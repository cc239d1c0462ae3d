"""Initialisations, distances, mini-batches, scores and the choice of k."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn import metrics
from sklearn.datasets import make_circles

from kmeans_dask import (
    KMeans,
    MiniBatchKMeans,
    choose_k,
    evaluate,
    match_clusters,
    open_points,
    plot_clusters,
    plot_iterations,
)
from support import EIGHT, blobs, column


def grid(side, each, seed=0):
    """Rows sorted by cluster."""
    means = 7.0 * np.indices((side, side)).reshape(2, -1).T
    rows = np.repeat(means, each, axis=0)
    return rows + np.random.default_rng(seed).normal(size=rows.shape), means


@pytest.mark.parametrize("seed", range(3))
def test_the_default_init_finds_every_cluster_of_a_grid(seed):
    rows, means = grid(8, 400)
    found = KMeans(64, random_state=seed).fit(rows).cluster_centers_
    assert cdist(means, found).min(axis=1).max() < 0.5


@settings(max_examples=40)
@given(st.integers(0, 999), st.sampled_from(["normal", "ties", "wild"]), st.booleans())
def test_manhattan_centres_are_numpys_medians(seed, kind, weighted):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(int(rng.integers(20, 3000)), 3))
    rows = {"normal": rows, "ties": np.round(3 * rows), "wild": rows * 10.0 ** (20 * rows)}[kind]
    weights = rng.integers(1, 4, len(rows)) if weighted else np.ones(len(rows), int)
    start = np.unique(rows, axis=0)[[0, -1]]
    points = open_points(rows, weights=weights if weighted else None, chunk_rows=500)
    model = KMeans(2, metric="manhattan", init=start, max_iter=1).fit(points)
    labels = cdist(rows, start, "cityblock").argmin(axis=1)
    for c, centre in enumerate(model.cluster_centers_):
        members = np.repeat(rows[labels == c], weights[labels == c], axis=0)
        np.testing.assert_array_equal(centre, np.median(members, axis=0))


@pytest.mark.parametrize("singular", [False, True])
def test_mahalanobis_ignores_a_linear_map(singular):
    rows, _ = blobs(spread=2)
    mapping = np.random.default_rng(1).normal(size=(4, 6 if singular else 4)) * 50
    plain = KMeans(5, metric="mahalanobis", init=rows[:5]).fit(rows)
    mapped = KMeans(5, metric="mahalanobis", init=rows[:5] @ mapping).fit(rows @ mapping)
    np.testing.assert_array_equal(plain.labels_, mapped.labels_)
    np.testing.assert_allclose(plain.cluster_centers_ @ mapping, mapped.cluster_centers_, atol=1e-6)
    inverse = np.linalg.inv(np.cov(rows.T, bias=True))
    expected = cdist(rows, plain.cluster_centers_, "mahalanobis", VI=inverse)
    np.testing.assert_allclose(plain.transform(rows), expected)


def test_cosine_centres_are_unit_means_of_unit_rows():
    rows, _ = blobs()
    model = KMeans(5, metric="cosine", tol=0).fit(rows)
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    sums = np.array([units[model.labels_ == c].sum(axis=0) for c in range(5)])
    np.testing.assert_allclose(model.cluster_centers_, sums / np.linalg.norm(sums, axis=1)[:, None])
    distances = cdist(rows, model.cluster_centers_, "cosine")
    np.testing.assert_allclose(model.transform(rows), distances, atol=1e-12)
    assert model.inertia_ == pytest.approx(distances.min(axis=1).sum())


def test_mini_batches_come_near_lloyd_on_sorted_rows():
    rows, _ = grid(5, 4000)
    best = KMeans(25).fit(rows).inertia_
    assert MiniBatchKMeans(25).fit(rows).inertia_ < 1.02 * best
    streamed = MiniBatchKMeans(25)
    for batch in np.split(rows, 50):
        streamed.partial_fit(batch)
    assert -streamed.score(rows) < 1.05 * best


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_scores_match_scikit_learns(metric):
    rows, truth = blobs(900, spread=2)
    model = KMeans(6, metric=metric).fit(rows)
    found = evaluate(model, open_points(rows, reference=truth.astype(str), chunk_rows=100))
    features = rows / np.linalg.norm(rows, axis=1, keepdims=True) if metric == "cosine" else rows
    assert found["scores"] == pytest.approx(
        {
            "calinski_harabasz": metrics.calinski_harabasz_score(features, model.labels_),
            "davies_bouldin": metrics.davies_bouldin_score(features, model.labels_),
            "silhouette": metrics.silhouette_score(rows, model.labels_, metric=metric),
            "silhouette_sample_rows": 900,
            "ari": metrics.adjusted_rand_score(truth, model.labels_),
            "nmi": metrics.normalized_mutual_info_score(truth, model.labels_),
        }
    )
    assert found["inertia"] == pytest.approx(model.inertia_)
    for c, cluster in enumerate(found["clusters"]):
        distances = np.where(model.labels_ == c, model.transform(rows)[:, c], np.nan)
        assert cluster["spread"] == pytest.approx(np.nanmean(distances))
        assert cluster["nearest_rows"] == np.argsort(distances)[:3].tolist()


def test_choose_k_finds_the_truth():
    assert choose_k(grid(3, 2000)[0], range(2, 20)).n_clusters == 9
    rings, _ = make_circles(3000, noise=0.04, factor=0.5, random_state=0)
    assert choose_k(rings, kernel="adaptive").n_clusters == 2
    assert choose_k(grid(2, 300)[0], range(2, 8), kernel="rbf", n_components=30).n_clusters == 4


def test_matching_keeps_numbers_when_k_changes():
    def rows(*places):
        return np.repeat(column(*places), 5, axis=0) + np.tile(
            column(-2, -1, 0, 1, 2), (len(places), 1)
        )

    old = KMeans(3, init=column(200, 0, 100)).fit(rows(0, 100, 200))
    for places, expected in [((0, 100, 200, 500), [200, 0, 100, 500]), ((0, 100), [100, 0])]:
        new = KMeans(len(places)).fit(rows(*places))
        drift = match_clusters(new, old, rows(*places))
        assert new.cluster_centers_.ravel().tolist() == expected
        np.testing.assert_array_equal(new.labels_, new.predict(rows(*places)))
    assert drift["gone"] == [0]
    assert [cluster["previous"] for cluster in drift["clusters"]] == [2, 1]


def test_plots_draw_the_rows_and_the_centres_paths():
    from matplotlib.figure import Figure

    model = KMeans(3, init=EIGHT[[0, 3, 1]]).fit(EIGHT)
    left, right = Figure().subplots(1, 2)
    *rows, centres = plot_clusters(model, EIGHT, left).collections
    assert sum(len(group.get_offsets()) for group in rows) == 8
    np.testing.assert_array_equal(centres.get_offsets(), model.cluster_centers_)
    path = plot_iterations(model, EIGHT, right, iteration=2).lines[1]
    assert path.get_xydata().tolist() == [[5, 8], [6, 6], [6.5, 5.25]]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_default_init_finds_small_groups_among_many_noisy_features(metric):
    rng, shares = np.random.default_rng(0), 1 / np.arange(4, 64)
    truth = rng.choice(60, 12_000, p=shares / shares.sum())
    rows = rng.normal(size=(60, 128))[truth] + 1.2 * rng.normal(size=(12_000, 128))
    for seed in range(3):
        labels = KMeans(60, metric=metric, random_state=seed).fit_predict(rows)
        assert len(set(zip(labels, truth, strict=True))) == 60
