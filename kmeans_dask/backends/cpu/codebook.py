"""Grouping the centres, and packing them into a `Codebook` for a filter.

A `CodebookLayout` is planned once, and lasts while the centres move. The codebook is packed again
in each iteration, by each process that uses it. A layout affects only speed: any layout gives the
reference's labels for any centres.
"""

import uuid
from dataclasses import dataclass, field, replace

import numpy as np

from kmeans_dask.backends.cpu import filters
from kmeans_dask.backends.cpu.compiler import compiled
from kmeans_dask.backends.cpu.distances import as_panels, own_costs
from kmeans_dask.backends.cpu.filters import PANEL_CYCLES, Filter, choose_filter
from kmeans_dask.backends.cpu.rows import RawRows, aligned, as_rows
from kmeans_dask.backends.cpu.simd import HAS_SHORT_SUMS, LANES, RUN_WORDS
from kmeans_dask.backends.cpu.tiles import FLOAT32, INT8, INT16, PCA, Codebook, to_components
from kmeans_dask.backends.reference.arrays import Array, ceil_div, frozen
from kmeans_dask.backends.reference.distances import BOX, SMALLEST_DISTANCE

#: If filtering a row against a group takes fewer CPU cycles, a bound costs more than it saves.
_LEAST_GROUP_CYCLES = 96
#: With more groups than this, checking a row's bounds is itself a large cost.
_MOST_GROUPS = 64
#: With fewer groups than this, skipping some of them cannot save much.
_FEWEST_GROUPS_TO_SKIP = 4
#: With fewer features, groups of nearby centres are skipped more often than groups of slow ones.
_FEWEST_REGROUPED_FEATURES = 64
#: Vector operations per 16 rows, up to which the transposed filter was measured to be the faster.
_TRANSPOSED_MOST_WORK = 2000
#: A row that the transposed filter leaves undecided is filtered twice, so only few may be.
_TRANSPOSED_MOST_UNDECIDED = 0.1
#: The origin is the median of a sample of this many centres.
_ORIGIN_SAMPLE = 64


@dataclass(frozen=True, eq=False)
class CodebookLayout:
    """The parts of a codebook that stay fixed while centres move: groups, scaling and filter."""

    ids: Array  #: The index of the centre in each slot of each panel, or -1.
    starts: Array  #: Each group's first panel, followed by the number of panels.
    origin: Array  #: The filter works on (x - origin) × scale.
    scale: float
    filter: Filter
    group_means: Array  #: Empty unless groups are far enough apart for Elkan's bounds to help.
    is_transposed: bool = False  #: Whether rows first go through the transposed filter.
    #: Equal for two layouts that pack rows in the same way and have the same number of groups.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def n_groups(self) -> int:
        return len(self.starts) - 1


def plan_layout(
    centres: Array, most_groups: int | None, keeps_rows: bool, filter_: Filter | None
) -> CodebookLayout:
    """Return a layout that puts centres that are near one another in groups of whole panels.

    `most_groups` limits the number of groups, since a row may store one bound for each.
    `keeps_rows` says that rows are converted for the filter once, for many iterations. Unless
    `filter_` is given, a trial chooses the filter.
    """
    k, (origin, scale, scaled) = len(centres), _origin_and_scale(centres)
    filter_ = filter_ or choose_filter(scaled, keeps_rows)
    panels = ceil_div(k, LANES)
    # Each centre takes d products and six comparisons. Transposing the rows takes the rest.
    work = k * (len(origin) + 6) + 3 * LANES * len(origin)
    is_decisive = filter_.undecided_fraction < _TRANSPOSED_MOST_UNDECIDED
    is_transposed = filter_.kind == FLOAT32 and is_decisive and work <= _TRANSPOSED_MOST_WORK
    most_groups = _MOST_GROUPS if most_groups is None else max(1, min(most_groups, _MOST_GROUPS))
    least_panels = ceil_div(_LEAST_GROUP_CYCLES, filter_.words + PANEL_CYCLES)
    group_panels = min(max(least_panels, ceil_div(panels, most_groups)), panels)
    starts = np.append(np.arange(0, panels, group_panels), panels)
    ids = np.full(panels * LANES, -1, np.int32)
    ids[:k] = _neighbours_together(scaled.astype(np.float32), np.arange(k), group_panels * LANES)
    group_means = centres[:0]
    if filter_.is_spread_out and len(starts) > _FEWEST_GROUPS_TO_SKIP:
        groups = np.split(ids[:k], starts[1:-1] * LANES)
        group_means = np.array([centres[group].mean(axis=0) for group in groups])
    return CodebookLayout(ids, starts, origin, scale, filter_, group_means, is_transposed)


def inverted_list_layout(centres: Array, parents: Array, n_probe: int) -> CodebookLayout:
    """Return a layout in which the centres that have the same parent form one group.

    `parents` gives each centre's parent, which is the index of its inverted list. `n_probe` is the
    number of lists that a row searches, and affects only the choice of filter.
    """
    origin, scale, scaled = _origin_and_scale(centres)
    sizes = np.bincount(parents)
    starts = np.append(0, np.cumsum((sizes + LANES - 1) // LANES))
    ids = np.full(starts[-1] * LANES, -1, np.int32)
    empty_slots_before = np.repeat(starts[:-1] * LANES - sizes.cumsum() + sizes, sizes)
    ids[np.arange(len(parents)) + empty_slots_before] = np.argsort(parents, kind="stable")
    filter_ = choose_filter(scaled, False, starts[-1] * min(1, n_probe / len(sizes)))
    return CodebookLayout(ids, starts, origin, scale, filter_, centres[:0])


def ordered_layout(others: Array) -> CodebookLayout:
    """Return a layout that keeps the vectors `others` in their order, as one group of centres.

    It is for a search for near-duplicates, and uses the coarsest filter that keeps every feature.
    Such a search has a small radius, so even that filter rejects nearly every pair.
    """
    k, d = others.shape
    origin, scale, _ = _origin_and_scale(others[:: ceil_div(k, _ORIGIN_SAMPLE)])
    ids = np.append(np.arange(k), np.full(-k % LANES, -1)).astype(np.int32)
    starts, coarsest = np.array([0, ceil_div(k, LANES)]), list(filters.full_width_filters(d))[-1]
    return CodebookLayout(ids, starts, origin, scale, coarsest, others[:0])


def _origin_and_scale(centres: Array) -> tuple[Array, float, Array]:
    """Return an origin, a scale, and the centres as the filters see them: (c - origin) × scale.

    A filter's error grows with the distance from the origin, so the origin is the median of a
    sample of the centres. The scale is a power of two, and the scaled centres are clipped to
    ±`BOX`.
    """
    sample = np.sort(centres[:: ceil_div(len(centres), _ORIGIN_SAMPLE)], axis=0)
    origin = sample[len(sample) // 2] / 2 + sample[(len(sample) - 1) // 2] / 2
    scaled = centres - origin
    extents = np.sort(np.abs(scaled).max(axis=1))
    extents = extents[extents > 0]
    # The lower quartile, so that the scale suits the near centres even if most are far.
    typical = extents[len(extents) // 4] if len(extents) else 1.0
    scale = 2.0 ** -max(int(np.frexp(typical)[1]), -1000)
    with np.errstate(over="ignore"):
        scaled *= scale
    return origin, scale, scaled.clip(-BOX, BOX, out=scaled)


def usual_groups(k: int, n_features: int) -> int:
    """Return how many groups `k` centres form for the float32 filter, if memory is not limited."""
    least_panels = ceil_div(_LEAST_GROUP_CYCLES, n_features + PANEL_CYCLES)
    return min(ceil_div(k, LANES * least_panels), _MOST_GROUPS)


def regrouped(layout: CodebookLayout, centres: Array, earlier: Array) -> CodebookLayout:
    """Return a layout whose groups hold centres that have moved about equally far from `earlier`.

    A centre that moves far loosens the distance bounds of its whole group. With many features, a
    group of slow centres is therefore skipped more often than a group of nearby ones. `layout` is
    returned unchanged if there are few features, or one group, or if the groups lie far apart.
    """
    is_wide = centres.shape[1] >= _FEWEST_REGROUPED_FEATURES
    if len(layout.group_means) or layout.n_groups == 1 or not is_wide:
        return layout
    ids, k = layout.ids.copy(), len(centres)
    ids[:k] = own_costs(centres, earlier, np.arange(k)).argsort()
    return replace(layout, ids=ids)


def _neighbours_together(centres: Array, ids: Array, size: int) -> Array:
    """Return `ids` reordered so that each consecutive group of `size` holds nearby centres.

    `ids` are indices into `centres`. Those centres are split in two along their principal axis, and
    then each half is split in the same way.
    """
    if len(ids) <= size:
        return ids
    cloud = centres[ids]
    cloud -= cloud.mean(axis=0)
    cloud /= np.abs(cloud).max() or 1
    along = np.einsum("ij,j->i", cloud, cloud[np.einsum("ij,ij->i", cloud, cloud).argmax()])
    for _ in range(2):  # Power iteration.
        axis = np.einsum("i,ij->j", along / (np.abs(along).max() or 1), cloud)
        along = np.einsum("ij,j->i", cloud, axis)
    cut = ceil_div(len(ids), size) // 2 * size
    halves = np.split(ids[np.argsort(along)], [cut])
    return np.concatenate([_neighbours_together(centres, half, size) for half in halves])


def pack_codebook(centres: Array, layout: CodebookLayout) -> Codebook:
    """Return the centres, converted for the layout's filter and arranged in its panels."""
    (k, d), filter_ = centres.shape, layout.filter
    panels = int(layout.starts[-1]) + ceil_div(len(layout.group_means), LANES)
    # A 32-bit lane holds two sums of int8 products in int16 with AVX2, or else one in int32.
    sum_type, n_sums = (np.int16, 2) if HAS_SHORT_SUMS else (np.int32, 1)
    book = Codebook(
        panels=aligned((panels, filter_.words, LANES), np.float32),
        bias=np.full(panels * LANES, np.inf, np.float32),  # An empty slot is never the nearest.
        slack=np.zeros(panels * LANES, np.float32),
        steps=np.zeros(panels * LANES, np.float32),
        offsets=np.zeros((panels, ceil_div(filter_.words, RUN_WORDS), LANES, n_sums), sum_type),
        ids=frozen(layout.ids, np.int32),
        starts=np.append(layout.starts, panels),
        n_groups=layout.n_groups,
        centres=frozen(centres, np.float64),
        group_of=np.empty(k, np.uint32),
        origin=aligned((d,), np.float64),
        scale=layout.scale,
        filter=filter_.kind,
        is_transposed=layout.is_transposed,
        error=filter_.error,
        underflow=filters.underflow_error(d, layout.scale),
        basis=aligned((ceil_div(len(filter_.components), LANES), d, LANES), np.float32),
        extremes=np.zeros(2, np.float32),
    )
    book.origin[:] = layout.origin
    if filter_.kind == PCA:  # The last slot holds zeros. Its word is for the residual's length.
        book.basis[:] = as_panels(np.vstack([filter_.components, np.zeros(d)]))
    scratch = aligned((d,), np.float32), aligned((filter_.words,), np.float32)
    _pack(book, as_rows(book.centres), as_rows(layout.group_means), *scratch)
    return book


@compiled
def _pack(book: Codebook, centres: RawRows, means: RawRows, floats: Array, words: Array) -> None:
    """Convert the centres for the filter, and write them to the arrays of `book`.

    `means` holds the mean of each group of centres, or is empty. The means go in the slots after
    the centres. `floats` and `words` are scratch space for one vector.
    """
    group, n_slots = 0, len(book.ids)
    for slot in range(n_slots + means.n_rows):
        rows, index = (centres, book.ids[slot]) if slot < n_slots else (means, slot - n_slots)
        if index < 0:
            continue
        while slot >= book.starts[group + 1] * LANES:
            group += 1
        if slot < n_slots:
            book.group_of[index] = group
        scaled = words if book.filter == FLOAT32 else floats
        norm = filters.shift_and_scale(rows, index, book, scaled)
        book.bias[slot], book.slack[slot] = filters.bias_and_slack(norm, book.error)
        if book.filter == INT8:
            book.steps[slot] = -2 * filters.centre_to_int8(book, floats, slot, words)
        elif book.filter == INT16:
            book.steps[slot] = -2 * filters.to_int16(floats, norm, words)
        else:
            if book.filter == PCA:
                to_components(book, floats, norm, words)
            for j in range(len(words)):
                words[j] *= -2
        for j in range(len(words)):
            book.panels[slot // LANES, j, slot % LANES] = words[j]


def centre_drift(book: Codebook, earlier: Array) -> Array:
    """Return an upper bound on how far each centre of `book` is from its row in `earlier`.

    The distances are multiplied by `book.scale`, like all the filter's bounds.
    """
    moved = np.sqrt(own_costs(book.centres, earlier, np.arange(len(earlier)))) + SMALLEST_DISTANCE
    with np.errstate(over="ignore", under="ignore"):
        drift = moved * book.scale * (1 + 2.0**-22) + 2.0**-100
    # The drift stays finite, so that subtracting it from an infinite bound does not give NaN.
    return np.minimum(drift, 1e38).astype(np.float32)
