// Lloyd's algorithm by direct differences. The grid's y is the start.
#include "assigner.cuh"
#include "label_table.cuh"
#include "phases.cuh"
#include "update.cuh"

// Whole steps, where the sums fit shared memory. Labels never leave it, and the rows are read again from cache.
// A step has three phases: the sums of each range of rows, their totals, and the update. Without `counters`, only
// the first runs, a block a range. `path` gets the centres after each step.
template <typename T, int SHAPE, bool WEIGHTED>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 && SHAPE != WIDE_TILE ? 2 : 1)
lloyd_steps(const T* rows, const i64* spans, const double* weights, i64 n, int d, i64 range_rows, double* partials,
            i64 first_range, i64 n_ranges, i64* status, int k, T* batch, int groups, int pitch, int* counters,
            int steps, double* all_sums, int lanes, bool unit_length, i64 max_iter, const double* thresholds,
            i64* n_iter, T* path) {
    typedef Assigner<T, SHAPE> Shape;
    __shared__ typename Shape::Staging staging;
    __shared__ int labels[Shape::ROWS];
    const int width = k * (d + 1);
    const auto tasks = [&](int phase) {
        return phase % 3 == 0 ? int(n_ranges) : phase % 3 == 2 ? 1 : n_ranges > 1 ? (width + WARP - 1) / WARP : 0;
    };
    run_phases(counters ? counters + 2 * blockIdx.y : counters, 0, 3 * steps, tasks, [&](int phase, int task) {
        if (is_frozen(status)) return false;
        T* centers = batch + i64(blockIdx.y) * k * d;
        if (phase % 3 == 0) {
            const Range range(table_rows(n, spans), range_rows, task);
            LabelTable table(k, d, WEIGHTED, groups, pitch);
            const int size = int(range.end - range.begin);
            const T* tile = rows + (table_begin(spans) + range.begin) * d;
            for (int first = 0; first < size; first += Shape::ROWS, tile += Shape::ROWS * d) {
                const int count = lesser(size - first, int(Shape::ROWS));
                Shape shape;  // its first barrier also ends the clearing of the table
                shape.run(staging, first > 0, tile, count, d, centers, k,
                          [&](int row, const Closest<T>& closest) {
                              labels[row] = closest.label;
                              if (!WEIGHTED) table.count(row < count ? closest.label : k);
                          });
                __syncthreads();
                table.add<WEIGHTED>(tile, WEIGHTED ? weights + range.begin + first : weights, labels, count);
                __syncthreads();
            }
            table.write(own_partial(partials, first_range, n_ranges, width, task));
            return true;
        }
        double* sums = all_sums + i64(blockIdx.y) * width;
        if (phase % 3 == 1) {
            add_ranges(partials + blockIdx.y * n_ranges * width, n_ranges, width, task * WARP, sums);
        } else {
            T* trace = path ? path + (i64(phase / 3) * gridDim.y + blockIdx.y) * k * d : path;
            conclude(move_centers(sums, k, d, 0, k, lanes, unit_length, false, centers, trace), max_iter, thresholds,
                     status, n_iter);
        }
        return true;
    });
}

// A block a tile of rows, from tile `first_block` on. Writes (starts, n) labels and, if wanted, their squared
// distances. Very many centres take several launches, each of `span` centres, which carry on from those `costs`.
template <typename T, int SHAPE>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 ? 2 : 1)
assign_rows(const T* __restrict__ rows, const i64* spans, i64 n, int d, const i64* status, i64 k,
            const T* __restrict__ batch, i64 first_block, int first_center, int span, int* __restrict__ labels,
            T* __restrict__ costs) {
    typedef Assigner<T, SHAPE> Shape;
    __shared__ typename Shape::Staging staging;
    if (is_frozen(status)) return;
    const Range range(table_rows(n, spans), Shape::ROWS, first_block + blockIdx.x);
    if (range.end <= range.begin) return;
    const int count = int(range.end - range.begin);
    const i64 offset = blockIdx.y * n + range.begin;
    Shape shape;
    shape.run(staging, false, rows + (table_begin(spans) + range.begin) * d, count, d,
              batch + (blockIdx.y * k + first_center) * d, span, [&](int row, const Closest<T>& closest) {
                  if (row >= count || (first_center && !(closest.best < costs[offset + row]))) return;
                  labels[offset + row] = first_center + closest.label;
                  if (costs) costs[offset + row] = closest.best;
              });
}
