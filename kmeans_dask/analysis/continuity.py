"""Giving a new model's clusters the numbers that they had in an earlier model."""

from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.algorithms.outcomes import outcome_of
from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.analysis.drift import drift_figures, shares_of
from kmeans_dask.analysis.pairing import partners_of
from kmeans_dask.analysis.sample import sample_of
from kmeans_dask.devices.interface import Device
from kmeans_dask.errors import DataError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer, adopt
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.sparse import all_in_row, in_column_order
from kmeans_dask.model.model import Model


def match_clusters(
    model: Clusterer, previous: Clusterer, X: Any, *, random_state: int = defaults.SEED
) -> dict[str, Any]:
    """Renumber `model`, which was fitted on X, in place. Returns the drift, as in metrics.json.

    Clusters are paired so that most rows of a sample keep their number. Numbers stay below
    `n_clusters`: a new cluster, or one whose old number is now too high, takes a free one.
    """
    ours, theirs, points = model_of(model), model_of(previous), open_like_fit(model, X)
    columns = _their_columns(ours, theirs)
    with points.view() as raw:
        view, device = raw.through(*ours.steps), raw.device
        stored, sample, features = sample_of(view, ours.n_clusters, random_state)
        both, their_features = _as_they_see(theirs, stored, columns, device)
        sample = sample.take(both)
        new = ours.assigner.labels(features.rows[both], device)
        old = theirs.assigner.labels(their_features.rows, device)
        places, before = ours.places, _in_our_columns(ours, theirs, columns)
        # Representative rows jump about, so a kernel model's clusters are placed by their means.
        if ours.has_kernel:
            places = sample.means(new, places, device)
        if theirs.has_kernel:
            before = sample.means(old, before, device)
        partners = partners_of(new, old, sample.weights, places, before, device)
        order = _order(partners)
        if (order != np.arange(len(order))).any():
            ours = ours.renumbered(order)
            # A tie goes to the lower number, so sizes may have changed.
            adopt(model, ours, points, outcome_of(view, ours.assigner))
    kept = sample.weights[partners[new] == old].sum() / (sample.weights.sum() or 1)
    rows = ours.comparable(sample.rows, features.rows[both])
    spreads = np.zeros(places.shape[1])
    if both.any():
        spreads = np.sqrt(device.describe(rows, sample.weights)[0].variance)
    partners = partners[order]
    earlier_shares = np.where(partners >= 0, shares_of(theirs.record.sizes)[partners], 0)
    changes = shares_of(model_of(model).record.sizes) - earlier_shares
    figures = drift_figures(places[order], before, partners, spreads, changes)
    return figures | {"changed_share": float(1 - kept)}


def _as_they_see(
    theirs: Model, stored: Sample, columns: list[int], device: Device
) -> tuple[Array, Sample]:
    """Which rows have features under the other model, and those features."""
    rows = in_column_order(stored.rows, np.argsort(columns))
    both = all_in_row(rows, np.isfinite) | theirs.takes_gaps
    usable, features = stored._replace(rows=rows).take(both).images(theirs.steps, device)
    both[both] = usable
    return both, features


def _in_our_columns(ours: Model, theirs: Model, columns: list[int]) -> Array:
    if not ours.categories:
        return theirs.places[:, columns]
    named = replace(theirs, feature_names=theirs.feature_names or ours.feature_names)
    return ours.in_columns(theirs.places, named.column_names)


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
