"""How often a job reads its store, counted by the server."""

import pytest

from servers import Served
from support import NO_CACHE, blobs, run, store, write_job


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
            compute={"memory_limit": NO_CACHE},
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
