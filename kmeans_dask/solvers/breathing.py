"""The search for good centres on samples, by breathing k-means (Fritzke, 2020).

A breath adds centres where the error is largest and at far rows. It then removes as many where they
help least, with a few iterations after each change. Its depth is the number of centres that it
adds. The first breath starts from one centre and reaches up to three times k. It finds nearly all
that a search can, and shallower breaths follow only as far as a budget allows.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from kmeans_dask.backends import Array, Backend, ceil_div, dense, derive
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.model.assigners import Metric
from kmeans_dask.progress import track
from kmeans_dask.solvers.assignment import centres_memory
from kmeans_dask.solvers.sample_fit import ROW_OVERHEAD, SampleFit, greedy_centres
from kmeans_dask.solvers.sampling import Sample, sample_bytes

#: The iterations after each change of the centres, before two results are compared, and at the end.
#: With momentum, more gain less than they cost.
_STEP_ITERATIONS, _SETTLING_ITERATIONS, _LAST_ITERATIONS = 2, 4, 10
#: The iterations that a shallow breath takes in all, for the budget.
_BREATH_ITERATIONS = 12
#: With fewer rows for each centre, a sample cannot tell which centres to keep.
_FEWEST_ROWS_PER_CENTRE = 12
#: The centres fall by this factor in a round of removal. A larger step misjudges their use, and a
#: smaller one gains nothing. A search also keeps this many times k for its largest sample.
_REMOVAL_STEP = 1.25
#: A new centre lies this fraction of the way from an old one to a row, and so splits its cluster
#: about evenly. One that is meant for a far group lies farther out. With many features, most of a
#: row's distance is its own noise, and a centre from a third of the way on often gets no other row.
_SPLIT_FRACTION, _FAR_FRACTION = 0.001, 0.15
#: The fewest centres that a later breath begins with, as in Fritzke's paper.
_DEPTH, _MOST_BREATHS = 5, 40
#: A breath that gains less than the first fraction of one cluster's inertia has not found a better
#: optimum. After one that gains the second, another follows whatever the budget.
_LEAST_GAIN, _CLEAR_GAIN = 0.02, 0.25
#: Among many clusters every breath improves some, so a clear gain is also this fraction of all.
_LEAST_CLEAR_GAIN = 0.02
#: The least budget, in units of `SampleFit.work`. It is about 30 ms.
_LEAST_BUDGET = 2**26
#: Among few rows, optima differ by single rows, which no breath moves. Restarts are cheap there.
_RESTART_ROWS, _MOST_RESTARTS = 512, 16
#: The labels, costs, priorities and similar numbers that a search holds for each row at once.
_NUMBERS_PER_ROW = 6


def most_centres(k: int, n_rows: int, effort: float) -> int:
    """Return the number of centres that the first breath reaches, on a sample of `n_rows`."""
    wanted = min(k * (1 + 2 * math.sqrt(effort)), n_rows // _FEWEST_ROWS_PER_CENTRE)
    return max(k, min(math.ceil(max(wanted, k * _REMOVAL_STEP)), n_rows))


def breathing_memory(k: int, n_rows: int, workload: Workload, effort: float = 1) -> MemoryEstimate:
    """Estimate the memory of a search for k centres, whose largest sample has `n_rows`."""
    for_rows = 2 * sample_bytes(n_rows, workload, is_scored=True) + 8 * _NUMBERS_PER_ROW * n_rows
    for_centres = centres_memory(most_centres(k, n_rows, effort), workload._replace(threads=0), 2)
    return for_centres.plus(for_rows)


@track("Searching for initial centres")
def search(
    samples: Sequence[Sample],
    largest: Sample,
    k: int,
    metric: Metric,
    backend: Backend,
    seed: int,
    effort: float = 1.0,
    scan_work: float = 0.0,
) -> Array:
    """Return k good centres for the sample `largest`.

    The first breath adds its centres on `samples`, which have rising sizes. The last of them may be
    `largest`. `scan_work` is the cost of an iteration over the whole input, in units of
    `SampleFit.work`. `effort` is the fraction of a full search's work to spend.
    """
    centres, most = dense(largest.rows[:1]), most_centres(k, len(samples[-1].rows), effort)
    for sample in samples:
        fit, n_rows = SampleFit(sample, centres, metric, backend), len(sample.rows)
        grow(fit, ceil_div(most * n_rows, len(samples[-1].rows)), derive(seed, "grow"))
        centres = fit.centres
    shrink(fit, k)
    fit = improve(fit, seed, effort, scan_work)
    if n_rows < len(largest.rows):  # One more breath ends on the largest sample, which judges best.
        grow(fit, math.ceil(k * _REMOVAL_STEP), derive(seed, "last"))
        centres = fit.centres
        del fit  # Free its memory before the next is made.
        fit = SampleFit(largest, centres, metric, backend)
        fit.iterate(_STEP_ITERATIONS)
        shrink(fit, k)
    return fit.iterate(_LAST_ITERATIONS, is_last=True)


def scan_work(n_rows: int, n_features: int, k: int) -> float:
    """Return the cost of one exact iteration, in units of `SampleFit.work`.

    The constants are fitted to measurements with 3 to 384 features and 8 to 4,096 centres.
    """
    return n_rows * (n_features + ROW_OVERHEAD) * (k + 150) / 85


def improve(fit: SampleFit, seed: int, effort: float, scan_work: float = 0.0) -> SampleFit:
    """Return the best fit that restarts and further breaths find from `fit`, which may be changed.

    The breaths may spend `effort` times half of `scan_work`, and go on while each gains clearly.
    """
    fit = _best_of_restarts(fit, seed)
    k, n_rows = len(fit.centres), len(fit.labels)
    budget = effort * max(scan_work / 2, _LEAST_BUDGET) / (_BREATH_ITERATIONS * fit.work)
    depth = min(max(_DEPTH, k // 4), k, n_rows - k) if k > 1 and budget >= 1 else 0
    if depth <= 0:
        return fit
    fit.iterate(_SETTLING_ITERATIONS)
    inertia, clear_gain = fit.inertia(), max(_CLEAR_GAIN / k, _LEAST_CLEAR_GAIN)
    for breath in range(1, _MOST_BREATHS):
        trial = fit.copy()
        grow(trial, k + depth, derive(seed, "breath", breath))
        shrink(trial, k)
        trial.iterate(_SETTLING_ITERATIONS)
        before, after = inertia, trial.inertia()
        if after < before:
            fit, inertia = trial, after
        if not after < before * (1 - _LEAST_GAIN / k):
            depth //= 2
        if not depth or (breath + 1 > budget and not after < before * (1 - clear_gain)):
            break
    return fit


def _best_of_restarts(best: SampleFit, seed: int) -> SampleFit:
    """Return `best`, or a better fit from a new k-means++. Only tiny samples get restarts."""
    sample, k, metric, backend = best.sample, len(best.centres), best.metric, best.backend
    n_rows = len(sample.rows)
    for restart in range(min(_MOST_RESTARTS, _RESTART_ROWS // n_rows) if 1 < k < n_rows else 0):
        centres = greedy_centres(sample, metric.norm, k, derive(seed, "again", restart), backend)
        fit = SampleFit(sample, centres, metric, backend)
        fit.iterate(_SETTLING_ITERATIONS)
        best = min(best, fit, key=SampleFit.inertia)  # Wide centres are too large to keep them all.
    return best


def _rounds(fit: SampleFit, count: int, name: str) -> Iterator[int]:
    """Yield the number of centres until it is `count`, and count its changes as progress."""
    with track(name, abs(count - len(fit.centres)), "centres") as task:
        while (k := len(fit.centres)) != count:
            yield k
            task.advance(abs(len(fit.centres) - k))


def grow(fit: SampleFit, count: int, seed: int) -> None:
    """Add centres in rounds, until there are `count`.

    A round splits the clusters whose error is at least a quarter of the mean, and adds a quarter as
    many centres towards the farthest rows. With many features, a large cluster's noise outweighs a
    small group that has no centre, and such a group shows only in how far its rows are.
    """
    sample, metric = fit.sample, fit.metric
    for k in _rounds(fit, max(count, len(fit.centres)), "Adding initial centres"):
        costs = fit.costs()
        with np.errstate(over="ignore"):
            weighted = costs * sample.weights
            priorities = weighted / fit.backend.uniforms(derive(seed, k), sample.indices)
            errors = np.bincount(fit.labels, weighted, k)
            n_split = max(int(np.count_nonzero(errors >= errors.mean() / 4)), k // 8, 1)
        n_new = min(count - k, n_split + ceil_div(n_split, 4))
        n_far = min(ceil_div(n_new, 5), n_new - 1)
        drawn, farthest = (_highest_rows(values, fit.labels, k) for values in (priorities, costs))
        drawn = drawn[_highest(errors, n_new - n_far)]
        farthest = farthest[_highest(np.where(errors > 0, costs[farthest], 0), n_far)]
        chosen = np.concatenate([drawn, farthest])
        if not len(chosen):  # Every row lies on a centre, so the new centres are copies.
            chosen = drawn = np.zeros(count - k, int)
        fractions = np.repeat([_SPLIT_FRACTION, _FAR_FRACTION], [len(drawn), len(farthest)])
        old = fit.centres[fit.labels[chosen]]
        new = old + fractions[:, None] * (dense(sample.rows[chosen]) - old)
        fit.add_centres(metric.project(new, old), fit.labels[chosen])
        fit.iterate(_STEP_ITERATIONS)


def _highest(values: Array, count: int) -> Array:
    """Return the positions of the `count` highest values, or of all that are above zero."""
    return (-values).argsort(kind="stable")[: min(count, np.count_nonzero(values))]


def _highest_rows(values: Array, labels: Array, k: int) -> Array:
    """Return the position of each cluster's row with the highest value, or 0 if it has none."""
    highest, positions = np.zeros(k), np.zeros(k, np.intp)
    np.maximum.at(highest, labels, values)
    tied = np.flatnonzero(values == highest[labels])
    np.maximum.at(positions, labels[tied], tied)
    return positions


def shrink(fit: SampleFit, count: int) -> None:
    """Remove the least useful centres in rounds, until there are `count`."""
    for k in _rounds(fit, min(count, len(fit.centres)), "Removing initial centres"):
        fit.remove_centres(k - max(count, int(k / _REMOVAL_STEP)))
        fit.iterate(_STEP_ITERATIONS)
