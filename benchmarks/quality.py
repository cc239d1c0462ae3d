"""Default settings beside scikit-learn's: the optimum found, and choosing k."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import sklearn.cluster

from benchmarks import groupings, suite
from benchmarks.contenders import Array
from benchmarks.harness import print_header, print_row, run_sections, timed
from benchmarks.workloads import WORKLOADS, gaussians
from kmeans_dask import KernelKMeans, KMeans, choose_k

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


def choice(folder: Path) -> None:
    """A question mark follows a choice that is not clear."""
    convex = [*suite.HARD_CONVEX, "r15", "hepta"]
    for names, settings in ((convex, {}), (suite.NON_CONVEX, {"kernel": "adaptive"})):
        print_header([f"Settings: {settings}", "True", "Chosen", "Clarity", "Coarser"])
        for name in names:
            rows, _, k = suite.load(folder, name)
            found = choose_k(rows, range(2, max(20, k + k // 5) + 1), random_state=0, **settings)
            chosen = f"{found.n_clusters}{'' if found.is_clear else '?'}"
            print_row([name, k, chosen, found.clarity, found.coarser])


def drawn_choices() -> None:
    """Right is the true k and clear, or for noise, not clear."""
    print_header(["Right, of 20 draws", "KMeans", "KernelKMeans"])
    for name, make in groupings.KINDS.items():
        right = [0, 0]
        for seed in range(100, 120):
            rows, k = make(np.random.default_rng(seed))
            for place, settings in enumerate(({}, {"kernel": "adaptive"})):
                found = choose_k(rows, random_state=seed, **settings)
                right[place] += (found.n_clusters if found.is_clear else 1) == k
        print_row([name, *right])


def _choice_costs(name: str, kind: Any, rows: Array, ks: range) -> None:
    seconds, found = timed(lambda: choose_k(rows, ks, estimator=kind(random_state=0)))
    chosen, largest = (
        timed(functools.partial(kind(k, random_state=0).fit, rows))[0]
        for k in (found.n_clusters, ks[-1])
    )
    print_row([name, seconds, found.n_clusters, seconds / chosen, seconds / largest])


def choice_cost() -> None:
    print_header(["Choosing k", "Seconds", "k", "In fits at that k", "At the largest candidate"])
    rows, k = WORKLOADS["table"]()
    _choice_costs("table, ten candidates", KMeans, rows, range(k - 20, k + 20, 4))
    _choice_costs("table", KMeans, rows, range(2, 21))
    for kind in (KMeans, KernelKMeans):
        for n_rows in (10**4, 10**5, 10**6):
            rows = gaussians(n_rows, 16, 10, 2.0)
            _choice_costs(f"{kind.__name__}, {n_rows:,} × 16", kind, rows, range(2, 21))


if __name__ == "__main__":
    run_sections(__doc__, optimum, sorted_rows, choice, drawn_choices, choice_cost)
