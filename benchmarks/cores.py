"""How fits and jobs scale with threads and with Dask workers, up to all the cores."""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path

import dask
import zarr
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

from benchmarks import contenders, defaults, workloads
from benchmarks.harness import apart, print_header, print_row, run_sections, timed, usage_of

_COUNTS = [count for count in (1, 2, 4, 8, 16, 32, 64) if count <= CPU_COUNT]
_EXACT = ("pixels", "table", "patches", "embed")
_DEFAULT = [
    name for name in defaults.WORKLOADS if name.startswith(("patches, 5", "table", "pixels, 4"))
]


def _times(workload: str, library: str) -> list[float]:
    """The seconds of one fit for each number of threads."""
    if workload in _EXACT:
        rows, k = workloads.WORKLOADS[workload]()
        fit = contenders.ours if library == "KMeans" else contenders.lloyd
        work = functools.partial(fit, rows, workloads.starting_rows(rows, k), 20)
    else:
        work = functools.partial(defaults.CONTENDERS[library], *defaults.WORKLOADS[workload]())
    work()
    seconds = []
    for count in _COUNTS:
        with dask.config.set(num_workers=count), threadpool_limits(count):
            seconds.append(timed(work)[0])
    return seconds


def fits() -> None:
    """Twenty exact iterations beside scikit-learn, and default fits beside FAISS."""
    print_header(["Seconds (the peer's), by threads", *_COUNTS])
    for workload in (*_EXACT, *_DEFAULT):
        peer = "scikit-learn" if workload in _EXACT else "FAISS"
        ours, theirs = (apart(_times, workload, library) for library in ("KMeans", peer))
        cells = (f"{a:.3g} ({b:.3g})" for a, b in zip(ours, theirs, strict=True))
        print_row([f"{workload}, beside {peer}", *cells])


def jobs() -> None:
    """Whole commands on a Zarr store of 20,000,000 × 48, with k = 256."""
    print_header(["Seconds (load and fit), by threads or workers", *_COUNTS])
    with tempfile.TemporaryDirectory() as folder:
        rows = workloads.gaussians(20_000_000, 48, 500, 1.0)
        zarr.create_array(f"{folder}/x.zarr", data=rows, chunks=(100_000, 48))
        del rows
        os.sync()
        job = {"input": {"path": "x.zarr"}, "model": {"n_clusters": 256, "previous": "none"}}
        (file := Path(folder, "job.yaml")).write_text(json.dumps(job))
        command = [sys.executable, "-c", "from kmeans_pipeline.cli.main import main; main()"]
        command += ["run", file, "--json", "--quiet", "--force", "--set"]
        usage_of(*command, "seed=0")  # This compiles the code.
        for scheduler in ("threads", "local"):
            cells = []
            for count in _COUNTS:
                usage = usage_of(*command, f"compute={{scheduler: {scheduler}, workers: {count}}}")
                manifest = Path(json.loads(usage.output)["run_dir"], "manifest.json")
                timings = json.loads(manifest.read_text())["timings"]
                cells.append(f"{usage.seconds:.3g} ({timings['load'] + timings['fit']:.3g})")
            print_row([f"scheduler: {scheduler}", *cells])


if __name__ == "__main__":
    run_sections(__doc__, fits, jobs)
