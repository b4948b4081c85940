// ---- The loader: what one stage holds ----
//
// First comes A, for each warpgroup tile, and then B. A K-major operand lies as lines of 128 bytes. An MN-major one lies in
// swizzle *atoms* of BLOCK_K lines by 64 columns. In one *pass* the block copies PASS_LINES lines, a chunk a thread.

constexpr u32 STAGES = {{stages}};
constexpr u32 PASS_LINES = 16 * WG_TILES, ATOM_BYTES = 64 * BLOCK_K * 2;

DEVICE constexpr u32 lines_of(u32 height) { return B_MN_MAJOR ? ceil_div(height, 64) * BLOCK_K : height; }
constexpr u32 STAGE_BYTES = {{stage_bytes}};
static_assert(STAGE_BYTES == WG_TILES * A_BYTES + lines_of(MAX_ROWS) * 128 + SCALE_BYTES);

struct Operands {
{{fields.Operands}}
};

DEVICE u32 own_line() { return threadIdx.x / 8; }
DEVICE u32 own_chunk() { return threadIdx.x % 8; }

// An EDGE chunk may reach past the end of its line, which makes its copy much slower.
enum Chunks { WHOLE, EDGE };

// One thread's place in an operand.
template <bool MN_MAJOR>
struct GlobalIterator {
  const char* from;  // its chunk in the next stage's first pass
  u32 pitch;         // of the lines, in chunks: with 32 bits, an address is one instruction
  i32 room;          // elements from there to the operand's edge, along M or N. Nothing is copied beyond that.

  GlobalIterator() = default;
  DEVICE GlobalIterator(const TensorMap& map, u64 offset, u32 line, u32 element, i32 room)
      : from(map.data + offset + line * map.line + element * 2ull), pitch(map.line / 16), room(room) {}

  // Copies the chunk that lies `offset` bytes and `lines` lines further on, which is `across` elements further along M or N.
  // What lies beyond `k_left` along K reads as zero.
  DEVICE void copy(Chunks chunks, u32 to, u64 offset, u32 lines, i32 across, i32 k_left) const {
    const char* chunk = from + offset + u64(pitch) * (16 * lines);
    const bool is_past = i32(lines) >= k_left - i32(own_line());
    if (chunks == WHOLE) return cp_async_if(across < room, to, chunk, WGRAD && is_past);
    const i32 elements = !MN_MAJOR ? k_left - 8 * i32(own_chunk()) : is_past ? 0 : room - across;
    if (across < room) cp_async(to, chunk, 2 * min(max(elements, 0), 8));
  }

  // Once it is done, an iterator copies nothing. Clearing the pitch too stops ptxas from keeping its multiples in registers.
  DEVICE void advance(u32 k, bool is_done) {
    from = opaque(from + (MN_MAJOR ? u64(pitch) * 16 * k : 2ull * k));
    if (is_done) pitch = room = 0;
  }
};

// With pairs, a warpgroup tile is 64 first halves and then the 64 second halves, so that one thread ends up with both.
// Only interleaved N-major weights stay mixed, as a 16-byte copy cannot pull them apart.
struct Loader {
  static constexpr bool PAIRED = PRODUCT_HALVES == 2, INTERLEAVED = PAIRED && INTERLEAVE != 0;
  static constexpr u32 A_PASSES = WG_TILES * 128 / PASS_LINES;
  const Operands& maps;
  GlobalIterator<A_MN_MAJOR> a;
  GlobalIterator<WGRAD> b;
  u32 own;   // the address of the thread's chunk in the first pass of the first stage
  i32 k_left;  // from the next stage on

  static DEVICE u32 col_index(u32 col, u32 half) { return INTERLEAVED ? position(0, col, half) : col; }
  static DEVICE constexpr u32 passes(u32 height) { return A_PASSES + ceil_div(lines_of(height), PASS_LINES); }

  // Loads K from `begin` to `end`.
  DEVICE Loader(const Operands& operands, const Problem& p, const WorkTileInfo& work, u32 pipeline, u32 begin, u32 end)
      : maps(operands), own(opaque(pipeline + swizzled(own_line(), own_chunk()))), k_left(end) {
    const Tile& tile = work.tile;
    const u32 line = own_line(), element = 8 * own_chunk();
    const u64 matrix = WGRAD ? work.start * maps.a.line : p.group_index(tile.group) * maps.a.group;
    const u32 first = INTERLEAVED_N_MAJOR ? 2 * tile.col + element : col_index(tile.col + element, 0);
    if constexpr (A_MN_MAJOR) a = {maps.a, matrix, line, first, i32(maps.a.width - first)};
    else a = {maps.a, matrix, col_index(tile.col + line, 0), element, i32(p.cols - tile.col - line)};
    if constexpr (WGRAD) b = {maps.b, 0, work.start + line, tile.row + element, i32(tile.rows - element)};
    else b = {maps.b, 0, tile.row + line, element, i32(tile.rows - line)};
    advance(begin);
  }

  DEVICE void load_a(Chunks chunks, u32 to, u32 pass) const {
    if constexpr (A_MN_MAJOR) {
      const u32 atom = pass % (2 * WG_TILES), along_k = pass / (2 * WG_TILES) * PASS_LINES, plane = PAIRED && !INTERLEAVED ? atom % 2 : 0;
      const u32 across = INTERLEAVED_N_MAJOR || !PAIRED ? 64 * atom : col_index(atom / 2 * WG_TILE_COLS, atom % 2);
      a.copy(chunks, to + atom * ATOM_BYTES + along_k * 128, plane * maps.a.plane + 2 * across, along_k, across, k_left);
    } else {
      const u32 half = pass % PRODUCT_HALVES, across = pass / PRODUCT_HALVES * PASS_LINES;
      const u32 line = across / WG_TILE_COLS * 128 + half * 64 + across % WG_TILE_COLS;
      a.copy(chunks, to + line * 128, half * maps.a.plane, col_index(across, 0), across, k_left);
    }
  }

  DEVICE void load_b(Chunks chunks, u32 to, u32 pass) const {
    const u32 line = pass * PASS_LINES, atom = line / BLOCK_K;
    if constexpr (WGRAD) b.copy(chunks, to + line * 128, 128 * atom, line % BLOCK_K, 64 * atom, k_left);
    else b.copy(chunks, to + line * 128, 0, line, line, k_left);
  }

  // `stage` counts bytes from the pipeline's start.
  DEVICE void load_pass(Chunks chunks, u32 stage, u32 pass) const {
    if (pass < A_PASSES) load_a(chunks, own + stage, pass);
    else load_b(chunks, own + stage + WG_TILES * A_BYTES, pass - A_PASSES);
  }

  // Issues share number `share` of `shares` of the next stage's copies.
  DEVICE void load(u32 stage, u32 height, u32 share, u32 shares) const {
#pragma unroll
    for (u32 pass = 0; pass < passes(MAX_ROWS); ++pass)
      if (pass < passes(height) && pass * shares / passes(height) == share) load_pass(WHOLE, stage, pass);
  }

  // The whole of the next stage, whatever its edges.
  DEVICE void load_with_edges(u32 stage) const {
#pragma unroll 1
    for (u32 pass = 0; pass < passes(MAX_ROWS); ++pass) load_pass(EDGE, stage, pass);
  }

  DEVICE void advance(u32 k) { k_left -= k, a.advance(k, k_left <= 0), b.advance(k, k_left <= 0); }
  DEVICE void end_stage() { cp_async_commit(), advance(BLOCK_K); }
};

DEVICE u32 k_of(const Problem& p, const WorkTileInfo& work) { return WGRAD ? work.size : p.k; }

// How much of K can be loaded with WHOLE chunks alone.
DEVICE u32 whole_k(const Operands& maps, const Problem& p, const WorkTileInfo& work) {
  const bool has_edge_cols = A_MN_MAJOR && maps.a.width % 8 && work.tile.col + BLOCK_COLS > p.cols;
  if (has_edge_cols || WGRAD && work.tile.rows % 8) return 0;
  return WGRAD ? work.size : p.k - p.k % BLOCK_K;
}
