// Runs a grid, a block at a time, with a fiber for each thread. Blocks and threads go in a seeded random
// order, and a thread runs until it must wait, so a missing barrier shows as a wrong result.
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef unsigned long long Bits;
struct uint3 { unsigned x, y, z; };
uint3 threadIdx, blockIdx, blockDim, gridDim;

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 17, MOST_SHARED = 99 << 10, GUARD = 1024, POISON = 0xff;
constexpr int STACK_SPACING = STACK_BYTES + 320;  // keeps the tops of the stacks out of each other's cache sets
alignas(16) thread_local unsigned char dynamic_shared_bytes[MOST_SHARED + GUARD];

namespace emulator {
enum Exchange { SHUFFLE, BALLOT, MATCH, WARP_BARRIER, MATRIX_LOAD, MATRIX_PRODUCT };
}

namespace {
struct Fiber {
    void* resume[5];
    bool exists;
    uint3 index;
    int kind, source;
    unsigned mask;
    Bits value, result;
};

Fiber fibers[MOST_THREADS];
void* host[5];
int ready[MOST_THREADS], n_ready, at_barrier[MOST_THREADS], n_at_barrier, barrier_line, votes;
unsigned alive[MOST_THREADS / 32], waiting[MOST_THREADS / 32];
int current, n_alive;
Bits random_state;
void (*kernel)(void**);
void** kernel_arguments;
char fault[256];
char* const stacks = static_cast<char*>(malloc(size_t(MOST_THREADS) * STACK_SPACING));
struct Segment { char* inside; char* start; size_t size; } static_shared;

// What sanitizer.h reads.
Bits blocks_run, blocks_before_launch;
int barriers_passed, warp_barriers_passed[MOST_THREADS / 32];
const char* const* allocations;

// What tensor_cores.h reads and defines.
int dynamic_size;
void finish_copies();
void forget_copies(int thread);

unsigned random_below(unsigned bound) {
    random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
    return (random_state >> 32) * bound >> 32;
}

// Inserts a thread at a random place among the ready threads from `floor` up.
void make_ready(int thread, int floor) {
    const int place = floor + random_below(n_ready - floor + 1);
    ready[n_ready++] = ready[place];
    ready[place] = thread;
}

[[noreturn]] __attribute__((noinline)) void jump(void** target) { __builtin_longjmp(target, 1); }

[[noreturn]] void run_next() {
    if (fault[0] || !n_ready) jump(host);
    current = ready[--n_ready];
    threadIdx = fibers[current].index;
    jump(fibers[current].resume);
}

__attribute__((noinline)) void suspend() {
    if (!__builtin_setjmp(fibers[current].resume)) run_next();
}

[[noreturn]] void fail(const char* what, long detail) {
    snprintf(fault, sizeof fault, "%s %ld, in thread %d of block (%u, %u, %u)", what, detail, current, blockIdx.x,
             blockIdx.y, blockIdx.z);
    jump(host);
}

void release_block() {
    if (!n_at_barrier || n_at_barrier < n_alive) return;
    for (int i = 0; i < n_at_barrier; ++i) {
        fibers[at_barrier[i]].result = votes;
        make_ready(at_barrier[i], 0);
    }
    n_at_barrier = votes = 0;
    ++barriers_passed;
}

void release_lanes(int warp, unsigned mask) {
    const unsigned group = mask & alive[warp];
    if ((waiting[warp] & group) != group) return;
    Fiber* lanes = fibers + warp * 32;
    unsigned ballot = 0;
    for (unsigned rest = group; rest; rest &= rest - 1) {
        const Fiber& fiber = lanes[__builtin_ctz(rest)];
        if (fiber.mask != mask) return;  // it waits in a smaller group, and may come here later
        if (fiber.kind != lanes[__builtin_ctz(group)].kind) fail("different warp operations met in warp", warp);
        if (fiber.value) ballot |= rest & -rest;
    }
    warp_barriers_passed[warp] += lanes[__builtin_ctz(group)].kind == emulator::WARP_BARRIER;
    const int floor = n_ready;
    for (unsigned rest = group; rest; rest &= rest - 1) {
        Fiber& fiber = lanes[__builtin_ctz(rest)];
        if (fiber.kind == emulator::SHUFFLE) {
            fiber.result = group >> fiber.source & 1 ? lanes[fiber.source].value : ~0ull;
        } else if (fiber.kind != emulator::MATCH) {
            fiber.result = ballot;
        } else {
            unsigned same = 0;
            for (int other = 0; other < 32; ++other) same |= unsigned(lanes[other].value == fiber.value) << other;
            fiber.result = same & group;
        }
        make_ready(&fiber - fibers, floor);
    }
    waiting[warp] &= ~group;
}

void fiber_main() {
    if (!__builtin_setjmp(fibers[current].resume)) jump(host);
    for (;;) {
        forget_copies(current);
        kernel(kernel_arguments);
        finish_copies();
        const int warp = current / 32;
        alive[warp] &= ~(1u << current % 32);
        --n_alive;
        for (unsigned rest = waiting[warp]; rest; rest &= (rest - 1) & waiting[warp])
            release_lanes(warp, fibers[warp * 32 + __builtin_ctz(rest)].mask);
        release_block();
        suspend();
    }
}

__attribute__((noinline)) void create_fiber(int thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + size_t(thread) * STACK_SPACING, 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    current = thread;
    fibers[thread].exists = true;
    if (!__builtin_setjmp(host)) setcontext(&context);
}

__attribute__((noinline)) void run_block(int n_threads) {
    n_ready = n_at_barrier = votes = 0;
    n_alive = n_threads;
    ++blocks_run;
    for (int warp = 0; warp * 32 < n_threads; ++warp) {
        alive[warp] = n_threads - warp * 32 >= 32 ? ~0u : (1u << n_threads % 32) - 1;
        waiting[warp] = 0;
    }
    for (int thread = 0; thread < n_threads; ++thread) make_ready(thread, 0);
    if (!__builtin_setjmp(host)) run_next();
    if (!fault[0] && n_alive) snprintf(fault, sizeof fault, "deadlock: %d threads wait for ever", n_alive);
}

int find_segment(dl_phdr_info* info, size_t, void* data) {
    Segment& segment = *static_cast<Segment*>(data);
    char* start = static_cast<char*>(info->dlpi_tls_data);
    for (int i = 0; start && i < info->dlpi_phnum; ++i) {
        const auto& header = info->dlpi_phdr[i];
        if (header.p_type == PT_TLS && start <= segment.inside && segment.inside < start + header.p_memsz) {
            segment.start = start;
            segment.size = header.p_memsz;
            return 1;
        }
    }
    return 0;
}

// CuPy compiles with -ftz=true, which flushes float32 only. The host's switch covers both types.
unsigned set_float_mode(unsigned mode) {
#ifdef __x86_64__
    const unsigned before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode);
    return before;
#else
    return mode;
#endif
}
constexpr unsigned PLAIN_FLOATS = 0x1f80, FLUSHED_FLOATS = 0x9fc0;
}  // namespace

namespace emulator {
int lane() { return current % 32; }

int block_barrier(int line, bool vote) {
    if (n_at_barrier && line != barrier_line) fail("threads wait at different barriers; one is on line", line);
    barrier_line = line;
    votes += vote;
    at_barrier[n_at_barrier++] = current;
    release_block();
    suspend();
    return int(fibers[current].result);
}

Bits warp_exchange(Exchange kind, unsigned mask, Bits value, int source) {
    if (!(mask >> lane() & 1)) fail("a lane is missing from its own mask", mask);
    Fiber& fiber = fibers[current];
    fiber.kind = kind, fiber.mask = mask, fiber.value = value, fiber.source = source;
    waiting[current / 32] |= 1u << lane();
    release_lanes(current / 32, mask);
    suspend();
    return fiber.result;
}
}  // namespace emulator

// g++ calls these from the checks that -fsanitize adds to the kernels.
struct Location { const char* file; unsigned line; };
extern "C" void __ubsan_handle_type_mismatch_v1(Location* at, void*) { fail("misaligned access on line", at->line); }
extern "C" void __ubsan_handle_out_of_bounds(Location* at, void*) { fail("index out of bounds on line", at->line); }

// Returns what went wrong, or an empty string. `anchor` lies in the kernel's static shared memory.
// `asked_bytes` is the kernel's max_dynamic_shared_size_bytes, or -1.
// `bounds` holds the start and end of each argument's allocation, and then a null.
extern "C" const char* launch(void (*entry)(void**), char* anchor, void** arguments, const unsigned* sizes,
                              const char* const* bounds, int dynamic_bytes, int asked_bytes, Bits seed,
                              bool flush) {
    allocations = bounds, dynamic_size = dynamic_bytes, blocks_before_launch = blocks_run;
    kernel = entry, kernel_arguments = arguments, random_state = seed, fault[0] = 0;
    gridDim = {sizes[0], sizes[1], sizes[2]};
    blockDim = {sizes[3], sizes[4], sizes[5]};
    Segment& shared = static_shared = {anchor, nullptr, 0};
    dl_iterate_phdr(find_segment, &shared);
    const int most_shared = dynamic_bytes <= asked_bytes ? MOST_SHARED : 48 << 10;
    if (shared.size + dynamic_bytes > most_shared + 16) return "more than 48 KB of shared memory, or 99 KB if asked for";

    const unsigned n_threads = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned t = 0; t < n_threads; ++t) {
        if (!fibers[t].exists) create_fiber(t);
        fibers[t].index = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
    }
    const unsigned mode = set_float_mode(flush ? FLUSHED_FLOATS : PLAIN_FLOATS);
    const Bits n_blocks = Bits(gridDim.x) * gridDim.y * gridDim.z, offset = random_below(~0u);
    for (Bits turn = 0; turn < n_blocks && !fault[0]; ++turn) {
        const Bits block = (offset + turn * 2147483659ull) % n_blocks;  // a prime stride visits each once
        blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x % gridDim.y),
                    unsigned(block / gridDim.x / gridDim.y)};
        memset(shared.start, POISON, shared.size);
        memset(dynamic_shared_bytes, POISON, dynamic_bytes + GUARD);
        run_block(n_threads);
        const unsigned char* guard = dynamic_shared_bytes + dynamic_bytes;
        if (guard[0] != POISON || memcmp(guard, guard + 1, GUARD - 1)) strcpy(fault, "wrote past shared memory");
    }
    set_float_mode(mode);
    if (fault[0])
        for (Fiber& fiber : fibers) fiber.exists = false;
    return fault;
}
