"""Example data, written chunk by chunk so that it can be of any size."""

import math
from typing import Any

import dask
import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.defaults import EXAMPLES
from kmeans_dask.errors import SettingError
from kmeans_dask.io import filesystems, source
from kmeans_dask.io.resources import slices
from kmeans_dask.io.zarr.groups import POINTS
from kmeans_dask.io.zarr.writing import create_array, new_group

#: Values in a chunk: 8 MB of float32, in the range that the manual advises.
_CHUNK_VALUES = 2**21
#: The examples whose data is not random.
_FIXED = ("digits", "photo", "eight-points")
#: The default features, clusters and noise of the random examples. Those not named here are curves.
_DEFAULTS, _CURVE_DEFAULTS = {"blobs": (2, 8, 1.0), "raster": (6, 5, 0.02)}, (2, 2, 0.05)


def _fixed(kind: str) -> tuple[Array, Array | None]:
    """Return the rows of an example with fixed data, and their labels if they are known.

    The eight 2-D points can be clustered by hand. The RGB pixels of a photo, and the 8 x 8 images
    of digits, are scikit-learn's.
    """
    if kind == "eight-points":
        points = [(2, 10), (2, 5), (8, 4), (5, 8), (7, 5), (6, 4), (1, 2), (4, 9)]
        return np.array(points, float), None
    from sklearn.datasets import load_digits, load_sample_image

    if kind == "photo":
        return load_sample_image("china.jpg").reshape(-1, 3), None
    rows, labels = load_digits(return_X_y=True)
    return rows.astype(np.uint8), labels


def _around(rng: np.random.Generator, radii: Array, turn: float = 2 * np.pi) -> Array:
    """Return a 2-D point at each radius from the origin, at a random angle from 0 to `turn`."""
    angles = rng.uniform(0, turn, len(radii))
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1)


def _on_curves(kind: str, rng: np.random.Generator, labels: Array) -> Array:
    """Return a 2-D point for each label, which is 0 or 1, without noise.

    "moons" are two interleaved half circles. Otherwise label 0 lies on the unit circle, and label 1
    on a circle of half that radius ("circles") or inside a small disc ("disc-in-ring").
    """
    if kind == "moons":
        return _around(rng, 1.0 - 2 * labels, np.pi) + labels[:, None] * np.array([1.0, 0.5])
    inner = 0.5 if kind == "circles" else 0.4 * np.sqrt(rng.random(len(labels)))
    return _around(rng, np.where(labels, inner, 1.0))


def write_example(
    kind: str,
    path: filesystems.Location,
    *,
    rows: int | None = None,
    features: int | None = None,
    clusters: int | None = None,
    noise: float | None = None,
    seed: int = 0,
) -> tuple[int, ...]:
    """Write example data as a Zarr group.

    The group holds the array ``points`` and, where they are known, the true ``labels``. Random
    examples are written chunk by chunk, so they can be larger than memory.

    Parameters
    ----------
    kind : str
        A random example ("blobs", "moons", "circles", "disc-in-ring" or "raster"), or one with
        fixed data ("digits", "photo" or "eight-points").
    path : str or path-like
        The path or URL of the group. An earlier example there is replaced.
    rows : int, default=None
        The number of rows of a random example. None means 100,000, or 250,000 cells for "raster",
        which rounds the number down to a square.
    features : int, default=None
        The number of features of "blobs" (None means 2) or bands of "raster" (None means 6).
    clusters : int, default=None
        The number of true clusters of "blobs" (None means 8) or "raster" (None means 5).
    noise : float, default=None
        The standard deviation of the noise in a random example. None means 1 for "blobs", 0.02
        for "raster", and 0.05 for the others.
    seed : int, default=0
        The seed of a random example.

    Returns
    -------
    tuple of int
        The shape of ``points``.

    Examples
    --------
    >>> from kmeans_dask import write_example
    >>> write_example("blobs", "blobs.zarr", rows=100, features=3)
    (100, 3)
    """
    if kind not in EXAMPLES:
        raise SettingError(f"There is no example {kind!r}. Choose from {list(EXAMPLES)}.")
    fixed = {} if kind in _DEFAULTS else {"features": features, "clusters": clusters}
    fixed |= {"rows": rows, "noise": noise} if kind in _FIXED else {}  # type: ignore[dict-item]
    if given := [name for name, value in fixed.items() if value is not None]:
        raise SettingError(f"The example {kind!r} has a fixed number of {given[0]}: leave it out.")
    usual_features, usual_clusters, usual_noise = _DEFAULTS.get(kind, _CURVE_DEFAULTS)
    features, clusters = features or usual_features, clusters or usual_clusters
    noise = usual_noise if noise is None else noise
    with new_group(path, "example data") as group:
        if kind == "raster":
            side = max(2, math.isqrt(rows or 250_000))
            points = _write_raster(group, side, features, clusters, noise, seed)
        elif kind in _FIXED:
            values, truth = _fixed(kind)
            points, labels = _arrays(group, values.shape, values.dtype, truth is not None)
            points[...] = values
            if labels is not None:
                labels[...] = truth
        else:
            points = _write_random(group, kind, (rows or 100_000, features), clusters, noise, seed)
    return tuple(points.shape)


def _arrays(group: Any, shape: tuple[int, ...], dtype: Any, labelled: bool) -> tuple[Any, Any]:
    """Create the empty arrays `points` and `labels`. The second is None unless `labelled`."""
    side = min(shape[0], max(1, _CHUNK_VALUES // shape[1]))
    dims = ("row", "feature")
    points = create_array(group, POINTS, shape, dtype, (side, shape[1]), dimension_names=dims)
    if not labelled:
        return points, None
    options = {"dimension_names": dims[:1], "fill_value": -1}
    return points, create_array(group, "labels", shape[:1], np.int32, (side,), **options)


def _write_random(
    group: Any, kind: str, shape: tuple[int, int], clusters: int, noise: float, seed: int
) -> Any:
    """Write blobs or curves into a Zarr group, a chunk in each task. Return the array `points`."""
    points, labels = _arrays(group, shape, np.float32, True)

    def write(rows: slice) -> None:
        rng = np.random.default_rng([seed, rows.start + 1])
        truth = rng.integers(clusters, size=rows.stop - rows.start)
        grain = noise * rng.standard_normal((len(truth), shape[1]), np.float32)
        # The centres of blobs depend only on the seed, so all chunks agree.
        centres = np.random.default_rng(seed).uniform(-10, 10, (clusters, shape[1])).astype("f4")
        places = centres[truth] if kind == "blobs" else _on_curves(kind, rng, truth)
        points[rows], labels[rows] = places + grain, truth

    dask.compute(list(map(dask.delayed(write), slices(slice(0, shape[0]), points.chunks[0]))))
    return points


def _write_raster(group: Any, side: int, bands: int, covers: int, noise: float, seed: int) -> Any:
    """Write a made-up satellite image of `side` by `side` cells into a Zarr group.

    It has patches of land cover, whose classes go into `labels`, and one corner of nodata. Return
    the array `points`, which holds the bands as scaled integers.
    """
    rng = np.random.default_rng(seed)
    sizes = source.regular_blocks((side, side), (512, 512), 1)
    spectra, sites = rng.uniform(0.1, 0.6, (covers, bands)), rng.random((3 * covers, 2))
    packing = {"scale_factor": 1e-4, "_FillValue": 0, "grid_mapping": "spatial_ref"}
    shape, tile = (bands, side, side), (bands, sizes[0][0], sizes[1][0])
    options = {"dimension_names": ("band", "y", "x"), "attributes": packing}
    points = create_array(group, POINTS, shape, np.uint16, tile, **options)
    options = {"dimension_names": ("y", "x"), "attributes": {"_FillValue": -1}}
    labels = create_array(group, "labels", shape[1:], np.int32, tile[1:], **options)
    steps = 10.0 * np.arange(side)
    names = np.array([f"B{b + 1}" for b in range(bands)], object)
    for name, values in (("band", names), ("y", 5e6 - steps), ("x", 5e5 + steps)):
        dtype, size = str if name == "band" else float, values.shape
        create_array(group, name, size, dtype, size, dimension_names=[name])[:] = values
    reference = {"grid_mapping_name": "transverse_mercator", "spatial_ref": "EPSG:32632"}
    create_array(group, "spatial_ref", (), np.int32, (), attributes=reference)[...] = 0

    def write(number: int, region: source.Region) -> None:
        y, x = (axis / side for axis in np.ogrid[region])
        v, u = y + 0.04 * np.sin(17 * x), x + 0.04 * np.sin(13 * y)
        truth = np.argmin([np.square(v - a) + np.square(u - b) for a, b in sites], axis=0) % covers
        grain = np.random.default_rng([seed, number + 1]).standard_normal((*truth.shape, bands))
        values = np.clip(1e4 * (spectra[truth] + noise * grain), 1, 1e4)
        values[x + y < 0.25], truth[x + y < 0.25] = 0, -1
        points[:, *region], labels[region] = np.moveaxis(values, -1, 0), truth

    dask.compute([dask.delayed(write)(*pair) for pair in enumerate(source.regions(sizes))])
    return points
