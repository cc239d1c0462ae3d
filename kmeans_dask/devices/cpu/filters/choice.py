"""Choosing the filter that should cost least, with some of the centres standing in for rows.

A coarser filter scans faster, and leaves more centres to be measured in float64. Costs are in
cycles, roughly, of a CPU that takes one for a word against a panel.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kmeans_dask.devices.cpu.direct import costs
from kmeans_dask.devices.cpu.filters import int8
from kmeans_dask.devices.cpu.filters.base import Filter
from kmeans_dask.devices.cpu.filters.float32 import Float32
from kmeans_dask.devices.cpu.filters.int16 import Int16
from kmeans_dask.devices.cpu.filters.leading import Leading, leading_components
from kmeans_dask.devices.cpu.packed import LEADING
from kmeans_dask.devices.cpu.vectors import HAS_PAIR_PRODUCTS, HAS_QUAD_PRODUCTS, LANES
from kmeans_dask.exact.arrays import Array, ceil_div

#: Enough to tell a filter that leaves one candidate from one that leaves several.
_PROBES = 16
#: Centres that are appraised: so many of those nearest the probes, and so many that stand for all.
_MOST_CENTRES = 512
#: Comparisons follow a panel's products.
PANEL_CYCLES = 6
#: A row in doubt takes branches that the CPU cannot foresee.
_DOUBT_CYCLES = 200
#: Measuring a centre waits for memory, besides half a cycle for each feature.
_MEASURING_CYCLES = 80
_LEADING_WORDS = (LANES, 2 * LANES, 4 * LANES)
#: The leading components are tried if they leave at most this share of the features, and if there
#: are so many centres for each: projecting a row costs as much as a centre for each.
_LEADING_SHARE, _CENTRES_PER_COMPONENT = 1 / 4, 8
#: With fewer groups, ruling some out cannot save much.
FEWEST_TO_RULE_OUT = 4
#: The share of the panels that a row meets, if distant groups are ruled out.
_NEAR_SHARE = 1 / 4


class Choice(NamedTuple):
    filter: Filter
    doubtful_share: float  #: Of the rows.
    is_spread_out: bool  #: Whether most centres are far from any one, beside its neighbour.


def choose_filter(centres: Array, keeps_rows: bool, panels_met: float | None = None) -> Choice:
    """`centres` are in the frame. `keeps_rows` says that rows are packed once for many searches."""
    k, d = centres.shape
    places = np.arange(0, k, ceil_div(k, _PROBES))
    probes = centres[places]
    gaps = costs(centres, probes).T.copy()
    gaps[gaps == 0] = np.inf  # A probe's own centre, and its twins.
    nearest = gaps.min(axis=1, keepdims=True)
    if not np.isfinite(nearest).all():
        return Choice(Float32(d), 0, False)
    is_spread_out = bool(np.mean(gaps > 9 * nearest) > 0.5)
    near, counts = _appraised_centres(gaps)
    panels = ceil_div(k, LANES)
    met = panels_met or (max(min(panels, 4), panels * _NEAR_SHARE) if is_spread_out else panels)

    def appraised(filter_: Filter) -> tuple[float, Choice]:
        doubt = 2 * filter_.doubt(probes, centres[near])
        # Rows also lie between centres, where the gap to the second is smaller than a probe's.
        between = np.minimum(1, 2 * doubt[range(len(probes)), gaps[:, near].argmin(1)] / nearest.T)
        rivals = ((gaps[:, near] - doubt <= nearest) * counts).sum(axis=1) - 1 + between[0]
        doubtful = float(np.minimum(rivals, 1).mean())
        measured = rivals.mean() + (1 if filter_.code == LEADING else doubtful)
        panel = filter_.words + PANEL_CYCLES
        cycles = met * panel + filter_.packing_cycles * (not keeps_rows)
        cycles += doubtful * (_DOUBT_CYCLES + 2 * min(panels, 4) * panel)
        return cycles + measured * (d / 2 + _MEASURING_CYCLES), Choice(
            filter_, doubtful, is_spread_out
        )

    return min(map(appraised, _filters_for(centres)), key=lambda appraisal: appraisal[0])[1]


def _appraised_centres(gaps: Array) -> tuple[Array, Array]:
    """Their numbers, and for how many centres each stands."""
    k, per_probe = gaps.shape[1], _MOST_CENTRES // _PROBES
    counts, stride = np.zeros(k), ceil_div(k, _MOST_CENTRES)
    counts[::stride] = stride
    if stride > 1:
        counts[np.argpartition(gaps, per_probe)[:, :per_probe]] = 1
    return np.flatnonzero(counts), counts[counts > 0]


def coarsest_filter(n_features: int) -> Filter:
    return list(_whole_filters(n_features))[-1]


def _whole_filters(d: int) -> Iterator[Filter]:
    yield Float32(d)
    if HAS_PAIR_PRODUCTS and d >= LANES:
        yield Int16(d)
    if HAS_QUAD_PRODUCTS and LANES <= d <= int8.MOST_FEATURES:
        yield int8.Int8(d)


def _filters_for(centres: Array) -> Iterator[Filter]:
    k, d = centres.shape
    yield from _whole_filters(d)
    most = min(d * _LEADING_SHARE, k / _CENTRES_PER_COMPONENT)
    if sizes := [words for words in _LEADING_WORDS if words <= most]:
        components = leading_components(centres[:: ceil_div(k, _MOST_CENTRES)], sizes[-1] - 1)
        yield from (Leading(d, components[: words - 1]) for words in sizes)
