// ---- The epilogue alone: a block for each tile, which loads its product like any other input ----

// The group that starts at row s has the row tiles from s / MAX_ROWS + group on. So the host can size the grid without
// reading the offsets, and some blocks get no rows. Even bad offsets give a tile that is in bounds.
DEVICE Tile find_tile(const Problem& p) {
  const u32 index = blockIdx.x / p.col_tiles;
  auto first_tile = [&](u32 group) { return start_of(p, group) / MAX_ROWS + group; };
  const u32 group = warp_search(p.groups, [&](u32 probe) { return first_tile(probe) <= index; });
  u32 start = start_of(p, group), end = start_of(p, group + 1), above = index - first_tile(group);
  u32 row = start + above * MAX_ROWS;
  bool exists = is_valid_range(p, start, end) && above < ceil_div(end - start, MAX_ROWS);
  return {uniform(group), blockIdx.x % p.col_tiles * WG_TILE_COLS, uniform(row), uniform(exists ? min(MAX_ROWS, end - row) : 0)};
}
