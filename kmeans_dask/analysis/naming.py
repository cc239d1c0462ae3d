"""A name for each cluster, such as "high spend, low visits, region=north"."""

from collections import defaultdict

import numpy as np

from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.model import Model

#: A name has up to so many columns, each at least so many standard deviations from the whole.
_MOST_TRAITS, _LEAST_CONTRAST = 3, 0.5
#: A category names a cluster only if it holds this share of it.
_LEAST_SHARE = 0.5


def names_of(model: Model, means: Array, overall: Array, spreads: Array) -> list[str]:
    """Columns stand in the input's order, so that a name changes little from night to night."""
    columns = [f"column {name}" if name.isdecimal() else name for name in model.column_names]
    is_share = model.are_shares
    contrasts = (means - overall) / np.where(spreads > 0, spreads, np.inf)
    is_mute = is_share & ((means < _LEAST_SHARE) | (contrasts < 0))
    strengths = np.where(is_mute, 0, np.abs(contrasts))
    traits: list[list[str]] = []
    for cluster, own in enumerate(np.argsort(-strengths, axis=1, kind="stable")[:, :_MOST_TRAITS]):
        levels = np.where(is_share, "", np.where(contrasts[cluster] > 0, "high ", "low "))
        marked = (j for j in sorted(own) if strengths[cluster, j] >= _LEAST_CONTRAST)
        traits.append([f"{levels[j]}{columns[j]}" for j in marked] or ["near average"])
    for namesakes in _namesakes(traits):
        differences = contrasts[namesakes] - contrasts[namesakes].mean(axis=0)
        for cluster, difference in zip(namesakes, differences, strict=True):
            j = np.abs(difference).argmax()
            traits[cluster].append(f"{'higher' if difference[j] > 0 else 'lower'} {columns[j]}")
    return list(map(", ".join, traits))


def _namesakes(traits: list[list[str]]) -> list[list[int]]:
    groups = defaultdict(list)
    for cluster, own in enumerate(traits):
        groups[tuple(own)].append(cluster)
    return [group for group in groups.values() if len(group) > 1]
