// ---- The blockwise FP8 mainloop: each half of a warpgroup tile has one scale ----
//
// This mainloop alone puts the rows on wgmma's M axis. A thread then reads two scales for every 64 of its sums, where on N
// it would read 32. The consumers divide a tile's rows between them, and each multiplies its share by all 128 columns.
// The names A and B keep their usual meaning here: the weights, and the rows.

constexpr u32 A_SCALES = {{a_scales}};  // one, or one for each half

struct Policy : DefaultPolicy {
  struct Barriers : PipelineBarriers {
    DEVICE void init_extra(u32 thread) { Epilogue::init_quant_buffers(thread); }
  };
};

{{> pipeline}}

using Partial = float[64];
#define PARTIALS EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56)

{{> fp8}}

// `rows` and `cols` are the low words of the descriptors.
template <bool ACCUMULATE> DEVICE void wgmma_k_step(Partial& partial, u32 rows, u32 cols) {
  asm volatile("{ .reg .b64 rows, cols; mov.b64 rows, {%64, %66}; mov.b64 cols, {%65, %66};"
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 { {{partial_operands}} }, rows, cols, %67, 1, 1; }"
               : PARTIALS : "r"(rows), "r"(cols), "n"(u32(DescriptorA::FIXED >> 32)), "n"(u32(ACCUMULATE)) : "memory");
}
// Starts one k-tile's MMAs for one row block.
DEVICE void wgmma_row_block(Partial& partial, u32 rows, u32 cols) {
  asm volatile("wgmma.fence.sync.aligned;" : PARTIALS :: "memory");
  wgmma_k_step<false>(partial, rows, cols);
#pragma unroll
  for (u32 k_step = 1; k_step < 4; ++k_step) wgmma_k_step<true>(partial, rows + k_step * DescriptorB::K_STEP, cols + k_step * DescriptorA::K_STEP);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Where the scales of a tile lie. Past the tile's edges the last scale is repeated.
struct TileScales {
  const Scales &of_a, &of_b;
  const Problem& p;
  const Tile& tile;

  DEVICE TileScales(const Operands& operands, const Problem& p, const Tile& tile)
      : of_a(operands.quantized[0].scales), of_b(operands.quantized[1].scales), p(p), tile(tile) {}
  DEVICE const float* of_row(u32 row, u32 k_tile) const { return at(of_b, (tile.row + min(row, tile.rows - 1)) * of_b.line + k_tile * of_b.block); }
  DEVICE const float* of_half(u32 half, u32 k_tile) const { return at(of_a, of_a.at(tile.group, line_of(p, tile.col, half), k_tile)); }
  static DEVICE const float* at(const Scales& scales, u32 index) { return reinterpret_cast<const float*>(static_cast<const char*>(scales.data) + 4 * index); }
};

// A row's scales for neighbouring k-tiles usually share a sector of memory. So each lane of a quad loads those of one
// k-tile in a *batch* of four, and the quad shares them by shuffles.
struct ScaleBatch {
  float rows[ROW_BLOCKS][2], cols[A_SCALES];

  DEVICE void load(const TileScales& scales, u32 warp, u32 first) {
    const u32 lane = fresh_lane(), k_tile = min(first + lane % 4, (scales.p.k - 1) / BLOCK_K);
#pragma unroll
    for (u32 i = 0; i < 2 * ROW_BLOCKS; ++i) rows[i / 2][i % 2] = __ldg(scales.of_row(i / 2 * BLOCK_ROWS + FRAGMENT_ROWS * warp + i % 2 * 8 + lane / 4, k_tile));
#pragma unroll
    for (u32 half = 0; half < A_SCALES; ++half) cols[half] = __ldg(scales.of_half(half, k_tile));
  }
};

DEVICE bool multiplies(const Problem& p, const Tile& tile) { return tile.rows && tile.col < p.cols && p.k; }

// A consumer loads each batch ahead of its use, but for a tile's first. The producer brings that one into the cache.
struct FirstBatchProducer {
  DEVICE FirstBatchProducer(const Operands& operands, const Problem& p, const WorkTile& work, u32 rank) {
    const Tile tile = work.wg_tile(rank, 0);
    if (!multiplies(p, tile)) return;
    const TileScales scales(operands, p, tile);
#pragma unroll
    for (u32 top = 0; top < MAX_ROWS; top += 32) prefetch(scales.of_row(top + lane_id(), 0));
    prefetch(scales.of_half(lane_id() % A_SCALES, 0));
  }
  DEVICE void load(const Problem&, const WorkTile&, u32, u32, const char*) const {}
  static DEVICE void prefetch(const float* scale) { asm volatile("prefetch.global.L1 [%0];" ::"l"(scale)); }
};

struct Mainloop : MainloopBase {
  using MainloopBase::MainloopBase;
  using ScaleProducer = FirstBatchProducer;
  using Accumulators = ::Accumulators;

  DEVICE void mma(Accumulators& acc) const {
    if (!multiplies(p, tile)) {
      for_stages(p, work, [&](u32, u32 stage, u32) { wait_full(stage), __syncwarp(), release(p, stage); });
      clear(acc, 0);
    } else if (ROW_BLOCKS == 1 || tile.rows <= BLOCK_ROWS) {
      mma_k_tiles<1>(acc), clear(acc, 1);
    } else {
      mma_k_tiles<ROW_BLOCKS>(acc);
    }
  }

  static DEVICE Accumulators& fragments(Accumulators& acc) { return acc; }

 private:
  static DEVICE void clear(Accumulators& acc, u32 first_block) {
#pragma unroll
    for (u32 i = 64 * first_block; i < 64 * ROW_BLOCKS; ++i) acc[i / 64][i % 64] = 0.0f;
  }

  // While one consumer promotes its partial sums, the tensor cores work for the other. A row block may reach past the rows
  // that were loaded, which spoils only sums that nobody reads.
  template <u32 BLOCKS> DEVICE void mma_k_tiles(Accumulators& acc) const {
    const u32 bytes = stage_bytes(work.height()), k_tiles = uniform(work.k_tiles(p));
    u32 k_tile = 0, stage = work.stage, offset = work.offset + bytes > PIPELINE_BYTES ? 0 : work.offset;
    ScaleBatch next;
    float scales[BLOCKS][A_SCALES][2];  // of the lane's k-tile in the current batch
    auto take_batch = [&] {
#pragma unroll
      for (u32 i = 0; i < 2 * A_SCALES * BLOCKS; ++i)
        scales[i / 2 / A_SCALES][i / 2 % A_SCALES][i % 2] = next.cols[i / 2 % A_SCALES] * next.rows[i / 2 / A_SCALES][i % 2];
    };
    Partial partial = {};
    // The first k-tile is apart, so that its MMAs wait neither for scales nor for accumulators to be cleared.
    auto multiply = [&](bool is_first) {
      const u32 cols = DescriptorA::at(SHARED.pipeline + offset), rows = cols + (A_BYTES + 128 * (tile.row - work.tile.row)) / 16;
      if (!is_first && k_tile % 4 == 0) take_batch();
      bool next_is_full;
#pragma unroll
      for (u32 block = 0; block < BLOCKS; ++block) {
        float own[A_SCALES][2];
        auto share = [&] {
#pragma unroll
          for (u32 i = 0; i < 2 * A_SCALES; ++i) own[i / 2][i % 2] = __shfl_sync(ALL_LANES, scales[block][i / 2][i % 2], k_tile, 4);
        };
        if (!is_first || block > 0) share();
        wgmma_row_block(partial, rows + block * BLOCK_ROWS * 128 / 16, cols);
        if (is_first && block == 0) next.load({operands, p, tile}, warp, 0), take_batch(), share();
        if (!is_first && block == 0 && k_tile % 4 == 1) next.load({operands, p, tile}, warp, k_tile + 3);
        wgmma_wait<0>(partial);
        if (block == BLOCKS - 1) release(p, stage++), next_is_full = mbarrier_test(full_barrier(stage), stage / STAGES);
#pragma unroll
        for (u32 i = 0; i < 64; ++i) acc[block][i] = fmaf(partial[i], own[i * A_SCALES / 64][i / 2 % 2], is_first ? 0.0f : acc[block][i]);
        fence_operands(acc[block]);
      }
      offset = offset + 2 * bytes > PIPELINE_BYTES ? 0 : offset + bytes;
      if (++k_tile != k_tiles && !next_is_full) wait_full(stage);
    };
    wait_full(stage), multiply(true);
#pragma unroll 1
    while (k_tile != k_tiles) multiply(false);
  }
};
