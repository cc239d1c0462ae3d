"""Nearest centres, duplicates and even samples."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from kmeans_dask import (
    BalancedKMeans,
    HierarchicalKMeans,
    KernelKMeans,
    KMeans,
    assess,
    find_duplicates,
    open_points,
    sample_clusters,
)
from kmeans_dask.analysis import curation, near_rows
from kmeans_dask.backends.cpu.backend import CpuBackend
from kmeans_dask.engine import shuffle
from kmeans_dask.errors import DataWarning, SettingError
from support import blobs, column, store


def with_copies(n=1500, d=6):
    rng, X = np.random.default_rng(0), blobs(n, d, 4)[0]
    X[rng.integers(n, size=n // 3)] = X[rng.integers(n, size=n // 3)]
    return (X + rng.normal(0, 0.02, X.shape)).astype("f4")


def by_brute_force(X, labels, threshold, metric="euclidean"):
    metric = {"manhattan": "cityblock"}.get(metric, metric)
    is_near = np.tril((cdist(X, X, metric) <= threshold) & (labels == labels[:, None]), -1)
    return np.where(is_near.any(axis=1) & (labels >= 0), is_near.argmax(axis=1), -1)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_the_nearest_centres_are_those_of_transform(metric, tmp_path):
    X = blobs(700, spread=1)[0]
    X[5, 1] = np.nan
    model = KMeans(40, metric=metric, missing="skip", max_iter=2).fit(X)
    every = model.transform(X)
    expected = np.argsort(every, axis=1, kind="stable")[:, :6], np.sort(every)[:, :6]
    expected[0][5] = -1
    np.testing.assert_equal(model.nearest(X, 6), expected)
    lazy = model.nearest(store(tmp_path / "x.zarr", X, 99), n=6)
    np.testing.assert_equal(tuple(result.compute() for result in lazy), expected)
    with pytest.raises(SettingError, match="n=41 asks for more"):
        model.nearest(X, 41)


@pytest.mark.parametrize(
    ("metric", "threshold"), [("euclidean", 0.07), ("cosine", 2e-5), ("manhattan", 0.14)]
)
def test_duplicates_are_those_of_a_brute_force_search(metric, threshold, tmp_path):
    X = with_copies()
    X[7, 0] = np.nan
    model = KMeans(9, metric=metric, missing="skip").fit(X)
    expected = by_brute_force(X, model.labels_, threshold, metric)
    assert 100 < np.count_nonzero(expected >= 0) < 450
    (scratch := tmp_path / "scratch").mkdir()
    for data in (X, da.from_array(X, chunks=(211, -1)), store(tmp_path / "x.zarr", X, 400)):
        found = find_duplicates(model, data, threshold, scratch=scratch)
        assert isinstance(found, np.ndarray) == (data is X)
        np.testing.assert_array_equal(found, expected)
        assert not list(scratch.iterdir())


@pytest.mark.parametrize("is_lazy", [False, True])
def test_one_huge_cluster_is_compared_a_run_at_a_time(is_lazy, monkeypatch):
    X, sizes, read = with_copies(), [], near_rows._Batch.read
    monkeypatch.setattr(shuffle, "_MOST_RUN_BYTES", 8000)
    monkeypatch.setattr(
        near_rows._Batch, "read", lambda own: sizes.append(sum(s.n_bytes for s in own)) or read(own)
    )
    data = open_points(da.from_array(X, chunks=(50, -1)) if is_lazy else X, chunk_rows=50)
    found = np.asarray(find_duplicates(KMeans(1).fit(X), data, 0.07))
    np.testing.assert_array_equal(found, by_brute_force(X, np.zeros(len(X)), 0.07))
    assert max(sizes) <= 2 * 8000 < X.nbytes


def test_a_row_at_the_threshold_is_a_duplicate():
    X = np.array([[0.1, 0.2], [0.4, 0.9]])
    distance = KMeans.from_centers(X[:1]).transform(X)[1, 0]
    for threshold, expected in ((distance, 0), (np.nextafter(distance, 0), -1)):
        assert find_duplicates(KMeans(1).fit(X), X, threshold).tolist() == [-1, expected]


def test_a_sample_follows_its_seed_and_not_the_chunks():
    X = blobs()[0]
    model = KMeans(5).fit(X)
    drawn = sample_clusters(model, X, 103)
    assert sorted(np.bincount(model.labels_[drawn])) == [20, 20, 21, 21, 21]
    assert (np.diff(drawn) > 0).all()
    with dask.config.set(num_workers=1):
        again = sample_clusters(model, da.from_array(X, chunks=(77, -1)), 103)
    np.testing.assert_array_equal(again, drawn)
    assert len(np.intersect1d(sample_clusters(model, X, 103, random_state=1), drawn)) < 20


def test_a_tree_is_sampled_evenly_at_each_level():
    rng = np.random.default_rng(0)
    X = np.vstack([rng.normal(0, 30, (2000, 2)), rng.normal(1000, 1, (2000, 2))])
    tree = HierarchicalKMeans(20, branching=2).fit(X)
    assert len(set(tree.labels_[:2000])) > 15
    assert (
        np.bincount(tree.predict(X[sample_clusters(tree, X, 300)], level=0)).tolist() == [150] * 2
    )


def test_a_sample_of_more_rows_than_there_are_holds_them_all():
    X = column(0, 1, np.nan, 9)
    with pytest.warns(DataWarning, match="only 3 to draw from"):
        assert sample_clusters(KMeans(2, missing="skip").fit(X), X, 5).tolist() == [0, 1, 3]


def test_rows_that_weigh_nothing_are_not_sampled():
    X = blobs(400)[0]
    drawn = sample_clusters(KMeans(5).fit(X), open_points(X, weights=np.arange(400) % 2), 100)
    assert len(drawn) == 100 and (drawn % 2).all()


def test_a_kernel_has_no_duplicates():
    X = blobs(200)[0]
    with pytest.raises(SettingError, match="without a kernel"):
        find_duplicates(KernelKMeans(2, n_components=30).fit(X), X)


@pytest.mark.parametrize("noise", [0, 0.005])
@pytest.mark.parametrize("n_groups", [1, 5])
def test_the_work_on_large_groups_of_copies_grows_with_the_rows(n_groups, noise, monkeypatch):
    pairs, first_within = [], CpuBackend.first_within

    def counted(backend, rows, others, stops, *rest):
        pairs[-1] += stops.sum()
        return first_within(backend, rows, others, stops, *rest)

    monkeypatch.setattr(CpuBackend, "first_within", counted)
    for size in (3000, 15_000):
        X = np.repeat(np.eye(5)[:n_groups], size, axis=0)
        X += np.random.default_rng(0).uniform(0, noise, X.shape)
        pairs.append(0)
        found = find_duplicates(KMeans.from_centers(X[:1]), X)
        firsts = np.arange(len(X)) // size * size
        np.testing.assert_array_equal(found, np.where(np.arange(len(X)) > firsts, firsts, -1))
    assert pairs[1] < 7 * pairs[0]


def test_copies_that_fill_many_runs_are_read_a_few_times(monkeypatch):
    X, reads, read = np.ones((4000, 2)), [], near_rows._Batch.read
    monkeypatch.setattr(shuffle, "_MOST_RUN_BYTES", 3200)
    monkeypatch.setattr(near_rows._Batch, "read", lambda own: reads.append(own) or read(own))
    found = find_duplicates(KMeans.from_centers(X[:1]), open_points(X, chunk_rows=100))
    assert found.tolist() == [-1] + [0] * 3999
    assert len(reads) <= 3 * 40


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("seed", range(12))
def test_groups_that_touch_give_the_duplicates_of_a_brute_force_search(metric, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(near_rows, "_BLOCK_ROWS", 16)
    monkeypatch.setattr(near_rows, "_FEWEST_FOR_GROUPING", 1)
    monkeypatch.setattr(shuffle, "_MOST_RUN_BYTES", 6000)
    groups = np.argsort(np.arange(600) + rng.normal(0, 10 * seed, 600)) // 50
    noise = rng.choice([0, 0.1, 0.4], 12)[groups, None] * rng.normal(size=(600, 2))
    X = rng.uniform(0, 5, (12, 2))[groups] + noise
    model = KMeans.from_centers(X[:1], metric=metric)
    found = find_duplicates(model, open_points(X, chunk_rows=50), 0.5)
    np.testing.assert_array_equal(found, by_brute_force(X, np.zeros(600), 0.5, metric))


def test_known_answers():
    X = column(0, 0.01, 5, 0.02, 5.01)
    found = find_duplicates(KMeans(1).fit(X), X, 0.05, priority=[1, 9, 1, 5, 2])
    assert found.tolist() == [1, -1, 4, 1, -1]
    model, X = KMeans.from_centers([[0], [10]]), column(4.99, 5.01)
    assert [find_duplicates(model, X, n_probe=n).tolist() for n in (1, 2, 9)] == [
        [-1, -1],
        [-1, 0],
        [-1, 0],
    ]


def test_a_priority_is_a_column_of_numbers_or_times_or_an_array(tmp_path):
    table = pd.DataFrame({"x": [0.0, 0, 0], "n": [None, -5, -7], "text": ["a", "b", "c"]})
    table["time"] = pd.to_datetime(["2020-01-01", None, "2021-01-01"], utc=True)
    table["day"] = ["2020-01-02", "2020-01-01", ""]
    table.to_parquet(tmp_path / "t.parquet")
    table.to_csv(tmp_path / "t.csv", index=False)
    model = KMeans(1).fit(table[["x"]])
    for data in (table, tmp_path / "t.parquet", tmp_path / "t.csv"):
        for name, expected in (("n", [1, -1, 1]), ("time", [2, 2, -1]), ("day", [-1, 0, 0])):
            assert np.asarray(find_duplicates(model, data, priority=name)).tolist() == expected
    assert find_duplicates(model, table, priority=table["n"]).tolist() == [1, -1, 1]
    for priority, problem in (("text", "numbers or times"), ([1, 2], "a value for each row")):
        with pytest.raises(ValueError, match=problem):
            find_duplicates(model, table, priority=priority)
    with pytest.raises(SettingError, match="in `carry`"):
        find_duplicates(model, open_points(table[["x"]]), priority="n")


def compared(model, X, priority, n_probe):
    """Whether row i is compared with the better row j."""
    labels, order = model.predict(X), np.argsort(model.transform(X), axis=1, kind="stable")
    probes = [
        [own, *row[row != own][: n_probe - 1]] for own, row in zip(labels, order, strict=True)
    ]
    ranks = np.argsort(np.argsort(-np.nan_to_num(priority, nan=-np.inf), kind="stable"))
    return np.array([np.isin(labels, own) for own in probes]) & (ranks < ranks[:, None]), ranks


@settings(max_examples=40)
@given(
    st.integers(0, 10**6),
    st.sampled_from(
        [
            KMeans(7),
            KMeans(7, metric="manhattan"),
            HierarchicalKMeans(9, branching=2, n_probe=1),
            BalancedKMeans(5),
        ]
    ),
    st.integers(1, 4),
    st.sampled_from([0, 0.125, 0.5]),
    st.sampled_from([23, 100, 400]),
)
@pytest.mark.filterwarnings("ignore::kmeans_dask.errors.DataWarning")
def test_every_search_equals_brute_force(
    tmp_path_factory, seed, model, n_probe, threshold, chunk_rows
):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("labels")
    X, others = np.split(np.round(rng.normal(size=(400, 2)) * 8) / 8, [300])  # With many ties.
    priority = rng.choice([np.nan, 0, 1, 2.5], len(X))
    metric = "cityblock" if model.fit(X).metric == "manhattan" else "euclidean"
    is_compared, ranks = compared(model, X, priority, n_probe)
    distances = np.where(is_compared, cdist(X, X, metric), np.inf)
    is_near = distances <= threshold
    expected = np.where(is_near.any(axis=1), np.where(is_near, ranks, 999).argmin(axis=1), -1)
    is_excluded = (cdist(X, others, metric) <= threshold).any(axis=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(near_rows, "_BLOCK_ROWS", 16)
        patch.setattr(near_rows, "_FEWEST_FOR_GROUPING", rng.choice([1, 4096]))
        patch.setattr(curation, "_RANGE_ROWS", 64)
        patch.setattr(shuffle, "_MOST_RUN_BYTES", 2000)
        options = {"priority": priority, "n_probe": n_probe}
        lazy = find_duplicates(model, da.from_array(X, (chunk_rows, 2)), threshold, **options)
        np.testing.assert_array_equal(lazy, expected)
        options |= {"exclude": open_points(others, chunk_rows=30), "exclude_within": threshold}
        points = open_points(X, chunk_rows=chunk_rows)
        metrics = assess(
            model, points, folder / "l", duplicates_within=threshold, **options
        ).metrics
    written = zarr.open(folder / "l")
    np.testing.assert_array_equal(written["duplicate_of"], expected)
    np.testing.assert_array_equal(written["excluded"], is_excluded)
    assert metrics["curation"]["n_kept"] == np.count_nonzero((expected < 0) & ~is_excluded)
    for step in metrics["duplicate_thresholds"]["steps"]:
        assert step["n_duplicates"] == (distances.min(axis=1) <= step["threshold"]).sum()
        assert all(
            distances[*pair["rows"]] == pytest.approx(pair["distance"]) for pair in step["pairs"]
        )
    assert [path.name for path in folder.iterdir()] == ["l"]


def test_far_clusters_are_not_probed(monkeypatch):
    X, sent, write = blobs(spread=30)[0], [], shuffle.write_run
    monkeypatch.setattr(shuffle, "write_run", lambda *a: sent.append(len(a[0])) or write(*a))
    find_duplicates(KMeans(5).fit(X), X, n_probe=5)
    assert sum(sent) == len(X)


@pytest.mark.parametrize(
    "priority",
    [
        2**60 + np.array([0, 2, 1]),
        -(2**60) + np.array([0, 2, 1]),
        np.uint64(2**64 - 5000) + np.uint64([0, 2, 1]),
        pd.Series(pd.to_datetime(1_700_000_000 * 10**9 + np.array([0, 2, 1]), utc=True)),
    ],
)
def test_priorities_that_a_float_cannot_tell_apart(priority):
    X = column(0, 0, 0)
    assert find_duplicates(KMeans.from_centers([[0]]), X, priority=priority).tolist() == [1, -1, 1]
