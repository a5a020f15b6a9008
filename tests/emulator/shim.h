// The part of CUDA C++ that the kernels use, for g++. Like NVRTC, it offers no standard header.
#pragma once

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
// One block runs at a time, on one host thread: a kernel's thread-local segment is its shared memory.
#define __shared__ thread_local

struct uint3 { unsigned x, y, z; };
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

namespace emulator {
typedef unsigned long long Bits;
enum Exchange { SHUFFLE, BALLOT, MATCH, WARP_BARRIER, MATRIX_LOAD, MATRIX_PRODUCT };
// Returns how many threads passed a true `vote`.
int block_barrier(int line, bool vote);
Bits warp_exchange(Exchange kind, unsigned mask, Bits value, int source);
int lane();
// In tensor_cores.h.
Bits shared_offset(const void* place);
void copy_async(unsigned target, const void* source);
void commit_copies();
void wait_for_copies(int pending);
void load_matrices(unsigned&, unsigned&, unsigned&, unsigned&, unsigned row);
void multiply_add(float&, float&, float&, float&, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, float,
                  float, float, float);

template <typename To, typename From>
inline To same_bits(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
    return to;
}

template <typename T>
inline T shuffle(unsigned mask, T value, int source) {
    static_assert(!__is_class(T) && sizeof(T) <= 8, "CUDA shuffles scalars only");
    return same_bits<T>(warp_exchange(SHUFFLE, mask, same_bits<Bits>(value), source));
}

template <int... I> struct Sequence {};
template <typename... A, int... I>
inline void call(void (*kernel)(A...), void** arguments, Sequence<I...>) {
    kernel(*static_cast<A*>(arguments[I])...);
}
template <typename... A>
inline void call(void (*kernel)(A...), void** arguments) {
    call(kernel, arguments, Sequence<__integer_pack(int(sizeof...(A)))...>());
}
template <typename... A>
inline const char* signature(void (*)(A...)) { return __PRETTY_FUNCTION__; }
}  // namespace emulator

#define __syncthreads() ((void)emulator::block_barrier(__LINE__, false))
#define __syncthreads_count(vote) emulator::block_barrier(__LINE__, (vote))
#define __syncthreads_or(vote) int(emulator::block_barrier(__LINE__, (vote)) > 0)
#define __syncthreads_and(vote) int(emulator::block_barrier(__LINE__, !(vote)) == 0)
inline void __threadfence() {}
inline void __threadfence_block() {}
// Blocks run one after another, so one that waits for another would wait for ever.
inline void __nanosleep(unsigned) { __builtin_trap(); }
inline emulator::Bits __cvta_generic_to_shared(const void* place) { return emulator::shared_offset(place); }

inline unsigned __ballot_sync(unsigned mask, int vote) {
    return unsigned(emulator::warp_exchange(emulator::BALLOT, mask, vote != 0, 0));
}
inline void __syncwarp(unsigned mask = ~0u) { emulator::warp_exchange(emulator::WARP_BARRIER, mask, 0, 0); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <typename T>
inline unsigned __match_any_sync(unsigned mask, T value) {
    return unsigned(emulator::warp_exchange(emulator::MATCH, mask, emulator::same_bits<emulator::Bits>(value), 0));
}
template <typename T>
inline T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}
template <typename T>
inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    const int lane = emulator::lane();
    return emulator::shuffle(mask, value, (lane ^ flip) > (lane | (width - 1)) ? lane : lane ^ flip);
}
template <typename T>
inline T __shfl_down_sync(unsigned mask, T value, unsigned step, int width = 32) {
    const int lane = emulator::lane();
    return emulator::shuffle(mask, value, lane % width + int(step) < width ? lane + step : lane);
}
template <typename T>
inline T __shfl_up_sync(unsigned mask, T value, unsigned step, int width = 32) {
    const int lane = emulator::lane();
    return emulator::shuffle(mask, value, lane % width >= int(step) ? lane - step : lane);
}

// Fibers switch only at barriers, so plain updates are atomic. Float atomics are left out on purpose:
// their sums depend on the order of arrival.
#define UNCHECKED inline __attribute__((noinline, no_sanitize_thread))
#define ATOMIC(T, name, update) \
    UNCHECKED T name(T* place, T value) { const T old = *place; *place = update; return old; }
#define INTEGER_FUNCTIONS(T)                                      \
    ATOMIC(T, atomicMin, value < old ? value : old)               \
    ATOMIC(T, atomicMax, value > old ? value : old)               \
    ATOMIC(T, atomicOr, old | value)                              \
    ATOMIC(T, atomicAnd, old & value)                             \
    inline T min(T a, T b) { return b < a ? b : a; }              \
    inline T max(T a, T b) { return b > a ? b : a; }
#define COUNTING_ATOMICS(T)                                       \
    ATOMIC(T, atomicAdd, old + value)                             \
    ATOMIC(T, atomicExch, value)                                  \
    UNCHECKED T atomicCAS(T* place, T expected, T value) {        \
        const T old = *place;                                     \
        if (old == expected) *place = value;                      \
        return old;                                               \
    }
INTEGER_FUNCTIONS(int) INTEGER_FUNCTIONS(unsigned) INTEGER_FUNCTIONS(long long) INTEGER_FUNCTIONS(unsigned long long)
COUNTING_ATOMICS(int) COUNTING_ATOMICS(unsigned) COUNTING_ATOMICS(unsigned long long)

#define UNARY(name)                                               \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                          \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
// In a namespace, so that these do not become definitions of the C library's functions.
inline namespace device_math {
UNARY(sqrt) UNARY(fabs) UNARY(exp) UNARY(log) UNARY(log2) UNARY(floor) UNARY(ceil) UNARY(rint)
BINARY(fmin) BINARY(fmax) BINARY(pow) BINARY(nextafter)
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
// The special function unit is exact at round arguments, and otherwise off by up to `error`.
inline float blurred(float value, float argument, float error) {
    const unsigned bits = emulator::same_bits<unsigned>(argument);
    return bits << 9 ? value + error * (int(bits * 2654435761u >> 16) % 3 - 1) : value;
}
inline float rounded_loosely(float value, float argument) { return value * blurred(1, argument, 0x1p-23f); }
inline float exp2(float x) { return x == floor(x) ? __builtin_exp2f(x) : rounded_loosely(__builtin_exp2f(x), x); }
inline double exp2(double x) { return __builtin_exp2(x); }
inline float rsqrtf(float x) { return rounded_loosely(1 / sqrt(x), x); }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double ldexp(double x, int exponent) { return __builtin_ldexp(x, exponent); }
inline double frexp(double x, int* exponent) { return __builtin_frexp(x, exponent); }
inline float min(float a, float b) { return fmin(a, b); }
inline float max(float a, float b) { return fmax(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
// As on the device, a divisor above 2^126 gives 0.
inline float __fdividef(float a, float b) { return a * rounded_loosely(1 / b, b); }
inline float __log2f(float x) { return blurred(log2(x), x, 0x1p-22f); }
}  // namespace device_math

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline float __int_as_float(int x) { return emulator::same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return emulator::same_bits<float>(x); }
inline int __float_as_int(float x) { return emulator::same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return emulator::same_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return emulator::same_bits<double>(x); }
inline double __hiloint2double(int high, int low) {
    return __longlong_as_double(emulator::Bits(high) << 32 | unsigned(low));
}
inline long long __double_as_longlong(double x) { return emulator::same_bits<long long>(x); }
template <typename T>
inline T __ldg(const T* place) { return *place; }
