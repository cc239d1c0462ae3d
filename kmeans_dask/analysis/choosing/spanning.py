"""The shortest links that join some points, and the levels that they form."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array

#: Groups form a level where every link between them is this many times as long as any within.
#: Among evenly scattered centres, one link is seldom 1.5 times the next.
_STEP = 1.75


class Link(NamedTuple):
    length: float
    a: int
    b: int


def shortest_links(points: Array, device: Device) -> list[Link]:
    """The minimum spanning tree, shortest link first. Prim's algorithm needs no full matrix."""
    reach, via = np.full(len(points), np.inf), np.zeros(len(points), int)
    outside, new, links = np.ones(len(points), bool), 0, []
    for _ in range(len(points) - 1):
        outside[new] = False
        squares = device.costs(points, points[[new]].astype(np.float64))[:, 0]
        via[squares < reach] = new
        np.minimum(reach, squares, out=reach)
        new = int(np.where(outside, reach, np.inf).argmin())
        links.append(Link(float(np.sqrt(reach[new])), *sorted((int(via[new]), new))))
    return sorted(links)


def coarser_levels(lengths: Iterable[float]) -> list[int]:
    """From the lengths of the links between groups: into how many larger groups they fall."""
    pairs = itertools.pairwise(sorted(lengths, reverse=True))
    return [count for count, (cut, kept) in enumerate(pairs, 2) if cut >= _STEP * kept]
