"""Joining landmarks along their minimum spanning tree, under a limit on unequal sizes.

This is Genie (Gagolewski, Bartoszuk and Cena, 2016). While the Gini index of the groups' sizes is
above the limit, the next link must take in a smallest group. A limit of 1 gives single linkage.
"""

import numpy as np

from kmeans_dask.exact.arrays import Array


def spanning_tree(lengths: Array) -> Array:
    """Prim's algorithm on a full matrix. The links as (m - 1, 2), shortest first."""
    m = len(lengths)
    reach, via, outside = lengths[0].copy(), np.zeros(m, int), np.arange(m) > 0
    links = np.empty((m - 1, 2), int)
    for link in links:
        new = np.where(outside, reach, np.inf).argmin()
        link[:], outside[new] = (via[new], new), False
        via[lengths[new] < reach] = new
        np.minimum(reach, lengths[new], out=reach)
    return links[np.argsort(lengths[*links.T], kind="stable")]


def link_up(links: Array, masses: Array, k: int, most_gini: float) -> Array:
    """Each landmark's group, numbered in the order of their first members."""
    groups, sizes = np.arange(len(masses)), masses.copy()
    unused = np.ones(len(links), bool)
    for count in range(len(masses), k, -1):
        ranked, allowed = np.sort(sizes)[:count], unused
        spread = (ranked * np.arange(1 - count, count, 2)).sum()
        if spread > most_gini * (count - 1) * ranked.sum():
            smallest = (sizes == ranked[0])[groups]
            allowed = unused & (smallest[links[:, 0]] | smallest[links[:, 1]])
        link = allowed.argmax()
        stays, joins = sorted(groups[links[link]])
        groups[groups == joins], unused[link] = stays, False
        sizes[stays], sizes[joins] = sizes[stays] + sizes[joins], np.inf
    return np.unique(groups, return_inverse=True)[1]
