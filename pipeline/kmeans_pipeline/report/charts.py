"""Numbers as text, with the digits that tell them apart.

Chart geometry. Templates turn it into SVG, which is smaller and quicker than a plotted image.

A tree's levels, for the page.
"""

import base64
import io
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmeans_dask.defaults import map_colours

#: float64's last digits are noise.
_MOST_DIGITS = 13
#: A column shows differences down to the first share of its spread, and to the second where two
#: clusters would otherwise look alike.
_USUAL_STEP, _FINEST_STEP = 1 / 20, 1 / 1000


def short(value: float | None, digits: int = 4) -> str:
    if value is None or not math.isfinite(value):
        return "–"
    if not 1e-4 <= abs(value) < 1e15:
        return f"{value + 0.0:.{digits}g}"
    for size, suffix in ((1e9, "G"), (1e6, "M")):
        if digits <= 4 and size <= abs(rounded := float(f"{value:.{digits}g}")) < 1000 * size:
            return f"{rounded / size:.{digits}g}{suffix}"
    # Digits before the point are never rounded away, and a year has no comma.
    rounded = round(value, max(0, digits - 1 - math.floor(math.log10(abs(value)))))
    return f"{rounded:,.15g}" if abs(rounded) >= 1e4 else f"{rounded:.15g}"


def aligned(value: float, largest: float, digits: int) -> str:
    """In a column whose `largest` value has so many digits, all have its decimals."""
    if not 1e-4 <= largest < 1e15:
        return short(value, digits)
    decimals = max(0, digits - 1 - math.floor(math.log10(largest)))
    rounded = round(value, decimals) + 0.0
    return f"{rounded:,.{decimals}f}" if largest >= 1e4 else f"{rounded:.{decimals}f}"


def digits_for(values: Iterable[float | None], spread: float | None = None, least: int = 3) -> int:
    """Without a `spread`, every two of the values are told apart."""
    known = sorted({value for value in values if value is not None and math.isfinite(value)})
    gaps = [above - below for below, above in itertools.pairwise(known)]
    step = min(gaps, default=math.inf)
    if spread:
        step = min(max(step, _FINEST_STEP * spread), _USUAL_STEP * spread)
    largest = max(map(abs, known), default=0)
    if not largest or not 0 < step < math.inf:
        return least
    digits = math.floor(math.log10(largest)) - math.floor(math.log10(step)) + 1
    return min(max(digits, least), _MOST_DIGITS)


def apart(values: list[float | None], least: int = 3) -> list[str]:
    return [short(value, digits_for(values, least=least)) for value in values]


def share(value: float | None, sign: str = "") -> str:
    if value is None:
        return "–"
    return f"{value:{sign}.1%}" if abs(value) >= 0.01 or not value else f"{100 * value:{sign}.2g}%"


Array = NDArray[Any]
#: A cluster has the same in every panel, and in a GeoTIFF. They then repeat.
SHADES = map_colours(24)
#: In pixels: a chart's width, its margins, and the width of a tick's character.
WIDTH, LEFT, RIGHT, TOP, BELOW, CHARACTER = 460, 24, 14, 14, 44, 8
#: More centres would hide the rows, and take a page past its size.
_MOST_CENTRES = 500


@dataclass(frozen=True)
class Axis:
    name: str
    low: float
    high: float
    start: float  #: In the picture, as the next is.
    end: float
    whole: bool = False  #: Whether ticks are whole numbers.

    @classmethod
    def around(cls, name: str, values: Array, start: float, end: float, whole: bool) -> "Axis":
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
        margin = max(0.05 * (high - low), 1e-9 * abs(high)) if high > low else abs(high) / 10 or 1
        return cls(name, low - margin, high + margin, start, end, whole)

    def place(self, values: Any) -> Any:
        shares = np.nan_to_num((np.asarray(values, float) - self.low) / (self.high - self.low))
        return np.round(self.start + np.clip(shares, 0, 1) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        rough = max((self.high - self.low) / 5, self.whole, 1e-300)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        digits = max(3, math.ceil(math.log10(max(-self.low, self.high, step) / step)) + 1)
        values = step * np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(float(self.place(value)), short(value + 0.0, digits)) for value in values]

    @property
    def roomy_ticks(self) -> list[tuple[float, str]]:
        """Those whose text, side by side, neither overlaps nor leaves the picture."""
        ticks: list[tuple[float, str]] = []
        for at, text in self.ticks:
            half, last = CHARACTER * len(text) / 2, ticks[-1] if ticks else (0, "")
            if last[0] + CHARACTER * len(last[1]) / 2 <= at - half and at + half <= WIDTH:
                ticks.append((at, text))
        return ticks


@dataclass(frozen=True)
class Frame:
    x: Axis
    y: Axis
    height: int
    width: int = WIDTH

    @classmethod
    def around(cls, names: Sequence[str], pairs: Array, height: int, counted: bool) -> "Frame":
        y = Axis.around(names[1], pairs[:, 1], height - BELOW, TOP, False)
        left = LEFT + CHARACTER * max((len(text) for _, text in y.ticks), default=0)
        return cls(Axis.around(names[0], pairs[:, 0], left, WIDTH - RIGHT, counted), y, height)

    def place(self, pairs: Array) -> Any:
        return np.stack([self.x.place(pairs[..., 0]), self.y.place(pairs[..., 1])], -1).tolist()


def scatter(view: Any, labels: Array, moving: bool = False) -> dict[str, Any]:
    centres = view.centres if moving else view.centres[-1:]
    centres = centres if centres.shape[1] <= _MOST_CENTRES else centres[:, :0]
    frame = Frame.around(view.axes, np.vstack([view.points, *centres]), 400, counted=False)
    return {
        "frame": frame,
        "points": list(zip(frame.place(view.points), labels.tolist(), strict=True)),
        "centres": frame.place(centres),
    }


def curve(rows: list[dict[str, Any]], x: str, y: str, marked: int | None = None) -> dict[str, Any]:
    pairs = np.array([(row[x], row[y]) for row in rows if row[y] is not None]).reshape(-1, 2)
    frame = Frame.around((x.replace("n_", ""), y), pairs, 240, counted=True)
    mark = frame.place(pairs[pairs[:, 0] == marked])
    return {"frame": frame, "points": frame.place(pairs), "marked": mark}


def label_map(labels: Array) -> str:
    """A PNG as a data URL. Cells without a label are clear."""
    from PIL import Image

    picture = Image.fromarray(np.where(labels < 0, len(SHADES), labels % len(SHADES)).astype("u1"))
    picture.putpalette([value for shade in (*SHADES, (0, 0, 0)) for value in shade])
    out = io.BytesIO()
    picture.save(out, "PNG", transparency=len(SHADES))
    return f"data:image/png;base64,{base64.b64encode(out.getvalue()).decode()}"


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
