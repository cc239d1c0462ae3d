"""Delta Lake and Iceberg tables give the rows that their own libraries give."""

import json
import os
import random
import struct
import sys
import uuid
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyarrow import orc
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestWriterV2,
)
from pyiceberg.typedef import Record
from pyiceberg.types import DoubleType
from pyroaring import BitMap

from kmeans_dask import KMeans, ingest, open_points
from kmeans_dask.errors import DataError, SettingError
from kmeans_pipeline import attempt
from support import cli, refusal, run, stored_rows, write_job

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:Delete operation did not match"
)
KEYS = ["09", "a b", "50%20/x", None]


def rows(first, count):
    ids = np.arange(first, first + count)
    keys = pa.array([KEYS[i % 4] for i in ids], pa.string())
    return pa.table({"id": ids, "x": ids + 0.5, "k": keys})


class Delta:
    def __init__(self, location, tmp_path, partitioned=False, **configuration):
        self.location = location
        self.storage = {"AWS_ALLOW_HTTP": "true"} if location.startswith("s3") else None
        self.options = {"storage_options": self.storage, "partition_by": ["k"] * partitioned}
        write_deltalake(location, rows(0, 8), configuration=configuration or None, **self.options)

    @property
    def table(self):
        return DeltaTable(self.location, storage_options=self.storage)

    def append(self, table):
        write_deltalake(self.location, table, mode="append", **self.options)

    def overwrite(self, table):
        write_deltalake(self.location, table, mode="overwrite", **self.options)

    def delete(self, condition):
        self.table.delete(condition)

    def compact(self):
        self.table.optimize.compact()
        self.table.create_checkpoint()

    def state(self):
        return self.table.version(), pa.table(self.table.scan())


class Iceberg:
    def __init__(self, location, tmp_path, partitioned=False):
        self.location = location
        s3 = {"s3.endpoint": os.environ["AWS_ENDPOINT_URL"]} if location.startswith("s3") else {}
        s3["py-io-impl"] = "pyiceberg.io.fsspec.FsspecFileIO"
        self.catalog = SqlCatalog("tests", uri=f"sqlite:///{tmp_path}/catalog.db", **s3)
        self.catalog.create_namespace("n")
        self.table = self.catalog.create_table("n.t", rows(0, 0).schema, location=location)
        if partitioned:
            self.table.update_spec().add_identity("k").commit()
        self.append, self.overwrite = self.table.append, self.table.overwrite
        self.delete = self.table.delete
        self.append(rows(0, 8))

    def compact(self):
        self.overwrite(self.state()[1])

    def state(self):
        return self.table.current_snapshot().snapshot_id, self.table.scan().to_arrow()


def assert_rows(path, expected, features=("x",), **settings):
    points = open_points(path, columns=features, id_column="id", carry=["k"], **settings)
    ours = pd.DataFrame(stored_rows(points), columns=features)
    for column in (points.dataset.ids, *points.dataset.carried):
        ours[column.name] = column.reader()(slice(0, points.n_rows)).to_pylist()
    theirs = pd.DataFrame(expected.to_pydict())[ours.columns].astype(dict.fromkeys(features, float))
    pd.testing.assert_frame_equal(*(t.sort_values("id", ignore_index=True) for t in (ours, theirs)))


@pytest.mark.parametrize(("seed", "is_remote"), [(0, False), (1, False), (2, False), (3, True)])
@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_random_histories_give_the_librarys_rows(kind, seed, is_remote, tmp_path, request):
    rng = random.Random(seed)
    if is_remote:
        request.getfixturevalue("s3")
    location = f"s3://bucket/{kind.__name__}" if is_remote else str(tmp_path / "my table")
    table, states = kind(location, tmp_path, partitioned=bool(seed % 2)), []
    steps = ["append", "delete", "compact", "overwrite", *rng.choices(["append", "delete"], k=1)]
    for number, step in enumerate(rng.sample(steps, len(steps)), 1):
        if step == "delete":
            table.delete(f"id = {rng.choice(table.state()[1]['id'].to_pylist())}")
        else:
            getattr(table, step)(*[rows(10 * number, rng.randint(4, 9))] * (step != "compact"))
        states.append(table.state())
        assert_rows(location, states[-1][1])
    version, expected = rng.choice(states[:-1])
    assert_rows(location, expected, version=version)


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_a_part_of_a_table_is_refused(kind, tmp_path):
    table = kind(str(tmp_path / "lake/t"), tmp_path, partitioned=True)
    table.overwrite(rows(10, 4))
    file = next(tmp_path.glob("lake/t/**/k=09/*.parquet"))
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/part").symlink_to(file.parent)
    inside = [file, file.parent, "lake/t/**/*.parquet", "lake", "lake/*/*/*.parquet", "linked"]
    for path in inside:
        with pytest.raises(DataError, match=r"lake/t is a table.*deleted rows"):
            open_points(tmp_path / path)
    with pytest.raises(DataError, match="deleted rows"):
        open_points(table.location, format="parquet")
    with pytest.raises(DataError, match="version 77 of"):
        open_points(table.location, version=77)
    assert ingest(table.location, tmp_path / "t.zarr").n_rows == 4
    assert "- x\n" in cli("init", table.location).stdout


def test_hudi_and_settings_for_another_format_are_refused(tmp_path):
    pq.write_table(rows(0, 4), tmp_path / "a.parquet")
    with pytest.raises(SettingError, match="version is only for"):
        open_points(tmp_path, version=1)
    with pytest.raises(DataError, match="not the top folder"):
        open_points(tmp_path, format="delta")
    (tmp_path / ".hoodie").mkdir()
    with pytest.raises(DataError, match="Hudi"):
        open_points(tmp_path)


@pytest.mark.parametrize(("kind", "package"), [(Delta, "deltalake"), (Iceberg, "pyiceberg")])
def test_a_missing_extra_is_named(kind, package, tmp_path, monkeypatch):
    job = write_job(tmp_path, kind(str(tmp_path / "t"), tmp_path).location)
    monkeypatch.setitem(sys.modules, package, None)
    assert f"the extra `{kind.__name__.lower()}`" in refusal("run", job, code=2)


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_a_commit_in_mid_run_does_not_disturb_it(kind, tmp_path, monkeypatch):
    table = kind(str(tmp_path / "t"), tmp_path)
    version, _ = table.state()
    job, open_input = write_job(tmp_path, "t", input={"columns": ["x"]}), attempt.open_input
    with monkeypatch.context() as patch:
        commit_first = lambda *a, **k: table.overwrite(rows(20, 5)) or open_input(*a, **k)  # noqa: E731
        patch.setattr(attempt, "open_input", commit_first)
        first = run(job)
    assert first.summary["n_rows"] == 8
    assert first.read("manifest.json")["input"]["version"] == version
    assert [run(job).summary["n_rows"], run(job).status] == [5, "skipped"]
    assert run(first.folder / "job.yaml", "--set", "name=again").bytes == first.bytes


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_an_incremental_run_reads_only_a_tables_new_files(kind, tmp_path):
    table = kind(str(tmp_path / "t"), tmp_path, partitioned=True)
    KMeans.from_centers([[0], [9]]).save(tmp_path / "model.zarr")
    settings = {
        "input": {"id_column": "id", "columns": ["x"]},
        "model": {"path": "model.zarr", "n_clusters": None},
        "output": {"export": "csv", "carry": ["k"]},
    }
    job = write_job(tmp_path, "t", **settings)
    incremental = "--set", "name=new", "--set", "output.incremental=true"
    run(job, *incremental)
    table.append(rows(20, 1))
    table.delete("id = 1")
    ours, full = run(job, *incremental), run(job)
    assert "Read 2 of 5 files" in (ours.folder / "run.log").read_text()
    assert ours.read("metrics.json") == full.read("metrics.json")
    assert (ours.folder / "labels.csv").read_text() == (full.folder / "labels.csv").read_text()


def add_deletion_vector(folder, positions):
    """deltalake reads deletion vectors but writes none, so this commits one as Databricks does."""
    log = sorted(folder.glob("_delta_log/*.json"))
    actions = map(json.loads, log[0].read_text().splitlines())
    add = next(action["add"] for action in actions if "add" in action)
    bitmap = struct.pack("<iqi", 1681511377, 1, 0) + BitMap(positions).serialize()
    file = folder / f"deletion_vector_{uuid.uuid4()}.bin"
    framing = struct.pack(">bi", 1, len(bitmap)), struct.pack(">I", zlib.crc32(bitmap))
    file.write_bytes(bitmap.join(framing))
    vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(positions)}
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    commit = [{"remove": remove}, {"add": add | {"deletionVector": vector}}]
    (folder / f"_delta_log/{len(log):020}.json").write_text("\n".join(map(json.dumps, commit)))


@pytest.mark.parametrize("positions", [[0], [2, 3, 4, 5, 10], [6, 7, 8, 9, 10, 11]])
def test_rows_under_a_deletion_vector_do_not_count(positions, tmp_path):
    from deltalake import WriterProperties

    options = {"configuration": {"delta.enableDeletionVectors": "true"}}
    groups = WriterProperties(max_row_group_size=3)
    write_deltalake(folder := tmp_path / "a t", rows(0, 12), writer_properties=groups, **options)
    job = write_job(tmp_path, folder, input={"chunk_rows": 2, "columns": ["x"]})
    run(job)
    add_deletion_vector(folder, positions)
    expected = pa.table(DeltaTable(folder).scan())
    assert len(expected) == 12 - len(positions)
    assert_rows(folder, expected)
    whole = KMeans(2).fit(expected.select(["x"])).labels_
    np.testing.assert_array_equal(run(job, "--set", "model.previous=none").labels, whole)


@pytest.mark.parametrize("mode", ["name", "id"])
def test_deltas_column_mapping_is_followed(mode, tmp_path):
    table = Delta(str(tmp_path / "t"), tmp_path, True, **{"delta.columnMapping.mode": mode})
    assert "x" not in pq.read_schema(table.table.file_uris()[0]).names
    assert_rows(table.location, table.state()[1])


def test_a_column_that_delta_added_later_is_missing_in_earlier_rows(tmp_path):
    table = Delta(str(tmp_path / "t"), tmp_path)
    wider = rows(10, 2).append_column("y", [[1.5, 2.5]])
    write_deltalake(table.location, wider, mode="append", schema_mode="merge")
    assert_rows(table.location, table.state()[1], ["x", "y"])


def test_icebergs_columns_go_by_their_ids(tmp_path):
    iceberg = Iceberg(str(tmp_path / "t"), tmp_path)
    table = iceberg.table
    table.update_schema().rename_column("x", "y").commit()
    table.update_schema().add_column("x", DoubleType()).commit()
    table.append(rows(10, 2).append_column("y", [[1.5, 2.5]]))
    assert_rows(iceberg.location, iceberg.state()[1], ["x", "y"])
    table.update_schema().delete_column("x").commit()
    table.update_schema().add_column("x", DoubleType()).commit()
    table.append(rows(20, 2).append_column("y", [[3.5, 4.5]]))
    pq.write_table(rows(30, 2), tmp_path / "imported.parquet")
    table.add_files([str(tmp_path / "imported.parquet")])
    assert_rows(table.metadata_location, iceberg.state()[1], ["x", "y"])


def write_puffin(deletes, path):
    """Write the positions as one deletion vector."""
    bitmap = struct.pack("<iqi", 1681511377, 1, 0) + BitMap(deletes["pos"].to_pylist()).serialize()
    blob = struct.pack(">i", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    entry = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
    entry |= {"offset": 4, "length": len(blob)}
    entry["properties"] = {"referenced-data-file": deletes["file_path"][0].as_py()}
    footer = json.dumps({"blobs": [entry]}).encode()
    path.write_bytes(b"PFA1".join([b"", blob, footer + struct.pack("<ii", len(footer), 0), b""]))


DELETE_WRITERS = {"PARQUET": pq.write_table, "ORC": orc.write_table, "PUFFIN": write_puffin}


@pytest.mark.parametrize(
    ("content", "form"),
    [*(("POSITION_DELETES", form) for form in DELETE_WRITERS), ("EQUALITY_DELETES", "PARQUET")],
)
def test_icebergs_delete_files_are_applied_or_refused(content, form, tmp_path, monkeypatch):
    """pyiceberg's own deletes rewrite files, so this commits a delete file as Spark does."""
    iceberg = Iceberg(str(tmp_path / "t"), tmp_path)
    [task] = iceberg.table.scan().plan_files()
    deletes = pa.table({"file_path": [task.file.file_path] * 2, "pos": [1, 6]})
    DELETE_WRITERS[form](deletes, path := tmp_path / "t/data/deletes")
    file = DataFile.from_args(
        content=DataFileContent[content],
        file_path=str(path),
        file_format=FileFormat[form],
        partition=Record(),
        record_count=2,
        file_size_in_bytes=path.stat().st_size,
    )
    monkeypatch.setattr(ManifestWriterV2, "content", lambda _: ManifestContent.DELETES)
    with iceberg.table.transaction() as commit, commit.update_snapshot().fast_append() as append:
        append.append_data_file(file)
    if content == "EQUALITY_DELETES":
        with pytest.raises(DataError, match="equality deletes"):
            open_points(iceberg.location)
    else:
        assert iceberg.state()[1]["id"].to_pylist() == [0, 2, 3, 4, 5, 7]
        assert_rows(iceberg.location, iceberg.state()[1])


def test_an_iceberg_table_that_was_made_again_in_its_folder_needs_its_metadata_file(tmp_path):
    old = Iceberg(str(tmp_path / "t"), tmp_path)
    old.append(rows(10, 4))
    old.catalog.drop_table("n.t")
    new = old.catalog.create_table("n.t", rows(0, 0).schema, location=old.location)
    new.append(rows(20, 4))
    with pytest.raises(DataError, match="metadata_location"):
        open_points(old.location)
    assert_rows(new.metadata_location, rows(20, 4))


def test_a_dropped_iceberg_tables_rows_are_never_read(tmp_path):
    """With old metadata files pruned, the two tables have no number in common."""
    old = Iceberg(str(tmp_path / "t"), tmp_path)
    for number in range(5):
        old.table.transaction().set_properties(n=str(number)).commit_transaction()
    for file in tmp_path.glob("t/metadata/0000[01]-*.json"):
        file.unlink()
    old.catalog.drop_table("n.t")
    new = old.catalog.create_table("n.t", rows(0, 0).schema, old.location)
    new.append(rows(20, 4))
    with pytest.raises(DataError, match="metadata_location"):
        open_points(old.location)


def test_icebergs_current_snapshot_has_the_current_schema_also_by_its_id(tmp_path):
    iceberg = Iceberg(str(tmp_path / "t"), tmp_path)
    earlier, _ = iceberg.state()
    iceberg.append(rows(10, 4))
    iceberg.table.update_schema().rename_column("x", "y").commit()
    for version, names in ((None, ("y",)), (iceberg.state()[0], ("y",)), (earlier, ("x",))):
        assert open_points(iceberg.location, version=version).feature_names == names


def test_a_vacuumed_version_is_named(tmp_path):
    delta = Delta(str(tmp_path / "t"), tmp_path)
    delta.overwrite(rows(10, 4))
    delta.table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(DataError, match=r"version 0 .*vacuum.*`version`"):
        open_points(delta.location, version=0)
