"""Exact k-means beside its peers. Name sections to run only those."""

import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path

import dask
import numpy as np

from benchmarks import contenders, machine
from benchmarks.contenders import EXACT_PEERS, OTHERS, Array, Contender
from benchmarks.harness import (
    COMMAND,
    apart,
    inertia,
    print_header,
    print_row,
    run_sections,
    timed,
    usage_of,
)
from benchmarks.workloads import WORKLOADS, gaussians, starting_rows

ITERATIONS = 50


def _fit(contender: Contender, workload: str, iterations: int) -> tuple[float, int, float]:
    rows, k = WORKLOADS[workload]()
    start = starting_rows(rows, k)
    contender(rows[:30_000], start, 2)
    seconds, (centres, done) = timed(lambda: contender(rows, start, iterations))
    return seconds, done, inertia(rows, centres)


def fit() -> None:
    peers, ratios = EXACT_PEERS | OTHERS, []
    print_header(["Seconds (inertia)", "Iterations", "kmeans-dask", *peers, "Ratio"])
    for workload in WORKLOADS:
        ours = apart(_fit, contenders.ours, workload, ITERATIONS)
        theirs = {name: apart(_fit, peer, workload, ours[1]) for name, peer in peers.items()}
        ratios.append(min(theirs[name][0] for name in EXACT_PEERS) / ours[0])
        cells = [f"{seconds:.3g} ({cost:.6g})" for seconds, _, cost in (ours, *theirs.values())]
        print_row([workload, ours[1], *cells, ratios[-1]])
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")


def _predict(library: str, workload: str) -> float:
    rows, k = WORKLOADS[workload]()
    centres = contenders.ours(rows, starting_rows(rows, k), 5)[0].astype(np.float32)
    if library == "FAISS":
        import faiss

        index = faiss.IndexFlatL2(rows.shape[1])
        index.add(centres)
        return timed(lambda: index.search(rows, 1), 5)[0]
    if library == "scikit-learn":
        from sklearn.cluster import KMeans
    else:
        from kmeans_dask import KMeans
    model = KMeans(k, init=centres, n_init=1, max_iter=1).fit(centres)
    return timed(lambda: model.predict(rows), 5)[0]


def predict() -> None:
    libraries = ["kmeans-dask", "scikit-learn", "FAISS"]
    print_header(["Seconds to predict", *libraries, "Ratio"])
    for workload in WORKLOADS:
        seconds = [apart(_predict, library, workload) for library in libraries]
        print_row([workload, *seconds, min(seconds[1:]) / seconds[0]])


def _shape(d: int, k: int, dtype: str, clustered: bool) -> Array:
    """Enough rows for about a second of scikit-learn's time."""
    n = max(2 * k, min(4_000_000_000 // ((k + 16) * (d + 8)), 2**26 // d, 2**22))
    uniform = np.random.default_rng(0).random
    rows = gaussians(n, d, k, 3.0) if clustered else 20 * uniform((n, d), np.float32) - 10
    return (np.clip(10 * rows + 128, 0, 255) if dtype == "uint8" else rows).astype(dtype)


def _ratio(rows: Array, k: int) -> float:
    start = starting_rows(rows, k).astype(np.float32)
    contenders.ours(rows[: 2 * k], start, 1)
    ours, (_, done) = timed(lambda: contenders.ours(rows, start, 20), 1)
    return timed(lambda: contenders.lloyd(rows, start, done), 1)[0] / ours


def sweep() -> None:
    """Each cell is the worst of three types, on clustered and on uniform rows."""
    ks, kinds = (2, 16, 256, 4096), list(itertools.product(("float32", "float64", "uint8"), (0, 1)))
    print_header(["Least ratio to scikit-learn", *(f"k = {k}" for k in ks)])
    for d in (2, 8, 32, 128, 1024):
        worst = [min(_ratio(_shape(d, k, *kind), k) for kind in kinds) for k in ks]
        print_row([f"{d} features", *worst])


def scaling() -> None:
    print_header(["Time ratio", "All rows over a tenth", "One thread over two"])
    for workload, make in WORKLOADS.items():
        rows, k = make()
        start = starting_rows(rows, k)

        def each_iteration(part: Array, threads: int, start: Array = start) -> float:
            with dask.config.set(num_workers=threads):
                seconds, (_, done) = timed(lambda: contenders.ours(part, start, 20))
            return seconds / done

        whole = each_iteration(rows, 2)
        tenth, alone = each_iteration(rows[: len(rows) // 10], 2), each_iteration(rows, 1)
        print_row([workload, whole / tenth, alone / whole])


def startup() -> None:
    with tempfile.TemporaryDirectory() as folder:
        usage_of(COMMAND, "generate", "eight-points", f"{folder}/points.zarr")
        job = Path(folder, "job.yaml")
        job.write_text("input: {path: points.zarr}\nmodel: {n_clusters: 3}\n")
        run = (COMMAND, "run", job, "--force", "--quiet")
        imports = (sys.executable, "-c", "import sklearn.cluster, dask.array, zarr")
        cold_run = ("env", f"NUMBA_CACHE_DIR={folder}/cache", *run)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        cold = usage_of(*cold_run).seconds
        pairs = [(usage_of(*cold_run).seconds, usage_of(*imports).seconds) for _ in range(7)]
    warm, floor = map(statistics.median, zip(*pairs, strict=True))
    print_header(["Eight-point job, seconds", "First run", "Later runs", "Imports alone", "Ratio"])
    print_row(["", cold, warm, floor, warm / floor])


def limits() -> None:
    """A pass that prunes nothing can beat neither floor, except by working in int16."""
    operations, bandwidth = machine.arithmetic(), machine.bandwidth()
    print(f"\n{operations / 1e9:.0f} GFLOP/s in registers, {bandwidth / 1e9:.0f} GB/s from memory.")
    print_header(["Milliseconds", "Arithmetic floor", "Memory floor", "predict", "An iteration"])
    for workload, make in WORKLOADS.items():
        rows, k = make()
        seconds, done, _ = apart(_fit, contenders.ours, workload, ITERATIONS)
        floors = 2 * rows.size * k / operations, (rows.nbytes + 4 * len(rows)) / bandwidth
        ours = apart(_predict, "kmeans-dask", workload), seconds / done
        print_row([workload, *(1e3 * value for value in (*floors, *ours))])


if __name__ == "__main__":
    run_sections(__doc__, fit, predict, sweep, scaling, startup, limits)
