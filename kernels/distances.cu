// All distances between two sets of rows: a block a tile. With few features, writing them is all the cost.
#include "shapes.cuh"

template <typename T, int SHAPE, typename Metric>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 ? 2 : 1)
pairwise_distances(const T* __restrict__ left, i64 n_left, const T* __restrict__ right, i64 n_right, i64 d, bool root,
                   double unit, T* __restrict__ out) {
    typedef TileOf<T, SHAPE> Shape;
    constexpr int R = sizeof(Shape::at) / sizeof(T) / Shape::C;
    __shared__ typename Shape::Staging staging;
    const unsigned across = (n_right + Shape::COLUMNS - 1) / Shape::COLUMNS;
    const i64 first_row = i64(blockIdx.x / across) * Shape::ROWS;
    const i64 first_column = i64(blockIdx.x % across) * Shape::COLUMNS;
    Shape tile;
    tile.template compute<Metric>(staging, left + first_row * d, n_left - first_row, right + first_column * d,
                                  n_right - first_column, d);
    const i64 column = first_column + Shape::column(0);
    const bool whole = holds_points<T, 4>(out, n_right);
#pragma unroll
    for (int i = 0; i < R; ++i) {
        const i64 row = first_row + Shape::row(i);
        if (row >= n_left || column >= n_right) break;
        Point<T, 4> values;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            values.at[j] = root ? sqrt(tile.at[i][j]) : tile.at[i][j];
            if (unit != 1) values.at[j] = T(values.at[j] * unit);  // the unit may lie outside float32's range
        }
        T* place = out + row * n_right + column;
        if (whole) {
            *reinterpret_cast<Point<T, 4>*>(place) = values;
        } else {
#pragma unroll
            for (int j = 0; j < 4; ++j)
                if (column + j < n_right) place[j] = values.at[j];
        }
    }
}
