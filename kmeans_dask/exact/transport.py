"""The cheapest way to give rows to clusters whose sizes are bounded, by successive shortest paths.

Each cluster has a price, and each row stays with the candidate whose cost plus price is least. A
cluster passes `flow` rows on to a sink, which is node k. It is cheaper than the sink only at its
least size, and dearer only at its most. Prices rise along the shortest path from a node with rows
to spare to one that lacks some, until a row can move along each edge at no loss.

It is written in plain loops over arrays that are given, so that a device can compile it as it is.
"""

from typing import NamedTuple

import numpy as np

from kmeans_dask.exact import moves
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.moves import Moves

#: In place of a row's option, for an edge to or from the sink.
_NO_ROW = -1


class Market(NamedTuple):
    candidates: Array  #: (rows, m) clusters. An option is a place in this table, taken flat.
    costs: Array  #: (rows, m)
    choices: Array  #: By row, its place among its candidates.
    least: Array  #: By cluster, as the next two are.
    most: Array
    flow: Array
    prices: Array  #: By node, as the next five are.
    excess: Array
    distances: Array
    reached: Array
    before: Array  #: The node before it on the shortest path,
    via: Array  #: and the option that leads from there.
    moves: Moves

    @classmethod
    def of(
        cls, candidates: Array, costs: Array, prices: Array, least: Array, most: Array
    ) -> "Market":
        """Each row's first candidate must be its best at these prices."""
        n, k = len(candidates), len(least)
        sizes = np.bincount(candidates[:, 0], minlength=k)
        bound = np.where(prices[:k] > prices[k], most, least)
        flow = np.where(prices[:k] == prices[k], np.clip(sizes, least, most), bound)
        return cls(
            np.array(candidates, np.int32, order="C"),
            np.array(costs, order="C"),
            np.zeros(n, np.int32),
            least.astype(np.int64),
            most.astype(np.int64),
            flow.astype(np.int64),
            prices.copy(),
            np.append(sizes - flow, flow.sum() - n).astype(np.int64),
            np.empty(k + 1),
            np.zeros(k + 1, bool),
            np.empty(k + 1, np.int64),
            np.empty(k + 1, np.int64),
            # Those of every row, and room for half as many again, or at least for one path's.
            Moves.empty(k, (n + max(n // 2, k)) * candidates.shape[1]),
        )


def clear_market(market: Market) -> bool:
    """False if no path is left from some node. `reached` then marks the nodes that it can reach."""
    known, (n_rows, m), k = market.moves, market.candidates.shape, len(market.flow)
    known.n_added[0] = len(known.keys)
    for source in range(k + 1):
        while market.excess[source] > 0:
            if known.n_added[0] + k * m > len(known.keys):
                moves.clear(known)
                for row in range(n_rows):
                    _offer(market, row)
            end = _shortest_path(market, source)
            if end < 0:
                return False
            for node in range(k + 1):
                if market.reached[node]:
                    market.prices[node] += market.distances[end] - market.distances[node]
            _send(market, source, end)
    return True


def _offer(market: Market, row: int) -> None:
    """Add the moves that a row has from where it is now."""
    candidates, costs, own = market.candidates[row], market.costs[row], market.choices[row]
    for choice in range(len(candidates)):
        if choice != own:
            option, key = row * len(candidates) + choice, costs[choice] - costs[own]
            moves.add(market.moves, candidates[own], candidates[choice], option, key)


def _shortest_path(market: Market, source: int) -> int:
    """By Dijkstra's search. It returns the nearest node that lacks rows, or -1."""
    distances, reached, prices, flow = market.distances, market.reached, market.prices, market.flow
    sink = len(flow)
    for other in range(sink + 1):
        distances[other], reached[other] = np.inf, False
    node, distances[source] = source, 0.0
    while node >= 0 and market.excess[node] >= 0:
        reached[node] = True
        if node != sink:
            _try_moves(market, node)
        nearest, shortest = -1, np.inf
        for other in range(sink + 1):
            if reached[other]:
                continue
            if node == sink:
                is_open = flow[other] > market.least[other]
            else:
                is_open = other == sink and flow[node] < market.most[node]
            distance = distances[node] + (prices[other] - prices[node])
            if is_open and distance <= distances[other]:
                distances[other], market.before[other], market.via[other] = distance, node, _NO_ROW
            if distances[other] < shortest:
                nearest, shortest = other, distances[other]
        node = nearest
    return node


def _try_moves(market: Market, home: int) -> None:
    """Shorten the paths to other clusters by the cheapest move to each."""
    known, distances, prices = market.moves, market.distances, market.prices
    pair = int(known.first_pair[home])
    while pair >= 0:
        target, move = known.targets[pair], known.cheapest[pair]
        if move >= 0 and not market.reached[target]:
            row = known.options[move] // market.candidates.shape[1]
            if market.candidates[row, market.choices[row]] != home:  # It has since left.
                moves.drop_cheapest(known, pair)
                continue
            distance = distances[home] + (known.keys[move] + (prices[target] - prices[home]))
            if distance < distances[target]:
                distances[target] = distance
                market.before[target], market.via[target] = home, known.options[move]
        pair = int(known.next_pair[pair])


def _send(market: Market, source: int, end: int) -> None:
    """As many rows as the path can carry. An edge between clusters carries one."""
    flow, excess, sink = market.flow, market.excess, len(market.flow)
    node, amount = end, min(excess[source], -excess[end])
    while node != source:
        before = market.before[node]
        if market.via[node] != _NO_ROW:
            amount = 1
        elif node == sink:
            amount = min(amount, market.most[before] - flow[before])
        else:
            amount = min(amount, flow[node] - market.least[node])
        node = before
    excess[source], excess[end], node = excess[source] - amount, excess[end] + amount, end
    while node != source:
        before = market.before[node]
        if market.via[node] != _NO_ROW:
            row, choice = divmod(market.via[node], market.candidates.shape[1])
            market.choices[row] = choice
            _offer(market, row)
        elif node == sink:
            flow[before] += amount
        else:
            flow[node] -= amount
        node = before


#: What a device must compile along with `clear_market`.
STEPS = (*moves.STEPS, _offer, _shortest_path, _try_moves, _send)
