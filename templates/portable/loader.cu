// ---- The loader: what one stage holds ----
//
// First a panel for each warpgroup, for the M axis, and then the tile's rows, for the N axis. An operand is either
// `depth`-contiguous, as lines of 128 bytes, or *transposed*: in atoms of 64 columns by DEPTH. A warpgroup copies a
// *box* of 16 lines at a time.

constexpr u32 STAGES = {{stages}};
constexpr u32 ATOM_BYTES = 64 * DEPTH * 2, BOX_BYTES = 16 * 128;
constexpr u32 STAGE_BYTES = PANELS * PANEL_BYTES + (WGRAD ? ceil_div(MAX_ROWS, 64) * 64 : MAX_ROWS) * DEPTH * 2;

struct Operands { TensorMap panels, rows; };

DEVICE u32 own_panel() { return threadIdx.x / 128 % PANELS; }

// What a stage's copies must mind. A WHOLE one needs no filling with zeros, which makes each copy much cheaper.
enum Fill { WHOLE, RAGGED };

// One thread's place in an operand.
template <bool TRANSPOSED>
struct Feed {
  const char* from;  // its 16 bytes of the next stage's first box
  i32 room;          // from there to the operand's edge, along M or N. What lies beyond is left as it was.

  // The box is `across` further along M or N. `left` is the depth from its start to the operand's end.
  DEVICE void copy(Fill fill, u32 to, u64 offset, i32 across, i32 left) const {
    if (fill == WHOLE) return copy_async_if(across < room && left > 0, to, from + offset);
    const i32 elements = TRANSPOSED ? (i32(own_line()) < left ? room - across : 0) : left - 8 * i32(own_chunk());
    if (across < room) copy_async(to, from + offset, 2 * min(max(elements, 0), 8));
  }
  DEVICE void advance(const TensorMap& map) { from += TRANSPOSED ? DEPTH * map.line : DEPTH * 2; }
};

// A panel of pairs is 64 first halves, then the 64 second halves, so that one thread ends up with both. Only when the
// weights are WOVEN can a copy not pull them apart.
struct Loader {
  static constexpr bool PAIRED = PRODUCT_HALVES == 2, INTERLEAVED = PAIRED && INTERLEAVE != 0;
  const Operands& maps;
  Feed<PANELS_TRANSPOSED> panel;
  Feed<WGRAD> rows;
  i32 left;  // of the depth, from the next stage on

  static DEVICE u32 place_of(u32 col, u32 half) { return INTERLEAVED ? position(0, col, half) : col; }

  DEVICE Loader(const Operands& operands, const Problem& p, const Job& job) : maps(operands), left(WGRAD ? job.size : p.k) {
    const u32 col = job.tile.col + own_panel() * TILE_COLS, chunk = 8 * own_chunk(), line = own_line() + 16 * own_panel();
    const char* base = maps.panels.data + (WGRAD ? job.start * maps.panels.line : p.place(job.tile.group) * maps.panels.group);
    if constexpr (PANELS_TRANSPOSED) {
      const u32 first = WOVEN ? 2 * col + chunk : place_of(col + chunk, 0);
      panel = {base + own_line() * maps.panels.line + first * 2ull, i32(maps.panels.width - first)};
    } else {
      panel = {base + place_of(col + own_line(), 0) * maps.panels.line + chunk * 2, i32(p.cols - col - own_line())};
    }
    const u32 across = job.tile.row + (WGRAD ? chunk : line);
    const u64 offset = WGRAD ? (job.start + line) * maps.rows.line + across * 2ull : across * maps.rows.line + chunk * 2;
    rows = {maps.rows.data + offset, i32(job.tile.row + job.tile.rows - across)};
  }

  DEVICE bool is_whole() const {
    return left >= i32(DEPTH) && (!PANELS_TRANSPOSED || maps.panels.width % 8 == 0) && (!WGRAD || maps.rows.width % 8 == 0);
  }

  // Issues share number `share` of `shares` of the next stage's copies, if `wanted`.
  DEVICE void load(Fill fill, bool wanted, u32 stage, u32 height, u32 share, u32 shares) const {
    const u32 to = stage + swizzled(own_line(), own_chunk());
    auto left_after = [&](i32 deep) { return fill == WHOLE ? wanted : left - deep; };
#pragma unroll
    for (u32 box = share; box < 8; box += shares) {
      const u32 at = to + own_panel() * PANEL_BYTES + box * BOX_BYTES;
      if constexpr (PANELS_TRANSPOSED) {
        const u32 atom = box / 4, deep = box % 4 * 16, across = WOVEN || !PAIRED ? 64 * atom : place_of(0, atom);
        panel.copy(fill, at, deep * maps.panels.line + 2 * across + (PAIRED && !INTERLEAVED) * atom * maps.panels.plane, across, left_after(deep));
      } else {
        const u32 across = 16 * box % TILE_COLS, half = 16 * box / TILE_COLS;
        panel.copy(fill, at, place_of(across, 0) * maps.panels.line + half * maps.panels.plane, across, left_after(0));
      }
    }
    // The warpgroups take the boxes of the rows in turn.
#pragma unroll
    for (u32 box = share * PANELS; box < (WGRAD ? ceil_div(height, 64) * 4 : height / 16); box += shares * PANELS) {
      const u32 at = to + PANELS * PANEL_BYTES + (box + own_panel()) * BOX_BYTES, across = WGRAD ? box / 4 * 64 : box * 16;
      if constexpr (WGRAD) rows.copy(fill, at, box % 4 * 16 * maps.rows.line + 2 * across, across, left_after((box % 4 + own_panel()) * 16));
      else rows.copy(fill, at, across * maps.rows.line, across, left_after(0));
    }
  }

  // The whole of the next stage, whatever its edges. The loop is rolled to spare the registers.
  DEVICE void load_ragged(u32 stage) const {
    constexpr u32 SHARES = 12;  // no operand has more boxes
#pragma unroll 1
    for (u32 share = 0; share < SHARES; ++share) load(RAGGED, true, stage, MAX_ROWS, share, SHARES);
  }

  DEVICE void end_stage() { commit_copies(), panel.advance(maps.panels), rows.advance(maps.rows), left -= DEPTH; }
};
