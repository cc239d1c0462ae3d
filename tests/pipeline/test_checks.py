"""A check on drift is measured, or it fails. Only a first run passes without a figure."""

import numpy as np
import pandas as pd
import pytest

from kmeans_dask import KernelKMeans, KMeans, Nystroem, match_clusters, measure_drift
from servers import Served
from support import NO_CACHE, blobs, cli, column, refusal, run, store, write_job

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
    assert "share_drift could not be measured, because the earlier" in done.summary["error"]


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
    said = refusal("run", job, code=4)
    assert "The centre of cluster 0 has moved, most of all along x0. " in said
    assert "The check drift allows at most 0.1, and measured 0.99" in said


@pytest.mark.parametrize(
    ("previous", "code", "words", "count"),
    [
        ("latest", 4, "has other features", 3),
        ("none", 4, "has other features", 3),
        ("runs/job", 3, "was fitted on other features", 1),  # A named model is refused outright.
    ],
)
def test_a_previous_run_with_other_features_fails(previous, code, words, count, tmp_path):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", X), evaluate=checks("changed_share"))
    run(job)
    store(tmp_path / "x.zarr", X[:, :2])
    job = write_job(tmp_path, "x.zarr", model={"previous": previous}, evaluate=checks(*DRIFTS))
    assert refusal("run", job, code=code).count(words) == count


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


GROUPS = np.array([[10, 2, 5], [20, 19, 25], [30, 2, 25], [40, 19, 5], [50, 2, 15]])


def night(seed, centres=GROUPS, n=1000):
    """Row i is in group i modulo 5."""
    return centres[np.arange(n) % 5] + np.random.default_rng(seed).normal(0, 0.5, (n, 3))


def shops(n, strays=()):
    """Five groups in two regions. The first rows are in the regions of `strays`."""
    table = pd.DataFrame(night(0, n=n)[:, :2], columns=["spend", "visits"])
    regions = np.where(np.arange(n) % 5 % 2, "east", "west").astype(object)
    regions[: len(strays)] = strays
    return table.assign(region=regions)


@pytest.mark.parametrize("scale", ["none", "standard"])
def test_a_category_of_one_row_comes_and_goes_without_drift(scale, tmp_path):
    features = {"one_hot": ["region"], "scale": scale}
    job = write_job(tmp_path, "t.parquet", 5, features=features, evaluate=checks(*DRIFTS))
    saved = {"path": "runs/job", "n_clusters": None}
    labelling = write_job(tmp_path, "t.parquet", name="l", model=saved, evaluate=checks(*DRIFTS))
    shops(30_000).to_parquet(tmp_path / "t.parquet")
    run(job)
    for strays in (["abroad"], []):
        shops(30_000, strays).to_parquet(tmp_path / "t.parquet")
        assert all(value < 0.1 for value, _ in outcomes(run(labelling)).values())
        assert all(value < 0.1 for value, _ in outcomes(run(job)).values())


def test_a_column_that_varies_in_one_row_has_hardly_drifted():
    before = np.column_stack([blobs(30_000, 2, 3)[0], np.zeros(30_000)])
    now = before.copy()
    now[0, 2] = 1
    old = KMeans(3).fit(before)
    assert measure_drift(old, now)["largest_move"] < 0.1
    assert match_clusters(KMeans(3).fit(now), old, now)["largest_move"] < 0.1


def test_a_check_without_a_value_gives_its_reason(tmp_path):
    rows = np.hstack([column(0, 1, 10, 11), np.zeros((4, 1))])
    names = "drift", "silhouette", "calinski_harabasz", "davies_bouldin"
    today = rows + np.array([0, 5])
    job = labelling_job(tmp_path, KMeans(1).fit(rows), today, evaluate=checks(*names))
    error = refusal("run", job, code=4)
    assert error.count("could not be measured, because") == 4
    assert "x1 has changed" in error


@pytest.mark.parametrize(
    ("factor", "shift"), [([100, 1, 1], 0), ([0.01, 1, 1], 0), (1, [25, 0, 0]), ([1.8, 1, 1e3], 32)]
)
@pytest.mark.parametrize(
    "settings",
    [
        {"scale": "standard"},
        {"scale": "robust"},
        {"metric": "mahalanobis"},
        {"scale": "standard", "metric": "cosine"},
    ],
    ids=str,
)
def test_groups_keep_their_numbers_in_other_units_and_the_drift_shows(settings, factor, shift):
    before, now = night(0), night(1) * factor + shift
    old = KMeans(5, init=before[:5], **settings).fit(before)
    new = KMeans(5, init=now[[3, 0, 4, 2, 1]], **settings).fit(now)
    drift = match_clusters(new, old, now)
    np.testing.assert_array_equal(new.labels_, old.labels_)
    assert drift["largest_move"] > 0.5 and drift["changed_share"] > 0.2


def test_robust_scaling_finds_the_units_despite_outliers():
    before, now = night(0), night(1) * [100, 1, 1]
    now[-1, 0] = 1e6
    old = KMeans(5, init=before[:5], scale="robust").fit(before)
    new = KMeans(6, init=now[[-1, 3, 0, 4, 2, 1]], scale="robust").fit(now)
    match_clusters(new, old, now)
    assert new.labels_[:5].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(20))
def test_groups_that_stay_keep_their_numbers_as_others_come_and_go(seed):
    rng = np.random.default_rng(seed)
    centres = rng.uniform(0, 60, (7, 3))
    centres[5:] *= rng.choice([1, 3])
    before = night(0, centres[:5])
    now = night(1, centres[[0, 1, 2, 5, 6]] + rng.normal(0, seed % 3, (5, 3)))
    now = np.vstack([now, now[4::5]])  # One of the new groups is the largest.
    old = KMeans(5, init=before[:5], scale="standard").fit(before)
    new = KMeans(5, init=now[4::-1], scale="standard").fit(now)
    match_clusters(new, old, now)
    assert new.labels_[:3].tolist() == [0, 1, 2]


@pytest.mark.parametrize("init", ["auto", "previous"])
def test_a_night_in_other_units_keeps_the_numbers_and_fails_the_checks(init, tmp_path):
    names = "drift", "changed_share", "feature_drift"
    features = {"scale": "standard", "one_hot": ["shop"]}
    sections = {"features": features, "model": {"init": init}, "evaluate": checks(*names)}
    job, runs = write_job(tmp_path, "t.parquet", 5, **sections), []
    for unit, code in ((1, 0), (100, 4)):
        table = pd.DataFrame(night(unit) * [unit, 1, 1], columns=list("abc"))
        table.insert(0, "shop", np.where(np.arange(1000) % 5 % 2, "odd", "even"))
        table.to_parquet(tmp_path / "t.parquet")
        runs.append(run(job, code=code))
    np.testing.assert_array_equal(runs[1].labels, runs[0].labels)
    assert not any(passed for _, passed in outcomes(runs[1]).values())
    assert "most of all along a" in runs[1].summary["error"]


@pytest.mark.parametrize(
    ("metric", "distance"),
    [("euclidean", "mean squared distance"), ("manhattan", "mean distance")],
)
def test_a_failed_check_says_what_happened_in_the_users_units(metric, distance, tmp_path):
    table = pd.DataFrame({"revenue": [10_000.0, 20_000, 90_000, 100_000]})
    KMeans(2, init=[[0], [1e5]], metric=metric).fit(table).save(tmp_path / "model.zarr")
    (100 * table).reindex(range(5)).to_parquet(tmp_path / "t.parquet")
    limits = checks(*DRIFTS, "feature_drift", "inertia_ratio", "skipped_share")
    limits["checks"] |= {"n_rows": {"min": 1000}, "smallest_cluster": {"min": 1}}
    sections = {"model": {"path": "model.zarr"}, "input": {"missing": "skip"}, "evaluate": limits}
    said = refusal("run", write_job(tmp_path, "t.parquet", None, **sections), code=4)
    for sentence in (
        "The mean of revenue has gone from 55,000 to 5,500,000, which is 100 times what it was.",
        "The check feature_drift allows at most 0.1, and measured 135.",
        f"The {distance} to the centres is ",
        "50% of all rows. The check share_drift",
        "The run skipped 1 of 5 rows. The check skipped_share allows at most 0.1,",
        "The input has 5 rows. The check n_rows needs at least 1,000, and measured 5.",
        "Cluster 0 is the smallest, with 0 of the rows.",
    ):
        assert sentence in said


def test_the_summary_counts_labelled_and_skipped_rows_apart(tmp_path):
    data = store(tmp_path / "x.zarr", column(0, 1, 10, 11, np.nan))
    job = write_job(tmp_path, data, input={"missing": "skip"})
    outcome = "put 4 rows into 2 clusters. It skipped 1 other row. The inertia is 1."
    assert f" and {outcome}" in cli("run", job).stdout
    job = write_job(
        tmp_path, data, None, "l", input={"missing": "skip"}, model={"path": "runs/job"}
    )
    assert f"The saved model {outcome}" in cli("run", job).stdout
