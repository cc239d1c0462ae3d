"""How often a job reads its store, counted by the server."""

import json
import threading
import time

import numpy as np
import pytest
from sklearn.datasets import make_circles

from servers import Served
from support import NO_CACHE, blobs, cli, refusal, run, store, write_job


@pytest.mark.parametrize("init", ["auto", "previous"])
def test_a_scaled_streamed_job_reads_at_most_five_times_besides_iterating(init, tmp_path):
    store(tmp_path / "x.zarr", blobs(30_000, k=8, spread=2)[0], 3000)
    with Served(tmp_path) as server:
        job = write_job(
            tmp_path,
            f"{server.url}/x.zarr",
            8,
            features={"scale": "standard"},
            model={"init": init},
            output={"report": True, "export": "parquet"},
            compute={"memory_limit": NO_CACHE, "spill": "none"},
        )
        for seed, most in enumerate((4, 5)):
            server.gets.clear()
            done = run(job, "--set", f"seed={seed}")
            reads = {server.gets[f"/x.zarr/c/{block}/0"] for block in range(10)}
            assert (
                0
                < min(reads) - done.summary["n_iter"]
                <= max(reads) - done.summary["n_iter"]
                <= most
            )


@pytest.mark.parametrize("sample_size", [None, "auto", 0.25])
def test_a_default_job_that_keeps_nothing_reads_its_store_few_times(sample_size, tmp_path):
    store(tmp_path / "x.zarr", blobs(100_000, 8, k=30, spread=1.5)[0].astype("f4"), 20_000)
    with Served(tmp_path) as server:
        sections = {"features": {"scale": "standard"}, "model": {"sample_size": sample_size}}
        compute = {"memory_limit": NO_CACHE, "spill": "none"}
        job = write_job(tmp_path, f"{server.url}/x.zarr", 100, compute=compute, **sections)
        plan = json.loads(cli("run", job, "--dry-run", "--json").stdout)
        said = cli("run", job, "--dry-run").stdout
        server.gets.clear()
        done = run(job)
        [served] = {server.gets[f"/x.zarr/c/{block}/0"] for block in range(5)}
    assert plan["least_reads"] <= served <= (4 if sample_size else 8)
    assert ("reads of the input: 4. " in said) == (plan["most_reads"] == 4) == bool(sample_size)
    assert done.bytes == run(write_job(tmp_path, "x.zarr", 100, "roomy", **sections)).bytes


@pytest.mark.parametrize(("limit", "spill"), [("4GB", "auto"), (NO_CACHE, "s"), (NO_CACHE, "none")])
def test_the_manifest_the_log_and_the_plan_give_the_reads(limit, spill, tmp_path):
    rows = blobs(30_000, k=8, spread=2)[0].astype("f4")
    store(tmp_path / "x.zarr", rows, 3000)
    with Served(tmp_path) as server:
        sections = {"features": {"scale": "standard"}, "output": {"report": True}}
        compute = {"memory_limit": limit, "spill": spill}
        job = write_job(tmp_path, f"{server.url}/x.zarr", 8, compute=compute, **sections)
        plan = json.loads(cli("run", job, "--dry-run", "--json").stdout)
        assert not (tmp_path / "s").exists()
        server.gets.clear()
        done = run(job)
        [served] = {server.gets[f"/x.zarr/c/{block}/0"] for block in range(10)}
    reads, log = done.read("manifest.json")["reads"], (done.folder / "run.log").read_text()
    assert plan["least_reads"] <= reads["input_reads"] == served <= plan["most_reads"]
    assert (served == 1) == (plan["most_reads"] == 1) == (spill != "none")
    assert f"was read {'once' if served == 1 else f'{served} times'}" in log
    assert reads["spilled_bytes"] == plan["spilled_bytes"] == rows.nbytes * (spill == "s")
    assert reads["cached_bytes"] == plan["cached_bytes"] == 2 * rows.nbytes * (limit == "4GB")
    assert (reads["bytes_read_from_spill"] > rows.nbytes) == (spill == "s")
    # The folder lies beside the job file.
    assert (tmp_path / "s").exists() == (spill == "s")
    assert not list(tmp_path.glob("s/*"))


@pytest.mark.parametrize(
    ("compute", "words"),
    [
        ({"spill": "s3://bucket/scratch"}, "own disk"),
        ({"spill": "x.zarr/scratch"}, "compute.spill lies inside input.path"),
        ({"spill": "off"}, "./off"),
        ({"spill": False}, "auto, none"),
        ({"spill": "None"}, "auto, none"),
        ({"spill_limit": "plenty"}, "such as 4GB"),
    ],
)
def test_spill_settings_that_are_refused(compute, words, tmp_path):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", blobs(99)[0]), compute=compute)
    assert words in refusal("run", job, code=2)


class Crowded(Served):
    """It holds each request for a chunk a while, and notes the most that wait at once."""

    def __init__(self, folder):
        super().__init__(folder)
        self.waiting, self.most, self.counting = 0, 0, threading.Lock()

    def answer_to(self, request):
        if request.command == "GET" and "/c/" in request.path:
            with self.counting:
                self.waiting += 1
                self.most = max(self.most, self.waiting)
            time.sleep(0.2)
            with self.counting:
                self.waiting -= 1
        return super().answer_to(request)


def test_one_thread_keeps_several_requests_in_flight(tmp_path):
    store(tmp_path / "x.zarr", blobs(32_000)[0], 2000)
    with Crowded(tmp_path) as server:
        run(write_job(tmp_path, f"{server.url}/x.zarr", compute={"workers": 1}))
    assert 4 <= server.most <= 8


def test_scores_in_a_kernels_input_take_no_read_of_their_own(tmp_path):
    store(tmp_path / "x.zarr", make_circles(6000, noise=0.04, factor=0.5, random_state=0)[0], 2000)
    with Served(tmp_path) as server:
        job = write_job(tmp_path, f"{server.url}/x.zarr", features={"nystroem": {}})
        metrics = run(job).read("metrics.json")
        assert server.gets["/x.zarr/c/0/0"] == 1
    assert metrics["score_space"] == "kernel"
    assert metrics["input_scores"]["silhouette"] < 0.2 < 0.9 < metrics["scores"]["silhouette"]


@pytest.mark.parametrize("limit", ["650MB", "700MB", "775MB"])
def test_the_projected_reads_include_rows_that_the_search_evicts(limit, tmp_path):
    np.save(tmp_path / "x.npy", blobs(20_000, 384, k=40, spread=1)[0].astype("f4"))
    compute = {"memory_limit": limit, "workers": 2}
    job = write_job(tmp_path, "x.npy", 40, model={"metric": "cosine"}, compute=compute)
    plan = json.loads(cli("run", job, "--dry-run", "--json").stdout)
    reads = run(job).read("manifest.json")["reads"]["input_reads"]
    assert plan["least_reads"] < reads <= plan["most_reads"]
    assert limit == "650MB" or plan["most_reads"] <= 3  # Under the others, all rows are cached.
