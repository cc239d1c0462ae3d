"""Formats numbers and computes the geometry of charts for the report.

The templates turn the geometry into SVG, which is smaller and faster to make than a plotted image.
"""

import base64
import io
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.defaults import map_colours

#: The most significant digits to show. Further digits of a float64 result are rounding error.
_MAX_DIGITS = 13
#: A table column shows differences down to the first fraction of its standard deviation. It goes
#: down to the second fraction if two clusters would otherwise show the same number.
_USUAL_RESOLUTION, _FINEST_RESOLUTION = 1 / 20, 1 / 1000
#: The clusters' colours, which repeat after 24. Every chart and the GeoTIFF export use the same.
COLOURS = map_colours(24)
#: In pixels: a chart's width, its four margins, and the width of one character of a tick label.
WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM, _CHARACTER = 460, 24, 14, 14, 44, 8
#: The most centres that a scatter plot draws. More would hide the rows and exceed the page's 5 MB.
_MAX_CENTRES = 500
#: A tree's node with less than this fraction of the rows is too narrow to see, and is not drawn.
_MIN_BAR_FRACTION = 1 / 1000
#: The most pixels along a side of a mean's image, and points in its line. More would not show.
_IMAGE_SIDE, _LINE_POINTS = 48, 80
#: This many means show whether they are images. The ratio in `_image_shape` is about 0.3 for
#: digits and photos, 1 for embeddings, and 2 for spectra.
_TESTED_MEANS, _IMAGE_RATIO = 16, 0.75


def short(value: float | None, digits: int = 4) -> str:
    """Return a number as short text with about `digits` significant digits, such as 2.5M."""
    if value is None or not math.isfinite(value):
        return "–"
    if not 1e-4 <= abs(value) < 1e15:
        return f"{value + 0.0:.{digits}g}"  # Adding 0.0 turns -0.0 into 0.0.
    for size, suffix in ((1e9, "G"), (1e6, "M")):
        if digits <= 4 and size <= abs(rounded := float(f"{value:.{digits}g}")) < 1000 * size:
            return f"{rounded / size:.{digits}g}{suffix}"
    # Digits before the decimal point are all kept. Commas start at 10,000, so a year has none.
    rounded = round(value, decimals(abs(value), digits))
    return f"{rounded:,.15g}" if abs(rounded) >= 1e4 else f"{rounded:.15g}"


def decimals(value: float, digits: int) -> int:
    """Return how many decimal places show a positive `value` with `digits` significant digits."""
    return max(0, digits - 1 - math.floor(math.log10(value)))


def digits_for(values: Iterable[float | None], std: float | None = None, least: int = 3) -> int:
    """Return how many significant digits make different `values` look different.

    The result is from `least` to 13. If the standard deviation `std` of their column is given,
    differences far below it are ignored.
    """
    known = sorted({value for value in values if value is not None and math.isfinite(value)})
    step = min((above - below for below, above in itertools.pairwise(known)), default=math.inf)
    if std:
        step = min(max(step, _FINEST_RESOLUTION * std), _USUAL_RESOLUTION * std)
    largest = max(map(abs, known), default=0)
    if not largest or not 0 < step < math.inf:
        return least
    digits = math.floor(math.log10(largest)) - math.floor(math.log10(step)) + 1
    return min(max(digits, least), _MAX_DIGITS)


def apart(values: list[float | None]) -> list[str]:
    """Return numbers as text, with enough digits that different numbers look different."""
    return [short(value, digits_for(values)) for value in values]


def percent(fraction: float | None, sign: str = "") -> str:
    """Return a fraction as a percentage. With `sign="+"`, a positive one gets a plus sign."""
    if fraction is None:
        return "–"
    is_tiny = 0 < abs(fraction) < 0.01
    return f"{100 * fraction:{sign}.2g}%" if is_tiny else f"{fraction:{sign}.1%}"


class Axis:
    """A chart's axis, which covers the finite `values` with a margin of 5% at each end.

    `start` and `end` are its ends in pixels. With `is_integer`, ticks are at whole numbers.
    """

    def __init__(self, name: str, values: Array, start: int, end: int, is_integer: bool) -> None:
        self.name, self.start, self.end = name, start, end
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
        margin = max(0.05 * (high - low), 1e-9 * abs(high)) if high > low else abs(high) / 10 or 1
        self.low, self.high = low - margin, high + margin
        rough = max((self.high - self.low) / 5, is_integer, 1e-300)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        digits = max(3, math.ceil(math.log10(max(-self.low, self.high, step) / step)) + 1)
        steps = np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        #: About five ticks as (pixel, label), at steps of 1, 2 or 5 times a power of ten.
        self.ticks = [(float(self.pixels(at)), short(at + 0.0, digits)) for at in step * steps]

    def pixels(self, values: Any) -> Any:
        """Return the positions of `values` on this axis, in pixels."""
        fractions = np.nan_to_num((np.asarray(values, float) - self.low) / (self.high - self.low))
        return np.round(self.start + np.clip(fractions, 0, 1) * (self.end - self.start), 1)

    @property
    def horizontal_ticks(self) -> list[tuple[float, str]]:
        """The ticks whose labels fit side by side, without overlapping or leaving the chart."""
        ticks, free_from = [], 0.0
        for pixel, label in self.ticks:
            half_width = _CHARACTER * len(label) / 2
            if free_from <= pixel - half_width and pixel + half_width <= WIDTH:
                ticks.append((pixel, label))
                free_from = pixel + half_width
        return ticks


def _chart(names: Sequence[str], points: Array, marks: Array, is_curve: bool) -> dict[str, Any]:
    """Return a chart's axes, and the pixel positions of its `points` and highlighted `marks`.

    The last dimension of both arrays holds (x, y). `names` are the titles of the two axes. A curve
    is lower than a scatter plot, and its x axis has ticks only at whole numbers.
    """
    height = 240 if is_curve else 400
    xs, ys = np.vstack([points, marks.reshape(-1, 2)]).T
    y = Axis(names[1], ys, height - _BOTTOM, _TOP, is_integer=False)
    left = _LEFT + _CHARACTER * max((len(label) for _, label in y.ticks), default=0)
    x = Axis(names[0], xs, left, WIDTH - _RIGHT, is_integer=is_curve)

    def pixels(pairs: Array) -> Any:
        return np.stack([x.pixels(pairs[..., 0]), y.pixels(pairs[..., 1])], -1).tolist()

    return {"x": x, "y": y, "height": height, "points": pixels(points), "marks": pixels(marks)}


def scatter(projection: Any, every_iteration: bool = False) -> dict[str, Any]:
    """Return the axes and pixel positions for a scatter plot of sampled rows and the centres.

    `projection` is the `inputs` or the `features` of a `Scene`. The result's `marks` are
    the centres of the last iteration, or of each one with `every_iteration`. They are left out if
    there are more than 500 centres.
    """
    centres = projection.centres if every_iteration else projection.centres[-1:]
    centres = centres if centres.shape[1] <= _MAX_CENTRES else centres[:, :0]
    return _chart(projection.axes, projection.points, centres, is_curve=False)


def curve(rows: list[dict[str, Any]], x: str, y: str, marked: int | None = None) -> dict[str, Any]:
    """Return the axes and pixel positions for a line chart with one point for each of `rows`.

    `x` and `y` are the keys that hold a row's coordinates. A row whose y is None is left out. The
    point whose x equals `marked` is highlighted.
    """
    pairs = np.array([(row[x], row[y]) for row in rows if row[y] is not None]).reshape(-1, 2)
    return _chart((x.replace("n_", ""), y), pairs, pairs[pairs[:, 0] == marked], is_curve=True)


def _png(pixels: Array, palette: Sequence[int] = (), **options: Any) -> str:
    """Return an image as a data URL. Its bytes are grey levels, RGB, or indices of `palette`."""
    from PIL import Image

    picture, out = Image.fromarray(pixels.astype("u1")), io.BytesIO()
    if palette:
        picture.putpalette(palette)
    picture.save(out, "PNG", **options)
    return f"data:image/png;base64,{base64.b64encode(out.getvalue()).decode()}"


def label_map(labels: Array) -> str:
    """Return a raster's labels as a PNG data URL. Cells with the label -1 are transparent."""
    indices = np.where(labels < 0, len(COLOURS), labels % len(COLOURS))
    return _png(indices, [*np.ravel(COLOURS), 0, 0, 0], transparency=len(COLOURS))


def mean_pictures(means: Array) -> list[str]:
    """Return a data URL for each row of `means`: a small image if they are images, or a line."""
    levels = (means - means.min()) / (np.ptp(means) or 1)
    if shape := _image_shape(levels[:_TESTED_MEANS]):
        step = ceil_div(max(shape[:2]), _IMAGE_SIDE)
        return [_png(255 * row.reshape(shape)[::step, ::step]) for row in levels]
    parts = np.array_split(levels, min(levels.shape[1], _LINE_POINTS), axis=1)
    lines = np.column_stack([part.mean(axis=1) for part in parts])
    heights = np.round(46 - 44 * (lines - lines.min()) / (np.ptp(lines) or 1)).astype(int)
    xs = np.linspace(0, 160, len(parts)).round().astype(int)
    start = "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg' width='160' height='48'>"
    paths = (" ".join(map(str, np.column_stack([xs, ys]).ravel())) for ys in heights)
    return [f"{start}<path fill='none' stroke='navy' d='M{path}'/></svg>" for path in paths]


def _image_shape(rows: Array) -> tuple[int, ...]:
    """Return the shape of the images that `rows` are flattened from, or () if they seem not to be.

    In an image, a value is far more like the one a line below it than the one half a line away.
    """

    def difference(lag: int) -> float:
        return np.abs(rows[:, lag:] - rows[:, :-lag]).mean() + 1e-12

    d = rows.shape[1]
    widths = [width for width in range(4, 1 + math.isqrt(8 * d)) if d % width == 0]
    # Half a line is a multiple of three values, so that colours are compared with their own kind.
    ratios = {w: difference(w) / difference(w // 6 * 3 or 2) for w in widths}
    if min(ratios.values(), default=1) > _IMAGE_RATIO:
        return ()
    width = min(ratios, key=ratios.__getitem__)
    return (d // width, width // 3, 3) if width**2 == 3 * d else (d // width, width)


class TreeLevel(NamedTuple):
    """One level of a hierarchical model's tree, as the report shows it."""

    ancestors: Array  #: For each cluster, its ancestor at this level.
    sizes: Array  #: For each node, its number of rows.
    bars: list[tuple[int, float, float]]  #: (node, start, width), as fractions of all the rows.


def tree_levels(model: Any, clusters: list[dict[str, Any]]) -> list[TreeLevel]:
    """Return a hierarchical model's levels, from the top down. Other models have none.

    `clusters` is the list of that name in metrics.json, which gives each leaf's size.
    """
    if not (parents := getattr(model, "parents_", None)):
        return []
    leaf_sizes = np.array([cluster["size"] for cluster in clusters])
    ancestors = [np.arange(len(leaf_sizes))]
    for above in reversed(parents[1:]):
        ancestors.insert(0, above[ancestors[0]])
    order = np.lexsort(ancestors[::-1])  # This puts each node's bar under its parent's.
    starts = (np.cumsum(leaf_sizes[order]) - leaf_sizes[order]) / leaf_sizes.sum()
    levels = []
    for nodes in ancestors:
        sizes = np.bincount(nodes, leaf_sizes).astype(int)
        present, firsts = np.unique(nodes[order], return_index=True)
        bars = zip(present.tolist(), starts[firsts], sizes[present] / leaf_sizes.sum(), strict=True)
        levels.append(TreeLevel(nodes, sizes, [bar for bar in bars if bar[2] >= _MIN_BAR_FRACTION]))
    return levels
