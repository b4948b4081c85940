{{#if (eq promotes true)}}
{{> promote}}

{{/if}}
{{> dequantizers}}

{{> shared_memory}}

// ---- The dequantizing mainloop: two stages, of which one is multiplied while the other's packed values arrive ----

struct Mainloop {
  using Accumulators = ::Accumulators;

  const Operands& operands;
  const Problem& p;
  const WorkTileInfo& work;
  u32 pipeline, warp;

  template <class Meanwhile> DEVICE void mma(Accumulators& acc, Meanwhile meanwhile) const {
    const Tile tile = own_wg_tile(work.tile);
    const u32 k_tiles = ceil_div(k_of(p, work), BLOCK_K);
    const Dequantizers dequantizers(operands.quantized, p, tile, work.start, k_tiles, SHARED.queue);
    Loader loader(operands, p, work, pipeline, 0, p.k);
    auto load_k_tile = [&](u32 k_tile, u32 stage) {
      dequantizers.prefetch(k_tile);
#pragma unroll
      for (u32 pass = 0; pass < Loader::passes(MAX_ROWS); ++pass)
        if (!(pass < Loader::A_PASSES ? DEQUANTIZES_A : DEQUANTIZES_B)) loader.load_pass(EDGE, stage, pass);
{{#if (eq promotes true)}}
      if (threadIdx.x < 32)
        ScaleLoader(operands.quantized, p, work.tile).load(pipeline + stage + STAGE_BYTES - SCALE_BYTES, k_tile * BLOCK_K / 128);
{{/if}}
      loader.end_stage();
    };
    if (k_tiles) load_k_tile(0, 0);
    meanwhile();
    clear(acc);
    StageReader reader(pipeline, warp);
#pragma unroll 1
    for (u32 k_tile = 0; k_tile < k_tiles; ++k_tile, reader.advance()) {
      const u32 stage = pipeline + reader.stage;
      cp_async_wait<0>(), dequantizers.dequantize(k_tile, stage, tile.rows, [] {}), __syncthreads();
      if (k_tile + 1 < k_tiles) load_k_tile(k_tile + 1, reader.vacant());
      if (starts_second_half(operands.quantized[0].scales, p, k_tile)) rescale_first_half(acc, operands.quantized[0].scales, tile.group);
      mma_k_tile(acc, reader, stage + STAGE_BYTES - SCALE_BYTES, tile.rows);
    }
    apply_tensor_scales(acc, operands.quantized, p, tile, warp);
  }

  static DEVICE auto fragments(const Accumulators& acc) {
    return [&acc](Fragment& to, u32 index) { pick_fragment(to, acc, index); };
  }

 private:
  // Multiplies the reader's stage, a fragment at a time. With float32 scales, each k-tile's sum is promoted.
  DEVICE void mma_k_tile(Accumulators& acc, const StageReader& reader, u32 table, u32 rows) const {
    OperandA a[K_STEPS];
#pragma unroll
    for (u32 k_step = 0; k_step < K_STEPS; ++k_step) reader.read_a(k_step, a[k_step]);
{{#if (eq promotes true)}}
    const ColumnScales of_cols(table, own_wg_index(), warp);
{{/if}}
#pragma unroll
    for (u32 block = 0; block < MAX_ROWS / 16; ++block) {
      if (16 * block >= rows) break;
      Operand b[K_STEPS];
#pragma unroll
      for (u32 k_step = 0; k_step < K_STEPS; ++k_step) reader.read_b(k_step, block, b[k_step]);
{{#if (eq promotes true)}}
      Fragment partial = {};
#pragma unroll
      for (u32 k_step = 0; k_step < K_STEPS; ++k_step) mma_block(partial, 0, a[k_step], b[k_step]);
      RowScales of_rows;
      of_rows.load(table, block);
#pragma unroll
      for (u32 half = 0; half < 2; ++half) promote(acc[half] + 8 * block, partial[half], of_cols.of[half], of_rows);
{{else}}
#pragma unroll
      for (u32 k_step = 0; k_step < K_STEPS; ++k_step) mma_block(acc, block, a[k_step], b[k_step]);
{{/if}}
    }
  }
};
