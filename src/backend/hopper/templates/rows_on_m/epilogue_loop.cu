// ---- The epilogue's loop over one tile, with the rows on M ----
//
// A warpgroup's tile is one or two *row blocks* of 64 rows. Each warp holds one whole fragment of each, and goes through
// its patches in turn. An epilogue stage has one epilogue tile from each of the four warps.

constexpr u32 BLOCK_ROWS = 4 * FRAGMENT_ROWS, ROW_BLOCKS = WG_ROWS / BLOCK_ROWS;
static_assert(EPI_TILES_PER_STAGE == 4);

using Accumulators = float[ROW_BLOCKS][64];

DEVICE u32 epi_stages_of(const Tile& tile) { return ceil_div(tile.rows, BLOCK_ROWS) * EPI_TILES; }

// Calls `move(within, coord)` for each epilogue tile of the tile's stage number `index`.
template <class Move>
DEVICE void for_epi_tiles(const Problem&, const Tile& tile, u32 index, Move move) {
  const u32 col = tile.col + index % EPI_TILES * EPI_TILE_COLS, row = tile.row + index / EPI_TILES * BLOCK_ROWS;
#pragma unroll
  for (u32 warp = 0; warp < 4; ++warp) move(warp, EpiTileCoord{0, col, row + warp * FRAGMENT_ROWS, tile.row + tile.rows});
}

template <class Pipeline>
DEVICE void run_epilogue(const Arguments& arguments, const Problem& p, const Tile& tile, Pipeline& pipeline, u32 warp, Accumulators& acc) {
  if (!tile.rows) return;
{{#if low_rank}}
  add_low_rank(acc, arguments.low_rank, p, tile, warp);
{{/if}}
  pipeline.begin_tile();
  auto top_of = [&](u32 block) { return block * BLOCK_ROWS + warp * FRAGMENT_ROWS; };
  auto compute = [&](Epilogue& epilogue, u32 block) {
#pragma unroll
    for (u32 epi_tile = 0; epi_tile < EPI_TILES; ++epi_tile) {
      pipeline.acquire_stage();
#pragma unroll
      for (u32 patch = 0; patch < 4; ++patch) {
        const ThreadCoord coord{p, tile, patch, top_of(block), epi_tile};
        float product[PRODUCT_HALVES][8];
#pragma unroll
        for (u32 i = 0; i < 8 * PRODUCT_HALVES; ++i) product[i / 8][i % 8] = acc[block][32 * (epi_tile + i / 8) + 8 * patch + i % 8];
        epilogue.compute(coord, pipeline.hoisted(), epi_tile_address(pipeline.stages, pipeline.stage(), warp), product);
        epilogue.end_fragment(arguments, coord, true);
      }
      pipeline.release_stage();
    }
  };
  auto quantize = [&](Epilogue& epilogue, u32 block) { epilogue.store_quantized(arguments, {p, tile, 0, top_of(block)}); };

  // Where a scale needs the other block's maximum, the second row block goes ahead while that is on its way.
  const bool has_second = ROW_BLOCKS == 2 && tile.rows > BLOCK_ROWS;
  Epilogue first, second;
  compute(first, 0);
  if (!SPANS_CLUSTER || !has_second) quantize(first, 0);
  if (!has_second) return;
  compute(second, ROW_BLOCKS - 1);
  if (SPANS_CLUSTER) quantize(first, 0);
  quantize(second, 1);
}
