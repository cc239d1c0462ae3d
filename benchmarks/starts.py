"""Whole commands on a new machine, whose cache of compiled code is empty, and on a warm one."""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import COMMAND, print_header, print_row, released, run_sections, usage_of
from benchmarks.workloads import gaussians

_SMALL_JOBS = {
    **{
        name: {"model": {"algorithm": name}}
        for name in ("lloyd", "minibatch", "hierarchical", "balanced")
    },
    "kernel": {"features": {"nystroem": {}}},
}
_LIBRARY_FIT = "import sys, numpy, kmeans_dask; kmeans_dask.KMeans(8).fit(numpy.load(sys.argv[1]))"
_RELEASED_COMMAND = "from pipeline.cli.main import main; main()"


def _job(folder: str, path: str, k: int, model: Any = None, **sections: Any) -> tuple[Any, ...]:
    """Write a job file, and return the arguments that run it."""
    model = {"n_clusters": k, "previous": "none", **(model or {})}
    file = Path(folder, "job.yaml")
    file.write_text(json.dumps({"input": {"path": path}, "model": model, **sections}))
    return "run", file, "--quiet"


def _cold_and_warm(name: str, warm_cache: str, repeats: int, *command: Any) -> None:
    pairs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as empty:
            caches = (f"NUMBA_CACHE_DIR={cache}" for cache in (empty, warm_cache))
            pairs.append([usage_of("env", cache, *command).seconds for cache in caches])
    cold, warm = map(statistics.median, zip(*pairs, strict=True))
    print_row([name, cold, warm, cold / warm, cold - warm])


def cold() -> None:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        warming = usage_of("env", f"NUMBA_CACHE_DIR={cache}", COMMAND, "warm")
        print(f"\nkmeans-dask warm took {warming.seconds:.0f} seconds.")
        np.save(f"{folder}/small.npy", gaussians(4000, 12, 8, 2.0))
        np.save(f"{folder}/large.npy", gaussians(6_000_000, 48, 2000, 1.0))
        print_header(["Seconds", "Cold", "Warm", "Ratio", "Difference"])
        for name, sections in _SMALL_JOBS.items():
            job = _job(folder, "small.npy", 8, **sections)
            _cold_and_warm(f"4,000 × 12, {name}", cache, 3, COMMAND, *job, "--force")
        fit = sys.executable, "-c", _LIBRARY_FIT, f"{folder}/small.npy"
        _cold_and_warm("4,000 × 12, a library fit", cache, 3, *fit)
        for compute in ({"scheduler": "threads"}, {"scheduler": "local", "workers": 2}):
            job = _job(folder, "large.npy", 1000, compute=compute)
            name = f"6,000,000 × 48, k = 1,000, {compute['scheduler']}"
            _cold_and_warm(name, cache, 3, COMMAND, *job, "--force")


def release() -> None:
    """The eight-point job with a warm cache, beside release 0.2.0."""
    print_header(["Seconds", "This checkout", "0.2.0", "Ratio"])
    with released() as source, tempfile.TemporaryDirectory() as folder:
        usage_of(COMMAND, "generate", "eight-points", f"{folder}/points.zarr")
        job, path = _job(folder, "points.zarr", 3), f"PYTHONPATH={source}"
        commands = (
            (COMMAND, *job, "--set", "name=ours"),
            ("env", path, sys.executable, "-P", "-c", _RELEASED_COMMAND, *job),
        )
        for name, flags in (("A run", ["--force"]), ("A skip", [])):
            pairs = [[usage_of(*each, *flags).seconds for each in commands] for _ in range(7)]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            print_row([name, ours, theirs, ours / theirs])


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    run_sections(__doc__, cold, release)
