"""For each pair of clusters, a heap of the rows that could move from one to the other.

A move's key is what it adds to the row's cost, which no price changes. These are pairing heaps
(Fredman and others, 1986): adding costs next to nothing, and most heaps are never taken from.
"""

from typing import NamedTuple

import numpy as np

from kmeans_dask.exact.arrays import Array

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


def clear(moves: Moves) -> None:
    moves.n_added[0] = 0
    for pair in range(len(moves.homes)):
        moves.homes[pair] = -1
    for home in range(len(moves.first_pair)):
        moves.first_pair[home] = -1


def add(moves: Moves, home: int, target: int, option: int, key: float) -> None:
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


def drop_cheapest(moves: Moves, pair: int) -> None:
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
STEPS = (clear, add, drop_cheapest, _meld)
