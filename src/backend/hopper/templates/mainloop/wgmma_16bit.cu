{{> wgmma_cases}}

// ---- wgmma on 16-bit stages: one chain of accumulators, in ascending order of K ----

#define WGMMA(height, half, a) \
  "wgmma.mma_async.sync.aligned.m64n" #height "k16.f32.{{dtype}}.{{dtype}} {" half##_##height "}, " a ", b, accumulate, 1, 1, {{transposes}};"
#define LOW_HALF(height) \
  WGMMA(height, LOW, "low") \
  "add.s64 low, low, %{{operands.a_step}}; add.s64 b, b, %{{operands.b_step}}; setp.eq.u32 accumulate, 0, 0;"
#define BOTH_HALVES(height) "add.s64 high, low, %{{operands.half}};" WGMMA(height, HIGH, "high") LOW_HALF(height)

// Starts the MMAs of one k-tile. They overwrite the accumulators unless `accumulate`.
//
// wgmma's shape is part of the instruction, so each height is a case of its own: for both halves of the warpgroup tile, for
// only the first, and for each number of k-steps that a last k-tile may have. The jump is inside the asm statement, because a
// branch in C for each height, each with all the accumulators live, nearly doubles the time to compile.
DEVICE void wgmma_k_tile(Accumulators& acc, u32 which, u64 a, u64 b, u32 accumulate) {
  asm volatile("{ .reg .b64 low, high, b; .reg .pred accumulate;"
               "mov.b64 low, %{{operands.a}}; mov.b64 b, %{{operands.b}}; setp.ne.u32 accumulate, %{{operands.accumulate}}, 0;"
               "CASES: .branchtargets NOTHING, {{targets}};"
               "brx.idx.uni %{{operands.which}}, CASES;"
{{#each cases}}
               CASE({{label}}, {{k_steps}})
{{/each}}
               CASE(NOTHING, "")
               "DONE: }"
               : ACCUMULATORS
               : "r"(which), "l"(a), "l"(b), "r"(accumulate), "n"(A_BYTES / 2 / 16), "n"(DescriptorA::K_STEP), "n"(DescriptorB::K_STEP)
               : "memory");
}
DEVICE void wgmma_wait_previous() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

struct Mainloop16Bit : RegisterMainloop {
  using RegisterMainloop::RegisterMainloop;

  DEVICE void mma(Accumulators& acc) const { mma(acc, [](u32) {}); }

  // `before` runs ahead of each k-tile, while the MMAs of the one before may be in flight.
  template <class Before> DEVICE void mma(Accumulators& acc, Before before) const {
    const u32 halves = halves_at(p, tile.col);
    const u32 k_tiles = work.k_tiles(p), bytes = stage_bytes(work.height());
    const u32 shape = (2 - halves) * (MAX_ROWS / HEIGHT_STEP) + work.height() / HEIGHT_STEP - 1;
    u32 stage = work.stage, offset = work.offset;
    __builtin_assume(k_tiles > 0);
#pragma unroll 1
    for (u32 k_tile = 0; k_tile < k_tiles; ++k_tile, ++stage, offset += bytes) {
      before(k_tile);
      if (offset + bytes > PIPELINE_BYTES) offset = 0;
      // A weight gradient's K is a group's size, and so is short. It skips the k-steps of its last k-tile that are all
      // zeros, and so does a low-rank product.
      constexpr u32 CASES = {{k_step_cases}};
      const u32 of_k_steps = B_MN_MAJOR ? min(max(ceil_div(work.k(p) - k_tile * BLOCK_K, 16), 1), 4) : k_tile + 1 < k_tiles ? CASES : 1;
      const u64 a = DescriptorA::at(SHARED.pipeline + offset + consumer % WG_TILES * A_BYTES);
      const u64 b = DescriptorB::at(SHARED.pipeline + offset + WG_TILES * A_BYTES);
      if (EXTENDS_K && k_tile + 1 == k_tiles) order_arrive(consumer ^ 1);  // a short k-tile would not hide the handover
      wait_full(stage);
      if (GATHERS_A || DEQUANTIZES_A || DEQUANTIZES_B) fence_proxy_async();  // threads wrote it, and wgmma reads as TMA does
      wgmma_k_tile(acc, !halves ? 0 : CASES * shape + of_k_steps, a, b, k_tile);
      wgmma_wait_previous();
      if (k_tile) release(p, stage - 1);
    }
    if (!EXTENDS_K) order_arrive(consumer ^ 1);
    wgmma_wait_all(acc);
    release(p, stage - 1);
  }
};
