"""Pairing a new model's clusters with an old one's, in memory that grows only with k.

Giving a new model's clusters the numbers that they had in an earlier model.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse

from kmeans_dask import defaults
from kmeans_dask.analysis.drift import drift_figures, shares_of, spreads_of
from kmeans_dask.analysis.scores import sample_of
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.sparse import all_in_row, in_column_order, shiftable
from kmeans_dask.errors import DataError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer, adopt
from kmeans_dask.model.model import FeatureMap, Model
from kmeans_dask.model.transforms import Scaling
from kmeans_dask.solvers.assignment import outcome_of
from kmeans_dask.solvers.sampling import Sample

#: Gains are small whole numbers, on which the sparse solver is sure to end. Overlap counts in
#: sixteenths of an average row, and nearness in this many levels below that.
_UNITS_PER_ROW, _NEARNESS_LEVELS = 16, 64
#: Pairs of clusters that are compared at once: 8 MB.
_MOST_PAIRS = 2**20
#: With more pairs left, the best pairing takes too long, and rounds of near ones come first.
_MOST_FOR_BEST_PAIRING = 2**26
#: A round in which each has so many choices usually pairs half, and the next costs a quarter.
_CHOICES, _LEAST_PAIRED = 8, 1 / 8


def partners_of(
    new: Array, old: Array, weights: Array, places: Array, old_places: Array, backend: Backend
) -> Array:
    """Each new cluster's old one, or -1, from the labels that both give to a sample.

    Most rows keep their number. Nearness decides where the sample does not.
    """
    partners = np.full(len(places), -1)
    if len(new):
        partners = _by_overlap(new, old, weights, places, old_places, backend)
    single = np.flatnonzero(partners < 0)
    free = np.setdiff1d(np.arange(len(old_places)), partners)
    while len(single) * len(free) > _MOST_FOR_BEST_PAIRING:
        found, matched = _near_pairs(places[single], old_places[free], backend)
        partners[single[found]] = free[matched]
        single, free = np.delete(single, found), np.delete(free, matched)
    while len(single) and len(free):
        batch, single = np.split(single, [max(1, _MOST_PAIRS // len(free))])
        gaps = np.sqrt(backend.costs(places[batch], old_places[free]))
        found, matched = scipy.optimize.linear_sum_assignment(gaps)
        partners[batch[found]] = free[matched]
        free = np.delete(free, matched)
    return partners


def _near_pairs(places: Array, old_places: Array, backend: Backend) -> tuple[Array, Array]:
    """Each takes the first of its nearest few that is free. Nearer ones choose first."""
    nearest, costs = backend.search(old_places).nearest_few(places, min(_CHOICES, len(old_places)))
    partners, is_free = np.full(len(places), -1), np.ones(len(old_places), bool)
    for wanted, gaps in zip(nearest.T, costs.T, strict=True):
        asking = np.flatnonzero((partners < 0) & is_free[wanted])
        asking = asking[np.argsort(gaps[asking], kind="stable")]
        taken, first = np.unique(wanted[asking], return_index=True)
        partners[asking[first]], is_free[taken] = taken, False
    if np.count_nonzero(partners >= 0) < _LEAST_PAIRED * min(len(places), len(old_places)):
        # All want the same few, so nearness says little.
        single, free = np.flatnonzero(partners < 0), np.flatnonzero(is_free)
        partners[single[: len(free)]] = free[: len(single)]
    return np.flatnonzero(partners >= 0), partners[partners >= 0]


def _by_overlap(
    new: Array, old: Array, weights: Array, places: Array, old_places: Array, backend: Backend
) -> Array:
    """The best pairing among clusters that share a row."""
    k, k_old = len(places), len(old_places)
    pairs, pair_of_row = np.unique(new.astype(np.int64) * k_old + old, return_inverse=True)
    ours, theirs = np.divmod(pairs, k_old)
    overlap = np.ceil(np.bincount(pair_of_row, weights / weights.mean()) * _UNITS_PER_ROW)
    gaps = np.empty(len(pairs))
    step = max(1, _MOST_PAIRS // places.shape[1])
    for here in (slice(start, start + step) for start in range(0, len(pairs), step)):
        gaps[here] = backend.own_costs(places[ours[here]], old_places, theirs[here])
    nearness = np.argsort(np.argsort(-gaps, kind="stable")) * _NEARNESS_LEVELS // len(gaps)
    # Each new cluster may also stay single, in a column of its own, for the least gain.
    gains = np.append(overlap * _NEARNESS_LEVELS + nearness, np.ones(k))
    rows = np.append(ours, np.arange(k))
    columns = np.append(theirs, k_old + np.arange(k))
    edges = rows.astype(np.int32), columns.astype(np.int32)
    graph = scipy.sparse.csr_array((gains, edges), (k, k_old + k))
    _, matched = scipy.sparse.csgraph.min_weight_full_bipartite_matching(graph, maximize=True)
    return np.where(matched < k_old, matched, -1).astype(np.int64)


#: A column that has shifted by fewer standard deviations is taken to be in the same units.
_LEAST_SHIFT = 0.1
#: A new group of rows shifts every column a little, so columns that have shifted by this fraction
#: of the largest shift are also converted on their own.
_MAIN_SHIFT = 0.25
#: A row fits the earlier model if it costs at most so many times the mean of that model's fit.
_USUAL_COST = 2
#: A change of units is assumed only if it explains so many times more rows than no change does.
_CLEAR_GAIN = 1.25
#: If the fit's rows lay on their centres, this fraction of the centres' variance counts as no cost.
_ROUNDING = 2.0**-40


def match_clusters(
    model: Clusterer, previous: Clusterer, X: Any, *, random_state: int = defaults.SEED
) -> dict[str, Any]:
    """Renumber `model`, which was fitted on X, in place. Returns the drift, as in metrics.json.

    Clusters are paired so that most rows of a sample keep their number. Numbers stay below
    `n_clusters`: a new cluster, or one whose old number is now too high, takes a free one.
    Where columns have changed their units or origin, the pairing allows for that, and the drift
    does not.
    """
    ours, theirs, points = model_of(model), model_of(previous), open_like_fit(model, X)
    columns = _their_columns(ours, theirs)
    with points as raw:
        view, backend = raw.through(*ours.transforms), raw.backend
        stored, sample, features = sample_of(view, ours.n_clusters, random_state)
        labels = ours.assigner.labels(features.rows, backend)
        both, their_features = _as_they_see(theirs, stored, columns, backend)
        sample, new = sample.take(both), labels[both]
        old = theirs.assigner.labels(their_features.rows, backend)
        places, before = ours.places, _in_our_columns(ours, theirs, columns, theirs.places)
        # Representative rows jump about, so a kernel model's clusters are placed by their means.
        if ours.has_kernel:
            places = sample.means(new, places, backend)
        if theirs.has_kernel:
            before = sample.means(old, before, backend)
        score, partners = _paired(theirs, their_features, new, old, places, before, backend)
        converted = _pairings_in_their_units(ours, theirs, stored, labels, places, backend)
        _, partners = max([(_CLEAR_GAIN * score, partners), *converted], key=lambda pair: pair[0])
        order = _order(partners)
        if (order != np.arange(len(order))).any():
            ours = ours.renumbered(order)
            # A tie goes to the lower number, so sizes may have changed.
            adopt(model, ours, points, outcome_of(view, ours.assigner))
    kept = sample.weights[partners[new] == old].sum() / (sample.weights.sum() or 1)
    sample = sample._replace(rows=ours.comparable(sample.rows, features.rows[both]))
    baseline = ours.record.baseline
    spreads = spreads_of(ours, sample, baseline.spreads if baseline else 0, backend)
    partners = partners[order]
    earlier_shares = np.where(partners >= 0, shares_of(theirs.record.sizes)[partners], 0)
    changes = shares_of(model_of(model).record.sizes) - earlier_shares
    figures = drift_figures(places[order], before, partners, spreads, changes)
    return figures | {"changed_share": float(1 - kept)}


def _as_they_see(
    theirs: Model, stored: Sample, columns: list[int], backend: Backend
) -> tuple[Array, Sample]:
    """Which rows have features under the other model, and those features."""
    rows = in_column_order(stored.rows, np.argsort(columns))
    both = all_in_row(rows, np.isfinite) | theirs.imputes
    usable, features = stored._replace(rows=rows).take(both).images(theirs.transforms, backend)
    both[both] = usable
    return both, features


def _pairings_in_their_units(
    ours: Model, theirs: Model, stored: Sample, labels: Array, places: Array, backend: Backend
) -> Iterator[tuple[float, Array]]:
    """For each likely change of units, a score and the pairing with that change undone."""
    columns = _their_columns(ours, theirs)
    before = _in_our_columns(ours, theirs, columns, theirs.places)
    for units in _unit_changes(ours, theirs, columns, stored.rows):
        rows = _for_stored_rows(units, ours).apply(stored.rows, backend)
        both, features = _as_they_see(theirs, stored._replace(rows=rows), columns, backend)
        new, old = labels[both], theirs.assigner.labels(features.rows, backend)
        yield _paired(theirs, features, new, old, units.apply(places, backend), before, backend)


def _paired(
    theirs: Model,
    features: Sample,
    new: Array,
    old: Array,
    places: Array,
    before: Array,
    backend: Backend,
) -> tuple[float, Array]:
    """The weight of the rows that keep their number, and each of our clusters' partner.

    A row counts for less the worse it fits their model. So a new group does not take the number of
    a smaller neighbour, and groups are not stretched onto others that they do not resemble.
    """
    record, weights = theirs.record, features.weights
    if record.sizes.any():  # Otherwise it was made from centres, and has no usual cost.
        mean = record.baseline.cost if record.baseline else record.inertia / record.sizes.sum()
        usual = max(_USUAL_COST * mean, _ROUNDING * theirs.assigner.centres.var(axis=0).sum()) or 1
        costs = theirs.assigner.costs(features.rows, old, backend)
        weights = weights * np.clip(usual / np.maximum(costs, usual), _ROUNDING, 1)
    partners = partners_of(new, old, weights, places, before, backend)
    return float(weights[partners[new] == old].sum()), partners


def _unit_changes(ours: Model, theirs: Model, columns: list[int], rows: Array) -> Iterator[Scaling]:
    """Maps that may take our encoded rows to their units. There are none if no column shifted."""
    for summary in (_moments, _scaled_by):
        now, then = summary(ours), summary(theirs)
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


def _moments(model: Model) -> Array | None:
    """The mean and the standard deviation of each encoded column."""
    baseline = model.record.baseline
    return None if baseline is None else np.array([baseline.means, baseline.spreads])


def _scaled_by(model: Model) -> Array | None:
    """The centre and the unit of the model's scaling. Under `robust`, outliers move neither."""
    for count, step in enumerate(model.transforms, 1):
        if isinstance(step, Scaling):
            scaling = FeatureMap(n_features=model.n_features, transforms=model.transforms[:count])
            centre, above = scaling.in_input_units(np.outer([0, 1], np.ones(len(step.scale))))
            return np.array([centre, above - centre])
    return None


def _for_stored_rows(units: Scaling, model: Model) -> Scaling:
    """Stored rows have one column of codes where encoded rows have one for each category."""
    if model.encoding is None:
        return units
    firsts = np.searchsorted(model.encoding.origins, np.arange(model.n_features))
    return Scaling(units.mean[firsts], units.scale[firsts])


def _in_our_columns(ours: Model, theirs: Model, columns: list[int], rows: Array) -> Array:
    if not ours.categories:
        return rows[:, columns]
    named = replace(theirs, feature_names=theirs.feature_names or ours.feature_names)
    return ours.in_columns(rows, named.column_names)


def _their_columns(ours: Model, theirs: Model) -> list[int]:
    """Where each of our features is among theirs."""
    if theirs.feature_names and set(ours.categories) != set(theirs.categories):
        raise DataError(
            f"The earlier model has other features: its one_hot is {theirs.categories}."
        )
    if theirs.feature_names is None and ours.n_features == theirs.n_features:
        return list(range(ours.n_features))
    our_names = list(ours.feature_names or range(ours.n_features))
    their_names = list(theirs.feature_names or range(theirs.n_features))
    if set(our_names) != set(their_names):
        raise DataError(f"The earlier model has other features: {their_names[:20]}.")
    places = {name: place for place, name in enumerate(their_names)}
    return [places[name] for name in our_names]


def _order(partners: Array) -> Array:
    """Which cluster gets each number."""
    keeps = (partners >= 0) & (partners < len(partners))
    order = np.full(len(partners), -1)
    order[partners[keeps]] = np.flatnonzero(keeps)
    order[order < 0] = np.flatnonzero(~keeps)
    return order
