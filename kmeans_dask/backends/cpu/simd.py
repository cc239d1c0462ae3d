"""Explicit vector instructions, written as LLVM IR.

Vectors always have `LANES` lanes. LLVM splits them to the host's width, so data has one layout on
every machine, and only the number of rows held in registers depends on the CPU.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

LANES = 16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()

_FEATURES = set(
    (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
)
#: Rows whose running products fill eight vector registers, which hides the latency of an add.
TILE_ROWS = 8 if "+avx512f" in _FEATURES else 4 if _FEATURES & {"+avx", "+neon"} else 2
#: Whether products of int16 pairs run at twice the rate of float32 products.
HAS_PAIR_PRODUCTS = "+avx2" in _FEATURES
#: Whether products of four bytes run at four times that rate.
HAS_QUAD_PRODUCTS = bool(_FEATURES & {"+avx512vnni", "+avxvnni"})
#: Adding it rounds a float32 to a whole number, and leaves that in the lowest bits.
ROUNDER = F32(1.5 * 2**23)


class Vectors:
    """Vector operations on an LLVM builder."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def data(self, array_type: Any, array: Any) -> Any:
        """The address of an array's first element."""
        return self.context.make_array(array_type)(self.context, self.builder, array).data

    def fields(self, tuple_type: Any, value: Any) -> dict[str, tuple[Any, Any]]:
        """A named tuple's members, each as (type, value)."""
        kinds = enumerate(zip(tuple_type.fields, tuple_type.types, strict=True))
        return {name: (kind, self.builder.extract_value(value, i)) for i, (name, kind) in kinds}

    def length(self, array_type: Any, array: Any, axis: int) -> Any:
        shape = self.context.make_array(array_type)(self.context, self.builder, array).shape
        return self.builder.extract_value(shape, axis)

    def at(self, pointer: Any, *factors: Any) -> Any:
        """The address so many elements on; the count is the product of `factors`."""
        offset = I64(1)
        for factor in factors:
            offset = self.builder.mul(offset, I64(factor) if isinstance(factor, int) else factor)
        return self.builder.gep(pointer, [offset], inbounds=True)

    def load(self, pointer: Any, element: Any, lanes: int = LANES) -> Any:
        vector = ir.VectorType(element, lanes)
        return self.builder.load(self.builder.bitcast(pointer, vector.as_pointer()), align=1)

    def load_some(self, pointer: Any, element: Any, count: Any, lanes: int = LANES) -> Any:
        """The first `count` lanes from memory, and zeros in the others."""
        kind, limit = ir.VectorType(element, lanes), self.builder.trunc(count, I32)
        places = self.constant(I32, range(lanes))
        mask = self.builder.icmp_signed("<", places, self.spread(limit, lanes))
        arguments = [pointer, I32(1), mask, ir.Constant(kind, None)]
        return self.call(f"llvm.masked.load.v{lanes}{element.intrinsic_name}.p0", kind, arguments)

    def store(self, vector: Any, pointer: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=1)

    def constant(self, element: Any, values: Iterable[float]) -> Any:
        lanes = list(values)
        return ir.Constant(ir.VectorType(element, len(lanes)), lanes)

    def shuffle(self, first: Any, second: Any, lanes: Iterable[int]) -> Any:
        return self.builder.shuffle_vector(first, second, self.constant(I32, lanes))

    def spread(self, scalar: Any, lanes: int = LANES) -> Any:
        """A vector with `scalar` in every lane."""
        empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
        return self.shuffle(self.builder.insert_element(empty, scalar, I32(0)), empty, [0] * lanes)

    def variable(self, value: Any) -> Any:
        """A value that a loop changes. LLVM keeps it in registers."""
        return cgutils.alloca_once_value(self.builder, value)

    def call(self, name: str, result: Any, arguments: Sequence[Any]) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def smaller(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered("<", a, b), a, b)

    def larger(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def multiply_add(self, a: Any, b: Any, total: Any) -> Any:
        """`total + a * b`, fused where the CPU can."""
        name = f"llvm.fmuladd.v{total.type.count}{total.type.element.intrinsic_name}"
        return self.call(name, total.type, [a, b, total])

    def cover(self, length: Any, work: Callable[[Any, int], None]) -> None:
        """Call `work` with the start and the lanes of vectors that fill `length` exactly."""
        done = I64(0)
        for lanes in (LANES, LANES // 4, 1):
            end = self.builder.and_(length, I64(-lanes))
            with cgutils.for_range_slice(self.builder, done, end, I64(lanes)) as (start, _):
                work(start, lanes)
            done = end

    def halves(self, vector: Any) -> list[Any]:
        half = vector.type.count // 2
        return [self.shuffle(vector, vector, range(start, start + half)) for start in (0, half)]

    def fold_lanes(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        while vector.type.count > 1:
            vector = combine(*self.halves(vector))
        return self.builder.extract_element(vector, I32(0))

    def sum_lanes(self, vector: Any) -> Any:
        return self.fold_lanes(vector, self.builder.fadd)

    def add_pair_products(self, a: Any, b: Any, total: Any) -> Any:
        """Read each 32-bit lane as two int16, and add `a₀b₀ + a₁b₁` to `total` in int32."""
        build = self.builder
        a, b = (build.bitcast(v, ir.VectorType(I16, 2 * LANES)) for v in (a, b))
        if "+avx512bw" in _FEATURES:
            return build.add(total, self.call("llvm.x86.avx512.pmaddw.d.512", total.type, [a, b]))
        if HAS_PAIR_PRODUCTS:
            half = ir.VectorType(I32, LANES // 2)
            pairs = zip(self.halves(a), self.halves(b), strict=True)
            low, high = (self.call("llvm.x86.avx2.pmadd.wd", half, pair) for pair in pairs)
            return build.add(total, self.shuffle(low, high, range(LANES)))
        wide = ir.VectorType(I32, 2 * LANES)
        return self._add_runs(build.mul(build.sext(a, wide), build.sext(b, wide)), total)

    def add_quad_products(self, a: Any, b: Any, total: Any) -> Any:
        """The same for four bytes in a lane: unsigned in `a`, and signed in `b`."""
        build = self.builder
        # LLVM 22 takes the operands as bytes, and converts calls in this older form.
        if "+avx512vnni" in _FEATURES:
            return self.call("llvm.x86.avx512.vpdpbusd.512", total.type, [total, a, b])
        if HAS_QUAD_PRODUCTS:
            triples = zip(*map(self.halves, (total, a, b)), strict=True)
            low, high = (self.call("llvm.x86.avx512.vpdpbusd.256", t[0].type, t) for t in triples)
            return self.shuffle(low, high, range(LANES))
        a, b = (build.bitcast(v, ir.VectorType(I8, 4 * LANES)) for v in (a, b))
        wide = ir.VectorType(I32, 4 * LANES)
        return self._add_runs(build.mul(build.zext(a, wide), build.sext(b, wide)), total)

    def _add_runs(self, terms: Any, total: Any) -> Any:
        run = terms.type.count // LANES
        for first in range(run):
            some = self.shuffle(terms, terms, range(first, run * LANES, run))
            total = self.builder.add(total, some)
        return total


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Ask for the cache line that holds element `offset` of a C-ordered array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(context, builder)
        element = builder.gep(v.data(signature.args[0], arguments[0]), [arguments[1]])
        address = builder.bitcast(element, cgutils.voidptr_t)
        v.call("llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(3), I32(1)])

    return types.void(array, types.int64), generate


@intrinsic
def at_most(_: Any, values: Any, start: Any, limit: Any) -> Any:
    """A bit for each of the `LANES` values from `start` on that is at most `limit`."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v = Vectors(context, build)
        lanes = v.load(v.at(v.data(values, arguments[0]), arguments[1]), F32)
        found = build.fcmp_ordered("<=", lanes, v.spread(arguments[2]))
        return build.zext(build.bitcast(found, ir.IntType(LANES)), I64)

    return types.int64(values, types.int64, types.float32), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        return build.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.int64), generate


@intrinsic
def least_of(_: Any, values: Any, start: Any, stop: Any) -> Any:
    """Of float32 values between two multiples of `LANES`."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v = Vectors(context, build)
        source, least = v.data(values, arguments[0]), v.variable(v.spread(F32(np.inf)))
        with cgutils.for_range_slice(build, *arguments[1:], I64(LANES)) as (place, _):
            build.store(v.smaller(v.load(v.at(source, place), F32), build.load(least)), least)
        return v.fold_lanes(build.load(least), v.smaller)

    return types.float32(values, types.int64, types.int64), generate


#: For each byte, the places of its set bits.
_SET_BITS = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, kind="stable").astype("u1")


@intrinsic
def flagged(_: Any, flags: Any, length: Any, out: Any) -> Any:
    """Write the places of the true `flags` to `out` and count them, eight at a time, branch-free.

    Both arrays need room for eight more.
    """

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        v, length = Vectors(context, build), arguments[1]
        source, target = v.data(flags, arguments[0]), v.data(out, arguments[2])
        table = context.insert_const_bytes(build.module, _SET_BITS.tobytes(), "set_bits")
        table, count = build.bitcast(table, I8.as_pointer()), v.variable(I64(0))
        v.store(v.constant(I8, [0] * 8), v.at(source, length))
        with cgutils.for_range_slice(build, I64(0), length, I64(8)) as (start, _):
            bits = build.trunc(v.load(v.at(source, start), I8, 8), ir.VectorType(ir.IntType(1), 8))
            bits = build.zext(build.bitcast(bits, I8), I64)
            places = build.zext(v.load(v.at(table, bits, 8), I8, 8), ir.VectorType(I32, 8))
            places = build.add(places, v.spread(build.trunc(start, I32), 8))
            v.store(places, v.at(target, build.load(count)))
            build.store(build.add(build.load(count), build.ctpop(bits)), count)
        return build.load(count)

    return types.int64(flags, types.int64, out), generate
