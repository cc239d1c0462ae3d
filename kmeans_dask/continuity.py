"""Giving a new model's clusters the numbers that they had in an earlier model."""

from typing import Any

import numpy as np
import scipy.optimize

from kmeans_dask import defaults
from kmeans_dask.algorithms.outcomes import measure
from kmeans_dask.chunked.sampling import Picks
from kmeans_dask.errors import DataError
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.metrics.sample import features_of, means_of, sample_of
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.columns import describe
from kmeans_dask.numerics.direct import all_costs


def match_clusters(
    model: Clusterer, previous: Clusterer, X: Any, *, random_state: int = defaults.SEED
) -> dict[str, Any]:
    """Renumber `model`, which was fitted on X, in place. Returns the drift, as in metrics.json.

    Clusters are paired so that most rows of a sample keep their number. Numbers stay below
    `n_clusters`: a new cluster, or one whose old number is now too high, takes a free one.
    """
    names = [
        list(getattr(m, "feature_names_in_", range(m.n_features_in_))) for m in (model, previous)
    ]
    if set(names[0]) != set(names[1]):
        raise DataError(f"The earlier model has other features: {names[1][:20]}.")
    ours, k = [names[1].index(name) for name in names[0]], len(model._places)
    with model._open_like_fit(X) as raw:
        sample, features = sample_of(model._view(raw), k, random_state)
        both, theirs = features_of(previous._fitted.steps, sample.rows[:, np.argsort(ours)])
        sample, old = sample.take(both), previous._fitted.labels.function(theirs)
        new = model._fitted.labels.function(features.rows[both])
        places = _positions(model, model._places, sample, new)
        before = _positions(previous, previous._places[:, ours], sample, old)
        partners = _partners(sample, new, old, all_costs(places, before))
        order = _order(partners)
        if (order != np.arange(k)).any():
            model._renumber(order)
            points = model._view(raw)  # A tie goes to the lower number, so sizes may have changed.
            outcome = measure(points, model._fitted.geometry, model._fitted.centres, raw.in_memory)
            model.cluster_sizes_ = outcome.sizes
            model._note_labels(points, outcome)
    kept = sample.weights[partners[new] == old].sum() / (sample.weights.sum() or 1)
    spreads = np.sqrt(describe(sample.rows, sample.weights).variance) if both.any() else np.ones(1)
    return _drift(model, previous, places[order], before, partners[order], spreads) | {
        "changed_share": float(1 - kept)
    }


def _positions(model: Clusterer, places: Array, sample: Picks, labels: Array) -> Array:
    """Centres or, since representative rows jump about, the means of a kernel model's rows."""
    return means_of(sample, labels, places) if hasattr(model, "representatives_") else places


def _partners(sample: Picks, new: Array, old: Array, gaps: Array) -> Array:
    """Each new cluster's old one, or -1. Nearness decides where the sample does not."""
    overlap = np.bincount(new * gaps.shape[1] + old, sample.weights, gaps.size).reshape(gaps.shape)
    gains = overlap / (overlap.sum() or 1) - 1e-7 * np.sqrt(gaps / (gaps.max() or 1))
    partners = np.full(len(gaps), -1)
    found, matched = scipy.optimize.linear_sum_assignment(gains, maximize=True)
    partners[found] = matched
    return partners


def _order(partners: Array) -> Array:
    keeps = (partners >= 0) & (partners < len(partners))
    order = np.full(len(partners), -1)
    order[partners[keeps]] = np.flatnonzero(keeps)
    order[order < 0] = np.flatnonzero(~keeps)
    return order


def _drift(
    model: Clusterer,
    previous: Clusterer,
    now: Array,
    before: Array,
    partners: Array,
    spreads: Array,
) -> dict[str, Any]:
    shares, earlier = (m.cluster_sizes_ / m.cluster_sizes_.sum() for m in (model, previous))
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
