"""The functions on vectors (see `vectors`) that compiled loops call.

Arrays are addressed by a flat offset, must be C-ordered, and are not bounds-checked.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpuclust.backends.numba.vectors import (
    I32,
    VECTOR_BYTES,
    Vector,
    arithmetic,
    as_vector,
    call,
    compare,
    filled,
    join,
    lanewise,
    math_function,
    pick,
    repeat,
    shaped_like,
    shuffle,
    suffix,
)

NARROW = 4
"""Rows of up to this many features get code for their exact width."""


def lane_count(dtype: np.dtype) -> int:
    """Return the lanes of a vector of this dtype. Compiled code uses `lanes`."""
    return VECTOR_BYTES // dtype.itemsize


@intrinsic
def lanes(typing: Any, like: Any) -> Any:
    """Return the lanes of a vector, or of the vectors of an array's dtype, as a constant."""
    return types.intp(like), lambda context, *_: context.get_constant(types.intp, shaped_like(like).count)


@intrinsic
def per_line(typing: Any, array: Any) -> Any:
    """Return the elements in a cache line, as a constant. An array's `itemsize` is not one."""
    return types.intp(array), lambda context, *_: context.get_constant(
        types.intp, 512 // array.dtype.bitwidth
    )


@intrinsic
def splat(typing: Any, like: Any, value: Any) -> Any:
    """Return a scalar repeated, or a vector converted, in the type of `like`: an array or a vector."""
    vector = shaped_like(like)
    return vector(like, value), lambda context, builder, _, values: as_vector(
        context, builder, values[1], value, vector
    )


@intrinsic
def short_zeros(typing: Any, array: Any, size: Any) -> Any:
    """Return a vector of zeros in an array's dtype, with as many lanes as the tuple `size` is long."""
    vector = Vector(array.dtype, len(size))
    return vector(array, size), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def lane_numbers(typing: Any, like: Any) -> Any:
    """Return 0, 1, 2, ... as a vector of the type of `like`."""
    vector = shaped_like(like)
    return vector(like), lambda context, *_: ir.Constant(
        context.get_value_type(vector), list(range(vector.count))
    )


@intrinsic
def widen(typing: Any, vector: Any) -> Any:
    """Return the same lanes as float64."""
    wide = Vector(types.float64, vector.count)
    return wide(vector), lambda context, builder, _, values: as_vector(
        context, builder, values[0], vector, wide
    )


@intrinsic
def load_halves(typing: Any, patterns: Any, offset: Any, count: Any) -> Any:
    """Like `load_first`, for float16 values stored as int16. Returns float32, with NaN as infinity."""
    single = Vector(types.float32)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        # Shifting the fields into place and rescaling needs no half-precision instructions.
        words = ir.VectorType(I32, single.count)
        floats, wide = (
            context.get_value_type(single),
            loader(patterns, Vector(types.int32), True)(context, builder, _, values),
        )
        placed = builder.and_(builder.shl(wide, filled(words, 13)), filled(words, 0x8FFFE000 - 2**32))
        value = builder.fmul(builder.bitcast(placed, floats), filled(floats, 2.0**112))
        finite = compare(builder, "<", math_function("fabs")(builder, value), filled(floats, 65536.0))
        return builder.select(finite, value, filled(floats, math.inf))

    return single(patterns, types.intp, types.intp), generate


@intrinsic
def rounded(typing: Any, vector: Any) -> Any:
    """Return the nearest int32 of each lane."""
    whole = Vector(types.int32, vector.count)
    return whole(vector), lambda context, builder, _, values: as_vector(
        context, builder, math_function("rint")(builder, *values), vector, whole
    )


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, fused where the machine can."""
    return lanewise(math_function("fmuladd"), (a, b, c))


@intrinsic
def minimum(typing: Any, a: Any, b: Any) -> Any:
    """Return the lesser of each pair of lanes, or `b` where either is NaN."""
    return lanewise(pick("<"), (a, b))


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """Return the greater of each pair of lanes, or `b` where either is NaN."""
    return lanewise(pick(">"), (a, b))


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    """Return each lane's square root."""
    return lanewise(math_function("sqrt"), (vector,))


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """Return `a` where the mask is set and `b` elsewhere. One of them may be a scalar."""
    vector = a if isinstance(a, Vector) else b

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        sides = (as_vector(context, builder, values[i], kind, vector) for i, kind in ((1, a), (2, b)))
        return builder.select(values[0], *sides)

    return vector(mask, a, b), generate


@intrinsic
def bits(typing: Any, mask: Any) -> Any:
    """Return a mask as an integer, with lane 0 in the lowest bit."""
    packed = ir.IntType(mask.count)
    return types.int64(mask), lambda _, builder, __, values: builder.zext(
        builder.bitcast(values[0], packed), ir.IntType(64)
    )


@intrinsic
def bit_count(typing: Any, number: Any) -> Any:
    """Return how many bits are set."""
    return number(number), lambda _, builder, __, values: builder.ctpop(values[0])


@intrinsic
def lowest_bit(typing: Any, number: Any) -> Any:
    """Return the position of the lowest set bit of a number that is not 0."""
    return number(number), lambda _, builder, __, values: builder.cttz(values[0], ir.IntType(1)(1))


def _reduction(vector: Vector, combine: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        value = values[0]
        while (half := value.type.count // 2) > 0:
            value = combine(
                builder, *(shuffle(builder, value, value, range(at, at + half)) for at in (0, half))
            )
        return builder.extract_element(value, I32(0))

    return vector.dtype(vector), generate


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """Return the sum of the lanes, added in a fixed tree."""
    return _reduction(vector, arithmetic("add"))


@intrinsic
def least(typing: Any, vector: Any) -> Any:
    """Return the least lane."""
    return _reduction(vector, pick("<"))


@intrinsic
def greatest(typing: Any, vector: Any) -> Any:
    """Return the greatest lane."""
    return _reduction(vector, pick(">"))


def _address(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, count: int
) -> tuple[Any, Any]:
    """Return a pointer to `count` elements at a flat offset, and their vector type."""
    if array_type.layout != "C":
        raise TypeError(f"vectors need C-ordered arrays, not {array_type}")
    vector = ir.VectorType(context.get_data_type(array_type.dtype), count)
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])
    return builder.bitcast(element, vector.as_pointer()), vector


def read(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, count: int) -> Any:
    """Emit a load of `count` elements at a flat offset."""
    pointer, vector = _address(context, builder, array_type, array, offset, count)
    return builder.load(pointer, align=1, typ=vector)


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    clamped = builder.select(builder.icmp_signed("<", count, count.type(lanes)), count, count.type(lanes))
    numbers = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", numbers, repeat(builder, builder.trunc(clamped, I32), lanes))


def loader(array: Any, result: Vector, masked: bool) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer, vector = _address(context, builder, array, values[0], values[1], result.count)
        if masked:
            mask, zeros = _first_lanes(builder, values[2], result.count), ir.Constant(vector, None)
            loaded = call(builder, f"masked.load.{suffix(vector)}.p0", vector, pointer, I32(1), mask, zeros)
        else:
            loaded = builder.load(pointer, align=1, typ=vector)
        return as_vector(context, builder, loaded, Vector(array.dtype, result.count), result)

    return generate


def _storer(array: Any, source: Vector, masked: bool) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer, vector = _address(context, builder, array, values[0], values[1], source.count)
        value = as_vector(context, builder, values[2], source, Vector(array.dtype, source.count))
        if masked:
            # AMD's masked stores are slow even when every lane is set.
            fits = builder.icmp_signed(">=", values[3], values[3].type(source.count))
            with builder.if_else(fits, likely=True) as (whole, ragged):
                with whole:
                    builder.store(value, pointer, align=1)
                with ragged:
                    mask = _first_lanes(builder, values[3], source.count)
                    name = f"masked.store.{suffix(vector)}.p0"
                    call(builder, name, ir.VoidType(), value, pointer, I32(1), mask)
        else:
            builder.store(value, pointer, align=1)

    return generate


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """Return the vector at a flat offset."""
    vector = Vector(array.dtype)
    return vector(array, types.intp), loader(array, vector, masked=False)


@intrinsic
def load_first(typing: Any, array: Any, offset: Any, count: Any, like: Any) -> Any:
    """Return up to `count` values at a flat offset, converted to the type of `like`. Other lanes are 0."""
    vector = shaped_like(like)
    return vector(array, types.intp, types.intp, like), loader(array, vector, masked=True)


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector at a flat offset, converted to the array's dtype."""
    return types.none(array, types.intp, vector), _storer(array, vector, masked=False)


@intrinsic
def store_first(typing: Any, array: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Write up to `count` lanes at a flat offset, converted to the array's dtype."""
    return types.none(array, types.intp, vector, types.intp), _storer(array, vector, masked=True)


@intrinsic
def item(typing: Any, array: Any, offset: Any) -> Any:
    """Return the element at a flat offset. Unlike indexing, it spends nothing on negative indices."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.extract_element(read(context, builder, array, values[0], values[1], 1), I32(0))

    return array.dtype(array, types.intp), generate


@intrinsic
def look_up(typing: Any, table: Any, numbers: Any, offset: Any, count: Any) -> Any:
    """Return the table's entries for up to `count` numbers at a flat offset. Other lanes get its first."""
    vector = Vector(table.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = loader(numbers, Vector(numbers.dtype, vector.count), True)(
            context, builder, signature, values[1:]
        )
        found = ir.Constant(context.get_value_type(vector), None)
        for lane in range(vector.count):
            place = builder.zext(builder.extract_element(places, I32(lane)), values[2].type)
            entry = builder.extract_element(read(context, builder, table, values[0], place, 1), I32(0))
            found = builder.insert_element(found, entry, I32(lane))
        return found

    return vector(table, numbers, types.intp, types.intp), generate


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start bringing the line at a flat offset, which may be out of bounds, into the level 2 cache."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = _address(context, builder, array, values[0], values[1], 1)[0]
        pointer = builder.bitcast(pointer, ir.IntType(8).as_pointer())
        call(builder, "prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    return types.none(array, types.intp), generate


@intrinsic(prefer_literal=True)
def consecutive(typing: Any, first: Any, stop: Any, count: Any) -> Any:
    """Return a tuple of `count` numbers from `first` on. From `stop` on, the one before it is repeated."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        index = values[0].type
        numbers = [builder.add(values[0], index(step)) for step in range(count.literal_value)]
        last = builder.sub(values[1], index(1))
        numbers[1:] = [builder.select(builder.icmp_signed("<", n, last), n, last) for n in numbers[1:]]
        return context.make_tuple(builder, signature.return_type, numbers)

    return types.UniTuple(types.intp, count.literal_value)(types.intp, types.intp, count), generate


@intrinsic
def deinterleave(typing: Any, source: Any, origin: Any, width: Any, tile: Any, to: Any) -> Any:
    """Like `transpose`, for whole consecutive rows whose `width` is at most `NARROW`."""
    count = Vector(source.dtype).count

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        index = values[2].type
        for d in range(1, NARROW + 1):
            with builder.if_then(builder.icmp_signed("==", values[2], index(d))):
                block = read(context, builder, source, values[0], values[1], count * d)
                for f in range(d):
                    offset = builder.add(values[4], index(f * count))
                    pointer = _address(context, builder, tile, values[3], offset, count)[0]
                    builder.store(shuffle(builder, block, block, range(f, count * d, d)), pointer, align=1)

    return types.none(source, types.intp, types.intp, tile, types.intp), generate


@intrinsic(prefer_literal=True)
def transpose(
    typing: Any, source: Any, origin: Any, stride: Any, rows: Any, at: Any, width: Any, tile: Any, to: Any
) -> Any:
    """Write `width` consecutive values of one row a lane as `width` vectors, at offset `to` of `tile`.

    Lane i reads from the flat offset ``origin + stride * rows[at + i]``. `width` is a literal power of two.
    """
    if not isinstance(width, types.IntegerLiteral):
        return None
    half = Vector(source.dtype).count // 2
    columns = min(width.literal_value, half)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        numbers = context.make_array(rows)(context, builder, values[3]).data
        for first, left in itertools.product((0, half), range(0, width.literal_value, columns)):
            parts = []
            for lane in range(first, first + half):
                row = builder.load(builder.gep(numbers, [builder.add(values[4], values[4].type(lane))]))
                row = context.cast(builder, row, rows.dtype, types.intp)
                offset = builder.add(builder.add(values[1], row.type(left)), builder.mul(row, values[2]))
                parts.append(read(context, builder, source, values[0], offset, columns))
            parts = join(builder, parts, columns)
            # Each round of splitting even from odd elements sorts one more bit of the column number.
            for _ in range(columns.bit_length() - 1):
                pairs = list(zip(parts[::2], parts[1::2], strict=True))
                parts = [shuffle(builder, a, b, range(odd, 2 * half, 2)) for odd in (0, 1) for a, b in pairs]
            for column, part in enumerate(parts, left):
                offset = builder.add(values[7], values[7].type(2 * half * column + first))
                builder.store(part, _address(context, builder, tile, values[6], offset, half)[0], align=1)

    return types.none(source, types.intp, types.intp, rows, types.intp, width, tile, types.intp), generate
