"""For each pair of clusters, a heap of the rows that could move from one to the other.

A move's key is what it adds to the row's cost, which no price changes. These are pairing heaps
(Fredman and others, 1986): adding costs next to nothing, and most heaps are never taken from.

The cheapest way to give rows to clusters whose sizes are bounded, by successive shortest paths.

Each cluster has a price, and each row stays with the candidate whose cost plus price is least. A
cluster passes `flow` rows on to a sink, which is node k. It is cheaper than the sink only at its
least size, and dearer only at its most. Prices rise along the shortest path from a node with rows
to spare to one that lacks some, until a row can move along each edge at no loss.

It is written in plain loops over arrays that are given, so that a device can compile it as it is.
"""

from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array

#: 2³¹ over the golden ratio, which scatters neighbouring numbers over a table.
_SCATTER = 1_327_217_885


class Moves(NamedTuple):
    keys: Array  #: By move, as the next three are. -1 stands for no move, and for no pair.
    options: Array  #: Its place in the flat table of the rows' candidates.
    child: Array
    sibling: Array
    n_added: Array  #: One number.
    homes: Array  #: By pair, as the next three are. A pair is its place in a hash table.
    targets: Array
    cheapest: Array  #: The root of its heap.
    next_pair: Array  #: With the same home.
    first_pair: Array  #: By home.

    @classmethod
    def empty(cls, k: int, capacity: int) -> "Moves":
        """`clear` makes it ready."""
        table_size = 2 << min(k * k, capacity).bit_length()
        options, child, sibling = np.empty((3, capacity), np.int32)
        by_move = np.empty(capacity), options, child, sibling, np.zeros(1, np.int64)
        return cls._make((*by_move, *np.empty((4, table_size), np.int32), np.empty(k, np.int32)))


def _heap_clear(moves: Moves) -> None:
    moves.n_added[0] = 0
    for pair in range(len(moves.homes)):
        moves.homes[pair] = -1
    for home in range(len(moves.first_pair)):
        moves.first_pair[home] = -1


def _heap_add(moves: Moves, home: int, target: int, option: int, key: float) -> None:
    homes, last = moves.homes, len(moves.homes) - 1
    pair = ((int(home) * _SCATTER >> 7) + int(target) * _SCATTER >> 7) & last
    while homes[pair] >= 0 and (homes[pair] != home or moves.targets[pair] != target):
        pair = (pair + 1) & last
    if homes[pair] < 0:
        homes[pair], moves.targets[pair], moves.cheapest[pair] = home, target, -1
        moves.next_pair[pair], moves.first_pair[home] = moves.first_pair[home], pair
    move = moves.n_added[0]
    moves.n_added[0] += 1
    moves.keys[move], moves.options[move], moves.child[move] = key, option, -1
    moves.cheapest[pair] = _meld(moves, int(moves.cheapest[pair]), move)


def _heap_drop_cheapest(moves: Moves, pair: int) -> None:
    """Its children are melded two by two, and those heaps then from the last to the first."""
    sibling, first, melded = moves.sibling, int(moves.child[moves.cheapest[pair]]), -1
    while first >= 0:
        second = int(sibling[first])
        after = int(sibling[second]) if second >= 0 else -1
        root = _meld(moves, second, first)
        sibling[root], melded, first = melded, root, after
    root = -1
    while melded >= 0:
        after = int(sibling[melded])
        root, melded = _meld(moves, root, melded), after
    moves.cheapest[pair] = root


def _meld(moves: Moves, a: int, b: int) -> int:
    """Only `a` may be absent."""
    if a < 0:
        return b
    root, other = (b, a) if moves.keys[b] < moves.keys[a] else (a, b)
    moves.sibling[other], moves.child[root] = moves.child[root], other
    return root


#: What a device must compile along with its callers.
_HEAP_FUNCTIONS = (_heap_clear, _heap_add, _heap_drop_cheapest, _meld)


#: In place of a row's option, for an edge to or from the sink.
_NO_ROW = -1


class FlowProblem(NamedTuple):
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
    ) -> "FlowProblem":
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


def solve_flow(market: FlowProblem) -> bool:
    """False if no path is left from some node. `reached` then marks the nodes that it can reach."""
    known, (n_rows, m), k = market.moves, market.candidates.shape, len(market.flow)
    known.n_added[0] = len(known.keys)
    for source in range(k + 1):
        while market.excess[source] > 0:
            if known.n_added[0] + k * m > len(known.keys):
                _heap_clear(known)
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


def _offer(market: FlowProblem, row: int) -> None:
    """Add the moves that a row has from where it is now."""
    candidates, costs, own = market.candidates[row], market.costs[row], market.choices[row]
    for choice in range(len(candidates)):
        if choice != own:
            option, key = row * len(candidates) + choice, costs[choice] - costs[own]
            _heap_add(market.moves, candidates[own], candidates[choice], option, key)


def _shortest_path(market: FlowProblem, source: int) -> int:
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


def _try_moves(market: FlowProblem, home: int) -> None:
    """Shorten the paths to other clusters by the cheapest move to each."""
    known, distances, prices = market.moves, market.distances, market.prices
    pair = int(known.first_pair[home])
    while pair >= 0:
        target, move = known.targets[pair], known.cheapest[pair]
        if move >= 0 and not market.reached[target]:
            row = known.options[move] // market.candidates.shape[1]
            if market.candidates[row, market.choices[row]] != home:  # It has since left.
                _heap_drop_cheapest(known, pair)
                continue
            distance = distances[home] + (known.keys[move] + (prices[target] - prices[home]))
            if distance < distances[target]:
                distances[target] = distance
                market.before[target], market.via[target] = home, known.options[move]
        pair = int(known.next_pair[pair])


def _send(market: FlowProblem, source: int, end: int) -> None:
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


#: What a device must compile along with `solve_flow`.
HELPER_FUNCTIONS = (*_HEAP_FUNCTIONS, _offer, _shortest_path, _try_moves, _send)
