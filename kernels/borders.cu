// The clusters that each row could move to under size limits: a thread a row of a (k, n) table of squared distances.
#include "common.cuh"

// Writes the row's own squared distance and whether it is on a border. If so, also its BORDER_CHOICES clusters and
// costs, as backends/steps/borders.py defines them. Scores in T rule out most rows, as doubles are slow on gaming
// cards. `rough_prices` are not negative, so those scores err by a relative `rounding`.
template <typename T>
__global__ void find_border(const T* __restrict__ table, i64 n, int k, const double* __restrict__ weights,
                            const int* __restrict__ labels, const double* __restrict__ prices,
                            const T* __restrict__ rough_prices, double rounding, double margin, i64 turn,
                            T* __restrict__ squares, int* __restrict__ found, int* __restrict__ all_clusters,
                            double* __restrict__ all_costs) {
    const i64 row = global_thread();
    if (row >= n) return;
    const T* column = table + row;
    const int own = labels[row];
    const double weight = weights ? weights[row] : 1.0;
    const T square = squares[row] = column[own * n], rough_weight = weight;
    T least = infinity<T>();
    for (int j = 0; j < k; ++j)
        if (j != own) least = fmin(least, fma(column[j * n], rough_weight, rough_prices[j]));
    found[row] = 0;
    if (least > (fma(square, rough_weight, rough_prices[own]) + margin) * (1 + rounding)) return;

    constexpr int LAST = BORDER_CHOICES - 2;  // of the places that go by score
    int* clusters = all_clusters + row * BORDER_CHOICES;
    double* costs = all_costs + row * BORDER_CHOICES;
    const auto put = [&](int place, int cluster, double cost) { clusters[place] = cluster, costs[place] = cost; };
    const auto score_at = [&](int place) { return costs[place] + prices[clusters[place]]; };
    for (int place = 0; place <= LAST + 1; ++place) put(place, place ? -1 : own, weight * square);
    double bar = score_at(0) + margin;
    const int by_turn = (row + turn) % k;
    put(LAST + 1, by_turn, weight * column[by_turn * n]);
    if (by_turn == own || !(score_at(LAST + 1) < bar)) clusters[LAST + 1] = -1;
    for (int j = 0, count = 1; j < k; ++j) {
        const double cost = weight * column[j * n], score = cost + prices[j];
        if (!(score < bar) || j == own) continue;
        int place = lesser(count++, int(LAST));
        for (; place > 1 && score < score_at(place - 1); --place) put(place, clusters[place - 1], costs[place - 1]);
        put(place, j, cost);
        if (count > LAST) bar = score_at(LAST);
        found[row] = 1;
    }
}
