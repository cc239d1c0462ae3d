"""Checks of the input, promotions, retention and the metrics file, over many nights."""

import json
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kmeans_dask import KMeans, Prepare, load_model
from kmeans_pipeline.runs.files import Folder
from kmeans_pipeline.runs.lock import locked
from processes import Command
from support import ROOT, Run, cli, column, customers, refusal, run, store, write_job

CENTRES = np.array([[20, 2], [60, 9], [110, 4]])
INPUT_CHECKS = {
    "n_rows": {"min": 1000},
    "row_change": {"max": 0.2},
    "feature_drift": {"max": 1},
    "inertia_ratio": {"max": 1.5},
}


def write_day(folder, day, unit=1):
    rng = np.random.default_rng(day)
    rows = CENTRES[np.arange(150) % 3] + rng.normal(size=(150, 2)) * [4, 0.5]
    (folder / "days").mkdir(exist_ok=True)
    table = pd.DataFrame(rows * [unit, 1], columns=["spend", "visits"])
    table.to_parquet(folder / f"days/{day}.parquet")


def exposed(path):
    inverted_lists = text_string_to_metric_families(path.read_text())
    samples = (sample for family in inverted_lists for sample in family.samples)
    return {
        " ".join(
            [
                s.name.removeprefix("kmeans_dask_"),
                *(v for k, v in s.labels.items() if k != "job_name"),
            ]
        ): s.value
        for s in samples
    }


def listing(job):
    return json.loads(cli("runs", job, "--json").stdout)


def published(job):
    [entry] = [entry for entry in listing(job) if entry["latest"]]
    return Run(entry)


def failed_checks(done):
    return {check["name"] for check in done.read("metrics.json")["checks"] if not check["passed"]}


def test_thirty_nights(tmp_path):
    for day in range(-12, 0):
        write_day(tmp_path, 100 + day)
    job = write_job(
        tmp_path,
        "days",
        3,
        features={"scale": "standard"},
        evaluate={"checks": INPUT_CHECKS},
        output={"keep_last": 3, "metrics_file": "job.prom"},
    )
    days, good = tmp_path / "days", []
    for night in range(30):
        seed = "--set", f"seed={night}"  # On its own, each seed would number the clusters anew.
        if night != 25:
            write_day(tmp_path, 100 + night, unit=100 if night in (12, 13, 14, 15) else 1)
        if night == 16:
            for day in range(112, 116):
                write_day(tmp_path, day)
        if night == 6:
            days.rename(tmp_path / "aside")
            write_day(tmp_path, 106)
            done = run(job, *seed, code=4)
            assert {"n_rows", "row_change"} <= failed_checks(done)
            assert "has 150 rows, and the published run had 2,700" in done.summary["error"]
            shutil.copytree(tmp_path / "aside", days, dirs_exist_ok=True)
        elif night == 9:
            (days / "109.parquet").write_bytes(b"PAR1")
            assert "109.parquet" in refusal("run", job, *seed, code=3)
            write_day(tmp_path, 109)
        elif night in (12, 13, 14, 15):
            done = run(job, *seed, code=4)
            assert "feature_drift" in failed_checks(done) and "of spend" in done.summary["error"]
            assert all(earlier.folder.exists() for earlier in good[-3:])
        elif night == 19:
            command = Command(job, *seed).until("Stage: fit")
            command.process.kill()
            command.end(-signal.SIGKILL)
        elif night == 21:
            with locked(Folder(str(tmp_path / "runs/job")), 1):
                assert "Another run" in refusal("run", job, *seed, code=75)
                assert "Another run" in refusal("promote", job, good[-2].folder, code=75)
        elif night == 25:
            cli("promote", job, good[-3].folder.name)
            good.append(good[-3])
            promoted_inertia = good[-1].summary["inertia"]
            assert run(job, "--set", "seed=24").status == "skipped"
        else:
            if night == 16:
                seed += "--set", "evaluate.checks.row_change.max=0.3"
            good.append(done := run(job, *seed))
            if night == 0:
                numbers = done.labels[:3].tolist()
                cli("pin", job, done.folder.name)
            if night == 26:
                assert load_model(done.folder / "previous.zarr").inertia_ == promoted_inertia
        assert published(job).folder == good[-1].folder
        assert published(job).labels.reshape(-1, 3).tolist() == [numbers] * (
            good[-1].summary["n_rows"] // 3
        )
        if night != 19:
            figures = exposed(tmp_path / "job.prom")
            code = {6: 4, 9: 3, 12: 4, 13: 4, 14: 4, 15: 4, 21: 75}.get(night, 0)
            assert (figures["exit_code"], figures["status failed"]) == (code, bool(code))
            assert figures["status skipped"] == (night == 25)
            assert figures["last_success_timestamp_seconds"] > 1e9
            assert figures.get("check_passed feature_drift") == {3: None, 75: None}.get(
                code, not 12 <= night <= 15
            )
    statuses = [entry["status"] for entry in listing(job)]
    assert statuses == ["succeeded", "failed", "failed", "killed", *["succeeded"] * 3]
    assert (figures["rows"], figures["score silhouette"] > 0.7) == (41 * 150, True)
    cli("unpin", job, good[0].folder.name)
    run(job, "--force")
    assert not good[0].folder.exists()


def test_a_failed_check_can_be_accepted_but_a_broken_run_cannot(tmp_path):
    data = store(tmp_path / "x.zarr", column(0, 1, 10, 11))
    job = write_job(tmp_path, data, evaluate={"checks": {"row_change": {"max": 0.1}}})
    first = run(job)
    store(data, column(0, 1, 10, 11, 12, np.nan))
    broken = run(job, code=3)
    assert "not complete" in refusal("promote", job, broken.folder.name, code=2)
    assert "has no run" in refusal("promote", job, "../elsewhere", code=2)
    store(data, column(0, 1, 10, 11, 12, 13))
    grown = run(job, code=4)
    assert first.folder.name in cli("promote", job, grown.folder).stdout
    assert grown.read("manifest.json")["promotions"][0]["replaced"] == first.folder.name
    assert (run(job).status, published(job).folder) == ("skipped", grown.folder)

    third = run(job, "--set", "model.n_clusters=3")
    found = json.loads(cli("compare", first.folder, tmp_path / "runs/job", "--json").stdout)
    assert (found["settings"], found["data"]["n_rows"]) == ({"model.n_clusters": [2, 3]}, [4, 6])
    assert found["clusters"]["2"][0] is None and "silhouette" in found["scores"]
    assert "n_rows: 4 -> 6" in cli("compare", first.folder, third.folder).stdout
    assert cli("compare", third.folder, third.folder).stdout.count("the same") == 5
    assert "is not a run" in refusal("compare", tmp_path, third.folder, code=2)


def test_a_failed_check_whose_manifest_lists_no_files_can_be_accepted(tmp_path):
    """Release 0.1.0 wrote such manifests."""
    data = store(tmp_path / "x.zarr", column(0, 1, 10, 11))
    job = write_job(tmp_path, data, evaluate={"checks": {"n_rows": {"min": 9}}})
    whole, damaged = run(job, code=4), run(job, code=4)
    for done in (whole, damaged):
        manifest = done.read("manifest.json")
        del manifest["files"], manifest["sizes"]
        (done.folder / "manifest.json").write_text(json.dumps(manifest))
    shutil.rmtree(damaged.folder / "labels.zarr")
    assert "not complete" in refusal("promote", job, damaged.folder, code=2)
    cli("promote", job, whole.folder)
    assert published(job).folder == whole.folder


def test_a_rollback_in_two_steps_is_not_undone(tmp_path):
    job, made = write_job(tmp_path, "x.zarr"), []
    for last in (11, 12, 13):
        store(tmp_path / "x.zarr", column(0, 1, 10, last))
        made.append(run(job))
    for earlier in (made[1], made[0]):
        cli("promote", job, earlier.folder)
    assert (run(job).status, published(job).folder) == ("skipped", made[0].folder)


def test_a_weighted_model_of_the_first_release_costs_what_it_did(tmp_path):
    old = shutil.copytree(ROOT / "tests/formats/v1/table", tmp_path / "old")
    before = max(old.glob("runs/job/2*"))
    saved = {"path": str(before), "n_clusters": None}
    done = run(write_job(old, "clients.csv", name="new", model=saved, input={"weights": "weight"}))
    assert done.read("metrics.json")["input_drift"]["inertia_ratio"] == pytest.approx(1)
    assert "incremental" not in cli("compare", before, done.folder).stdout


def test_a_job_that_only_labels_and_predict_measure_against_the_fit(tmp_path):
    table = customers(600, gaps=0)
    model = KMeans(3, prepare=Prepare(one_hot=["region"]), scale="standard").fit(table)
    model.save(tmp_path / "m.zarr")
    saved = {"path": "m.zarr", "n_clusters": None}
    job = write_job(tmp_path, "t.csv", model=saved, evaluate={"checks": INPUT_CHECKS})

    def predict(rows):
        rows.to_csv(tmp_path / "t.csv", index=False)
        return cli("predict", tmp_path / "m.zarr", tmp_path / "t.csv", tmp_path / "out.zarr").stderr

    assert "Warning" not in predict(table[:2]) + predict(customers(1000, 1, gaps=0))
    run(job)
    new = customers(1000, 1, gaps=0)
    new = new.assign(age=12 * new.age, region=new.region.mask(new.index < 50, "abroad"))
    said = predict(new)
    assert (
        "mean of age has gone" in said and "inertia_ratio is" in said and "5% of the rows" in said
    )
    done = run(job, code=4)
    assert failed_checks(done) == {"feature_drift", "inertia_ratio"}
    drift = done.read("metrics.json")["input_drift"]
    wanted = (new.age.mean() - table.age.mean()) / table.age.std(ddof=0)
    assert drift["feature_drift"] == pytest.approx(wanted)
    assert drift["inertia_ratio"] == pytest.approx(
        -model.score(new) / 1000 / (model.inertia_ / 600)
    )


def test_a_model_of_the_first_release_never_passes_what_it_cannot_measure(tmp_path):
    [model] = (ROOT / "tests/formats/v1").glob("runs/*/2*/model.zarr")
    checks = {"checks": {"feature_drift": {"max": 99}, "inertia_ratio": {"max": 1.001}}}
    saved, skip = {"path": str(model), "n_clusters": None}, {"missing": "skip"}
    data = ROOT / "tests/formats/v1/points.csv"
    done = run(write_job(tmp_path, data, model=saved, evaluate=checks, input=skip), code=4)
    assert failed_checks(done) == {"feature_drift"}
    assert "0.1.0" in done.summary["error"]


def test_a_column_that_was_constant_fails_once_it_changes(tmp_path):
    rows = np.hstack([column(0, 1, 10, 11), np.full((4, 1), 0.1)])
    checks = {"checks": {"feature_drift": {"max": 9}}}
    job = write_job(tmp_path, data := store(tmp_path / "x.zarr", rows), evaluate=checks)
    run(job)
    store(data, rows[:3])
    run(job)
    store(data, rows * [1, 2])
    assert "x1 has changed, and did not vary" in refusal("run", job, code=4)


def test_the_metrics_file_replaces_nothing_else_and_takes_any_name(tmp_path):
    data, output = store(tmp_path / "x.zarr", column(0, 1, 9)), {"metrics_file": "notes.txt"}
    job = write_job(tmp_path, data, output=output)
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert "holds something else" in refusal("run", job, code=2)
    assert notes.read_text() == "mine"
    notes.unlink()
    for _ in range(2):
        run(job, "--set", """name='a "b" é'""")
    [family, *_] = text_string_to_metric_families(notes.read_text())
    assert family.samples[0].labels["job_name"] == 'a "b" é'
    said = refusal("run", job, "--set", f"output.metrics_file={notes}/x.prom", code=1)
    assert "The run succeeded, but" in said


def test_keep_last_removes_every_kind_of_export(tmp_path):
    cli("generate", "raster", tmp_path / "r.zarr", "--rows", 400)
    job = write_job(tmp_path, "r.zarr", output={"keep_last": 1})
    for export in ("geotiff", "netcdf", "none"):
        last = run(job, "--set", f"output.export={export}")
    assert list(tmp_path.glob("runs/job/2*")) == [last.folder]
