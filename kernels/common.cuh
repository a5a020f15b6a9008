// Types and reductions that every kernel uses. Nothing here needs a CUDA header.
#pragma once
#include "sizes.cuh"

typedef long long i64;  // what a Python int arrives as, and the type of every offset
typedef unsigned long long u64;

constexpr unsigned ALL_LANES = 0xffffffffu;

extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];

// The memory that a launch asks for with `shared=`, aligned to 16 bytes.
template <typename T>
__device__ __forceinline__ T* dynamic_shared() {
    return reinterpret_cast<T*>(dynamic_shared_bytes);
}

template <typename T>
__device__ __forceinline__ T infinity() {
    return T(__int_as_float(0x7f800000));
}

template <typename T>
__device__ __forceinline__ T lesser(T a, T b) {
    return b < a ? b : a;
}

template <typename T>
__device__ __forceinline__ T greater(T a, T b) {
    return b > a ? b : a;
}

// Values that are not negative have the order of their bits.
__device__ __forceinline__ u64 bits_of(float value) { return __float_as_uint(value); }
__device__ __forceinline__ u64 bits_of(double value) { return __double_as_longlong(value); }

// A sum that loses nothing as it grows long. Gaming cards add doubles slowly, so floats use Kahan's method.
template <typename T>
struct LongSum {
    T value = 0, lost = 0;

    __device__ __forceinline__ void operator+=(T term) {
        if (sizeof(T) == 4) term -= lost;
        const T sum = value + term;
        if (sizeof(T) == 4) lost = (sum - value) - term;
        value = sum;
    }
};

// A finite float as a double, by integer instructions. On a gaming card, converting is as slow as adding doubles.
__device__ __forceinline__ double widened(float value) {
    const int bits = __float_as_int(value);
    int high = bits >> 3 & ~(7 << 28);
    if (value != 0) high += (1023 - 127) << 20;
    return __hiloint2double(high, int(unsigned(bits) << 29));
}

__device__ __forceinline__ double widened(double value) { return value; }

__device__ __forceinline__ i64 global_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

struct Plus {
    template <typename T>
    __device__ __forceinline__ T operator()(T a, T b) const { return a + b; }
};

struct Least {
    template <typename T>
    __device__ __forceinline__ T operator()(T a, T b) const { return lesser(a, b); }
};

struct Greatest {
    template <typename T>
    __device__ __forceinline__ T operator()(T a, T b) const { return greater(a, b); }
};

// Combines each aligned group of `lanes` lanes in a fixed tree. The whole warp calls it, and all get a result.
template <typename T, typename Op>
__device__ __forceinline__ T warp_reduce(T value, Op op, int lanes = WARP) {
    for (int step = lanes / 2; step > 0; step /= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// The same over a one-dimensional block of whole warps.
template <typename T, typename Op>
__device__ __forceinline__ T block_reduce(T value, Op op) {
    __shared__ T of_warp[WARP];
    value = warp_reduce(value, op);
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < blockDim.x / WARP; ++warp) value = op(value, of_warp[warp]);
    return value;
}
