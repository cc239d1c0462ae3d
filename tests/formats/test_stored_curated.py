"""The stored forms that came with 0.3.0. Never write the samples again.

`v1-curated` holds a run with every kind of curation, a run on raster tiles, and job files that
together use every new key.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr

from kmeans_dask import export_labels, label_maps, load_model, open_points
from kmeans_pipeline.config.loader import load_job
from support import Run, cli, run


@pytest.fixture
def jobs(tmp_path):
    return shutil.copytree(Path(__file__).with_name("v1-curated"), tmp_path / "jobs")


def stored_run(jobs, name):
    [folder] = jobs.glob(f"runs/{name}/2*")
    return Run({"status": None, "run_dir": folder})


def test_a_curated_run_opens_and_its_model_gives_the_same_results(jobs):
    old = stored_run(jobs, "table")
    assert old.read("metrics.json")["curation"]["n_excluded"] == 2
    centres = pd.read_parquet(old.folder / "centers.parquet").set_index("label")
    np.testing.assert_array_equal(centres, load_model(old.folder).cluster_centers_)
    saved = jobs / "saved.yaml"
    job = load_job(jobs / "table.yaml").model_dump(exclude_defaults=True)
    saved.write_text(json.dumps(job | {"model": {"path": str(old.folder)}}, default=str))
    new = run(saved)
    ours, theirs = (
        xr.load_dataset(own.folder / "labels.zarr", engine="zarr") for own in (new, old)
    )
    assert {"excluded", "duplicate_of", "sampled"} < set(theirs)
    xr.testing.assert_equal(ours, theirs)
    for name, read in {"kept.parquet": pd.read_parquet, "labels.csv": pd.read_csv}.items():
        pd.testing.assert_frame_equal(read(new.folder / name), read(old.folder / name))
    cli("compare", old.folder, new.folder)
    cli("promote", jobs / "table.yaml", old.folder.name)


def test_the_labels_of_tiles_open_and_export_as_they_did(jobs):
    old = stored_run(jobs, "tiles")
    assert label_maps(old.folder / "labels.zarr").titles == ["east", "west"]
    tiles = open_points(jobs / "tiles", select={"y": [4099960, 4100000]})
    export_labels(old.folder / "labels.zarr", jobs / "labels.tif", data=tiles)
    new = run(jobs / "tiles.yaml", "--force")
    for name in ("east.tif", "west.tif"):
        found = []
        for folder in (old.folder, new.folder, jobs):
            with rasterio.open(folder / "labels.tif" / name) as file:
                found.append((file.read().tolist(), file.transform, file.crs))
        assert found[0] == found[1] == found[2]


def test_a_job_with_a_table_version_and_a_cluster_loads(jobs):
    job = load_job(jobs / "cluster.yaml")
    assert (job.input.version, job.compute.cluster.options["cores"]) == (12, 16)
