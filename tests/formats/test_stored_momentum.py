"""The stored forms that came with momentum and `stop_reason`. Never write the samples again.

`v1-momentum` holds two checkpoints of one fit of `ROWS`, after its first and second iteration, and
in `expected.json` what that fit gave. A resumed fit does not search for initial centres.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from kmeans_dask import KMeans, dump_state, load_state
from support import cli, run

MOMENTUM, JOBS = (Path(__file__).with_name(f"v1-{name}") for name in ("momentum", "jobs"))
#: A bit generator's raw stream is the same in every version of NumPy.
ROWS = np.random.PCG64(0).random_raw((40_000, 4)) / 2.0**64
SETTINGS = {"n_clusters": 6, "min_improvement": 1e-9, "tol": 0, "max_iter": 4}


@pytest.mark.parametrize("iteration", [1, 2])
def test_a_checkpoint_with_momentum_resumes_to_the_same_result(iteration):
    expected = json.loads((MOMENTUM / "expected.json").read_text())
    state = load_state(dump_state(load_state((MOMENTUM / f"{iteration}.npz").read_bytes())))
    assert state.current.initial_inertia == expected["initial_inertia"]
    assert state.current.lookahead.tolist() == expected["lookahead"][iteration - 1]
    model = KMeans(**SETTINGS | {"max_iter": iteration + 1}).fit(ROWS, resume=state)
    assert model.cluster_centers_.tolist() == expected["centres"][iteration]


def test_every_command_takes_a_run_without_a_stop_reason(tmp_path):
    jobs = shutil.copytree(JOBS, tmp_path / "jobs")
    job, old = jobs / "raster.yaml", min(jobs.glob("runs/raster/2*"))
    assert "stop_reason" not in json.loads((old / "metrics.json").read_text())
    settings = "--set", f"output.metrics_file={jobs}/raster.prom"
    new = run(job, "--force", *settings)
    assert new.read("metrics.json")["stop_reason"] == "converged"
    compared = json.loads(cli("compare", old, new.folder, "--json").stdout)
    assert not {"model.sample_size", "model.min_improvement"} & set(compared["settings"])
    for command in ("pin", "unpin", "promote"):
        cli(command, job, old.name)
    skipped = run(job, *settings)
    assert (skipped.status, skipped.folder) == ("skipped", old)
    assert "Skipped" in cli("run", job).stderr
    assert "(latest)" in cli("runs", job).stdout
    cli("predict", old, jobs / "scene.tif", jobs / "out.zarr")
