// ---- The epilogue's loop over one tile, with the rows on N ----

constexpr bool UNROLLED = {{unrolled}};  // whether the loop over fragments is

// How many epilogue stages the tile passes through. Dividing bytes, not words, avoids a wide multiply.
DEVICE u32 epi_stages_of(const Tile& tile) {
  return u8(ceil_div(tile.rows, FRAGMENT_ROWS) * EPI_TILES + EPI_TILES_PER_STAGE - 1) / u8(EPI_TILES_PER_STAGE);
}

// Calls `move(within, coord)` for each epilogue tile of the tile's stage number `index`.
template <class Move>
DEVICE void for_epi_tiles(const Problem& p, const Tile& tile, u32 index, Move move) {
#pragma unroll
  for (u32 within = 0; within < EPI_TILES_PER_STAGE; ++within) {
    const u32 epi_tile = index * EPI_TILES_PER_STAGE + within;
    const u32 col = tile.col + epi_tile % EPI_TILES * EPI_TILE_COLS, row = tile.row + epi_tile / EPI_TILES * FRAGMENT_ROWS;
    move(within, EpiTileCoord{WGRAD ? p.group_index(tile.group) : 0, col, row, tile.row + tile.rows});
  }
}

// A warpgroup's epilogue for one tile. `product(fragment, index)` fills in each fragment, in ascending order.
template <class Pipeline, class Product>
DEVICE void run_epilogue(const Arguments& arguments, const Problem& p, const Tile& tile, Pipeline& pipeline, u32 warp, Product product) {
  Epilogue epilogue;
{{#if low_rank}}
  LowRankProduct low_rank(arguments.low_rank, p, tile, warp);
{{/if}}
  auto process = [&](u32 top) {
    Fragment fragment;
    product(fragment, top / FRAGMENT_ROWS);
{{#if low_rank}}
    low_rank.add_to(fragment);
{{/if}}
#pragma unroll
    for (u32 epi_tile = 0; epi_tile < EPI_TILES; ++epi_tile) {
      const u32 within = (top / FRAGMENT_ROWS * EPI_TILES + epi_tile) % EPI_TILES_PER_STAGE;
      if (within == 0) pipeline.acquire_stage();
      if (epi_tile == 0) epilogue.store_quantized(arguments, {p, tile, warp, top});
      epilogue.compute({p, tile, warp, top, epi_tile}, pipeline.hoisted(),
                       epi_tile_address(pipeline.stages, pipeline.stage(), within){{#if product}}, fragment + epi_tile{{/if}});
      if (within == EPI_TILES_PER_STAGE - 1 || (epi_tile == EPI_TILES - 1 && top + FRAGMENT_ROWS >= tile.rows)) pipeline.release_stage();
    }
    const u32 bottom = top + FRAGMENT_ROWS;
    epilogue.end_fragment(arguments, {p, tile, warp, top}, bottom % SUBTILE == 0 || bottom >= tile.rows);
  };
  pipeline.begin_tile();
  if constexpr (UNROLLED) {
#pragma unroll
    for (u32 top = 0; top < MAX_ROWS; top += FRAGMENT_ROWS) {
      if (top >= tile.rows) break;
      process(top);
    }
  } else {
#pragma unroll 1
    for (u32 top = 0; top < tile.rows; top += FRAGMENT_ROWS) process(top);
  }
  epilogue.store_quantized(arguments, {p, tile, warp, ceil_div(tile.rows, FRAGMENT_ROWS) * FRAGMENT_ROWS});
}
