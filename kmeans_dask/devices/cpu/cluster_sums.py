"""`exact.cluster_sums`, compiled. Searches move a row as soon as they change its label."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.compiler import compiled, inlined
from kmeans_dask.devices.cpu.rows import RowReader, Rows, as_rows
from kmeans_dask.devices.cpu.vectors import F64, I64, LANES, Vectors, fused_multiply_add
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.cluster_sums import ClusterSums

#: For a search that wants labels alone.
NO_SUMS = ClusterSums.zeros(0, np.empty((0, 0)))


def move_rows(
    sums: ClusterSums, rows: Array, weights: Array, sources: Array, targets: Array
) -> None:
    sources, targets = frozen(sources, np.int32), frozen(targets, np.int32)
    _move_all(sums, as_rows(rows), frozen(weights), sources, targets)


def means(sums: ClusterSums, fallback: Array) -> Array:
    found = np.empty(fallback.shape)
    scratch = np.empty(fallback.shape[1])
    _divide(frozen(sums.limbs), sums.weights(), frozen(fallback, np.float64), scratch, found)
    return found


@intrinsic
def _move(_: Any, sums: Any, rows: Any, index: Any, weight: Any, source: Any, target: Any) -> Any:
    """A vector of the row at a time, through all the limbs. The weight follows as one more value."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        fields, d = v.fields(sums, arguments[0]), v.fields(rows, arguments[1])["n_features"][1]
        n_limbs, width = (v.length(*fields["splitters"], axis) for axis in (0, 1))
        losses, gains = (v.at(v.data(*fields["limbs"]), c, n_limbs, width) for c in arguments[4:])
        is_leaving = build.icmp_signed(">=", arguments[4], I64(0))
        reader = RowReader(v, rows, arguments[1], build.mul(arguments[2], d))

        def move(values: Any, start: Any) -> None:
            lanes = values.type.count
            rest = v.variable(build.fmul(values, v.spread(arguments[3], lanes)))
            with cgutils.for_range(build, n_limbs) as loop:
                offset = build.add(start, build.mul(loop.index, width))
                gain, loss = v.at(gains, offset), v.at(losses, offset)
                splitters = v.load(v.at(v.data(*fields["splitters"]), offset), F64, lanes)
                part = build.fsub(build.fadd(build.load(rest), splitters), splitters)
                build.store(build.fsub(build.load(rest), part), rest)
                v.store(build.fadd(v.load(gain, F64, lanes), part), gain)
                with build.if_then(is_leaving):
                    v.store(build.fsub(v.load(loss, F64, lanes), part), loss)

        def move_values(element: Any) -> None:
            done = I64(0)
            for lanes in (LANES, 4, 1):
                end = build.and_(d, I64(-lanes))
                with cgutils.for_range_slice(build, done, end, I64(lanes)) as (start, _):
                    move(reader.load(element, start, lanes=lanes), start)
                done = end

        reader.by_type(move_values)
        move(v.constant(F64, [1.0]), d)

    whole_number = types.int64
    return types.void(sums, rows, whole_number, types.float64, whole_number, whole_number), generate


@inlined
def move_row(
    sums: ClusterSums, rows: Rows, index: int, weight: float, source: int, target: int
) -> None:
    """Add a row to cluster `target`, and take it from `source` unless that is negative."""
    sums.counts[target] += 1
    if source >= 0:
        sums.counts[source] -= 1
    _move(sums, rows, index, weight, source, target)


@compiled
def _move_all(
    sums: ClusterSums, rows: Rows, weights: Array, sources: Array, targets: Array
) -> None:
    for i in range(rows.n_rows):
        move_row(sums, rows, i, weights[i] if len(weights) else 1.0, sources[i], targets[i])


@compiled
def _divide(limbs: Array, weights: Array, fallback: Array, errors: Array, means: Array) -> None:
    for c in range(len(limbs)):
        totals, weight = means[c], weights[c]
        for j in range(len(totals)):
            totals[j], errors[j] = 0 if weight > 0 else fallback[c, j], 0
        if weight > 0:
            for parts in limbs[c]:
                for j in range(len(totals)):
                    before = totals[j]
                    total = totals[j] = before + parts[j]
                    added = total - before
                    errors[j] += (before - (total - added)) + (parts[j] - added)
            for j in range(len(totals)):
                mean = totals[j] / weight
                remainder = fused_multiply_add(-mean, weight, totals[j]) + errors[j]
                totals[j] = mean + remainder / weight
