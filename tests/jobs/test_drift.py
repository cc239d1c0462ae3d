"""A check on drift is measured, or it fails. Only a first run passes without a figure."""

import numpy as np
import pytest

from kmeans_dask import KernelKMeans, KMeans, Nystroem
from servers import Served
from support import NO_CACHE, blobs, column, refusal, run, store, write_job

DRIFTS = ("drift", "share_drift", "changed_share")
X, _ = blobs(1200, 3, 3)


def checks(*names, most=0.1):
    return {"checks": {name: {"max": most} for name in names}}


def outcomes(done):
    return {c["name"]: (c["value"], c["passed"]) for c in done.read("metrics.json")["checks"]}


def labelling_job(folder, saved, rows, **sections):
    saved.save(folder / "model.zarr")
    data = store(folder / "x.zarr", rows)
    sections = {"evaluate": checks(*DRIFTS), "model": {"path": "model.zarr"}} | sections
    return write_job(folder, data, None, **sections)


@pytest.mark.parametrize(
    "model",
    [
        KMeans(3),
        KMeans(3, scale="standard", metric="cosine"),
        KMeans(3, metric="manhattan"),
        KMeans(3, metric="mahalanobis"),
        KernelKMeans(3, n_components=200, scale="standard"),
        KernelKMeans(3, kernel="rbf", n_components=200),
    ],
    ids=str,
)
def test_a_saved_model_is_compared_with_its_own_fit(model, tmp_path):
    rows = np.column_stack([X, np.full(len(X), 0.1)])
    job = labelling_job(tmp_path, model.fit(rows), rows)
    most = 0.1 if isinstance(model, KernelKMeans) else 0.01
    assert all(value < most for value, _ in outcomes(run(job)).values())
    store(tmp_path / "x.zarr", rows + np.array([100, 100, 100, 0]))
    assert all(value > 0.1 for value, _ in outcomes(run(job, code=4)).values())


def test_the_figures_are_those_worked_out_by_hand(tmp_path):
    model, today = KMeans(2, init=[[0], [9]]).fit(column(0, 1, 10, 11)), column(0, 6, 20, 22)
    done = run(labelling_job(tmp_path, model, today, output={"report": True}), code=4)
    drift = done.read("metrics.json")["drift"]
    assert [(c["moved"], c["share_change"]) for c in drift["clusters"]] == [
        (0.5, -0.25),
        (5.5, 0.25),
    ]
    assert drift["largest_move"] == pytest.approx(5.5 / today.std())
    assert drift["changed_share"] == 0.25
    assert "since the model's fit" in (done.folder / "report.html").read_text()


def test_a_feature_that_is_stuck_at_another_value_has_drifted(tmp_path):
    job = labelling_job(tmp_path, KMeans(2).fit(column(0, 1, 10, 11)), column(4, 4, 4))
    assert outcomes(run(job, code=4))["drift"] == (pytest.approx(0.7), False)


@pytest.mark.parametrize("key", ["path", "previous"])
def test_a_model_from_centres_has_no_shares_to_compare(key, tmp_path):
    model = {key: "model.zarr", "n_clusters": 2 if key == "previous" else None}
    given, rows = KMeans.from_centers([[0.5], [10.5]]), column(0, 1, 10, 11)
    sections = {"model": model, "evaluate": checks(*DRIFTS, most=1), "output": {"report": True}}
    done = run(labelling_job(tmp_path, given, rows, **sections), code=4)
    assert (outcomes(done)["drift"], outcomes(done)["share_drift"]) == ((0, True), (None, False))
    assert "share_drift is undefined, since the model" in done.summary["error"]


@pytest.mark.parametrize("key", ["path", "previous"])
def test_a_saved_transformer_is_refused(key, tmp_path):
    model = {key: "model.zarr", "n_clusters": 2 if key == "previous" else None}
    job = labelling_job(tmp_path, Nystroem(n_components=5).fit(X), X, model=model)
    assert "no clusters" in refusal("run", job, code=2)


def test_clusters_that_are_numbered_afresh_are_still_checked(tmp_path):
    data = store(tmp_path / "x.zarr", column(0, 1, 10, 11))
    model = {"previous": "none", "init": [[0], [10]]}
    job = write_job(tmp_path, data, model=model, evaluate=checks("drift"))
    assert outcomes(run(job)) == {"drift": (None, True)}
    swapped = run(job, "--set", "model.init=[[10], [0]]")
    assert (outcomes(swapped), swapped.centres) == ({"drift": (0, True)}, [[10.5], [0.5]])
    store(data, column(0, 1, 20, 21))
    assert "drift is 0.99" in refusal("run", job, code=4)


@pytest.mark.parametrize("previous", ["latest", "none", "runs/job"])
def test_a_previous_run_with_other_features_fails_the_check(previous, tmp_path):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", X), evaluate=checks("changed_share"))
    run(job)
    store(tmp_path / "x.zarr", X[:, :2])
    job = write_job(tmp_path, "x.zarr", model={"previous": previous}, evaluate=checks(*DRIFTS))
    assert refusal("run", job, code=4).count("has other features") == 3


def test_measuring_costs_no_read_and_the_job_decides_about_missing_values(tmp_path):
    rows, reads = blobs(12_000)[0], []
    KMeans(5, scale="standard", missing="skip").fit(rows).save(tmp_path / "model.zarr")
    store(tmp_path / "x.zarr", rows, 3000)
    sections = {
        "model": {"path": "model.zarr"},
        "compute": {"memory_limit": NO_CACHE, "spill": "none"},
    }
    with Served(tmp_path) as server:
        for names in ((), DRIFTS):
            server.gets.clear()
            job = write_job(
                tmp_path, f"{server.url}/x.zarr", None, evaluate=checks(*names), **sections
            )
            run(job)
            reads.append(server.gets["/x.zarr/c/3/0"])
    assert reads[0] == reads[1] <= 3
    rows[7] = np.nan
    job = write_job(tmp_path, store(tmp_path / "x.zarr", rows), None, **sections)
    assert "row 7" in refusal("run", job, code=3)
    assert run(job, "--set", "input.missing=skip").labels[7] == -1
    words = "predict", tmp_path / "model.zarr", tmp_path / "x.zarr", tmp_path / "out.zarr"
    assert "row 7" in refusal(*words, "--missing", "error", code=3)
