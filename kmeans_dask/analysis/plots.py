"""Plots on Matplotlib axes."""

import itertools
from typing import Any

import numpy as np

from kmeans_dask.analysis.scenes import Plane, scene_of
from kmeans_dask.defaults import COLOURS
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.exact.arrays import Array

_MARKERS = "os^Dv"
#: More numbered centres than this would hide the rows.
_MOST_NUMBERED = 50


def plot_clusters(model: Clusterer, X: Any, ax: Any = None) -> Any:
    """A sample of X by cluster, with the centres or representative rows. Returns the axes."""
    scene = scene_of(model, X)
    return _scatter(ax, scene.inputs, scene.labels[-1], scene.inputs.centres[-1])


def plot_iterations(model: Clusterer, X: Any, ax: Any = None, iteration: int | None = None) -> Any:
    """The centres' paths up to an iteration, by default the last, and the labels there."""
    scene = scene_of(model, X)
    last = scene.iterations[-1] if iteration is None else max(iteration, 0)
    frame = np.searchsorted(scene.iterations, last, "right") - 1
    view = scene.features or scene.inputs
    ax = _scatter(ax, view, scene.labels[frame], view.centres[frame])
    ax.plot(*np.moveaxis(view.centres[: frame + 1], -1, 0), ".-", color="black", linewidth=1)
    ax.set_title(f"Iteration {scene.iterations[frame]}")
    return ax


def _scatter(ax: Any, view: Plane, labels: Array, centres: Array) -> Any:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.gca()
    styles = list(itertools.product(_MARKERS, COLOURS))
    size = 40 if len(labels) < 100 else 6
    for style in np.unique(labels % len(styles)):
        chosen, (marker, colour) = view.points[labels % len(styles) == style], styles[style]
        ax.scatter(*chosen.T, s=size, marker=marker, color=colour, linewidths=0)
    numbered = len(centres) <= _MOST_NUMBERED
    ax.scatter(*centres.T, s=170 if numbered else 6, color="white", edgecolors="black", zorder=3)
    for number, centre in enumerate(centres if numbered else ()):
        ax.annotate(str(number), centre, ha="center", va="center", fontsize=8, zorder=4)
    ax.set_xlabel(view.axes[0], parse_math=False)
    ax.set_ylabel(view.axes[1], parse_math=False)
    return ax
