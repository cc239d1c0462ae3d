"""The choice of k: the finest grouping, the coarser ones, and a warning where there is none."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import make_circles, make_moons

from kmeans_dask import Choice, choose_k, open_points
from kmeans_dask.errors import DataWarning
from support import documents, run, store, write_job

KS = range(2, 11)
TRIANGLE = np.array([(0, 0), (1, 0), (0.5, 0.87)])
SQUARE = np.array([(0, 0), (1, 0), (0, 1), (1.0, 1.0)])
KERNEL = {"kernel": "adaptive", "n_components": 100}


def around(centres, sizes, seed=0):
    means = np.repeat(centres, sizes, axis=0)
    return means + np.random.default_rng(seed).normal(size=means.shape)


def chosen(rows, candidates=KS, **settings):
    return choose_k(rows, candidates, random_state=0, **settings)


NESTED = around(np.vstack([50 * top + 8 * TRIANGLE for top in TRIANGLE]), 100)
FOUR = around(9 * SQUARE, 200)
NOISE = {
    "uniform": lambda rng: rng.random((2000, 2)),
    "one column": lambda rng: rng.random((500, 1)),
    "a strip": lambda rng: rng.random((1000, 2)) * [8, 1],
    "correlated": lambda rng: rng.normal(size=(1000, 5)) @ rng.normal(size=(5, 5)),
    "skewed": lambda rng: rng.lognormal(size=(1000, 3)),
    "logarithms of counts": lambda rng: np.log1p(rng.poisson(2, (2000, 2))),
    "flags": lambda rng: rng.integers(2, size=(1000, 3)) * 1.0,
    "a standardised flag": lambda rng: np.c_[rng.normal(size=(1000, 2)), rng.choice([-1, 1], 1000)],
    "repeated rows": lambda rng: np.repeat(rng.normal(size=(100, 2)), 20, axis=0),
    "constant": lambda rng: np.ones((50, 2)),
}


@pytest.mark.parametrize("settings", [{}, KERNEL])
def test_nested_groups_give_the_finest_grouping_and_name_the_coarser(settings):
    choice = chosen(NESTED, **settings)
    assert (choice.n_clusters, choice.coarser, choice.is_clear) == (9, [3], True)
    assert choice.clarity > 1.5
    assert "9 clusters" in choice.reason
    assert "3 coarser groups" in choice.reason


def test_small_groups_are_found_in_an_input_far_larger_than_the_sample():
    assert chosen(around(40 * SQUARE, [100_000, 100_000, 1000, 100])).n_clusters == 4


def test_a_group_counts_where_k_means_would_rather_cut_a_large_one():
    choice = chosen(around(7 * TRIANGLE, [6000, 6000, 60]))
    assert choice.n_clusters == 3
    assert "to keep every group apart" in choice.reason


def test_clusters_that_touch_are_clear_together():
    choice = chosen(around(4 * np.indices((3, 3)).reshape(2, -1).T, 100))
    assert choice.n_clusters == 9
    assert max(row["n_groups"] for row in choice.table) < 9


@pytest.mark.parametrize("settings", [{}, KERNEL])
@pytest.mark.parametrize("kind", NOISE)
def test_noise_has_no_clear_clusters(kind, settings):
    with pytest.warns(DataWarning, match="no clear clusters") as caught:
        choice = chosen(NOISE[kind](np.random.default_rng(1)), **settings)
    assert (choice.is_clear, choice.coarser) == (False, [])
    assert 0 <= choice.clarity < 1
    assert choice.n_clusters in KS
    assert choice.reason == str(caught[-1].message)


@pytest.mark.parametrize(
    ("shape", "metric"),
    [((2000, 2), "cosine"), ((1000, 300), "cosine"), ((3000, 100), "euclidean")],
)
def test_neither_a_sphere_nor_many_features_open_dips_in_noise(shape, metric):
    with pytest.warns(DataWarning, match="no clear clusters"):
        chosen(np.random.default_rng(0).normal(size=shape), [8, 15, 20], metric=metric)


def test_noise_is_one_cluster_if_that_is_a_candidate():
    with pytest.warns(DataWarning, match="no clear clusters"):
        assert chosen(NOISE["uniform"](np.random.default_rng(0)), [1, 2, 3]).n_clusters == 1


@pytest.mark.parametrize("settings", [{}, KERNEL])
@pytest.mark.parametrize(
    "rows",
    [
        FOUR.round(),
        np.repeat(FOUR[::3], 5, axis=0),
        np.c_[FOUR, 2 * np.random.default_rng(0).integers(2, size=(800, 2))],
        np.r_[FOUR[:600], np.full((400, 2), 30)],
        np.r_[FOUR, [(90, 0), (0, -70)]],
        np.repeat([(0, 0), (3, 1), (1, 4), (7, 7.0)], 50, axis=0),
    ],
    ids=["whole numbers", "copies", "flags", "a point mass", "outliers", "four rows"],
)
def test_ties_and_outliers_change_no_count(rows, settings):
    assert chosen(rows, **settings).n_clusters == 4


def test_sparse_rows_give_what_dense_ones_do():
    rows = documents(600)
    choice = chosen(scipy.sparse.csr_array(rows), range(2, 7), metric="cosine")
    assert choice.n_clusters == 4
    assert chosen(rows.toarray(), range(2, 7), metric="cosine").reason == choice.reason


def test_rows_without_weight_are_no_group():
    assert chosen(FOUR, sample_weight=np.arange(800) >= 200).n_clusters == 3


def test_a_kernel_counts_shapes_through_scattered_rows():
    rings = make_circles(1500, noise=0.04, factor=0.5, random_state=0)[0]
    moons = make_moons(1500, noise=0.05, random_state=0)[0] + np.array([3, 0])
    scattered = np.random.default_rng(0).uniform((-1.5, -1.5), (5.5, 1.5), (150, 2))
    choice = chosen(np.r_[rings, moons, scattered], **KERNEL)
    assert (choice.n_clusters, choice.criterion) == (4, "eigengap")


def test_a_count_that_is_no_candidate_is_named():
    choice = chosen(NESTED, [2, 3, 12])
    assert (choice.n_clusters, choice.is_clear) == (3, True)
    assert "add 9 to the candidates" in choice.reason
    with pytest.warns(DataWarning, match="no clear clusters.*add 4 to the candidates"):
        assert chosen(FOUR, [6, 8]).n_clusters == 6
    assert "no larger k was tried" in chosen(NESTED, [2, 3]).reason


@pytest.mark.parametrize("settings", [{}, KERNEL])
def test_the_choice_does_not_depend_on_the_chunks(settings):
    rows = around(9 * SQUARE, 3100).round(1)
    a, b = (chosen(open_points(rows, chunk_rows=n), [3, 4, 5], **settings) for n in (777, 14_000))
    assert a == b


def test_a_choice_is_made_from_three_fields_as_before():
    assert Choice(3, "silhouette", []).coarser == []


@pytest.mark.parametrize("is_clear", [True, False])
def test_a_job_explains_its_choice_in_the_log_the_metrics_and_the_report(is_clear, tmp_path):
    rows = NESTED if is_clear else NOISE["uniform"](np.random.default_rng(0))
    data = store(tmp_path / "x.zarr", rows)
    done = run(write_job(tmp_path, data, "auto", output={"report": True}))
    choice = done.read("metrics.json")["choice"]
    log, report = ((done.folder / name).read_text() for name in ("run.log", "report.html"))
    assert (choice["is_clear"], choice["coarser"]) == (is_clear, [3] if is_clear else [])
    assert choice["n_clusters"] == len(done.centres)
    assert ("no clear clusters" in choice["reason"]) != is_clear
    assert f"{'' if is_clear else 'WARNING '}{choice['reason']}" in log
    assert f"Why {choice['n_clusters']}?</strong> {choice['reason']}" in report
    assert f"The clarity is {choice['clarity']}." in report
    assert ("Not clear." in report) != is_clear
