// ---- The loader: what one stage holds ----
//
// First come the block's own panels, for the M axis. Then the tile's rows, for the N axis: each block of the cluster
// loads a share of those for all.

// An operand is either `depth`-contiguous, as rows of 128 bytes, or *transposed*: in atoms of ATOM columns by DEPTH.
constexpr u32 ATOM = {{atom}}, ATOM_BYTES = ATOM * DEPTH * 2;

// One of the two may be gathered, and then the copy engine leaves it out.
constexpr bool GATHERS_PANELS = {{gathers_panels}}, GATHERS_ROWS = {{gathers_rows}}, GATHERS = GATHERS_PANELS || GATHERS_ROWS;
struct Gathered { const uint4* chunks; const i64* index; u32 pitch; };  // the source, counted in chunks of 16 bytes

// A box has a fixed size, so there is a map for each count of slices, or for each count of halves and each height.
struct Operands {
  TensorMap panels[WGRAD ? 4 : PANELS_TRANSPOSED ? 1 : UNITS], rows[WGRAD ? 4 : MAX_ROWS / STEP];
  Gathered gathered;
};

// Copies to the same place in each of a cluster's `blocks`.
DEVICE void multicast(u32 blocks, u32 to, const TensorMap& map, u32 inner, u32 outer, Barrier& barrier) {
  if (blocks == 1)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4}], [%2];"
                 ::"r"(to), "l"(&map), "r"(address(&barrier)), "r"(inner), "r"(outer) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3,%4}], [%2], 3;"
                 ::"r"(to), "l"(&map), "r"(address(&barrier)), "r"(inner), "r"(outer) : "memory");
}
DEVICE void multicast(u32 blocks, u32 to, const TensorMap& map, Coordinates at, Barrier& barrier) {
  if (blocks == 1) return copy_to_shared(to, map, at, barrier, false);
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3,%4,%5,%6,%7}], [%2], 3;"
               ::"r"(to), "l"(&map), "r"(address(&barrier)), "r"(at.a), "r"(at.b), "r"(at.c), "r"(at.d), "r"(at.e) : "memory");
}

// Each of the two loads gives the bytes that this block's barrier is to expect.
{{#if (eq wgrad true)}}
// Both operands are clipped at the group's end, so the last slice sees zeros past it.
DEVICE u32 load_panel(const Operands& operands, const Problem& p, const Ticket& t, u32 col, u32 step, u32 to, Barrier& full) {
  const u32 slices = t.slices(p, step), halves = halves_at(p, col);
#pragma unroll
  for (u32 atom = 0; atom < 2; ++atom)
    if (atom < halves)
      copy_to_shared(to + atom * ATOM_BYTES, operands.panels[slices - 1],
                     clipped(col + atom * ATOM, 0, t.start + step * DEPTH, t.start + t.size), full, false);
  return halves * slices * ATOM_BYTES / 4;
}

DEVICE u32 load_rows(const Operands& operands, const Problem& p, const Ticket& t, u32 rank, u32 step, u32 to, Barrier& full) {
  const u32 slices = t.slices(p, step), atoms = ceil_div(t.height(), ATOM), skip = rank * 8 * slices;
#pragma unroll
  for (u32 atom = 0; atom * ATOM < MAX_ROWS; ++atom)
    if (atom < atoms)
      multicast(p.cluster, to + atom * ATOM_BYTES + skip * 128, operands.rows[slices - 1],
                clipped(t.tile.row + atom * ATOM, 0, t.start + step * DEPTH + skip, t.start + t.size), full);
  return atoms * slices * ATOM_BYTES / 4;
}
{{else}}
// A panel of pairs is 64 first halves, then the 64 second halves, so that one thread ends up with both. Only when the
// weights are WOVEN can the copy engine not pull them apart.
DEVICE u32 load_panel(const Operands& operands, const Problem& p, const Ticket& t, u32 col, u32 step, u32 to, Barrier& full) {
  constexpr bool INTERLEAVED = PRODUCT_HALVES == 2 && INTERLEAVE != 0;
  const u32 halves = halves_at(p, col), depth = step * DEPTH, place = p.place(t.tile.group);
  const bool is_read_once = t.size <= MAX_ROWS;
  if (!halves) return 0;
  if constexpr (PANELS_TRANSPOSED) {
#pragma unroll
    for (u32 atom = 0; atom < 128 / ATOM; ++atom) {
      u32 first = atom * ATOM % TILE_COLS, half = atom * ATOM / TILE_COLS;
      u32 from = WOVEN ? 2 * col + atom * ATOM : INTERLEAVED ? position(0, col + first, half) : col + first;
      if (atom * ATOM < 64 * halves)
        copy_to_shared(to + atom * ATOM_BYTES, operands.panels[0], {from, depth, INTERLEAVED ? 0 : half, place, 0}, full, is_read_once);
    }
  } else if constexpr (INTERLEAVED) {
    copy_to_shared(to, operands.panels[0], {depth, 0, col / max(INTERLEAVE, 1), 0, place}, full, is_read_once);
  } else {
    copy_to_shared(to, operands.panels[2 - halves], {depth, col, 0, 0, place}, full, is_read_once);
  }
  return halves * PANEL_BYTES / 2;
}

DEVICE u32 load_rows(const Operands& operands, const Problem& p, const Ticket& t, u32 rank, u32 step, u32 to, Barrier& full) {
  u32 skip = rank * t.height() / 2;
  multicast(p.cluster, to + skip * 128, operands.rows[t.height() / STEP - 1], step * DEPTH, t.tile.row + skip, full);
  return t.height() * 128;
}
{{/if}}

// The copy engine's part of one stage. Of gathered rows, the other block of a cluster sends half.
DEVICE void load_stage(const Operands& operands, const Problem& p, const Ticket& t, u32 rank, u32 step, u32 to, Barrier& full) {
  u32 bytes = 0;
  if constexpr (!GATHERS_PANELS) {
#pragma unroll
    for (u32 panel = 0; panel < PANELS; ++panel)
      bytes += load_panel(operands, p, t, t.part(rank, panel).col, step, to + panel * PANEL_BYTES, full);
  }
  if constexpr (GATHERS_ROWS) bytes += (p.cluster - 1) * (stage_bytes(t.height()) - PANELS * PANEL_BYTES) / 2;
  else bytes += load_rows(operands, p, t, rank, step, to + PANELS * PANEL_BYTES, full);
  arrive_expecting(full, bytes);
}
