"""SIMD instructions for compiled code, written as LLVM IR.

A vector has `LANES` lanes on every CPU, and LLVM splits it into registers of the host's width. So
data has one layout everywhere, and only the number of rows held in registers depends on the CPU.

A function marked `vector_code` runs once, at compile time, and *emits* instructions. An operator on
a `Value` emits one, and `with v.loop` and `with v.if_then` emit control flow. Python's own `if` and
`for` only choose and repeat what is emitted.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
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


@intrinsic
def replaced(_: Any, record: Any, *fields: Any) -> Any:
    """Return a named tuple with `fields` as its first fields. Compiled code lacks `_replace`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        found, values = arguments
        for place in range(len(fields)):
            found = builder.insert_value(found, builder.extract_value(values, place), place)
        return found

    return record(record, types.StarArgTuple(record.types[: len(fields)])), generate


def _operator(for_integers: str, for_floats: str, *options: str) -> Callable[[Any, Any], Any]:
    """Return a binary operator for `Value`, which calls one of these two methods of the builder."""

    def emit(a: "Value", b: Any) -> Any:
        name = for_integers if isinstance(a.element, ir.IntType) else for_floats
        return getattr(a.v, name)(*options, *a.v.alike(a, b))

    return emit


class Value(ir.Value):
    """An LLVM number, vector or pointer, whose operators emit instructions.

    The right operand is converted as in `Vectors.alike`. Integers are signed, and floats are never
    reordered or fused. As in C, `pointer + n` lies n elements further on, and `pointer[n]` loads.
    """

    def __init__(self, v: "Vectors", value: Any) -> None:
        self.v, self.type, self.get_reference = v, value.type, value.get_reference
        self.element = getattr(value.type, "element", value.type)  #: The type of one lane.

    _add, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __truediv__ = _operator("mul", "fmul"), _operator("sdiv", "fdiv")
    __lt__, __le__ = (_operator("icmp_signed", "fcmp_ordered", sign) for sign in ("<", "<="))
    __gt__, __ge__ = (_operator("icmp_signed", "fcmp_ordered", sign) for sign in (">", ">="))
    __and__ = _operator("and_", "and_")

    def __add__(self, other: Any) -> Any:
        if self.type.is_pointer:
            return self.v.gep(self, [_as_index(other)], inbounds=True)
        return self._add(other)

    def __getitem__(self, offset: Any) -> Any:
        return (self + offset).value

    @property
    def value(self) -> Any:
        """What this pointer points to. Reading it emits a load, and setting it emits a store."""
        return Value(self.v, self.v.builder.load(self))

    @value.setter
    def value(self, new: Any) -> None:
        self.v.builder.store(new, self)

    def cast(self, instruction: str, element: Any) -> Any:
        """Convert each lane to `element` with an instruction such as "zext", or cast a pointer."""
        if isinstance(self.type, ir.VectorType):
            element = ir.VectorType(element, self.type.count)
        kind = element.as_pointer() if self.type.is_pointer else element
        return getattr(self.v, instruction)(self, kind)


def _as_index(number: Any) -> Any:
    return I64(number) if isinstance(number, int) else number


class Vectors:
    """An emitter of vector operations. It wraps the LLVM builder of the function being compiled."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Return a method of the builder, such as `select`, that gives its result as a `Value`."""

        def emit(*arguments: Any, **options: Any) -> Any:
            result = getattr(self.builder, name)(*arguments, **options)
            return Value(self, result) if isinstance(result, ir.Value) else result

        return emit

    def unpack(self, kind: Any, value: Any) -> Any:
        """Expose an array's `data` pointer and `shape`, or a named tuple's fields, as attributes.

        `kind` is the value's Numba type. A scalar becomes a `Value`.
        """
        if isinstance(kind, types.Array):
            get = functools.partial(self.context.data_model_manager[kind].get, self.builder, value)
            shape = [Value(self, n) for n in cgutils.unpack_tuple(self.builder, get("shape"))]
            return SimpleNamespace(data=Value(self, get("data")), shape=shape)
        if isinstance(kind, types.BaseNamedTuple):
            fields = map(self.unpack, kind.types, cgutils.unpack_tuple(self.builder, value))
            return SimpleNamespace(**dict(zip(kind.fields, fields, strict=True)))
        return Value(self, value)

    def alike(self, first: Value, *others: Any) -> list[Any]:
        """Give all operands the type of the first, by broadcasting scalars and Python numbers."""
        typed = (x if isinstance(x, ir.Value) else first.element(x) for x in (first, *others))
        return [x if x.type == first.type else self.broadcast(x, first.type.count) for x in typed]

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """Emit a loop over `range(start, stop, step)`, and yield its index."""
        with cgutils.for_range_slice(self.builder, *map(_as_index, (start, stop, step))) as indices:
            yield Value(self, indices[0])

    def cover(self, length: Value) -> Iterator[tuple[Value, int]]:
        """Emit loops over exactly `length` values, in vectors of 16 lanes, then of 4, then of 1.

        It yields `(start, lanes)` inside each loop, for the caller to emit the loop's body.
        """
        done = 0
        for lanes in (LANES, LANES // 4, 1):
            end = length & -lanes
            with self.loop(done, end, lanes) as start:
                yield start, lanes
            done = end

    def steps(self, length: Value, lanes: int = LANES) -> Iterator[tuple[Value, Value | None]]:
        """Emit a loop over `length` values in full vectors, and then a step for a partial vector.

        It yields `(start, count)` inside each of the two. `count` is None for a full vector.
        """
        whole = length & -lanes
        with self.loop(0, whole, lanes) as start:
            yield start, None
        with self.if_then(whole < length):
            yield whole, length - whole

    def cases(self, value: Value, options: Sequence[int]) -> Iterator[int]:
        """Emit a branch for each option that `value` can equal, and yield the option inside it.

        The first branch also takes every other value.
        """
        done, *blocks = (self.builder.append_basic_block() for _ in range(1 + len(options)))
        switch = self.builder.switch(value, blocks[0])
        for option, block in zip(options, blocks, strict=True):
            switch.add_case(value.type(option), block)
            self.position_at_end(block)
            yield option
            self.branch(done)
        self.position_at_end(done)

    def load(self, pointer: Value, lanes: int = LANES, count: Value | None = None) -> Any:
        """Load a vector. If `count` is given, only that many lanes are read, and the rest are 0."""
        kind = ir.VectorType(pointer.type.pointee, lanes)
        if count is None:
            return Value(self, self.builder.load(pointer.cast("bitcast", kind), align=1))
        mask = self.broadcast(count.cast("trunc", I32), lanes) > self.constant(I32, range(lanes))
        name = f"masked.load.v{lanes}{kind.element.intrinsic_name}.p0"
        return self.call(name, kind, pointer, I32(1), mask, kind(None))

    def as_doubles(self, values: Value) -> Any:
        """Convert values of uint8, float32 or float64 to float64."""
        return values.cast("uitofp" if values.element == I8 else "fpext", F64)

    def store(self, vector: Any, pointer: Value) -> None:
        self.builder.store(vector, pointer.cast("bitcast", vector.type), align=1)

    def prefetch(self, pointer: Value) -> None:
        self.call("prefetch.p0", ir.VoidType(), pointer.cast("bitcast", I8), I32(0), I32(3), I32(1))

    def constant(self, element: Any, values: Sequence[float]) -> Any:
        return ir.Constant(ir.VectorType(element, len(values)), list(values))

    def shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.shuffle_vector(first, second, self.constant(I32, lanes))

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
        return self.shuffle(self.insert_element(empty, scalar, I32(0)), empty, [0] * lanes)

    def variable(self, value: Any) -> Value:
        """Return a pointer whose `value` a loop can change. LLVM keeps that value in registers."""
        return Value(self, cgutils.alloca_once_value(self.builder, value))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call the intrinsic `llvm.{name}`, whose return type is `result`."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return Value(self, self.builder.call(function, arguments))

    def math(self, name: str, x: Value, *others: Any) -> Any:
        """Call an intrinsic such as "sqrt" or "fma", on operands that `alike` converts."""
        lanes = f"v{x.type.count}" if isinstance(x.type, ir.VectorType) else ""
        suffix = lanes + x.element.intrinsic_name
        return self.call(f"{name}.{suffix}", x.type, *self.alike(x, *others))

    def smaller(self, a: Value, b: Any) -> Any:
        return self.select(a < b, *self.alike(a, b))

    def larger(self, a: Value, b: Any) -> Any:
        return self.select(a > b, *self.alike(a, b))

    def multiply_add(self, a: Any, b: Any, total: Any) -> Any:
        """Return `total + a * b`, with one rounding if the CPU has fused multiply-add."""
        return self.math("fmuladd", Value(self, a), b, total)

    def add_product(self, variable: Value, a: Value, b: Any) -> None:
        """Add `a * b` to a `variable`, as `multiply_add` does."""
        variable.value = self.multiply_add(a, b, variable.value)

    def split(self, vector: Any, count: int = 2) -> list[Any]:
        """Cut a vector into `count` vectors of equal length."""
        n = vector.type.count // count
        return [self.shuffle(vector, vector, range(i * n, (i + 1) * n)) for i in range(count)]

    def fold_lanes(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Reduce a vector to a scalar, by combining its two halves until one lane is left."""
        while vector.type.count > 1:
            vector = combine(*self.split(vector))
        return self.extract_element(vector, I32(0))

    def sum_lanes(self, vector: Any) -> Any:
        return self.fold_lanes(vector, self.fadd)

    def _in_parts(self, name: str, count: int, result: Any, *arguments: Any) -> Any:
        """Call an intrinsic on each of `count` equal parts of the vectors, and join the results."""
        kind = ir.VectorType(result.element, result.count // count)
        parts = zip(*(self.split(x, count) for x in arguments), strict=True)
        return self.joined([self.call(name, kind, *operands) for operands in parts])

    def add_pair_products(self, a: Any, b: Any, total: Any) -> Any:
        """Read each 32-bit lane as two int16 values, and return `total + a₀b₀ + a₁b₁` in int32."""
        a, b = self.bitcast(a, SHORTS), self.bitcast(b, SHORTS)
        if HAS_PAIR_PRODUCTS:
            name = ("x86.avx512.pmaddw.d.512", 1) if _IS_WIDE else ("x86.avx2.pmadd.wd", 2)
            return total + self._in_parts(*name, total.type, a, b)
        return self._add_runs(a.cast("sext", I32) * b.cast("sext", I32), total)

    def add_quad_products(self, a: Any, b: Any, total: Any) -> Any:
        """Read each 32-bit lane as four bytes, and return `total + a₀b₀ + … + a₃b₃` in int32.

        The bytes of `a` are unsigned unless `ZERO_POINT` is 0, and those of `b` are signed. With
        `HAS_SHORT_SUMS`, `total` has two int16 sums in each lane, which get two products each.
        """
        if _HAS_VNNI:  # LLVM 22 takes the operands as bytes, and converts calls in this older form.
            bits = 512 if "+avx512vnni" in FEATURES else 256
            name = f"x86.avx512.vpdpbusd.{bits}", 512 // bits
            return self._in_parts(*name, total.type, total, a, b)
        a, b = (self.bitcast(x, ir.VectorType(I8, 4 * LANES)) for x in (a, b))
        if _HAS_SDOT:
            return self._in_parts("aarch64.neon.sdot.v4i32.v16i8", 4, total.type, total, a, b)
        if HAS_SHORT_SUMS:
            name = ("x86.avx512.pmaddubs.w.512", 1) if _IS_WIDE else ("x86.avx2.pmadd.ub.sw", 2)
            return total + self._in_parts(*name, total.type, a, b)
        return self._add_runs(a.cast("zext", I32) * b.cast("sext", I32), total)

    def _add_runs(self, terms: Any, total: Any) -> Any:
        """Return `total`, with the sum of n adjacent lanes of `terms` added to each lane.

        `terms` has n times as many lanes as `total`.
        """
        run = terms.type.count // LANES
        parts = (self.shuffle(terms, terms, range(first, run * LANES, run)) for first in range(run))
        return sum(parts, total)


@vector_code
def prefetch(v: Vectors, array: Any, offset: Int) -> None:
    """Prefetch the cache line that holds element `offset` of a C-ordered array."""
    v.prefetch(v.gep(array.data, [offset]))


@vector_code
def at_most(v: Vectors, values: Any, start: Int, limit: Single) -> Int:
    """Return a bit mask of which of the `LANES` values from `start` on are at most `limit`."""
    return v.bitcast(v.load(values.data + start) <= limit, ir.IntType(LANES)).cast("zext", I64)


@vector_code
def lowest_bit(v: Vectors, bits: Int) -> Int:
    """Return the position of the lowest set bit of an integer that is not zero."""
    return v.cttz(bits, cgutils.true_bit)


def _lane_minima(v: Vectors, values: Any, start: Any, stop: Any, step: Any = LANES) -> Any:
    """Return the minimum of each lane, over the float32 vectors at `range(start, stop, step)`."""
    least = v.variable(v.broadcast(F32(np.inf)))
    with v.loop(start, stop, step) as place:
        least.value = v.smaller(v.load(values.data + place), least.value)
    return least.value


@vector_code
def minimum(v: Vectors, values: Any, start: Int, stop: Int) -> Single:
    """Return the minimum of float32 `values[start:stop]`. Both ends are multiples of `LANES`."""
    return v.fold_lanes(_lane_minima(v, values, start, stop), v.smaller)


@vector_code
def limit_of_smallest(v: Vectors, values: Any, start: Int, step: Int, count: Int) -> Single:
    """Return a value that at least `count` of `values` do not exceed.

    It reads the vectors at `start`, `start + step` and so on. The result is the `count`-th smallest
    of their lanes' minima, found without a branch. It is infinite if `count` is above `LANES`.
    """
    minima, ranks = _lane_minima(v, values, start, values.shape[0], step), v.broadcast(I32(0))
    for lane in range(LANES):
        ranks += (v.shuffle(minima, minima, [lane] * LANES) <= minima).cast("zext", I32)
    enough = ranks >= count.cast("trunc", I32)
    return v.fold_lanes(v.select(enough, minima, v.broadcast(F32(np.inf))), v.smaller)


#: For each value of a byte, the positions of its set bits.
_SET_BITS = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, kind="stable").astype("u1")


@vector_code
def flagged(v: Vectors, flags: Any, length: Int, out: Any) -> Int:
    """Write the indices of the true values in `flags[:length]` to `out`, and return their count.

    It takes eight flags at a time without a branch, so both arrays need eight spare elements.
    """
    table = v.context.insert_const_bytes(v.builder.module, _SET_BITS.tobytes(), "set_bits")
    table, count = Value(v, table).cast("bitcast", I8), v.variable(I64(0))
    v.store(v.constant(I8, [0] * 8), flags.data + length)
    with v.loop(0, length, 8) as start:
        is_set = v.load(flags.data + start, 8).cast("trunc", cgutils.bool_t)
        bits = v.bitcast(is_set, I8).cast("zext", I64)
        places = v.load(table + bits * 8, 8).cast("zext", I32) + start.cast("trunc", I32)
        v.store(places, out.data + count.value)
        count.value += v.ctpop(bits)
    return count.value
