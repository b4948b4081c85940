{{> promote}}

struct Policy : DefaultPolicy {
  static constexpr u32 FULL_ARRIVALS = 1 + 32;  // and each of the producer's lanes, for its scales
  static constexpr u32 MIN_K_TILES = 3;         // the product is written to so many stages
  static constexpr u32 STAGE_ROWS = 128;
};

{{> pipeline}}

using Partial = float[32];
#define PARTIALS EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)

{{> fp8}}

// ---- The blockwise FP8 mainloop: each half of a warpgroup tile has one scale ----
//
// This mainloop alone puts the rows on wgmma's M axis. A thread then reads two row scales a k-tile, where on N it would read
// a quarter of them. The rows are also loaded into registers just once, for all four halves of the block's tile.
// The names A and B keep their usual meaning here: the weights, and the rows.

using RowRegisters = u32[4][4];  // for each k-step

// `half` is the low word of the weights' descriptor.
template <bool ACCUMULATE> DEVICE void wgmma_k_step(Partial& partial, const u32 (&rows)[4], u32 half) {
  asm volatile("{ .reg .b64 half; mov.b64 half, {%36, %37}; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
               "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31},"
               "{%32,%33,%34,%35}, half, %38, 1, 1; }"
               : PARTIALS
               : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(half), "n"(u32(DescriptorA::FIXED >> 32)), "n"(u32(ACCUMULATE))
               : "memory");
}
DEVICE void wgmma_half(Partial& partial, const RowRegisters& rows, u32 half) {
  asm volatile("wgmma.fence.sync.aligned;" : PARTIALS :: "memory");
  wgmma_k_step<false>(partial, rows[0], half);
#pragma unroll
  for (u32 k_step = 1; k_step < 4; ++k_step) wgmma_k_step<true>(partial, rows[k_step], half + k_step * DescriptorA::K_STEP);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// A copy in another register. A 16-byte store needs four registers in a run, and tying an accumulator to such a run could
// put it on the same register bank as its partial sum.
DEVICE float copy_of(float sum) { return sum + 0.0f; }

DEVICE void sync_consumers() { asm volatile("bar.sync 5, 256;" ::: "memory"); }

// Each of the consumers' eight warps multiplies one fragment's rows by both warpgroup tiles. The product is then written to
// the tile's last stages, which are held back, and from there each consumer reads its warpgroup tile as usual fragments.
struct Mainloop : MainloopBase {
  using MainloopBase::MainloopBase;
  using ScaleProducer = Fp8ScaleProducer;
  struct Accumulators {};  // the product waits in shared memory
  static constexpr u32 BYTES = stage_bytes(MAX_ROWS), STAGES_THAT_FIT = PIPELINE_BYTES / BYTES, HELD = Policy::MIN_K_TILES;
  static constexpr u32 FRAGMENT_BYTES = FRAGMENT_ROWS * 256 * 4, PER_STAGE = BYTES / FRAGMENT_BYTES;
  static_assert(WG_TILES == 2 && HELD * PER_STAGE * FRAGMENT_ROWS >= MAX_ROWS);
  u32 block_warp = 4 * consumer + warp;

  DEVICE void mma(Accumulators&) const {
    float acc[4][32] = {};
    if (block_warp / 4 * 64 < work.tile.rows) mma_k_tiles(acc);
    else skip_k_tiles();
    sync_consumers();
    const u32 lane = lane_id(), to = fragment_address(block_warp);
    if (FRAGMENT_ROWS * block_warp < work.tile.rows) {
#pragma unroll
      for (u32 i = 0; i < 32; ++i) {
        const float* own = acc[i / 8] + i % 8 / 2 * 8 + i % 2;
        st_shared_v4(to + chunk(i / 2, lane / 4, lane % 4 * 2 + i % 2), {copy_of(own[0]), copy_of(own[4]), copy_of(own[2]), copy_of(own[6])});
      }
    }
    sync_consumers();
  }

  DEVICE auto fragments(const Accumulators&) const {
    return [this](Fragment& to, u32 index) {
      const u32 from = fragment_address(index), lane = lane_id();
      // The fragments before this one have been used, so a stage that holds only those can go.
      if (index && index % PER_STAGE == 0) __syncwarp(), release(p, first_held() + index / PER_STAGE - 1);
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        float four[4];
        ld_shared_v4(from + chunk(block_warp / 4 * 8 + i / 2 * 4 + block_warp % 4, lane % 4 * 2 + i % 2, lane / 4), four);
#pragma unroll
        for (u32 at = 0; at < 4; ++at) to[i / 2][2 * at + i % 2] = four[at];
      }
    };
  }

  DEVICE void finish() const {
    __syncwarp();
#pragma unroll 1
    for (u32 held = (work.tile.rows - 1) / FRAGMENT_ROWS / PER_STAGE; held < HELD; ++held) release(p, first_held() + held);
  }

 private:
  static DEVICE u32 stage_address(u32 stage) { return smem_address(SHARED.pipeline) + stage % STAGES_THAT_FIT * BYTES; }
  DEVICE u32 first_held() const { return work.stage + work.k_tiles(p) - HELD; }
  DEVICE u32 fragment_address(u32 index) const { return stage_address(first_held() + index / PER_STAGE) + index % PER_STAGE * FRAGMENT_BYTES; }

  // One thread writes and another reads the same 16 bytes: rows `row` and `row + 8` by columns `col` and `col + 8` of a
  // 16 x 16 patch. This is their swizzled offset in a fragment.
  static DEVICE u32 chunk(u32 patch, u32 row, u32 col) { return 1024 * patch + 128 * row + 16 * (col ^ row); }

  // For a consumer without rows.
  DEVICE void skip_k_tiles() const {
#pragma unroll 1
    for (u32 stage = work.stage; stage != first_held() + HELD; ++stage) {
      wait_full(stage), __syncwarp();
      if (i32(stage - first_held()) < 0) release(p, stage);
    }
  }

  DEVICE void mma_k_tiles(float (&acc)[4][32]) const {
    const u32 lane = lane_id(), own_scale = BYTES - SCALE_BYTES + 4 * table_index(16 * block_warp + lane / 4);
    const u32 own_line = WG_TILES * A_BYTES + (16 * block_warp + lane % 16) * 128 + (lane / 16 ^ lane % 8) * 16;
    u32 stage = work.stage, address = stage_address(stage);
    RowRegisters rows;
    float of_rows[2], of_cols[4];
    auto read = [&] {
#pragma unroll
      for (u32 k_step = 0; k_step < 4; ++k_step) ldmatrix(address + (own_line ^ 32 * k_step), rows[k_step]);
      of_rows[0] = __uint_as_float(ld_shared(address + own_scale)), of_rows[1] = __uint_as_float(ld_shared(address + own_scale + 8));
      ld_shared_v4(address + BYTES - SCALE_BYTES + 4 * MAX_ROWS, of_cols);
    };
    Partial partials[2] = {};
    wait_full(stage), read();
#pragma unroll 1
    for (u32 left = work.k_tiles(p); left--; ++stage) {
      const u32 halves = address % (1 << 18) / 16 | u32(DescriptorA::FIXED);
      auto start = [&](u32 half) { wgmma_half(partials[half % 2], rows, halves + half * A_BYTES / 2 / 16); };
      auto scales_of = [&](u32 half) { return float2{of_cols[half * A_SCALES / 2] * of_rows[0], of_cols[half * A_SCALES / 2] * of_rows[1]}; };
      auto promote = [&](u32 half, float2 scales) {
#pragma unroll
        for (u32 i = 0; i < 32; ++i) acc[half][i] = fmaf(partials[half % 2][i], i / 2 % 2 ? scales.y : scales.x, acc[half][i]);
      };
      start(0), start(1);
      wgmma_wait<1>(partials[0]), promote(0, scales_of(0)), start(2);
      wgmma_wait<1>(partials[1]), promote(1, scales_of(1)), start(3);
      wgmma_wait<1>(partials[0]), promote(2, scales_of(2)), fence_operands(acc[2]);
      const float2 last = scales_of(3);
      if (left)
        address = address + BYTES == smem_address(SHARED.pipeline) + STAGES_THAT_FIT * BYTES ? smem_address(SHARED.pipeline) : address + BYTES;
      wait_full(stage + (left > 0));
      wgmma_wait<0>(partials[1]);
      if (left >= HELD) release(p, stage);
      read(), promote(3, last);
    }
  }
};
