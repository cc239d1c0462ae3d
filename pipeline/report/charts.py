"""Chart geometry. Templates turn it into SVG, which is smaller and quicker than a plotted image."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kmeans_dask.defaults import map_colours
from pipeline.report.numbers import short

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
