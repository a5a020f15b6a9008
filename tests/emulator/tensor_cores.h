// The PTX instructions that the kernels use, appended to scheduler.cpp. compiler.py turns each `asm` into a call.
// Fragments are laid out as the PTX ISA's figures for m16n8k16 and for ldmatrix show.
namespace {
struct Copy {
    unsigned target;
    const void* source;
    int group;
};

struct Lane {
    Copy copies[64];
    int n_copies, groups;
    unsigned words[6];
    float sums[4];
} lane_states[MOST_THREADS];

float from_half(unsigned bits) {
    const unsigned exponent = bits >> 10 & 31, digits = bits & 1023;
    const unsigned wide = (exponent == 31 ? 255 : exponent + 112) << 23 | digits << 13;
    float size = digits * 0x1p-24f;
    if (exponent) memcpy(&size, &wide, 4);
    return bits & 0x8000 ? -size : size;
}

unsigned char* shared_piece(unsigned address) {
    if (address % 16 || address + 16 > unsigned(dynamic_size)) fail("bad shared address", address);
    return dynamic_shared_bytes + address;
}

// Lets the last lane of a whole warp to arrive do the warp's work.
template <typename Work>
void as_warp(emulator::Exchange kind, Work work) {
    const int warp = current / 32;
    if (alive[warp] != ~0u) fail("an aligned instruction lacks lanes in warp", warp);
    if ((waiting[warp] | 1u << current % 32) == ~0u) work(lane_states + warp * 32);
    emulator::warp_exchange(kind, ~0u, 0, 0);
}

void finish_copies() {
    if (lane_states[current].n_copies) fail("a thread ended with copies in flight:", lane_states[current].n_copies);
}

void forget_copies(int thread) { lane_states[thread].n_copies = lane_states[thread].groups = 0; }
}  // namespace

// Units of 2^-23 of the largest term by which each sum errs. The kernels' bound allows 32 with the last rounding.
extern "C" { double tensor_core_error = 31; }

namespace emulator {
unsigned long long shared_offset(const void* place) {
    return static_cast<const unsigned char*>(place) - dynamic_shared_bytes;
}

// The target is spoilt at once, and filled only by the wait.
void copy_async(unsigned target, const void* source) {
    Lane& lane = lane_states[current];
    bool inside = false;
    for (const char* const* bounds = allocations; bounds[0]; bounds += 2)
        inside |= bounds[0] <= source && static_cast<const char*>(source) + 16 <= bounds[1];
    if (!inside || Bits(source) % 16) fail("cp.async reads outside its arrays, or unaligned, for address", target);
    if (lane.n_copies == 64) fail("too many copies in flight:", 64);
    memset(shared_piece(target), POISON, 16);
    lane.copies[lane.n_copies++] = {target, source, lane.groups};
}

void commit_copies() { ++lane_states[current].groups; }

void wait_for_copies(int pending) {
    Lane& lane = lane_states[current];
    int kept = 0;
    for (int i = 0; i < lane.n_copies; ++i) {
        const Copy copy = lane.copies[i];
        if (copy.group < lane.groups - pending) memcpy(shared_piece(copy.target), copy.source, 16);
        else lane.copies[kept++] = copy;
    }
    lane.n_copies = kept;
}

void load_matrices(unsigned& a, unsigned& b, unsigned& c, unsigned& d, unsigned row) {
    Lane& own = lane_states[current];
    own.words[4] = row;
    as_warp(MATRIX_LOAD, [](Lane* lanes) {
        for (int lane = 0; lane < 32; ++lane)
            for (int i = 0; i < 4; ++i)
                memcpy(lanes[lane].words + i, shared_piece(lanes[8 * i + lane / 4].words[4]) + lane % 4 * 4, 4);
    });
    a = own.words[0], b = own.words[1], c = own.words[2], d = own.words[3];
}

// Each sum errs as far as it may, and always the same way at its place, so that the errors add up.
void multiply_add(float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                  unsigned b0, unsigned b1, float c0, float c1, float c2, float c3) {
    Lane& own = lane_states[current];
    const unsigned words[] = {a0, a1, a2, a3, b0, b1};
    const float sums[] = {c0, c1, c2, c3};
    memcpy(own.words, words, sizeof words), memcpy(own.sums, sums, sizeof sums);
    as_warp(MATRIX_PRODUCT, [](Lane* lanes) {
        float left[16][16], right[16][8];
        for (int lane = 0; lane < 32; ++lane) {
            const int g = lane / 4, t = lane % 4;
            const auto element = [&](int i) { return from_half(lanes[lane].words[i / 2] >> 16 * (i % 2) & 0xffff); };
            for (int i = 0; i < 8; ++i) left[g + 8 * (i / 2 % 2)][2 * t + i % 2 + 8 * (i / 4)] = element(i);
            for (int i = 0; i < 4; ++i) right[2 * t + i % 2 + 8 * (i / 2)][g] = element(8 + i);
        }
        for (int row = 0; row < 16; ++row) {
            double sum[8] = {};
            float largest[8] = {};
            for (int f = 0; f < 16; ++f)
                for (int column = 0; column < 8; ++column) {
                    const float product = left[row][f] * right[f][column], size = __builtin_fabsf(product);  // exact
                    sum[column] += product, largest[column] = size > largest[column] ? size : largest[column];
                }
            for (int column = 0; column < 8; ++column) {
                float& held = lanes[row % 8 * 4 + column / 2].sums[row / 8 * 2 + column % 2];
                const float size = __builtin_fabsf(held) > largest[column] ? __builtin_fabsf(held) : largest[column];
                held = float(held + sum[column] + ((row + column) % 2 ? 1 : -1) * tensor_core_error * 0x1p-23 * size);
            }
        }
    });
    d0 = own.sums[0], d1 = own.sums[1], d2 = own.sums[2], d3 = own.sums[3];
}
}  // namespace emulator
