"""Offsets under which some rows fall into clusters of bounded sizes, at the least cost."""

from typing import NamedTuple

import numpy as np

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.transport import Market
from kmeans_dask.model.offsets import Offsets

#: A row's nearest clusters, of which the solver knows. Few rows go beyond their third.
CANDIDATES = 6
#: They double whenever a row wanted another, while all the rows' lists stay within about 150 MB.
_MOST_LISTED = 2**21
_MOST_ROUNDS = 20
#: A row on a border is left this share of the costs' size inside it: far more than rounding.
_CLEARANCE = 2.0**-40


class Sizes(NamedTuple):
    least: Array
    most: Array


class Priced(NamedTuple):
    assigner: Offsets
    has_ties: bool  #: Whether rows that no offsets can part would have to go separate ways.


def price(assigner: Offsets, rows: Array, sizes: Sizes, device: Device) -> Priced:
    """`rows` are padded. It starts from the assigner's own prices, and keeps its centres."""
    k, count = assigner.n_clusters, CANDIDATES
    for _ in range(_MOST_ROUNDS):
        search = device.search(assigner.lifted.centres, n_rows=len(rows))
        candidates, totals = search.nearest_few(rows, min(count, k))
        prices = assigner.prices - assigner.prices[:k].min()
        market = Market.of(candidates, totals - prices[candidates], prices, *sizes)
        is_cleared = device.clear_market(market)
        prices = _cleared_of_ties(market) if is_cleared else _raised(assigner, market, rows, device)
        assigner = _priced_at(assigner, market.prices if prices is None else prices)
        if is_cleared:
            chosen = candidates[np.arange(len(rows)), market.choices]
            lifted = assigner.lifted.centres
            best = search.moved_to(lifted).nearest(rows)
            other = np.flatnonzero(best != chosen)
            # A row may tie with one of its own candidates, but must not prefer a stranger.
            if (candidates[other] == best[other, None]).any(axis=1).all():
                return Priced(assigner, len(other) > 0)
        count = max(count, min(2 * count, _MOST_LISTED // len(rows)))
    return Priced(assigner, False)


def _priced_at(assigner: Offsets, prices: Array) -> Offsets:
    return Offsets(assigner.centres, assigner.metric, {"prices": prices})


def _cleared_of_ties(market: Market) -> Array | None:
    """The solver leaves a row on each border that it moved. Nudge the prices until none is."""
    rows, k = np.arange(len(market.costs)), len(market.flow)
    homes = market.candidates[rows, market.choices]
    totals = market.costs + market.prices[market.candidates]
    own = totals[rows, market.choices]
    size = np.abs(own).mean() + np.ptp(market.prices[:k])
    clearance = _CLEARANCE * (size or np.abs(totals).mean())
    slack = totals - own[:, None]
    slack[rows, market.choices] = np.inf
    tight, choices = np.nonzero(slack < (k + 1) * clearance)
    sources, targets = homes[tight], market.candidates[tight, choices]
    needed, nudges = clearance - slack[tight, choices], np.zeros(k + 1)
    for _ in range(k + 1):  # Bellman and Ford: only a cycle of ties goes on for longer.
        before = nudges.copy()
        np.maximum.at(nudges, targets, nudges[sources] + needed)
        if (nudges == before).all():
            return market.prices + nudges
    return None


def _raised(assigner: Offsets, market: Market, rows: Array, device: Device) -> Array:
    """No candidate leads out of the clusters that were reached. Make enough rows prefer another."""
    inside = market.reached[:-1]
    now = _priced_at(assigner, market.prices).lifted.centres
    homes = market.candidates[np.arange(len(rows)), market.choices]
    if inside.all() or not inside[homes].any():
        return market.prices
    own = rows[inside[homes]]
    outside = device.search(now[~inside], n_rows=len(own)).nearest_few(own, 1)[1][:, 0]
    gaps = np.sort(outside - device.own_costs(own, now, homes[inside[homes]]))
    leaving = min(market.excess[market.reached].sum(), len(gaps))
    return market.prices + market.reached * max(gaps[leaving - 1], 0)
