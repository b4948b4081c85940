// ---- The mainloop in FP8, where a half of a panel has one scale: this product is *upright*, with the rows on M ----
//
// Shared memory limits FP8. With the rows on N, each thread would read a quarter of their scales from it in every stage;
// on M it reads two. And the rows are then the operand that can wait in registers, where they serve both panels.
//
// The tensor cores keep too few bits for a long sum, so each stage's is promoted. Meanwhile the other consumer multiplies.

using Partial = float[64];
using Slices = u32[4][4];

#define ONE(n) "+f"(partial[n])
#define EIGHT(n) ONE(n), ONE(n + 1), ONE(n + 2), ONE(n + 3), ONE(n + 4), ONE(n + 5), ONE(n + 6), ONE(n + 7)
#define PARTIALS {{accumulators}}

template <bool KEEP> DEVICE void multiply_slice(Partial& partial, const u32 (&rows)[4], u64 panel) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 { {{list}} }, {%64,%65,%66,%67}, %68, %69, 1, 1;"
               : PARTIALS : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(panel), "n"(u32(KEEP)) : "memory");
}
DEVICE void multiply_panel(Partial& partial, const Slices& rows, u64 panel) {
  asm volatile("wgmma.fence.sync.aligned;" : PARTIALS :: "memory");
  multiply_slice<false>(partial, rows[0], panel);
#pragma unroll
  for (u32 slice = 1; slice < 4; ++slice) multiply_slice<true>(partial, rows[slice], panel + slice * Panel::SLICE);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
DEVICE void await_panel(Partial& partial) { asm volatile("wgmma.wait_group.sync.aligned 0;" : PARTIALS :: "memory"); }

DEVICE void sync_consumers() { asm volatile("bar.sync 5, 256;" ::: "memory"); }

// Each of the consumers' eight warps has one fragment's rows, by both panels.
struct Product {
  float acc[PANELS][64];
  u32 stage, head;  // the tile's last, which is kept until the product has passed through it

  DEVICE void promote(u32 panel, const Partial& partial, const float (&of_halves)[2], const float (&of_rows)[2]) {
#pragma unroll
    for (u32 i = 0; i < 64; ++i) acc[panel][i] = fmaf(partial[i], of_halves[i / 32] * of_rows[i / 2 % 2], acc[panel][i]);
  }

  DEVICE void multiply(const Problem& p, const Ticket& t, u32 warp) {
    const u32 bytes = stage_bytes(t.height()), last = t.stage + t.steps(p) - 1, lane = lane_id();
    auto enter = [&](u32 at) { head = at + bytes > RING_BYTES ? 0 : at, wait(SHARED.full[stage % STAGES], stage / STAGES); };
    stage = t.stage, enter(t.head);
#pragma unroll
    for (u32 i = 0; i < 128; ++i) acc[i / 64][i % 64] = 0.0f;
    if (warp / 4 * 64 >= t.tile.rows) {
      while (stage != last) __syncwarp(), release(p, stage++), enter(head + bytes);
      return;
    }

    const u32 own_line = PANELS * PANEL_BYTES + (16 * warp + lane % 16) * 128 + (lane / 16 ^ lane % 8) * 16;
    const u32 own_scale = 4 * place_in_table(16 * warp + lane / 4);
    Slices rows;
    auto read_rows = [&] {
#pragma unroll
      for (u32 slice = 0; slice < 4; ++slice) load_matrices(address(SHARED.ring + head) + (own_line ^ 32 * slice), rows[slice]);
    };
    Partial partial = {};
    read_rows();
#pragma unroll 1
    for (bool goes_on = true; goes_on;) {
      const u64 panels = Panel::at(SHARED.ring + head);
      const u32 table = address(SHARED.ring + head + bytes - TABLE_BYTES);
      multiply_panel(partial, rows, panels);
      const float of_rows[2] = {__uint_as_float(load_word(table + own_scale)), __uint_as_float(load_word(table + own_scale + 8))};
      float of_cols[4];
      load_floats(table + 4 * MAX_ROWS, of_cols);
      await_panel(partial);
      promote(0, partial, {of_cols[0], of_cols[PANEL_SCALES - 1]}, of_rows);
      multiply_panel(partial, rows, panels + PANEL_BYTES / 16);
      if ((goes_on = stage != last)) ++stage, enter(head + bytes);
      await_panel(partial);
      if (goes_on) release(p, stage - 1);
      read_rows();
      promote(1, partial, {of_cols[PANEL_SCALES], of_cols[2 * PANEL_SCALES - 1]}, of_rows);
    }
  }

  // Gives each consumer its panel's fragment number `index`. What two threads have in common is a *chunk* of rows
  // `row` and `row + 8` by columns `col` and `col + 8`, in a patch of 16 x 16.
  DEVICE void pick_fragment(Fragment& to, u32 index, u32 warp) const {
    const u32 buffer = address(SHARED.ring + head) + index % 2 * PANEL_BYTES, lane = lane_id();
    auto chunk = [&](u32 patch, u32 row, u32 col) { return buffer + 1024 * patch + 128 * row + 16 * (col ^ row); };
    if (index == 0) sync_consumers();
    if (index == warp) {
#pragma unroll
      for (u32 i = 0; i < 32; ++i) {
        const float* own = acc[i / 16] + i % 16 / 2 * 8 + i % 2;
        store_floats(chunk(i / 2, lane / 4, lane % 4 * 2 + i % 2), {own[0], own[4], own[2], own[6]});
      }
    }
    sync_consumers();
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      float four[4];
      load_floats(chunk(warp / 4 * 8 + i / 2 * 4 + warp % 4, lane % 4 * 2 + i % 2, lane / 4), four);
#pragma unroll
      for (u32 at = 0; at < 4; ++at) to[i / 2][2 * at + i % 2] = four[at];
    }
  }

  DEVICE void close(const Problem& p) const { __syncwarp(), release(p, stage); }
};
