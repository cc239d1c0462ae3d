"""What the machine can do at best, on all cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from dask.system import CPU_COUNT
from numba.core import cgutils
from numba.extending import intrinsic

from benchmarks.harness import timed
from kmeans_dask.backends.cpu.simd import F32, LANES, TILE_ROWS, Vectors

#: Independent sums: enough to hide the latency, and few enough to stay in registers.
_CHAINS, _STEPS = 3 * TILE_ROWS // 2, 10**8


@intrinsic
def _multiply_adds(_: Any, x: Any, steps: Any) -> Any:
    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v = Vectors(context, build)
        totals = [v.variable(v.constant(F32, range(i, i + LANES))) for i in range(_CHAINS)]
        factor = v.broadcast(arguments[0])
        with cgutils.for_range(build, arguments[1]):
            for total in totals:
                build.store(v.multiply_add(build.load(total), factor, factor), total)
        for total in totals[1:]:
            build.store(build.fadd(build.load(total), build.load(totals[0])), totals[0])
        return v.sum_lanes(build.load(totals[0]))

    return numba.float32(numba.float32, numba.int64), generate


def _on_every_core(work: Callable[[Any], Any], inputs: list[Any]) -> float:
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        return timed(lambda: list(pool.map(work, inputs)), 5)[0]


def arithmetic() -> float:
    """float32 operations a second, in multiply-adds that never leave the registers."""
    spin = numba.njit(nogil=True)(lambda x: _multiply_adds(x, _STEPS))
    return CPU_COUNT * 2 * LANES * _CHAINS * _STEPS / _on_every_core(spin, [0.5] * CPU_COUNT)


def bandwidth() -> float:
    """Bytes a second, with each core reading an array of its own."""
    arrays = [np.ones(2**27, np.int32) for _ in range(CPU_COUNT)]
    return CPU_COUNT * arrays[0].nbytes / _on_every_core(np.max, arrays)
