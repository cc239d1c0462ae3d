"""Centres for many values of k, found on one sample."""

from kmeans_dask.algorithms.breathing import breathing_on
from kmeans_dask.algorithms.greedy import greedy_centres
from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.analysis.silhouette import silhouettes
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.draws import derive
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.view import View

#: Each candidate's share of the work that one fit spends on its start.
_EFFORT = 1 / 4
#: Candidates are scored on the same rows, so that the differences between their silhouettes are
#: good with half of a score's usual rows, at a quarter of its cost.
_FEWEST_SCORED, _SCORED_PER_CLUSTER = 2048, 40


def centres_for(
    ks: list[int], sample: Sample, metric: Metric, seed: int, view: View
) -> dict[int, Array]:
    """In the rising order of `ks`. Each starts from the best centres of the one above."""
    centres = greedy_centres(sample, metric.norm, ks[-1], derive(seed, "greedy"), view.device)
    found = {}
    with breathing_on(sample, metric, ks[-1], view.device, view.executor.memory.cache) as breathing:
        for k in reversed(ks):
            warm = k < len(centres) <= 2 * k
            start, _ = breathing.thin(centres, k)
            found[k] = centres = breathing.improve(start, derive(seed, "breathe", k), _EFFORT, warm)
    return {k: found[k] for k in ks}


def silhouettes_of(
    centres: dict[int, Array], sample: Sample, metric: Metric, device: Device
) -> dict[int, float | None]:
    sample = sample.take(slice(max(_FEWEST_SCORED, _SCORED_PER_CLUSTER * max(centres))))
    labellings = [
        NearestCentre(own, metric).labels(sample.rows, device) for own in centres.values()
    ]
    return dict(zip(centres, silhouettes(sample, metric, labellings, device), strict=True))
