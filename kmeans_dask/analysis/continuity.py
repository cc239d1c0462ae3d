"""Giving a new model's clusters the numbers that they had in an earlier model."""

from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.algorithms.outcomes import outcome_of
from kmeans_dask.analysis.pairing import partners_of
from kmeans_dask.analysis.sample import means_of, sample_of
from kmeans_dask.errors import DataError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer, adopt
from kmeans_dask.exact.arrays import Array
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
        sample, features = sample_of(view, ours.n_clusters, random_state)
        in_their_order = sample._replace(rows=sample.rows[:, np.argsort(columns)])
        both, their_features = in_their_order.images(theirs.steps, device)
        sample = sample.take(both)
        new = ours.assigner.labels(features.rows[both], device)
        old = theirs.assigner.labels(their_features.rows, device)
        places, before = ours.places, theirs.places[:, columns]
        # Representative rows jump about, so a kernel model's clusters are placed by their means.
        if ours.representatives is not None:
            places = means_of(sample, new, places, device)
        if theirs.representatives is not None:
            before = means_of(sample, old, before, device)
        partners = partners_of(new, old, sample.weights, places, before, device)
        order = _order(partners)
        if (order != np.arange(len(order))).any():
            ours = ours.renumbered(order)
            # A tie goes to the lower number, so sizes may have changed.
            adopt(model, ours, points, outcome_of(view, ours.assigner))
    kept = sample.weights[partners[new] == old].sum() / (sample.weights.sum() or 1)
    spreads = np.ones(1)
    if both.any():
        spreads = np.sqrt(device.describe(sample.rows, sample.weights)[0].variance)
    drift = _drift(model_of(model), theirs, places[order], before, partners[order], spreads)
    return drift | {"changed_share": float(1 - kept)}


def _their_columns(ours: Model, theirs: Model) -> list[int]:
    """Where each of our features is among theirs."""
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


def _drift(
    model: Model,
    previous: Model,
    now: Array,
    before: Array,
    partners: Array,
    spreads: Array,
) -> dict[str, Any]:
    shares, earlier = (m.record.sizes / (m.record.sizes.sum() or 1) for m in (model, previous))
    known, steps = partners >= 0, now - before[partners]
    moved = np.sqrt(np.square(steps).sum(axis=1))
    # Each feature counts in its own standard deviations, so that one bound suits any units.
    relative = np.sqrt(np.square(steps / np.where(spreads > 0, spreads, np.inf)).mean(axis=1))
    changes = shares - np.where(known, earlier[partners], 0)
    clusters = [
        {
            "cluster": c,
            "previous": int(partners[c]) if known[c] else None,
            "moved": float(moved[c]) if known[c] else None,
            "relative_move": float(relative[c]) if known[c] else None,
            "share_change": float(changes[c]),
        }
        for c in range(len(now))
    ]
    return {
        "clusters": clusters,
        "gone": sorted(set(range(len(before))) - set(partners.tolist())),
        "largest_move": float(relative[known].max()),
        "largest_share_change": float(np.abs(changes).max()),
    }
