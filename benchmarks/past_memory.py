"""Default scaled jobs, with labels, scores and a report, on data five times their cache or more."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import zarr

from benchmarks.harness import COMMAND, print_header, print_row, run_sections, usage_of
from benchmarks.workloads import Rows, gaussians, photo_patches
from tests.servers import Answer, Served

#: They leave the cache about 40 MB, 180 MB and 9 GB. Each workload's rows take about 1 GB.
TIGHT, LIMIT, ROOMY = "700MB", "940MB", "16GB"
LATENCY = 0.03
WORKLOADS: dict[str, Callable[[float], tuple[Rows, int]]] = {
    "table": lambda share: (gaussians(int(share * 8_000_000), 32, 128, 1.0), 64),
    "pixels": lambda share: (photo_patches(int(share * 80_000_000), 1), 16),
    "patches": lambda share: (photo_patches(int(share * 2_400_000), 6), 512),
}
#: Values in a stored chunk: 4 MB.
CHUNK_VALUES = 2**20


class Done(NamedTuple):
    seconds: float
    peak_mb: float
    manifest: dict[str, Any]
    digest: str


@contextmanager
def stored(name: str, share: float = 1) -> Iterator[tuple[Path, int]]:
    """A folder that holds x.zarr, and k."""
    rows, k = WORKLOADS[name](share)
    with tempfile.TemporaryDirectory() as folder:
        chunks = (CHUNK_VALUES // rows.shape[1], rows.shape[1])
        zarr.create_array(f"{folder}/x.zarr", data=rows, chunks=chunks)
        del rows
        yield Path(folder), k


def run(folder: Path, k: int, path: str = "x.zarr", **compute: str) -> Done:
    job = {"input": {"path": path}, "features": {"scale": "standard"}, "compute": compute}
    job |= {"model": {"n_clusters": k, "previous": "none"}, "output": {"keep_last": 1}}
    (file := folder / "job.yaml").write_text(json.dumps(job))
    usage = usage_of(COMMAND, "run", file, "--json", "--quiet", "--force")
    run_folder = Path(json.loads(usage.output)["run_dir"])
    digest = hashlib.sha256()
    for file in sorted(file for file in run_folder.glob("*.zarr/**/*") if file.is_file()):
        digest.update(file.read_bytes())
    manifest = json.loads((run_folder / "manifest.json").read_text())
    return Done(usage.seconds, usage.peak_mb, manifest, digest.hexdigest())


def _warm_up() -> None:
    for name in WORKLOADS:
        with stored(name, 1 / 20) as (folder, k):
            run(folder, k // 8, memory_limit="620MB")


def jobs() -> None:
    _warm_up()
    names = [
        "Workload",
        "Kept",
        "Iterations",
        "Reads",
        "GB read from spill",
        "Peak MB",
        "Seconds",
    ]
    print_header([*names, "Ratio", "Same bytes", "Inertia"])
    for name in WORKLOADS:
        with stored(name) as (folder, k):
            fitting = run(folder, k, memory_limit=ROOMY)
            _report(name, "in memory", fitting, fitting)
            _report(name, "spilled", run(folder, k, memory_limit=LIMIT), fitting)
            _report(name, "read again", run(folder, k, memory_limit=LIMIT, spill="none"), fitting)


def _report(name: str, kept: str, done: Done, fitting: Done) -> None:
    reads = done.manifest["reads"]
    counts = [done.manifest["n_iter"], reads["input_reads"], reads["bytes_read_from_spill"] / 1e9]
    times = [done.seconds, done.seconds / fitting.seconds]
    inertia = f"{done.manifest['inertia']:.7g}"
    is_same = "yes" if done.digest == fitting.digest else "NO"
    print_row([name, kept, *counts, round(done.peak_mb), *times, is_same, inertia])


def latency() -> None:
    """From an HTTP server on loopback, which shares the two cores."""
    print_header(["Workload", "From a folder, s", "With 30 ms a request, s", "Ratio", "Reads"])
    for name in WORKLOADS:
        with stored(name) as (folder, k), Served(folder, mark="Last-Modified") as server:
            server.fault = lambda _, answer: Answer(**vars(answer) | {"delay": LATENCY})
            near = run(folder, k, memory_limit=LIMIT).seconds
            far = run(folder, k, f"{server.url}/x.zarr", memory_limit=LIMIT).seconds
            fetches = [count for path, count in server.gets.items() if "/c/" in path]
            print_row([name, near, far, far / near, sum(fetches) / len(fetches)])


def growth() -> None:
    """Both sizes are past the cache, so that they can be compared. Patches need more memory."""
    print_header(["Workload", "Rows", "Iterations", "Seconds", "Peak MB"])
    for name in WORKLOADS:
        for share in (0.2, 2):
            with stored(name, share) as (folder, k):
                done = run(folder, k, memory_limit=LIMIT if name == "patches" else TIGHT)
            counts = [f"{done.manifest['n_rows']:,}", done.manifest["n_iter"]]
            print_row([name, *counts, done.seconds, round(done.peak_mb)])


if __name__ == "__main__":
    run_sections(__doc__, jobs, latency, growth)
