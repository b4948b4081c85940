// ---- The loader: what one stage holds ----
//
// First the panels, for the M axis, and then the tile's rows, for the N axis. An operand is either `depth`-contiguous, as
// lines of 128 bytes, or *transposed*: in atoms of 64 columns by DEPTH lines. The block copies a *box* of lines at a
// time, a *chunk* of 16 bytes a thread.

constexpr u32 STAGES = {{stages}};
constexpr u32 BOX_LINES = 16 * PANELS, ATOM_BYTES = 64 * DEPTH * 2;

DEVICE constexpr u32 lines_of(u32 height) { return ROWS_TRANSPOSED ? ceil_div(height, 64) * DEPTH : height; }
constexpr u32 STAGE_BYTES = PANELS * PANEL_BYTES + lines_of(MAX_ROWS) * 128 + TABLE_BYTES;

struct Operands {
  TensorMap panels, rows;
{{#if (eq narrow true)}}
  Quantized quantized[2];
{{/if}}
};

DEVICE u32 own_line() { return threadIdx.x / 8; }
DEVICE u32 own_chunk() { return threadIdx.x % 8; }

// A FRAYED chunk may reach past the end of its line, which makes its copy much dearer.
enum Chunks { WHOLE, FRAYED };

// One thread's place in an operand.
template <bool TRANSPOSED>
struct Feed {
  const char* from;  // its chunk of the next stage's first box
  u32 pitch;         // of the lines, in chunks: with 32 bits, an address is one instruction
  i32 room;          // from there to the operand's edge, along M or N. What lies beyond is left as it was.

  Feed() = default;
  DEVICE Feed(const TensorMap& map, u64 offset, u32 line, u32 element, i32 room)
      : from(map.data + offset + line * map.line + element * 2ull), pitch(map.line / 16), room(room) {}

  // Copies the chunk that lies `offset` bytes and `lines` lines further on, which is `across` further along M or N.
  // What lies beyond the depth that is `left` reads as zero.
  DEVICE void copy(Chunks chunks, u32 to, u64 offset, u32 lines, i32 across, i32 left) const {
    const char* chunk = from + offset + u64(pitch) * (16 * lines);
    const bool is_past = i32(lines) >= left - i32(own_line());
    if (chunks == WHOLE) return copy_async_if(across < room, to, chunk, WGRAD && is_past);
    const i32 elements = !TRANSPOSED ? left - 8 * i32(own_chunk()) : is_past ? 0 : room - across;
    if (across < room) copy_async(to, chunk, 2 * min(max(elements, 0), 8));
  }

  // A spent feed copies nothing. As the pitch changes too, ptxas does not keep its multiples in registers.
  DEVICE void advance(u32 depth, bool is_spent) {
    from = opaque(from + (TRANSPOSED ? u64(pitch) * 16 * depth : 2ull * depth));
    if (is_spent) pitch = room = 0;
  }
};

// A panel of pairs is 64 first halves, then the 64 second halves, so that one thread ends up with both. Only when the
// weights are WOVEN can a copy not pull them apart.
struct Loader {
  static constexpr bool PAIRED = PRODUCT_HALVES == 2, INTERLEAVED = PAIRED && INTERLEAVE != 0;
  static constexpr u32 PANEL_BOXES = PANELS * 128 / BOX_LINES;
  const Operands& maps;
  Feed<PANELS_TRANSPOSED> panels;
  Feed<WGRAD> rows;
  u32 own;   // the thread's chunk of the ring's first box
  i32 left;  // of the depth, from the next stage on

  static DEVICE u32 place_of(u32 col, u32 half) { return INTERLEAVED ? position(0, col, half) : col; }
  static DEVICE constexpr u32 boxes(u32 height) { return PANEL_BOXES + ceil_div(lines_of(height), BOX_LINES); }

  // It loads the job's depth from `begin` to `end`.
  DEVICE Loader(const Operands& operands, const Problem& p, const Job& job, u32 ring, u32 begin, u32 end)
      : maps(operands), own(opaque(ring + swizzled(own_line(), own_chunk()))), left(end) {
    const Tile& tile = job.tile;
    const u32 line = own_line(), element = 8 * own_chunk();
    const u64 matrix = WGRAD ? job.start * maps.panels.line : p.place(tile.group) * maps.panels.group;
    const u32 first = WOVEN ? 2 * tile.col + element : place_of(tile.col + element, 0);
    if constexpr (PANELS_TRANSPOSED) panels = {maps.panels, matrix, line, first, i32(maps.panels.width - first)};
    else panels = {maps.panels, matrix, place_of(tile.col + line, 0), element, i32(p.cols - tile.col - line)};
    if constexpr (WGRAD) rows = {maps.rows, 0, job.start + line, tile.row + element, i32(tile.rows - element)};
    else rows = {maps.rows, 0, tile.row + line, element, i32(tile.rows - line)};
    advance(begin);
  }

  DEVICE void load_panels(Chunks chunks, u32 to, u32 box) const {
    if constexpr (PANELS_TRANSPOSED) {
      const u32 atom = box % (2 * PANELS), deep = box / (2 * PANELS) * BOX_LINES, plane = PAIRED && !INTERLEAVED ? atom % 2 : 0;
      const u32 across = WOVEN || !PAIRED ? 64 * atom : place_of(atom / 2 * TILE_COLS, atom % 2);
      panels.copy(chunks, to + atom * ATOM_BYTES + deep * 128, plane * maps.panels.plane + 2 * across, deep, across, left);
    } else {
      const u32 half = box % PRODUCT_HALVES, across = box / PRODUCT_HALVES * BOX_LINES;
      const u32 line = across / TILE_COLS * 128 + half * 64 + across % TILE_COLS;
      panels.copy(chunks, to + line * 128, half * maps.panels.plane, place_of(across, 0), across, left);
    }
  }

  DEVICE void load_rows(Chunks chunks, u32 to, u32 box) const {
    const u32 line = box * BOX_LINES, atom = line / DEPTH;
    if constexpr (WGRAD) rows.copy(chunks, to + line * 128, 128 * atom, line % DEPTH, 64 * atom, left);
    else rows.copy(chunks, to + line * 128, 0, line, line, left);
  }

  // `stage` counts bytes from the ring's start.
  DEVICE void load_box(Chunks chunks, u32 stage, u32 box) const {
    if (box < PANEL_BOXES) load_panels(chunks, own + stage, box);
    else load_rows(chunks, own + stage + PANELS * PANEL_BYTES, box - PANEL_BOXES);
  }

  // Issues share number `share` of `shares` of the next stage's copies.
  DEVICE void load(u32 stage, u32 height, u32 share, u32 shares) const {
#pragma unroll
    for (u32 box = 0; box < boxes(MAX_ROWS); ++box)
      if (box < boxes(height) && box * shares / boxes(height) == share) load_box(WHOLE, stage, box);
  }

  // The whole of the next stage, whatever its edges.
  DEVICE void load_frayed(u32 stage) const {
#pragma unroll 1
    for (u32 box = 0; box < boxes(MAX_ROWS); ++box) load_box(FRAYED, stage, box);
  }

  DEVICE void advance(u32 depth) { left -= depth, panels.advance(depth, left <= 0), rows.advance(depth, left <= 0); }
  DEVICE void end_stage() { commit_copies(), advance(DEPTH); }
};

DEVICE u32 depth_of(const Problem& p, const Job& job) { return WGRAD ? job.size : p.k; }

// How much of that depth has only WHOLE chunks.
DEVICE u32 whole_depth(const Operands& maps, const Problem& p, const Job& job) {
  const bool has_frayed_cols = PANELS_TRANSPOSED && maps.panels.width % 8 && job.tile.col + BLOCK_COLS > p.cols;
  if (has_frayed_cols || WGRAD && job.tile.rows % 8) return 0;
  return WGRAD ? job.size : p.k - p.k % DEPTH;
}
