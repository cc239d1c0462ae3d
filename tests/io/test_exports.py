"""Exports, as the programs that use them read them."""

import datetime
import decimal
import os
import subprocess
import sys
import uuid

import dask
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rasterio
import xarray as xr
import zarr

from kmeans_dask import KMeans, assess, defaults, export_labels, ingest, open_points, write_labels
from kmeans_dask.analysis import labels as label_writing
from kmeans_dask.io import columns
from kmeans_dask.io.exports import ids, tables
from support import blobs, cli, refusal, run, store, write_job

ROWS = blobs(60, d=2, k=3)[0]
pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr V3|Zarr format 3)")


@pytest.fixture(autouse=True)
def several_tasks(monkeypatch):
    monkeypatch.setattr(tables, "_TASK_ROWS", 25)
    monkeypatch.setattr(ids, "_TASK_ROWS", 25)


def table_job(folder, output, name="t.parquet", **columns):
    table = pa.table({"x": ROWS[:, 0], "y": ROWS[:, 1]} | columns)
    if name.endswith(".csv"):
        table.to_pandas().to_csv(folder / name, index=False)
    else:
        pq.write_table(table, folder / name, row_group_size=17)
    settings = {"columns": ["x", "y"], "id_column": "key" if "key" in columns else None}
    return write_job(folder, name, 3, input=settings, output=output)


@pytest.mark.parametrize(
    ("threads", "n_nearest", "most"), [(3, 1, 700), (7, 2, 1500), (2, 1, 9999)]
)
def test_a_tables_labels_are_right_where_partitions_split_their_chunks(
    threads, n_nearest, most, tmp_path, monkeypatch
):
    monkeypatch.setattr(label_writing, "_TABLE_CHUNK_ROWS", most)
    monkeypatch.setattr(tables, "_TASK_ROWS", 450)
    rows = blobs(2950, d=2, k=3)[0]
    rows[690:910, 0] = rows[::37, 1] = np.nan
    for name, part in zip("abc", np.split(rows, [333, 1801]), strict=True):
        table = pa.table({"x": part[:, 0], "y": part[:, 1]})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=170)
    model, path = KMeans(3, missing="skip").fit(rows), tmp_path / "labels.zarr"
    points = open_points(tmp_path / "*.parquet", chunk_rows=100, missing="skip")
    with dask.config.set(num_workers=threads), points:
        assess(model, points, path, distances=True, n_nearest=n_nearest)
    written = zarr.open_group(path, mode="r")
    assert written["labels"].chunks == (min(most // n_nearest // 100 * 100, 3000),)
    np.testing.assert_array_equal(written["labels"], model.labels_)
    np.testing.assert_allclose(written["distance"], model.transform(rows).min(axis=1), 1e-6)
    if n_nearest > 1:
        np.testing.assert_array_equal(written["nearest"], model.nearest(rows, n_nearest)[0])
    export_labels(path, tmp_path / "out/labels.parquet", data=points)
    np.testing.assert_array_equal(pq.read_table(tmp_path / "out")["label"], model.labels_)


KEYS = [
    pa.array(range(2**63, 2**63 + 60), pa.uint64()),
    pa.array(range(60), pa.int16()),
    pa.array([f"{i:04}" for i in range(60)]),
    pa.array([uuid.UUID(int=i).bytes for i in range(60)], pa.uuid()),
    pa.array([decimal.Decimal(i) / 100 for i in range(60)], pa.decimal128(9, 2)),
    pa.array([datetime.date(2026, 1, 1) + datetime.timedelta(i) for i in range(60)]),
    pa.array(range(60), pa.timestamp("ns", "Europe/Paris")),
]


@pytest.mark.parametrize("keys", KEYS, ids=lambda keys: str(keys.type))
def test_ids_keep_their_type(keys, tmp_path):
    done = run(table_job(tmp_path, {"export": "parquet"}, key=keys))
    assert pq.read_table(done.folder / "labels.parquet")["key"].combine_chunks().equals(keys)


@pytest.mark.parametrize("keys", [KEYS[0], KEYS[2], KEYS[5]], ids=lambda keys: str(keys.type))
def test_ids_get_their_type_back_after_ingest(keys, tmp_path):
    table_job(tmp_path, {}, key=keys)
    ingest(tmp_path / "t.parquet", tmp_path / "t.zarr", id_column="key")
    done = run(write_job(tmp_path, "t.zarr", output={"export": "parquet"}))
    assert pq.read_table(done.folder / "labels.parquet")["key"].combine_chunks().equals(keys)


@pytest.mark.parametrize("name", ["t.parquet", "t.csv"])
def test_a_missing_or_repeated_id_is_found_before_the_fit(name, tmp_path):
    keys = [f"k{i}" for i in range(60)]
    job = table_job(tmp_path, {"export": "csv"}, name, key=[*keys[:41], None, *keys[42:]])
    assert "'key' has a missing id at row 41" in refusal("run", job, code=3)
    assert not list(tmp_path.glob("runs/job/*/model.zarr"))
    done = run(table_job(tmp_path, {"export": "csv"}, name, key=[*keys[:59], "k3"]))
    log = (done.folder / "run.log").read_text()
    assert log.index("repeated id 'k3', at rows 3 and 59") < log.index("Iteration 1")


@pytest.mark.parametrize("name", ["t.parquet", "t.csv"])
@pytest.mark.parametrize("export", ["parquet", "csv"])
def test_columns_are_carried_into_a_folder_for_each_cluster(name, export, tmp_path):
    titles = [f'=say "{i}",\nagain' for i in range(60)]
    output = {"export": export, "carry": ["title", "label"], "partition_by_cluster": True}
    done = run(table_job(tmp_path, output, name, key=range(60), title=titles, label=range(60)))
    folder = done.folder / f"labels.{export}"
    assert sorted(path.name for path in folder.iterdir()) == ["label=0", "label=1", "label=2"]
    query = f"FROM read_{export}('{folder}/*/*.{export}', hive_partitioning = true) ORDER BY key"
    found = duckdb.sql(query).df()
    assert list(found) == ["key", "distance", "title", "input_label", "label"]
    assert found["title"].tolist() == ["'" * (export == "csv") + title for title in titles]
    np.testing.assert_array_equal(found["label"], done.labels)
    if export == "parquet":
        np.testing.assert_array_equal(
            pd.read_parquet(folder).sort_values("key")["label"], done.labels
        )


def test_types_that_duckdb_lacks_reach_a_csv_file(tmp_path):
    halves = pa.FixedSizeListArray.from_arrays(np.full(120, 0.5, "f2"), 2)
    keys = pa.array(map(decimal.Decimal, range(60)), pa.decimal256(50))
    done = run(table_job(tmp_path, {"export": "csv", "carry": ["v"]}, key=keys, v=halves))
    assert pd.read_csv(done.folder / "labels.csv").loc[7, ["key", "v"]].tolist() == [
        7,
        "[0.5, 0.5]",
    ]


def test_predict_carries_columns_too(tmp_path):
    done = run(table_job(tmp_path, {}, title=list(map(str, range(60)))))
    cli("predict", done.folder, tmp_path / "t.parquet", tmp_path / "o.csv", "--carry", "title,x")
    found = pd.read_csv(tmp_path / "o.csv")
    assert list(found) == [
        "id",
        "label",
        "distance",
        "title",
        "x",
    ]
    np.testing.assert_array_equal(found["id"], found["title"])
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "job.yaml",
        "o.csv",
        "runs",
        "t.parquet",
    ]


@pytest.mark.parametrize("by_cluster", [False, True])
def test_the_log_counts_the_ids_that_were_escaped(by_cluster, tmp_path):
    keys = ["-aB3", *(f"k{i}" for i in range(57)), "-7", "=1"]
    job = table_job(tmp_path, {"export": "csv", "partition_by_cluster": by_cluster}, key=keys)

    def exported(path):
        files = sorted(path.glob("*/*.csv")) or [path]
        return set(pd.concat(map(pd.read_csv, files))["key"])

    done = run(job)
    [warning] = done.read("manifest.json")["warnings"]
    assert "2 in 'key'" in warning
    assert "escape_formulas" in warning
    assert exported(done.folder / "labels.csv") - set(keys) == {"'-aB3", "'=1"}
    done = run(job, "--set", "output.escape_formulas=false")
    assert not done.read("manifest.json")["warnings"]
    assert exported(done.folder / "labels.csv") == set(keys)
    cli("predict", done.folder, tmp_path / "t.parquet", tmp_path / "o.csv", "--no-escape-formulas")
    assert exported(tmp_path / "o.csv") == set(keys)


def test_a_zoned_time_in_csv_does_not_depend_on_the_machine(tmp_path):
    program = f"""
import pyarrow as pa
from kmeans_dask.io.exports.tables import write_csv
times = pa.table({{"t": pa.array([0], pa.timestamp("us", "Europe/Paris"))}})
write_csv([times], {str(tmp_path / "t.csv")!r}, True)
"""
    machine = {"TZ": "Asia/Bangkok", "LC_ALL": "th_TH.UTF-8"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | machine, check=True)
    assert (tmp_path / "t.csv").read_text() == "t\n1970-01-01 00:00:00+00\n"


def exported_from(folder, name, out="o.parquet", **settings):
    write_labels(KMeans.from_centers(ROWS[:3]), ROWS, folder / "labels.zarr", distances=True)
    export_labels(folder / "labels.zarr", folder / out, data=folder / name, **settings)
    return folder / out


@pytest.mark.parametrize("name", ["t.parquet", "t.zarr"])
@pytest.mark.parametrize(("last", "unit"), [(59_000, "us"), (59_001, "ns")])
def test_times_are_in_nanoseconds_only_if_they_need_them(name, last, unit, tmp_path):
    keys = pa.array([*range(0, 59_000, 1000), last], pa.timestamp("ns"))
    table_job(tmp_path, {}, key=keys)
    ingest(tmp_path / "t.parquet", tmp_path / "t.zarr", id_column="key")
    found = pq.read_table(exported_from(tmp_path, name, id_column="key"))["key"]
    assert found.combine_chunks().equals(keys.cast(pa.timestamp(unit)))


@pytest.mark.parametrize("by_cluster", [False, True])
def test_blocks_are_sized_by_bytes(by_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "_BLOCK_BYTES", 3000)
    monkeypatch.setattr(columns, "_READ_CELLS", 4)
    monkeypatch.setattr(tables, "_GATHERED_BYTES", 10_000)
    keys = [f"{i:02}".ljust(2 if i < 20 else 1000, "x") for i in range(60)]
    table_job(tmp_path, {}, key=keys)
    out = exported_from(tmp_path, "t.parquet", id_column="key", partition_by_cluster=by_cluster)
    found = pd.read_parquet(out).sort_values("key")
    assert found["key"].tolist() == keys
    np.testing.assert_array_equal(found["label"], KMeans.from_centers(ROWS[:3]).predict(ROWS))
    for file in map(pq.ParquetFile, sorted(out.glob("*/*")) or [out]):
        assert file.read()["key"].to_pylist() == sorted(file.read()["key"].to_pylist())
        assert max(file.read_row_group(i).nbytes for i in range(file.num_row_groups)) < 10_000


@pytest.mark.parametrize("rotation", [0, 2.5])
def test_rasterio_reads_the_geotiff_back_on_the_inputs_grid(rotation, tmp_path):
    values = (100 * blobs(300 * 270, 2)[0]).T.reshape(2, 300, 270).astype("i2")
    values[0, :4, 260:] = -9999
    grid = {"crs": rasterio.CRS.from_epsg(32633), "width": 270, "height": 300}
    grid["transform"] = rasterio.Affine(28.499999, rotation, 630_534.1, 0, -28.5, 228_114.7)
    with rasterio.open(
        tmp_path / "x.tif", "w", count=2, dtype="int16", nodata=-9999, **grid
    ) as file:
        file.write(values)
    done = run(write_job(tmp_path, "x.tif", 5, output={"export": "geotiff"}))
    with rasterio.open(done.folder / "labels.tif") as found:
        assert {key: found.profile[key] for key in grid} == grid
        assert (found.profile["tiled"], found.profile["compress"]) == (True, "deflate")
        labels = found.read(1, masked=True)
        assert f"#{bytes(found.colormap(1)[4][:3]).hex()}" == defaults.COLOURS[4]
    np.testing.assert_array_equal(labels.astype(int).filled(-1), done.labels)
    assert labels.mask.sum() == 40


def test_a_grid_from_coordinates_and_one_that_is_uneven(tmp_path):
    cube = xr.DataArray(ROWS.reshape(6, 10, 2), dims=("lat", "lon", "band"), name="v")
    cube = cube.assign_coords(lat=50.25 - np.arange(6) / 2, lon=np.arange(10.0))
    cube.to_netcdf(tmp_path / "even.nc")
    done = run(write_job(tmp_path, "even.nc", output={"export": "geotiff"}))
    with rasterio.open(done.folder / "labels.tif") as found:
        assert (found.crs.to_epsg(), *found.bounds) == (4326, -0.5, 47.5, 9.5, 50.5)
    cube.assign_coords(lon=np.arange(10.0) ** 2).to_netcdf(tmp_path / "uneven.nc")
    store(tmp_path / "rows.zarr", ROWS)
    for name, complaint in (("uneven.nc", "evenly spaced"), ("rows.zarr", "on a grid")):
        job = write_job(tmp_path, name, name="other", output={"export": "geotiff"})
        assert complaint in refusal("run", job, code=2)
    assert not list(tmp_path.glob("runs/other/*/model.zarr"))
