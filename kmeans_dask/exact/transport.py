"""The cheapest way to give rows to clusters whose sizes are bounded, by successive shortest paths.

Each cluster has a price, and each row stays with the candidate whose cost plus price is least. A
cluster passes `flow` rows on to a sink, which is node k. It is cheaper than the sink only at its
least size, and dearer only at its most. Prices rise along the shortest path from a node with rows
to spare to one that lacks some, until a row can move along each edge at no loss.

It is written in plain loops over arrays that are given, so that a device can compile it as it is.
"""

from typing import NamedTuple

import numpy as np

from kmeans_dask.exact.arrays import Array


class Market(NamedTuple):
    candidates: Array  #: (rows, m) clusters.
    costs: Array  #: (rows, m)
    choices: Array  #: By row, its place among its candidates.
    least: Array  #: By cluster, as the next two are.
    most: Array
    flow: Array
    prices: Array  #: By node, as the others are.
    excess: Array
    first_row: Array  #: The head of a list of the cluster's rows, or -1.
    next_row: Array  #: By row.
    distances: Array
    reached: Array
    paths: Array  #: (nodes, 3): the node before, and the row and choice that lead from it.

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
            np.full(k + 1, -1, np.int32),
            np.empty(n, np.int32),
            np.empty(k + 1),
            np.zeros(k + 1, bool),
            np.empty((k + 1, 3), np.int32),
        )


def clear_market(market: Market) -> bool:
    """False if no path is left from some node. `reached` then marks the nodes that it can reach."""
    candidates, costs, choices, least, most, flow, prices, excess = market[:8]
    first_row, next_row, distances, reached, paths = market[8:]
    sink = len(flow)
    for row in range(len(candidates)):
        next_row[row], first_row[candidates[row, 0]] = first_row[candidates[row, 0]], row
    for source in range(sink + 1):
        while excess[source] > 0:
            for other in range(sink + 1):
                distances[other], reached[other] = np.inf, False
            node, distances[source] = source, 0.0
            while excess[node] >= 0:
                reached[node], row = True, first_row[node]
                while row >= 0:
                    own = distances[node] - (costs[row, choices[row]] + prices[node])
                    for choice in range(candidates.shape[1]):
                        other = candidates[row, choice]
                        distance = own + (costs[row, choice] + prices[other])
                        if distance < distances[other] and not reached[other]:
                            distances[other] = distance
                            paths[other, 0], paths[other, 1], paths[other, 2] = node, row, choice
                    row = next_row[row]
                nearest, shortest = -1, np.inf
                for other in range(sink + 1):
                    if reached[other]:
                        continue
                    if node == sink:
                        is_open = flow[other] > least[other]
                    else:
                        is_open = other == sink and flow[node] < most[node]
                    distance = distances[node] + (prices[other] - prices[node])
                    if is_open and distance <= distances[other]:
                        distances[other], paths[other, 0], paths[other, 1] = distance, node, -1
                    if distances[other] < shortest:
                        nearest, shortest = other, distances[other]
                if nearest < 0:
                    return False
                node = nearest
            end, amount = node, min(excess[source], -excess[node])
            for other in range(sink + 1):
                if reached[other]:
                    prices[other] += distances[end] - distances[other]
            while node != source:
                before = paths[node, 0]
                if paths[node, 1] >= 0:
                    amount = 1
                elif node == sink:
                    amount = min(amount, most[before] - flow[before])
                else:
                    amount = min(amount, flow[node] - least[node])
                node = before
            excess[source], excess[end], node = excess[source] - amount, excess[end] + amount, end
            while node != source:
                before, row = paths[node, 0], paths[node, 1]
                if row < 0 and node == sink:
                    flow[before] += amount
                elif row < 0:
                    flow[node] -= amount
                else:
                    earlier = first_row[before]
                    if earlier == row:
                        first_row[before] = next_row[row]
                    else:
                        while next_row[earlier] != row:
                            earlier = next_row[earlier]
                        next_row[earlier] = next_row[row]
                    next_row[row], first_row[node], choices[row] = (
                        first_row[node],
                        row,
                        paths[node, 2],
                    )
                node = before
    return True
