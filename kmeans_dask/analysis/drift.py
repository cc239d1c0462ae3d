"""How far an input's columns and its cost per row lie from those that a model was fitted on.

How far new rows have drifted from those that a model was fitted on.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.analysis.scores import SumDistances, sample_of
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.sums import ClusterSums
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import DataError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.io.source import places_of
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.model import Baseline, FeatureMap, Model
from kmeans_dask.solvers.assignment import final_sums
from kmeans_dask.solvers.lloyd import updater_for
from kmeans_dask.solvers.sampling import Sample, score_draw
from kmeans_dask.solvers.statistics import (
    CollectStatistics,
    missing_counters,
    missing_fractions,
    profile,
)

#: Columns that are reported, the most shifted first.
_MOST_LISTED = 10
#: A mean of equal values is off by less than this share of their size, as is a sum of shares.
_ROUNDING = 2.0**-40
#: The least standard deviation of a category's column: that of one which a tenth of the rows have.
#: A rarer one's own would make a few rows look like a large shift.
LEAST_SHARE_SPREAD = 0.3
_NO_COLUMNS = "the model holds no means and spreads of its fit, as one of 0.1.0 or from centres"
_NO_COST = "the model has met no rows, or they had no cost"


def plan_column_statistics(view: Points) -> None:
    """Let the next scan of `view` collect the statistics that `measure_input_drift` compares."""
    view.encoded.plan(CollectStatistics.of(view))
    view.raw.plan(*missing_counters(view))


def measure_input_drift(
    model: Clusterer, X: Any, *, inertia: float | None = None
) -> dict[str, Any]:
    """X beside the rows of the model's fit, as `input_drift` in metrics.json.

    `feature_drift` is the largest shift of a column's mean or spread, in the fit's standard
    deviations, and `inertia_ratio` the cost per row over the fit's. A figure that cannot be
    measured is None, with its reason in `reasons`. `inertia` is that of X, if it is known.
    """
    fitted = model_of(model)
    with open_like_fit(model, X) as raw:
        view = raw.through(*fitted.transforms)
        plan_column_statistics(view)
        if inertia is None:
            inertia = float(view.run(SumDistances(fitted.assigner)).cost)
        moments, n_rows = profile(view.encoded).weighted, profile(view.encoded).n_rows
        gaps = missing_fractions(view)
    now = Baseline(moments.mean, np.sqrt(moments.variance), inertia / moments.weight, gaps)
    return _compared(now, inertia / n_rows, fitted)


def compare_fits(model: Clusterer, earlier: Clusterer) -> dict[str, Any]:
    """As `measure_input_drift`, between the fits of two models with the same features."""
    ours, theirs = model_of(model), model_of(earlier)
    if (now := ours.record.baseline) is None:
        return _compared(Baseline(np.empty(0), np.empty(0), np.nan), _cost_per_row(ours), theirs)
    named = replace(theirs, feature_names=theirs.feature_names or ours.feature_names)
    ours = replace(ours, feature_names=ours.feature_names or theirs.feature_names)
    if ours.n_features != theirs.n_features or set(ours.input_names) != set(named.input_names):
        raise DataError(f"The earlier model has other features: {theirs.input_names[:20]}.")
    means, spreads = named.in_columns(np.array([now.means, now.spreads]), ours.column_names)
    order = places_of(named.input_names, ours.input_names, "The model")
    gaps = None if now.gaps is None else now.gaps[order]
    return _compared(Baseline(means, spreads, now.cost, gaps), _cost_per_row(ours), named)


def _cost_per_row(model: Model) -> float:
    return float(model.record.inertia / max(model.record.sizes.sum(), 1))


def _compared(now: Baseline, cost_per_row: float, model: Model) -> dict[str, Any]:
    before = model.record.baseline
    # Without a baseline the fit's total weight is not known, so both costs are by the row.
    cost, earlier = (now.cost, before.cost) if before else (cost_per_row, _cost_per_row(model))
    ratio = cost / earlier if earlier > 0 and np.isfinite(cost) else None
    found: dict[str, Any] = {
        "feature_drift": None,
        "inertia_ratio": ratio,
        "columns": [],
        "unseen": {},
        "reasons": {"inertia_ratio": _NO_COST} if ratio is None else {},
    }
    if before is None or not len(now.means):
        found["reasons"]["feature_drift"] = _NO_COLUMNS
        return found
    found["unseen"] = _unseen_shares(now.means, model)
    names, is_category = list(model.column_names), model.is_category
    if now.gaps is not None and before.gaps is not None:
        names += [f"the share of gaps in {name}" for name in model.input_names]
        is_category = np.append(is_category, np.ones(model.n_features, bool))
        now, before = _with_gaps(now, now.gaps), _with_gaps(before, before.gaps)
    shifts = _shifts(now, before, is_category)
    found["columns"] = [
        {
            "name": names[j],
            "shift": float(shifts[j]) if np.isfinite(shifts[j]) else None,
            "is_share": bool(is_category[j]),
            "mean": float(now.means[j]),
            "spread": float(now.spreads[j]),
            "fitted_mean": float(before.means[j]),
            "fitted_spread": float(before.spreads[j]),
        }
        for j in np.argsort(-shifts, kind="stable")[:_MOST_LISTED].tolist()
    ]
    worst = found["columns"][0]
    if worst["shift"] is None:
        found["reasons"]["feature_drift"] = (
            f"{worst['name']} has changed, and did not vary in the fit"
        )
    return found | {"feature_drift": worst["shift"]}


def _with_gaps(rows: Baseline, gaps: Array) -> Baseline:
    """As further columns, which are 1 where there was a gap."""
    spreads = np.append(rows.spreads, np.sqrt(gaps * (1 - gaps)))
    return rows._replace(means=np.append(rows.means, gaps), spreads=spreads)


def _shifts(now: Baseline, before: Baseline, is_category: Array) -> Array:
    """Infinite for a change in a column that was constant. A share's spread says nothing more."""
    in_spread = np.where(is_category, 0, np.abs(now.spreads - before.spreads))
    changes = np.maximum(np.abs(now.means - before.means), in_spread)
    units = np.maximum(before.spreads, is_category * LEAST_SHARE_SPREAD)
    has_changed = changes > _ROUNDING * np.abs(before.means)
    with np.errstate(divide="ignore", over="ignore"):
        return np.divide(changes, units, out=np.zeros(len(changes)), where=has_changed)


def _unseen_shares(means: Array, model: Model) -> dict[str, float]:
    """By column, the share of rows whose category is none of the model's."""
    if (encoding := model.encoding) is None:
        return {}
    known = np.bincount(encoding.origins, means)[encoding.categorical]
    pairs = zip(model.categories, (1 - known).tolist(), strict=True)
    return {name: share for name, share in pairs if share > _ROUNDING}


#: A mean of some thousand equal values is off by less than this share of their size.
_MEAN_ROUNDING = 2.0**-40


def measure_drift(model: Clusterer, X: Any, *, random_state: int = defaults.SEED) -> dict[str, Any]:
    """The drift of X from the model's own fit, as in metrics.json. The model does not change.

    Each centre is compared with the one that its rows in X would give. A figure that cannot be
    measured is None: the move of a cluster without rows, and shares if the model has met no rows.
    """
    fitted, points = model_of(model), open_like_fit(model, X)
    assigner, k = fitted.assigner, fitted.n_clusters
    with points as raw:
        view, backend = raw.through(*fitted.transforms), raw.backend
        raw.plan(score_draw(raw, k, random_state))
        view.encoded.plan(CollectStatistics.of(view))
        sums, _ = view.run(final_sums(view, assigner))
        updated = assigner.with_centres(_updated_centres(view, assigner, sums))
        _, inputs, features = sample_of(view, k, random_state)
        columns = profile(view.encoded).weighted
    labels = assigner.labels(features.rows, backend)
    if not fitted.has_kernel:
        before, now = fitted.centres, fitted.in_input_units(updated.centres)
        has_rows = sums.weights() > 0
        inputs = inputs._replace(rows=fitted.comparable(inputs.rows, features.rows))
    else:
        before = _landmark_means(fitted, backend)
        now = inputs.means(labels, before, backend)
        has_rows = np.bincount(labels, minlength=k) > 0
    spreads = spreads_of(fitted, inputs, np.sqrt(columns.variance), backend)
    changes = shares_of(sums.counts) - shares_of(fitted.record.sizes)
    relabelled = np.average(
        updated.labels(features.rows, backend) != labels, weights=inputs.weights
    )
    # Rows that have all drifted into one cluster would stay there, but its share tells of them.
    changed = np.maximum(relabelled, np.abs(changes).sum() / 2)
    now = np.where(has_rows[:, None], now, np.nan)
    figures = drift_figures(now, before, np.arange(k), spreads, changes)
    gone = np.flatnonzero(sums.counts == 0).tolist()
    return figures | {"gone": gone, "changed_share": _figure(changed)}


def spreads_of(model: Model, sample: Sample, of_all_rows: Array | float, backend: Backend) -> Array:
    """The standard deviations in which moves are measured.

    The sample's are in the units of the centres, also for the cosine distance. But a column that
    varies in only a few rows may not vary in the sample.
    """
    spreads = np.zeros(sample.rows.shape[1])
    if len(sample.weights):
        moments = backend.describe(sample.rows, sample.weights)[0]
        spreads = np.sqrt(moments.variance)
        spreads[spreads <= _MEAN_ROUNDING * np.abs(moments.mean)] = 0
    spreads = np.where(spreads > 0, spreads, of_all_rows)
    return np.maximum(spreads, model.is_category * LEAST_SHARE_SPREAD)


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


def _updated_centres(view: Points, assigner: Assigner, sums: ClusterSums) -> Array:
    """As after one of Lloyd's iterations, but that a centre without rows stays."""
    metric, centres = assigner.metric, assigner.centres
    if metric.norm == "squared":  # The sums give the means without another read.
        updated = metric.project(view.backend.means(sums, centres), centres)
    else:
        updated = updater_for(view, metric).update(centres).centres
    return np.where(sums.weights()[:, None] > 0, updated, centres)


def _landmark_means(model: Model, backend: Backend) -> Array:
    """A kernel's centres have no place in the input, so landmarks stand for the fit's rows."""
    kernel: Any = model.transforms[-1]
    labels = model.assigner.labels(kernel.apply(kernel.landmarks, backend), backend)
    scaling = FeatureMap(n_features=model.n_features, transforms=model.transforms[:-1])
    landmarks = Sample.of(scaling.in_input_units(kernel.landmarks), np.ones(len(labels)))
    return landmarks.means(labels, model.places, backend)


def _relative_moves(before: Array, now: Array, spreads: Array) -> Array:
    """Along each feature, in its own standard deviations.

    A feature that no longer varies has the centres' spread instead. If they have none either, a
    move along it is infinite.
    """
    moves, noise = now - before, _MEAN_ROUNDING * np.abs(before).max(axis=0)
    is_constant = spreads <= noise
    units = np.where(is_constant, before.std(axis=0), spreads)
    counts = (moves != 0) & ~(is_constant & (np.abs(moves) <= noise))
    with np.errstate(divide="ignore", over="ignore"):
        return np.divide(moves, units, out=np.zeros_like(moves), where=counts)


def shares_of(sizes: Array) -> Array:
    return sizes / sizes.sum() if sizes.any() else np.full(len(sizes), np.nan)


def _figure(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
