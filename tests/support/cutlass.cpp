// Compares parts of emitted Blackwell kernels with what CuTe computes, on the host. `kernels.h` has a namespace with the
// parts of each kernel, and a `main` that calls these checks.
#include <cstdint>
#include <cstdio>

// CuTe has no shared memory on the host, so an array stands for it.
alignas(1024) static char shared[1 << 18];
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1
static size_t __cvta_generic_to_shared(const void* at) { return static_cast<const char*>(at) - shared; }

#include <cute/tensor.hpp>

#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>

// What those parts need of the rest of a kernel.
#define DEVICE inline  // so that a function with PTX is assembled only if it is called
using u32 = uint32_t;
using i32 = int32_t;
using u64 = uint64_t;
using Barrier = u64;
struct Problem { u32 cols; };
struct Tile { u32 col, rows; };
constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
static u32 lane;
static u32 lane_id() { return lane; }

namespace check {

using namespace cute;
using UMMA::Major;

static u32 compared, failed;

void equal(const char* kernel, const char* what, u32 which, u64 ours, u64 theirs) {
    ++compared;
    if (ours != theirs) ++failed, printf("%s, %s %u: ours is %#lx, and CuTe's %#lx\n", kernel, what, which, ours, theirs);
}

// A stage as TMA fills it: lines of 64 along K, or atoms of ATOM columns that each hold all 64.
template <class T, Major MAJOR, int ATOM, int EXTENT> auto stage() {
    const auto shape = make_shape(Shape<Int<EXTENT>, _16>{}, _1{}, _4{});
    if constexpr (MAJOR == Major::K) return UMMA::tile_to_mma_shape(UMMA::Layout_K_SW128_Atom<T>{}, shape);
    else if constexpr (ATOM == 64) return UMMA::tile_to_mma_shape(UMMA::Layout_MN_SW128_Atom<T>{}, shape, Step<_2, _1>{});
    else return UMMA::tile_to_mma_shape(UMMA::Layout_MN_SW64_Atom<T>{}, shape, Step<_2, _1>{});
}

template <class T, Major MAJOR, int ATOM, int EXTENT> void matrix(const char* kernel, u64 (*ours)(u32, u32)) {
    for (u32 address = 0; address < 228 << 10; address += 1 << 10) {
        const auto operand = make_tensor(make_smem_ptr(reinterpret_cast<T*>(shared + address)), stage<T, MAJOR, ATOM, EXTENT>());
        const auto theirs = make_tensor<UMMA::smem_desc<MAJOR>>(operand);
        for (u32 k_step = 0; k_step < 4; ++k_step) {
            // In a cluster, the upper bits of an address say which block it is in.
            UMMA::SmemDescriptor descriptor{ours(1 << 24 | address, k_step)};
            // With one atom there is no step to the next, which CuTe then leaves at 0.
            if (MAJOR == Major::MN && EXTENT == ATOM) descriptor.leading_byte_offset_ = 0;
            equal(kernel, "matrix descriptor of extent", EXTENT, descriptor, theirs(0, 0, k_step));
        }
    }
}

template <class T, Major A, Major B, int ATOM>
void descriptors(const char* kernel, u64 (*of_a)(u32, u32), u64 (*of_b)(u32, u32), u32 (*instruction)(u32)) {
    matrix<T, A, ATOM, 128>(kernel, of_a);
    for_each(make_int_sequence<12>{}, [&](auto index) {
        constexpr int HEIGHT = 16 * (decltype(index)::value + 1), N = B == Major::K ? HEIGHT : (HEIGHT + 63) / 64 * 64;
        matrix<T, B, ATOM, N>(kernel, of_b);
        const MMA_Traits<SM100_MMA_F16BF16_SS<T, T, float, 128, N, A, B>> theirs;
        equal(kernel, "instruction descriptor of height", HEIGHT, instruction(HEIGHT), theirs.idesc_.desc_);
    });
}

// Each register of a fragment must come from the cell in which the MMA leaves the element that the epilogue takes it for.
// Interleaved N-major weights are left out, as shuffles then move the elements on.
template <class ThreadCoord>
void fragments(const char* kernel, u32 (*loaded_slice)(u32, u32), u32 (*fragment_slice)(u32, u32), u32 (*offset)(u32, u32)) {
    using Load = Copy_Traits<SM100_TMEM_LOAD_16dp256b2x>;
    const auto product = UMMA::tmem_frg_1sm<float>::make(Shape<Shape<_128, _192>, _1, _1>{}).layout();
    for (u32 slice = 0; slice < 8; ++slice)
        equal(kernel, "quarter of the lanes, for slice", slice, offset(loaded_slice(slice / 2, slice % 2), 0) >> 21, slice / 2);
    for (u32 index = 0; index < 12; ++index)
        for (u32 thread = 0; thread < 128; ++thread)
            for (u32 at = 0; at < 16; ++at) {
                lane = thread % 32;
                const u32 warp = thread / 32, half = at / 8, i = at % 8;
                const u32 cell = Load::ValID{}(Load::DstLayout{}(lane, 32 * i)) / 32;  // CuTe counts bits
                const ThreadCoord coord{Problem{}, ::Tile{}, warp, 16 * index, half};
                const u32 expected = product(make_coord(coord.tile_col(i), coord.tile_row(i)), 0, 0);
                equal(kernel, "cell of thread", thread, offset(fragment_slice(warp, half), index) + cell, expected);
            }
}

int report() { return printf("%u compared, %u differ\n", compared, failed), failed > 0; }

}  // namespace check

#include "kernels.h"
