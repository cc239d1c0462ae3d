"""Rasters, cubes and embeddings as other tools write them."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from kmeans_dask import KMeans, load_model, open_points
from kmeans_dask.errors import DataError, DataWarning, SettingError
from support import CountingStore, blobs, cli, column, refusal, run, store, write_job

pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr V3|Zarr format 3)")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("settings", [{}, {"columns": ["height"]}])
def test_nodata_gets_minus_one_and_coordinates_stay(version, settings, tmp_path):
    values = np.array([[0, 1, np.nan], [10, 11, np.nan]])
    scene = xr.Dataset({"height": (("y", "x"), values)}, {"y": [5.5, 4.5], "x": [1, 2, 3]})
    encoding = {"height": {"_FillValue": -9999.0}}
    scene.to_zarr(tmp_path / "x.zarr", zarr_format=version, encoding=encoding)
    done = run(write_job(tmp_path, tmp_path / "x.zarr", input=settings))
    labels = xr.open_zarr(done.folder / "labels.zarr")["labels"]
    assert sorted(done.centres) == [[0.5], [10.5]]
    assert labels.values.tolist() in ([[0, 0, -1], [1, 1, -1]], [[1, 1, -1], [0, 0, -1]])
    xr.testing.assert_identical(labels.coords.to_dataset(), scene.coords.to_dataset())


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("layout", ["band first", "band inside", "variables"])
def test_a_packed_cube_gives_the_result_of_decoding_it_first(version, layout, tmp_path):
    values = blobs(2 * 30 * 20, 3)[0].reshape(2, 30, 20, 3)
    values[0, :7, :5], values[1, 9, 9, 1] = np.nan, np.nan
    coordinates = {
        "time": np.array(["2024-01-01", "2024-02-01"], "M8[ns]"),
        "band": ["red", "green", "blue"],
        "y": np.arange(30.0),
        "latitude": (("y", "x"), np.random.default_rng(0).random((30, 20))),
        "crs": ((), 0, {"spatial_ref": "EPSG:4326"}),
    }
    cube = xr.DataArray(values, coordinates, ("time", "y", "x", "band"))
    if layout == "variables":
        scene, settings = cube.to_dataset("band"), {"columns": coordinates["band"]}
    else:
        order = ("band", ...) if layout == "band first" else ("time", "band", ...)
        scene, settings = cube.transpose(*order).to_dataset(name="v"), {"feature_dim": "band"}
    for variable in scene.values():
        variable.attrs["grid_mapping"] = "crs"
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 3.0, "_FillValue": -32768}
    path, encoding = tmp_path / "x.zarr", dict.fromkeys(scene, packing)
    scene.chunk(time=1, y=8, x=7).to_zarr(path, zarr_format=version, encoding=encoding)

    done = run(write_job(tmp_path, path, 5, input=settings | {"chunk_rows": 100}))
    decoded = xr.open_zarr(path)
    decoded = (
        decoded[coordinates["band"]].to_dataarray("band") if "columns" in settings else decoded.v
    )
    expected = KMeans(5, missing="skip").fit(decoded.transpose(..., "band").values.reshape(-1, 3))
    labels = xr.open_zarr(done.folder / "labels.zarr")["labels"]
    np.testing.assert_array_equal(labels, expected.labels_.reshape(2, 30, 20))
    assert done.centres == expected.cluster_centers_.tolist()
    assert done.read("metrics.json")["feature_names"] == coordinates["band"]
    assert done.read("metrics.json")["n_skipped"] == 36
    assert (labels.dims, labels.attrs["grid_mapping"]) == (("time", "y", "x"), "crs")
    xr.testing.assert_identical(
        labels.coords.to_dataset(), cube.coords.to_dataset().drop_vars("band")
    )

    (tmp_path / "first.yaml").write_text(cli("init", path).stdout)
    if layout != "band first":
        assert run(tmp_path / "first.yaml").read("metrics.json")["n_features"] == 3


def test_an_absent_chunk_is_never_a_cluster_at_zero(tmp_path):
    path = store(tmp_path / "x.zarr", column(*range(101, 109)), 2)
    (path / "c/2/0").unlink()
    job = write_job(tmp_path, path)
    said = refusal("run", job, code=3)
    assert "c/2/0" in said
    assert "absent_chunks: fill" in said
    assert [0] in run(job, "--set", "input.absent_chunks=fill").centres
    with pytest.warns(DataWarning, match="c/2/0"):
        KMeans(2).fit(open_points(path, absent_chunks="warn"))


def test_a_corrupt_chunk_is_named(tmp_path):
    path = store(tmp_path / "x.zarr", column(*range(101, 109)), 2)
    (path / "c/1/0").write_bytes(b"rubbish")
    assert "chunk c/1/0" in refusal("run", write_job(tmp_path, path), code=3)


def test_embeddings_in_every_container(tmp_path):
    rows = blobs(500, 8)[0].astype("f2")
    cells = zarr.create_group(tmp_path / "cells.zarr")
    cells.create_array("obsm/X_pca", data=rows)
    cells.create_array("obsm/X_umap", data=rows[:, :2])
    for part in ("data", "indices", "indptr"):
        cells.create_array(f"X/{part}", data=np.arange(1, 5))
    np.save(tmp_path / "x.npy", np.asfortranarray(rows))
    shutil.make_archive(tmp_path / "content", "zip", tmp_path / "cells.zarr")
    shutil.make_archive(tmp_path / "folder", "zip", tmp_path, "cells.zarr")
    expected = KMeans(5).fit_predict(rows)
    for name in ("cells.zarr", "content.zip", "folder.zip", "x.npy", "cells.zarr/obsm/X_pca"):
        (tmp_path / "job.yaml").write_text(cli("init", tmp_path / name).stdout)
        flags = ["--set", "model={n_clusters: 5, previous: none}", "--set", "output.report=false"]
        np.testing.assert_array_equal(run(tmp_path / "job.yaml", *flags).labels, expected)
    job = write_job(tmp_path, tmp_path / "cells.zarr")
    assert "obsm/X_pca (500, 8), obsm/X_umap (500, 2)" in refusal("run", job, code=3)
    assert "is a sparse matrix" in refusal("run", job, "--set", "input.array=X", code=3)


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_a_nodata_attribute_masks_and_numbered_bands_match_by_number(dtype, tmp_path):
    values = np.array([[[0, 1, -9999], [50, 51, 0]], [[90, 91, -9999], [7, 8, 90]]], dtype)
    scene = xr.DataArray(values, {"band": [1, 2]}, ("band", "y", "x"), "v", {"nodata": -9999})
    scene.to_zarr(tmp_path / "x.zarr", zarr_format=2)
    scene[::-1].to_zarr(tmp_path / "turned.zarr", zarr_format=2)
    done = run(write_job(tmp_path, "x.zarr", model={"init": [[0, 90], [50, 7]]}))
    assert done.labels.tolist() == [[0, 0, -1], [1, 1, 0]]
    model = load_model(done.folder / "model.zarr")
    np.testing.assert_array_equal(model.predict(tmp_path / "turned.zarr"), done.labels)
    assert model.predict(scene[::-1, 1].T).tolist() == [1, 1, 0]
    np.testing.assert_array_equal(model.predict(scene), done.labels)


@pytest.mark.parametrize(("version", "kind"), [(2, "M8[ns]"), (3, "M8[ns]"), (3, "m8[ns]")])
def test_times_as_ids_are_exported_as_times(version, kind, tmp_path):
    times = (np.array([480_000, 480_006, 480_012, 480_030]) * 3600 * 10**9).astype(kind)
    series = xr.Dataset({"v": (("time", "sensor"), column(0, 1, 10, 11))}, {"time": times})
    series.to_zarr(tmp_path / "x.zarr", zarr_format=version)
    settings = {"input": {"id_column": "time"}, "output": {"export": "parquet"}}
    done = run(write_job(tmp_path, "x.zarr", **settings))
    exported = pd.read_parquet(done.folder / "labels.parquet")["time"]
    assert exported.dtype.kind == times.dtype.kind
    np.testing.assert_array_equal(exported, times)


def test_settings_with_no_meaning_for_a_store_are_refused(tmp_path):
    cube = (("time", "y", "x"), np.ones((2, 3, 4)))
    xr.Dataset({"a": cube, "b": cube}).to_zarr(tmp_path / "x.zarr")
    np.save(tmp_path / "x.npy", column(1, 2))
    with pytest.raises(SettingError, match="feature_dim"):
        open_points(tmp_path / "x.zarr", columns=["a", "b"], feature_dim="time")
    with pytest.warns(DataWarning, match="stacked along"):
        assert (
            open_points(tmp_path / "x.zarr", columns=["a", "b"], feature_dim="band").n_features == 2
        )
    with pytest.raises(DataError, match="no array 'name'"):
        open_points(tmp_path / "x.zarr", array="a", id_column="name")
    for setting in ("array", "id_column"):
        with pytest.raises(ValueError, match=setting):
            open_points(tmp_path / "x.npy", **{setting: "a"})


def test_init_takes_anndatas_x_and_lists_the_others(tmp_path):
    cells, rows = zarr.create_group(tmp_path / "x.zarr"), blobs(30, 8)[0]
    for name, values in {"X": rows, "obsm/X_pca": rows[:, :3], "obsp/d": rows @ rows.T}.items():
        cells.create_array(name, data=values)
    job = cli("init", tmp_path / "x.zarr").stdout
    comments = " ".join(line[2:] for line in job.splitlines() if line.startswith("#"))
    assert "array: X\n" in job
    assert "obsm/X_pca (30, 3), obsp/d (30, 30)" in comments


@pytest.mark.parametrize("mask", ["SCL", "zones", "as a band"])
def test_init_leaves_out_a_class_mask_and_says_so(mask, tmp_path):
    rng = np.random.default_rng(0)
    bands = {name: rng.integers(9000, size=(20, 20), dtype="u2") for name in ("red", "nir")}
    bands[mask] = rng.integers(12, size=(20, 20), dtype="u2")
    scene = xr.Dataset({name: (("y", "x"), values) for name, values in bands.items()})
    (scene.to_dataarray("band", "v") if mask == "as a band" else scene).to_zarr(tmp_path / "x.zarr")
    job = cli("init", tmp_path / "x.zarr").stdout
    assert "400 rows of 2 features" in job
    assert "class mask" in job
    assert mask not in job[job.index("\ninput:") :]


@pytest.mark.parametrize(
    "layout",
    [{"chunks": (1, 8, 8)}, {"chunks": (80, 8, 8)}, {"chunks": (4, 8, 8), "shards": (40, 16, 8)}],
)
def test_only_the_wanted_bands_are_read(layout):
    values, keys = np.random.default_rng(0).random((80, 16, 16), "f4"), CountingStore(column(0), 1)
    keys.clear()
    group = zarr.create_group(keys)
    group.create_array("band", data=np.arange(100, 180), dimension_names=["band"])
    group.create_array("v", data=values, dimension_names=["band", "y", "x"], **layout)
    keys.fetched.clear()
    points = open_points(group, array="v", columns=["179", "100", "141"], chunk_rows=256)
    found = KMeans(3).fit(points).cluster_centers_
    expected = KMeans(3).fit(values[[79, 0, 41]].reshape(3, -1).T).cluster_centers_
    np.testing.assert_array_equal(found, expected)
    depth = layout["chunks"][0]
    if depth == 1:
        assert {key.split("/")[2] for key in keys.fetched if "v/c/" in key} == {"0", "41", "79"}
    assert points.source.bytes_read_per_row == 4 * min(80, 3 * depth)
    assert points.block_sizes == (((16,), (16,)) if depth == 1 else ((8, 8), (8, 8)))


def test_a_chunks_overhang_counts_as_read(tmp_path):
    points = open_points(store(tmp_path / "x.zarr", np.ones((10, 3)), chunks=(1000, 4)))
    assert points.source.bytes_read_per_row == 1000 * 4 * 8 / 10


def test_the_memory_of_a_selected_map_includes_the_cells_that_are_left_out(tmp_path):
    values = np.full((6, 4, 5), np.nan)
    values[:, 0, 0] = range(6)
    cube = xr.Dataset({"v": (("time", "y", "x"), values)}, {"x": [10, 20, 30, 40, 50]})
    cube.to_zarr(tmp_path / "x.zarr", consolidated=False)
    points = open_points(tmp_path / "x.zarr", feature_dim=["y", "x"], select={"x": [10, 40]})
    assert points.source.n_features == 1
    assert points.source.bytes_read_per_row >= 4 * 4 * values.itemsize
