"""Files as their own fields' libraries write them give the labels of the plain array."""

import os
import sys

import dask
import duckdb
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

from file_samples import COUNTS, DENSE, FRAME, ROWS, SPARSE, band_files, cells, raster, written
from kmeans_dask import KMeans, open_points
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.io.tables import parquet
from support import cli, refusal, run, stored_rows, write_job

pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr V3|Zarr format 3|zarr v2|Consolidated)")


@pytest.mark.parametrize("name", DENSE | SPARSE)
def test_a_file_works_alike_in_init_a_job_predict_and_fit(name, tmp_path):
    path, settings = written(tmp_path, name), (DENSE | SPARSE)[name][1]
    expected = KMeans(3).fit(ROWS if name in DENSE else COUNTS.toarray())
    found = KMeans(3).fit(open_points(path, chunk_rows=50, **settings))
    np.testing.assert_array_equal(found.cluster_centers_, expected.cluster_centers_)
    np.testing.assert_array_equal(np.ravel(found.labels_), expected.labels_)

    flags = [word for key, value in settings.items() for word in (f"--{key}", value)]
    (tmp_path / "job.yaml").write_text(cli("init", path, *flags).stdout)
    report = f"output.report={name == 'counts.npz'}"
    done = run(tmp_path / "job.yaml", "--set", "model.n_clusters=3", "--set", report)
    np.testing.assert_array_equal(done.labels.ravel(), expected.labels_)
    cli("predict", done.folder, path, tmp_path / "out.csv", *flags)
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "out.csv")["label"], expected.labels_)


ONE_FILE = ["spark.parquet", "cloud.tif", "classic.nc", "four.nc", "counts.h5ad", "counts.npz"]


@pytest.mark.parametrize("name", [*ONE_FILE, "shards/emb_10.npy"])
def test_a_file_that_is_cut_short_or_changes_is_named(name, tmp_path):
    data = written(tmp_path, name.partition("/")[0])
    path, points = tmp_path / name, open_points(data)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(DataError, match=f"{name} has changed since it was opened"):
        KMeans(3).fit(points)
    assert "rewrite it" in (said := refusal("run", write_job(tmp_path, data), code=3))
    assert name in said


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("cloud.tif", "rasterio", "geo"),
        ("four.nc", "h5netcdf", "netcdf"),
        ("cells.h5ad", "h5py", "anndata"),
    ],
)
def test_a_missing_extra_is_named(name, module, extra, tmp_path, monkeypatch):
    path = written(tmp_path, name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SettingError, match=rf"{name} needs .*the extra `{extra}`"):
        open_points(path)


def test_files_that_disagree_are_named(tmp_path):
    np.save(written(tmp_path, "shards") / "emb_11.npy", ROWS[:, :3])
    with pytest.raises(DataError, match=r"emb_11.npy has shape \(240, 3\).*leave it out"):
        open_points(tmp_path / "shards")
    raster(written(tmp_path, "bands") / "B11.tif", ROWS.T[:1].reshape(1, 12, 20), crs="EPSG:32634")
    with pytest.raises(DataError, match=r"B11.tif lies on another grid.*Resample"):
        open_points(tmp_path / "bands")
    FRAME.to_parquet(tmp_path / "1.parquet")
    for other, message in (
        (FRAME.rename(columns={"c": "z"}), "2.parquet has no column 'c'.*`columns`"),
        (FRAME.assign(c=ROWS.tolist()), "2.parquet: column 'c' has the type list.*Correct"),
    ):
        other.to_parquet(tmp_path / "2.parquet")
        with pytest.raises(DataError, match=message):
            open_points(tmp_path / "*.parquet")
    FRAME.assign(e=0.5).to_parquet(tmp_path / "2.parquet")
    with pytest.raises(DataError, match=r"2\.parquet has the column 'e'"):
        open_points(tmp_path / "*.parquet")
    with pytest.raises(DataError, match=r"B11\.tif may hold data.*glob"):
        open_points(tmp_path)


def test_keys_in_folder_names_can_be_picked_or_carried(tmp_path):
    path = written(tmp_path, "events")
    assert stored_rows(open_points(path, columns=["day"]))[::80].tolist() == [[9], [10], [11]]
    done = run(write_job(tmp_path, path, output={"export": "parquet", "carry": ["shop", "day"]}))
    table = pq.read_table(done.folder / "labels.parquet")
    assert table.slice(239).select(["shop", "day"]).to_pylist() == [{"shop": "a b", "day": 11}]
    assert not list(done.folder.parent.glob("input-*"))


@pytest.fixture
def decoded(monkeypatch):
    """The sizes of the batches that are decoded from Parquet."""
    sizes, batches_of = [], parquet._batches_of

    def counting(*arguments):
        for batch in batches_of(*arguments):
            sizes.append(len(batch[0]))
            yield batch

    monkeypatch.setattr(parquet, "_batches_of", counting)
    return sizes


def test_a_long_row_group_is_decoded_once_for_all_its_blocks(decoded, tmp_path):
    rows = np.random.default_rng(0).random((6000, 300), "f4")
    vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), 300)
    pq.write_table(pa.table({"v": vectors}), tmp_path / "t.parquet", row_group_size=3000)
    points, model = (
        open_points(tmp_path / "t.parquet", chunk_rows=100),
        KMeans.from_centers(rows[:3]),
    )
    for work in (lambda: model.score(points), lambda: model.predict(points).compute()):
        decoded.clear()
        with dask.config.set(num_workers=2):
            work()
        assert 6000 <= sum(decoded) < 7000


def test_a_fourth_band_of_bytes_is_a_mask_only_if_it_looks_like_one(tmp_path):
    values = np.random.default_rng(0).integers(256, size=(4, 12, 20), dtype="u1")
    values[3, 0, 0] = 0
    assert not (points := open_points(raster(tmp_path / "nir.tif", values))).source.masked
    assert points.n_features == 4
    values[3] = 255 * (values[3] > 0)
    labels = KMeans(3).fit(points := open_points(raster(tmp_path / "rgba.tif", values))).labels_
    np.testing.assert_array_equal(labels < 0, values[3] == 0)
    assert points.n_features == 3


def test_a_blank_middle_makes_no_band_a_mask(tmp_path):
    values = np.random.default_rng(0).integers(256, size=(4, 600, 600), dtype="u1")
    values[:, 150:450, 150:450] = 0
    assert open_points(raster(tmp_path / "lake.tif", values)).n_features == 4
    values[3] = 255 * (values[3] > 99)
    points = open_points(raster(tmp_path / "flags.tif", values), columns=["1", "4"])
    assert not points.source.masked


def test_a_file_beside_a_geotiff_is_part_of_the_input(tmp_path):
    job = write_job(tmp_path, raster(tmp_path / "x.tif"))
    before = run(job).summary["inertia"]
    scale = '<PAMRasterBand band="1"><Scale>100</Scale></PAMRasterBand>'
    (tmp_path / "x.tif.aux.xml").write_text(f"<PAMDataset>{scale}</PAMDataset>")
    assert run(job).summary["inertia"] > before


@pytest.mark.parametrize("keys", ["model.metric=manhattan", "curate.duplicates.threshold=1"])
def test_a_dry_run_refuses_what_sparse_rows_cannot_do(keys, tmp_path):
    job = write_job(tmp_path, written(tmp_path, "counts.npz"))
    assert "sparse rows" in refusal("run", job, "--set", keys, "--dry-run", code=2)


def test_another_scenes_band_files_match_by_band(tmp_path):
    model = KMeans(3).fit(written(tmp_path, "bands"))
    assert model.feature_names_in_.tolist() == ["B2", "B3", "B4", "B10"]
    band_files(tmp_path / "later")
    raster(tmp_path / "later/LC08_later_B1.TIF", np.zeros((1, 12, 20)))
    np.testing.assert_array_equal(model.predict(tmp_path / "later"), model.labels_)


@pytest.mark.parametrize("name", ["x.npy", "x.csv", "x.parquet", "x.tif", "x.nc", "x.h5ad"])
def test_nodata_that_the_file_does_not_declare(name, tmp_path):
    rows, path = ROWS.astype("f4"), tmp_path / name
    rows[7, 1] = -999.9
    cube = rows.T.reshape(4, 12, 20)
    {
        ".npy": lambda: np.save(path, rows),
        ".csv": lambda: pd.DataFrame(rows).add_prefix("x").to_csv(path, index=False),
        ".parquet": lambda: pd.DataFrame(rows).add_prefix("x").to_parquet(path),
        ".tif": lambda: raster(path, cube),
        ".nc": lambda: xr.DataArray(cube, dims=("band", "y", "x")).to_netcdf(path),
        ".h5ad": lambda: cells(path, rows),
    }[path.suffix]()
    done = run(write_job(tmp_path, path, 3, input={"nodata": -999.9}))
    assert np.flatnonzero(done.labels < 0).tolist() == [7]


@pytest.mark.parametrize("name", ["sst.nc", "sst.zarr"])
def test_each_days_map_is_a_row_and_centres_come_back_as_maps(name, tmp_path):
    values = np.insert(ROWS, [0, 2], np.nan, axis=1).reshape(240, 2, 3)
    values[9, 1, 2] = np.nan
    coordinates = {
        "time": pd.date_range("2026", periods=240),
        "lat": [10.5, 11.5],
        "lon": [1, 2, 3],
    }
    sea = xr.Dataset({"sst": (("time", "lat", "lon"), values)}, coordinates).transpose("lat", ...)
    (sea.to_netcdf if name == "sst.nc" else sea.to_zarr)(tmp_path / name)
    settings = {"feature_dim": ["lat", "lon"], "missing": "skip"}
    done = run(write_job(tmp_path, name, 3, input=settings, output={"export": "netcdf"}))
    expected = KMeans(3, missing="skip").fit(np.delete(values.reshape(240, 6), [0, 3], axis=1))
    with xr.open_dataset(done.folder / "labels.nc") as found:
        np.testing.assert_array_equal(found["labels"], expected.labels_)
        maps = np.insert(expected.cluster_centers_, [0, 2], np.nan, axis=1).reshape(3, 2, 3)
        np.testing.assert_array_equal(found["centres"].transpose("cluster", "lat", "lon"), maps)
        xr.testing.assert_equal(found.coords.to_dataset(), sea.coords.to_dataset())
    sea.fillna(0).isel(lat=[1, 0]).to_netcdf(tmp_path / "later.nc")
    cli(
        "predict",
        done.folder,
        tmp_path / "later.nc",
        tmp_path / "o.csv",
        "--feature-dim",
        "lat,lon",
    )
    assert (pd.read_csv(tmp_path / "o.csv")["label"] != expected.labels_).sum() == 1


@pytest.mark.parametrize("name", ["counts.h5ad", "adata.zarr"])
def test_obs_gives_the_ids_and_the_columns_to_carry(name, tmp_path):
    output, known = {"export": "parquet", "carry": ["kind", "age"]}, {"reference": "kind"}
    done = run(write_job(tmp_path, written(tmp_path, name), output=output, evaluate=known))
    found = duckdb.read_parquet(os.fspath(done.folder / "labels.parquet")).select("id, kind, age")
    assert found.limit(2).fetchall() == [("cell-0", None, 1), ("cell-1", "a", None)]
    assert "ari" in done.read("metrics.json")["scores"]


def test_an_h5ad_file_of_the_first_layout_has_its_tables_as_fields(tmp_path):
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        names = np.char.add(b"cell-", np.arange(240).astype("S3"))
        file["obs"] = np.rec.fromarrays([names, np.arange(240) % 2], names="index,kind")
        file["obsm"] = np.array([(row,) for row in ROWS], [("X_pca", float, 4)])
        file["uns/kind_categories"] = [b"even", b"odd"]
    output = {"export": "csv", "carry": ["kind"]}
    done = run(write_job(tmp_path, "old.h5ad", 3, input={"array": "obsm/X_pca"}, output=output))
    table = pd.read_csv(done.folder / "labels.csv")
    np.testing.assert_array_equal(table["label"], KMeans(3).fit_predict(ROWS))
    assert table.loc[1, ["id", "kind"]].tolist() == ["cell-1", "odd"]


def test_init_says_truly_how_the_spreads_differ(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(9000, 4000, (200, 6))).add_prefix("spend")
    frame[["channel", "region"]] = rng.integers(1, 4, (200, 2))
    frame.to_csv(tmp_path / "t.csv", index=False)
    job, spreads = cli("init", tmp_path / "t.csv").stdout, frame.std(ddof=0)
    assert f"differ {spreads.max() / spreads.min():,.1f}-fold" in job
    assert "would hardly count: channel, region." in job
    assert "scale: standard" in job
