"""`exact.cluster_sums`, compiled. Searches move a row as soon as they change its label."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.devices.cpu.compiler import Index, compiled, inlined
from kmeans_dask.devices.cpu.rows import RowReader, Rows, as_rows
from kmeans_dask.devices.cpu.vectors import F64, I64, Vectors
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
    divide(
        np.require(sums.limbs, requirements="W"),
        sums.weights(),
        frozen(fallback, np.float64),
        found,
    )
    return found


@intrinsic
def _move(_: Any, sums: Any, rows: Any, index: Any, weight: Any, source: Any, target: Any) -> Any:
    """A vector of the row at a time, through all the limbs. The weight follows as a value."""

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
            v.cover(d, lambda start, lanes: move(reader.load(element, start, lanes=lanes), start))

        reader.by_type(move_values)
        move(v.constant(F64, [1.0]), d)

    whole_number = types.int64
    return types.void(sums, rows, whole_number, types.float64, whole_number, whole_number), generate


@inlined
def move_row(
    sums: ClusterSums, rows: Rows, index: int, weight: float, source: int, target: Index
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
        if sources[i] != targets[i]:
            move_row(sums, rows, i, weights[i] if len(weights) else 1.0, sources[i], targets[i])


@compiled
def divide(limbs: Array, weights: Array, fallback: Array, means: Array) -> None:
    for c in range(len(limbs)):
        weight, mean, own = weights[c], means[c], limbs[c]
        if not weight > 0:
            for j in range(len(mean)):
                mean[j] = fallback[c, j]
            continue
        _divide_row(own, weight, mean)


@intrinsic
def _divide_row(_: Any, limbs: Any, weight: Any, out: Any) -> Any:
    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, build)
        parts, means = v.data(limbs, arguments[0]), v.data(out, arguments[2])
        n_limbs, width = (v.length(limbs, arguments[0], axis) for axis in (0, 1))

        def divide_lanes(start: Any, lanes: int) -> None:
            weights, zeros = v.spread(arguments[1], lanes), v.spread(F64(0), lanes)
            total, error = v.variable(zeros), v.variable(zeros)
            with cgutils.for_range(build, n_limbs) as loop:
                part = v.load(v.at(v.at(parts, loop.index, width), start), F64, lanes)
                before = build.load(total)
                after = build.fadd(before, part)
                added = build.fsub(after, before)
                lost = build.fsub(before, build.fsub(after, added)), build.fsub(part, added)
                build.store(build.fadd(build.load(error), build.fadd(*lost)), error)
                build.store(after, total)
            mean = build.fdiv(build.load(total), weights)
            terms = [build.fneg(mean), weights, build.load(total)]
            left = build.fadd(v.call(f"llvm.fma.v{lanes}f64", mean.type, terms), build.load(error))
            v.store(build.fadd(mean, build.fdiv(left, weights)), v.at(means, start))

        v.cover(v.length(out, arguments[2], 0), divide_lanes)

    return types.void(limbs, types.float64, out), generate
