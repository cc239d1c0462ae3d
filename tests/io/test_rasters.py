"""`select`, and inputs of several rasters or cubes, against xarray and rasterio."""

import re

import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.shutil
import rioxarray
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from file_samples import GRID, raster
from kmeans_dask import KMeans, label_maps, open_points
from kmeans_dask.errors import (
    AmbiguousInputError,
    DataError,
    DataWarning,
    EmptyInputError,
    SettingError,
)
from support import bits_of, blobs, cli, run, store, write_job

SCENE = blobs(40 * 60, d=3, k=4)[0].T.reshape(3, 40, 60).astype(np.float32)
DAYS = pd.date_range("2020-12-28", periods=12, freq="12h")


def cube(y_step=-1, x_step=1):
    values = np.random.default_rng(0).normal(size=(2, 12, 9, 11)).astype(np.float32)
    axes = {"time": DAYS, "lat": np.arange(9.0)[::y_step], "lon": np.arange(11)[::x_step] * 10}
    dims = ("time", "lat", "lon")
    return xr.Dataset({"u": (dims, values[0]), "v": (dims, values[1])}, axes)


def ranges(values):
    return st.lists(st.sampled_from(values), min_size=2, max_size=2)


@settings(max_examples=20)
@given(
    select=st.fixed_dictionaries(
        {"lat": ranges([-3, 0, 2.5, 4, 5, 8])},
        optional={
            "lon": ranges([0, 15, 50, 99.5, 200]),
            "time": ranges(["2020-12-29", "2020-12-31", "2021-01-01T06:00", "2021-02"]),
        },
    ),
    steps=st.tuples(st.sampled_from([1, -1]), st.sampled_from([1, -1])),
    chunks=st.tuples(st.integers(1, 12), st.integers(2, 9), st.integers(3, 11)),
    kind=st.sampled_from(["zarr", "nc", "days"]),
    keys=st.sampled_from(
        [
            {"columns": ["u", "v"]},
            {"array": "u", "feature_dim": "time"},
            {"array": "u", "feature_dim": ["lat", "lon"]},
        ]
    ),
)
def test_select_gives_the_result_of_a_copy_that_xarray_cut(
    tmp_path_factory, select, steps, chunks, kind, keys
):
    folder, whole = tmp_path_factory.mktemp("select"), cube(*steps)
    path = folder / f"whole.{kind}"
    if kind == "zarr":
        whole.chunk(dict(zip(whole["u"].dims, chunks, strict=True))).to_zarr(
            path, consolidated=False
        )
    elif kind == "nc":
        whole.to_netcdf(path)
    else:  # Each file gets its own units of time, and the names do not sort by time.
        path.mkdir()
        for start in range(0, 12, 5):
            whole.isel(time=slice(start, start + 5)).to_netcdf(path / f"{20 - start}.nc")
    step_of = {"time": 1, "lat": steps[0], "lon": steps[1]}
    part = whole.sel({dim: slice(*sorted(ends)[:: step_of[dim]]) for dim, ends in select.items()})
    if not part["u"].size:
        with pytest.raises(EmptyInputError, match="lies within"):
            open_points(path, select=select, **keys)
        return
    part.to_zarr(folder / "part.zarr", consolidated=False)
    k = min(3, *part.sizes.values())
    ours = run(write_job(folder, path, k, input=keys | {"select": select}))
    theirs = run(write_job(folder, "part.zarr", k, "copy", input=keys))
    models = ({f: b for f, b in r.bytes.items() if "model.zarr" in f.parts} for r in (ours, theirs))
    assert next(models) == next(models)
    labels = (xr.open_zarr(done.folder / "labels.zarr")["labels"] for done in (ours, theirs))
    xr.testing.assert_equal(*labels)
    from_object = KMeans(k).fit(open_points(whole, select=select, **keys))
    np.testing.assert_array_equal(from_object.labels_, ours.labels)


def test_select_reads_only_the_chunks_inside_and_cuts_weights_and_ids(tmp_path):
    whole = cube().assign(
        w=lambda data: abs(data["v"]), cell=lambda data: data["v"].astype(str).astype(object)
    )
    whole.to_zarr(tmp_path / "x.zarr", consolidated=False, encoding={"u": {"chunks": (4, 3, 11)}})
    for chunk in (tmp_path / "x.zarr/u/c").glob("*/*/*"):
        if chunk.parts[-3:-1] != ("1", "2"):
            chunk.write_bytes(b"damaged")
    select = {"time": ["2020-12-30", "2020-12-31"], "lat": [None, 1]}
    keys = {"columns": ["u"], "weights": "w", "id_column": "cell", "select": select}
    done = run(write_job(tmp_path, "x.zarr", input=keys, output={"export": "csv"}))
    part = whole.sel(time=slice(*select["time"]), lat=slice(1, None))
    expected = KMeans(2).fit(
        part["u"].values.reshape(-1, 1), sample_weight=part["w"].values.ravel()
    )
    found = pd.read_csv(done.folder / "labels.csv", dtype={"cell": str})
    assert list(found["label"]) == list(expected.labels_)
    assert list(found["cell"]) == list(part["cell"].values.ravel())


def test_select_follows_other_calendars_and_the_precision_of_a_coordinate(tmp_path):
    days = xr.date_range("2000-02-25", periods=12, calendar="360_day", use_cftime=True)
    whole = cube().assign_coords(time=days, lat=np.float32(np.arange(9) / 10))
    whole.to_netcdf(tmp_path / "x.nc")
    select = {"time": ["2000-02-30", "2000-03"], "lat": [0.1, 0.3]}
    assert open_points(tmp_path / "x.nc", columns=["u"], select=select).shape == (7, 3, 11)


@pytest.mark.parametrize(
    ("select", "error", "message"),
    [
        ({"tme": [0, 1]}, SettingError, "Did you mean 'time'"),
        ({"time": ["soon", "2021"]}, SettingError, "no range of 'time'"),
        ({"lon": ["west", 5]}, SettingError, "no range of 'lon'"),
        ({"lon": 5}, SettingError, r"\[first, last\]"),
        ({"lat": [0, 3]}, DataError, "not sorted"),
    ],
)
def test_a_wrong_selection_is_explained(select, error, message):
    with pytest.raises(error, match=message):
        open_points(cube().roll(lat=2, roll_coords=True), select=select)


def test_select_is_never_ignored(tmp_path):
    for data in (np.ones((3, 2)), store(tmp_path / "x.zarr", np.ones((3, 2)))):
        with pytest.raises(SettingError, match="select"):
            open_points(data, select={"x": [0, 1]})


def write_tiles(folder, scene=SCENE, **options):
    """Four tiles of unequal sizes. Returns each one's part of the scene, by its name."""
    parts = {}
    for i, rows in enumerate((slice(0, 25), slice(25, 40))):
        for j, columns in enumerate((slice(0, 33), slice(33, 60))):
            (folder / f"row{i}").mkdir(parents=True, exist_ok=True)
            transform = GRID["transform"] @ rasterio.Affine.translation(columns.start, rows.start)
            parts[name := f"row{i}/{j}.tif"] = rows, columns
            raster(folder / name, scene[:, rows, columns], transform=transform, **options)
    return parts


def grid_of(path):
    with rasterio.open(path) as file:
        return file.crs, file.transform, file.shape


def band_of(path):
    with rasterio.open(path) as file:
        return file.read(1, masked=True).astype(int).filled(-1)


@pytest.mark.parametrize("n_bands", [1, 3])
@pytest.mark.parametrize("compute", [{}, {"scheduler": "local", "workers": 2}])
def test_tiles_give_the_whole_rasters_model_and_a_label_file_each(tmp_path, n_bands, compute):
    scene = SCENE[:n_bands].copy()
    scene[:, :3, 30:36] = -999
    parts = write_tiles(
        tmp_path / "tiles", scene, nodata=-999, tiled=True, blockxsize=16, blockysize=16
    )
    with rasterio.open(tmp_path / "tiles/row1/1.tif", "r+") as file:
        file.crs = "EPSG:3857"
    start = scene[:, 9, :4].T.tolist()
    sections = {"model": {"init": start}, "output": {"export": "geotiff", "report": True}}
    done = run(
        write_job(tmp_path, "tiles", 4, input={"chunk_rows": 100}, compute=compute, **sections)
    )
    whole = KMeans(4, init=start).fit(raster(tmp_path / "whole.tif", scene, nodata=-999))
    np.testing.assert_array_equal(done.centres, whole.cluster_centers_)
    cli("predict", done.folder, tmp_path / "tiles", tmp_path / "again.tif")
    maps = label_maps(done.folder / "labels.zarr")
    for (name, part), shown in zip(parts.items(), maps.labels, strict=True):
        expected = np.asarray(whole.labels_)[part]
        np.testing.assert_array_equal(shown[: len(expected), : expected.shape[1]], expected)
        for folder in (done.folder / "labels.tif", tmp_path / "again.tif"):
            assert grid_of(folder / name) == grid_of(tmp_path / "tiles" / name)
            np.testing.assert_array_equal(band_of(folder / name), expected)
    assert xr.open_zarr(done.folder / "labels.zarr").sizes["tile"] == 4
    for cluster in done.read("metrics.json")["clusters"]:
        [(name, y, x)] = re.findall(r"(.+), cell \((\d+), (\d+)\)", cluster["nearest_ids"][0])
        assert band_of(done.folder / "labels.tif" / name)[int(y), int(x)] == cluster["cluster"]


@pytest.mark.parametrize("data", ["whole.tif", "tiles"])
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")  # From rioxarray.
def test_select_cuts_a_raster_or_its_tiles_and_the_export_keeps_their_place(tmp_path, data):
    write_tiles(tmp_path / "tiles")
    select = {"x": [500_500, 501_500], "y": [4_099_500, 4_099_900]}
    job = write_job(tmp_path, data, input={"select": select}, output={"export": "geotiff"})
    with rioxarray.open_rasterio(raster(tmp_path / "whole.tif", SCENE)) as whole:
        part = whole.sel(x=slice(*select["x"]), y=slice(*select["y"][::-1])).load()
    model = KMeans.from_centers((done := run(job)).centres)
    files = sorted(path for path in done.folder.rglob("*.tif") if path.is_file())
    pieces = [rioxarray.open_rasterio(path).load() for path in files]
    found = xr.concat(pieces, "x").isel(band=0)
    assert len(files) == (2 if data == "tiles" else 1)
    np.testing.assert_allclose([*found["x"], *found["y"]], [*part["x"], *part["y"]], 0, 1e-6)
    np.testing.assert_array_equal(found.values.ravel(), model.predict(part.values.reshape(3, -1).T))


def test_files_of_one_grid_with_several_bands_are_dates(tmp_path):
    for name, scene in (("b_20200601.tif", SCENE), ("a_20200715.tif", -SCENE)):
        raster(tmp_path / name, scene)
    points = open_points(tmp_path)
    expected = KMeans(3).fit(np.stack([SCENE, -SCENE]).transpose(0, 2, 3, 1).reshape(-1, 3))
    assert (points.shape, bits_of(KMeans(3).fit(points))) == ((2, 40, 60), bits_of(expected))
    assert open_points(tmp_path, select={"time": ["2020-07", "2020-12"]}).shape == (1, 40, 60)
    assert open_points(tmp_path, files_are="tiles").shape == (4800,)
    with pytest.raises(DataError, match="has 3 bands"):
        open_points(tmp_path, files_are="bands")


def test_bands_on_other_grids_are_not_taken_for_tiles(tmp_path):
    raster(tmp_path / "B02.tif", SCENE[:1])
    raster(tmp_path / "B03.tif", SCENE[1:2])
    assert open_points(tmp_path).shape == (40, 60)
    assert open_points(tmp_path, files_are="dates").shape == (2, 40, 60)
    coarse = GRID["transform"] @ rasterio.Affine.scale(2)
    raster(tmp_path / "B11.tif", SCENE[2:, ::2, ::2], transform=coarse)
    with pytest.raises(AmbiguousInputError, match="files_are: tiles"):
        open_points(tmp_path)
    assert open_points(tmp_path, columns=["B03", "B02"]).feature_names == ("B03", "B02")


def test_a_bad_cell_is_located_in_its_tile(tmp_path):
    scene = SCENE.copy()
    scene[1, 30, 2] = np.inf
    write_tiles(tmp_path, scene)
    with pytest.raises(DataError, match=r"row1/0\.tif, cell \(5, 2\), column '2'"):
        KMeans(2).fit(tmp_path)


def test_a_vrt_opens_and_changes_with_its_sources(tmp_path):
    source = raster(tmp_path / "scene.tif", SCENE)
    rasterio.shutil.copy(source, vrt := tmp_path / "scene.vrt", driver="VRT")
    job = write_job(tmp_path, vrt, 4)
    inertia = KMeans(4).fit(tmp_path).inertia_  # In a folder, the VRT is a side file.
    assert run(job).summary["inertia"] == inertia
    assert run(job).status == "skipped"
    raster(source, 2 * SCENE)
    assert run(job).status == "succeeded"
    text = vrt.read_text()
    for other in ("gone.tif", "/vsizip/scene.zip/scene.tif", "scene.vrt"):
        vrt.write_text(text.replace("scene.tif", other))
        with pytest.raises(DataError, match="must be another file"):
            open_points(vrt)


def test_netcdf_files_join_along_time(tmp_path):
    whole = cube()
    for i in range(12):  # Each file has one map, and a time without a dimension.
        whole.isel(time=i).to_netcdf(tmp_path / f"{i}.nc")
    keys = {"array": "u", "feature_dim": ["lat", "lon"], "id_column": "time"}
    done = run(write_job(tmp_path, "*.nc", input=keys, output={"export": "parquet"}))
    found = pd.read_parquet(done.folder / "labels.parquet")
    assert list(found["time"]) == list(DAYS)
    assert list(found["label"]) == list(KMeans(2).fit_predict(whole["u"].values.reshape(12, -1)))
    faults = {"count twice": whole.isel(time=3), "other values of 'lat'": cube(1).isel(time=3)}
    for message, extra in faults.items():
        extra.to_netcdf(tmp_path / "extra.nc")
        with pytest.raises(DataError, match=message):
            open_points(f"{tmp_path}/*.nc", **keys)


def test_a_list_of_zarr_stores_is_one_input(tmp_path):
    rows = blobs()[0]
    paths = [store(tmp_path / "b.zarr", rows[:1100], 500), store(tmp_path / "a.zarr", rows[1100:])]
    job = write_job(tmp_path, "", 5, input={"path": ["b.zarr", "a.zarr"]})
    assert list(run(job).labels) == list(KMeans(5).fit_predict(rows))
    assert run(job).status == "skipped"
    zarr.open(paths[1])[0] = 0
    assert run(job).status == "succeeded"
    np.save(tmp_path / "c.npy", rows)
    with pytest.raises(DataError, match="one format"):
        open_points([*paths, tmp_path / "c.npy"])


def test_joined_files_keep_their_coordinates_and_must_agree(tmp_path):
    def write(name, stations, level=850, units="K"):
        values = ("station", np.float64(stations), {"units": units})
        xr.Dataset({"u": values, "v": values}, {"station": stations, "level": level}).to_netcdf(
            tmp_path / name
        )

    write("a.nc", [10, 11]), write("b.nc", [20, 21])
    points = open_points(
        tmp_path, columns=["u", "v"], id_column="station", select={"station": [11, 20]}
    )
    assert points.dataset.ids.reader()(slice(0, 2)).to_pylist() == [11, 20]
    for change, problem in (({"level": 500}, "values of 'level'"), ({"units": "degC"}, "units")):
        write("b.nc", [20, 21], **change)
        with pytest.raises(DataError, match=problem):
            open_points(tmp_path, columns=["u", "v"])


def test_joined_zarr_stores_must_agree_in_their_units(tmp_path):
    for name, units in (("a.zarr", "K"), ("b.zarr", "degC")):
        zarr.create_array(tmp_path / name, data=np.ones((4, 2)), attributes={"units": units})
    with pytest.raises(DataError, match="other units"):
        open_points([tmp_path / "a.zarr", tmp_path / "b.zarr"])


def test_dates_are_kept_for_one_file_and_may_not_repeat(tmp_path):
    for name in ("2020-01-01-a", "2020-02-01-a", "2020-02-01-b"):
        raster(tmp_path / f"{name}.tif", SCENE)
    select = {"time": ["2020-01", "2020-01"]}
    assert (
        open_points(tmp_path / "2020-01-01-a.tif", files_are="dates", select=select).shape[0] == 1
    )
    with pytest.raises(DataError, match="hold the time 2020-02-01"):
        open_points(tmp_path)


def test_a_raster_without_band_descriptions_is_labelled_by_position(tmp_path):
    with rasterio.open(raster(tmp_path / "named.tif", SCENE), "r+") as file:
        file.descriptions = ("red", "green", "nir")
    done = run(write_job(tmp_path, "named.tif", 4))
    cli("predict", done.folder, raster(tmp_path / "plain.tif", SCENE), tmp_path / "out.zarr")
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "out.zarr")["labels"], done.labels)
    cli("predict", done.folder, raster(tmp_path / "two.tif", SCENE[:2]), tmp_path / "b", code=3)


def test_a_tile_that_alone_declares_no_nodata_is_a_warning(tmp_path):
    for i, nodata in enumerate([0, None]):
        place = rasterio.Affine(30, 0, 1800 * i, 0, -30, 0)
        raster(tmp_path / f"{i}.tif", SCENE, nodata=nodata, transform=place)
    with pytest.warns(DataWarning, match="1.tif declares no nodata"):
        open_points(tmp_path)
    open_points(tmp_path, nodata=0)


@pytest.mark.parametrize("path", ["deep", "deep/*/2024/x.tif"])
def test_typical_pixels_name_tiles_that_differ_only_in_an_upper_folder(tmp_path, path):
    for tile in range(2):
        (tmp_path / f"deep/t{tile}/2024").mkdir(parents=True)
        raster(tmp_path / f"deep/t{tile}/2024/x.tif", SCENE + 10_000 * tile)
    done = run(write_job(tmp_path, path, 2, input={"files_are": "tiles"}))
    clusters = done.read("metrics.json")["clusters"]
    names = {cluster["nearest_ids"][0].split(",")[0] for cluster in clusters}
    assert names == {"t0/2024/x.tif", "t1/2024/x.tif"}
