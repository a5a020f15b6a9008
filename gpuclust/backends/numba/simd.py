"""Explicit SIMD vectors for Numba, as LLVM's portable vector types.

A vector fills two of the machine's registers. It supports ``+ - * /``, ``abs`` and comparisons, with
another vector or a scalar. A comparison gives a mask, which supports ``& |``. Arrays are addressed by a
flat offset, must be C-ordered, and are not bounds-checked.
"""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
VECTOR_BYTES = 128 if "+avx512f" in FEATURES else 64
_I32 = ir.IntType(32)


def lane_count(dtype: np.dtype) -> int:
    """Return the lanes of a vector of this dtype. Compiled code uses `lanes`."""
    return VECTOR_BYTES // dtype.itemsize


class Vector(types.Type):
    """The Numba type of a vector, or of a mask if its dtype is boolean."""

    def __init__(self, dtype: Any, count: int | None = None) -> None:
        self.dtype = dtype
        self.count = count or VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


def _shaped_like(like: Any) -> Vector:
    return like if isinstance(like, Vector) else Vector(like.dtype)


def _constant(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def shuffle(builder: Any, left: Any, right: Any, picks: Any) -> Any:
    picks = list(picks)
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_I32, len(picks)), picks))


def join(builder: Any, parts: list[Any], count: int) -> list[Any]:
    """Emit code that concatenates neighbouring vectors until `count` are left."""
    while len(parts) > count:
        joined = range(2 * parts[0].type.count)
        parts = [shuffle(builder, a, b, joined) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts


def repeat(builder: Any, scalar: Any, count: int) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _I32(0))
    return shuffle(builder, one, one, [0] * count)


def _as_vector(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """Broadcast a scalar, or convert a vector's elements."""
    if not isinstance(source, Vector):
        return repeat(builder, context.cast(builder, value, source, target.dtype), target.count)
    if source.dtype == target.dtype:
        return value
    wider = target.dtype.bitwidth > source.dtype.bitwidth
    convert = {
        (True, True): builder.fpext if wider else builder.fptrunc,
        (True, False): builder.fptosi,
        (False, True): builder.sitofp,
        (False, False): builder.sext if wider else builder.trunc,
    }[isinstance(source.dtype, types.Float), isinstance(target.dtype, types.Float)]
    return convert(value, context.get_value_type(target))


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), values)


def _math(name: str) -> Callable[..., Any]:
    return lambda builder, *values: call(
        builder, f"{name}.{_suffix(values[0].type)}", values[0].type, *values
    )


def _compare(builder: Any, sign: str, left: Any, right: Any) -> Any:
    integers = isinstance(left.type.element, ir.IntType)
    return (builder.icmp_signed if integers else builder.fcmp_ordered)(sign, left, right)


def _lanewise(emit: Callable[..., Any], operands: tuple[Any, ...], gives_mask: bool = False) -> Any:
    """Return the signature and code of an operation on vectors, with scalars broadcast."""
    vector = next((operand for operand in operands if isinstance(operand, Vector)), None)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, value, kind, vector) for value, kind in pairs))

    return (Vector(types.boolean, vector.count) if gives_mask else vector)(*operands), generate


def _define_operator(functions: tuple[Any, ...], emit: Callable[..., Any], gives_mask: bool = False) -> None:
    def typer(left: Any, right: Any) -> Any:
        found = _lanewise(emit, (left, right), gives_mask)
        return found and found[0].return_type

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _lanewise(emit, signature.args, gives_mask)[1](context, builder, signature, values)

    for function in functions:
        type_callable(function)(lambda context: typer)
        for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *kinds)(lower)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(
        builder, name if isinstance(a.type.element, ir.IntType) else f"f{name}"
    )(a, b)


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: _compare(builder, sign, a, b)


def _pick(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(_compare(builder, sign, a, b), a, b)


_define_operator((operator.add, operator.iadd), _arithmetic("add"))
_define_operator((operator.sub, operator.isub), _arithmetic("sub"))
_define_operator((operator.mul, operator.imul), _arithmetic("mul"))
_define_operator((operator.truediv, operator.itruediv), _arithmetic("div"))
_define_operator((operator.and_, operator.iand), lambda builder, a, b: builder.and_(a, b))
_define_operator((operator.or_, operator.ior), lambda builder, a, b: builder.or_(a, b))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator((getattr(operator, _name),), _comparison(_sign), gives_mask=True)
type_callable(abs)(lambda context: lambda value: value if isinstance(value, Vector) else None)
lower_builtin(abs, Vector)(lambda context, builder, signature, values: _math("fabs")(builder, *values))


@intrinsic
def lanes(typing: Any, like: Any) -> Any:
    """Return the lanes of a vector, or of the vectors of an array's dtype, as a constant."""
    return types.intp(like), lambda context, *_: context.get_constant(types.intp, _shaped_like(like).count)


@intrinsic
def splat(typing: Any, like: Any, value: Any) -> Any:
    """Return a scalar repeated, or a vector converted, in the type of `like`: an array or a vector."""
    vector = _shaped_like(like)
    return vector(like, value), lambda context, builder, _, values: _as_vector(
        context, builder, values[1], value, vector
    )


@intrinsic
def lane_numbers(typing: Any, like: Any) -> Any:
    """Return 0, 1, 2, ... as a vector of the type of `like`."""
    vector = _shaped_like(like)
    return vector(like), lambda context, *_: ir.Constant(
        context.get_value_type(vector), list(range(vector.count))
    )


@intrinsic
def widen(typing: Any, vector: Any) -> Any:
    """Return the same lanes as float64."""
    wide = Vector(types.float64, vector.count)
    return wide(vector), lambda context, builder, _, values: _as_vector(
        context, builder, values[0], vector, wide
    )


@intrinsic
def load_halves(typing: Any, patterns: Any, offset: Any, count: Any) -> Any:
    """Like `load_first`, for float16 values stored as int16. Returns float32, with NaN as infinity."""
    single = Vector(types.float32)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        # Shifting the fields into place and rescaling needs no half-precision instructions.
        words = ir.VectorType(_I32, single.count)
        floats, wide = (
            context.get_value_type(single),
            _loader(patterns, Vector(types.int32), True)(context, builder, _, values),
        )
        placed = builder.and_(builder.shl(wide, _constant(words, 13)), _constant(words, 0x8FFFE000 - 2**32))
        value = builder.fmul(builder.bitcast(placed, floats), _constant(floats, 2.0**112))
        finite = _compare(builder, "<", _math("fabs")(builder, value), _constant(floats, 65536.0))
        return builder.select(finite, value, _constant(floats, math.inf))

    return single(patterns, types.intp, types.intp), generate


@intrinsic
def rounded(typing: Any, vector: Any) -> Any:
    """Return the nearest int32 of each lane."""
    whole = Vector(types.int32, vector.count)
    return whole(vector), lambda context, builder, _, values: _as_vector(
        context, builder, _math("rint")(builder, *values), vector, whole
    )


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, fused where the machine can."""
    return _lanewise(_math("fmuladd"), (a, b, c))


@intrinsic
def minimum(typing: Any, a: Any, b: Any) -> Any:
    """Return the lesser of each pair of lanes, or `b` where either is NaN."""
    return _lanewise(_pick("<"), (a, b))


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """Return the greater of each pair of lanes, or `b` where either is NaN."""
    return _lanewise(_pick(">"), (a, b))


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    """Return each lane's square root."""
    return _lanewise(_math("sqrt"), (vector,))


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """Return `a` where the mask is set and `b` elsewhere. One of them may be a scalar."""
    vector = a if isinstance(a, Vector) else b

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        sides = (_as_vector(context, builder, values[i], kind, vector) for i, kind in ((1, a), (2, b)))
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
def lowest_bit(typing: Any, number: Any) -> Any:
    """Return the position of the lowest set bit of a number that is not 0."""
    return number(number), lambda _, builder, __, values: builder.cttz(values[0], cgutils.true_bit)


def _reduction(vector: Vector, combine: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        value = values[0]
        while (half := value.type.count // 2) > 0:
            value = combine(
                builder, *(shuffle(builder, value, value, range(at, at + half)) for at in (0, half))
            )
        return builder.extract_element(value, _I32(0))

    return vector.dtype(vector), generate


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """Return the sum of the lanes, added in a fixed tree."""
    return _reduction(vector, _arithmetic("add"))


@intrinsic
def least(typing: Any, vector: Any) -> Any:
    """Return the least lane."""
    return _reduction(vector, _pick("<"))


@intrinsic
def greatest(typing: Any, vector: Any) -> Any:
    """Return the greatest lane."""
    return _reduction(vector, _pick(">"))


def _address(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, count: int
) -> tuple[Any, Any]:
    """Return a pointer to `count` elements at a flat offset, and their vector type."""
    if array_type.layout != "C":
        raise TypeError(f"vectors need C-ordered arrays, not {array_type}")
    vector = ir.VectorType(context.get_data_type(array_type.dtype), count)
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])
    return builder.bitcast(element, vector.as_pointer()), vector


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    clamped = builder.select(builder.icmp_signed("<", count, count.type(lanes)), count, count.type(lanes))
    numbers = ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", numbers, repeat(builder, builder.trunc(clamped, _I32), lanes))


def _loader(array: Any, result: Vector, masked: bool) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer, vector = _address(context, builder, array, values[0], values[1], result.count)
        if masked:
            mask, zeros = _first_lanes(builder, values[2], result.count), ir.Constant(vector, None)
            loaded = call(builder, f"masked.load.{_suffix(vector)}.p0", vector, pointer, _I32(1), mask, zeros)
        else:
            loaded = builder.load(pointer, align=1, typ=vector)
        return _as_vector(context, builder, loaded, Vector(array.dtype, result.count), result)

    return generate


def _storer(array: Any, source: Vector, masked: bool) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer, vector = _address(context, builder, array, values[0], values[1], source.count)
        value = _as_vector(context, builder, values[2], source, Vector(array.dtype, source.count))
        if masked:
            mask = _first_lanes(builder, values[3], source.count)
            call(builder, f"masked.store.{_suffix(vector)}.p0", ir.VoidType(), value, pointer, _I32(1), mask)
        else:
            builder.store(value, pointer, align=1)

    return generate


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """Return the vector at a flat offset."""
    vector = Vector(array.dtype)
    return vector(array, types.intp), _loader(array, vector, masked=False)


@intrinsic
def load_first(typing: Any, array: Any, offset: Any, count: Any, like: Any) -> Any:
    """Return up to `count` values at a flat offset, converted to the type of `like`. Other lanes are 0."""
    vector = _shaped_like(like)
    return vector(array, types.intp, types.intp, like), _loader(array, vector, masked=True)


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
        pointer, vector = _address(context, builder, array, values[0], values[1], 1)
        return builder.extract_element(builder.load(pointer, align=1, typ=vector), _I32(0))

    return array.dtype(array, types.intp), generate


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start bringing the line at a flat offset, which may be out of bounds, into the level 2 cache."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = builder.bitcast(
            _address(context, builder, array, values[0], values[1], 1)[0], cgutils.voidptr_t
        )
        call(builder, "prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))

    return types.none(array, types.intp), generate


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
                pointer, vector = _address(context, builder, source, values[0], offset, columns)
                parts.append(builder.load(pointer, align=1, typ=vector))
            parts = join(builder, parts, columns)
            # Each round of splitting even from odd elements sorts one more bit of the column number.
            for _ in range(columns.bit_length() - 1):
                pairs = list(zip(parts[::2], parts[1::2], strict=True))
                parts = [shuffle(builder, a, b, range(odd, 2 * half, 2)) for odd in (0, 1) for a, b in pairs]
            for column, part in enumerate(parts, left):
                offset = builder.add(values[7], values[7].type(2 * half * column + first))
                builder.store(part, _address(context, builder, tile, values[6], offset, half)[0], align=1)

    return types.none(source, types.intp, types.intp, rows, types.intp, width, tile, types.intp), generate


def _power(builder: Any, base: Any, exponent: Any) -> Any:
    single = isinstance(base.type.element, ir.FloatType)
    width, fraction, bias, log_terms, exp_terms = (32, 23, 127, 5, 8) if single else (64, 52, 1023, 11, 14)
    integers = ir.VectorType(ir.IntType(width), base.type.count)

    def constant(value: float, kind: Any = base.type) -> Any:
        return _constant(kind, value)

    def polynomial(x: Any, coefficients: list[float]) -> Any:
        result = constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = _math("fmuladd")(builder, result, x, constant(coefficient))
        return result

    # base = 2^twos × a mantissa in [√½, √2), whose logarithm is a short series in (m − 1) / (m + 1).
    pattern, shift = builder.bitcast(base, integers), constant(fraction, integers)
    twos = builder.ashr(builder.sub(pattern, builder.bitcast(constant(math.sqrt(0.5)), integers)), shift)
    mantissa = builder.bitcast(builder.sub(pattern, builder.shl(twos, shift)), base.type)
    ratio = builder.fdiv(builder.fsub(mantissa, constant(1.0)), builder.fadd(mantissa, constant(1.0)))
    series = polynomial(builder.fmul(ratio, ratio), [2 / math.log(2) / (2 * i + 1) for i in range(log_terms)])
    logarithm = builder.fmul(
        exponent, _math("fmuladd")(builder, ratio, series, builder.sitofp(twos, base.type))
    )
    whole = _math("rint")(builder, logarithm)
    rest = polynomial(
        builder.fsub(logarithm, whole), [math.log(2) ** i / math.factorial(i) for i in range(exp_terms)]
    )
    scaled = builder.add(builder.bitcast(rest, integers), builder.shl(builder.fptosi(whole, integers), shift))
    normal = builder.and_(
        _compare(builder, ">", base, constant(0.0)), _compare(builder, ">", whole, constant(1.0 - bias))
    )
    return builder.select(normal, builder.bitcast(scaled, base.type), constant(0.0))


@intrinsic
def power(typing: Any, base: Any, exponent: Any) -> Any:
    """Return base ** exponent for results of at most 1. A base of 0, or an underflow, gives 0."""
    return _lanewise(_power, (base, exponent))
