"""The emulator runs one block at a time, so here real threads stand for the blocks of ``phases.cuh``."""

import ctypes

import pytest

from gpuclust.backends.cuda import runtime
from tests.emulator import compiler, emulation

PROGRAM = """
#include <atomic>
#include <thread>
#include <vector>
#define __device__
#define __forceinline__
#define __shared__ thread_local
const struct { unsigned x; } threadIdx{0}, blockIdx{0};
void __syncthreads() {}
void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
void __nanosleep(int) { std::this_thread::yield(); }
int atomicAdd(int* place, int value) { return __atomic_fetch_add(place, value, __ATOMIC_RELAXED); }
void atomicMax(int* place, int value) {
    for (int old = *place; old < value && !__atomic_compare_exchange_n(place, &old, value, 0, 0, 0);) {}
}
%s
// Returns the tasks that ran, or -1 if one ran before the phases below it had ended.
extern "C" int run(int resident, int waves, int phases, int last) {
    const auto tasks_of = [](int phase) { return phase * 7 %% 5; };
    int counters[2] = {};
    std::vector<std::atomic<int>> ended(phases);
    std::atomic<int> total{0}, early{0};
    const auto work = [&](int phase, int task) {
        if (phase > last) return false;
        for (int earlier = 0; earlier < phase; ++earlier) early += ended[earlier] != tasks_of(earlier);
        std::this_thread::yield();
        early += task < 0 || task >= tasks_of(phase);
        return ++ended[phase], ++total, true;
    };
    std::vector<std::thread> blocks;
    for (int place = 0; place < resident; ++place)
        blocks.emplace_back([&] {
            for (int wave = 0; wave < waves; ++wave) run_phases(counters, 0, phases, tasks_of, work);
        });
    for (std::thread& block : blocks) block.join();
    return early ? -1 : int(total);
}
"""


@pytest.mark.parametrize("resident", [1, 3, 16])
@pytest.mark.parametrize("last", [0, 17, 60])
def test_blocks_that_run_at_once_keep_the_order_and_all_end(resident, last):
    source = runtime.source_of("phases.cuh")
    with emulation():  # which needs the same compiler
        path = compiler.build(PROGRAM % source[source.index("// Runs the phases") :], ("-O1", "-pthread"))
    expected = sum(phase * 7 % 5 for phase in range(min(last + 1, 40)))
    assert [ctypes.CDLL(path).run(resident, 3, 40, last) for _ in range(5)] == [expected] * 5
