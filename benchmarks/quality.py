"""Default settings beside scikit-learn's: the optimum found, choosing k, and mini-batches."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import sklearn.cluster

from benchmarks import suite
from benchmarks.contenders import Array
from benchmarks.harness import apart, inertia, print_header, print_row, run_sections, timed
from benchmarks.workloads import WORKLOADS
from kmeans_dask import KMeans, MiniBatchKMeans, choose_k

_FINDERS = {
    "kmeans-dask": KMeans,
    "scikit-learn": sklearn.cluster.KMeans,
    "scikit-learn, n_init=10": functools.partial(sklearn.cluster.KMeans, n_init=10),
}


def _searches(make: Any, rows: Array, truth: Array, seeds: int) -> tuple[int, float]:
    """How many seeds found every cluster, and the seconds that all took."""
    k = int(truth.max())
    make(k).fit(rows[:: -(-len(rows) // 20_000)])
    seconds, found = timed(
        lambda: [make(k, random_state=seed).fit(rows).cluster_centers_ for seed in range(seeds)], 1
    )
    return sum(suite.finds_all(centres, rows, truth) for centres in found), seconds


def _print_searches(name: str, results: Any) -> None:
    print_row([name, *(f"{found:.0f} ({seconds:.3g})" for found, seconds in results)])


def optimum(folder: Path) -> None:
    print_header(["Of ten seeds, found all (seconds)", *_FINDERS])
    totals = np.zeros((len(_FINDERS), 2))
    for name in suite.HARD_CONVEX:
        rows, truth, _ = suite.load(folder, name)
        totals += (results := [_searches(make, rows, truth, 10) for make in _FINDERS.values()])
        _print_searches(name, results)
    _print_searches("All 60", totals)


def sorted_rows(folder: Path) -> None:
    """scikit-learn takes minutes for a seed, so it gets one."""
    rows, truth, _ = suite.load(folder, "a3")
    picks = np.argsort(truth, kind="stable")[np.arange(10**7) * len(rows) // 10**7]
    jitter = np.random.default_rng(0).normal(0, 0.1 * rows[truth == 1].std(0).mean(), (10**7, 2))
    rows, truth = rows[picks] + jitter, truth[picks]
    print_header(["a3 at ten million sorted rows", "Seeds", "Found all", "Seconds a seed"])
    for name, seeds in (("kmeans-dask", 10), ("scikit-learn, n_init=10", 1)):
        found, seconds = _searches(_FINDERS[name], rows, truth, seeds)
        print_row([name, seeds, found, seconds / seeds])


def _default(cls: Any, workload: str) -> tuple[float, float]:
    """Median seconds and mean inertia, over three seeds."""
    rows, k = WORKLOADS[workload]()
    cls(k, max_iter=2).fit(rows[:30_000])
    fits = [timed(functools.partial(cls(k, random_state=seed).fit, rows), 1) for seed in range(3)]
    costs = [inertia(rows, model.cluster_centers_) for _, model in fits]
    return float(np.median([seconds for seconds, _ in fits])), float(np.mean(costs))


def defaults() -> None:
    """Each inertia is relative to that of scikit-learn's default `KMeans`."""
    peer = sklearn.cluster
    kinds = {
        "KMeans": KMeans,
        "scikit-learn's KMeans": peer.KMeans,
        "MiniBatchKMeans": MiniBatchKMeans,
        "scikit-learn's MiniBatchKMeans": peer.MiniBatchKMeans,
    }
    print_header(["Seconds (inertia)", *kinds])
    for workload in WORKLOADS:
        results = [apart(_default, cls, workload) for cls in kinds.values()]
        cells = (f"{seconds:.3g} ({cost / results[1][1] - 1:+.2%})" for seconds, cost in results)
        print_row([workload, *cells])


def choice(folder: Path) -> None:
    print_header(["k from 2 to 60", "True", "Chosen"])
    for name in ("s1", "s3", "a1", "a3", "r15", "hepta"):
        rows, _, k = suite.load(folder, name)
        print_row([name, k, choose_k(rows, range(2, 61)).n_clusters])
    rows, k = WORKLOADS["table"]()
    one = timed(lambda: KMeans(k).fit(rows))[0]
    ten = timed(lambda: choose_k(rows, range(k - 20, k + 20, 4)))[0]
    print(f"\nOn table, ten candidates around k = {k} take as long as {ten / one:.1f} fits.")


if __name__ == "__main__":
    run_sections(__doc__, optimum, sorted_rows, defaults, choice)
