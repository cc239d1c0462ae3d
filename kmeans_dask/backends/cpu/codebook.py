"""What stays fixed while centres move: their groups, the frame and the filter.

A layout only affects speed. Any layout gives the definition's labels for any centres.

One iteration's centres, packed for the filter.
"""

import functools
import itertools
import math
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kmeans_dask.backends.cpu.compiler import compiled
from kmeans_dask.backends.cpu.distances import rough_cost
from kmeans_dask.backends.cpu.filters import (
    BOX,
    FEWEST_TO_RULE_OUT,
    PANEL_CYCLES,
    Choice,
    Filter,
    centre_to_int8,
    choose_filter,
    coarsest_filter,
    low_and_slack,
    to_components,
    to_frame,
    to_int16,
    underflow_error,
)
from kmeans_dask.backends.cpu.rows import (
    FLOAT32,
    INT8,
    INT16,
    LEADING,
    Packed,
    Rows,
    aligned,
    as_rows,
)
from kmeans_dask.backends.cpu.simd import LANES
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import SMALLEST_DISTANCE

#: Cycles that a row spends on a group, below which a bound saves less than it costs to keep.
_LEAST_GROUP_CYCLES = 96
#: Beyond this, checking a row's bounds is itself a large cost.
_MOST_GROUPS = 64
#: Centres looked at to place the origin: enough for a median.
_PROBES = 64
#: After regrouping, bounds leave about the moving centres' share of the scans, and at least this.
_LEAST_SCANNED = 1 / 4
#: The share of a full pass that regrouping must save, to repay that pass in three iterations.
_LEAST_SAVING = 1 / 3


@dataclass(frozen=True, eq=False)
class Layout:
    members: Array  #: The centre in each slot of each panel, or -1.
    starts: Array  #: Each group's first panel, and the number of panels.
    origin: Array  #: The filter works on (x - origin) * scale.
    scale: float
    filter: Filter
    doubtful_share: float  #: An estimate of the rows that the filter cannot decide.
    guides: Array  #: The groups' means, if most groups are far from any one centre.
    #: Equal for layouts that pack rows alike, and have as many groups.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def n_groups(self) -> int:
        return len(self.starts) - 1


def plan_layout(
    centres: Array,
    most_groups: int | None = None,
    keeps_rows: bool = False,
    filter_: Filter | None = None,
    least_group_cycles: int = _LEAST_GROUP_CYCLES,
) -> Layout:
    """Put centres that are near one another in groups of whole panels."""
    k, (origin, scale, framed) = len(centres), _frame_for(centres)
    choice = Choice(filter_, 0, True) if filter_ else choose_filter(framed, keeps_rows)
    panels = ceil_div(k, LANES)
    most_groups = _MOST_GROUPS if most_groups is None else max(1, min(most_groups, _MOST_GROUPS))
    least_panels = ceil_div(least_group_cycles, choice.filter.words + PANEL_CYCLES)
    group_panels = min(max(least_panels, ceil_div(panels, most_groups)), panels)
    starts = np.append(np.arange(0, panels, group_panels), panels)
    members = np.full(panels * LANES, -1, np.int32)
    members[:k] = _neighbours_together(
        framed.astype(np.float32), np.arange(k), group_panels * LANES
    )
    guides = centres[:0]
    if choice.is_spread_out and len(starts) > FEWEST_TO_RULE_OUT:
        runs = itertools.pairwise(np.minimum(starts * LANES, k))
        guides = np.array([centres[members[a:b]].mean(axis=0) for a, b in runs])
    return Layout(members, starts, origin, scale, choice.filter, choice.doubtful_share, guides)


def family_layout(centres: Array, parents: Array, n_probe: int) -> Layout:
    """A group for each parent's children."""
    origin, scale, framed = _frame_for(centres)
    sizes = np.bincount(parents)
    starts = np.append(0, np.cumsum((sizes + LANES - 1) // LANES))
    order = np.argsort(parents, kind="stable")
    members = np.full(starts[-1] * LANES, -1, np.int32)
    members[
        np.arange(len(order)) + np.repeat(starts[:-1] * LANES - sizes.cumsum() + sizes, sizes)
    ] = order
    choice = choose_filter(framed, False, starts[-1] * min(1, n_probe / len(sizes)))
    return Layout(members, starts, origin, scale, choice.filter, choice.doubtful_share, centres[:0])


def ordered_layout(others: Array) -> Layout:
    """One group in the order given, for rows that seek nearly equal ones."""
    (k, d), (origin, scale, _) = others.shape, _frame_for(others[:: ceil_div(len(others), _PROBES)])
    members = np.append(np.arange(k), np.full(-k % LANES, -1)).astype(np.int32)
    starts = np.array([0, ceil_div(k, LANES)])
    return Layout(members, starts, origin, scale, coarsest_filter(d), 0, others[:0])


def _frame_for(centres: Array) -> tuple[Array, float, Array]:
    """An origin, a scale and the centres in them. Errors grow with the distance from the origin."""
    probes = np.sort(centres[:: ceil_div(len(centres), _PROBES)], axis=0)
    origin = probes[len(probes) // 2] / 2 + probes[(len(probes) - 1) // 2] / 2
    framed = centres - origin
    reach = np.sort(np.abs(framed).max(axis=1))
    reach = reach[reach > 0]
    # The lower quartile, so that the scale suits the near centres even if most are far.
    typical = reach[len(reach) // 4] if len(reach) else 1.0
    scale = 2.0 ** -max(int(np.frexp(typical)[1]), -1000)
    with np.errstate(over="ignore"):
        framed *= scale
    return origin, scale, framed.clip(-BOX, BOX, out=framed)


def usual_groups(k: int, n_features: int) -> int:
    least_panels = ceil_div(_LEAST_GROUP_CYCLES, n_features + PANEL_CYCLES)
    return min(ceil_div(k, LANES * least_panels), _MOST_GROUPS)


def regrouped(layout: Layout, centres: Array, earlier: Array, scanned: float) -> Layout:
    """Put the centres that have moved in groups of their own, if that is worth losing the bounds.

    One moving centre loosens its whole group's bounds. With many features, nearness hardly tells
    centres apart, and groups that stand still spare more. `scanned` is the share that bounds left.
    """
    if len(layout.guides) or layout.n_groups < FEWEST_TO_RULE_OUT:
        return layout
    if scanned < _LEAST_SCANNED + _LEAST_SAVING:
        return layout
    moved = (centres != earlier).any(axis=1)
    if not moved.any() or scanned < moved.mean() + _LEAST_SAVING:
        return layout
    members, slots = layout.members.copy(), layout.members[: len(moved)]
    members[: len(moved)] = slots[np.argsort(moved[slots], kind="stable")]
    return replace(layout, members=members)


def _neighbours_together(centres: Array, members: Array, size: int) -> Array:
    """Order `members` so that each run of `size` is compact, by halving along the widest axis."""
    if len(members) <= size:
        return members
    cloud = centres[members]
    cloud -= cloud.mean(axis=0)
    cloud /= np.abs(cloud).max() or 1
    along = np.einsum("ij,j->i", cloud, cloud[np.einsum("ij,ij->i", cloud, cloud).argmax()])
    for _ in range(2):  # Power iteration.
        axis = np.einsum("i,ij->j", along / (np.abs(along).max() or 1), cloud)
        along = np.einsum("ij,j->i", cloud, axis)
    cut = ceil_div(len(members), size) // 2 * size
    halves = np.split(members[np.argsort(along)], [cut])
    return np.concatenate([_neighbours_together(centres, half, size) for half in halves])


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
