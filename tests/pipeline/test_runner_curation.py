"""Jobs with `curate` and `output.n_nearest`."""

import json

import duckdb
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from kmeans_dask import KernelKMeans, find_duplicates, load_model
from processes import Cluster
from support import blobs, refusal, run, store, write_job

ROWS = blobs(2000)[0].astype("f4")
ROWS[1500:] = ROWS[:500] + 1e-3
ROWS[3, 0] = np.nan
CURATE = {"duplicates": {"threshold": 0.01}, "sample": {"n_rows": 120}}


def curating(folder, data, export="parquet", **settings):
    output = {"export": export, "n_nearest": 3, "report": True}
    settings |= {"missing": "skip"}
    return write_job(folder, data, 6, input=settings, curate=CURATE, output=output)


def test_the_labels_and_the_export_hold_every_result(tmp_path):
    job = curating(tmp_path, store(tmp_path / "x.zarr", ROWS, 300))
    done = run(job)
    model, found = load_model(done.folder / "model.zarr"), xr.open_zarr(done.folder / "labels.zarr")
    table = pd.read_parquet(done.folder / "labels.parquet")
    nearest, distances = model.nearest(ROWS, 3)
    np.testing.assert_array_equal(found["nearest"], nearest)
    np.testing.assert_array_equal(np.stack(table["nearest_distance"][4:]), distances[4:])
    assert table["nearest"][3] is None
    for results in (found, table):
        np.testing.assert_array_equal(results["duplicate_of"], find_duplicates(model, ROWS, 0.01))
    sampled = table[table["sampled"]]
    assert sampled["label"].value_counts().tolist() == [20] * 6
    assert (sampled["duplicate_of"] == -1).all()
    assert done.read("metrics.json")["curation"] == {"n_duplicates": 499, "n_sampled": 120}
    assert not list(done.folder.glob(".*"))
    with Cluster(tmp_path) as cluster:
        on_cluster = f"compute.scheduler={json.dumps(cluster.address)}"
        assert run(job, "--set", "name=other", "--set", on_cluster).bytes == done.bytes


def test_a_rasters_duplicates_are_numbered_over_the_whole_grid(tmp_path):
    data = store(tmp_path / "x.zarr", ROWS.reshape(40, 50, 4), chunks=(15, 20, 4))
    done = run(curating(tmp_path, data, "csv"))
    table = duckdb.read_csv(str(done.folder / "labels.csv")).df()
    assert table["duplicate_of"][1504:].tolist() == list(range(4, 500))


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("model={branching: 2}", "needs algorithm: hierarchical"),
        ("model={algorithm: hierarchical, size_max: 9}", "needs algorithm: balanced"),
        ("model={algorithm: hierarchical, init: previous}", "finds its own initial"),
        ("model={algorithm: balanced, size_min: 9, size_max: 8}", "above size_max"),
        ("features={nystroem: {}}", "Remove curate.duplicates"),
        ("output.n_nearest=7", "only 6 clusters"),
    ],
)
def test_keys_that_cannot_hold_are_refused_when_the_job_is_read(setting, reason, tmp_path):
    job = write_job(tmp_path, "absent.zarr", 6, curate=CURATE)
    assert reason in refusal("run", job, "--set", setting, code=2)


def test_an_export_with_ids_gives_the_row_numbers_that_duplicates_name(tmp_path):
    pd.DataFrame({"row": [7, 0, 3], "x": [1.5, 9.5, 1.5]}).to_csv(tmp_path / "x.csv", index=False)
    sections = {"input": {"id_column": "row"}, "output": {"export": "csv"}}
    done = run(write_job(tmp_path, "x.csv", curate={"duplicates": {"threshold": 0}}, **sections))
    table = pd.read_csv(done.folder / "labels.csv")
    assert table[["id", "row", "duplicate_of"]].values.tolist() == [
        [7, 0, -1],
        [0, 1, -1],
        [3, 2, 0],
    ]
    assert "Duplicates: 1." in (done.folder / "run.log").read_text()


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("output.n_nearest=3", "only 2 clusters"), ("curate.duplicates.threshold=0", "kernel")],
)
def test_a_dry_run_refuses_what_a_saved_model_cannot_give(setting, reason, tmp_path):
    KernelKMeans(2, n_components=30).fit(ROWS[4:300]).save(tmp_path / "model.zarr")
    data = store(tmp_path / "x.zarr", ROWS[4:300])
    job = write_job(tmp_path, data, None, model={"path": "model.zarr"})
    assert reason in refusal("run", job, "--set", setting, "--dry-run", code=2)
