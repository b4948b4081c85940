// ---- The mainloop in FP8, where a half of a panel has one scale: this product is *upright*, with the rows on M ----
//
// With the rows on N, each thread would read a quarter of their scales from shared memory in every stage; on M it
// reads two. And the rows can then wait in registers, where they serve all four halves.
//
// The tensor cores keep too few bits for a long sum, so each stage's is promoted, while the next half is multiplied.

using Partial = float[32];
using Slices = u32[4][4];

#define EIGHT(n) "+f"(partial[n]), "+f"(partial[n + 1]), "+f"(partial[n + 2]), "+f"(partial[n + 3]), \
                 "+f"(partial[n + 4]), "+f"(partial[n + 5]), "+f"(partial[n + 6]), "+f"(partial[n + 7])
#define PARTIALS EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)

// `half` is the low word of a descriptor.
template <bool KEEP> DEVICE void multiply_slice(Partial& partial, const u32 (&rows)[4], u32 half) {
  asm volatile("{ .reg .b64 half; mov.b64 half, {%36, %37}; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
               "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31},"
               "{%32,%33,%34,%35}, half, %38, 1, 1; }"
               : PARTIALS : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(half), "n"(u32(Panel::FIXED >> 32)), "n"(u32(KEEP))
               : "memory");
}
DEVICE void multiply_half(Partial& partial, const Slices& rows, u32 half) {
  asm volatile("wgmma.fence.sync.aligned;" : PARTIALS :: "memory");
  multiply_slice<false>(partial, rows[0], half);
#pragma unroll
  for (u32 slice = 1; slice < 4; ++slice) multiply_slice<true>(partial, rows[slice], half + slice * Panel::SLICE);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING> DEVICE void await_half(Partial& partial) {
  asm volatile("wgmma.wait_group.sync.aligned %32;" : PARTIALS : "n"(PENDING) : "memory");
}
// Keeps the arithmetic that made these sums from sinking past a wait.
DEVICE void pin(Partial& partial) { asm volatile("" : PARTIALS); }
// Frees a sum's register from the place that a wide store needs, where it might share a bank with its partial sum.
DEVICE float loose(float sum) { return sum + 0.0f; }

DEVICE void sync_consumers() { asm volatile("bar.sync 5, 256;" ::: "memory"); }

// Each of the consumers' eight warps multiplies one fragment's rows by both panels. Then the product is laid in the
// tile's last stages, from where each consumer takes its own panel in the epilogue's order.
struct Product {
  static constexpr u32 BYTES = stage_bytes(MAX_ROWS), HELD = RING_BYTES / BYTES;
  static constexpr u32 FRAGMENT_BYTES = FRAGMENT_ROWS * 256 * 4, PER_STAGE = BYTES / FRAGMENT_BYTES;
  static_assert(KEPT_STAGES * PER_STAGE * FRAGMENT_ROWS >= MAX_ROWS);
  const Problem& p;
  const Ticket& t;
  u32 warp;

  static DEVICE u32 head_of(u32 stage) { return address(SHARED.ring) + stage % HELD * BYTES; }
  DEVICE u32 first_kept() const { return t.stage + t.steps(p) - KEPT_STAGES; }

  // What two threads have in common is a *chunk* of rows `row` and `row + 8` by columns `col` and `col + 8`, in a
  // patch of 16 x 16.
  static DEVICE u32 chunk(u32 patch, u32 row, u32 col) { return 1024 * patch + 128 * row + 16 * (col ^ row); }
  DEVICE u32 place_of(u32 fragment) const { return head_of(first_kept() + fragment / PER_STAGE) + fragment % PER_STAGE * FRAGMENT_BYTES; }

  DEVICE void multiply() const {
    float acc[4][32] = {};
    if (warp / 4 * 64 < t.tile.rows) multiply_stages(acc);
    else pass_stages();
    sync_consumers();
    const u32 lane = lane_id(), to = place_of(warp);
    if (FRAGMENT_ROWS * warp < t.tile.rows) {
#pragma unroll
      for (u32 i = 0; i < 32; ++i) {
        const float* own = acc[i / 8] + i % 8 / 2 * 8 + i % 2;
        store_floats(to + chunk(i / 2, lane / 4, lane % 4 * 2 + i % 2), {loose(own[0]), loose(own[4]), loose(own[2]), loose(own[6])});
      }
    }
    sync_consumers();
  }

  DEVICE void pass_stages() const {
#pragma unroll 1
    for (u32 stage = t.stage; stage != first_kept() + KEPT_STAGES; ++stage) {
      wait(SHARED.full[stage % STAGES], stage / STAGES), __syncwarp();
      if (i32(stage - first_kept()) < 0) release(p, stage);
    }
  }

  DEVICE void multiply_stages(float (&acc)[4][32]) const {
    const u32 lane = lane_id(), own_scale = BYTES - TABLE_BYTES + 4 * place_in_table(16 * warp + lane / 4);
    const u32 own_line = PANELS * PANEL_BYTES + (16 * warp + lane % 16) * 128 + (lane / 16 ^ lane % 8) * 16;
    u32 stage = t.stage, head = head_of(stage);
    Slices rows;
    float of_rows[2], of_cols[4];
    auto read = [&] {
#pragma unroll
      for (u32 slice = 0; slice < 4; ++slice) load_matrices(head + (own_line ^ 32 * slice), rows[slice]);
      of_rows[0] = __uint_as_float(load_word(head + own_scale)), of_rows[1] = __uint_as_float(load_word(head + own_scale + 8));
      load_floats(head + BYTES - TABLE_BYTES + 4 * MAX_ROWS, of_cols);
    };
    Partial partials[2] = {};
    wait(SHARED.full[stage % STAGES], stage / STAGES), read();
#pragma unroll 1
    for (u32 left = t.steps(p); left--; ++stage) {
      const u32 halves = head % (1 << 18) / 16 | u32(Panel::FIXED);
      auto start = [&](u32 half) { multiply_half(partials[half % 2], rows, halves + half * PANEL_BYTES / 2 / 16); };
      auto scales_of = [&](u32 half) { return float2{of_cols[half * PANEL_SCALES / 2] * of_rows[0], of_cols[half * PANEL_SCALES / 2] * of_rows[1]}; };
      auto promote = [&](u32 half, float2 scales) {
#pragma unroll
        for (u32 i = 0; i < 32; ++i) acc[half][i] = fmaf(partials[half % 2][i], i / 2 % 2 ? scales.y : scales.x, acc[half][i]);
      };
      start(0), start(1);
      await_half<1>(partials[0]), promote(0, scales_of(0)), start(2);
      await_half<1>(partials[1]), promote(1, scales_of(1)), start(3);
      await_half<1>(partials[0]), promote(2, scales_of(2)), pin(acc[2]);
      const float2 last = scales_of(3);
      if (left) head = head + BYTES == address(SHARED.ring) + HELD * BYTES ? address(SHARED.ring) : head + BYTES;
      wait(SHARED.full[(stage + (left > 0)) % STAGES], (stage + (left > 0)) / STAGES);
      await_half<0>(partials[1]);
      if (left >= KEPT_STAGES) release(p, stage);
      read(), promote(3, last);
    }
  }

  DEVICE void pick_fragment(Fragment& to, u32 index) const {
    const u32 from = place_of(index), lane = lane_id();
    // The fragments before this one have been used, so they are out of shared memory.
    if (index && index % PER_STAGE == 0) __syncwarp(), release(p, first_kept() + index / PER_STAGE - 1);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      float four[4];
      load_floats(from + chunk(warp / 4 * 8 + i / 2 * 4 + warp % 4, lane % 4 * 2 + i % 2, lane / 4), four);
#pragma unroll
      for (u32 at = 0; at < 4; ++at) to[i / 2][2 * at + i % 2] = four[at];
    }
  }

  DEVICE void close() const {
    __syncwarp();
#pragma unroll 1
    for (u32 kept = (t.tile.rows - 1) / FRAGMENT_ROWS / PER_STAGE; kept < KEPT_STAGES; ++kept) release(p, first_kept() + kept);
  }
};
