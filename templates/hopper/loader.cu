// ---- The loader: what one stage holds ----
//
// First come the block's own panels, for the M axis. Then the tile's rows, for the N axis: each block of the cluster
// loads a share of those for all.

// An operand is either `depth`-contiguous, as rows of 128 bytes, or *transposed*: in atoms of ATOM columns by DEPTH.
constexpr u32 ATOM = {{atom}}, ATOM_BYTES = ATOM * DEPTH * 2;

// One of the two may be gathered, and then the copy engine leaves it out.
constexpr bool GATHERS_PANELS = {{gathers_panels}}, GATHERS_ROWS = {{gathers_rows}};
constexpr u32 GATHERERS = GATHERS_ROWS ? 96 : 128;  // threads
struct Gathered { const char* data; const i64* index; u32 pitch; };

// A box has a fixed size, so a row GEMM has a map for each height, and may have one for half a panel.
struct Operands {
  TensorMap panels[PANELS_TRANSPOSED ? 1 : UNITS], rows[ROWS_TRANSPOSED ? 1 : MAX_ROWS / STEP];
{{#if (eq gathers true)}}
  Gathered gathered;
{{else if (eq narrow true)}}
  Quantized quantized[2];
{{/if}}
};

// Copies to the same place in each of a cluster's `blocks`. A multicast is only for clusters of two or more.
DEVICE void share(u32 blocks, u32 to, const TensorMap& map, u32 inner, u32 outer, Barrier& barrier) {
  if (blocks == 1)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4}], [%2];"
                 ::"r"(to), "l"(&map), "r"(address(&barrier)), "r"(inner), "r"(outer) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3,%4}], [%2], 3;"
                 ::"r"(to), "l"(&map), "r"(address(&barrier)), "r"(inner), "r"(outer) : "memory");
}
DEVICE void share(u32 blocks, u32 to, const TensorMap& map, Coordinates at, Barrier& barrier) {
  if (blocks == 1) return copy_to_shared(to, map, at, barrier, AS_USUAL);
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3,%4,%5,%6,%7}], [%2], 3;"
               ::"r"(to), "l"(&map), "r"(address(&barrier)), "r"(at.a), "r"(at.b), "r"(at.c), "r"(at.d), "r"(at.e) : "memory");
}

constexpr u32 USUAL_CLUSTER = WIDENS_PANELS || WIDENS_ROWS ? 1 : 2;

// The loads of one stage of one block.
struct Loader {
  const Operands& operands;
  const Problem& p;
  const Ticket& t;
  u32 rank, depth;
  Barrier& full;

{{#if (eq rows_transposed true)}}
  // Both operands are clipped at the group's end, so the last stage sees zeros past it.
  DEVICE void load_panel(u32 col, u32 halves, u32 to) const {
#pragma unroll
    for (u32 atom = 0; atom < 2; ++atom)
      if (atom < halves)
        copy_to_shared(to + atom * ATOM_BYTES, operands.panels[0], clipped(col + atom * ATOM, 0, t.start + depth, t.start + t.size), full, AS_USUAL);
  }

  DEVICE void load_rows(u32 blocks, u32 height, u32 to) const {
    const u32 skip = rank * DEPTH / 2;
#pragma unroll
    for (u32 atom = 0; atom * ATOM < MAX_ROWS; ++atom)
      if (atom * ATOM < height)
        share(blocks, to + atom * ATOM_BYTES + skip * 128, operands.rows[0],
              clipped(t.tile.row + atom * ATOM, 0, t.start + depth + skip, t.start + t.size), full);
  }
{{else if (eq wgrad true)}}
  // A stage of FP8 is one matrix of each operand. The map of the rows has all of theirs one under the other.
  DEVICE u32 matrix() const { return first_matrix(t.tile, t.start) + depth / 128; }

  DEVICE void load_panel(u32 col, u32 halves, u32 to) const {
    if (halves) copy_to_shared(to, operands.panels[2 - halves], {0, col, 0, 0, matrix()}, full, AS_USUAL);
  }

  DEVICE void load_rows(u32 blocks, u32 height, u32 to) const {
    const u32 skip = rank * height / 2;
    share(blocks, to + skip * 128, operands.rows[height / STEP - 1], 0, matrix() * p.k + t.tile.row + skip, full);
  }
{{else}}
  // A panel of pairs is 64 first halves, then the 64 second halves, so that one thread ends up with both. Only when the
  // weights are WOVEN can the copy engine not pull them apart.
  DEVICE void load_panel(u32 col, u32 halves, u32 to) const {
    constexpr bool INTERLEAVED = PRODUCT_HALVES == 2 && INTERLEAVE != 0;
    const u32 place = p.place(t.tile.group), along = {{#if (eq unpacks true)}}depth / 2{{else}}depth{{/if}};
    const Keep keep = t.size <= MAX_ROWS ? BRIEFLY : AS_USUAL;  // a group of one tile's height reads its weights once
    if (!halves) return;
    if constexpr (PANELS_TRANSPOSED) {
#pragma unroll
      for (u32 atom = 0; atom < 128 / ATOM; ++atom) {
        u32 first = atom * ATOM % TILE_COLS, half = atom * ATOM / TILE_COLS;
        u32 from = WOVEN ? 2 * col + atom * ATOM : INTERLEAVED ? position(0, col + first, half) : col + first;
        if (atom * ATOM < 64 * halves)
          copy_to_shared(to + atom * ATOM_BYTES, operands.panels[0], {from, depth, INTERLEAVED ? 0 : half, place, 0}, full, keep);
      }
    } else if constexpr (INTERLEAVED) {
      copy_to_shared(to, operands.panels[0], {along, 0, col / max(INTERLEAVE, 1), 0, place}, full, keep);
    } else {
      copy_to_shared(to, operands.panels[2 - halves], {along, col, 0, 0, place}, full, keep);
    }
  }

  DEVICE void load_rows(u32 blocks, u32 height, u32 to) const {
    const u32 skip = rank * height / 2;
    share(blocks, to + skip * 128, operands.rows[height / STEP - 1], depth, t.tile.row + skip, full);
  }
{{/if}}

  // The producer has little time to spare, so a WHOLE tile is loaded without a branch. Of gathered rows, the barrier
  // expects the half that the other block relays.
  template <bool WHOLE> DEVICE void load(u32 to) const {
    const u32 height = WHOLE && ROWS_TRANSPOSED ? MAX_ROWS : t.height();
    u32 bytes = WIDENS_ROWS ? 0 : row_bytes(height) >> GATHERS_ROWS;
    if constexpr (!GATHERS_PANELS && !WIDENS_PANELS) {
#pragma unroll
      for (u32 panel = 0; panel < PANELS; ++panel) {
        const u32 col = t.part(rank, panel).col, halves = WHOLE ? 2 : halves_at(p, col);
        load_panel(col, halves, to + panel * PANEL_BYTES), bytes += halves * PANEL_BYTES / 2;
      }
    }
    if constexpr (!GATHERS_ROWS && !WIDENS_ROWS) load_rows(WHOLE ? USUAL_CLUSTER : p.cluster, height, to + PANELS * PANEL_BYTES);
    arrive_expecting(full, bytes);
  }
};

DEVICE bool is_whole(const Problem& p, const Ticket& t, u32 rank) {
  return p.cluster == USUAL_CLUSTER && halves_at(p, t.part(rank, PANELS - 1).col) == 2 && (!ROWS_TRANSPOSED || t.height() == MAX_ROWS);
}
