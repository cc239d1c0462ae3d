"""Measure how far new rows have drifted from those that a model was fitted on.

Cluster drift (`measure_drift`) compares centres and cluster sizes. Input drift
(`measure_input_drift`, `compare_fits`) compares column statistics and the inertia per row.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.analysis.scores import SumDistances, sample_of
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import DataError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.io.source import positions_of
from kmeans_dask.model.model import Baseline, Model
from kmeans_dask.model.transforms import KernelTransform
from kmeans_dask.solvers import assignment, lloyd, statistics
from kmeans_dask.solvers.sampling import Sample, score_draw

#: Input drift lists this many columns, the most shifted first.
_MOST_LISTED = 10
#: The relative rounding error of a mean of equal values, or of a sum of fractions, is below this.
_ROUNDING = 2.0**-40
#: A one-hot column counts as having at least this standard deviation, which is that of a category
#: with a tenth of the rows. Otherwise a few rows of a rare category would look like a large shift.
_LEAST_CATEGORY_STD = 0.3
_NO_STATISTICS = (
    "the model has no column statistics from its fit, as it was saved by version 0.1.0 or made "
    "from centres"
)
_NO_INERTIA = "the model was not fitted on any rows, or its inertia was zero"


def plan_column_statistics(points: Points) -> None:
    """Let the next scan of `points` collect the statistics that `measure_input_drift` compares."""
    points.encoded.plan(statistics.CollectStatistics.of(points))
    points.raw.plan(*statistics.missing_counters(points))


def measure_input_drift(
    model: Clusterer, X: Any, *, inertia: float | None = None
) -> dict[str, Any]:
    """Compare the columns and the inertia of X with those of the rows that a model was fitted on.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    X : array-like, path or Points
        The new rows.
    inertia : float or None, default=None
        The model's inertia on X, if it is already known. Otherwise it is computed.

    Returns
    -------
    dict
        The same as `input_drift` in metrics.json. `feature_drift` is the largest shift of a
        column's mean or standard deviation, in the fit's standard deviations. `inertia_ratio` is
        the inertia per row, divided by that of the fit. `columns` lists the ten most shifted
        columns, and `unseen` has each column's fraction of rows with an unknown category. A figure
        that cannot be measured is None, and `reasons` says why.

    Examples
    --------
    >>> from kmeans_dask import KMeans, measure_input_drift
    >>> model = KMeans(1).fit([[-1.0], [1.0]])
    >>> drift = measure_input_drift(model, [[2.0], [4.0]])
    >>> drift["feature_drift"], drift["inertia_ratio"]
    (3.0, 10.0)
    """
    fitted = model_of(model)
    with open_like_fit(model, X).through(*fitted.transforms) as points:
        plan_column_statistics(points)
        if inertia is None:
            inertia = float(points.run(SumDistances(fitted.assigner)).cost)
        columns = statistics.column_statistics(points.encoded)
        moments, missing = columns.weighted, statistics.missing_fractions(points)
    now = Baseline(moments.mean, np.sqrt(moments.variance), inertia / moments.weight, missing)
    return _input_drift(now, inertia / columns.n_rows, fitted)


def compare_fits(model: Clusterer, earlier: Clusterer) -> dict[str, Any]:
    """Measure the input drift between the fits of two models, without reading any rows.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    earlier : estimator
        The fitted estimator to compare with. It must have the same features, in any order.

    Returns
    -------
    dict
        The same as from `measure_input_drift`.

    Examples
    --------
    >>> from kmeans_dask import KMeans, compare_fits
    >>> earlier, model = KMeans(1).fit([[-1.0], [1.0]]), KMeans(1).fit([[2.0], [4.0]])
    >>> compare_fits(model, earlier)["feature_drift"]
    3.0
    """
    ours, theirs = model_of(model), model_of(earlier)
    if (now := ours.record.baseline) is None:
        return _input_drift(Baseline(np.empty(0), np.empty(0), np.nan), _cost_per_row(ours), theirs)
    theirs = replace(theirs, feature_names=theirs.feature_names or ours.feature_names)
    ours = replace(ours, feature_names=ours.feature_names or theirs.feature_names)
    if ours.n_features != theirs.n_features or set(ours.input_names) != set(theirs.input_names):
        names = model_of(earlier).input_names[:20]
        raise DataError(f"The earlier model has other features: {names}.")
    means, stds = theirs.in_columns(np.array([now.means, now.spreads]), ours.column_names)
    order = positions_of(theirs.input_names, ours.input_names, "The model")
    missing = None if now.gaps is None else now.gaps[order]
    return _input_drift(Baseline(means, stds, now.cost, missing), _cost_per_row(ours), theirs)


def _cost_per_row(model: Model) -> float:
    return float(model.record.inertia / max(model.record.sizes.sum(), 1))


def _input_drift(now: Baseline, cost_per_row: float, model: Model) -> dict[str, Any]:
    """Return `input_drift` for metrics.json, which compares new rows with those of the model's fit.

    `now` has the new rows' statistics, in the model's columns. `cost_per_row` is their inertia
    divided by their number, and is used only if the model has no statistics from its fit.
    """
    before = model.record.baseline
    # Without a baseline the fit's total weight is not known, so both costs are taken per row.
    cost, earlier = (now.cost, before.cost) if before else (cost_per_row, _cost_per_row(model))
    ratio = cost / earlier if earlier > 0 and np.isfinite(cost) else None
    reasons = {"inertia_ratio": _NO_INERTIA} if ratio is None else {}
    shift, columns, unseen = None, [], {}
    if before is None or not len(now.means):
        reasons["feature_drift"] = _NO_STATISTICS
    else:
        columns, unseen = _shifted_columns(now, before, model), _unseen_fractions(now.means, model)
        name, shift = columns[0]["name"], columns[0]["shift"]
        if shift is None:
            reasons["feature_drift"] = f"{name} has changed, and did not vary in the fit"
    figures = {"feature_drift": shift, "inertia_ratio": ratio}
    return figures | {"columns": columns, "unseen": unseen, "reasons": reasons}


def _shifted_columns(now: Baseline, before: Baseline, model: Model) -> list[dict[str, Any]]:
    """Return an entry for each of the ten columns that changed most, the most changed first.

    Its `shift` is the change of the mean or the standard deviation, in the standard deviations of
    `before`. It is None for a column that was constant and has changed.
    """
    names, is_fraction = list(model.column_names), model.is_category
    if now.gaps is not None and before.gaps is not None:
        names += [f"the share of gaps in {name}" for name in model.input_names]
        is_fraction = np.append(is_fraction, np.ones(model.n_features, bool))
        now, before = _with_indicators(now, now.gaps), _with_indicators(before, before.gaps)
    # The standard deviation of a 0/1 column follows from its mean, so only the mean is compared.
    std_changes = np.where(is_fraction, 0, np.abs(now.spreads - before.spreads))
    changes = np.maximum(np.abs(now.means - before.means), std_changes)
    units = np.maximum(before.spreads, is_fraction * _LEAST_CATEGORY_STD)
    has_changed = changes > _ROUNDING * np.abs(before.means)
    with np.errstate(divide="ignore", over="ignore"):
        shifts = np.divide(changes, units, out=np.zeros(len(changes)), where=has_changed)
    return [
        {
            "name": names[j],
            "shift": _finite(shifts[j]),
            "is_share": bool(is_fraction[j]),
            "mean": float(now.means[j]),
            "spread": float(now.spreads[j]),
            "fitted_mean": float(before.means[j]),
            "fitted_spread": float(before.spreads[j]),
        }
        for j in np.argsort(-shifts, kind="stable")[:_MOST_LISTED].tolist()
    ]


def _with_indicators(columns: Baseline, missing: Array) -> Baseline:
    """Return `columns` with an added column per input column: 1 where it is missing, else 0.

    `missing` has each input column's fraction of missing values.
    """
    stds = np.append(columns.spreads, np.sqrt(missing * (1 - missing)))
    return columns._replace(means=np.append(columns.means, missing), spreads=stds)


def _unseen_fractions(means: Array, model: Model) -> dict[str, float]:
    """Return, by column, the fraction of rows with a category that the model does not know.

    `means` are the new rows' column means after one-hot encoding. Columns without such rows are
    left out.
    """
    if (encoding := model.encoding) is None:
        return {}
    known = np.bincount(encoding.origins, means)[encoding.categorical]
    pairs = zip(model.categories, (1 - known).tolist(), strict=True)
    return {name: fraction for name, fraction in pairs if fraction > _ROUNDING}


def measure_drift(model: Clusterer, X: Any, *, random_state: int = defaults.SEED) -> dict[str, Any]:
    """Compare each centre of a model with the centre that its rows in X would give.

    The model does not change.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    X : array-like, path or Points
        The new rows.
    random_state : int, default=0
        The seed of the sample that gives the standard deviations and `changed_share`.

    Returns
    -------
    dict
        The same as `drift` in metrics.json. `largest_move` is the largest move of a centre, as a
        root mean square over the features in their standard deviations. `largest_share_change` is
        the largest change in a cluster's fraction of the rows, and `changed_share` is the fraction
        of rows that would change cluster. `clusters` has the figures of each cluster, and `gone`
        lists those without rows. A figure that cannot be measured is None: the move of a cluster
        without rows, and the changes of fractions for a model from `from_centers`.

    Examples
    --------
    >>> from kmeans_dask import KMeans, measure_drift
    >>> model = KMeans(2, init=[[0.0], [10.0]]).fit([[0.0], [10.0]])
    >>> drift = measure_drift(model, [[0.0], [12.0], [12.0], [12.0]])
    >>> [cluster["moved"] for cluster in drift["clusters"]], drift["largest_share_change"]
    ([0.0, 2.0], 0.25)
    """
    fitted = model_of(model)
    assigner, k, centres = fitted.assigner, fitted.n_clusters, fitted.assigner.centres
    with open_like_fit(model, X) as raw:
        points, backend = raw.through(*fitted.transforms), raw.backend
        raw.plan(score_draw(raw, k, random_state))
        points.encoded.plan(statistics.CollectStatistics.of(points))
        # Take one Lloyd iteration, in which a centre without rows stays put.
        sums = points.run(assignment.final_sums(points, assigner))
        if assigner.metric.norm == "squared":  # The sums give the means without another scan.
            moved = assigner.metric.project(backend.means(sums, centres), centres)
        else:
            moved = lloyd.lloyd_solver(points, assigner.metric).update(centres).centres
        has_rows = sums.weights() > 0
        updated = assigner.with_centres(np.where(has_rows[:, None], moved, centres))
        _, inputs, features = sample_of(points, k, random_state)
        moments = statistics.column_statistics(points.encoded).weighted
    labels = assigner.labels(features.rows, backend)
    if fitted.kernel:
        before = _landmark_means(fitted, fitted.kernel, backend)
        now, has_rows = inputs.means(labels, before, backend), np.bincount(labels, minlength=k) > 0
    else:
        before, now = fitted.centres, fitted.in_input_units(updated.centres)
        inputs = inputs._replace(rows=fitted.in_centre_units(inputs.rows, features.rows))
    stds = units_of_moves(fitted, inputs, np.sqrt(moments.variance), backend)
    changes = fractions_of(sums.counts) - fractions_of(fitted.record.sizes)
    is_relabelled = updated.labels(features.rows, backend) != labels
    relabelled = np.average(is_relabelled, weights=inputs.weights)
    # Rows that have all drifted into one cluster keep their label, so the sizes are checked too.
    changed = np.maximum(relabelled, np.abs(changes).sum() / 2)
    now = np.where(has_rows[:, None], now, np.nan)
    figures = drift_figures(now, before, np.arange(k), stds, changes)
    gone = np.flatnonzero(sums.counts == 0).tolist()
    return figures | {"gone": gone, "changed_share": _finite(changed)}


def _landmark_means(model: Model, kernel: KernelTransform, backend: Backend) -> Array:
    """Return the mean of each cluster's landmarks, in the input's units.

    A kernel model has no centres in the input's space, so these stand in for those of its fit.
    """
    labels = model.assigner.labels(kernel.apply(kernel.landmarks, backend), backend)
    landmarks = model.before_kernel.in_input_units(kernel.landmarks)
    return Sample.of(landmarks, np.ones(len(labels))).means(labels, model.prototypes, backend)


def units_of_moves(model: Model, drawn: Sample, overall: Array | float, backend: Backend) -> Array:
    """Return each column's standard deviation, as the unit for how far a centre has moved.

    They come from the sample `drawn`, which must be in the centres' units, even for the cosine
    distance. A column that is constant in the sample takes its value from `overall`, the standard
    deviations over the whole input. A one-hot column gets at least 0.3.
    """
    stds = np.zeros(drawn.rows.shape[1])
    if len(drawn.weights):
        moments = backend.describe(drawn.rows, drawn.weights)[0]
        stds = np.sqrt(moments.variance)
        stds[stds <= _ROUNDING * np.abs(moments.mean)] = 0
    return np.maximum(np.where(stds > 0, stds, overall), model.is_category * _LEAST_CATEGORY_STD)


def drift_figures(
    now: Array, before: Array, partners: Array, stds: Array, fraction_changes: Array
) -> dict[str, Any]:
    """Return `drift` for metrics.json, except for `changed_share`.

    `now` and `before` are the new and the earlier centres. For each new centre, `partners` gives
    its row of `before` or -1, and `fraction_changes` the change in its fraction of the rows. Moves
    are measured in `stds`, the columns' standard deviations. NaN becomes None.
    """
    is_known = (partners >= 0) & ~np.isnan(now[:, 0])
    moved = np.where(is_known, np.sqrt(np.square(now - before[partners]).sum(axis=1)), np.nan)
    moves = _relative_moves(before[partners], now, stds)
    with np.errstate(over="ignore"):
        relative = np.where(is_known, np.sqrt(np.square(moves).mean(axis=1)), np.nan)
    clusters = [
        {
            "cluster": c,
            "previous": int(partners[c]) if partners[c] >= 0 else None,
            "moved": _finite(moved[c]),
            "relative_move": _finite(relative[c]),
            "moved_most": int(np.abs(moves[c]).argmax()) if relative[c] > 0 else None,
            "share_change": _finite(fraction_changes[c]),
        }
        for c in range(len(now))
    ]
    return {
        "clusters": clusters,
        "gone": sorted(set(range(len(before))) - set(partners.tolist())),
        "largest_move": _finite(relative[is_known].max()),
        "largest_share_change": _finite(np.abs(fraction_changes).max()),
    }


def _relative_moves(before: Array, now: Array, stds: Array) -> Array:
    """Return each centre's move along each column, in that column's standard deviations.

    In a column that is now constant, a move within rounding error counts as zero. A larger move is
    divided by the standard deviation of the earlier centres, and is infinite if that is zero too.
    """
    moves, noise = now - before, _ROUNDING * np.abs(before).max(axis=0)
    is_constant = stds <= noise
    units = np.where(is_constant, before.std(axis=0), stds)
    has_moved = (moves != 0) & ~(is_constant & (np.abs(moves) <= noise))
    with np.errstate(divide="ignore", over="ignore"):
        return np.divide(moves, units, out=np.zeros_like(moves), where=has_moved)


def fractions_of(sizes: Array) -> Array:
    """Return each cluster's fraction of the rows, or NaN for all if there are no rows."""
    return sizes / sizes.sum() if sizes.any() else np.full(len(sizes), np.nan)


def _finite(value: Any) -> float | None:
    """Return a number as JSON can hold it: None in place of NaN and infinity."""
    return float(value) if np.isfinite(value) else None
