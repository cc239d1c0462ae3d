"""Exact k-means beside its peers. Name sections to run only those."""

import functools
import itertools
import statistics
from typing import Any

import numpy as np

from benchmarks import contenders, machine
from benchmarks.contenders import EXACT_PEERS, OTHERS, Array, Contender
from benchmarks.harness import (
    apart,
    inertia,
    print_header,
    print_row,
    run_sections,
    timed,
)
from benchmarks.workloads import AWKWARD, MANY_CENTRES, WORKLOADS, gaussians, starting_rows

ITERATIONS = 50
LIBRARIES = ["kmeans-dask", "scikit-learn", "FAISS"]
SMALL = [(2, 3, 3), (8, 8, 8), (16, 8, 30), (64, 10, 10)]


def _fit(contender: Contender, workload: str, iterations: int) -> tuple[float, int, float]:
    rows, k = WORKLOADS[workload]()
    start = starting_rows(rows, k)
    contender(rows[:30_000], start, 2)
    seconds, (centres, done) = timed(lambda: contender(rows, start, iterations))
    return seconds, done, inertia(rows, centres)


def fit() -> None:
    _compare(EXACT_PEERS)


def others() -> None:
    """Beside libraries that are not exact, or not meant for rows in memory."""
    _compare(OTHERS)


def _compare(peers: dict[str, Contender]) -> None:
    ratios = []
    print_header(["Seconds (inertia)", "Iterations", "kmeans-dask", *peers, "Ratio"])
    for workload in WORKLOADS:
        ours = apart(_fit, contenders.ours, workload, ITERATIONS)
        theirs = {name: apart(_fit, peer, workload, ours[1]) for name, peer in peers.items()}
        ratios.append(min(seconds for seconds, _, _ in theirs.values()) / ours[0])
        cells = [f"{seconds:.3g} ({cost:.6g})" for seconds, _, cost in (ours, *theirs.values())]
        print_row([workload, ours[1], *cells, ratios[-1]])
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")


def _fitted(library: str, centres: Array) -> Any:
    if library == "FAISS":
        import faiss

        index = faiss.IndexFlatL2(centres.shape[1])
        index.add(centres)
        return index
    if library == "scikit-learn":
        from sklearn.cluster import KMeans

        return KMeans(len(centres), init=centres, n_init=1, max_iter=1).fit(centres)
    import kmeans_dask

    return kmeans_dask.KMeans.from_centers(centres)


def _calls(library: str, workload: str) -> dict[str, float]:
    """Seconds for each call that the library has."""
    rows, k = (WORKLOADS | MANY_CENTRES)[workload]()
    centres = starting_rows(rows, k)
    if workload in WORKLOADS:
        centres = contenders.ours(rows, centres, 5)[0].astype(np.float32)
    model, few = _fitted(library, centres), rows[: 2**24 // k]
    calls = {
        "predict": lambda: model.search(rows, 1) if library == "FAISS" else model.predict(rows),
        "nearest": lambda: (model.search if library == "FAISS" else model.nearest)(rows, 8),
        "transform": lambda: model.transform(few),
        "one row": lambda: [model.predict(rows[i : i + 1]) for i in range(200)],
    }
    lacks = {"FAISS": ("transform", "one row"), "scikit-learn": ("nearest",)}.get(library, ())
    return {name: timed(call)[0] for name, call in calls.items() if name not in lacks}


def predict() -> None:
    """Each cell is the faster peer's time over ours."""
    calls = ["predict", "nearest", "transform", "one row"]
    print_header(["Ratio (our seconds)", "predict", "nearest(n=8)", "transform", "200 × one row"])
    for workload in WORKLOADS | MANY_CENTRES:
        ours, *peers = (apart(_calls, library, workload) for library in LIBRARIES)
        best = {call: min(peer.get(call, np.inf) for peer in peers) for call in calls}
        print_row([workload, *(f"{best[c] / ours[c]:.2f} ({ours[c]:.3g})" for c in calls)])


def _small_fits(library: str) -> list[float]:
    from sklearn.cluster import KMeans

    import kmeans_dask

    make = kmeans_dask.KMeans if library == "kmeans-dask" else functools.partial(KMeans, n_init=10)
    inputs = [(gaussians(1000, d, groups, 2.0), k) for d, k, groups in SMALL]
    return [timed(functools.partial(make(k).fit, rows), 21)[0] for rows, k in inputs]


def small() -> None:
    """A default fit of 1,000 rows, beside scikit-learn's with ten starts."""
    print_header(["Features, k, groups", "Our milliseconds", "scikit-learn's", "Ratio"])
    times = (apart(_small_fits, library) for library in LIBRARIES[:2])
    for shape, ours, theirs in zip(SMALL, *times, strict=True):
        print_row([", ".join(map(str, shape)), 1e3 * ours, 1e3 * theirs, theirs / ours])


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


def awkward() -> None:
    """The sweep's second half: values that are hard on a filter's bounds, or on exact sums."""
    shapes = ((8, 16), (32, 128), (256, 64))
    print_header(["Ratio to scikit-learn", *(f"{d} features, k = {k}" for d, k in shapes)])
    for name, spoil in AWKWARD.items():
        print_row([name, *(_ratio(spoil(_shape(d, k, "float32", True)), k) for d, k in shapes)])


def limits() -> None:
    """A pass that prunes nothing can beat neither floor, except by working in int16."""
    operations, bandwidth = machine.arithmetic(), machine.bandwidth()
    print(f"\n{operations / 1e9:.0f} GFLOP/s in registers, {bandwidth / 1e9:.0f} GB/s from memory.")
    print_header(["Milliseconds", "Arithmetic floor", "Memory floor", "predict", "An iteration"])
    for workload, make in WORKLOADS.items():
        rows, k = make()
        seconds, done, _ = apart(_fit, contenders.ours, workload, ITERATIONS)
        floors = 2 * rows.size * k / operations, (rows.nbytes + 4 * len(rows)) / bandwidth
        ours = apart(_calls, "kmeans-dask", workload)["predict"], seconds / done
        print_row([workload, *(1e3 * value for value in (*floors, *ours))])


if __name__ == "__main__":
    run_sections(__doc__, fit, predict, small, sweep, awkward, limits, others)
