"""How far new rows have drifted from those that a model was fitted on."""

from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.algorithms.lloyd import updater_for
from kmeans_dask.algorithms.outcomes import final_sums
from kmeans_dask.algorithms.profile import Profiling, profile
from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.analysis.input_drift import LEAST_SHARE_SPREAD
from kmeans_dask.analysis.sample import sample_of, score_draw
from kmeans_dask.devices.interface import Device
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.model import FeatureMap, Model
from kmeans_dask.runtime.view import View

#: A mean of some thousand equal values is off by less than this share of their size.
_ROUNDING = 2.0**-40


def measure_drift(model: Clusterer, X: Any, *, random_state: int = defaults.SEED) -> dict[str, Any]:
    """The drift of X from the model's own fit, as in metrics.json. The model does not change.

    Each centre is compared with the one that its rows in X would give. A figure that cannot be
    measured is None: the move of a cluster without rows, and shares if the model has met no rows.
    """
    fitted, points = model_of(model), open_like_fit(model, X)
    assigner, k = fitted.assigner, fitted.n_clusters
    with points.view() as raw:
        view, device = raw.through(*fitted.steps), raw.device
        raw.expect(score_draw(raw, k, random_state))
        view.encoded.expect(Profiling.of(view))
        sums, _ = view.run(final_sums(view, assigner))
        updated = assigner.with_centres(_updated_centres(view, assigner, sums))
        _, inputs, features = sample_of(view, k, random_state)
        columns = profile(view.encoded).weighted
    labels = assigner.labels(features.rows, device)
    if not fitted.has_kernel:
        before, now = fitted.centres, fitted.in_input_units(updated.centres)
        has_rows = sums.weights() > 0
        inputs = inputs._replace(rows=fitted.comparable(inputs.rows, features.rows))
    else:
        before = _landmark_means(fitted, device)
        now = inputs.means(labels, before, device)
        has_rows = np.bincount(labels, minlength=k) > 0
    spreads = spreads_of(fitted, inputs, np.sqrt(columns.variance), device)
    changes = shares_of(sums.counts) - shares_of(fitted.record.sizes)
    relabelled = np.average(updated.labels(features.rows, device) != labels, weights=inputs.weights)
    # Rows that have all drifted into one cluster would stay there, but its share tells of them.
    changed = np.maximum(relabelled, np.abs(changes).sum() / 2)
    now = np.where(has_rows[:, None], now, np.nan)
    figures = drift_figures(now, before, np.arange(k), spreads, changes)
    gone = np.flatnonzero(sums.counts == 0).tolist()
    return figures | {"gone": gone, "changed_share": _figure(changed)}


def spreads_of(model: Model, sample: Sample, of_all_rows: Array | float, device: Device) -> Array:
    """The standard deviations in which moves are measured.

    The sample's are in the units of the centres, also for the cosine distance. But a column that
    varies in only a few rows may not vary in the sample.
    """
    spreads = np.zeros(sample.rows.shape[1])
    if len(sample.weights):
        moments = device.describe(sample.rows, sample.weights)[0]
        spreads = np.sqrt(moments.variance)
        spreads[spreads <= _ROUNDING * np.abs(moments.mean)] = 0
    spreads = np.where(spreads > 0, spreads, of_all_rows)
    return np.maximum(spreads, model.are_shares * LEAST_SHARE_SPREAD)


def drift_figures(
    now: Array, before: Array, partners: Array, spreads: Array, share_changes: Array
) -> dict[str, Any]:
    """`partners` gives each cluster's row of `before`, or -1. What is NaN becomes None."""
    is_known = (partners >= 0) & ~np.isnan(now[:, 0])
    moved = np.where(is_known, np.sqrt(np.square(now - before[partners]).sum(axis=1)), np.nan)
    moves = _relative_moves(before[partners], now, spreads)
    with np.errstate(over="ignore"):
        relative = np.where(is_known, np.sqrt(np.square(moves).mean(axis=1)), np.nan)
    clusters = [
        {
            "cluster": c,
            "previous": int(partners[c]) if partners[c] >= 0 else None,
            "moved": _figure(moved[c]),
            "relative_move": _figure(relative[c]),
            "moved_most": int(np.abs(moves[c]).argmax()) if relative[c] > 0 else None,
            "share_change": _figure(share_changes[c]),
        }
        for c in range(len(now))
    ]
    return {
        "clusters": clusters,
        "gone": sorted(set(range(len(before))) - set(partners.tolist())),
        "largest_move": _figure(relative[is_known].max()),
        "largest_share_change": _figure(np.abs(share_changes).max()),
    }


def _updated_centres(view: View, assigner: Assigner, sums: ClusterSums) -> Array:
    """As after one of Lloyd's iterations, but that a centre without rows stays."""
    metric, centres = assigner.metric, assigner.centres
    if metric.norm == "squared":  # The sums give the means without another read.
        updated = metric.project(view.device.means(sums, centres), centres)
    else:
        updated = updater_for(view, metric).update(centres).centres
    return np.where(sums.weights()[:, None] > 0, updated, centres)


def _landmark_means(model: Model, device: Device) -> Array:
    """A kernel's centres have no place in the input, so landmarks stand for the fit's rows."""
    kernel: Any = model.steps[-1]
    labels = model.assigner.labels(kernel.apply(kernel.landmarks, device), device)
    scaling = FeatureMap(n_features=model.n_features, steps=model.steps[:-1])
    landmarks = Sample.of(scaling.in_input_units(kernel.landmarks), np.ones(len(labels)))
    return landmarks.means(labels, model.places, device)


def _relative_moves(before: Array, now: Array, spreads: Array) -> Array:
    """Along each feature, in its own standard deviations.

    A feature that no longer varies has the centres' spread instead. If they have none either, a
    move along it is infinite.
    """
    steps, noise = now - before, _ROUNDING * np.abs(before).max(axis=0)
    is_constant = spreads <= noise
    units = np.where(is_constant, before.std(axis=0), spreads)
    counts = (steps != 0) & ~(is_constant & (np.abs(steps) <= noise))
    with np.errstate(divide="ignore", over="ignore"):
        return np.divide(steps, units, out=np.zeros_like(steps), where=counts)


def shares_of(sizes: Array) -> Array:
    return sizes / sizes.sum() if sizes.any() else np.full(len(sizes), np.nan)


def _figure(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
