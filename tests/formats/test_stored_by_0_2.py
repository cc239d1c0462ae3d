"""What 0.2.0 stored still opens whole, and work goes on from it. Never write the samples again.

`v1-estimators` holds every estimator, metric, step and assigner as a saved model and as a pickle.
`v1-jobs` holds runs of every status and with every export, leases, and job files that together
use every key. Each `expected.json` holds what that release gave.
"""

import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import duckdb
import fsspec
import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray
import xarray as xr

from kmeans_dask import export_labels, load_model, load_state, open_points
from kmeans_pipeline.config.loader import load_job
from support import EIGHT, Run, cli, refusal, run

ESTIMATORS, JOBS = (Path(__file__).with_name(f"v1-{name}") for name in ("estimators", "jobs"))
FITTED = json.loads((ESTIMATORS / "expected.json").read_text())
EXPECTED = json.loads((JOBS / "expected.json").read_text())
DIALECT = {"separator": ";", "decimal": ",", "encoding": "windows-1252"}
DIALECT |= {"skip_rows": 1, "units_rows": 1}
FLAGS = [f"--{key.replace('_', '-')}={value}" for key, value in DIALECT.items()]


def both_forms(name):
    pickled = pickle.loads((ESTIMATORS / f"{name}.pickle").read_bytes())
    return load_model(ESTIMATORS / f"{name}.zarr"), pickled


@pytest.fixture
def jobs(tmp_path):
    return shutil.copytree(JOBS, tmp_path / "jobs")


def runs_of(folder, name):
    folders = sorted(folder.glob(f"runs/{name}/2*"))
    return [Run({"status": None, "run_dir": folder}) for folder in folders]


def statuses(job):
    return [entry["status"] for entry in json.loads(cli("runs", job, "--json").stdout)]


def exported(path):
    """The rows of a partitioned export."""
    query = "select * from {}(?, hive_partitioning = true) order by Kunde"
    return duckdb.execute(query.format(f"read_{path.suffix[1:]}"), [f"{path}/*/*"]).df()


@pytest.mark.parametrize("name", FITTED)
def test_a_saved_model_and_its_pickle_are_whole_and_can_be_stored_again(name, tmp_path):
    expected, (saved, pickled) = FITTED[name], both_forms(name)
    rows = pd.read_csv(ESTIMATORS / "table.csv") if name == "prepared" else EIGHT
    pickled.save(tmp_path / "again.zarr")
    again = load_model(tmp_path / "again.zarr"), pickle.loads(pickle.dumps(saved))
    for model in (saved, pickled, *again):
        assert model.get_params().items() >= expected["parameters"].items()
        assert model.transform(rows).tolist() == expected["transform"]
        for attribute, value in expected["attributes"].items():
            np.testing.assert_allclose(getattr(model, attribute), value, 1e-13, 1e-14)
        if name != "nystroem":
            assert model.predict(rows).tolist() == expected["predict"]
            assert [entry.inertia for entry in model.history_] == expected["history"]
    if name != "nystroem":
        assert pickled.labels_.tolist() == expected["labels"]


def test_an_unfitted_pickle_keeps_its_settings_and_fits():
    model = pickle.loads((ESTIMATORS / "unfitted.pickle").read_bytes())
    assert list(model.prepare.log) == [0]
    np.testing.assert_allclose(model.fit(EIGHT).initial_centers_, EIGHT[:3])


def test_partial_fit_goes_on_as_it_would_have():
    expected = FITTED["minibatch"]["continued"]
    for model in both_forms("minibatch"):
        assert model.partial_fit(EIGHT[2:7]).cluster_centers_.tolist() == expected["centres"]
        assert model.n_iter_ == expected["n_iter"]


@pytest.mark.parametrize("name", [name for name in FITTED if "resumed" in FITTED[name]])
def test_a_checkpoint_with_an_origin_resumes_to_the_same_result(name):
    state, expected = load_state((ESTIMATORS / f"{name}.npz").read_bytes()), FITTED[name]["resumed"]
    assert state.origin
    model = load_model(ESTIMATORS / f"{name}.zarr").fit(EIGHT, resume=state)
    assert model.labels_.tolist() == expected["labels"]
    assert model.cluster_centers_.tolist() == expected["centres"]


@pytest.mark.parametrize("name", EXPECTED["keys"])
def test_every_key_of_a_job_file_keeps_its_value(name):
    settings = [] if name == "table" else ["output.path=/data/runs"]
    job = load_job([JOBS / f"keys/{name}.yaml"], settings)
    assert job.model_dump(exclude_unset=True) == EXPECTED["keys"][name]


def test_a_job_with_runs_of_every_status_goes_on(jobs):
    job, old = jobs / "table.yaml", runs_of(jobs, "table")[0]
    ended = ["succeeded", "failed", "failed", "killed", "interrupted"]
    assert statuses(job) == [*ended, "running"]
    assert all(load_state(file.read_bytes()).origin for file in jobs.glob("runs/*/checkpoints/*"))
    new = run(job, "--force", "--set", "seed=3")
    assert statuses(job) == [*ended, "killed", "succeeded"]
    assert (new.labels.tolist(), new.centres) == tuple(EXPECTED["table"].values())
    assert new.read("metrics.json")["drift"]["changed_share"] == 0
    tables = [exported(own.folder / "labels.parquet") for own in (old, new)]
    tables[1].pop("duplicate_of_id")
    pd.testing.assert_frame_equal(*(table.drop(columns="sampled") for table in tables))
    assert len(list(jobs.glob("runs/table/input-*"))) == 1
    assert not list(jobs.glob("runs/table/checkpoints/*"))
    assert json.loads(cli("compare", old.folder, new.folder, "--json").stdout)


def test_complete_runs_can_be_promoted_and_unfinished_ones_cannot(jobs):
    first, failed_check, *unfinished = runs_of(jobs, "table")
    for job, own in (("table", failed_check), ("table", first), ("raster", None)):
        name = (own or runs_of(jobs, job)[0]).folder.name
        cli("promote", jobs / f"{job}.yaml", name)
        assert json.loads((jobs / f"runs/{job}/latest.json").read_text())["run"] == name
    for own in unfinished:
        assert "not complete" in refusal("promote", jobs / "table.yaml", own.folder, code=2)


def test_predict_takes_nodata_and_ids_from_the_manifest(jobs):
    cli("predict", jobs / "runs/table", jobs / "clients.csv", jobs / "out.csv", *FLAGS)
    table = pd.read_csv(jobs / "out.csv")
    assert table["label"].tolist() == EXPECTED["table"]["labels"]
    assert table["Kunde"].tolist() == [f"k{row}" for row in range(10)]


@pytest.mark.parametrize(("number", "name"), [(0, "labels.parquet"), (1, "labels.csv")])
def test_labels_with_nearest_and_curation_export_as_they_did(jobs, number, name):
    old = runs_of(jobs, "table")[number].folder
    names = {"columns": ["Größe", "Besuche"], "id_column": "Kunde", "carry": ["Ort"]}
    points = open_points(jobs / "clients.csv", nodata=-999, **names, **DIALECT)
    export_labels(old / "labels.zarr", jobs / name, data=points, partition_by_cluster=True)
    pd.testing.assert_frame_equal(
        exported(jobs / name).drop(columns="duplicate_of_id"), exported(old / name)
    )


def test_an_ingested_table_keeps_its_names_ids_weights_and_reference(jobs):
    old = runs_of(jobs, "table")[0]
    stored = "{path: ingested.zarr, weights: Gewicht, nodata: -999}"
    job = jobs / "stored.yaml"
    job.write_text(
        f"input: {stored}\nmodel: {{path: runs/table}}\nevaluate: {{reference: Art}}\n"
        "output: {export: csv, report: false}\n"
    )
    new = run(job)
    assert new.labels.tolist() == EXPECTED["table"]["labels"]
    assert pd.read_csv(new.folder / "labels.csv")["Kunde"][9] == "k9"
    ours, theirs = (own.read("metrics.json") for own in (new, old))
    assert (ours["inertia"], ours["scores"]["ari"]) == (theirs["inertia"], theirs["scores"]["ari"])


@pytest.mark.filterwarnings("ignore:Use `@` matmul:PendingDeprecationWarning")  # In rioxarray.
def test_models_of_geotiffs_label_them_by_path_and_through_rioxarray():
    numbered, described = JOBS / "scene.tif", JOBS / "described.tif"
    of_a_job = runs_of(JOBS, "raster")[0].folder / "model.zarr"

    def through_rioxarray(path):
        with rioxarray.open_rasterio(path) as scene:
            return open_points(scene.load(), feature_dim="band")

    for path, data in [
        (of_a_job, numbered),
        (of_a_job, through_rioxarray(numbered)),
        (JOBS / "described.zarr", described),
        (JOBS / "rioxarray.zarr", through_rioxarray(described)),
    ]:
        model = load_model(path)
        assert model.cluster_centers_.tolist() == EXPECTED["raster"]["centres"]
        assert np.asarray(model.predict(data)).tolist() == EXPECTED["raster"]["labels"]


def test_a_raster_job_goes_on_and_its_labels_export_as_they_did(jobs):
    with_tif, with_nc = (own.folder for own in runs_of(jobs, "raster"))
    new = run(jobs / "raster.yaml", "--force", "--set", "seed=3")
    assert new.labels.tolist() == EXPECTED["raster"]["labels"]
    for name in ("labels.tif", "labels.nc"):
        export_labels(with_tif / "labels.zarr", jobs / name, data=jobs / "scene.tif")
    for folder in (jobs, new.folder):
        with rasterio.open(folder / "labels.tif") as ours:
            found = ours.read().tolist(), ours.transform, ours.crs
        with rasterio.open(with_tif / "labels.tif") as theirs:
            assert found == (theirs.read().tolist(), theirs.transform, theirs.crs)
    ours, theirs = (xr.load_dataset(folder / "labels.nc") for folder in (jobs, with_nc))
    xr.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "late", "code"), [("held", -1, 75), ("held", 1, 0), ("released", -1, 0)]
)
def test_a_lease_holds_until_it_expires_or_is_released(name, late, code, monkeypatch, tmp_path):
    expires = json.loads((JOBS / "leases/held").read_text())["expires"]
    monkeypatch.setattr(
        "kmeans_pipeline.runs.lock.time", SimpleNamespace(time=lambda: expires + late)
    )
    output, store = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    store.pipe_file(f"{output}/raster/.leases/000000000000", (JOBS / "leases" / name).read_bytes())
    settings = "--set", f"output={{path: '{output}', export: none}}"
    cli("run", JOBS / "raster.yaml", *settings, code=code)
    assert store.exists(f"{output}/raster/latest.json") == (code == 0)
    store.rm(output, recursive=True)
