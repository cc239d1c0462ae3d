"""What stays fixed while centres move: their groups, the filter's frame and its precision.

A layout only affects speed. Any layout gives the definition's labels for any centres.
"""

import uuid
from dataclasses import dataclass, field, replace

import numpy as np

from kmeans_dask.devices.cpu.precision import float32_error, int16_error
from kmeans_dask.devices.cpu.vectors import HAS_PAIR_PRODUCTS, LANES
from kmeans_dask.exact.arrays import Array, ceil_div

#: Multiply-adds a row spends on a group, below which a bound saves less than it costs to keep.
_LEAST_GROUP_WORK = 128
#: Beyond this, checking a row's bounds is itself a large cost.
_MOST_GROUPS = 64
#: Centres looked at to place the origin and to judge their spacing: enough for a median.
_PROBES = 64
#: With fewer groups, ruling some out cannot save much.
_FEWEST_TO_RULE_OUT = 4
#: After regrouping, bounds leave about the moving centres' share of the scans, and at least this.
_LEAST_SCANNED = 1 / 4
#: The share of a full pass that regrouping must save, to repay that pass in three iterations.
_LEAST_SAVING = 1 / 3


@dataclass(frozen=True, eq=False)
class Layout:
    members: Array  #: The centre in each slot of each panel, or -1.
    group_panels: int  #: Panels in a group.
    origin: Array  #: The filter works on (x - origin) * scale.
    scale: float
    pairs: bool  #: Whether the filter runs in int16 and not in float32.
    distant_groups: bool  #: Whether most groups are far from any one centre.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def n_groups(self) -> int:
        return ceil_div(len(self.members), LANES * self.group_panels)

    @property
    def error(self) -> float:
        return (int16_error if self.pairs else float32_error)(len(self.origin))


def plan_layout(
    centres: Array,
    most_groups: int | None = None,
    pairs: bool | None = None,
    small_groups: bool = False,
) -> Layout:
    """Lay out centres for the filter. Its error grows with the distance from the origin."""
    k, d = centres.shape
    origin = np.median(centres[:: ceil_div(k, _PROBES)], axis=0)
    centred = centres - origin
    reach = np.abs(centred).max(axis=1)
    typical = np.median(reach[reach > 0]) if reach.any() else 1.0
    scale = 2.0 ** -max(int(np.frexp(typical)[1]), -1000)
    with np.errstate(over="ignore"):
        framed = np.clip(centred * scale, -1e9, 1e9).astype(np.float32)
    pairs = _int16_pays(framed) if pairs is None else pairs

    panels = ceil_div(k, LANES)
    words = ceil_div(d, 2) if pairs else d
    most_groups = _MOST_GROUPS if most_groups is None else max(1, min(most_groups, _MOST_GROUPS))
    least_panels = 1 if small_groups else _least_group_panels(words)
    group_panels = max(least_panels, ceil_div(panels, most_groups))
    group_panels = min(group_panels, panels)
    members = np.full(panels * LANES, -1, np.int32)
    members[:k] = _neighbours_together(framed, np.arange(k), group_panels * LANES)
    distant = panels >= _FEWEST_TO_RULE_OUT * group_panels and _mostly_distant(framed)
    return Layout(members, group_panels, origin, scale, pairs, distant)


def _least_group_panels(words: int) -> int:
    return ceil_div(_LEAST_GROUP_WORK, words + 4)  # Four comparisons follow a panel's products.


def usual_groups(k: int, n_features: int) -> int:
    return min(ceil_div(k, LANES * _least_group_panels(n_features)), _MOST_GROUPS)


def regrouped(layout: Layout, moved: Array, scanned: float) -> Layout:
    """Put the centres that `moved` in groups of their own, if that is worth losing the bounds.

    One moving centre loosens its whole group's bounds. With many features, nearness hardly tells
    centres apart, and groups that stand still spare more. `scanned` is the share that bounds left.
    """
    if layout.distant_groups or layout.n_groups < _FEWEST_TO_RULE_OUT or not moved.any():
        return layout
    if scanned < max(moved.mean(), _LEAST_SCANNED) + _LEAST_SAVING:
        return layout
    members, slots = layout.members.copy(), layout.members[: len(moved)]
    members[: len(moved)] = slots[np.argsort(moved[slots], kind="stable")]
    return replace(layout, members=members, token=uuid.uuid4().hex)


def _int16_pays(centres: Array) -> bool:
    """int16 halves the products but adds work per row, and must still tell centres apart."""
    k, d = centres.shape
    if not HAS_PAIR_PRODUCTS or d < 2 * LANES or k < 3 * LANES:
        return False
    norms, _, to_neighbour = _spacing(centres, _PROBES)
    # The share of rows in doubt is about the error over the gap, and a recheck costs ten scans.
    return bool(np.quantile(to_neighbour - 256 * int16_error(d) * norms, 0.1) > 0)


def _mostly_distant(centres: Array) -> bool:
    """Whether most centres are over three times as far from one as its neighbour is."""
    _, gaps, to_neighbour = _spacing(centres, _PROBES // 4)
    return bool(np.mean(gaps > 9 * to_neighbour[:, None]) > 0.5)


def _spacing(centres: Array, probes: int) -> tuple[Array, Array, Array]:
    """For a few centres, the squared distances to the origin, to each centre and to the nearest."""
    step = ceil_div(len(centres), probes)
    norms = np.einsum("ij,ij->i", centres, centres)
    gaps = norms[::step, None] + norms - 2 * np.einsum("ij,kj->ik", centres[::step], centres)
    return norms[::step], gaps, np.partition(gaps, 1, axis=1)[:, 1]


def _neighbours_together(centres: Array, members: Array, size: int) -> Array:
    """Order `members` so that each run of `size` is compact, by halving along the widest axis."""
    if len(members) <= size:
        return members
    cloud = centres[members]
    cloud = cloud - cloud.mean(axis=0)
    along = np.einsum("ij,j->i", cloud, cloud[np.einsum("ij,ij->i", cloud, cloud).argmax()])
    for _ in range(2):  # Power iteration.
        axis = np.einsum("i,ij->j", along / (np.abs(along).max() or 1), cloud)
        along = np.einsum("ij,j->i", cloud, axis)
    cut = ceil_div(len(members), size) // 2 * size
    halves = np.split(members[np.argsort(along)], [cut])
    return np.concatenate([_neighbours_together(centres, half, size) for half in halves])
