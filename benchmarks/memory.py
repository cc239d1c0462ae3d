"""Whole jobs on data larger than their memory. They need about 30 GB of temporary disk."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from benchmarks.harness import COMMAND, Usage, print_header, print_row, run_sections, usage_of
from benchmarks.limits import cases, grid, uneven
from benchmarks.table_memory import long_export, long_text, partitioned_export, wide_tables
from kmeans_dask import write_example


def _job(folder: str, k: int, **sections: Any) -> tuple[Usage, dict[str, Any]]:
    """Run a job on the folder's x.zarr. Returns its usage and its metrics."""
    job, path = {"input": {"path": "x.zarr"}, "model": {"n_clusters": k}}, Path(folder, "job.yaml")
    path.write_text(json.dumps(job | {"compute": {"memory_limit": "2GB"}} | sections))
    usage = usage_of(COMMAND, "run", path, "--json", "--quiet")
    metrics = Path(json.loads(usage.output)["run_dir"], "metrics.json")
    return usage, json.loads(metrics.read_text())


def _report(name: str, usage: Usage, metrics: dict[str, Any]) -> None:
    print_header(["Job", "Seconds", "Peak MB", "Processes", "Iterations", "ARI"])
    ari = metrics["scores"].get("ari", "")
    print_row([name, usage.seconds, round(usage.peak_mb), usage.processes, metrics["n_iter"], ari])


def _example(name: str, kind: str, k: int, shape: dict[str, int], **sections: Any) -> Usage:
    with tempfile.TemporaryDirectory() as folder:
        write_example(kind, f"{folder}/x.zarr", **shape)
        usage, metrics = _job(folder, k, evaluate={"reference": "labels"}, **sections)
    _report(name, usage, metrics)
    return usage


def workers() -> None:
    """Four processes in all means that no worker was restarted: the fourth is Python's tracker."""
    compute = {"scheduler": "local", "workers": 2, "memory_limit": "1GB"}
    shape = {"rows": 80_000_000, "features": 32, "clusters": 20}
    _example("10 GB on two workers of 1 GB", "blobs", 20, shape, compute=compute)


def billion() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_example("photo", f"{folder}/photo.zarr")
        pixels, rng = zarr.open(f"{folder}/photo.zarr")["points"][...], np.random.default_rng(0)
        side = 4_000_000
        array = zarr.create_array(
            f"{folder}/x.zarr", shape=(10**9, 3), chunks=(side, 3), dtype="u1", compressors=None
        )
        for start in range(0, 10**9, side):
            array[start : start + side] = pixels.take(rng.integers(len(pixels), size=side), axis=0)
        _report("A billion pixels", *_job(folder, 16))


def circles() -> None:
    features = {"nystroem": {"kernel": "adaptive"}}
    _example("Fifty million rows of circles", "circles", 2, {"rows": 50_000_000}, features=features)


def raster() -> None:
    _example("A raster of 10,000 × 10,000 × 6", "raster", 5, {"rows": 10**8})


if __name__ == "__main__":
    run_sections(
        __doc__,
        workers,
        billion,
        circles,
        raster,
        grid,
        cases,
        uneven,
        wide_tables,
        long_export,
        long_text,
        partitioned_export,
    )
