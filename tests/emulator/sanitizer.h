// The emulator's memcheck and racecheck, appended to scheduler.cpp. With -fsanitize=thread, g++ calls these
// hooks before each access of a kernel. The history is a lossy table: it can miss a race, but invents none.
namespace {
struct Access {
    Bits block;  // counted over all launches; 0 for none
    int thread, barriers, warp_barriers;
};

struct History {
    Bits word;
    Access write, reads[2];
};

constexpr int HISTORY_BITS = 20;
History* histories = static_cast<History*>(calloc(1 << HISTORY_BITS, sizeof(History)));

bool within(const char* place, const void* start, size_t size) { return size_t(place - (const char*)start) < size; }

bool races(const Access& earlier, const Access& now, bool shared) {
    if (earlier.block <= blocks_before_launch) return false;
    if (earlier.block != now.block) return !shared;
    if (earlier.thread == now.thread || earlier.barriers != now.barriers) return false;
    return earlier.thread / 32 != now.thread / 32 || earlier.warp_barriers == now.warp_barriers;
}

void check(const char* place, size_t size, bool writes) {
    if (within(place, stacks, size_t(MOST_THREADS) * STACK_SPACING)) return;
    const bool shared = within(place, static_shared.start, static_shared.size) ||
                        within(place, dynamic_shared_bytes, sizeof dynamic_shared_bytes);
    for (const char* const* bounds = allocations; !shared && bounds[0]; bounds += 2)
        if (within(place, bounds[0] - 512, 512) || within(place + size - 1, bounds[1], 512))
            fail("access outside an array, at byte", place - bounds[0]);

    const Access now{blocks_run, current, barriers_passed, warp_barriers_passed[current / 32]};
    for (Bits word = Bits(place) / 4; size >= 4; size -= 4, ++word) {
        History& history = histories[word * 0x9E3779B97F4A7C15ull >> (64 - HISTORY_BITS)];
        if (history.word != word) history = {word};
        const Access* rivals[] = {&history.write, &history.reads[0], &history.reads[1]};
        for (int i = 0; i < (writes ? 3 : 1); ++i)
            if (races(*rivals[i], now, shared))
                fail(shared ? "race in shared memory with thread" : "race in global memory with thread",
                     rivals[i]->thread);
        if (!writes && history.reads[0].thread != current) history.reads[1] = history.reads[0];
        (writes ? history.write : history.reads[0]) = now;
    }
}
}  // namespace

#define HOOKS(name, size, ...)                                                                   \
    extern "C" void __tsan_read##name(char* place, ##__VA_ARGS__) { check(place, size, false); } \
    extern "C" void __tsan_write##name(char* place, ##__VA_ARGS__) { check(place, size, true); }
HOOKS(1, 1) HOOKS(2, 2) HOOKS(4, 4) HOOKS(8, 8) HOOKS(16, 16) HOOKS(_range, size, size_t size)
extern "C" void __tsan_init() {}
