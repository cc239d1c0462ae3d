"""The finest number of groups that the valleys between k-means clusters support.

Groups of any shape: dense islands of rows, with sparse water between them.

Rows are joined as in HDBSCAN (Campello, Moulavi and Sander, 2013): at the least radius at which
both have m neighbours, and reach each other. So where two islands meet, a ball of that radius holds
m rows. If the same ball around a typical row of each holds many more, they are apart. A small m
sees narrow gaps, and a large one sees through scattered rows.
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse
import scipy.spatial
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from kmeans_dask.analysis.valleys import (
    CLEAR,
    Link,
    Separation,
    Survey,
    coarser_levels,
    shortest_links,
)
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, derive
from kmeans_dask.engine.memory import MemoryEstimate
from kmeans_dask.engine.points import Points
from kmeans_dask.solvers.sampling import Draw

#: Groups that show only by joining clusters are the best of many tries. So a second candidate must
#: show as many, or it must be the last, with this clarity.
_UNCONFIRMED = 1.5
#: Nor do they count with fewer rows than this to a cluster, as k-means then traces chance gaps.
_FEWEST_ROWS = 10
#: Valleys taken together are one test, not the best of hundreds, and need fewer standard errors.
_CLEAR_TOGETHER = 3.0
#: And those that are not clear alone must average so many. A cut through one cluster gives 0 or
#: less, and k-means adds up to 0.7 by seeking out chance gaps.
_LEAST_LEAN = 1.25
#: Valleys say little about clusters that leave out more than this share of the rows as strays.
_MOST_STRAYS = 0.05

#: Every valley is clear; the valleys are clear together; the rows are few, and repeat; gaps part
#: groups of any shape.
Evidence = Literal["apart", "touching", "repeated", "islands"]


class Level(NamedTuple):
    """Some number of groups that the data supports, or 1."""

    n_groups: int
    clarity: float  #: Clear from 1.
    evidence: Evidence = "apart"
    coarser: tuple[int, ...] = ()
    #: If k-means with `n_groups` clusters cuts elsewhere, the least k at which it parts them all.
    parted_at: int | None = None


def finest_level(
    survey: Survey, found: dict[int, Separation], scores: dict[int, float | None]
) -> Level:
    """Separations and silhouettes are by candidate, in rising order."""
    silhouettes = {k: score for k, score in scores.items() if score is not None}

    def coarser(centres: Array) -> tuple[int, ...]:
        return tuple(
            coarser_levels(link.length for link in shortest_links(centres, survey.backend))
        )

    if (rows := survey.repeats.few_rows(max(found))) is not None:
        # As for a valley without rows, beside the rarest of them.
        depth = math.sqrt(2 * survey.repeats.copies.min() * math.log(2))
        return Level(len(rows), max(1, depth / CLEAR), "repeated", coarser(rows))
    level = Level(1, max(_nearest_miss(one) for one in found.values()))
    for k, one in found.items():
        if one.n_groups > level.n_groups and _is_sure(k, found, len(survey.sample.rows)):
            parted_at = None if one.n_groups == k else k
            level = Level(one.n_groups, one.depth / CLEAR, "apart", coarser(one.groups), parted_at)
    for k in _peaks(silhouettes):
        count = len(found[k].clusters)
        if count < level.n_groups or (count == level.n_groups and level.parted_at is None):
            continue
        # A coarser level with a higher silhouette keeps its valleys to itself.
        rivals = [j for j in silhouettes if j <= level.n_groups and silhouettes[j] > silhouettes[k]]
        clarity = _clarity_together(found[k], max(rivals, default=1, key=silhouettes.__getitem__))
        if clarity >= 1:
            level = Level(count, clarity, "touching", coarser(found[k].clusters))
    return level


def _is_sure(k: int, found: dict[int, Separation], n_rows: int) -> bool:
    one = found[k]
    if one.n_groups == len(one.clusters) and one.stray_share <= _MOST_STRAYS:
        return True
    is_confirmed = sum(other.n_groups >= one.n_groups for other in found.values()) > 1
    is_deep = k == max(found) and one.depth >= _UNCONFIRMED * CLEAR
    return (is_confirmed or is_deep) and n_rows >= _FEWEST_ROWS * k


def _nearest_miss(found: Separation) -> float:
    depths = [valley.depth for valley in found.valleys if valley.depth < CLEAR]
    return max([0, *depths]) / CLEAR


def _peaks(silhouettes: dict[int, float]) -> list[int]:
    """Candidates whose silhouette is above that of the one before, and of all that follow."""
    ks, scores = list(silhouettes), list(silhouettes.values())
    return [
        k
        for place, k in enumerate(ks)
        if scores[place] >= max(scores[place:]) and (not place or scores[place] > scores[place - 1])
    ]


def _clarity_together(found: Separation, n_known: int) -> float:
    """Of the valleys that the clusters add to those of `n_known` groups, by Stouffer's method."""
    added = [valley.lean for valley in found.valleys[: len(found.clusters) - n_known]]
    weak = [valley.lean for valley in found.valleys if valley.depth < CLEAR]
    if not added or not weak or found.stray_share > _MOST_STRAYS:
        return 0.0
    together = sum(added) / math.sqrt(len(added))
    return min(together / _CLEAR_TOGETHER, sum(weak) / len(weak) / _LEAST_LEAN)


#: Values of m. A larger one also parts the denser patches of one shape.
_SCALES = (3, 6, 12, 24)
#: Three times the largest m leaves it room to be clear.
_NEIGHBOURS = 72
#: Evenly filled curves are the worst case, as one chance gap breaks them. On those of 500 to 16,000
#: rows, the largest deviance was about this factor × (1 + ln(rows / m)) / √m.
_CHANCE = 4.7
#: In a band or a plane a gap must be long, and chance gives less: by the dimension, up to this.
_MOST_DIMENSIONS = 2
#: Up to this width a k-d tree finds neighbours faster than the device.
_MOST_TREE_FEATURES = 6
#: So many rows of an island settle its typical count, and so many the gaps between far pieces.
_COUNTED_ROWS, _GAP_ROWS = 256, 512
#: An island with a hundredth of the rows still fills its neighbours. Wide rows get fewer, so that
#: rows² × features stays within about half a second of work.
_MOST_ROWS, _MOST_WORK = 12_000, 2**33
#: A neighbour's index and distance: as found, in a sparse matrix, and while that is sorted.
_BYTES_PER_NEIGHBOUR = 64
#: The sample as drawn, as features, and twice while its repeats are smoothed.
_COPIES = 4


class _Strait(NamedTuple):
    """Where two islands meet."""

    clarity: float  #: Clear from 1.
    radius: float


def island_draw(raw: Points, seed: int) -> Draw:
    """It first refuses a search that cannot fit in memory."""
    size = min(_MOST_ROWS, math.isqrt(_MOST_WORK // raw.n_features), raw.n_rows)
    per_row = _NEIGHBOURS * _BYTES_PER_NEIGHBOUR + _COPIES * 8 * raw.n_features
    raw.executor.require(
        MemoryEstimate(size * per_row, "Choosing k with a kernel", "give n_clusters")
    )
    return Draw.uniform(raw, size, derive(seed, "islands"))


def island_level(rows: Array, backend: Backend) -> Level:
    """The most islands that are clearly apart at any m. The rows are distinct."""
    count = min(_NEIGHBOURS, len(rows) - 1)
    scales = [m for m in _SCALES if 2 * m <= count]
    if not scales:
        return Level(1, 0.0)
    neighbours = _Neighbours(rows, count, backend)
    return max(_level(neighbours.straits(m)) for m in scales)


def _level(straits: list[_Strait]) -> Level:
    clear = [strait for strait in straits if strait.clarity >= 1]
    if not clear:
        return Level(1, max((strait.clarity for strait in straits), default=0.0))
    coarser = tuple(coarser_levels(strait.radius for strait in clear))
    return Level(len(clear) + 1, min(clear).clarity, "islands", coarser)


class _Neighbours:
    def __init__(self, rows: Array, count: int, backend: Backend) -> None:
        if rows.shape[1] <= _MOST_TREE_FEATURES:
            distances, indices = scipy.spatial.KDTree(rows).query(rows, count + 1)
        else:
            indices, costs = backend.search(rows).nearest_few(rows, count + 1)
            distances = np.sqrt(costs)
        self._indices, self._distances = indices[:, 1:], distances[:, 1:]
        self._shortest = minimum_spanning_tree(self._graph(count))
        n_pieces, pieces = connected_components(self._shortest, directed=False)
        self._bridges = _bridges(rows, pieces, backend) if n_pieces > 1 else []

    def _graph(self, count: int) -> Any:
        n_rows = len(self._indices)
        starts = np.arange(0, n_rows * count + 1, count, dtype=np.int32)
        links = self._indices[:, :count].astype(np.int32).ravel()
        lengths = self._distances[:, :count].flatten()
        return scipy.sparse.csr_array((lengths, links, starts), (n_rows, n_rows))

    def _links(self, m: int) -> list[Link]:
        """A spanning tree by radius. It needs only the m nearest, and the tree by distance."""
        graph = self._graph(m).maximum(self._shortest).tocoo()
        cores = self._distances[:, m - 1]
        graph.data = np.maximum(graph.data, np.maximum(cores[graph.row], cores[graph.col]))
        tree = minimum_spanning_tree(graph).tocoo()
        links = map(Link, tree.data.tolist(), tree.row.tolist(), tree.col.tolist())
        return sorted([*links, *self._bridges])

    def straits(self, m: int) -> list[_Strait]:
        islands = np.arange(len(self._indices))
        members = {row: [row] for row in range(len(islands))}
        found = []
        for radius, a, b in self._links(m):
            large, small = members[islands[a]], members[islands[b]]
            if large is small:
                continue
            if len(large) < len(small):
                large, small = small, large
            if len(small) > 2 * m:
                clarity = min(self._clarity(rows, islands, radius, m) for rows in (large, small))
                found.append(_Strait(clarity, radius))
            del members[islands[small[0]]]
            for row in small:
                islands[row] = large[0]
            large += small
        return found

    def _clarity(self, members: list[int], islands: Array, radius: float, m: int) -> float:
        """How far the island's median count within the radius exceeds m, over what chance gives."""
        rows = np.array(members[:: 1 + len(members) // _COUNTED_ROWS])
        distances = self._distances[rows]
        is_own = islands[self._indices[rows]] == members[0]
        excess = np.median(np.count_nonzero(is_own & (distances <= radius), axis=1)) / m
        if excess <= 1:
            return 0.0
        deviance = 2 * m * (excess - 1 - math.log(excess))
        # Twice as many neighbours lie 2^(1 / dimension) times as far.
        half = min(len(members) - 1, distances.shape[1]) // 2
        growth = np.median(distances[:, 2 * half - 1] / distances[:, half - 1])
        dimension = 1 / np.clip(math.log2(growth), 1 / _MOST_DIMENSIONS, 1)
        chance = _CHANCE * (1 + math.log(len(islands) / m)) / math.sqrt(m) / dimension
        return math.sqrt(deviance / chance)


def _bridges(rows: Array, pieces: Array, backend: Backend) -> list[Link]:
    """Links between pieces whose rows have no neighbour in another, by some of those rows."""
    firsts = np.unique(pieces, return_index=True)[1]
    some = np.union1d(firsts, np.arange(min(_GAP_ROWS, len(rows))))
    links = (Link(length, some[a], some[b]) for length, a, b in shortest_links(rows[some], backend))
    return [link for link in links if pieces[link.a] != pieces[link.b]]
