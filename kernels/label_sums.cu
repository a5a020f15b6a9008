// Sums stored values by stored labels. Each range of rows gets (k, d + 1) float64 sums for each start: the weighted
// values and, last, the weights. `start_stride` values separate two starts' rows.
#include "label_table.cuh"

// A block a range, where the table fits.
template <typename T, bool WEIGHTED>
__global__ void __launch_bounds__(TILE_THREADS, 3)
sum_in_table(const T* __restrict__ rows, const i64* spans, const double* __restrict__ weights, i64 n, int d,
             i64 range_rows, double* partials, i64 first_range, i64 n_ranges, const i64* status, int k,
             i64 start_stride, const int* __restrict__ labels, int groups, int pitch) {
    constexpr int PIECE = 1 << 16;  // keeps the table's offsets within an int
    if (is_frozen(status)) return;
    const Range range(table_rows(n, spans), range_rows);
    LabelTable table(k, d, WEIGHTED, groups, pitch);
    rows += start_stride ? blockIdx.y * start_stride : table_begin(spans) * d;
    labels += blockIdx.y * n;
    __syncthreads();
    for (i64 first = range.begin; first < range.end; first += PIECE) {
        const int count = range.rows_from(first, PIECE);
        table.add<WEIGHTED>(rows + first * d, WEIGHTED ? weights + first : weights, labels + first, count);
#pragma unroll 4
        for (int row = threadIdx.x; !WEIGHTED && row < count; row += TILE_THREADS) table.count(labels[first + row]);
    }
    __syncthreads();
    table.write(own_partial(partials, first_range, n_ranges, i64(k) * (d + 1)));
}

// For any k and d. A warp takes `held` labels and SLAB * WARP features. It queues those labels' rows as it finds
// them in the range, and adds them in row order. With `changed`, which has an entry for each start, range and
// label, only the sums whose entry is `stamp` are made anew; the others are left from the step before.
// With very many labels, finding the rows would cost more than adding them. Then `order` lists all starts' rows by
// start, range and label, and those of each begin at its entry of `bounds`. The sums are the same.
template <typename T, bool WEIGHTED>
__global__ void __launch_bounds__(TILE_THREADS, 2)
sum_by_warps(const T* __restrict__ rows, const i64* spans, const double* __restrict__ weights, i64 n, int d,
             i64 range_rows, double* partials, i64 first_range, i64 n_ranges, const i64* status, int k,
             i64 start_stride, const int* __restrict__ labels, int held, const int* __restrict__ changed, int stamp,
             const i64* __restrict__ order, const i64* __restrict__ bounds) {
    constexpr int WARPS = TILE_THREADS / WARP, SCANNED = 4, BATCH = 32 / sizeof(T), FEATURES = SLAB * WARP;
    __shared__ double all_cells[WARPS][WARP_CELLS];
    __shared__ int queues[WARPS][(SCANNED + 1) * WARP];
    if (is_frozen(status)) return;
    const Range range(table_rows(n, spans), range_rows);
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int slabs = (d + FEATURES - 1) / FEATURES, pitch = lesser(d, int(FEATURES)) + 1;
    double* cells = all_cells[warp];
    int* queue = queues[warp];
    rows += (start_stride ? blockIdx.y * start_stride : table_begin(spans) * d) + range.begin * d;
    labels += blockIdx.y * n + range.begin;
    if (changed) changed += (blockIdx.y * n_ranges + first_range + blockIdx.x) * k;
    const auto is_due = [&](int label) { return !changed || changed[label] == stamp; };

    for (int task = blockIdx.z * WARPS + warp; task < (k + held - 1) / held * slabs; task += gridDim.z * WARPS) {
        const int low = task / slabs * held, count = lesser(held, k - low);
        const int feature = task % slabs * FEATURES + lane;
        const bool weighs = feature == 0;
        bool any_due = false;
        for (int i = lane; i < count; i += WARP) any_due |= is_due(low + i);
        if (!__any_sync(ALL_LANES, any_due)) continue;
        for (int i = lane; i < count * pitch; i += WARP) cells[i] = 0;

        const i64 segment = (i64(blockIdx.y) * gridDim.x + blockIdx.x) * k + low;
        const i64* listed = order ? order + bounds[segment] : order;
        const int size = int(order ? bounds[segment + count] - bounds[segment] : range.end - range.begin);
        for (int first = 0, queued = 0; first < size; first += SCANNED * WARP) {
            int row[SCANNED];
            unsigned place[SCANNED];  // of the row's label among this warp's
            bool any = false;
#pragma unroll
            for (int b = 0; b < SCANNED; ++b) row[b] = first + b * WARP + lane, place[b] = count;
            if (order) {
#pragma unroll
                for (int b = 0; b < SCANNED; ++b)
                    if (row[b] < size)
                        place[b] = labels[row[b] = int(listed[row[b]] - blockIdx.y * n - range.begin)] - low;
            } else {
#pragma unroll
                for (int b = 0; b < SCANNED; ++b)
                    if (row[b] < size) place[b] = labels[row[b]] - low;
            }
#pragma unroll
            for (int b = 0; b < SCANNED; ++b) any |= place[b] < count;
            if (__any_sync(ALL_LANES, any)) {
#pragma unroll
                for (int b = 0; b < SCANNED; ++b) {
                    const bool own = place[b] < count && is_due(low + place[b]);
                    const unsigned votes = __ballot_sync(ALL_LANES, own);
                    if (own) queue[queued + __popc(votes & ((1u << lane) - 1))] = row[b];
                    queued += __popc(votes);
                }
            }
            if (queued < WARP && first + SCANNED * WARP < size) continue;
            __syncwarp();
            for (int at = 0; at < queued; at += BATCH) {
                T value[BATCH][SLAB];
                double weight[BATCH];
                int cell[BATCH];
#pragma unroll
                for (int b = 0; b < BATCH; ++b) {
                    const int row = queue[lesser(at + b, queued - 1)];
                    cell[b] = (labels[row] - low) * pitch;
                    weight[b] = WEIGHTED ? weights[range.begin + row] : 1;
#pragma unroll
                    for (int s = 0; s < SLAB; ++s)
                        value[b][s] = feature + s * WARP < d ? rows[i64(row) * d + feature + s * WARP] : T(0);
                }
#pragma unroll
                for (int b = 0; b < BATCH; ++b) {
                    if (at + b >= queued) break;
#pragma unroll
                    for (int s = 0; s < SLAB; ++s) {
                        if (feature + s * WARP >= d) break;
                        double& sum = cells[cell[b] + lane + s * WARP];
                        sum = fma(weight[b], widened(value[b][s]), sum);
                    }
                    if (!weighs) continue;
                    // Without weights, the cell's bits count in integers.
                    double& mass = cells[cell[b] + pitch - 1];
                    mass = WEIGHTED ? mass + weight[b] : __longlong_as_double(__double_as_longlong(mass) + 1);
                }
            }
            __syncwarp();
            queued = 0;
        }

        double* out = own_partial(partials, first_range, n_ranges, i64(k) * (d + 1)) + i64(low) * (d + 1);
        for (int i = 0; i < count; ++i, out += d + 1) {
            if (!is_due(low + i)) continue;
#pragma unroll
            for (int s = 0; s < SLAB; ++s)
                if (feature + s * WARP < d) out[feature + s * WARP] = cells[i * pitch + lane + s * WARP];
            const double mass = weighs ? cells[i * pitch + pitch - 1] : 0;
            if (weighs) out[d] = WEIGHTED ? mass : double(__double_as_longlong(mass));
        }
        __syncwarp();
    }
}
