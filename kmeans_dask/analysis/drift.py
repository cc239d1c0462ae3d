"""Compare a model with new rows or with an earlier model, and keep that model's cluster numbers.

Cluster drift (`measure_drift`) compares centres and cluster sizes. Input drift
(`measure_input_drift`, `compare_fits`) compares column statistics and the inertia per row.

In `match_clusters`, both models label one sample, and a bipartite matching pairs their clusters so
that most rows keep their number. The memory that this takes grows with k, and not with k². In this
module, `ours` is the new model and `theirs` is the earlier one.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse

from kmeans_dask import defaults
from kmeans_dask.analysis.scores import SumDistances, sample_of
from kmeans_dask.backends import Array, Backend
from kmeans_dask.backends.reference.rows import all_in_row, in_column_order, shiftable
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import DataError
from kmeans_dask.estimators.base import model_of
from kmeans_dask.estimators.clusterer import Clusterer, adopt
from kmeans_dask.estimators.opening import open_like_fit
from kmeans_dask.io.source import positions_of
from kmeans_dask.model.model import Baseline, FeatureMap, Model
from kmeans_dask.model.transforms import KernelTransform, Scaling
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
_OTHER_FEATURES = "The earlier model has other features"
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
        raise DataError(f"{_OTHER_FEATURES}: {model_of(earlier).input_names[:20]}.")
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
        names += [f"the fraction of missing values in {name}" for name in model.input_names]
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
    stds = _units_of_moves(fitted, inputs, np.sqrt(moments.variance), backend)
    changes = _fractions_of(sums.counts) - _fractions_of(fitted.record.sizes)
    is_relabelled = updated.labels(features.rows, backend) != labels
    relabelled = np.average(is_relabelled, weights=inputs.weights)
    # Rows that have all drifted into one cluster keep their label, so the sizes are checked too.
    changed = np.maximum(relabelled, np.abs(changes).sum() / 2)
    now = np.where(has_rows[:, None], now, np.nan)
    figures = _drift_figures(now, before, np.arange(k), stds, changes)
    gone = np.flatnonzero(sums.counts == 0).tolist()
    return figures | {"gone": gone, "changed_share": _finite(changed)}


def _landmark_means(model: Model, kernel: KernelTransform, backend: Backend) -> Array:
    """Return the mean of each cluster's landmarks, in the input's units.

    A kernel model has no centres in the input's space, so these stand in for those of its fit.
    """
    labels = model.assigner.labels(kernel.apply(kernel.landmarks, backend), backend)
    landmarks = model.before_kernel.in_input_units(kernel.landmarks)
    return Sample.of(landmarks, np.ones(len(labels))).means(labels, model.prototypes, backend)


def _units_of_moves(model: Model, drawn: Sample, overall: Array | float, backend: Backend) -> Array:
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


def _drift_figures(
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


def _fractions_of(sizes: Array) -> Array:
    """Return each cluster's fraction of the rows, or NaN for all if there are no rows."""
    return sizes / sizes.sum() if sizes.any() else np.full(len(sizes), np.nan)


def _finite(value: Any) -> float | None:
    """Return a number as JSON can hold it: None in place of NaN and infinity."""
    return float(value) if np.isfinite(value) else None


#: A change of units is assumed only if it lets this many times more rows keep their number.
_CLEAR_GAIN = 1.25


def match_clusters(
    model: Clusterer, previous: Clusterer, X: Any, *, random_state: int = defaults.SEED
) -> dict[str, Any]:
    """Renumber a model's clusters in place, so that they keep the numbers of an earlier model.

    Clusters are paired so that most rows of a sample keep their number. Numbers stay below
    `n_clusters`, so a new cluster, or one whose old number is now too high, takes a free number.
    If columns have changed their units or origin, the pairing allows for that. The returned drift
    does not, so it still shows the change.

    Parameters
    ----------
    model : estimator
        A clustering estimator that was fitted on X. It is changed in place.
    previous : estimator
        The earlier fitted estimator. It must have the same features, in any order.
    X : array-like, path or Points
        The rows that `model` was fitted on.
    random_state : int, default=0
        The seed of the sample.

    Returns
    -------
    dict
        The drift from `previous` to `model`, with the keys that `measure_drift` returns. `gone`
        lists the earlier clusters that have no partner.

    Examples
    --------
    >>> from kmeans_dask import KMeans, match_clusters
    >>> X = [[0.0], [1.0], [9.0], [10.0]]
    >>> previous = KMeans(2, init=[[0.0], [10.0]]).fit(X)
    >>> model = KMeans(2, init=[[10.0], [0.0]]).fit(X)
    >>> match_clusters(model, previous, X)["changed_share"]
    0.0
    >>> model.labels_.tolist()
    [0, 0, 1, 1]
    """
    ours, theirs, raw = model_of(model), model_of(previous), open_like_fit(model, X)
    columns = _their_columns(ours, theirs)
    with raw.through(*ours.transforms) as points:
        backend = points.backend
        stored, inputs, features = sample_of(points, ours.n_clusters, random_state)
        labels = ours.assigner.labels(features.rows, backend)
        usable, old, weights = _their_labels(theirs, stored, columns, backend)
        inputs, new = inputs.take(usable), labels[usable]
        their_centres = _in_our_columns(ours, theirs, columns, theirs.prototypes)
        # A kernel model's representative rows vary from fit to fit, so the sample's means are used.
        now = inputs.means(new, ours.prototypes, backend) if ours.has_kernel else ours.prototypes
        before = inputs.means(old, their_centres, backend) if theirs.has_kernel else their_centres
        partners = _pair(new, old, weights, now, before, backend)
        best_score = _CLEAR_GAIN * weights[partners[new] == old].sum()
        for units in _unit_changes(ours, theirs, columns, stored.rows):
            converted = stored._replace(rows=_for_stored(units, ours).apply(stored.rows, backend))
            both, other, weights = _their_labels(theirs, converted, columns, backend)
            centres = units.apply(now, backend)
            pairing = _pair(labels[both], other, weights, centres, their_centres, backend)
            if (score := weights[pairing[labels[both]] == other].sum()) > best_score:
                best_score, partners = score, pairing
        order = _new_order(partners)
        if (order != np.arange(len(order))).any():
            ours = ours.renumbered(order)
            # A row that ties between two centres goes to the lower number, so sizes may change.
            adopt(model, ours, raw, assignment.final_assignment(points, ours.assigner))
    kept = inputs.weights[partners[new] == old].sum() / (inputs.weights.sum() or 1)
    inputs = inputs._replace(rows=ours.in_centre_units(inputs.rows, features.rows[usable]))
    baseline = ours.record.baseline
    stds = _units_of_moves(ours, inputs, baseline.spreads if baseline else 0, backend)
    partners = partners[order]
    earlier_fractions = np.where(partners >= 0, _fractions_of(theirs.record.sizes)[partners], 0)
    changes = _fractions_of(model_of(model).record.sizes) - earlier_fractions
    figures = _drift_figures(now[order], before, partners, stds, changes)
    return figures | {"changed_share": float(1 - kept)}


def _their_columns(ours: Model, theirs: Model) -> list[int]:
    """Return, for each input column of the new model `ours`, its position in the earlier `theirs`.

    Raise if the two models have different columns.
    """
    if theirs.feature_names and set(ours.categories) != set(theirs.categories):
        raise DataError(f"{_OTHER_FEATURES}: its one_hot is {theirs.categories}.")
    if theirs.feature_names is None and ours.n_features == theirs.n_features:
        return list(range(ours.n_features))
    our_names = list(ours.feature_names or range(ours.n_features))
    their_names = list(theirs.feature_names or range(theirs.n_features))
    if set(our_names) != set(their_names):
        raise DataError(f"{_OTHER_FEATURES}: {their_names[:20]}.")
    positions = {name: position for position, name in enumerate(their_names)}
    return [positions[name] for name in our_names]


def _in_our_columns(ours: Model, theirs: Model, columns: list[int], rows: Array) -> Array:
    """Rearrange rows from the encoded columns of the earlier model `theirs` to those of `ours`.

    `columns` has the position in `theirs` of each input column of `ours`.
    """
    if not ours.categories:
        return rows[:, columns]
    named = replace(theirs, feature_names=theirs.feature_names or ours.feature_names)
    return ours.in_columns(rows, named.column_names)


#: A row counts in full if its cost in the earlier model is at most this many times that fit's mean.
_USUAL_COST = 2


def _their_labels(
    theirs: Model, stored: Sample, columns: list[int], backend: Backend
) -> tuple[Array, Array, Array]:
    """Return a mask of the rows that the earlier model can label, their labels and their weights.

    `stored` has untransformed rows in the new model's column order. `columns` has the position of
    each of those columns in the earlier model, `theirs`.

    The worse a row fits the earlier model, the less it weighs. So a new group does not take the
    number of a smaller neighbour, and a wrong guess at a change of units scores low.
    """
    stored = stored._replace(rows=in_column_order(stored.rows, np.argsort(columns)))
    usable = all_in_row(stored.rows, np.isfinite) | theirs.imputes
    is_finite, features = stored.take(usable).after_transforms(theirs.transforms, backend)
    usable[usable] = is_finite
    labels = theirs.assigner.labels(features.rows, backend)
    record, weights = theirs.record, features.weights
    if record.sizes.any():  # A model that was made from centres has no usual cost.
        mean = record.baseline.cost if record.baseline else record.inertia / record.sizes.sum()
        # If the fit's rows lay on their centres, a rounding error must still count as no cost.
        usual = max(_USUAL_COST * mean, _ROUNDING * theirs.assigner.centres.var(axis=0).sum()) or 1
        costs = theirs.assigner.costs(features.rows, labels, backend)
        weights = weights * np.clip(usual / np.maximum(costs, usual), _ROUNDING, 1)
    return usable, labels, weights


def _new_order(partners: Array) -> Array:
    """Return the new model's clusters in the order in which they are to be numbered.

    `partners` has each cluster's number in the earlier model, or -1. A cluster keeps that number if
    it is in range, and the others take the free numbers.
    """
    keeps = (partners >= 0) & (partners < len(partners))
    order = np.full(len(partners), -1)
    order[partners[keeps]] = np.flatnonzero(keeps)
    order[order < 0] = np.flatnonzero(~keeps)
    return order


#: A column that has shifted by at most this many standard deviations is in the same units.
_LEAST_SHIFT = 0.1
#: A new group of rows shifts every column a little. So a second conversion is tried, of only the
#: columns whose shift is over this fraction of the largest shift.
_MAIN_SHIFT = 0.25


def _unit_changes(ours: Model, theirs: Model, columns: list[int], rows: Array) -> Iterator[Scaling]:
    """Yield guesses at a scaling from the units of `ours` to those of the earlier model `theirs`.

    The guesses compare the two fits' column statistics, and there are none if those are alike.
    `columns` has the position in `theirs` of each input column. `rows` is a sample, which only
    shows whether the rows' form allows a shift of origin.
    """
    for location_and_scale in (_fit_moments, _fit_scaling):
        now, then = location_and_scale(ours), location_and_scale(theirs)
        if now is None or then is None:
            continue
        then = _in_our_columns(ours, theirs, columns, then)
        varies = (now[1] > 0) & (then[1] > 0) & ~ours.is_category
        now, then = (np.where(varies, values, 1) for values in (now, then))
        shifts = np.abs(now - then).max(axis=0) / np.minimum(now[1], then[1])
        scale = now[1] / then[1]
        origin = shiftable(rows, now[0] - then[0] * scale)
        for least in sorted({_LEAST_SHIFT, max(_MAIN_SHIFT * shifts.max(), _LEAST_SHIFT)})[::-1]:
            if (has_shifted := shifts > least).any():
                yield Scaling(np.where(has_shifted, origin, 0), np.where(has_shifted, scale, 1))


def _fit_moments(model: Model) -> Array | None:
    """Return two rows: the means and the standard deviations of the fit's encoded columns."""
    baseline = model.record.baseline
    return None if baseline is None else np.array([baseline.means, baseline.spreads])


def _fit_scaling(model: Model) -> Array | None:
    """Return two rows: the origins and the units of the model's scaling, if it has one.

    With `scale="robust"`, outliers change neither, whereas they do change the moments.
    """
    for count, transform in enumerate(model.transforms, 1):
        if isinstance(transform, Scaling):
            scaling = FeatureMap(n_features=model.n_features, transforms=model.transforms[:count])
            origin, above = scaling.in_input_units(np.outer([0, 1], np.ones(len(transform.scale))))
            return np.array([origin, above - origin])
    return None


def _for_stored(units: Scaling, model: Model) -> Scaling:
    """Adapt a scaling of one-hot encoded rows to stored rows, which hold categories as codes."""
    columns = np.arange(model.n_features)
    firsts = np.searchsorted(model.encoding.origins, columns) if model.encoding else columns
    return Scaling(units.mean[firsts], units.scale[firsts])


#: The gains of the matching are small integers, on which SciPy's solver is sure to end. Overlap is
#: counted in sixteenths of an average row, and ties are broken by 64 levels of nearness.
_UNITS_PER_ROW, _NEARNESS_LEVELS = 16, 64
#: This many pairs of clusters are compared at once, which takes 8 MB.
_MOST_PAIRS = 2**20
#: With more possible pairs than this, optimal assignment takes too long, so greedy rounds go first.
_MOST_FOR_OPTIMAL = 2**26
#: A greedy round with 8 choices per cluster usually pairs half of them, so the next round takes a
#: quarter of the work. One that pairs under an eighth has failed.
_CHOICES, _LEAST_PAIRED = 8, 1 / 8


def _pair(
    new: Array, old: Array, weights: Array, centres: Array, old_centres: Array, backend: Backend
) -> Array:
    """Return each new cluster's old partner or -1, so that most rows keep their number.

    `new` and `old` are the two models' labels of a sample. Clusters that share rows are paired
    first, and the rest by the distances between their centres.
    """
    if not len(new):
        return _pair_the_rest(np.full(len(centres), -1), centres, old_centres, backend)
    k, k_old = len(centres), len(old_centres)
    pairs, pair_of_row = np.unique(new.astype(np.int64) * k_old + old, return_inverse=True)
    new_ends, old_ends = np.divmod(pairs, k_old)
    overlap = np.ceil(np.bincount(pair_of_row, weights / weights.mean()) * _UNITS_PER_ROW)
    costs, step = np.empty(len(pairs)), max(1, _MOST_PAIRS // centres.shape[1])
    for here in (slice(start, start + step) for start in range(0, len(pairs), step)):
        costs[here] = backend.own_costs(centres[new_ends[here]], old_centres, old_ends[here])
    nearness = np.argsort(np.argsort(-costs, kind="stable")) * _NEARNESS_LEVELS // len(costs)
    # Each new cluster may also stay unpaired, by taking a column of its own for the least gain.
    gains = np.append(overlap * _NEARNESS_LEVELS + nearness, np.ones(k))
    rows = np.append(new_ends, np.arange(k)).astype(np.int32)
    columns = np.append(old_ends, k_old + np.arange(k)).astype(np.int32)
    graph = scipy.sparse.csr_array((gains, (rows, columns)), (k, k_old + k))
    _, matched = scipy.sparse.csgraph.min_weight_full_bipartite_matching(graph, maximize=True)
    partners = np.where(matched < k_old, matched, -1).astype(np.int64)
    return _pair_the_rest(partners, centres, old_centres, backend)


def _pair_the_rest(partners: Array, centres: Array, old_centres: Array, backend: Backend) -> Array:
    """Give each new cluster whose partner is -1 a near old one that is free. Return `partners`."""
    unpaired = np.flatnonzero(partners < 0)
    free = np.setdiff1d(np.arange(len(old_centres)), partners)
    while len(unpaired) * len(free) > _MOST_FOR_OPTIMAL:
        found, matched = _greedy_round(centres[unpaired], old_centres[free], backend)
        partners[unpaired[found]] = free[matched]
        unpaired, free = np.delete(unpaired, found), np.delete(free, matched)
    while len(unpaired) and len(free):
        batch, unpaired = np.split(unpaired, [max(1, _MOST_PAIRS // len(free))])
        distances = np.sqrt(backend.costs(centres[batch], old_centres[free]))
        found, matched = scipy.optimize.linear_sum_assignment(distances)
        partners[batch[found]] = free[matched]
        free = np.delete(free, matched)
    return partners


def _greedy_round(centres: Array, old_centres: Array, backend: Backend) -> tuple[Array, Array]:
    """Return the positions of some new centres, and of the old centres that they are paired with.

    Each new centre takes the first free one of its nearest old centres. Nearer pairs go first.
    """
    n_choices = min(_CHOICES, len(old_centres))
    nearest, costs = backend.centre_index(old_centres).nearest_few(centres, n_choices)
    partners, is_free = np.full(len(centres), -1), np.ones(len(old_centres), bool)
    for wanted, wanted_costs in zip(nearest.T, costs.T, strict=True):
        asking = np.flatnonzero((partners < 0) & is_free[wanted])
        asking = asking[np.argsort(wanted_costs[asking], kind="stable")]
        taken, first = np.unique(wanted[asking], return_index=True)
        partners[asking[first]], is_free[taken] = taken, False
    if np.count_nonzero(partners >= 0) < _LEAST_PAIRED * min(len(centres), len(old_centres)):
        # All want the same few old centres, so distance says little. Pair the rest in order.
        unpaired, free = np.flatnonzero(partners < 0), np.flatnonzero(is_free)
        partners[unpaired[: len(free)]] = free[: len(unpaired)]
    return np.flatnonzero(partners >= 0), partners[partners >= 0]
