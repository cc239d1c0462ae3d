"""The CF conventions and GDAL's, on files that netCDF4, rasterio and xarray wrote."""

import contextlib
import errno
import logging
import resource
import subprocess
import sys

import dask
import netCDF4
import numpy as np
import pyproj
import pytest
import rasterio
import rioxarray
import xarray as xr
from rasterio.enums import ColorInterp

from file_samples import GRID, ROWS, raster
from kmeans_dask import KMeans, export_labels, label_maps, open_points, write_labels
from kmeans_dask.errors import AmbiguousInputError, DataError, SettingError, StoreUnavailableError
from servers import Answer, Served
from support import refusal, write_job

pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr V3|Zarr format 3|Consolidated)")

CUBE = ROWS.T.reshape(4, 12, 20)
DIMS = ("band", "y", "x")


def write_netcdf(path, stored, attributes=None, format="NETCDF4"):
    attributes = dict(attributes or {})
    with netCDF4.Dataset(path, "w", format=format) as file:
        for dim, side in zip(DIMS, stored.shape, strict=True):
            file.createDimension(dim, side)
        fill = attributes.pop("_FillValue", None)
        variable = file.createVariable("v", stored.dtype, DIMS, fill_value=fill)
        variable[:] = stored
        variable.setncatts(attributes)
    return path


def rows_of(data, **settings):
    """The decoded rows of a small input. Missing values must be NaN, and be skipped."""
    points = open_points(data, **settings)
    rows = np.asarray(points.source.array) if hasattr(points.source, "array") else points.preview()
    assert points.source.masked or not np.isnan(rows).any()
    return rows


def as_rows(cube):
    return np.ma.filled(np.ma.asarray(cube, float), np.nan).reshape(len(cube), -1).T


def test_cells_that_netcdf4_wrote_as_masked_get_minus_one(tmp_path):
    path = write_netcdf(tmp_path / "x.nc", masked := np.ma.masked_greater(CUBE.astype("f4"), 9))
    with xr.open_dataset(path) as opened:
        opened.to_zarr(tmp_path / "x.zarr")
        opened.to_netcdf(tmp_path / "again.nc")
        for data in (path, opened, opened["v"].chunk(), tmp_path / "x.zarr", tmp_path / "again.nc"):
            np.testing.assert_array_equal(
                np.less(KMeans(2).fit(data).labels_, 0), masked.mask.any(0)
            )
        with pytest.raises(DataError, match="missing value"):
            KMeans(2).fit(opened["v"].astype(float))


@pytest.mark.parametrize("seed", range(40))
def test_values_and_masks_are_those_of_netcdf4(seed, tmp_path):
    rng = np.random.default_rng(seed)
    kind = ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")[seed % 10]
    stored = rng.integers(0 if kind[0] == "u" else -20, 20, (2, 5, 6)).astype(kind)
    stored[rng.random(stored.shape) < 0.1] = netCDF4.default_fillvals[kind]
    number = np.dtype(kind).type
    possible = {
        "_FillValue": number(7),
        "missing_value": np.array([4, 9], kind)[: rng.integers(1, 3)],
        "valid_range": np.array([2, 17], kind),
        "valid_min": number(1),
        "valid_max": number(15),
        "scale_factor": rng.choice([0.1, -0.5]).astype(rng.choice(["f4", "f8"])),
        "add_offset": np.float32(273.15),
    } | ({"_Unsigned": "true"} if kind in ("i1", "i2") else {})
    attributes = {name: value for name, value in possible.items() if rng.random() < 0.35}
    is_classic = kind in ("i1", "i2", "i4", "f4", "f8") and rng.random() < 0.5
    path = tmp_path / "x.nc"
    write_netcdf(path, stored, attributes, "NETCDF3_CLASSIC" if is_classic else "NETCDF4")
    with netCDF4.Dataset(path) as file:
        expected = as_rows(file["v"][:])
    np.testing.assert_allclose(rows_of(path), expected, rtol=1e-6)
    decodes = np.size(attributes.get("missing_value", ())) + ("_FillValue" in attributes) < 2
    with xr.open_dataset(path, mask_and_scale=decodes and seed < 30) as opened:
        np.testing.assert_allclose(rows_of(opened), expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:saving variable")
@pytest.mark.parametrize(
    ("valid_range", "packing"),
    [
        ([-5, 5], {}),
        ([-20, 20], {"dtype": "i2", "scale_factor": 0.25}),
        ([-5.0, 5.0], {"dtype": "i2", "scale_factor": 0.25}),
    ],
)
def test_a_valid_range_counts_in_a_zarr_cube_and_in_a_matrix(valid_range, packing, tmp_path):
    cube = xr.DataArray(CUBE, dims=DIMS, name="v", attrs={"valid_range": valid_range})
    cube.to_zarr(tmp_path / "x.zarr", encoding={"v": packing})
    expected = as_rows(np.ma.masked_outside(CUBE, -5, 5))
    opened = xr.open_zarr(tmp_path / "x.zarr")
    np.testing.assert_array_equal(rows_of(tmp_path / "x.zarr"), expected)
    np.testing.assert_array_equal(rows_of(opened), expected)
    np.testing.assert_array_equal(rows_of(opened["v"][:, 0].load(), feature_dim=0), expected[:20])


def test_a_valid_range_that_arithmetic_may_have_outdated_is_an_error():
    cube = xr.DataArray(CUBE + 280, dims=DIMS, attrs={"valid_min": 0})
    assert len(rows_of(cube)) == 240
    with pytest.raises(DataError, match=r"valid_min.*drop_attrs"):
        open_points(cube.copy(data=CUBE))


@pytest.mark.parametrize("form", ["x.nc", "x.zarr", "object"])
@pytest.mark.parametrize(
    ("key", "of_y", "of_x"),
    [
        ("axis", "Y", "X"),
        ("standard_name", "grid_latitude", "grid_longitude"),
        ("standard_name", "projection_y_coordinate", "projection_x_coordinate"),
        ("units", "degrees_north", "degree_E"),
        ("curvilinear", "latitude", "longitude"),
    ],
)
def test_cf_attributes_say_which_dimensions_are_the_map(key, of_y, of_x, form, tmp_path):
    if key == "curvilinear":
        places = {"a": of_y, "b": of_x}
        coordinates = {n: (("ny", "nx"), CUBE[0], {"standard_name": v}) for n, v in places.items()}
    else:
        coordinates = {"ny": ("ny", range(12), {key: of_y}), "nx": ("nx", range(20), {key: of_x})}
    data = xr.Dataset({"heat": (("time", "ny", "nx"), CUBE)}, coordinates)
    if form != "object":
        (data.to_netcdf if form == "x.nc" else data.to_zarr)(data := tmp_path / form)
    np.testing.assert_array_equal(rows_of(data), ROWS)


def test_the_log_names_a_feature_dimension_that_was_assumed(caplog):
    stations = {n: ("station", range(12), {"standard_name": n}) for n in ("latitude", "longitude")}
    with caplog.at_level(logging.INFO, "kmeans_dask"):
        points = open_points(xr.DataArray(CUBE, stations, ("run", "station", "hour")))
    assert points.n_features == 20
    assert "last dimension, 'hour'" in caplog.text


def test_a_feature_dim_that_names_nothing_is_refused():
    variables = xr.Dataset({"a": (DIMS, CUBE), "b": (DIMS, CUBE)})
    with pytest.raises(SettingError, match="feature_dim"):
        open_points(variables, columns=["a", "b"], feature_dim="tmie")


def test_packed_coordinates_name_the_features_by_their_values(tmp_path):
    cube = xr.DataArray(CUBE, {"band": [0.5, 0.75, 1.0, 2.0]}, DIMS, "v")
    packing = {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -1}
    cube.to_netcdf(path := tmp_path / "x.nc", encoding={"band": packing})
    assert open_points(path).feature_names == open_points(cube).feature_names
    assert open_points(path, feature_dim=["band", "y"]).feature_names[0] == "band=0.5 y=0"
    # Saved models may hold the stored numbers as names.
    np.testing.assert_array_equal(rows_of(path, columns=["8", "2"]), ROWS[:, [3, 0]])
    assert open_points(path, feature_dim=["band", "y"], columns=["band=8 y=1"]).n_features == 1


def test_cdf5_is_refused_by_name(tmp_path):
    path = write_netcdf(tmp_path / "x.nc", CUBE, format="NETCDF3_64BIT_DATA")
    with pytest.raises(DataError, match=r"CDF-5.*nccopy"):
        open_points(path)


def test_a_netcdf_file_that_is_being_written_is_not_ready(tmp_path):
    path = write_netcdf(tmp_path / "x.nc", CUBE)
    script = "import netCDF4, sys; file = netCDF4.Dataset(sys.argv[1], 'a'); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script, path], **pipes) as writer:
        writer.stdout.readline()
        assert "locked" in refusal("run", write_job(tmp_path, path), code=75)
        writer.communicate(b"\n")


def with_alpha(path, bands, alpha, place=-1, **options):
    place %= len(bands) + 1
    raster(path, np.insert(bands, place, alpha, axis=0), photometric="minisblack", **options)
    with rasterio.open(path, "r+") as file:
        kinds = [ColorInterp.gray, *[ColorInterp.undefined] * (len(bands) - 1)]
        file.colorinterp = [*kinds[:place], ColorInterp.alpha, *kinds[place:]]
    return path


@pytest.mark.parametrize(
    ("n_bands", "dtype", "opaque", "options"),
    [
        (5, "u1", 255, {}),
        (3, "u2", 255, {}),
        (3, "f4", 1, {}),
        (3, "u1", 255, {}),
        (3, "u1", 100, {}),
        (3, "u1", 255, {"nodata": 7}),
        (1, "u2", 65535, {}),
        (4, "i2", 255, {"place": 2}),
    ],
)
def test_an_alpha_band_is_the_mask(n_bands, dtype, opaque, options, tmp_path):
    bands = np.random.default_rng(0).integers(99, size=(n_bands, 12, 20)).astype(dtype)
    alpha = np.full((12, 20), opaque, dtype)
    alpha[:3], alpha[5, 5] = 0, opaque / 2
    path = with_alpha(tmp_path / "x.tif", bands, alpha, **options)
    expected = np.ma.array(bands, mask=(alpha == 0) | (bands == options.get("nodata")))
    np.testing.assert_array_equal(rows_of(path), as_rows(expected))


def test_a_fourth_band_that_may_be_either_needs_columns(tmp_path):
    values = np.random.default_rng(0).integers(256, size=(4, 12, 20), dtype="u1")
    values[3, :3], values[3, 3] = 255, 0
    with pytest.raises(AmbiguousInputError, match=r"band 4.*`columns`"):
        open_points(path := raster(tmp_path / "x.tif", values))
    assert np.isnan(rows_of(path, columns=["1", "2", "3"])[60:80]).all()
    np.testing.assert_array_equal(rows_of(path, columns=list("1234")), as_rows(values))


@pytest.fixture
def side_files(tmp_path):
    """A TIFF whose grid, mask, scale and nodata all lie beside it."""
    values = np.arange(480, dtype="u2").reshape(2, 12, 20)
    path = raster(tmp_path / "x.tif", values, profile="baseline", tfw="yes")
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK="NO"), rasterio.open(path, "r+") as file:
        file.write_mask(values[0] >= 30)
    band = '<PAMRasterBand band="1"><Scale>10</Scale></PAMRasterBand>'
    (tmp_path / "x.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert {file.name for file in tmp_path.iterdir()} >= {"x.tfw", "x.tif.msk"}
    values = values * [[[10]], [[1]]]
    return path, as_rows(np.ma.array(values, mask=[values[0] < 300] * 2))


def test_side_files_count_by_url_too(side_files, s3, tmp_path):
    path, expected = side_files
    s3.put(f"{tmp_path}/x.*", "bucket/scene/")
    with Served(tmp_path) as server:
        for location in (path, f"{server.url}/x.tif", "s3://bucket/scene/x.tif"):
            np.testing.assert_array_equal(rows_of(location), expected)
            x = open_points(location).source.coordinates().arrays["x"].whole()
            assert x[0] == GRID["transform"].c + 15


def test_a_side_file_that_cannot_be_read_is_an_error(side_files, tmp_path):
    with Served(tmp_path) as server, dask.config.set({"kmeans-dask.timeout": 0.5}):
        points = open_points(f"{server.url}/x.tif")
        server.fault = lambda request, _: Answer(503) if request.path.endswith(".xml") else None
        with pytest.raises(StoreUnavailableError, match=r"x.tif.aux.xml"):
            points.preview()
    (tmp_path / "x.tif.msk").write_bytes((tmp_path / "x.tif.msk").read_bytes()[:20])
    with pytest.raises(DataError, match=r"x.tif.msk"):
        open_points(side_files[0])


@pytest.mark.parametrize(
    "absent", [Answer(403), Answer(200, b"<html></html>", {"Content-Type": "text/html"})]
)
def test_a_server_may_have_other_answers_for_an_absent_side_file(absent, tmp_path):
    raster(tmp_path / "x.tif")
    with Served(tmp_path) as server:
        server.fault = lambda _, answer: absent if answer.status == 404 else None
        np.testing.assert_array_equal(rows_of(f"{server.url}/x.tif"), ROWS)


def test_threads_may_read_one_url_at_once(tmp_path):
    path = raster(
        tmp_path / "x.tif", np.tile(CUBE, (4, 3)), tiled=True, blockxsize=16, blockysize=16
    )
    with Served(tmp_path) as server, dask.config.set(num_workers=4):
        model = KMeans(2).fit(open_points(f"{server.url}/x.tif", chunk_rows=256))
        np.testing.assert_array_equal(model.labels_.compute(), model.predict(path))


@pytest.mark.filterwarnings("ignore:Scales differ", "ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("scales", [(1, 1, 1, 1), (0.25,) * 4, (0.25, 0.5, 1, 2)])
@pytest.mark.parametrize(
    "options", [{}, {"masked": True}, {"mask_and_scale": True}, {"band_as_variable": True}]
)
def test_a_model_moves_between_rioxarray_and_the_path(options, scales, tmp_path):
    path = raster(tmp_path / "x.tif", (4 * CUBE).astype("i2"), nodata=0)
    with rasterio.open(path, "r+") as file:
        file.descriptions, file.scales = ("red", "green", "blue", "nir"), scales
    with rioxarray.open_rasterio(path, **options) as opened:
        for fitted, other in ((opened, path), (path, opened)):
            model = KMeans(3).fit(fitted)
            np.testing.assert_array_equal(model.predict(other), model.labels_)
        if isinstance(opened, xr.DataArray):
            np.testing.assert_array_equal(model.predict(opened[::-1]), model.labels_)


def exported(cube, folder, name="labels.tif", **encoding):
    cube.to_netcdf(folder / "x.nc", encoding=encoding)
    model = KMeans.from_centers(ROWS[:3])
    write_labels(model, folder / "x.nc", folder / "labels.zarr")
    export_labels(folder / "labels.zarr", folder / name)
    return folder / name


def projected(y="y", x="x", mapping=None):
    coordinates = {y: 4_099_985.0 - 30 * np.arange(12), x: 500_030.5 + 30 * np.arange(20)}
    coordinates["crs"] = ((), 0, mapping or {"crs_wkt": rasterio.CRS.from_epsg(32633).to_wkt()})
    return xr.DataArray(CUBE, coordinates, ("band", y, x), "v", {"grid_mapping": "crs"})


@pytest.mark.parametrize("case", ["easting first", "axes", "packed", "km", "parameters", "one row"])
def test_a_geotiff_export_lies_on_the_inputs_grid(case, tmp_path):
    cube, encoding, expected = projected(), {}, KMeans.from_centers(ROWS[:3]).predict(ROWS)
    expected, transform = expected.reshape(12, 20), GRID["transform"]
    if case == "easting first":
        cube = projected("northing", "easting").transpose("easting", "northing", "band")
    elif case == "axes":
        cube = projected("j", "i").transpose("i", "band", "j")
        cube["j"].attrs["axis"], cube["i"].attrs["axis"] = "Y", "X"
    elif case == "packed":
        packing = {"dtype": "i2", "scale_factor": 30.0, "_FillValue": -999}
        encoding = {dim: packing | {"add_offset": cube[dim][0].item()} for dim in "yx"}
    elif case == "km":
        cube = cube.assign_coords({d: (d, cube[d].data / 1000, {"units": "km"}) for d in "yx"})
    elif case == "parameters":
        mapping = pyproj.CRS(32633).to_cf()
        cube = projected(mapping={key: mapping[key] for key in mapping if key != "crs_wkt"})
    else:
        cube["crs"].attrs["GeoTransform"] = " ".join(map(str, transform.to_gdal()))
        cube, expected = cube[:, 5:6], expected[5:6]
        transform = rasterio.Affine(*transform[:5], transform.f - 150)
    with rasterio.open(exported(cube, tmp_path, **encoding)) as found:
        assert found.crs.to_epsg() == 32633
        np.testing.assert_allclose(found.transform, transform, rtol=1e-12)
        np.testing.assert_array_equal(found.read(1), expected)
    np.testing.assert_array_equal(label_maps(tmp_path / "labels.zarr").labels[0], expected)


def test_a_grid_that_a_geotiff_cannot_hold_is_refused(tmp_path):
    pole = {"grid_north_pole_latitude": 39.25, "grid_north_pole_longitude": -162}
    rotated = projected("rlat", "rlon", {"grid_mapping_name": "rotated_latitude_longitude"} | pole)
    curved = xr.DataArray(CUBE, dict.fromkeys(("lat", "lon"), (("y", "x"), CUBE[0])), DIMS, "v")
    for cube in (rotated, curved):
        cube.to_netcdf(tmp_path / "x.nc")
        job = write_job(tmp_path, "x.nc", output={"export": "geotiff"})
        assert "as netcdf" in refusal("run", job, code=2)


@contextlib.contextmanager
def files_of_at_most(n_bytes):
    """Writes past the limit fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("ending", ["tif", "nc"])
def test_an_export_that_fills_the_disk_is_never_published(ending, tmp_path):
    size = exported(projected(), tmp_path, f"whole.{ending}").stat().st_size
    before = set(tmp_path.iterdir())
    for limit in (size - 1, *np.random.default_rng(0).integers(size, size=6).tolist()):
        with pytest.raises(OSError) as raised, files_of_at_most(limit):
            export_labels(tmp_path / "labels.zarr", tmp_path / f"cut.{ending}")
        assert raised.value.errno == errno.EFBIG
        assert set(tmp_path.iterdir()) == before
