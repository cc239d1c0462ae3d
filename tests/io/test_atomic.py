"""A write that fails or is killed leaves the earlier result whole, on a disk and on S3."""

import contextlib
import errno
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import s3fs
import xarray as xr
import zarr
from click.testing import CliRunner
from moto.s3.models import s3_backends

from kmeans_dask import KMeans, export_labels, ingest, load_model, write_labels
from kmeans_dask.errors import SettingError
from kmeans_dask.io import atomic
from kmeans_pipeline.cli.main import main
from processes import wait_for
from servers import Answer, Relay
from support import COMMAND, blobs, cli, column, refusal, run, store, write_job

ROWS = blobs(60, d=2, k=3)[0]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*Zarr")


class Writes:
    """Sees each change to a disk or to S3 before it is made, and can make it fail."""

    current = None

    def __init__(self):
        self.seen, self.fails = [], lambda: False

    def before(self, path):
        self.seen.append(str(path))
        if self.fails():
            raise OSError(errno.ENOSPC, "No space left on device")

    def fail_at(self, moment, for_good, pattern=""):
        """Count the changes whose paths match. A failure for good stops all cleaning up too."""
        counted, self.seen = itertools.count(), []

        def fails():
            if re.search(pattern, self.seen[-1]) and next(counted) == moment:
                self.fails = lambda: for_good
                return True
            return False

        self.fails = fails

    def recover(self):
        self.seen, self.fails = [], lambda: False


def audit(event, arguments):
    if not Writes.current:
        return
    if event in ("os.rename", "os.mkdir") or (event == "open" and arguments[2] & os.O_CREAT):
        path = str(arguments[event == "os.rename"])
        if "/out/" in path and not path.endswith(("run.log", ".lock")):
            Writes.current.before(path)


sys.addaudithook(audit)


@pytest.fixture
def writes(monkeypatch):
    monkeypatch.setattr(Writes, "current", writes := Writes())
    call = s3fs.S3FileSystem._call_s3

    async def call_s3(fs, method, *arguments, **options):
        if method.startswith(("put", "copy", "delete")) and ".leases" not in str(options):
            writes.before(options.get("Key"))
        return await call(fs, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call_s3)
    return writes


@pytest.fixture(params=["disk", "s3"])
def out(request, tmp_path):
    if request.param == "disk":
        return f"{tmp_path}/out"
    request.getfixturevalue("s3")
    return f"s3://bucket/{tmp_path.name}"


def files_in(location):
    """On S3, straight from the server's memory."""
    if not location.startswith("s3://"):
        files = (file for file in Path(location).rglob("*") if file.is_file())
        return {str(file.relative_to(location)): file.read_bytes() for file in files}
    prefix = location.removeprefix("s3://bucket/") + "/"
    objects = s3_backends["123456789012"]["aws"].buckets["bucket"].keys
    names = [name for name in list(objects) if name.startswith(prefix)]
    return {name.removeprefix(prefix): objects[name].value for name in names}


def exit_code(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).exit_code


def labels_in(location):
    return zarr.open_group(location, mode="r")["labels"][...].tolist()


def two_models(folder):
    """They give each row of x.zarr opposite labels."""
    store(folder / "x.zarr", column(0, 10, 0, 10), 2)
    KMeans.from_centers(column(0, 10)).save(folder / "a.zarr")
    KMeans.from_centers(column(10, 0)).save(folder / "b.zarr")
    return [0, 1, 0, 1], [1, 0, 1, 0]


EXPORTS = {
    "parquet": {"export": "parquet"},
    "csv": {"export": "csv"},
    "partitioned": {"export": "parquet", "partition_by_cluster": True},
    "geotiff": {"export": "geotiff"},
    "netcdf": {"export": "netcdf"},
    "sample": {},
}
_EXPORTED = r"(labels|sample)\.(parquet|csv|tif|nc)"


def test_a_run_whose_export_fails_leaves_the_earlier_run_published(out, writes, tmp_path):
    cube = xr.DataArray(ROWS.reshape(6, 10, 2), dims=("lat", "lon", "band"), name="v")
    cube.assign_coords(lat=np.arange(6.0), lon=np.arange(10.0)).to_zarr(tmp_path / "cube.zarr")
    store(tmp_path / "x.zarr", ROWS)
    KMeans.from_centers(ROWS[:3]).save(tmp_path / "model.zarr")

    def job_for(kind):
        data = "cube.zarr" if kind in ("geotiff", "netcdf") else "x.zarr"
        curate = {"sample": {"n_rows": 9, "export": True}} if kind == "sample" else {}
        output, model = EXPORTS[kind] | {"path": out}, {"path": "model.zarr"}
        return write_job(tmp_path, data, None, model=model, curate=curate, output=output)

    earlier = run(job_for("partitioned")).summary["run_dir"]
    before, rng = files_in(earlier), random.Random(0)
    for kind in EXPORTS:
        # The fewest writes that such an export makes.
        n_moments = 8 if kind == "partitioned" else 2 if out.startswith("s3") else 6
        writes.fail_at(rng.randrange(n_moments), rng.random() < 0.5, _EXPORTED)
        assert "No space" in refusal("run", job_for(kind), "--force", code=1), kind
        writes.recover()
        assert files_in(earlier) == before
        assert json.loads(files_in(f"{out}/job")["latest.json"])["run"] == Path(earlier).name


def test_predict_that_fails_at_any_moment_leaves_whole_labels(out, writes, tmp_path):
    results, target = two_models(tmp_path), f"{out}/labels.zarr"
    commands = [("predict", tmp_path / f"{m}.zarr", tmp_path / "x.zarr", target) for m in "ab"]
    cli(*commands[0])
    n_moments, rng = len(writes.seen), random.Random(0)
    for moment in rng.sample(range(n_moments), 3):
        other = 1 - results.index(labels_in(target))
        writes.fail_at(moment, for_good=rng.random() < 0.5)
        code = exit_code(*commands[other])
        writes.recover()
        assert labels_in(target) in (results if code else [results[other]])
    cli(*commands[1])
    assert labels_in(target) == results[1]
    assert len(files_in(out)) == 3  # One chunk, and the metadata of the array and of the group.


def test_a_failure_to_store_a_chunk_changes_nothing(out, writes, tmp_path):
    two_models(tmp_path)
    cli("predict", tmp_path / "a.zarr", tmp_path / "x.zarr", f"{out}/labels.zarr")
    before = files_in(out)
    writes.fails = lambda: writes.seen[-1].endswith("/0")
    cli("predict", tmp_path / "b.zarr", tmp_path / "x.zarr", f"{out}/labels.zarr", code=1)
    assert files_in(out) == before


def save_model(number, location, _):
    """The two models differ in every array and in their number."""
    model = KMeans(2 + number, scale="standard" if number else "none", random_state=0)
    model.fit(ROWS + number).save(location)


def save_table(number, location, folder):
    table = pd.DataFrame({"x": [number] * (2 + number), "key": range(number, 2 + 2 * number)})
    table.to_parquet(folder / "t.parquet")
    ingest(folder / "t.parquet", location, id_column="key" if number else None, columns=["x"])


def save_labels(number, location, _):
    write_labels(KMeans.from_centers(ROWS[: 2 + number]), ROWS, location, distances=not number)


def read_model(folder):
    return load_model(folder).transform(ROWS).tolist()


def read_group(folder):
    return {name: a[...].tolist() for name, a in zarr.open_group(folder, mode="r").arrays()}


@pytest.mark.parametrize(
    ("save", "read"),
    [(save_model, read_model), (save_table, read_group), (save_labels, read_group)],
)
def test_s3_holds_the_earlier_or_the_new_group_after_every_request(
    save, read, s3, writes, tmp_path, monkeypatch
):
    monkeypatch.setattr(atomic, "_PARALLEL_REQUESTS", 1)
    target, states = f"s3://bucket/{tmp_path.name}/x.zarr", []
    save(0, tmp_path / "first.zarr", tmp_path)  # As 0.2.0 wrote it, without consolidating.
    s3.put(f"{tmp_path}/first.zarr/", target, recursive=True)
    writes.fails = lambda: states.append(files_in(target))
    save(1, target, tmp_path)
    writes.recover()
    expected = read(tmp_path / "first.zarr"), read(target)
    assert expected[0] != expected[1]
    for number, files in enumerate(states):
        if number == 0 or files != states[number - 1]:
            copies = {f"{tmp_path}/{number}/{name}": data for name, data in files.items()}
            fsspec.filesystem("file", auto_mkdir=True).pipe(copies)
            assert read(tmp_path / str(number)) in expected, sorted(files)


def test_a_table_whose_replacement_was_cut_short_is_read_as_it_was(s3, writes, tmp_path):
    save_table(0, target := "s3://bucket/half/x.zarr", tmp_path)
    writes.fails = lambda: writes.seen[-1] == "half/x.zarr/zarr.json"
    with pytest.raises(OSError, match="No space"):
        save_table(1, target, tmp_path)
    assert KMeans(1).fit(target).cluster_centers_.tolist() == [[0]]


@pytest.mark.parametrize("save", [save_model, save_table])
def test_a_first_write_to_s3_that_was_cut_short_can_be_repeated(save, s3, writes, tmp_path):
    target = f"s3://bucket/{tmp_path.name}/x.zarr"
    writes.fails = lambda: any("/c/" in name for name in files_in(target))
    with pytest.raises(OSError, match="No space"):
        save(1, target, tmp_path)
    writes.recover()
    s3.pipe(f"{target}/notes.txt", b"mine")
    with pytest.raises(SettingError, match="holds something other"):
        save(0, target, tmp_path)
    s3.rm(f"{target}/notes.txt")
    save(0, target, tmp_path)
    save(0, tmp_path / "x.zarr", tmp_path)
    assert read_group(target) == read_group(tmp_path / "x.zarr")
    assert len(files_in(target.rpartition("/")[0])) == len(files_in(f"{tmp_path}/x.zarr"))


def test_predict_to_s3_is_killed_as_it_publishes_and_is_run_again(s3, tmp_path):
    results, target = two_models(tmp_path), "s3://bucket/killed/labels.zarr"
    cli("predict", tmp_path / "a.zarr", tmp_path / "x.zarr", target)
    words, held = ["predict", tmp_path / "b.zarr", tmp_path / "x.zarr", target], []

    def hold_the_last_chunk(request, _):
        is_chunk = request.path.startswith("/bucket/killed/labels.zarr/labels/")
        if request.command == "PUT" and is_chunk and request.path.endswith("/0"):
            held.append(request)
            return Answer(None, delay=600)
        return None

    with Relay(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])) as relay:
        relay.fault = hold_the_last_chunk
        environment = os.environ | {"AWS_ENDPOINT_URL": relay.url}
        with subprocess.Popen([COMMAND, *words], env=environment) as process:
            try:
                wait_for(lambda: held or process.poll() is not None)
            finally:
                process.kill()
    assert held
    assert xr.open_zarr(target)["labels"].to_numpy().tolist() == results[0]
    cli(*words)
    assert labels_in(target) == results[1]
    assert len(files_in("s3://bucket/killed")) == 3


def test_a_partitioned_export_that_was_cut_short_is_unreadable_until_repeated(s3, writes, tmp_path):
    target, labels = "s3://bucket/cut/labels.parquet", tmp_path / "labels.zarr"
    save_labels(0, labels, tmp_path)
    writes.fails = lambda: any("label=" in name for name in files_in(target))
    with pytest.raises(OSError, match="No space"):
        export_labels(labels, target, partition_by_cluster=True)
    writes.recover()
    with pytest.raises(pa.ArrowInvalid):
        pd.read_parquet(target.removeprefix("s3://"), filesystem=s3)
    export_labels(labels, target, partition_by_cluster=True)
    assert len(pd.read_parquet(target.removeprefix("s3://"), filesystem=s3)) == len(ROWS)
    with pytest.raises(SettingError, match="exists"):
        export_labels(labels, target, partition_by_cluster=True)


def test_a_group_with_a_chunk_that_was_never_stored_is_not_published(writes, tmp_path):
    save_labels(0, target := tmp_path / "out/labels.zarr", tmp_path)
    before = files_in(str(target))

    def lose_the_labels():
        if writes.seen[-1].endswith("distance/c/0"):
            next(target.parent.glob(".*/*/labels.zarr/labels/c/0")).unlink()

    writes.fails = lose_the_labels
    with pytest.raises(OSError, match="were not stored"):
        write_labels(KMeans.from_centers(ROWS[:3]), ROWS, target, distances=True)
    assert files_in(str(target)) == before


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_folder_is_put_back_if_its_replacement_cannot_be_renamed(
    can_swap, writes, tmp_path, monkeypatch
):
    save_labels(0, target := tmp_path / "out/labels.zarr", tmp_path)
    earlier, absences = labels_in(target), []
    if not can_swap:
        monkeypatch.setattr(atomic, "_RENAME_EXCHANGE", -1)
    writes.fails = lambda: not target.exists() and (absences.append(1) or len(absences) == 1)
    with contextlib.nullcontext() if can_swap else pytest.raises(OSError, match="No space"):
        save_labels(1, target, tmp_path)
    assert (labels_in(target) != earlier) == can_swap


def test_every_output_is_synced_before_latest_json(tmp_path, monkeypatch):
    synced, fsync = set(), os.fsync

    def note(descriptor):
        if not (tmp_path / "runs/job/latest.json").exists():
            synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    folder = run(partitioned_job(tmp_path)).folder
    unsynced = [
        p for p in [folder.parent, folder, *folder.rglob("*")] if p.stat().st_ino not in synced
    ]
    assert unsynced == [folder / "run.log"]


def partitioned_job(folder):
    return write_job(folder, store(folder / "x.zarr", ROWS, 20), 3, output=EXPORTS["partitioned"])


def empty(folder):
    for file in folder.rglob("*"):
        if file.is_file() and file.name != "manifest.json":
            file.write_bytes(b"")


DAMAGES = {
    "chunk": lambda folder: (folder / "labels.zarr/labels/c/0").unlink(),
    "partition": lambda folder: shutil.rmtree(folder / "labels.parquet/label=1"),
    "cut short": lambda folder: os.truncate(folder / "metrics.json", 10),
    "power cut": empty,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_run_is_made_again(damage, tmp_path):
    first = run(job := partitioned_job(tmp_path))
    labels = first.labels
    (first.folder / "labels.zarr/.DS_Store").write_text("Finder")
    assert run(job).status == "skipped"
    DAMAGES[damage](first.folder)
    second = run(job)
    assert second.status == "succeeded"
    np.testing.assert_array_equal(second.labels, labels)
    assert "missing or damaged" in refusal("promote", job, first.folder.name, code=2)


def test_a_run_that_lost_its_model_gets_the_same_cluster_numbers_again(tmp_path):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", column(0, 1, 10, 11)))
    run(job, "--set", "model.init=[[10], [0]]")
    empty(run(job, "--set", "model.init=[[0], [10]]").folder)
    assert run(job, "--set", "model.init=[[0], [10]]").centres == [[10.5], [0.5]]


@pytest.mark.parametrize("damage", ["chunk", "power cut"])
def test_a_run_that_recorded_no_sizes_is_checked_too(damage, tmp_path):
    first = run(job := partitioned_job(tmp_path))
    manifest = first.read("manifest.json")
    manifest.pop("sizes", None)
    (first.folder / "manifest.json").write_text(json.dumps(manifest))
    assert run(job).status == "skipped"
    DAMAGES[damage](first.folder)
    assert run(job).status == "succeeded"
