"""Fitted attributes are views of one model, which can be made, edited, saved and pickled."""

import copy
import gc
import pickle
import pickletools
import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.base import clone

from kmeans_dask import (
    KernelKMeans,
    KMeans,
    Listener,
    MiniBatchKMeans,
    Nystroem,
    evaluate,
    export_labels,
    load_model,
    match_clusters,
    open_points,
    write_labels,
)
from kmeans_dask.errors import DataWarning, FormatError, SettingError
from support import bits_of, blobs, column

X, _ = blobs(600)
CLUSTERERS = [
    KMeans(5),
    KMeans(5, scale="standard", metric="manhattan"),
    KMeans(5, metric="cosine"),
    KMeans(5, metric="mahalanobis"),
    MiniBatchKMeans(5),
    KernelKMeans(5, kernel="rbf", n_components=20),
]


@pytest.mark.parametrize(
    ("metric", "theirs"), [("euclidean",) * 2, ("cosine",) * 2, ("manhattan", "cityblock")]
)
def test_a_model_from_centres_predicts_scores_and_saves(metric, theirs, tmp_path):
    KMeans.from_centers(X[:7], metric=metric).save(tmp_path / "model.zarr")
    distances = cdist(X, X[:7], theirs)
    for model in (KMeans.from_centers(X[:7], metric), load_model(tmp_path / "model.zarr")):
        assert (model.n_clusters, model.n_features_in_, model.n_iter_) == (7, 4, 0)
        np.testing.assert_array_equal(model.predict(X), distances.argmin(axis=1))
        np.testing.assert_allclose(model.transform(X), distances, atol=1e-12)
        assert evaluate(model, X)["inertia"] == -model.score(X)


def test_centres_from_a_frame_name_the_features_and_can_number_a_new_fit():
    frame = pd.DataFrame(X, columns=list("abcd"))
    centres = KMeans(5, random_state=1).fit(X).cluster_centers_
    given, fitted = (
        KMeans.from_centers(pd.DataFrame(centres, columns=list("abcd"))),
        KMeans(5).fit(frame),
    )
    match_clusters(fitted, given, frame)
    np.testing.assert_array_equal(given.predict(frame[list("dcba")]), fitted.labels_)
    learner = MiniBatchKMeans.from_centers(centres).partial_fit(X)
    np.testing.assert_allclose(learner.cluster_centers_, centres)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: KMeans.from_centers(X[:3], "mahalanobis"), "learnt from data"),
        (lambda: KMeans.from_centers([[0, 0]], "cosine"), "all zeros"),
        (lambda: KMeans.from_centers([1, 2]), r"shape \(2,\)"),
        (lambda: KMeans.from_centers([[np.nan]]), "NaN"),
        (lambda: setattr(KMeans(2).fit(X), "cluster_centers_", X[:2, :3]), r"\(any, 4\)"),
    ],
)
def test_centres_that_make_no_model_are_refused(make, message):
    with pytest.raises(SettingError, match=message):
        make()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("estimator", CLUSTERERS, ids=str)
def test_assigned_centres_are_honoured(estimator, in_place, tmp_path):
    model, order = clone(estimator).fit(X), [3, 0, 4, 1, 2]
    distances, score = model.transform(X), model.score(X)
    if in_place:
        model.cluster_centers_[:] = model.cluster_centers_[order]
    else:
        model.cluster_centers_ = model.cluster_centers_[order]
    model.save(tmp_path / "model.zarr")
    for edited in (model, load_model(tmp_path / "model.zarr"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(edited.transform(X), distances[:, order])
        np.testing.assert_array_equal(edited.predict(X), distances[:, order].argmin(axis=1))
        assert edited.score(X) == score
    model.cluster_centers_ = model.cluster_centers_[:2]
    model.save(tmp_path / "model.zarr")
    fewer = load_model(tmp_path / "model.zarr")
    np.testing.assert_array_equal(fewer.transform(X), distances[:, order[:2]])
    assert fewer.score(X) == model.score(X) < score
    assert bits_of(model.fit(X)) == bits_of(clone(estimator).fit(X))


def test_assigned_centres_are_in_the_inputs_units():
    model = KMeans(2, scale="standard").fit(column(0, 100, 1000, 1100))
    model.cluster_centers_ = [[0], [100]]
    assert model.predict(column(49, 51)).tolist() == [0, 1]


def test_a_setting_changed_after_the_fit_does_not_change_the_saved_model(tmp_path):
    model = KMeans(5).fit(X).set_params(metric="manhattan")
    model.save(tmp_path / "model.zarr")
    np.testing.assert_array_equal(
        load_model(tmp_path / "model.zarr").transform(X), model.transform(X)
    )


@pytest.mark.parametrize("estimator", [*CLUSTERERS, Nystroem(n_components=9)], ids=str)
def test_a_pickle_names_no_private_module_and_carries_no_graph(estimator):
    rows = np.tile(X, (20, 1))
    model = clone(estimator).fit(da.from_array(rows, chunks=5000))
    pickled = pickle.dumps(model)
    words = {word for _, word, _ in pickletools.genops(pickled) if isinstance(word, str)}
    assert {word for word in words if "dask" in word} == {"kmeans_dask"}
    assert len(pickled) < rows.nbytes / 10
    restored = pickle.loads(pickled)
    assert restored.get_params() == model.get_params()
    np.testing.assert_array_equal(restored.transform(X), model.transform(X))
    assert not hasattr(restored, "labels_")
    assert hasattr(copy.deepcopy(model), "labels_") == hasattr(model, "labels_")


class Mine(KMeans):
    pass


def test_a_pickle_keeps_labels_in_memory_a_subclass_and_its_version():
    model = Mine(5).fit(X)
    model.note = "mine"
    restored = pickle.loads(pickle.dumps(model))
    assert (type(restored), restored.note, bits_of(restored)) == (Mine, "mine", bits_of(model))
    assert pickle.loads(pickle.dumps(KMeans(3))).n_clusters == 3
    with pytest.raises(FormatError, match="version 2"):
        KMeans().__setstate__(model.__getstate__() | {"format": 2})


def test_a_table_opens_like_any_other_input(tmp_path):
    table = pd.DataFrame(X, columns=list("abcd")).assign(
        w=np.abs(X[:, 0]), who=[f"r{i}" for i in range(600)]
    )
    table.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    table[list("dcba")].to_csv(tmp_path / "plain.csv", index=False)
    points = open_points(tmp_path / "t.csv", decimal=",", weights="w", id_column="who")
    model = KMeans(5).fit(points)
    assert bits_of(model) == bits_of(KMeans(5).fit(X, sample_weight=table["w"]))
    np.testing.assert_array_equal(model.predict(tmp_path / "plain.csv"), model.labels_)
    assert list(KMeans(5).fit(tmp_path / "plain.csv").feature_names_in_) == list("dcba")
    write_labels(model, points, tmp_path / "labels.zarr", distances=True)
    export_labels(tmp_path / "labels.zarr", tmp_path / "out.csv", data=points)
    assert pd.read_csv(tmp_path / "out.csv")["who"].tolist() == table["who"].tolist()

    converted = Path(points.source.copy.location)
    labels = model.labels_
    del points, model
    gc.collect()
    assert len(labels.compute()) == 600
    del labels
    gc.collect()
    assert not converted.parent.exists()


def test_a_listener_hears_what_would_be_a_warning(tmp_path):
    class Notes(Listener):
        heard = ()

        def notice(self, message):
            self.heard += (message,)

        warning = notice

    (tmp_path / "t.csv").write_text("x\n1.5\n1.5\n1.5\n")
    with warnings.catch_warnings(action="error"):
        KMeans(2).fit(open_points(tmp_path / "t.csv", listener=(notes := Notes())))
    assert [message.split()[0] for message in notes.heard] == ["Features:", "Only"]
    with pytest.warns(DataWarning, match="Only 1") as caught:
        KMeans(2).fit(tmp_path / "t.csv")
    assert caught[0].filename == __file__
