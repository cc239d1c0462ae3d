"""One iteration's centres, packed for the filter and for the float64 recheck."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.layout import Layout, plan_layout
from kmeans_dask.devices.cpu.precision import low_and_slack, to_float32, to_int16, underflow_error
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.exact.arrays import Array, ceil_div, frozen


class Packed(NamedTuple):
    """A codebook as compiled code takes it. Arrays are by slot unless they say otherwise."""

    panels: Array  #: (panels, words, LANES): -2c in float32, or c in int16 pairs.
    few: Array  #: -2c by row, if the centres are so few that a panel would be mostly empty.
    bias: Array  #: The centre's share of the lower bound.
    centre_unit: Array  #: -2 times the centre's int16 step.
    centre_slack: Array
    exact: Array  #: (panels, features, LANES), in float64 and the input's frame.
    members: Array
    group_of: Array  #: By centre.
    group_panels: int
    n_groups: int
    origin: Array
    scale: float
    error: float
    underflow: float
    pairs: bool


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros that start on a cache line, with room after them for a last vector to overhang."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64 + 8 * LANES, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


class Codebook:
    """Centres with their layout. Only those travel; each process packs them on first use."""

    def __init__(self, centres: Array, layout: Layout | None = None) -> None:
        self.centres = frozen(centres, np.float64)
        self.layout = layout or plan_layout(self.centres)
        self.memo: dict[str, Any] = {}  #: What a strategy works out once for these centres.

    def __reduce__(self) -> tuple[Any, ...]:
        return Codebook, (self.centres, self.layout)

    @functools.cached_property
    def packed(self) -> Packed:
        layout, (k, d) = self.layout, self.centres.shape
        slots, words = len(layout.members), ceil_div(d, 2) if layout.pairs else d
        group_of = np.empty(k, np.uint32)
        group_of[layout.members[:k]] = np.arange(k) // (layout.group_panels * LANES)
        # With so few centres and such wide rows, features fill the lanes better than centres do.
        n_few = k if not layout.pairs and k <= LANES // 2 and d >= 2 * k * LANES else 0
        book = Packed(
            panels=aligned((slots // LANES, words, LANES), np.float32),
            few=aligned((n_few, d + -d % (2 * LANES)), np.float32),
            bias=np.full(slots, 3e38, np.float32),  # An empty slot never wins.
            centre_unit=np.zeros(slots, np.float32),
            centre_slack=np.zeros(slots, np.float32),
            exact=aligned((slots // LANES, d, LANES), np.float64),
            members=layout.members.copy(),
            group_of=group_of,
            group_panels=layout.group_panels,
            n_groups=layout.n_groups,
            origin=aligned((d,), np.float64),
            scale=layout.scale,
            error=layout.error,
            underflow=underflow_error(d, layout.scale),
            pairs=layout.pairs,
        )
        book.origin[:] = layout.origin
        floats, shorts = aligned((d,), np.float32), aligned((d + d % 2,), np.int16)
        words_out = book.panels.view(np.int32)
        _pack(self.centres, book, floats, shorts, shorts.view(np.int32), words_out)
        return book

    def drift_from(self, earlier: Array) -> Array:
        """How far each centre is from its earlier place, in the frame and rounded up."""
        drift = np.empty(len(earlier), np.float32)
        _drift(self.centres, earlier, self.layout.scale, drift)
        return drift


@compiled
def _pack(
    centres: Array, book: Packed, floats: Array, shorts: Array, pairs: Array, pair_panels: Array
) -> None:
    for slot in range(len(centres)):
        centre, panel, lane = centres[book.members[slot]], slot // LANES, slot % LANES
        norm = to_float32(centre, book.origin, book.scale, floats)
        book.bias[slot], book.centre_slack[slot] = low_and_slack(norm, book.error)
        for j in range(len(centre)):
            book.exact[panel, j, lane] = centre[j]
        if book.pairs:
            book.centre_unit[slot] = -2 * to_int16(floats, norm, shorts)
            for j in range(len(pairs)):
                pair_panels[panel, j, lane] = pairs[j]
        else:
            for j in range(len(centre)):
                book.panels[panel, j, lane] = -2 * floats[j]
            for j in range(len(centre) if len(book.few) else 0):
                book.few[slot, j] = -2 * floats[j]


@compiled
def _drift(centres: Array, earlier: Array, scale: float, out: Array) -> None:
    for c in range(len(centres)):
        total = 0.0
        for j in range(centres.shape[1]):
            step = (centres[c, j] - earlier[c, j]) * scale
            total += step * step
        out[c] = math.sqrt(total) * (1 + 2.0**-22) + 2.0**-100
