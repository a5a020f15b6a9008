// What the steps of fuzzy c-means share. A row's pull on a centre is w u^m.
//
// A block takes one range of rows, for one start and some of its centres. It writes their (d + 1) float64 sums,
// of pull * (row - centre) and of the pulls. J follows the last centre's sums.
// Sums of differences keep tight, distant clusters accurate in float32.
// Pulls can lie far outside float32's range (m = 50), so they are summed relative to the largest one nearby.
//
// A block that has all centres works out each row's Shares as it goes. With more centres, another kernel has
// left them in `notes`, which is (starts, n, 2).
#pragma once
#include "shapes.cuh"

__device__ __forceinline__ float quotient(float a, float b) { return __fdividef(a, b); }
__device__ __forceinline__ double quotient(double a, double b) { return a / b; }
__device__ __forceinline__ float quick_log2(float x) { return __log2f(x); }
__device__ __forceinline__ double quick_log2(double x) { return log2(x); }

// The nearest squared distance over another. It is at most 1, and 1 for a row on coincident centres.
template <typename T>
__device__ __forceinline__ T ratio(T nearest, T square) {
    return square > nearest ? quotient(nearest, square) : T(1);
}

template <typename T>
__device__ __forceinline__ double wide_exp2(T exponent) {
    const T whole = floor(fmax(exponent, T(-2000)));
    return ldexp(double(exp2(exponent - whole)), int(whole));
}

// Weights are doubles of any size, but a gaming card is slow to take their roots and logarithms as such.
template <typename T>
__device__ __forceinline__ T root_of(double weight) {
    return sizeof(T) == 4 ? sqrt(T(weight * 0x1p100)) * T(0x1p-50) : sqrt(T(weight));
}

template <typename T>
__device__ __forceinline__ T log2_of(double weight) {
    if (sizeof(T) == 8) return log2(T(weight));
    const i64 bits = __double_as_longlong(weight);
    const int exponent = int(bits >> 52) & 0x7ff;
    const float mantissa = __int_as_float(0x3f800000 | (int(bits >> 29) & 0x7fffff));
    return exponent ? T(exponent - 1023) + log2(mantissa) : -infinity<T>();
}

// A `level` stands for a pull and rises with it. With m = 2 it is the pull's square root: no power is needed.
template <typename T, bool M_IS_TWO>
struct Rule {
    static constexpr T LOWEST = sizeof(T) == 4 ? 1e-36 : 1e-150;
    static constexpr T NO_PULL = 0;

    __device__ __forceinline__ Rule(double) {}
    __device__ __forceinline__ T share(T ratio) const { return ratio; }
    __device__ __forceinline__ T factor(T shares, const double* weight) const {
        return (weight ? root_of<T>(*weight) : T(1)) / shares;
    }
    __device__ __forceinline__ double objective(T nearest, T shares) const { return nearest / shares; }
    __device__ __forceinline__ T level(T ratio, T factor) const { return ratio * factor; }
    static __device__ __forceinline__ T above(T level) { return level * 16; }
    static __device__ __forceinline__ T pivot(T top) { return 1 / top; }
    static __device__ __forceinline__ T pull(T level, T pivot) { return (level * pivot) * (level * pivot); }
    static __device__ __forceinline__ double unit(T pivot) { return 1 / (double(pivot) * pivot); }
};

// Otherwise it is the pull's logarithm.
template <typename T>
struct Rule<T, false> {
    static constexpr T LOWEST = -1100;
    static constexpr T NO_PULL = -1e30;
    T m, exponent;

    __device__ __forceinline__ Rule(double m) : m(fmin(m, 1e30)), exponent(1 / fmin(m - 1, 1e30)) {}
    __device__ __forceinline__ T share(T ratio) const { return exp2(exponent * log_of(ratio)); }
    __device__ __forceinline__ T factor(T shares, const double* weight) const {
        return (weight ? log2_of<T>(*weight) : T(0)) - m * log2(shares);
    }
    __device__ __forceinline__ double objective(T nearest, T shares) const {
        return nearest * wide_exp2(-log2(shares) / exponent);
    }
    __device__ __forceinline__ T level(T ratio, T factor) const { return fma(1 + exponent, log_of(ratio), factor); }
    static __device__ __forceinline__ T above(T level) { return level + 4; }
    static __device__ __forceinline__ T pivot(T top) { return top; }
    static __device__ __forceinline__ T pull(T level, T pivot) { return exp2(level - pivot); }
    static __device__ __forceinline__ double unit(T pivot) { return wide_exp2(pivot); }

private:
    // The quick logarithm has an absolute error, which a huge exponent must not turn into a share above 1.
    static __device__ __forceinline__ T log_of(T ratio) { return ratio < 1 ? fmin(quick_log2(ratio), T(0)) : T(0); }
};

// A row's nearest squared distance, and the sum of its shares relative to that: u = share / shares.
template <typename T>
struct Shares {
    T nearest = infinity<T>(), shares = 0;

    // Takes in more centres in one pass, rescaling whichever side is farther.
    template <typename Rule>
    __device__ __forceinline__ void add(const Rule& rule, T square, T their_shares) {
        const T scale = rule.share(ratio(fmin(nearest, square), fmax(nearest, square)));
        shares = square < nearest ? fma(shares, scale, their_shares) : fma(their_shares, scale, shares);
        nearest = fmin(nearest, square);
    }
};

// The rows `from` to `to` of a block's range, which is counted from `first_block` on. Later slices add to the sums
// of earlier ones.
struct Slice {
    i64 begin, end;

    __device__ __forceinline__ Slice(i64 n, i64 range_rows, i64 first_block, i64 from, i64 to)
        : begin((first_block + blockIdx.x) * range_rows + from), end(lesser(n, begin - from + to)) {}

    __device__ __forceinline__ int rows_from(i64 first, int most) const { return int(lesser<i64>(most, end - first)); }
};
