"""Unattended runs: skipping, locks, checks, retention and continuity."""

import json
import resource
import signal

import numpy as np
import pytest
import zarr
from sklearn.datasets import make_moons

from kmeans_dask import KMeans, dump_state
from kmeans_pipeline.runs.history import short_digest
from processes import Command
from support import Run, blobs, cli, column, refusal, run, store, write_job

#: A start and a stop that make a fit take many iterations.
SLOW = {"init": "random", "tol": 0, "max_iter": 150}


def published(folder):
    name = json.loads((folder / "runs/job/latest.json").read_text())["run"]
    latest = Run({"status": None, "run_dir": folder / "runs/job" / name})
    manifest = latest.read("manifest.json")
    assert manifest["status"] == "succeeded"
    assert len(latest.labels) == manifest["n_rows"]
    return latest.folder


def statuses(job):
    return [entry["status"] for entry in json.loads(cli("runs", job, "--json").stdout)]


def test_a_week_of_nights(tmp_path):
    rows = np.random.default_rng(0).random((60_000, 4))
    data = store(tmp_path / "x.zarr", rows[:50_000], 10_000)
    checks = {"checks": {"smallest_share": {"min": 0.001}}}
    job = write_job(tmp_path, data, 30, model=SLOW, evaluate=checks)
    monday = run(job)
    assert published(tmp_path) == monday.folder

    zarr.open(data).append(rows[50_000:])
    assert "the input changed" in cli("run", job, "--dry-run").stdout
    tuesday = run(job)
    assert (tuesday.summary["n_rows"], published(tmp_path)) == (60_000, tuesday.folder)
    assert len(tuesday.read("metrics.json")["drift"]["clusters"]) == 30

    assert "would be skipped" in cli("run", job, "--dry-run").stdout
    assert cli("run", job, "--quiet").output == ""
    wednesday = run(job)
    assert (wednesday.status, wednesday.folder) == ("skipped", tuesday.folder)

    zarr.open(data)[:10_000] = rows[:10_000][::-1]
    thursday = run(job)
    assert (thursday.status, published(tmp_path)) == ("succeeded", thursday.folder)

    zarr.open(data)[:10_000] = rows[:10_000]
    friday = Command(job).until("Iteration 3:")
    friday.process.kill()
    friday.end(-signal.SIGKILL)
    assert published(tmp_path) == thursday.folder

    saturday = Command(job).until("Resuming")
    saturday.process.send_signal(signal.SIGSTOP)
    try:
        assert "Another run" in refusal("run", job, code=75)
    finally:
        saturday.process.send_signal(signal.SIGCONT)
    saturday = saturday.end()
    assert published(tmp_path) == saturday.folder

    zarr.open(data)[0] = 1000
    sunday = run(job, "--set", "model.init=auto", code=4)
    assert "smallest_share" in sunday.summary["error"]
    assert (sunday.status, len(sunday.labels)) == ("failed", 60_000)
    assert published(tmp_path) == saturday.folder
    assert statuses(job) == ["succeeded"] * 3 + ["killed", "succeeded", "failed"]
    assert "succeeded (latest)" in cli("runs", job).stdout


@pytest.mark.parametrize("init", ["auto", "previous"])
@pytest.mark.parametrize("seed", range(3))
def test_cluster_numbers_survive_new_rows(init, seed, tmp_path):
    job = write_job(
        tmp_path, store(tmp_path / "x.zarr", column(0, 1, 10, 11)), model={"init": init}
    )
    first = run(job)
    store(tmp_path / "x.zarr", column(12, 0, 1, 10, 11, 2))
    second = run(job, "--set", f"seed={seed}")
    assert second.centres == [[centre + 0.5] for [centre] in first.centres]
    assert [c["moved"] for c in second.read("metrics.json")["drift"]["clusters"]] == [0.5, 0.5]
    again = run(second.folder / "job.yaml", "--set", f"output.path={tmp_path}/elsewhere")
    assert again.bytes == second.bytes
    assert again.read("metrics.json") == second.read("metrics.json")


def test_cluster_numbers_survive_with_a_kernel(tmp_path):
    rows, _ = make_moons(2000, noise=0.04, random_state=0)
    job = write_job(tmp_path, store(tmp_path / "x.zarr", rows), features={"nystroem": {}})
    first = run(job).labels
    for seed, init in enumerate(["auto", "auto", "previous", "auto"], 1):
        done = run(job, "--set", f"seed={seed}", "--set", f"model.init={init}")
        np.testing.assert_array_equal(done.labels, first)
        assert done.read("metrics.json")["drift"]["largest_move"] == 0


def test_drift_is_checked_once_there_is_a_run_to_compare(tmp_path):
    data = store(tmp_path / "x.zarr", column(0, 1, 10, 11))
    job = write_job(tmp_path, data, evaluate={"checks": {"drift": {"max": 0.1}}})
    assert run(job).status == "succeeded"
    store(data, column(0, 1, 20, 21))
    assert "The check drift allows at most 0.1" in refusal("run", job, code=4)


def test_a_content_fingerprint_ignores_times(tmp_path):
    data = store(tmp_path / "x.zarr", column(0, 1, 10, 11))
    job = write_job(tmp_path, data, input={"fingerprint": "content"})
    run(job)
    store(data, column(0, 1, 10, 11))
    assert run(job, "--set", "compute.workers=1").status == "skipped"
    assert run(job, "--force").status == "succeeded"


def test_keep_last_deletes_only_our_own_and_never_the_latest(tmp_path):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", blobs(50)[0]), output={"keep_last": 1})
    first = run(job)
    (first.folder / "notes.txt").write_text("mine")
    foreign = first.folder.with_name("20200101T000000Z-0123456789ab")
    (foreign / "model.zarr").mkdir(parents=True)
    second, third = run(job, "--force"), run(job, "--force")
    for _ in range(2):
        run(job, "--set", "evaluate.checks.inertia.max=0", code=4)
    assert [path.name for path in first.folder.iterdir()] == ["notes.txt"]
    assert (foreign / "model.zarr").exists()
    assert not second.folder.exists()
    assert (published(tmp_path), statuses(job)) == (third.folder, ["succeeded", "failed"])


@pytest.fixture
def long_job(tmp_path):
    data = store(tmp_path / "x.zarr", np.random.default_rng(0).random((60_000, 4)), 10_000)
    return write_job(tmp_path, data, 30, model=SLOW | {"n_init": 2})


def test_input_that_changes_during_a_run_is_not_published(long_job, tmp_path):
    command = Command(long_job).until("iteration 2:")
    command.process.send_signal(signal.SIGSTOP)
    zarr.open(tmp_path / "x.zarr")[0] = 0.5
    command.process.send_signal(signal.SIGCONT)
    command.end(75)
    assert "changed during the run" in command.log
    assert not (tmp_path / "runs/job/latest.json").exists()


@pytest.mark.parametrize(
    ("moment", "sent", "code"),
    [
        ("Initialisation 1, iteration 2:", signal.SIGKILL, -signal.SIGKILL),
        ("Initialisation 2, iteration 2:", signal.SIGTERM, 143),
        ("Initialisation 1, iteration 9:", signal.SIGINT, 130),
        ("Stage: label", signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_a_stopped_run_resumes_to_the_same_bytes(long_job, moment, sent, code):
    unbroken = run(long_job, "--set", "name=unbroken")
    command = Command(long_job, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    command.until(moment).process.send_signal(sent)
    command.end(code)
    resumed = run(long_job)
    assert resumed.summary["resumed_from"] is not None
    assert (
        resumed.iterations
        == unbroken.iterations[len(unbroken.iterations) - len(resumed.iterations) :]
    )
    assert len(resumed.iterations) <= len(unbroken.iterations) - resumed.summary["resumed_from"]
    assert resumed.iterations[:1] != unbroken.iterations[:1] or not resumed.summary["resumed_from"]
    assert resumed.bytes == unbroken.bytes
    assert statuses(long_job) == ["killed" if code < 0 else "interrupted", "succeeded"]


@pytest.mark.parametrize("change", ["damage", "settings", "data"])
def test_a_checkpoint_that_does_not_hold_is_passed_over(long_job, change, tmp_path):
    command = Command(long_job).until("iteration 5:")
    command.process.terminate()
    command.end(143)
    checkpoints = list(tmp_path.glob("runs/job/checkpoints/*"))
    assert checkpoints
    for path in checkpoints if change == "damage" else ():
        data = bytearray(path.read_bytes())
        data[1000] ^= 1
        path.write_bytes(data)
    if change == "data":
        zarr.open(tmp_path / "x.zarr")[0] = 0.5
    done = run(long_job, "--set", f"seed={int(change == 'settings')}")
    assert done.summary["resumed_from"] is None


def test_a_checkpoint_of_data_that_the_fingerprint_missed_is_passed_over(tmp_path):
    rows, _ = blobs(500)
    job = write_job(tmp_path, store(tmp_path / "x.zarr", rows), 5)
    first = run(job)
    states = []
    KMeans(5).fit(rows + 100, callback=states.append)
    key = short_digest([first.read("manifest.json")["fingerprint"], None])
    (checkpoints := tmp_path / "runs/job/checkpoints").mkdir()
    (checkpoints / f"{key}-a.npz").write_bytes(dump_state(states[-1]))
    again = run(job, "--force")
    assert (again.summary["resumed_from"], again.bytes) == (None, first.bytes)
    assert "other data" in again.read("manifest.json")["warnings"][0]


def test_a_full_disk_is_a_clear_error_and_spares_earlier_runs(tmp_path):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", blobs(200_000)[0]), 5)
    first = run(job)
    limit = (20_000, 20_000)  # A file that grows past this fails to write, as on a full disk.
    command = Command(
        job, "--force", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    command.end(1)
    assert "The disk is full" in command.log
    assert published(tmp_path) == first.folder
