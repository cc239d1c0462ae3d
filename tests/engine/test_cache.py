"""Cached state is used only with the rows that it came from, and results keep their precision."""

import copy
import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr

from kmeans_dask import (
    KMeans,
    MiniBatchKMeans,
    choose_k,
    export_labels,
    match_clusters,
    open_points,
    write_labels,
)
from kmeans_dask.errors import DataError, DataWarning, SettingError
from support import STREAMED, bits_of, blobs, store

X, _ = blobs(20_000, spread=1.5)


def shuffled(block):
    return np.random.default_rng().permutation(block)


@pytest.mark.parametrize("role", ["rows", "weights"])
def test_blocks_that_come_in_another_order_each_time_are_refused(role):
    arrays = {
        "rows": da.from_array(X, chunks=(5000, -1)),
        "weights": da.from_array(np.abs(X[:, 0]), chunks=5000),
    }
    arrays[role] = arrays[role].map_blocks(shuffled)
    model = KMeans(5)
    assert (
        np.abs(model.fit(arrays["rows"], sample_weight=arrays["weights"]).cluster_centers_).max()
        < 9
    )
    with (
        dask.config.set(STREAMED),
        pytest.raises(DataError, match=r"another order of rows between row \d+ .* Store it first"),
    ):
        model.fit(arrays["rows"], sample_weight=arrays["weights"])


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_a_store_that_changes_between_reads_is_an_error(dtype, tmp_path):
    """Where times are not trusted, only the checksums of the rows can show it."""
    rows = np.abs(9 * X[:9999, :3]).astype(dtype)
    path = store(tmp_path / "x.zarr", rows, 1111)

    def swap_two_rows(state):
        zarr.open(path)[2300:2302] = rows[2300:2302][::-1]

    with (
        dask.config.set(STREAMED),
        pytest.raises(DataError, match=r"x\.zarr changed between row 2222 and"),
    ):
        KMeans(5).fit(open_points(path, fingerprint="content"), callback=swap_two_rows)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("far", [1e4, 1e7, 1e12, 1e100])
def test_the_history_keeps_its_digits_beside_far_rows(far, weighted):
    rows = np.vstack([X, np.full((5, 4), far)])
    weights = np.random.default_rng(0).integers(1, 3, len(rows)) if weighted else None
    model = KMeans(6, init=rows[[0, 1, 2, 3, 4, -1]], tol=0).fit(rows, sample_weight=weights)
    assert model.history_[-1].inertia == pytest.approx(model.inertia_, rel=1e-7)
    assert (np.diff([entry.inertia for entry in model.history_]) <= 1e-7 * model.inertia_).all()


def test_the_history_counts_a_relocated_row_at_its_new_centre():
    rows = np.array([0, 1, 5, 1e12, 1e12])[:, None]
    model = KMeans(3, init=[[0], [1e12], [-1e13]], max_iter=1).fit(rows)
    assert (model.history_[0].inertia, model.inertia_) == (0.5, 0.5)


def test_mahalanobis_passes_over_a_chunk_of_only_gaps():
    rows = X[:3000].copy()
    rows[1000:2000] = np.nan
    model = KMeans(5, metric="mahalanobis", init=X[:5])
    whole = model.fit(open_points(rows, missing="skip", chunk_rows=1000)).cluster_centers_
    np.testing.assert_array_equal(
        whole, model.fit(np.delete(rows, np.s_[1000:2000], 0)).cluster_centers_
    )


FORK = """
import multiprocessing, sys
import dask.array as da, numpy as np
from kmeans_dask import KMeans, open_points

X = np.random.default_rng(0).random((60_000, 8))

def fit(_):
    inputs = X, da.from_array(X), points
    return [np.asarray(KMeans(9).fit(rows).labels_).tolist() for rows in inputs]

with open_points(X) as points:
    expected = fit(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map_async(fit, [0]).get(30) == [expected]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_gets_the_same_result():
    subprocess.run([sys.executable, "-c", FORK], check=True, timeout=120)


def test_a_fit_that_failed_leaves_nothing_to_the_next():
    rows = np.vstack([X, np.zeros(4)])
    with open_points(rows) as points:
        with pytest.raises(SettingError, match="all zeros"):
            KMeans(2, metric="cosine", init=rows[-2:]).fit(points)
        assert bits_of(KMeans(2).fit(points)) == bits_of(KMeans(2).fit(rows))


def test_lazy_labels_skip_a_row_whose_weight_is_missing():
    weights = np.where(np.arange(len(X)) % 7, 1.0, np.nan)
    eager, lazy = (
        KMeans(5, missing="skip").fit(rows, sample_weight=weights)
        for rows in (X, da.from_array(X, 3000))
    )
    assert bits_of(lazy) == bits_of(eager)
    assert eager.labels_[0] == -1


def test_drift_sees_a_stuck_feature_and_a_turned_direction():
    def largest_move(before, now, **settings):
        old, new = (KMeans(2, **settings).fit(rows) for rows in (before, now))
        return match_clusters(new, old, now)["largest_move"]

    steady = np.column_stack([X[:, 0], np.zeros(len(X))])
    assert largest_move(steady, steady) == 0
    assert largest_move(steady, steady + np.array([0, 1000])) is None
    long_rows = 1000 * np.abs(X)
    assert largest_move(long_rows, long_rows * [-1, 1, 1, 1], metric="cosine") > 0.5


def test_settings_that_come_too_late_or_do_not_apply_are_named():
    with pytest.warns(DataWarning, match="max_iter has no effect"):
        choose_k(blobs(99, k=3)[0], [2, 3], max_iter=5)
    model = MiniBatchKMeans(2).fit(X[:99])
    for change in ({"n_clusters": 3}, {"metric": "cosine"}, {"scale": "standard"}):
        with pytest.warns(DataWarning, match=f"change of {next(iter(change))} has no effect"):
            copy.copy(model).set_params(**change).partial_fit(X[:99])


def test_a_fitted_attribute_can_be_deleted():
    model = KMeans(2).fit(pd.DataFrame(X[:99], columns=list("abcd")))
    del model.history_, model.feature_names_in_
    assert not hasattr(model, "history_")
    assert len(model.predict(pd.DataFrame(X[:9], columns=list("wxyz")))) == 9
    assert pickle.loads(pickle.dumps(model)).fit(X[:99]).history_


@pytest.mark.parametrize("declared", ["f8", "f4"])
def test_blocks_whose_values_fit_their_declared_type_are_taken(declared):
    rows = np.round(9 * X[:999])
    sloppy = da.from_array(rows, (300, -1)).map_blocks(lambda b: b.astype("i8"), dtype=declared)
    assert bits_of(KMeans(3).fit(sloppy)) == bits_of(KMeans(3).fit(rows))


def test_a_lost_chunk_of_labels_is_not_exported_as_skipped_rows(tmp_path):
    write_labels(KMeans.from_centers(X[:3]), X, tmp_path / "labels.zarr", distances=True)
    (tmp_path / "labels.zarr/labels/c/2").unlink()
    with pytest.raises(DataError, match="lacks the chunk c/2"):
        export_labels(tmp_path / "labels.zarr", tmp_path / "labels.csv")
