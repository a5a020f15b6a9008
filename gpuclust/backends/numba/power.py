"""A power function on whole vectors, which LLVM would otherwise compute lane by lane."""

import math
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from gpuclust.backends.numba.vectors import compare, filled, lanewise, math_function


def _power(builder: Any, base: Any, exponent: Any) -> Any:
    single = isinstance(base.type.element, ir.FloatType)
    width, fraction, bias, log_terms, exp_terms = (32, 23, 127, 5, 8) if single else (64, 52, 1023, 11, 14)
    integers = ir.VectorType(ir.IntType(width), base.type.count)

    def constant(value: float, kind: Any = base.type) -> Any:
        return filled(kind, value)

    def polynomial(x: Any, coefficients: list[float]) -> Any:
        result = constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = math_function("fmuladd")(builder, result, x, constant(coefficient))
        return result

    # base = 2^twos × a mantissa in [√½, √2), whose logarithm is a short series in (m − 1) / (m + 1).
    pattern, shift = builder.bitcast(base, integers), constant(fraction, integers)
    twos = builder.ashr(builder.sub(pattern, builder.bitcast(constant(math.sqrt(0.5)), integers)), shift)
    mantissa = builder.bitcast(builder.sub(pattern, builder.shl(twos, shift)), base.type)
    ratio = builder.fdiv(builder.fsub(mantissa, constant(1.0)), builder.fadd(mantissa, constant(1.0)))
    series = polynomial(builder.fmul(ratio, ratio), [2 / math.log(2) / (2 * i + 1) for i in range(log_terms)])
    logarithm = builder.fmul(
        exponent, math_function("fmuladd")(builder, ratio, series, builder.sitofp(twos, base.type))
    )
    whole = math_function("rint")(builder, logarithm)
    rest = polynomial(
        builder.fsub(logarithm, whole), [math.log(2) ** i / math.factorial(i) for i in range(exp_terms)]
    )
    scaled = builder.add(builder.bitcast(rest, integers), builder.shl(builder.fptosi(whole, integers), shift))
    normal = builder.and_(
        compare(builder, ">", base, constant(0.0)), compare(builder, ">", whole, constant(1.0 - bias))
    )
    return builder.select(normal, builder.bitcast(scaled, base.type), constant(0.0))


@intrinsic
def power(typing: Any, base: Any, exponent: Any) -> Any:
    """Return base ** exponent for results of at most 1. A base of 0, or an underflow, gives 0."""
    return lanewise(_power, (base, exponent))
