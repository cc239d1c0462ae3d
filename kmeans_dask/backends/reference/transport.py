"""Min-cost flow: the cheapest assignment of rows to clusters whose sizes are bounded.

The method is successive shortest paths. The graph has a node for each of the k clusters, and node k
is a sink, to which each cluster passes `flow` rows. Each node has a dual variable, and each row
stays with the candidate cluster whose cost plus dual variable is least. A cluster's dual variable
is below the sink's only at the cluster's least size, and above it only at its greatest. Each step
finds the shortest path from a node with too many rows to a node with too few. It raises the dual
variables until a row can move along each edge at no loss, and then moves the rows.

The code uses plain loops and allocates nothing, so that a backend can compile it unchanged.
"""

from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array

#: 2³¹ divided by the golden ratio, which spreads consecutive integers over a hash table.
_HASH_FACTOR = 1_327_217_885


class MoveHeaps(NamedTuple):
    """For each pair of clusters, a heap of the rows that could move from one to the other.

    Each entry (a move) is one row and the cluster that it could join. Its key is the increase in
    the row's cost. A pair of clusters is identified by its position in a hash table, and -1 means
    no move, or no pair. These are pairing heaps (Fredman and others, 1986), since a push costs
    almost nothing and most heaps are never popped.
    """

    keys: Array  #: By move.
    options: Array  #: By move: its position in the flattened `FlowProblem.candidates`.
    child: Array  #: By move: its first child in the heap.
    sibling: Array  #: By move: its next sibling in the heap.
    n_added: Array  #: One number: how many moves have been added.
    homes: Array  #: By pair: the cluster that rows would leave.
    targets: Array  #: By pair: the cluster that rows would join.
    cheapest: Array  #: By pair: the root of its heap.
    next_pair: Array  #: By pair: the next pair with the same home.
    first_pair: Array  #: By cluster: the first pair whose home it is.

    @classmethod
    def empty(cls, k: int, capacity: int) -> "MoveHeaps":
        """Allocate heaps for `k` clusters, with room for `capacity` entries in all.

        The arrays are uninitialised, so `solve_flow` clears the heaps before it uses them.
        """
        table_size = 2 << min(k * k, capacity).bit_length()
        options, child, sibling = np.empty((3, capacity), np.int32)
        by_move = np.empty(capacity), options, child, sibling, np.zeros(1, np.int64)
        return cls._make((*by_move, *np.empty((4, table_size), np.int32), np.empty(k, np.int32)))


def _heap_add(moves: MoveHeaps, home: int, target: int, option: int, key: float) -> None:
    """Record in `moves` that a row could move from cluster `home` to cluster `target`.

    `option` identifies the row and its target, as a position in the flattened
    `FlowProblem.candidates`. `key` is the increase in the row's cost, by which the heap of those
    two clusters is ordered. That heap is created if it is new.
    """
    homes, last = moves.homes, len(moves.homes) - 1
    pair = ((int(home) * _HASH_FACTOR >> 7) + int(target) * _HASH_FACTOR >> 7) & last
    while homes[pair] >= 0 and (homes[pair] != home or moves.targets[pair] != target):
        pair = (pair + 1) & last
    if homes[pair] < 0:
        homes[pair], moves.targets[pair], moves.cheapest[pair] = home, target, -1
        moves.next_pair[pair], moves.first_pair[home] = moves.first_pair[home], pair
    move = moves.n_added[0]
    moves.n_added[0] += 1
    moves.keys[move], moves.options[move], moves.child[move] = key, option, -1
    moves.cheapest[pair] = _meld(moves, int(moves.cheapest[pair]), move)


def _heap_drop_cheapest(moves: MoveHeaps, pair: int) -> None:
    """Remove the cheapest entry, in place, from the heap of one pair of clusters.

    `pair` is that heap's position in the hash table of `moves`. The heap must not be empty.
    """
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


def _meld(moves: MoveHeaps, a: int, b: int) -> int:
    """Merge two of the heaps in `moves` in place, and return the index of the new root entry.

    `a` and `b` are the indices of their root entries. `a` may be -1, for an empty heap.
    """
    if a < 0:
        return b
    root, other = (b, a) if moves.keys[b] < moves.keys[a] else (a, b)
    moves.sibling[other], moves.child[root] = moves.child[root], other
    return root


#: The value of `FlowProblem.via` for an edge to or from the sink, along which no row moves.
_NO_ROW = -1


class FlowProblem(NamedTuple):
    """The problem of assigning rows to clusters of bounded sizes at the least total cost.

    It also holds the state that `solve_flow` updates in place. Its graph has a node for each
    cluster, and a last node (the sink) to which the clusters pass their rows.
    """

    candidates: Array  #: (rows, m): the clusters that each row may join.
    costs: Array  #: (rows, m): the row's cost at each candidate.
    choices: Array  #: By row: the column of the candidate that it is assigned to.
    least: Array  #: By cluster: its least size.
    most: Array  #: By cluster: its greatest size.
    flow: Array  #: By cluster: the number of rows that it passes to the sink.
    duals: Array  #: By node: its dual variable.
    excess: Array  #: By node: the rows that flow in, less those that flow out.
    distances: Array  #: By node: the length of the shortest path to it.
    reached: Array  #: By node: whether the latest shortest-path search reached it.
    before: Array  #: By node: the node before it on the shortest path.
    via: Array  #: By node: the last move on that path, as a position in the flattened `candidates`.
    moves: MoveHeaps

    @classmethod
    def of(
        cls, candidates: Array, costs: Array, duals: Array, least: Array, most: Array
    ) -> "FlowProblem":
        """Set up a problem in which each row starts in the first of its candidate clusters.

        `candidates[i]` are the clusters that row i may join, and `costs[i]` its costs there.
        `least` and `most` bound each cluster's size. `duals` holds the starting offsets (the dual
        variables): one for each cluster, added to every row's cost there, and a last one for the
        sink, the extra node to which all clusters pass their rows. A row's first candidate must be
        the one with its smallest cost plus offset.
        """
        n, k = len(candidates), len(least)
        sizes = np.bincount(candidates[:, 0], minlength=k)
        bound = np.where(duals[:k] > duals[k], most, least)
        flow = np.where(duals[:k] == duals[k], np.clip(sizes, least, most), bound)
        excess = np.append(sizes - flow, flow.sum() - n).astype(np.int64)
        by_row = np.array(candidates, np.int32, order="C"), costs.copy(), np.zeros(n, np.int32)
        by_cluster = np.array([least, most, flow], np.int64)
        paths = np.empty(k + 1), np.zeros(k + 1, bool), *np.empty((2, k + 1), np.int64)
        # Room for the moves of every row and half as many again, or at least for one more path.
        moves = MoveHeaps.empty(k, (n + max(n // 2, k)) * candidates.shape[1])
        return cls._make((*by_row, *by_cluster, duals.copy(), excess, *paths, moves))


def solve_flow(problem: FlowProblem) -> bool:
    """Reassign rows at the least total cost until every cluster's size is within its bounds.

    `problem` is changed in place, and `problem.choices` holds the assignment. Return True on
    success, and False if the clusters that the rows may join do not allow it. `problem.reached`
    then marks the nodes of the flow graph that can be reached from one with too many rows.
    """
    heaps, (n_rows, m), k = problem.moves, problem.candidates.shape, len(problem.flow)
    heaps.n_added[0] = len(heaps.keys)  # As if full, so that they are built when first needed.
    for source in range(k + 1):
        while problem.excess[source] > 0:
            if heaps.n_added[0] + k * m > len(heaps.keys):
                heaps.n_added[0], heaps.homes[:], heaps.first_pair[:] = 0, -1, -1  # Clear them.
                for row in range(n_rows):
                    _add_moves(problem, row)
            end = _shortest_path(problem, source)
            if end < 0:
                return False
            for node in range(k + 1):
                if problem.reached[node]:
                    problem.duals[node] += problem.distances[end] - problem.distances[node]
            _augment(problem, source, end)
    return True


def _add_moves(problem: FlowProblem, row: int) -> None:
    """Add to `problem.moves` a move of this row to each other cluster that it may join."""
    candidates, costs, own = problem.candidates[row], problem.costs[row], problem.choices[row]
    for choice in range(len(candidates)):
        if choice != own:
            option, key = row * len(candidates) + choice, costs[choice] - costs[own]
            _heap_add(problem.moves, candidates[own], candidates[choice], option, key)


def _shortest_path(problem: FlowProblem, source: int) -> int:
    """Return the node nearest to `source` that has too few rows, or -1 if none can be reached.

    A node is a cluster or the sink, the extra node to which all clusters pass their rows. An edge's
    length is the change in cost plus offset (`duals`) when a row passes along it. This is
    Dijkstra's algorithm. It writes the paths into the problem's `distances`, `reached`, `before`
    and `via`.
    """
    distances, reached, duals = problem.distances, problem.reached, problem.duals
    flow, sink = problem.flow, len(problem.flow)
    distances[:], reached[:] = np.inf, False
    node, distances[source] = source, 0.0
    while node >= 0 and problem.excess[node] >= 0:
        reached[node] = True
        if node != sink:
            _relax_moves(problem, node)
        nearest, shortest = -1, np.inf
        for other in range(sink + 1):
            if reached[other]:
                continue
            can_drain = other == sink and flow[node] < problem.most[node]
            is_open = flow[other] > problem.least[other] if node == sink else can_drain
            distance = distances[node] + (duals[other] - duals[node])
            if is_open and distance <= distances[other]:
                distances[other] = distance
                problem.before[other], problem.via[other] = node, _NO_ROW
            if distances[other] < shortest:
                nearest, shortest = other, distances[other]
        node = nearest
    return node


def _relax_moves(problem: FlowProblem, home: int) -> None:
    """Do one step of Dijkstra's algorithm: try the edges from cluster `home` to other clusters.

    Each edge uses the row that is cheapest to move along it. Where that gives a shorter path, the
    problem's `distances`, `before` and `via` are updated in place. Heap entries of rows that have
    left `home` are dropped.
    """
    heaps, distances, duals = problem.moves, problem.distances, problem.duals
    pair = int(heaps.first_pair[home])
    while pair >= 0:
        target, move = heaps.targets[pair], heaps.cheapest[pair]
        if move >= 0 and not problem.reached[target]:
            row = heaps.options[move] // problem.candidates.shape[1]
            if problem.candidates[row, problem.choices[row]] != home:  # The row has since moved.
                _heap_drop_cheapest(heaps, pair)
                continue
            distance = distances[home] + (heaps.keys[move] + (duals[target] - duals[home]))
            if distance < distances[target]:
                distances[target] = distance
                problem.before[target], problem.via[target] = home, heaps.options[move]
        pair = int(heaps.next_pair[pair])


def _augment(problem: FlowProblem, source: int, end: int) -> None:
    """Move rows along the path that `_shortest_path` found, changing `problem` in place.

    The path leads from `source`, a node with too many rows, to `end`, a node with too few. It
    carries as much flow as it can, which is one row if any of its edges joins two clusters.
    """
    flow, excess, sink = problem.flow, problem.excess, len(problem.flow)
    node, amount = end, min(excess[source], -excess[end])
    while node != source:
        before = problem.before[node]
        if problem.via[node] != _NO_ROW:
            amount = 1
        elif node == sink:
            amount = min(amount, problem.most[before] - flow[before])
        else:
            amount = min(amount, flow[node] - problem.least[node])
        node = before
    excess[source], excess[end], node = excess[source] - amount, excess[end] + amount, end
    while node != source:
        before = problem.before[node]
        if problem.via[node] != _NO_ROW:
            row, choice = divmod(problem.via[node], problem.candidates.shape[1])
            problem.choices[row] = choice
            _add_moves(problem, row)
        elif node == sink:
            flow[before] += amount
        else:
            flow[node] -= amount
        node = before


#: The functions that a backend must compile together with `solve_flow`.
CALLEES = _heap_add, _heap_drop_cheapest, _meld, _add_moves, _shortest_path, _relax_moves, _augment
