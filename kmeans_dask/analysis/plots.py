"""Pictures of a fit, for Matplotlib and for a job's report.

`scene_of` projects a sample and the centres to two dimensions, which the `plot_` functions draw.
`label_maps` reduces the labels of a raster to small maps.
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
from kmeans_dask.backends.reference.rows import SparseRows, dense
from kmeans_dask.engine.chunks import apply_transforms
from kmeans_dask.estimators import base, opening
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.io.cf import InMemoryCoordinate, map_dims
from kmeans_dask.io.filesystems import Location
from kmeans_dask.io.formats.rasters import Tile, tiles_in
from kmeans_dask.model.state import SolverState

#: More points would overlap on a page, and more frames would make a report larger than a few MB.
_MOST_POINTS, _MOST_FRAMES = 2000, 30
#: Principal components come from 6 subspace iterations on 10 vectors. That costs far less than a
#: full decomposition, and a picture needs only a few correct digits.
_SUBSPACE, _SUBSPACE_ITERATIONS = 10, 6
_COMPONENTS = ["component 1", "component 2"]


class Plane(NamedTuple):
    """The data for a scatter plot: sampled rows and cluster centres, in two dimensions.

    It holds a set of centres for each frame, which shows one iteration of the fit.
    """

    axes: tuple[str, str]  #: The titles of the two axes.
    points: Array  #: Of shape (rows, 2).
    #: Of shape (frames, clusters, 2). The input's plane of a kernel model has only one frame, with
    #: a representative row for each cluster.
    centres: Array


@dataclass(frozen=True, eq=False)
class Scene:
    """A fit projected to two dimensions, as `scene_of` returns it.

    A frame consists of the centres after one iteration, and the sample's labels by those centres.

    Attributes
    ----------
    iterations : list of int
        The iteration of each frame. Iteration 0 has the initial centres.
    labels : ndarray of shape (n_frames, n_rows)
        The labels of the sampled rows in each frame.
    inputs : Plane
        The rows in two dimensions. It has the titles of the `axes`, the `points` with shape
        (n_rows, 2), and the `centres` with shape (n_frames, n_clusters, 2). With a kernel,
        `centres` has one frame, of representative rows.
    features : Plane or None
        The same for the kernel's features, or None without a kernel.
    means : ndarray of shape (n_clusters, n_columns)
        The mean of each cluster's sampled rows, in the input's units.
    contrasts : ndarray of shape (n_clusters, n_columns)
        Those means minus the overall mean, in standard deviations.

    Examples
    --------
    >>> from kmeans_dask import KMeans, scene_of
    >>> X = [[0.0, 0.0], [0.0, 2.0], [8.0, 0.0], [8.0, 2.0]]
    >>> scene = scene_of(KMeans(2, init=[[0.0, 0.0], [8.0, 0.0]]).fit(X), X)
    >>> scene.means.tolist(), scene.contrasts.tolist()
    ([[0.0, 1.0], [8.0, 1.0]], [[-1.0, 0.0], [1.0, 0.0]])
    """

    iterations: list[int]
    labels: Array
    inputs: Plane
    features: Plane | None
    means: Array
    contrasts: Array


def scene_of(model: Clusterer, X: Any, *, random_state: int = defaults.SEED) -> Scene:
    """Project a sample of X and the centres of each iteration to two dimensions, for plotting.

    Rows with more than two features are projected on their first two principal components. The
    result has at most 2,000 rows and 30 iterations.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    X : array-like, path or Points
        The rows.
    random_state : int, default=0
        The seed of the sample.

    Returns
    -------
    Scene

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from kmeans_dask import KMeans, scene_of
    >>> X, _ = make_blobs(100, n_features=5, random_state=0)
    >>> scene_of(KMeans(3).fit(X), X).inputs.points.shape
    (100, 2)
    """
    fitted = base.model_of(model)
    with opening.open_like_fit(model, X).through(*fitted.transforms) as points:
        assigner, backend = fitted.assigner, points.backend
        _, sample, features = sample_of(points, fitted.n_clusters, random_state)
    means = sample.means(assigner.labels(features.rows, backend), fitted.prototypes, backend)
    moments, _ = backend.describe(sample.rows, sample.weights)
    stds = np.where(moments.squares, np.sqrt(moments.variance), np.inf)
    contrasts = (means - moments.mean) / stds

    rows, mapped = sample.rows[:_MOST_POINTS], features.rows[:_MOST_POINTS]
    frames = _frames(fitted.record.solver_state)
    centres = np.array(list(frames.values()))
    labels = np.array([assigner.with_centres(c).labels(mapped, backend) for c in centres])

    names, in_features = list(fitted.column_names), None
    if fitted.has_kernel:
        scaling = fitted.before_kernel.unit_transforms if len(names) > 2 else ()
        representatives = apply_transforms(scaling, fitted.prototypes, backend)
        axes = names if representatives.shape[1] == len(names) else _COMPONENTS
        inputs = _project(axes, apply_transforms(scaling, rows, backend), representatives[None])
        in_features = _project(["feature 0", "feature 1"], mapped, centres)
    elif len(names) > 2 or fitted.width < len(names) or assigner.metric.has_unit_centres:
        inputs = _project(names if fitted.width == len(names) else _COMPONENTS, mapped, centres)
    else:
        inputs = _project(names, rows, np.array([fitted.in_input_units(c) for c in centres]))
    return Scene(list(frames), labels, inputs, in_features, means, contrasts)


def _frames(state: SolverState) -> dict[int, Array]:
    """Return the centres to plot, by iteration number, for at most 30 iterations.

    Of a longer fit, mostly early iterations are kept, in which the centres move most.
    """
    path = {entry.iteration: entry.centres for entry in state.history if entry.centres is not None}
    path = {0: state.initial, **path, state.iteration: state.centres}
    if len(path) <= _MOST_FRAMES:
        return path
    shown = set(np.geomspace(1, len(path), _MOST_FRAMES).round())
    return {iteration: path[iteration] for rank, iteration in enumerate(path, 1) if rank in shown}


def _project(names: list[str], rows: Array, centres: Array) -> Plane:
    """Return rows and centres in two dimensions, for a plot.

    With one or two columns, `names` gives the titles of the axes, and one column gets random y
    values. More columns are projected on their first two principal components.
    """
    if rows.shape[1] == 1:
        heights = np.random.default_rng(0).uniform(-1, 1, (len(rows), 1))
        flat = np.concatenate([centres, np.zeros_like(centres)], axis=-1)
        return Plane((names[0], "random height"), np.hstack([dense(rows), heights]), flat)
    if rows.shape[1] == 2:
        return Plane((names[0], names[1]), dense(rows), centres)
    # The rows are centred, and divided by `scale` so that their squares cannot overflow.
    if isinstance(rows, SparseRows):  # Subtracting the mean would make them dense.
        from scipy.sparse.linalg import aslinearoperator as operator

        scale = np.abs(rows.values).max(initial=0) or 1
        matrix = rows.to_scipy() / scale
        mean = matrix.mean(axis=0)
        centred = operator(matrix) - operator(np.ones((len(rows), 1))) @ operator(mean[None])
        total = np.vdot(matrix.data, matrix.data) - len(rows) * np.vdot(mean, mean)
        mean = scale * mean
    else:
        centred = dense(rows)  # This is a copy, so it may be changed in place.
        centred -= (mean := centred.mean(axis=0))
        centred /= (scale := max(centred.max(), -centred.min()) or 1)
        total = float(np.vdot(centred, centred))
    axes = np.random.default_rng(0).normal(size=(rows.shape[1], min(rows.shape[1], _SUBSPACE)))
    for _ in range(_SUBSPACE_ITERATIONS):
        axes = np.linalg.qr(centred.T @ (centred @ axes))[0]
    variances, rotation = np.linalg.eigh((centred @ axes).T @ (centred @ axes))
    axes, explained = axes @ rotation[:, :-3:-1], np.abs(variances[:-3:-1] / (total or 1))
    first, second = (f"component {i + 1} ({explained[i]:.0%} of variance)" for i in range(2))
    return Plane((first, second), scale * (centred @ axes), (centres - mean) @ axes)


_MARKERS = "os^Dv"
#: More numbered centres than this would hide the rows.
_MOST_NUMBERED = 50


def plot_clusters(model: Clusterer, X: Any, ax: Any = None) -> Any:
    """Draw a sample of X coloured by cluster, with the centres or a kernel's representative rows.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    X : array-like, path or Points
        The rows, of which a sample is drawn as in `scene_of`.
    ax : matplotlib.axes.Axes or None, default=None
        Where to draw. None means the current axes.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from kmeans_dask import KMeans, plot_clusters
    >>> X = [[0.0, 0.0], [0.0, 2.0], [8.0, 0.0], [8.0, 2.0]]
    >>> ax = plot_clusters(KMeans(2).fit(X), X, Figure().subplots())
    >>> ax.get_xlabel()
    'x0'
    """
    scene = scene_of(model, X)
    return _scatter(ax, scene.inputs, scene.labels[-1], scene.inputs.centres[-1])


def plot_iterations(model: Clusterer, X: Any, ax: Any = None, iteration: int | None = None) -> Any:
    """Draw the paths of the centres up to an iteration, and a sample of X as labelled there.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    X : array-like, path or Points
        The rows, of which a sample is drawn as in `scene_of`.
    ax : matplotlib.axes.Axes or None, default=None
        Where to draw. None means the current axes.
    iteration : int or None, default=None
        The iteration to show, where 0 has the initial centres. None means the last. If the centres
        of that iteration are not among the frames, the latest frame before it is shown.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from kmeans_dask import KMeans, plot_iterations
    >>> X = [[0.0, 0.0], [0.0, 2.0], [8.0, 0.0], [8.0, 2.0]]
    >>> ax = plot_iterations(KMeans(2).fit(X), X, Figure().subplots(), iteration=0)
    >>> ax.get_title()
    'Iteration 0'
    """
    scene = scene_of(model, X)
    last = scene.iterations[-1] if iteration is None else max(iteration, 0)
    frame = np.searchsorted(scene.iterations, last, "right") - 1
    plane = scene.features or scene.inputs
    ax = _scatter(ax, plane, scene.labels[frame], plane.centres[frame])
    ax.plot(*np.moveaxis(plane.centres[: frame + 1], -1, 0), ".-", color="black", linewidth=1)
    ax.set_title(f"Iteration {scene.iterations[frame]}")
    return ax


def _scatter(ax: Any, plane: Plane, labels: Array, centres: Array) -> Any:
    """Draw the points with a colour and a marker for each label, and return the axes."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.gca()
    styles = list(itertools.product(_MARKERS, defaults.COLOURS))
    size = 40 if len(labels) < 100 else 6
    for style in np.unique(labels % len(styles)):
        chosen, (marker, colour) = plane.points[labels % len(styles) == style], styles[style]
        ax.scatter(*chosen.T, s=size, marker=marker, color=colour, linewidths=0)
    numbered = len(centres) <= _MOST_NUMBERED
    ax.scatter(*centres.T, s=170 if numbered else 6, color="white", edgecolors="black", zorder=3)
    for number, centre in enumerate(centres if numbered else ()):
        ax.annotate(str(number), centre, ha="center", va="center", fontsize=8, zorder=4)
    ax.set_xlabel(plane.axes[0], parse_math=False)
    ax.set_ylabel(plane.axes[1], parse_math=False)
    return ax


#: The most cells along a map's longer side. This is about the width of a page in pixels.
_SIDE = 800
#: The most cells in all the maps together. As images, they take under 2 MB even if they are noise.
_MOST_CELLS = 2_000_000
#: The most maps that are returned, which is enough for one for each day of a year.
_MOST_MAPS = 366


class LabelMaps(NamedTuple):
    """Small maps of a raster's labels, as `label_maps` returns them."""

    labels: Array  #: (maps, rows from the north, columns from the west), at evenly spaced cells.
    titles: list[str]  #: Such as "time 2024-06-01". The title of a single map is empty.
    n_maps: int  #: The number of maps in the store. `labels` has all, or evenly spaced ones.


def label_maps(labels: Location) -> LabelMaps:
    """Read the stored labels of a raster or a cube as small maps, with north up.

    There is one map for each tile, each date, or each position along other dimensions. Large maps
    are thinned to evenly spaced cells, and more than 366 maps to evenly spaced maps.

    Parameters
    ----------
    labels : path
        What `write_labels` wrote for rows on a grid of two or more dimensions.

    Returns
    -------
    LabelMaps
        A named tuple. `labels` has the shape (maps, rows, columns), `titles` has a title for each
        of those maps, and `n_maps` is the number of maps before any were left out.

    Examples
    --------
    >>> import numpy as np, zarr
    >>> from kmeans_dask import KMeans, label_maps, write_labels
    >>> _ = zarr.create_array("image.zarr", data=np.arange(60.0).reshape(4, 5, 3))
    >>> _ = write_labels(KMeans(2).fit("image.zarr"), "image.zarr", "labels.zarr")
    >>> label_maps("labels.zarr").labels.shape
    (1, 4, 5)
    """
    import xarray

    from kmeans_dask.io.zarr.groups import open_node

    if tiles := tiles_in(group := open_node(labels)):
        return _tile_maps(group["labels"], tiles)
    options: dict[str, Any] = {"chunks": None, "decode_cf": False, "consolidated": False}
    cube = xarray.open_zarr(group.store, group=group.path or None, **options)["labels"]
    spatial = map_dims(cube.dims, cube.coords)
    down, across = spatial or cube.dims[-2:]
    others = [dim for dim in cube.dims if dim not in (down, across)]
    n_maps = math.prod(cube.sizes[dim] for dim in others)
    strides, left = {}, _MOST_MAPS
    for dim in others:
        strides[dim] = ceil_div(cube.sizes[dim], left)
        left //= ceil_div(cube.sizes[dim], strides[dim])
    n_shown = math.prod(ceil_div(cube.sizes[dim], step) for dim, step in strides.items())
    side = min(_SIDE, math.isqrt(_MOST_CELLS // n_shown))
    strides[down] = strides[across] = ceil_div(max(cube.sizes[down], cube.sizes[across]), side)
    cube = cube.isel({dim: slice(None, None, step) for dim, step in strides.items()})
    maps = cube.load().transpose(*others, down, across).to_numpy()
    maps = maps.reshape(-1, *maps.shape[-2:])
    maps = maps[:, ::-1] if spatial and _direction(cube, down) > 0 else maps
    maps = maps[:, :, ::-1] if spatial and _direction(cube, across) < 0 else maps
    titles = (_titles(cube, dim, strides[dim]) for dim in others)
    return LabelMaps(maps, list(map(", ".join, itertools.product(*titles))), n_maps)


def _tile_maps(labels: Any, tiles: list[Tile]) -> LabelMaps:
    """Return a map of each tile, all at one scale. Smaller tiles are padded with -1."""
    shown = tiles[:: ceil_div(len(tiles), _MOST_MAPS)]
    largest = np.max([tile.shape for tile in shown], axis=0)
    step = ceil_div(largest.max(), min(_SIDE, math.isqrt(_MOST_CELLS // len(shown))))
    maps = np.full((len(shown), *-(-largest // step)), -1, labels.dtype)
    for out, tile in zip(maps, shown, strict=True):
        down, across = (np.arange(0, side, step) for side in tile.shape)
        down = down[::-1] if tile.transform[5] > 0 and tile.crs else down
        cells = tile.first_row + tile.shape[1] * down[:, None] + across
        out[: len(down), : len(across)] = labels.vindex[cells]
    return LabelMaps(maps, [tile.name for tile in shown], len(tiles))


def _direction(cube: Any, dim: Any) -> float:
    """Return a positive number if a spatial coordinate rises, and a negative one if it falls.

    The majority of its steps decides, because a longitude may wrap around.

    The result is 0 if the dimension `dim` has no numeric coordinate.
    """
    if dim not in cube.coords or cube[dim].dtype.kind not in "iuf":
        return 0
    values = InMemoryCoordinate((dim,), cube[dim], cube[dim].attrs).decoded()
    return float(np.sign(np.diff(values.astype(float))).sum())


def _titles(cube: Any, dim: Any, step: int) -> list[str]:
    """Return a title, such as "time 2024-06-01", for each position along a dimension of `cube`.

    `cube` has only every `step`-th position of the stored labels. Without a coordinate, the title
    gives the position in the store.
    """
    import xarray

    if dim not in cube.coords:
        return [f"{dim} {step * i}" for i in range(cube.sizes[dim])]
    values = cube[dim].to_numpy()
    # The times may use a calendar that cannot be decoded.
    with contextlib.suppress(ValueError, OverflowError, ImportError):
        values = xarray.decode_cf(xarray.Dataset(coords={dim: cube[dim].variable}))[dim].to_numpy()
    if values.dtype.kind == "M":
        values = np.datetime_as_string(values, "auto")
    return [f"{dim} {value}" for value in values]
