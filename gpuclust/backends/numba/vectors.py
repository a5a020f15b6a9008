"""A SIMD vector type for Numba, its operators, and the LLVM code that its functions are built from.

A vector fills two of the machine's registers. It supports ``+ - * /``, ``abs`` and comparisons, with
another vector or a scalar. A comparison gives a mask, which supports ``& |``. Integer vectors also have
an unsigned ``>>``.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from gpuclust.backends.numba.jit import CPU_FEATURES

VECTOR_BYTES = 128 if "+avx512f" in CPU_FEATURES else 64
I32 = ir.IntType(32)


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


def shaped_like(like: Any) -> Vector:
    return like if isinstance(like, Vector) else Vector(like.dtype)


def filled(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def shuffle(builder: Any, left: Any, right: Any, picks: Any) -> Any:
    picks = list(picks)
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(I32, len(picks)), picks))


def join(builder: Any, parts: list[Any], count: int) -> list[Any]:
    """Emit code that concatenates neighbouring vectors until `count` are left."""
    while len(parts) > count:
        joined = range(2 * parts[0].type.count)
        parts = [shuffle(builder, a, b, joined) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts


def repeat(builder: Any, scalar: Any, count: int) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
    return shuffle(builder, one, one, [0] * count)


def as_vector(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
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


def suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(builder.module.declare_intrinsic(f"llvm.{name}", fnty=signature), values)


def math_function(name: str) -> Callable[..., Any]:
    return lambda builder, *values: call(builder, f"{name}.{suffix(values[0].type)}", values[0].type, *values)


def compare(builder: Any, sign: str, left: Any, right: Any) -> Any:
    integers = isinstance(left.type.element, ir.IntType)
    return (builder.icmp_signed if integers else builder.fcmp_ordered)(sign, left, right)


def lanewise(emit: Callable[..., Any], operands: tuple[Any, ...], gives_mask: bool = False) -> Any:
    """Return the signature and code of an operation on vectors, with scalars broadcast."""
    vector = next((operand for operand in operands if isinstance(operand, Vector)), None)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(as_vector(context, builder, value, kind, vector) for value, kind in pairs))

    return (Vector(types.boolean, vector.count) if gives_mask else vector)(*operands), generate


def _define_operator(functions: tuple[Any, ...], emit: Callable[..., Any], gives_mask: bool = False) -> None:
    def typer(left: Any, right: Any) -> Any:
        found = lanewise(emit, (left, right), gives_mask)
        return found and found[0].return_type

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return lanewise(emit, signature.args, gives_mask)[1](context, builder, signature, values)

    for function in functions:
        type_callable(function)(lambda context: typer)
        for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *kinds)(lower)


def arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(
        builder, name if isinstance(a.type.element, ir.IntType) else f"f{name}"
    )(a, b)


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: compare(builder, sign, a, b)


def pick(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(compare(builder, sign, a, b), a, b)


_define_operator((operator.add, operator.iadd), arithmetic("add"))
_define_operator((operator.sub, operator.isub), arithmetic("sub"))
_define_operator((operator.mul, operator.imul), arithmetic("mul"))
_define_operator((operator.truediv, operator.itruediv), arithmetic("div"))
_define_operator((operator.and_, operator.iand), lambda builder, a, b: builder.and_(a, b))
_define_operator((operator.or_, operator.ior), lambda builder, a, b: builder.or_(a, b))
_define_operator((operator.rshift,), lambda builder, a, b: builder.lshr(a, b))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator((getattr(operator, _name),), _comparison(_sign), gives_mask=True)
type_callable(abs)(lambda context: lambda value: value if isinstance(value, Vector) else None)
lower_builtin(abs, Vector)(
    lambda context, builder, signature, values: math_function("fabs")(builder, *values)
)
