"""Give a new model's clusters the numbers that they had in an earlier model.

Both models label one sample, and a bipartite matching pairs their clusters so that most rows keep
their number. The memory that this takes grows with k, and not with k². In this module, `ours` is
the new model and `theirs` is the earlier one.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse

from kmeans_dask import defaults
from kmeans_dask.analysis.drift import drift_figures, fractions_of, units_of_moves
from kmeans_dask.analysis.scores import sample_of
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.rows import all_in_row, in_column_order, shiftable
from kmeans_dask.errors import DataError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer, adopt
from kmeans_dask.model.model import FeatureMap, Model
from kmeans_dask.model.transforms import Scaling
from kmeans_dask.solvers.assignment import final_assignment
from kmeans_dask.solvers.sampling import Sample

#: A change of units is assumed only if it lets this many times more rows keep their number.
_CLEAR_GAIN = 1.25
_OTHER_FEATURES = "The earlier model has other features"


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
            adopt(model, ours, raw, final_assignment(points, ours.assigner))
    kept = inputs.weights[partners[new] == old].sum() / (inputs.weights.sum() or 1)
    inputs = inputs._replace(rows=ours.in_centre_units(inputs.rows, features.rows[usable]))
    baseline = ours.record.baseline
    stds = units_of_moves(ours, inputs, baseline.spreads if baseline else 0, backend)
    partners = partners[order]
    earlier_fractions = np.where(partners >= 0, fractions_of(theirs.record.sizes)[partners], 0)
    changes = fractions_of(model_of(model).record.sizes) - earlier_fractions
    figures = drift_figures(now[order], before, partners, stds, changes)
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
#: If the fit's rows lay on their centres, this fraction of the centres' variance counts as no cost.
_ROUNDING = 2.0**-40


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
    if model.encoding is None:
        return units
    firsts = np.searchsorted(model.encoding.origins, np.arange(model.n_features))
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
