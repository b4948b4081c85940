// ---- The loader: what one stage holds ----
//
// First a panel for each warpgroup, for the M axis, and then the tile's rows, for the N axis. An operand is either
// `depth`-contiguous, as lines of 128 bytes, or *transposed*: in atoms of 64 columns by DEPTH.

constexpr u32 STAGES = {{stages}};
constexpr u32 ATOM_BYTES = 64 * DEPTH * 2, BOX_BYTES = 16 * 128;
constexpr u32 STAGE_BYTES = PANELS * PANEL_BYTES + (WGRAD ? ceil_div(MAX_ROWS, 64) * 64 : MAX_ROWS) * DEPTH * 2;

struct Operands { TensorMap panels, rows; };

DEVICE u32 own_panel() { return threadIdx.x / 128 % PANELS; }

// Every `stride`th box of one atom, from box `first` on. The thread's 8 columns start at `col`, and lines stop at `end`.
DEVICE void load_atom(const TensorMap& map, const char* base, u32 col, u32 line, u32 end, u32 to, u32 first, u32 stride) {
  const u32 bytes = map.bytes_from(col);
  line += own_line() + 16 * first, to += swizzled(own_line(), own_chunk()) + first * BOX_BYTES;
  const char* from = base + line * map.line + col * 2ull;
#pragma unroll
  for (u32 box = 0; box < DEPTH / 16; box += stride) copy_async(to + box * BOX_BYTES, from + 16 * box * map.line, line + 16 * box < end ? bytes : 0);
}

// A panel of pairs is 64 first halves, then the 64 second halves, so that one thread ends up with both. Only when the
// weights are WOVEN can a copy not pull them apart.
DEVICE void load_panel(const TensorMap& map, const Problem& p, const Job& job, u32 depth, u32 to) {
  constexpr bool PAIRED = PRODUCT_HALVES == 2, INTERLEAVED = PAIRED && INTERLEAVE != 0;
  const u32 col = job.tile.col + own_panel() * TILE_COLS, chunk = 8 * own_chunk();
  const char* base = map.data + (WGRAD ? 0 : p.place(job.tile.group) * map.group);
  if constexpr (PANELS_TRANSPOSED) {
    const u32 start = WGRAD ? job.start : 0, end = WGRAD ? job.start + job.size : p.k;
#pragma unroll
    for (u32 atom = 0; atom < 2; ++atom) {
      const u32 from = WOVEN ? 2 * col + 64 * atom + chunk : INTERLEAVED ? position(0, col + chunk, atom) : col + !PAIRED * 64 * atom + chunk;
      load_atom(map, base + (PAIRED && !INTERLEAVED) * atom * map.plane, from, start + depth, end, to + atom * ATOM_BYTES, 0, 1);
    }
  } else {
    const u32 bytes = map.bytes_from(depth + chunk);
    base += (depth + chunk) * 2, to += swizzled(own_line(), own_chunk());
#pragma unroll
    for (u32 box = 0; box < 8; ++box) {
      const u32 at = col + 16 * box % TILE_COLS + own_line(), half = 16 * box / TILE_COLS;
      copy_async(to + box * BOX_BYTES, base + half * map.plane + (INTERLEAVED ? position(0, at, 0) : at) * map.line, at < p.cols ? bytes : 0);
    }
  }
}

// The warpgroups take the boxes in turn.
DEVICE void load_rows(const TensorMap& map, const Job& job, u32 height, u32 depth, u32 to) {
  const u32 chunk = 8 * own_chunk();
  if constexpr (WGRAD) {
#pragma unroll
    for (u32 atom = 0; atom * 64 < height; ++atom)
      load_atom(map, map.data, job.tile.row + 64 * atom + chunk, job.start + depth, job.start + job.size, to + atom * ATOM_BYTES, own_panel(), PANELS);
  } else {
    const u32 bytes = map.bytes_from(depth + chunk), line = own_line() + 16 * own_panel();
    const char* from = map.data + (job.tile.row + line) * map.line + (depth + chunk) * 2;
#pragma unroll
    for (u32 top = 0; top < height; top += 16 * PANELS)
      if (top + 16 * PANELS <= height || line < 16)
        copy_async(to + swizzled(line, own_chunk()) + top * 128, from + top * map.line, top + line < job.tile.rows ? bytes : 0);
  }
}
