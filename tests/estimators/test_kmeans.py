"""KMeans as an estimator, with scikit-learn as the oracle."""

import dask
import dask.array as da
import dask.threaded
import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from kmeans_dask import (
    HierarchicalKMeans,
    KernelKMeans,
    KMeans,
    MiniBatchKMeans,
    Nystroem,
    dump_state,
    load_model,
    load_state,
    open_points,
)
from kmeans_dask.errors import DataError, MemoryLimitError, SettingError
from kmeans_dask.solvers.sampling import Draw, draw
from support import NO_CACHE, bits_of, blobs, column, store

X, _ = blobs(20_000, spread=1.5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model", [KMeans(), MiniBatchKMeans(), HierarchicalKMeans(), Nystroem(n_components=10)], ids=str
)
def test_scikit_learns_checks(model):
    reason = "A repeated row draws other random numbers than a weighted one, in scikit-learn too."
    expected = {f"check_sample_weight_equivalence_on_{x}_data": reason for x in ("dense", "sparse")}
    check_estimator(model, expected_failed_checks=expected)


@settings(max_examples=30)
@given(
    st.integers(0, 999), st.integers(1, 40), st.integers(2, 40), st.sampled_from([0, 1e-4, 1e-2])
)
def test_the_same_start_gives_scikit_learns_result(seed, d, k, tol):
    rows, _ = blobs(2000, d, spread=2, seed=seed)
    weights = np.random.default_rng(seed).random(2000) if seed % 2 else None
    options = {"init": rows[:k], "n_init": 1, "tol": tol}
    ours = KMeans(k, **options).fit(rows, sample_weight=weights)
    theirs = sklearn.cluster.KMeans(k, **options).fit(rows, sample_weight=weights)
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, rtol=0, atol=1e-9)
    np.testing.assert_allclose(ours.transform(rows), theirs.transform(rows), atol=1e-5)
    assert ours.n_iter_ == theirs.n_iter_
    assert ours.inertia_ == pytest.approx(theirs.inertia_)
    assert ours.score(rows) == pytest.approx(theirs.score(rows))


def test_weights_equal_repeated_rows():
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    weighted = KMeans(6, init=X[:6], tol=0).fit(X, sample_weight=weights)
    repeated = KMeans(6, init=X[:6], tol=0).fit(np.repeat(X, weights, axis=0))
    np.testing.assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_, atol=1e-12)


MODELS = [
    KMeans(6, n_init=2),
    KMeans(6, init="k-means||", scale="standard"),
    KMeans(6, metric="cosine", init="random"),
    KMeans(6, metric="manhattan", max_iter=5),
    KMeans(6, metric="mahalanobis"),
    MiniBatchKMeans(6, batch_size=512, init="random"),
    KernelKMeans(3, n_components=100),
    KernelKMeans(3, kernel="rbf", n_components=20),
]


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_threads_caches_resuming_and_saving_change_no_bit(model, tmp_path):
    path, states = store(tmp_path / "x.zarr", X, 1500), []
    with dask.config.set(num_workers=1):
        expected = bits_of(model.fit(path, callback=lambda s: states.append(dump_state(s))))
    with dask.config.set(num_workers=2):
        assert bits_of(model.fit(path)) == expected
    with dask.config.set({"num_workers": 3, "kmeans-dask.memory-limit": NO_CACHE}):
        assert bits_of(model.fit(path)) == expected
    for place in (0, len(states) // 2, len(states) - 1):
        later = []
        assert (
            bits_of(model.fit(path, resume=load_state(states[place]), callback=later.append))
            == expected
        )
        assert len(later) == len(states) - place - 1
    model.save(tmp_path / "model.zarr")
    loaded = load_model(tmp_path / "model.zarr")
    assert loaded.predict(X).tobytes() == expected[1]
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(loaded.cluster_centers_, model.cluster_centers_)


@pytest.mark.parametrize(
    "layout",
    [
        {"zarr_format": 2, "order": "F", "chunks": (3000, 4)},
        {"chunks": (3000, 1)},
        {"chunks": (500, 2), "shards": (4000, 4)},
    ],
)
def test_any_zarr_layout_gives_the_result_in_memory(layout, tmp_path):
    path = store(tmp_path / "x.zarr", X, **layout)
    expected = KMeans(5).fit(X).labels_
    for data in (path, zarr.open(path, mode="r"), da.from_zarr(str(path))):
        labels = KMeans(5).fit(data).labels_
        assert isinstance(labels, da.Array)
        np.testing.assert_array_equal(labels, expected)


def test_an_iteration_is_one_pass_and_results_are_lazy(tmp_path):
    path, calls = store(tmp_path / "x.zarr", X, 1000), []

    def counting(*arguments, **options):
        calls.append(1)
        return dask.threaded.get(*arguments, **options)

    with dask.config.set(scheduler=counting):
        model = KMeans(6, init=X[:6], tol=0, max_iter=7).fit(path)
        model.predict(path), model.transform(path)
    assert len(calls) == 1 + 7 + 1  # The profile, the iterations and the final inertia.


def test_standard_scaling_reports_centres_in_the_inputs_units():
    rows = np.column_stack([X * [1, 100, 1e4, 1e-3], np.full(len(X), 7)])
    scaler = StandardScaler().fit(rows)
    ours = KMeans(5, init=rows[:5], scale="standard").fit(rows)
    plain = KMeans(5, init=scaler.transform(rows[:5])).fit(scaler.transform(rows))
    np.testing.assert_array_equal(ours.labels_, plain.labels_)
    np.testing.assert_allclose(
        ours.cluster_centers_, scaler.inverse_transform(plain.cluster_centers_)
    )


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = KMeans(4).fit(frame)
    np.testing.assert_array_equal(model.predict(frame[list("dcba")]), model.labels_)
    with pytest.raises(DataError, match=r"lacks the columns \['d'\]"):
        model.predict(frame[list("abc")])


def test_row_indices_pass_two_to_the_31():
    n, side = 2**31 + 2**24, 2**24
    zeros = da.zeros((n - side, 1), dtype="u1", chunks=side)
    last = np.ones((side, 1), "f2")
    last[-1] = np.nan
    model = KMeans(2).fit(column(0, 1))
    labels = model.predict(da.concatenate([zeros, da.from_array(last, chunks=side)]))
    assert labels.shape == (n,)
    with pytest.raises(DataError, match=f"row {n - 1}, column 0"):
        labels[-1].compute()


def test_a_weighted_draw_is_unbiased():
    weights = np.random.default_rng(0).pareto(1.5, len(X))
    with open_points(X, weights=weights) as view:
        totals = [draw(view, Draw.uniform(view, 500, seed)).weights.sum() for seed in range(50)]
    assert np.mean(totals) == pytest.approx(weights.sum(), rel=0.02)


@pytest.mark.parametrize(
    ("fit", "error", "message"),
    [
        (lambda: KMeans(2).fit(column(0, np.nan, 2)), DataError, "NaN.* row 1, column 0"),
        (lambda: KMeans(2).fit(column(0, 1, np.inf)), DataError, "infinity at row 2"),
        (lambda: KMeans(4).fit(column(0, 1, 2)), DataError, "3 rows.*n_clusters=4"),
        (lambda: KMeans(2).fit(X).predict(X[:, :3]), DataError, "3 features.* 4 features"),
        (lambda: KMeans(2).fit(X, sample_weight=-X[:, 0]), DataError, "negative weight"),
        (lambda: KMeans(2).fit("absent.zarr"), DataError, "absent.zarr does not exist"),
        (lambda: KMeans(2, init=X[:3]).fit(X), SettingError, r"\(3, 4\).*\(2, 4\)"),
        (lambda: KMeans(True).fit(X), SettingError, "n_clusters"),
        (lambda: MiniBatchKMeans(metric="manhattan").fit(X), SettingError, "median"),
        (
            lambda: Nystroem(n_components=10**6).fit(np.zeros((10**6, 1))),
            MemoryLimitError,
            "1,000,000 landmarks needs about .* limit is",
        ),
    ],
)
def test_bad_input_is_named(fit, error, message):
    with pytest.raises(error, match=message):
        fit()


def test_saving_never_replaces_what_is_not_a_model(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SettingError, match="exists"):
        KMeans(2).fit(X).save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
