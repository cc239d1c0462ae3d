"""A fit gives the same bits anywhere, and a state goes on only in the fit that it came from."""

import dataclasses

import dask
import numpy as np
import pytest
from sklearn.base import clone

from kmeans_dask import (
    HierarchicalKMeans,
    KernelKMeans,
    KMeans,
    MiniBatchKMeans,
    dump_state,
    load_state,
    open_points,
)
from kmeans_dask.errors import FormatError, SettingError
from support import bits_of, blobs

X = blobs(1500, spread=1.5)[0].astype("f4").astype(float)
PLAIN = KMeans(5, init="random", tol=0)
BATCHES = MiniBatchKMeans(5, init="random", batch_size=64)
KERNEL = KernelKMeans(5, kernel="rbf", n_components=20, init="random")


def states_of(model, rows=X):
    saved = []
    model.fit(rows, callback=lambda state: saved.append(load_state(dump_state(state))))
    return saved


def changed(model, **settings):
    return clone(model).set_params(**settings)


@pytest.mark.parametrize(
    ("model", "other", "message"),
    [
        (PLAIN, changed(PLAIN, n_clusters=4), "n_clusters=5, and this one has n_clusters=4"),
        (PLAIN, changed(PLAIN, metric="manhattan"), "metric=euclidean"),
        (PLAIN, changed(PLAIN, metric="cosine"), "metric=euclidean"),
        (PLAIN, changed(PLAIN, metric="mahalanobis"), "another scale, metric"),
        (PLAIN, changed(PLAIN, scale="standard"), "another scale"),
        (PLAIN, changed(PLAIN, random_state=1), "random_state=0"),
        (PLAIN, changed(PLAIN, max_iter=1), "past max_iter=1"),
        (KMeans(5, init=X[:5]), KMeans(5, init=X[1:6]), "another init"),
        (PLAIN, BATCHES, "batch_size=None"),
        (KERNEL, changed(KERNEL, gamma=3), "or kernel"),
    ],
)
def test_a_state_of_other_settings_is_refused(model, other, message):
    with pytest.raises(FormatError, match=message):
        other.fit(X, resume=states_of(model)[2])


@pytest.mark.parametrize(
    "other",
    [
        X[:, :3],
        X[:-1],
        X + 1e-6 * (np.arange(len(X)) == 700)[:, None],
        np.column_stack([X[::-1, 0], X[:, 1:]]),
        open_points(X, weights=np.arange(len(X))),
    ],
    ids=["narrower", "shorter", "one row", "one column reversed", "weighted"],
)
@pytest.mark.parametrize("model", [PLAIN, changed(PLAIN, scale="standard")], ids=str)
def test_a_state_of_other_data_is_refused(model, other):
    with pytest.raises(FormatError, match=r"other data|n_features=4"):
        model.fit(other, resume=states_of(model)[1])


def test_chunks_and_the_rows_type_make_no_other_data():
    state, expected = states_of(PLAIN)[1], bits_of(PLAIN)
    assert bits_of(PLAIN.fit(open_points(X.astype("f4"), chunk_rows=97), resume=state)) == expected


def test_a_state_without_an_origin_must_have_the_right_shape():
    state, expected = dataclasses.replace(states_of(PLAIN)[1], origin=None), bits_of(PLAIN)
    assert bits_of(PLAIN.fit(X, resume=state)) == expected
    for model, rows in ((KMeans(6), X), (PLAIN, X[:, :2]), (KERNEL, X)):
        with pytest.raises(FormatError, match=r"shape \(5, 4\)"):
            model.fit(rows, resume=state)


@pytest.mark.parametrize("place", [-2, -1])
@pytest.mark.parametrize(
    ("model", "limit"),
    [(PLAIN, {"max_iter": 2}), (PLAIN, {"tol": 0.1}), (BATCHES, {"max_iter": 1})],
)
def test_a_fit_goes_on_under_an_eased_limit(model, limit, place):
    short = changed(model, **limit)
    state, expected = states_of(short)[place], bits_of(model.fit(X))
    assert bits_of(short) != expected
    assert bits_of(model.fit(X, resume=state)) == expected


@pytest.mark.parametrize("seed", [None, np.random.default_rng(0)])
@pytest.mark.parametrize("model", [BATCHES, KERNEL], ids=str)
def test_a_fit_goes_on_with_the_seed_that_it_drew(model, seed):
    model = changed(model, random_state=seed, n_init=2)
    state, expected = states_of(model)[0], bits_of(model)
    assert bits_of(model.fit(X, resume=state)) == expected


def test_bytes_are_no_state():
    with pytest.raises(SettingError, match="load_state"):
        PLAIN.fit(X, resume=dump_state(states_of(PLAIN)[0]))


NOISE = np.random.default_rng(0).normal(size=(5000, 3))


@pytest.mark.parametrize(
    "model",
    [
        KMeans(40, min_improvement=1e-7, tol=0),
        KMeans(30, min_improvement=1e-5, metric="cosine", n_init=2),
        KMeans(6, init="random", n_init=2, sample_size=400, min_improvement=0.01),
        HierarchicalKMeans(60, n_probe=1, sample_size=0.5),
        HierarchicalKMeans(400, n_probe=1, branching=30, min_improvement=0.01),
    ],
    ids=["momentum", "cosine", "sample", "tree on a sample", "tree"],
)
def test_a_fit_resumes_from_every_state_to_the_same_bytes(model):
    saved, rows = [], NOISE[:3000]
    expected = bits_of(model.fit(rows, callback=lambda state: saved.append(dump_state(state))))
    assert len(saved) > 2
    has_momentum = any(load_state(state).current.lookahead is not None for state in saved)
    assert has_momentum == (getattr(model, "init", "auto") == "auto")
    for place, state in enumerate(map(load_state, saved)):
        later = []
        assert bits_of(model.fit(rows, resume=state, callback=later.append)) == expected
        arrays = (s.current.to_arrays() for s in later)
        np.testing.assert_equal(
            list(arrays), [load_state(s).current.to_arrays() for s in saved[place + 1 :]]
        )


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (KMeans(5, min_improvement=1e-4), NOISE),
        (KMeans(40, metric="cosine"), NOISE[:700].astype("f4")),
        (KMeans(7, sample_size=300), (40 * NOISE + 128).clip(0, 255).astype("u1")),
        (KMeans(3, metric="manhattan", max_iter=3), NOISE[:700]),
    ],
    ids=["momentum", "cosine", "sample", "manhattan"],
)
def test_a_search_gives_the_same_bits_on_both_backends_and_in_any_chunks(model, rows):
    expected = bits_of(model.fit(rows))
    with dask.config.set({"kmeans-dask.device": "numpy"}):
        assert bits_of(model.fit(open_points(rows, chunk_rows=333))) == expected


@pytest.mark.parametrize("k", [20, 600])
def test_a_search_gives_the_same_bits_on_any_number_of_threads(k):
    rows, found = np.random.default_rng(0).integers(3, size=(10_000, 140), dtype="u1"), set()
    for threads in (1, 3):
        with dask.config.set(num_workers=threads):
            found.add(bits_of(KMeans(k).fit(open_points(rows, chunk_rows=1000 * threads))))
    assert len(found) == 1
