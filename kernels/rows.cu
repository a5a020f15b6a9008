// Reading users' arrays, of any type and strides: their range, their faults, and their working values.
// The type is a run-time code, because these kernels wait on memory and each instantiation is a compile.
#include "common.cuh"

// NumPy's names, in capitals: the host code reads them.
enum Code { FLOAT32, FLOAT64, FLOAT16, BFLOAT16, BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64 };

// A float with `fraction` stored bits, widened by hand where the flush-to-zero mode would lose it.
__device__ __forceinline__ double widen(unsigned sign, unsigned exponent, unsigned digits, int fraction, int bias) {
    const double size = exponent == 2 * bias + 1 ? infinity<double>()
                        : exponent ? ldexp(double(digits | 1u << fraction), int(exponent) - bias - fraction)
                                   : ldexp(double(digits), 1 - bias - fraction);
    return sign ? -size : size;
}

__device__ __forceinline__ double from_float_bits(unsigned bits) {
    const bool subnormal = (bits & 0x7f800000u) == 0 && (bits & 0x7fffffu) != 0;
    return subnormal ? widen(bits >> 31, 0, bits & 0x7fffffu, 23, 127) : double(__int_as_float(int(bits)));
}

struct Source {
    const char* values;
    i64 code, row_stride, column_stride;  // strides in bytes

    template <typename T>
    static __device__ __forceinline__ T as(const char* place) { return *reinterpret_cast<const T*>(place); }

    // A half-precision NaN comes back as an infinity: both are faults.
    __device__ __forceinline__ double operator()(i64 row, i64 column) const {
        const char* place = values + row * row_stride + column * column_stride;
        if (code == FLOAT32) return from_float_bits(as<unsigned>(place));
        switch (code) {
            case FLOAT64: return as<double>(place);
            case FLOAT16: {
                const unsigned bits = as<unsigned short>(place);
                return widen(bits >> 15, bits >> 10 & 31, bits & 1023, 10, 15);
            }
            case BFLOAT16: return from_float_bits(unsigned(as<unsigned short>(place)) << 16);
            case BOOL: return as<unsigned char>(place) != 0;
            case INT8: return as<signed char>(place);
            case INT16: return as<short>(place);
            case INT32: return as<int>(place);
            case INT64: return double(as<i64>(place));
            case UINT8: return as<unsigned char>(place);
            case UINT16: return as<unsigned short>(place);
            case UINT32: return as<unsigned>(place);
            default: return double(as<u64>(place));
        }
    }
};

// Threads lie along a row and then down the rows, so a warp reads adjacent values however few the features.
struct Layout {
    int width, height, down;
    i64 column;
    bool used;

    __device__ __forceinline__ Layout(i64 d) {
        width = int(lesser<i64>(d, ROW_THREADS));
        height = ROW_THREADS / width;
        down = threadIdx.x / width;
        column = i64(blockIdx.x) * width + threadIdx.x % width;
        used = down < height && column < d;
    }
    __device__ __forceinline__ i64 first_row() const { return i64(blockIdx.y) * height + down; }
    __device__ __forceinline__ i64 row_step() const { return i64(gridDim.y) * height; }
};

// An unsigned key that sorts as the value does.
__device__ __forceinline__ u64 ordered(double value) {
    const u64 bits = u64(__double_as_longlong(value));
    return bits >> 63 ? ~bits : bits | 1ull << 63;
}

// What a thread has seen of one column.
struct Extent {
    double low = infinity<double>(), high = -infinity<double>();
    bool has_tiny = false;
    i64 bad_row = -1;

    __device__ __forceinline__ void read(const Source& source, const Layout& layout, i64 n, double tiny) {
#pragma unroll 4
        for (i64 row = layout.first_row(); row < n; row += layout.row_step()) {
            const double value = source(row, layout.column);
            low = lesser(low, value);
            high = greater(high, value);
            has_tiny |= value != 0 && fabs(value) < tiny;
            if (!(fabs(value) < infinity<double>()) && bad_row < 0) bad_row = row;
        }
    }

    // The same in integers, since a gaming card compares doubles more slowly than it reads floats.
    // Returns false if a value is not finite, which `read` then has to find.
    __device__ __forceinline__ bool read_floats(const Source& source, const Layout& layout, i64 n, double tiny) {
        const auto flipped = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };  // sorts as the float does
        const int endless = __float_as_int(infinity<float>());
        int least = endless, most = flipped(endless | 1 << 31);
        unsigned smallest = ~0u;  // less one, so that 0 is the greatest
        const char* column = source.values + layout.column * source.column_stride;
#pragma unroll 8
        for (i64 row = layout.first_row(); row < n; row += layout.row_step()) {
            const int bits = Source::as<int>(column + row * source.row_stride);
            least = min(least, flipped(bits)), most = max(most, flipped(bits));
            smallest = min(smallest, (bits & 0x7fffffff) - 1u);
        }
        if (most >= endless || least <= flipped(endless | 1 << 31)) return false;
        low = from_float_bits(flipped(least)), high = from_float_bits(flipped(most));
        has_tiny = smallest != ~0u && from_float_bits(smallest + 1) < tiny;
        return true;
    }
};

// `found` starts as zeros and only grows, so minima are stored inverted: d least values, d greatest values,
// the first cell that is not finite, and the first flat row. Last comes whether any value is `tiny` but not 0.
__global__ void __launch_bounds__(ROW_THREADS, 4)
scan_columns(const void* values, i64 code, i64 row_stride, i64 column_stride, i64 first, i64 n, i64 d, double tiny,
             u64* found) {
    __shared__ double lows[ROW_THREADS], highs[ROW_THREADS];
    const Source source{static_cast<const char*>(values), code, row_stride, column_stride};
    const Layout layout(d);
    Extent seen;
    if (layout.used && !(code == FLOAT32 && seen.read_floats(source, layout, n, tiny)))
        seen.read(source, layout, n, tiny);
    if (seen.bad_row >= 0) atomicMax(found + 2 * d, ~u64((first + seen.bad_row) * d + layout.column));
    if (seen.has_tiny) atomicMax(found + 2 * d + 2, u64(1));
    double low = seen.low, high = seen.high;
    lows[threadIdx.x] = low;
    highs[threadIdx.x] = high;
    __syncthreads();
    if (!layout.used || layout.down) return;
    for (int down = 1; down < layout.height; ++down) {
        low = lesser(low, lows[down * layout.width + threadIdx.x]);
        high = greater(high, highs[down * layout.width + threadIdx.x]);
    }
    atomicMax(found + layout.column, ~ordered(low));
    atomicMax(found + d + layout.column, ordered(high));
}

// A thread a row; nearly all stop at their first or second value.
__global__ void find_flat_row(const void* values, i64 code, i64 row_stride, i64 column_stride, i64 first, i64 n,
                              i64 d, bool centred, u64* found) {
    const Source source{static_cast<const char*>(values), code, row_stride, column_stride};
    const i64 row = global_thread();
    if (row >= n) return;
    const double level = centred ? source(row, 0) : 0.0;
    for (i64 column = 0; column < d; ++column)
        if (source(row, column) != level) return;
    atomicMax(found + 2 * d + 1, ~u64(first + row));
}

// A thread a row, whose size is its greatest offset from `origin`. `least` gets the least size above 0, inverted.
__global__ void __launch_bounds__(ROW_THREADS)
find_smallest_row(const void* values, i64 code, i64 row_stride, i64 column_stride, i64 n, i64 d,
                  const double* __restrict__ origin, u64* least) {
    const Source source{static_cast<const char*>(values), code, row_stride, column_stride};
    const i64 row = lesser(global_thread(), n - 1);
    double size = 0;
    for (i64 column = 0; column < d; ++column) size = greater(size, fabs(source(row, column) - origin[column]));
    size = block_reduce(size > 0 ? size : infinity<double>(), Least());
    if (threadIdx.x == 0) atomicMax(least, ~ordered(size));
}

// out = (x - origin) * scale, for the rows in `picks` or for all.
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS)
convert_rows(const void* values, i64 code, i64 row_stride, i64 column_stride, const i64* picks, i64 n, i64 d,
             const double* origin, double scale, T* __restrict__ out) {
    const Source source{static_cast<const char*>(values), code, row_stride, column_stride};
    const Layout layout(d);
    if (!layout.used) return;
    const double shift = origin ? origin[layout.column] : 0.0;
#pragma unroll 4
    for (i64 row = layout.first_row(); row < n; row += layout.row_step())
        out[row * d + layout.column] = T((source(picks ? picks[row] : row, layout.column) - shift) * scale);
}

// Rows of length 1 or, if `centred`, of mean 0 and sample variance 1. `lanes` threads share a row.
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS)
normalise_rows(const void* values, i64 code, i64 row_stride, i64 column_stride, const i64* picks, i64 n, i64 d,
               int lanes, bool centred, T* __restrict__ out) {
    const Source source{static_cast<const char*>(values), code, row_stride, column_stride};
    const i64 place = global_thread() / lanes;
    const int lane = threadIdx.x % lanes;
    const i64 clamped = lesser(place, n - 1);  // spare threads still take part in the shuffles
    const i64 row = picks ? picks[clamped] : clamped;

    // Missing cells (NaN) count in no sum, and stay missing. So does every cell of a row with nothing to compare.
    double low = infinity<double>(), high = -low, observed = 0;
    for (i64 f = lane; f < d; f += lanes) {
        const double value = source(row, f);
        low = lesser(low, value), high = greater(high, value), observed += value == value;
    }
    low = warp_reduce(low, Least(), lanes), high = warp_reduce(high, Greatest(), lanes);
    observed = warp_reduce(observed, Plus(), lanes);
    int exponent;
    frexp(greater(greater(0.0, high), -low), &exponent);
    const double scale = ldexp(1.0, lesser(-exponent, 1000));  // keeps the squares in range

    double mean = 0;
    if (centred) {
        for (i64 f = lane; f < d; f += lanes)
            if (const double value = source(row, f); value == value) mean += value * scale;
        mean = warp_reduce(mean, Plus(), lanes) / observed;
        if (low == high) mean = low * scale;
    }
    double squares = 0;
    for (i64 f = lane; f < d; f += lanes) {
        const double value = source(row, f) * scale - mean;
        if (value == value) squares = fma(value, value, squares);
    }
    const double length = sqrt(warp_reduce(squares, Plus(), lanes) / (centred ? observed - 1 : observed / double(d)));
    if (place >= n) return;
    for (i64 f = lane; f < d; f += lanes) out[place * d + f] = T((source(row, f) * scale - mean) / length);
}
