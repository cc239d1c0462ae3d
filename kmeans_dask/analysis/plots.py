"""A fit as seen in two dimensions, through a sample. Plots and reports draw this.

Plots on Matplotlib axes.

A raster's labels as small maps with north up, one for each date.
"""

import contextlib
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.analysis.scores import sample_of
from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.backends.reference.sparse import SparseRows, dense
from kmeans_dask.defaults import COLOURS
from kmeans_dask.engine.chunks import apply_transforms
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.io.cf import HeldCoordinate, map_dims
from kmeans_dask.io.filesystems import Location
from kmeans_dask.model.assigners import COSINE
from kmeans_dask.model.state import SolverState

#: More points overlap on a page, and more frames would take a report past a few MB.
_MOST_POINTS, _MOST_FRAMES = 2000, 30
#: Subspace iteration costs far less than a full decomposition, and a picture needs few digits.
_SUBSPACE, _SUBSPACE_ITERATIONS = 10, 6
_COMPONENTS = ["component 1", "component 2"]


class Plane(NamedTuple):
    axes: tuple[str, str]
    points: Array  #: (rows, 2)
    centres: Array  #: (frames, clusters, 2), or one frame if they cannot be followed here.


@dataclass(frozen=True, eq=False)
class Scene:
    """A fit in two dimensions, from `scene_of`.

    A frame is the centres after some iteration, and the sample's labels by those centres.

    Attributes
    ----------
    iterations : of each frame, from 0 for the start
    labels : (frames, rows)
    inputs : the plane of the rows, with the names of its `axes`, its `points` and its `centres`
    features : the same after the kernel, or None without one
    means : (clusters, features), in the sample and the input's units
    contrasts : those means less the overall mean, in standard deviations
    """

    iterations: list[int]
    labels: Array
    inputs: Plane
    features: Plane | None
    means: Array
    contrasts: Array


def scene_of(model: Clusterer, X: Any, *, random_state: int = defaults.SEED) -> Scene:
    """Sample X, and project it on its first two principal components if it is wider."""
    fitted = model_of(model)
    assigner = fitted.assigner
    with open_like_fit(model, X) as raw:
        backend = raw.backend
        _, sample, features = sample_of(
            raw.through(*fitted.transforms), fitted.n_clusters, random_state
        )
    means = sample.means(assigner.labels(features.rows, backend), fitted.places, backend)
    moments, _ = backend.describe(sample.rows, sample.weights)
    spreads = np.where(moments.squares, np.sqrt(moments.variance), np.inf)
    contrasts = (means - moments.mean) / spreads

    rows, mapped = sample.rows[:_MOST_POINTS], features.rows[:_MOST_POINTS]
    frames = _frames(fitted.record.solver_state)
    centres = np.array(list(frames.values()))
    labels = np.array([assigner.with_centres(c).labels(mapped, backend) for c in centres])

    names = list(fitted.column_names)
    in_features = None
    if fitted.has_kernel:
        scaling = fitted.unit_transforms[:-1] if len(names) > 2 else ()
        places = apply_transforms(scaling, fitted.places, backend)
        axes = names if places.shape[1] == len(names) else _COMPONENTS
        inputs = _project(axes, apply_transforms(scaling, rows, backend), places[None])
        in_features = _project(["feature 0", "feature 1"], mapped, centres)
    elif len(names) > 2 or fitted.width < len(names) or assigner.metric.name == COSINE.name:
        inputs = _project(names if fitted.width == len(names) else _COMPONENTS, mapped, centres)
    else:
        inputs = _project(names, rows, np.array([fitted.in_input_units(c) for c in centres]))
    return Scene(list(frames), labels, inputs, in_features, means, contrasts)


def _frames(solver_state: SolverState) -> dict[int, Array]:
    """Centres by iteration. They move most at first, so the frames are closest there."""
    path = {
        entry.iteration: entry.centres
        for entry in solver_state.history
        if entry.centres is not None
    }
    path = {0: solver_state.initial, **path, solver_state.iteration: solver_state.centres}
    if len(path) <= _MOST_FRAMES:
        return path
    shown = set(np.geomspace(1, len(path), _MOST_FRAMES).round())
    return {iteration: path[iteration] for place, iteration in enumerate(path, 1) if place in shown}


def _project(names: list[str], rows: Array, centres: Array) -> Plane:
    if rows.shape[1] == 1:
        heights = np.random.default_rng(0).uniform(-1, 1, (len(rows), 1))
        flat = np.concatenate([centres, np.zeros_like(centres)], axis=-1)
        return Plane((names[0], "random spread"), np.hstack([dense(rows), heights]), flat)
    if rows.shape[1] == 2:
        return Plane((names[0], names[1]), dense(rows), centres)
    centred, middle, reach, total = _centred(rows)
    axes = np.random.default_rng(0).normal(size=(rows.shape[1], min(rows.shape[1], _SUBSPACE)))
    for _ in range(_SUBSPACE_ITERATIONS):
        axes = np.linalg.qr(centred.T @ (centred @ axes))[0]
    variances, turn = np.linalg.eigh((centred @ axes).T @ (centred @ axes))
    axes, shares = axes @ turn[:, :-3:-1], variances[:-3:-1] / (total or 1)
    first, second = (f"component {i + 1} ({abs(s):.0%} of variance)" for i, s in enumerate(shares))
    return Plane((first, second), reach * (centred @ axes), (centres - middle) @ axes)


class _Centred(NamedTuple):
    rows: Any  #: Less their middle, and over their reach. Sparse ones are only an operator.
    middle: Array
    reach: float
    squares: float


def _centred(rows: Array) -> _Centred:
    if isinstance(rows, SparseRows):
        from scipy.sparse.linalg import aslinearoperator as operator

        reach = np.abs(rows.values).max(initial=0) or 1
        matrix = rows.to_scipy() / reach
        middle = matrix.mean(axis=0)
        shift = operator(np.ones((len(rows), 1))) @ operator(middle[None])
        squares = np.vdot(matrix.data, matrix.data) - len(rows) * np.vdot(middle, middle)
        return _Centred(operator(matrix) - shift, reach * middle, reach, squares)
    rows = dense(rows)  # A copy, which is then centred in place.
    rows -= (middle := rows.mean(axis=0))
    rows /= (reach := max(rows.max(), -rows.min()) or 1)
    return _Centred(rows, middle, reach, float(np.vdot(rows, rows)))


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


#: Cells along a map's longer side: about a page's width in pixels.
_SIDE = 800
#: Over all the maps. As pictures in a page, so many take under 2 MB even if they are noise.
_MOST_CELLS = 2_000_000
#: A year of days.
_MOST_MAPS = 366


class LabelMaps(NamedTuple):
    labels: Array  #: (maps, rows from the north, columns from the west), at evenly spaced cells.
    titles: list[str]  #: Such as "time 2024-06-01". A single map's is empty.
    n_maps: int  #: Of which these are all, or evenly spaced ones.


def label_maps(labels: Location) -> LabelMaps:
    """Small maps with north up, from what `write_labels` wrote for rows on a grid.

    The grid has two or more dimensions. The result has `labels` as (maps, rows, columns), a title
    for each map in `titles`, and `n_maps`, of which those are all or evenly spaced ones.
    """
    import xarray

    from kmeans_dask.io.zarr.groups import open_node

    group = open_node(labels)
    options: dict[str, Any] = {"chunks": None, "decode_cf": False, "consolidated": False}
    cube = xarray.open_zarr(group.store, group=group.path or None, **options)["labels"]
    plane = map_dims(cube.dims, cube.coords)
    down, across = plane or cube.dims[-2:]
    others = [dim for dim in cube.dims if dim not in (down, across)]
    n_maps = math.prod(cube.sizes[dim] for dim in others)
    strides = {}
    left = _MOST_MAPS
    for dim in others:
        strides[dim] = ceil_div(cube.sizes[dim], left)
        left //= ceil_div(cube.sizes[dim], strides[dim])
    n_shown = math.prod(ceil_div(cube.sizes[dim], step) for dim, step in strides.items())
    side = min(_SIDE, math.isqrt(_MOST_CELLS // n_shown))
    strides[down] = strides[across] = ceil_div(max(cube.sizes[down], cube.sizes[across]), side)
    cube = cube.isel({dim: slice(None, None, step) for dim, step in strides.items()})
    planes = cube.load().transpose(*others, down, across).to_numpy()
    planes = planes.reshape(-1, *planes.shape[-2:])
    planes = planes[:, ::-1] if plane and _direction(cube, down) > 0 else planes
    planes = planes[:, :, ::-1] if plane and _direction(cube, across) < 0 else planes
    parts = (_titles(cube, dim, strides[dim]) for dim in others)
    return LabelMaps(planes, list(map(", ".join, itertools.product(*parts))), n_maps)


def _direction(cube: Any, dim: Any) -> float:
    """Whether a coordinate of space rises or falls. Most steps decide, as a longitude may wrap."""
    if dim not in cube.coords or cube[dim].dtype.kind not in "iuf":
        return 0
    places = HeldCoordinate((dim,), cube[dim], cube[dim].attrs).decoded()
    return float(np.sign(np.diff(places.astype(float))).sum())


def _titles(cube: Any, dim: Any, step: int) -> list[str]:
    import xarray

    if dim not in cube.coords:
        return [f"{dim} {step * i}" for i in range(cube.sizes[dim])]
    values = cube[dim].to_numpy()
    with contextlib.suppress(ValueError, OverflowError, ImportError):  # An unusual calendar.
        values = xarray.decode_cf(xarray.Dataset(coords={dim: cube[dim].variable}))[dim].to_numpy()
    if values.dtype.kind == "M":
        values = np.datetime_as_string(values, "auto")
    return [f"{dim} {value}" for value in values]
