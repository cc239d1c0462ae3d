"""SIMD instructions for compiled code, written as LLVM IR.

A vector has `LANES` lanes on every CPU, and LLVM splits it into registers of the host's width. So
data has one layout everywhere, and only the number of rows held in registers depends on the CPU.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Annotated, Any, get_args

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kmeans_dask.backends.cpu.compiler import FEATURES

LANES = 16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
SHORTS = ir.VectorType(I16, 2 * LANES)
#: Annotations for the scalar parameters and the results of `vector_code` functions.
Int = Annotated[Any, types.int64]
Single = Annotated[Any, types.float32]
Double = Annotated[Any, types.float64]

#: Rows in a tile. Their running sums fill eight vector registers, which hides an add's latency.
TILE_ROWS = 8 if "+avx512f" in FEATURES else 4 if {"+avx", "+neon"} & set(FEATURES) else 2
#: Whether the CPU multiplies int16 values at twice the rate of float32 values (AVX2).
HAS_PAIR_PRODUCTS = "+avx2" in FEATURES
_IS_WIDE = "+avx512bw" in FEATURES
_HAS_VNNI, _HAS_SDOT = bool({"+avx512vnni", "+avxvnni"} & set(FEATURES)), "+dotprod" in FEATURES
#: Whether the CPU multiplies int8 values at four times the rate of float32 values.
HAS_QUAD_PRODUCTS = HAS_PAIR_PRODUCTS or _HAS_SDOT
#: Whether it must add those products in int16, as AVX2 does without VNNI.
HAS_SHORT_SUMS = HAS_PAIR_PRODUCTS and not _HAS_VNNI
#: The largest int8 code. AVX2 saturates a sum of two products, and 2 × 180 × 90 is just below that.
INT8_STEPS = 90 if HAS_SHORT_SUMS else 127
#: The byte that stands for zero in a row. x86 needs unsigned bytes there, and `sdot` signed ones.
ZERO_POINT = 0 if _HAS_SDOT else INT8_STEPS
#: The words whose int8 products go into one sum. A longer run in int16 would need coarser codes.
RUN_WORDS = 16 if HAS_SHORT_SUMS else 2**14


def vector_code(emit: Callable[..., Any]) -> Any:
    """Turn a function that emits LLVM IR into a function that compiled code can call.

    `emit` takes a `Vectors` and then the caller's arguments, as `Vectors.unpack` returns them. A
    scalar is first cast to the type in its annotation, such as `Int`.
    """
    declared = inspect.signature(emit)
    annotations = [parameter.annotation for parameter in declared.parameters.values()][1:]

    def numba_type(annotation: Any, default: Any) -> Any:
        return get_args(annotation)[1] if get_args(annotation) else default

    @functools.wraps(emit)
    def define(_: Any, *given_types: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            v = Vectors(context, builder)
            return emit(v, *map(v.unpack, signature.args, arguments))

        result_type = numba_type(declared.return_annotation, types.void)
        return result_type(*map(numba_type, annotations, given_types)), generate

    return intrinsic(define)


class Vectors:
    """An emitter of vector operations. It wraps the LLVM builder of the function being compiled."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def unpack(self, kind: Any, value: Any) -> Any:
        """Expose an array's `data` pointer and `shape`, or a named tuple's fields, as attributes.

        `kind` is the value's Numba type. A scalar is returned as it is.
        """
        if isinstance(kind, types.Array):
            get = functools.partial(self.context.data_model_manager[kind].get, self.builder, value)
            shape = cgutils.unpack_tuple(self.builder, get("shape"))
            return SimpleNamespace(data=get("data"), shape=shape)
        if isinstance(kind, types.BaseNamedTuple):
            fields = map(self.unpack, kind.types, cgutils.unpack_tuple(self.builder, value))
            return SimpleNamespace(**dict(zip(kind.fields, fields, strict=True)))
        return value

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        """Emit a loop over `range(start, stop, step)`, and yield its index."""
        start = I64(start) if isinstance(start, int) else start
        with cgutils.for_range_slice(self.builder, start, stop, I64(step)) as (index, _):
            yield index

    def cover(self, length: Any, work: Callable[[Any, int], None]) -> None:
        """Emit loops over exactly `length` values, in vectors of 16 lanes, then of 4, then of 1.

        `work(start, lanes)` is called to emit the body of each loop.
        """
        done = 0
        for lanes in (LANES, LANES // 4, 1):
            end = self.builder.and_(length, I64(-lanes))
            with self.loop(done, end, lanes) as start:
                work(start, lanes)
            done = end

    def at(self, pointer: Any, *factors: Any) -> Any:
        """Return `pointer`, advanced by as many elements as the product of `factors`."""
        offset = I64(1)
        for factor in factors:
            offset = self.builder.mul(offset, I64(factor) if isinstance(factor, int) else factor)
        return self.builder.gep(pointer, [offset], inbounds=True)

    def load(self, pointer: Any, element: Any, lanes: int = LANES) -> Any:
        vector = ir.VectorType(element, lanes)
        return self.builder.load(self.builder.bitcast(pointer, vector.as_pointer()), align=1)

    def load_some(self, pointer: Any, element: Any, count: Any, lanes: int = LANES) -> Any:
        """Load the first `count` lanes of a vector from memory, and set the other lanes to zero."""
        kind, limit = ir.VectorType(element, lanes), self.builder.trunc(count, I32)
        places = self.constant(I32, range(lanes))
        mask = self.builder.icmp_signed("<", places, self.broadcast(limit, lanes))
        arguments = [pointer, I32(1), mask, ir.Constant(kind, None)]
        return self.call(f"llvm.masked.load.v{lanes}{element.intrinsic_name}.p0", kind, arguments)

    def store(self, vector: Any, pointer: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=1)

    def prefetch(self, pointer: Any) -> None:
        address = self.builder.bitcast(pointer, cgutils.voidptr_t)
        self.call("llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(3), I32(1)])

    def constant(self, element: Any, values: Iterable[float]) -> Any:
        lanes = list(values)
        return ir.Constant(ir.VectorType(element, len(lanes)), lanes)

    def shuffle(self, first: Any, second: Any, lanes: Iterable[int]) -> Any:
        return self.builder.shuffle_vector(first, second, self.constant(I32, lanes))

    def joined(self, vectors: list[Any]) -> Any:
        """Concatenate vectors of equal length. The number of vectors must be a power of two."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.shuffle(a, b, range(2 * a.type.count)) for a, b in pairs]
        return vectors[0]

    def transposed(self, vectors: list[Any]) -> list[Any]:
        """Return the columns of a square matrix of vectors, by log₂ n perfect shuffles."""
        n, half = len(vectors), len(vectors) // 2
        low = [lane + side for lane in range(half) for side in (0, n)]
        high = [lane + half for lane in low]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [self.shuffle(a, b, lanes) for a, b in pairs for lanes in (low, high)]
        return vectors

    def broadcast(self, scalar: Any, lanes: int = LANES) -> Any:
        """Return a vector with `scalar` in every lane."""
        empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
        return self.shuffle(self.builder.insert_element(empty, scalar, I32(0)), empty, [0] * lanes)

    def variable(self, value: Any) -> Any:
        """Return a pointer to a value that a loop can change. LLVM keeps the value in registers."""
        return cgutils.alloca_once_value(self.builder, value)

    def call(self, name: str, result: Any, arguments: Sequence[Any]) -> Any:
        """Call the LLVM intrinsic `name`, whose return type is `result`."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def smaller(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered("<", a, b), a, b)

    def larger(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def multiply_add(self, a: Any, b: Any, total: Any) -> Any:
        """Return `total + a * b`, with one rounding if the CPU has fused multiply-add."""
        name = f"llvm.fmuladd.v{total.type.count}{total.type.element.intrinsic_name}"
        return self.call(name, total.type, [a, b, total])

    def add_product(self, variable: Any, a: Any, b: Any) -> None:
        """Add `a * b` to a `variable`, as `multiply_add` does."""
        self.builder.store(self.multiply_add(a, b, self.builder.load(variable)), variable)

    def halves(self, vector: Any) -> list[Any]:
        half = vector.type.count // 2
        return [self.shuffle(vector, vector, range(start, start + half)) for start in (0, half)]

    def fold_lanes(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Reduce a vector to a scalar, by combining its two halves until one lane is left."""
        while vector.type.count > 1:
            vector = combine(*self.halves(vector))
        return self.builder.extract_element(vector, I32(0))

    def sum_lanes(self, vector: Any) -> Any:
        return self.fold_lanes(vector, self.builder.fadd)

    def _in_parts(self, name: str, count: int, result: Any, *arguments: Any) -> Any:
        """Call an intrinsic on each of `count` equal parts of the vectors, and join the results."""
        kind, results = ir.VectorType(result.element, result.count // count), []
        for n in range(count):
            sizes = ((x, x.type.count // count) for x in arguments)
            parts = [self.shuffle(x, x, range(n * size, (n + 1) * size)) for x, size in sizes]
            results.append(self.call(f"llvm.{name}", kind, parts))
        return self.joined(results)

    def add_pair_products(self, a: Any, b: Any, total: Any) -> Any:
        """Read each 32-bit lane as two int16 values, and return `total + a₀b₀ + a₁b₁` in int32."""
        build = self.builder
        a, b = (build.bitcast(v, SHORTS) for v in (a, b))
        if HAS_PAIR_PRODUCTS:
            name = ("x86.avx512.pmaddw.d.512", 1) if _IS_WIDE else ("x86.avx2.pmadd.wd", 2)
            return build.add(total, self._in_parts(*name, total.type, a, b))
        wide = ir.VectorType(I32, 2 * LANES)
        return self._add_runs(build.mul(build.sext(a, wide), build.sext(b, wide)), total)

    def add_quad_products(self, a: Any, b: Any, total: Any) -> Any:
        """Read each 32-bit lane as four bytes, and return `total + a₀b₀ + … + a₃b₃` in int32.

        The bytes of `a` are unsigned unless `ZERO_POINT` is 0, and those of `b` are signed. With
        `HAS_SHORT_SUMS`, `total` has two int16 sums in each lane, which get two products each.
        """
        build = self.builder
        if _HAS_VNNI:  # LLVM 22 takes the operands as bytes, and converts calls in this older form.
            bits = 512 if "+avx512vnni" in FEATURES else 256
            name = f"x86.avx512.vpdpbusd.{bits}", 512 // bits
            return self._in_parts(*name, total.type, total, a, b)
        a, b = (build.bitcast(v, ir.VectorType(I8, 4 * LANES)) for v in (a, b))
        if _HAS_SDOT:
            return self._in_parts("aarch64.neon.sdot.v4i32.v16i8", 4, total.type, total, a, b)
        if HAS_SHORT_SUMS:
            name = ("x86.avx512.pmaddubs.w.512", 1) if _IS_WIDE else ("x86.avx2.pmadd.ub.sw", 2)
            return build.add(total, self._in_parts(*name, total.type, a, b))
        wide = ir.VectorType(I32, 4 * LANES)
        return self._add_runs(build.mul(build.zext(a, wide), build.sext(b, wide)), total)

    def _add_runs(self, terms: Any, total: Any) -> Any:
        """Return `total`, with the sum of n adjacent lanes of `terms` added to each lane.

        `terms` has n times as many lanes as `total`.
        """
        run = terms.type.count // LANES
        for first in range(run):
            some = self.shuffle(terms, terms, range(first, run * LANES, run))
            total = self.builder.add(total, some)
        return total


@vector_code
def prefetch(v: Vectors, array: Any, offset: Int) -> None:
    """Prefetch the cache line that holds element `offset` of a C-ordered array."""
    v.prefetch(v.builder.gep(array.data, [offset]))


@vector_code
def at_most(v: Vectors, values: Any, start: Int, limit: Single) -> Int:
    """Return a bit mask of which of the `LANES` values from `start` on are at most `limit`."""
    found = v.builder.fcmp_ordered("<=", v.load(v.at(values.data, start), F32), v.broadcast(limit))
    return v.builder.zext(v.builder.bitcast(found, ir.IntType(LANES)), I64)


@vector_code
def lowest_bit(v: Vectors, bits: Int) -> Int:
    """Return the position of the lowest set bit of an integer that is not zero."""
    return v.builder.cttz(bits, cgutils.true_bit)


def _lane_minima(v: Vectors, values: Any, start: Any, stop: Any) -> Any:
    """Return the minimum of each lane, over the float32 vectors in `values[start:stop]`."""
    least = v.variable(v.broadcast(F32(np.inf)))
    with v.loop(start, stop, LANES) as place:
        lanes = v.load(v.at(values.data, place), F32)
        v.builder.store(v.smaller(lanes, v.builder.load(least)), least)
    return v.builder.load(least)


@vector_code
def minimum(v: Vectors, values: Any, start: Int, stop: Int) -> Single:
    """Return the minimum of float32 `values[start:stop]`. Both ends are multiples of `LANES`."""
    return v.fold_lanes(_lane_minima(v, values, start, stop), v.smaller)


@vector_code
def limit_of_smallest(v: Vectors, values: Any, start: Int, stop: Int, count: Int) -> Single:
    """Return a value that at least `count` of `values[start:stop]` do not exceed.

    It is a quick upper bound on the `count`-th smallest value, found without a branch: the
    `count`-th smallest of the SIMD lanes' minima. It is infinite if `count` is above `LANES`.
    """
    build, minima, ranks = v.builder, _lane_minima(v, values, start, stop), v.broadcast(I32(0))
    for lane in range(LANES):
        reached = build.fcmp_ordered("<=", v.shuffle(minima, minima, [lane] * LANES), minima)
        ranks = build.add(ranks, build.zext(reached, ir.VectorType(I32, LANES)))
    enough = build.icmp_signed(">=", ranks, v.broadcast(build.trunc(count, I32)))
    return v.fold_lanes(build.select(enough, minima, v.broadcast(F32(np.inf))), v.smaller)


#: For each value of a byte, the positions of its set bits.
_SET_BITS = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, kind="stable").astype("u1")


@vector_code
def flagged(v: Vectors, flags: Any, length: Int, out: Any) -> Int:
    """Write the indices of the true values in `flags[:length]` to `out`, and return their count.

    It takes eight flags at a time without a branch, so both arrays need eight spare elements.
    """
    build = v.builder
    table = v.context.insert_const_bytes(build.module, _SET_BITS.tobytes(), "set_bits")
    table, count = build.bitcast(table, I8.as_pointer()), v.variable(I64(0))
    v.store(v.constant(I8, [0] * 8), v.at(flags.data, length))
    with v.loop(0, length, 8) as start:
        bits = build.trunc(v.load(v.at(flags.data, start), I8, 8), ir.VectorType(ir.IntType(1), 8))
        bits = build.zext(build.bitcast(bits, I8), I64)
        places = build.zext(v.load(v.at(table, bits, 8), I8, 8), ir.VectorType(I32, 8))
        places = build.add(places, v.broadcast(build.trunc(start, I32), 8))
        v.store(places, v.at(out.data, build.load(count)))
        build.store(build.add(build.load(count), build.ctpop(bits)), count)
    return build.load(count)
