"""Merging in an order that chunk numbers fix, however the chunks were shared among tasks.

The order is that of a binary tree over the chunks. A run of chunks reduces to a forest: the
largest complete subtrees inside it. Joining forests is associative, even if the merge is not.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kmeans_dask.chunked.chunks import Chunk

Merge = Callable[[Any, Any], Any]


class Tree(NamedTuple):
    first: int
    size: int
    value: Any


def join(merge: Merge, forest: list[Tree], following: Iterable[Tree]) -> list[Tree]:
    forest = list(forest)
    for tree in following:
        while forest and forest[-1].size == tree.size and forest[-1].first % (2 * tree.size) == 0:
            left = forest.pop()
            tree = Tree(left.first, 2 * tree.size, merge(left.value, tree.value))
        forest.append(tree)
    return forest


def grow(function: Callable[[Chunk], Any], merge: Merge, chunks: Iterable[Chunk]) -> list[Tree]:
    by_span = itertools.groupby(chunks, lambda chunk: chunk.span.number)
    leaves = (Tree(n, 1, functools.reduce(merge, map(function, run))) for n, run in by_span)
    return join(merge, [], leaves)


def finish(merge: Merge, forest: list[Tree]) -> Any:
    return functools.reduce(merge, (tree.value for tree in forest))
