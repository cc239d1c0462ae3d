"""Which files an input consists of: each is read, is a known side file, or is an error."""

import bz2
import datetime
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import zarr

from kmeans_dask import KMeans, fingerprint_input, open_points
from kmeans_dask.errors import DataError, InputNotReadyError, SettingError
from kmeans_dask.io.filesystems import filesystem
from kmeans_dask.io.manifest import import_extra
from servers import Answer, Relay
from support import blobs, refusal, run, store, stored_rows, write_job

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def parquet(path, *values, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": pa.array(values, pa.float64())} | columns), path)
    return path


def values_of(path, **settings):
    return stored_rows(open_points(path, columns=["x"], **settings)).ravel().tolist()


@pytest.mark.parametrize("pattern", ["", "/*/*.parquet", "/**/*.parquet", "/day=*"])
def test_linked_folders_are_followed(pattern, tmp_path):
    parquet(tmp_path / "t/day=1/a.parquet", 0.5)
    (tmp_path / "t/day=2").symlink_to(parquet(tmp_path / "elsewhere/a.parquet", 1.5).parent)
    assert values_of(f"{tmp_path}/t{pattern}") == [0.5, 1.5]


@pytest.mark.parametrize(
    ("target", "words"), [("..", "loop"), ("../..", "loop"), ("link", "links"), ("gone", "links")]
)
def test_a_loop_or_a_broken_link_is_an_error(target, words, tmp_path):
    parquet(tmp_path / "t/day=1/a.parquet", 0.5)
    (tmp_path / "t/day=1/link").symlink_to(target)
    with pytest.raises(DataError, match=f"link.*{words}"):
        open_points(tmp_path / "t")


@pytest.mark.parametrize("closed", ["day=2", "day=2/a.parquet"])
@pytest.mark.parametrize("pattern", ["", "/*/*.parquet"])
def test_what_the_user_may_not_read_is_an_error(closed, pattern):
    with tempfile.TemporaryDirectory() as folder:
        for day in (1, 2):
            parquet(Path(folder, f"day={day}/a.parquet"), 0.5)
        assert open_points(folder).n_rows == 2
        Path(folder).chmod(0o755)
        Path(folder, closed).chmod(0)
        user = os.geteuid()
        os.seteuid(user or 65534)  # Permissions do not stop root.
        try:
            with pytest.raises(DataError, match=f"{closed}.*[Pp]ermission.*permissions"):
                open_points(folder + pattern)
        finally:
            os.seteuid(user)
            Path(folder, closed).chmod(0o755)


@pytest.mark.parametrize("format", [None, "parquet"])
@pytest.mark.parametrize("name", ["000000_0", "a.parq", "a.parquet.gzip", "a.snappy.PARQUET"])
def test_parquet_under_its_other_names_is_read(name, format, tmp_path):
    parquet(tmp_path / name, 0.5)
    parquet(tmp_path / "b.parquet", 1.5)
    for side in ("README.txt", "LICENSE", "b.parquet.md5", "job.yaml", "_SUCCESS", ".b.crc"):
        (tmp_path / side).write_text("words")
    (tmp_path / "ready.flag").touch()
    assert values_of(tmp_path, format=format) == [0.5, 1.5]


def test_text_in_bzip2_is_read(tmp_path):
    (tmp_path / "a.csv.bz2").write_bytes(bz2.compress(b"x\n0.5\n"))
    (tmp_path / "license_plates.csv").write_text("x\n1.5\n")
    (tmp_path / "README.txt").write_text("Two files,\nof one column")
    assert values_of(tmp_path) == [0.5, 1.5]


@pytest.mark.parametrize("format", [None, "parquet"])
@pytest.mark.parametrize("other", ["a.csv", "a.parquet.bak", "a.json", "part/a.orc", "notes"])
def test_a_file_that_may_hold_data_is_never_left_out(other, format, tmp_path):
    parquet(tmp_path / "part/b.parquet", 1.5)
    (tmp_path / other).write_text("x\n0.5\n")
    with pytest.raises(DataError, match=other):
        open_points(tmp_path, format=format)
    assert values_of(tmp_path / "**/*.parquet") == [1.5]


def text_files(folder, *names):
    """Write one CSV row for each name."""
    for number, name in enumerate(names):
        (folder / name).write_text(f"x\n{number}.5\n")


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["app.log", "app.log.1", "app.log.2"], ""),
        (["app.log", "app.log.1", "app.log.2"], "app.log*"),
        (["a.asc", "b.dat"], ""),
        (["a.sig", "b.dat"], "*"),
        (["x.asc", "y.asc"], ""),
        (["notice.txt", "site1.txt", "site2.txt"], ""),
        (["notice.txt", "site1.txt", "site2.txt"], "*.txt"),
        (["license.txt", "site1.txt"], "*.txt"),
        (["citation", "patent"], ""),
    ],
)
def test_data_with_the_name_of_a_side_file_is_read(names, pattern, tmp_path):
    text_files(tmp_path, *names)
    (tmp_path / "README.md").write_text("# Words\nand more words\n")
    (tmp_path / f"{names[0]}.asc").write_text("-----BEGIN PGP SIGNATURE-----")
    assert values_of(tmp_path / pattern, format="csv") == [n + 0.5 for n in range(len(names))]


@pytest.mark.parametrize("other", ["b.log", "b.asc"])
def test_text_that_may_be_a_table_is_not_passed_over_beside_csv(other, tmp_path):
    text_files(tmp_path, "a.csv", other)
    with pytest.raises(DataError, match=f"{other} may hold data.*glob"):
        open_points(tmp_path)


def test_side_files_alone_are_read_only_if_the_path_names_them(tmp_path):
    text_files(tmp_path, "a.md")
    with pytest.raises(DataError, match=r"side files.*glob"):
        open_points(tmp_path, format="csv")
    for name in ("a.md", "*.md"):
        assert values_of(tmp_path / name, format="csv") == [0.5]


@pytest.mark.parametrize("pattern", ["", "**/*.parquet"])
@pytest.mark.parametrize("target", ["day=2", "day=2/a.parquet"])
def test_a_file_that_is_reached_twice_is_an_error(target, pattern, tmp_path):
    for day in (1, 2):
        parquet(tmp_path / f"day={day}/a.parquet", day + 0.5)
    (tmp_path / f"latest{Path(target).suffix}").symlink_to(target)
    with pytest.raises(DataError, match=r"day=2/a\.parquet and .*latest.* same file"):
        open_points(tmp_path / pattern)
    assert values_of(tmp_path / "day=*") == [1.5, 2.5]


@pytest.mark.parametrize("format", ["parquet", "csv", "npy"])
def test_harmless_files_are_passed_over(format, tmp_path):
    names = ["plot.png", f"a.{format}.dvc", "x.R", "codebook.docx", "meta.json", "style.qml"]
    names += ["Makefile", "VERSION", "LICENSE-MIT", "NOTICE"]
    if format == "csv":
        text_files(tmp_path, "a.csv")
    elif format == "npy":
        np.save(tmp_path / "a.npy", [[0.5]])
        names += ["config.json", "run.log"]
    else:
        parquet(tmp_path / "a.parquet", 0.5)
        names += ["README_data.txt", "notice.txt", "run.log"]
    for name in names:
        (tmp_path / name).write_text("words")
    (tmp_path / "README.md").symlink_to("gone")
    assert stored_rows(open_points(tmp_path)).tolist() == [[0.5]]


def test_a_file_without_an_ending_that_is_not_data_gets_the_advice_of_a_glob(tmp_path):
    parquet(tmp_path / "a.parquet", 0.5)
    (tmp_path / "notes").write_text("Some words about the data")
    with pytest.raises(DataError, match=r"notes.*no ending.*glob"):
        open_points(tmp_path)


def test_output_whose_writer_has_not_finished_exits_75(tmp_path):
    parquet(tmp_path / "t/day=1/a.parquet", 0.5, 1.5)
    (tmp_path / "t/_temporary/0").mkdir(parents=True)
    assert values_of(tmp_path / "t") == [0.5, 1.5]
    parquet(tmp_path / "t/_temporary/0/b.parquet", 2.5)
    job = write_job(tmp_path, "t")
    assert "has not finished" in refusal("run", job, code=75)
    for part in ("*/*.parquet", "day=1"):
        with pytest.raises(InputNotReadyError):
            open_points(tmp_path / "t" / part)
    (tmp_path / "t/_SUCCESS").touch()
    assert run(job).summary["n_rows"] == 2


@pytest.mark.parametrize("fingerprint", ["files", "content"])
def test_a_renamed_partition_makes_a_new_run(fingerprint, tmp_path):
    parquet(tmp_path / "t/region=nrth/a.parquet", 0.5, 1.5)
    output = {"export": "csv", "carry": ["region"]}
    job = write_job(tmp_path, "t", input={"fingerprint": fingerprint}, output=output)
    assert [run(job).status, run(job).status] == ["succeeded", "skipped"]
    (tmp_path / "t/region=nrth").rename(tmp_path / "t/region=north")
    assert (run(job).folder / "labels.csv").read_text().count("north") == 2


KEYS = [1, 10, -3, "09", "0", None, "", "a b", "a/b", "50%", "x=y", "é"]


def random_folder(rng, root):
    """Partitions, some behind links, with mixed endings and with files of no rows."""
    keys, n_rows = rng.sample(KEYS, rng.randint(1, 4)), 0
    for number, key in enumerate(keys):
        name = "__HIVE_DEFAULT_PARTITION__" if key is None else quote(str(key), safe="")
        folder = root / f"t/k={name}"
        folder.parent.mkdir(parents=True, exist_ok=True)
        if rng.random() < 0.4:
            (target := root / f"linked-{number}").mkdir()
            folder.symlink_to(target)
        for part, ending in enumerate(rng.sample([".parquet", ".pq", ".parq", "_0"], 2)):
            ids = np.arange(n_rows, n_rows + rng.choice([0, 3, 5][part:]))
            parquet(folder / f"{part}{ending}", *ids + 0.5, id=ids)
            n_rows += len(ids)
        (folder / rng.choice(["_SUCCESS", ".0.parquet.crc"])).touch()
    return root / "t"


@pytest.mark.parametrize("seed", range(40))
def test_random_folders_give_pyarrows_rows_and_any_change_shows(seed, tmp_path):
    rng = random.Random(seed)
    table = random_folder(rng, tmp_path)
    partitioning = ds.partitioning(pa.schema([("k", pa.string())]), flavor="hive")
    theirs = ds.dataset(table, partitioning=partitioning).to_table().sort_by("id")
    points = open_points(table, columns=["x"], carry=["k"])
    keys = points.dataset.carried[0].reader()(slice(0, points.n_rows)).cast("string")
    ours = sorted(zip(stored_rows(points).ravel().tolist(), keys.to_pylist(), strict=True))
    assert ours == list(zip(theirs["x"].to_pylist(), theirs["k"].to_pylist(), strict=True))

    content = bool(seed % 2)
    seen = [fingerprint_input(table, content=content)]
    assert fingerprint_input(table, content=content) == seen[0]
    file = rng.choice(sorted(table.glob("*/[01]*")))
    os.utime(parquet(file, -1.5), (1e9, 1e9))
    seen.append(fingerprint_input(table, content=content))
    file = file.rename(file.with_name(f"9{file.name}"))
    seen.append(fingerprint_input(table, content=content))
    folder = file.parent.rename(table / "k=other")
    seen.append(fingerprint_input(table, content=content))
    parquet(folder / "added.parquet", 7.5)
    seen.append(fingerprint_input(table, content=content))
    (folder / file.name).unlink()
    seen.append(fingerprint_input(table, content=content))
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("seed", range(6))
def test_an_incremental_run_of_a_random_folder_equals_a_full_one(seed, tmp_path):
    table = random_folder(random.Random(seed), tmp_path)
    KMeans.from_centers([[0], [9]]).save(tmp_path / "model.zarr")
    settings = {
        "input": {"columns": ["x"], "id_column": "id"},
        "model": {"path": "model.zarr", "n_clusters": None},
        "output": {"export": "parquet", "carry": ["k"]},
    }
    job = write_job(tmp_path, "t", **settings)
    incremental = "--set", "name=new", "--set", "output.incremental=true"
    run(job, *incremental)
    parquet(table / f"k={['08', '11'][seed % 2]}/a.parquet", 3.5, id=[99])
    ours, full = run(job, *incremental), run(job)
    assert ours.read("metrics.json") == full.read("metrics.json")
    assert pq.read_table(ours.folder / "labels.parquet") == pq.read_table(
        full.folder / "labels.parquet"
    )


@pytest.mark.parametrize("most_checksums", [0, 100])
@pytest.mark.parametrize("layout", [{}, {"shards": (200, 4)}, {"compressors": None}])
def test_lazy_labels_of_a_zarr_array_that_was_overwritten_are_an_error(
    layout, most_checksums, tmp_path, monkeypatch
):
    name = "kmeans_dask.io.zarr.chunks._MOST_CHECKSUMS"
    monkeypatch.setattr(name, most_checksums)
    rows, _ = blobs(400)
    labels = KMeans(2).fit(store(tmp_path / "x.zarr", rows, 100, **layout)).labels_
    assert len(labels.compute()) == 400
    zarr.open(tmp_path / "x.zarr")[...] = rows[::-1]
    with pytest.raises(DataError, match=r"x\.zarr has changed"):
        labels.compute()


def test_the_library_refuses_an_absent_chunk_as_a_job_does(tmp_path):
    path = store(tmp_path / "x.zarr", blobs(400)[0], 100)
    (path / "c/1/0").unlink()
    with pytest.raises(DataError, match="lacks the chunk c/1/0"):
        KMeans(2).fit(path)


def test_tables_that_share_a_folder_of_copies_all_work(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n0.5,1.5\n")
    (tmp_path / "b.csv").write_text("x\n2.5\n")
    choices = [("a.csv", ["x"]), ("b.csv", ["x"]), ("a.csv", ["y"])]
    opened = [open_points(tmp_path / n, columns=c, convert_in=tmp_path / "c") for n, c in choices]
    assert [stored_rows(points).item() for points in opened] == [0.5, 2.5, 1.5]
    (tmp_path / "b.csv").write_text("x\n33.5\n")
    assert values_of(tmp_path / "b.csv", convert_in=tmp_path / "c") == [33.5]
    assert len(list(tmp_path.glob("c/*"))) == 3


@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_times_keep_their_year(store_schema, tmp_path):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 2)]
    table = pa.table({"x": [0.5, 1.5], "until": times})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": store_schema}
    pq.write_table(table, tmp_path / "t.parquet", **options)
    job = write_job(tmp_path, "t.parquet", output={"export": "parquet", "carry": ["until"]})
    assert pq.read_table(run(job).folder / "labels.parquet")["until"] == table["until"]


def test_ids_whose_types_differ_between_files_work_or_name_the_cause(tmp_path):
    parquet(tmp_path / "t/a.parquet", 0.5, id=[1])
    parquet(tmp_path / "t/b.parquet", 1.5, id=[2.0])
    job = write_job(tmp_path, "t", input={"id_column": "id"}, output={"export": "parquet"})
    assert pd.read_parquet(run(job).folder / "labels.parquet")["id"].tolist() == [1, 2]
    parquet(tmp_path / "t/a.parquet", 0.5, id=[2**60 + 1])
    assert "a.parquet, row 0: column 'id' has the type int64" in refusal("run", job, code=3)


def test_folders_on_s3_follow_the_same_rules(s3, tmp_path):
    parquet(tmp_path / "t/k=09/000000_0", 0.5)
    parquet(tmp_path / "t/k=10/a.parquet", 1.5)
    s3.put(f"{tmp_path}/t", "bucket/listed", recursive=True)
    s3.pipe({"bucket/listed/k=10/": b"", "bucket/listed/k=10_$folder$": b""})
    for pattern in ("", "/", "/*", "/k=*/*", "/**"):
        assert values_of(f"s3://bucket/listed{pattern}") == [0.5, 1.5]
    assert values_of("s3://bucket/listed/*/*.parquet") == [1.5]
    s3.pipe("bucket/listed/_temporary/0/b.parquet", b"PAR1")
    with pytest.raises(InputNotReadyError):
        open_points("s3://bucket/listed")


def test_one_object_on_s3_needs_no_right_to_list(s3, tmp_path, monkeypatch):
    s3.put(str(parquet(tmp_path / "t.parquet", 0.5, 1.5)), "bucket/shared/t.parquet")
    s3.pipe("bucket/shared/t.csv", b"x\n0.5\n1.5\n")
    denial = Answer(403, b"<Error><Code>AccessDenied</Code><Message>Denied</Message></Error>")

    def deny_listings(request, answer):
        if "list-type" in request.path or answer.status == 404:
            return denial
        return None

    with Relay(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])) as relay:
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": relay.url})
        relay.fault = deny_listings
        for name in ("t.parquet", "t.csv"):
            assert run(write_job(tmp_path, f"s3://bucket/shared/{name}")).summary["n_rows"] == 2
            shutil.rmtree(tmp_path / "runs")
        for name in ("shared", "shared/*.csv", "shared/absent.csv"):
            job = write_job(tmp_path, f"s3://bucket/{name}")
            assert "permissions" in refusal("run", job, code=3)


def test_a_scenes_side_files_are_no_bands_but_count_in_its_fingerprint(tmp_path):
    import rasterio

    profile = {"width": 4, "height": 4, "count": 1, "dtype": "uint8"}
    for band in ("B1", "B2"):
        grid = rasterio.Affine(10, 0, 0, 0, -10, 0)
        with rasterio.open(tmp_path / f"s_{band}.TIF", "w", transform=grid, **profile) as raster:
            raster.write(np.arange(16, dtype="u1").reshape(1, 4, 4))
    for name in ("s_MTL.txt", "s_MTL.xml", "s_stac.json", "s_thumb.jpeg", "s.png", "s.qml"):
        (tmp_path / name).write_text("words")
    paths = tmp_path, tmp_path / "*.TIF", tmp_path / "s_B1.TIF"
    assert open_points(tmp_path).feature_names == ("B1", "B2")
    before = list(map(fingerprint_input, paths))
    nodata = '<PAMRasterBand band="1"><NoDataValue>3</NoDataValue></PAMRasterBand>'
    (side := tmp_path / "s_B1.TIF.aux.xml").write_text(f"<PAMDataset>{nodata}</PAMDataset>")
    assert not set(before) & set(map(fingerprint_input, paths))
    labels = KMeans(2).fit(tmp_path).labels_
    side.write_text("<PAMDataset/>")
    with pytest.raises(DataError, match=r"aux\.xml has changed"):
        labels.compute()


def test_a_lost_chunk_of_ids_is_an_error(tmp_path):
    group = zarr.create_group(tmp_path / "x.zarr")
    group.create_array("points", data=blobs(40)[0])
    group.create_array("ids", data=np.arange(1, 41), chunks=(10,))
    (tmp_path / "x.zarr/ids/c/1").unlink()
    with pytest.raises(DataError, match="lacks the chunk c/1"):
        open_points(tmp_path / "x.zarr", array="points", id_column="ids")


def test_a_missing_extra_gets_a_command_that_works_in_a_clone(monkeypatch):
    def absent(protocol):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr(fsspec, "get_filesystem_class", absent)
    monkeypatch.setitem(sys.modules, "onnx", None)
    uses = {"s3": lambda: filesystem("s3://a/b"), "onnx": lambda: import_extra("onnx", "onnx", "x")}
    for extra, use in uses.items():
        with pytest.raises(SettingError) as raised:
            use()
        assert f"Install the extra `{extra}` of kmeans-dask" in str(raised.value)
        assert f"`pip install '.[{extra}]'` in a clone of kmeans-dask" in str(raised.value)
