"""The commands, from generating data to labelling new rows."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
import zarr

from kmeans_dask import KMeans, Listener, load_model
from kmeans_dask.settings import setting
from kmeans_pipeline import compute as limits
from kmeans_pipeline.runner import run_job
from servers import Served
from support import COMMAND, EIGHT, ROOT, blobs, cli, column, refusal, run, store, write_job

EXPECTED = {"eight-points": 43 / 3, "eight-points-stuck": 45.8}


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_each_config_runs(config, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_ROOT", str(tmp_path))
    for line in config.read_text().splitlines():
        if line.startswith("#   kmeans-dask generate"):
            line = line.replace("data/", f"{tmp_path}/").replace("20000000", "100000")
            cli(*line.split()[2:])
    done = run(config, "--set", f"output.path={tmp_path}/runs")
    files = {"job.yaml", "manifest.json", "model.zarr", "labels.zarr", "metrics.json", "run.log"}
    assert files | {"report.html"} <= {path.name for path in done.folder.iterdir()}
    assert done.read("../latest.json") == {"run": done.folder.name}
    assert xr.open_zarr(done.folder / "labels.zarr")["labels"].dtype == np.int32
    assert done.labels.max() == done.summary["n_clusters"] - 1
    if config.stem in EXPECTED:
        assert done.summary["inertia"] == pytest.approx(EXPECTED[config.stem])
    if config.stem in ("moons", "disc-in-ring", "raster", "blobs"):
        assert done.read("metrics.json")["scores"]["ari"] > 0.99


def test_init_run_and_predict(tmp_path):
    rows = blobs()[0] * [1, 1, 1, 500]
    data, new = store(tmp_path / "x.zarr", rows), store(tmp_path / "new.zarr", rows[::-1])
    (tmp_path / "job.yaml").write_text(text := cli("init", data).stdout)
    assert "scale: standard" in text
    done = run(tmp_path / "job.yaml")
    for model in (done.folder, done.folder / "model.zarr", done.folder.parent):
        cli("predict", model, new, tmp_path / "out.zarr")
        np.testing.assert_array_equal(
            zarr.open(tmp_path / "out.zarr")["labels"][:], done.labels[::-1]
        )
    assert "exists" in refusal("predict", done.folder, new, data, code=2)
    narrow = store(tmp_path / "narrow.zarr", EIGHT)
    assert "2 features" in refusal("predict", done.folder, narrow, tmp_path / "o.zarr", code=3)


def test_a_job_labels_new_data_with_a_saved_model(tmp_path):
    fitted = run(write_job(tmp_path, store(tmp_path / "x.zarr", column(0, 1, 10, 11))))
    new = store(tmp_path / "new.zarr", column(3, 4, 9))
    job = write_job(tmp_path, new, None, "labelling", model={"path": "runs/job"})
    done = run(job)
    np.testing.assert_array_equal(done.labels, fitted.labels[[0, 0, 2]])
    assert (done.centres, done.summary["n_iter"]) == (fitted.centres, 0)
    assert run(job).status == "skipped"
    run(tmp_path / "job.yaml", "--set", "model.n_clusters=3")
    assert load_model(run(job).folder / "model.zarr").n_clusters == 3
    assert run(done.folder / "job.yaml").bytes == done.bytes


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (column(0, np.nan, 1), "row 1, column 0"),
        (column(0, 1, -np.inf), "infinity at row 2"),
        (column(0), "1 rows"),
        (np.empty((0, 2)), "is empty"),
    ],
)
def test_bad_data_exits_3_and_leaves_the_last_result(rows, message, tmp_path):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", EIGHT))
    good = run(job)
    before = good.bytes
    store(tmp_path / "x.zarr", rows, 8)
    assert message in refusal("run", job, code=3)
    assert (good.read("../latest.json")["run"], good.bytes) == (good.folder.name, before)


def test_a_job_that_cannot_fit_in_memory_says_so_first(tmp_path):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", EIGHT), compute={"memory_limit": "64MiB"})
    for flags in ([], ["--dry-run"]):
        assert "memory limit is 64.00 MiB" in refusal("run", job, *flags, code=2)


def test_a_jobs_limits_hold_at_every_stage_and_end_with_it(tmp_path):
    seen, limits_seen = set(), set()

    class Watcher(Listener):
        def progress(self, message):
            keys = "kmeans-dask.timeout", "kmeans-dask.memory-limit"
            seen.add(message.partition(" has")[0])
            limits_seen.add(tuple(setting(key) for key in keys))

        notice = progress

    compute, output = {"timeout": 7, "memory_limit": "2GB"}, {"export": "csv"}
    job = write_job(tmp_path, store(tmp_path / "x.zarr", EIGHT), compute=compute, output=output)
    run_job(job, listener=Watcher())
    with Served(tmp_path) as server:  # A skip needs the timeout only for a remote store.
        for _ in range(2):
            run_job(job, {"input.path": f"{server.url}/x.zarr"}, listener=Watcher())
    assert {"Stage: load", "Stage: export", "Skipped: nothing"} <= seen
    assert limits_seen == {(7, "2GB")}
    assert setting("kmeans-dask.timeout") is None


def test_far_more_local_workers_than_cores_are_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CPU_COUNT", 2)
    data = store(tmp_path / "x.zarr", EIGHT)
    job = write_job(tmp_path, data, compute={"scheduler": "local", "workers": 300})
    assert "compute.workers is 300, but this machine has 2 cores" in refusal("run", job, code=2)
    assert not list(tmp_path.glob("runs/job/2*"))
    for allowed in ("compute.workers=8", "compute.scheduler=threads"):
        assert "would run" in cli("run", job, "--set", allowed, "--dry-run").stdout


def test_help_loads_no_numeric_library():
    code = (
        "import sys; from kmeans_pipeline.cli.main import main\n"
        "main(['--help'], standalone_mode=False)\n"
        "print({'numpy', 'dask', 'numba', 'zarr', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("set()\n")


@pytest.mark.parametrize(
    ("name", "sections"),
    [
        ("x.zarr", {"output": {"report": True}, "compute": {"memory_limit": "2GB"}}),
        ("x.csv", {"features": {"impute": "median"}}),
        ("x.npy", {"model": {"path": "model.zarr", "n_clusters": None}}),
    ],
)
def test_a_skip_loads_no_library_that_computes(name, sections, tmp_path):
    KMeans.from_centers(EIGHT[:2]).save(tmp_path / "model.zarr")
    store(tmp_path / "x.zarr", EIGHT)
    np.save(tmp_path / "x.npy", EIGHT)
    np.savetxt(tmp_path / "x.csv", EIGHT + 0.5, delimiter=",", header="x,y", comments="")
    job = write_job(tmp_path, name, **sections)
    cli("run", job)
    code = (
        "import sys; from kmeans_pipeline.cli.main import main\n"
        "main(['run', sys.argv[1], '--json'], standalone_mode=False)\n"
        "print({'sklearn', 'matplotlib', 'dask', 'numba'} & set(sys.modules))"
    )
    result, loaded = subprocess.check_output([sys.executable, "-c", code, job]).splitlines()
    assert (json.loads(result)["status"], loaded) == ("skipped", b"set()")


def test_a_closed_pipe_does_not_fail_a_run(tmp_path):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", EIGHT))
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run([COMMAND, "run", job], stdout=writer, stderr=writer, timeout=120)
    os.close(writer)
    assert (tmp_path / "runs/job/latest.json").exists()
