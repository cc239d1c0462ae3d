"""A tree's levels, for the page."""

from typing import Any, NamedTuple

import numpy as np

from pipeline.report.charts import Array

#: Narrower bars than this share of the rows could not be seen.
_NARROWEST = 1 / 1000


class Level(NamedTuple):
    sizes: Array  #: Each node's rows.
    bars: list[tuple[int, float, float]]  #: A node, and its start and width as shares of the rows.


class Levels(NamedTuple):
    levels: list[Level]  #: From the top.
    branches: Array  #: (leaves, levels above them): each leaf's ancestors.


def levels_of(model: Any, clusters: list[dict[str, Any]]) -> Levels | None:
    if not (parents := getattr(model, "parents_", None)):
        return None
    leaf_sizes = np.array([cluster["size"] for cluster in clusters])
    ancestors = [np.arange(len(leaf_sizes))]
    for above in reversed(parents[1:]):
        ancestors.insert(0, above[ancestors[0]])
    order = np.lexsort(ancestors[::-1])
    starts = (np.cumsum(leaf_sizes[order]) - leaf_sizes[order]) / leaf_sizes.sum()
    levels = []
    for nodes in ancestors:
        sizes = np.bincount(nodes, leaf_sizes).astype(int)
        present, firsts = np.unique(nodes[order], return_index=True)
        bars = zip(present.tolist(), starts[firsts], sizes[present] / leaf_sizes.sum(), strict=True)
        levels.append(Level(sizes, [bar for bar in bars if bar[2] >= _NARROWEST]))
    return Levels(levels, np.array(ancestors).T[:, :-1])
