"""One iteration's centres, packed for the filter."""

import functools
import math
from typing import Any

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.direct import rough_cost
from kmeans_dask.devices.cpu.filters.int8 import centre_to_int8
from kmeans_dask.devices.cpu.filters.int16 import to_int16
from kmeans_dask.devices.cpu.filters.leading import to_components
from kmeans_dask.devices.cpu.frame import low_and_slack, to_frame, underflow_error
from kmeans_dask.devices.cpu.layout import Layout
from kmeans_dask.devices.cpu.packed import FLOAT32, INT8, INT16, LEADING, Packed, aligned
from kmeans_dask.devices.cpu.rows import Rows, as_rows
from kmeans_dask.devices.cpu.vectors import LANES
from kmeans_dask.exact.arrays import Array, ceil_div, frozen
from kmeans_dask.exact.distances import SMALLEST_DISTANCE

_NO_BASIS = np.empty((0, 0, LANES), np.float32)


class Codebook:
    """Centres with their layout. Only those travel; each process packs them on first use."""

    def __init__(self, centres: Array, layout: Layout) -> None:
        self.centres = frozen(centres, np.float64)
        self.layout = layout

    def __reduce__(self) -> tuple[Any, ...]:
        return Codebook, (self.centres, self.layout)

    @functools.cached_property
    def packed(self) -> Packed:
        layout, (k, d) = self.layout, self.centres.shape
        filter_, basis = layout.filter, layout.filter.basis
        panels = int(layout.starts[-1]) + ceil_div(len(layout.guides), LANES)
        book = Packed(
            panels=aligned((panels, filter_.words, LANES), np.float32),
            bias=np.full(panels * LANES, np.inf, np.float32),  # An empty slot never wins.
            centre_unit=np.zeros(panels * LANES, np.float32),
            centre_slack=np.zeros(panels * LANES, np.float32),
            offsets=np.zeros(panels * LANES, np.int32),
            members=frozen(layout.members, np.int32),
            starts=np.append(layout.starts, panels),
            n_groups=layout.n_groups,
            centres=self.centres,
            group_of=np.empty(k, np.uint32),
            origin=aligned((d,), np.float64),
            scale=layout.scale,
            filter=filter_.code,
            error=filter_.error,
            underflow=underflow_error(d, layout.scale),
            basis=_NO_BASIS if basis is None else basis,
            extremes=np.zeros(2, np.float32),
        )
        book.origin[:] = layout.origin
        scratch = aligned((d,), np.float32), aligned((filter_.words,), np.float32)
        _pack(book, as_rows(self.centres), as_rows(layout.guides), *scratch)
        return book

    def drift_from(self, earlier: Array) -> Array:
        """How far each centre is from its earlier place, in the frame and rounded up."""
        drift = np.empty(len(earlier), np.float32)
        _drift(as_rows(self.centres), frozen(earlier), self.layout.scale, drift)
        return drift


@compiled
def _pack(book: Packed, centres: Rows, guides: Rows, floats: Array, words: Array) -> None:
    group, n_slots = 0, len(book.members)
    for slot in range(n_slots + guides.n_rows):
        rows, index = (centres, book.members[slot]) if slot < n_slots else (guides, slot - n_slots)
        if index < 0:
            continue
        while slot >= book.starts[group + 1] * LANES:
            group += 1
        if slot < n_slots:
            book.group_of[index] = group
        framed = words if book.filter == FLOAT32 else floats
        norm = to_frame(rows, index, book.origin, book.scale, framed)
        book.bias[slot], book.centre_slack[slot] = low_and_slack(norm, book.error)
        if book.filter == INT8:
            book.centre_unit[slot] = -2 * centre_to_int8(book, floats, slot, words)
        elif book.filter == INT16:
            book.centre_unit[slot] = -2 * to_int16(floats, norm, words)
        else:
            if book.filter == LEADING:
                to_components(book, floats, norm, words)
            for j in range(len(words)):
                words[j] *= -2
        panel = book.panels[slot // LANES]
        for j in range(len(words)):
            panel[j, slot % LANES] = words[j]


@compiled
def _drift(centres: Rows, earlier: Array, scale: float, out: Array) -> None:
    for c in range(len(earlier)):
        distance = math.sqrt(rough_cost(centres, c, earlier[c])) + SMALLEST_DISTANCE
        # Finite, so that subtracting it from an infinite bound gives a number.
        out[c] = min(distance * scale * (1 + 2.0**-22) + 2.0**-100, 1e38)
