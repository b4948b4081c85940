// ---- The loader: what one stage holds ----
//
// First come the block's own panels, for the M axis. Then the tile's rows, for the N axis: each block of the cluster
// loads a share of those for all.

// An operand is either `depth`-contiguous, as rows of 128 bytes, or *transposed*: in atoms of ATOM columns by DEPTH.
constexpr u32 ATOM = {{atom}}, ATOM_BYTES = ATOM * DEPTH * 2;

struct Operands { TensorMap panels, rows[WGRAD ? 1 : MAX_ROWS / STEP]; };  // a box has a fixed size, so a map for each height

DEVICE void multicast(u32 to, const TensorMap& map, u32 inner, u32 outer, Barrier& barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3,%4}], [%2], %5;"
               ::"r"(to), "l"(&map), "r"(address(&barrier)), "r"(inner), "r"(outer), "h"(u16((1 << CLUSTER) - 1)) : "memory");
}
DEVICE void multicast(u32 to, const TensorMap& map, Coordinates at, Barrier& barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3,%4,%5,%6,%7}], [%2], %8;"
               ::"r"(to), "l"(&map), "r"(address(&barrier)), "r"(at.a), "r"(at.b), "r"(at.c), "r"(at.d), "r"(at.e),
                 "h"(u16((1 << CLUSTER) - 1)) : "memory");
}

{{#if (eq wgrad true)}}
// Both operands are clipped at the group's end, so the last stage sees zeros past it.
DEVICE void load_panel(const TensorMap& map, const Problem& p, const Ticket& t, u32 col, u32 depth, u32 to, Barrier& full) {
#pragma unroll
  for (u32 atom = 0; atom < 2; ++atom)
    copy_to_shared(to + atom * ATOM_BYTES, map, clipped(col + atom * ATOM, 0, t.start + depth, t.start + t.size), full);
}

DEVICE void load_rows(const Operands& operands, const Ticket& t, u32 rank, u32 depth, u32 to, Barrier& full) {
  u32 skip = rank * DEPTH / CLUSTER;
#pragma unroll
  for (u32 atom = 0; atom * ATOM < MAX_ROWS; ++atom)
    if (atom * ATOM < t.height())
      multicast(to + atom * ATOM_BYTES + skip * 128, operands.rows[0],
                clipped(t.tile.row + atom * ATOM, 0, t.start + depth + skip, t.start + t.size), full);
}
{{else}}
// A panel of pairs is 64 first halves, then the 64 second halves, so that one thread ends up with both. Only when the
// weights are WOVEN can the copy engine not pull them apart.
DEVICE void load_panel(const TensorMap& map, const Problem& p, const Ticket& t, u32 col, u32 depth, u32 to, Barrier& full) {
  constexpr bool INTERLEAVED = PRODUCT_HALVES == 2 && INTERLEAVE != 0;
  if constexpr (PANELS_TRANSPOSED) {
#pragma unroll
    for (u32 atom = 0; atom < 128 / ATOM; ++atom) {
      u32 first = atom * ATOM % TILE_COLS, half = atom * ATOM / TILE_COLS;
      u32 from = WOVEN ? 2 * col + atom * ATOM : INTERLEAVED ? position(0, col + first, half) : col + first;
      copy_to_shared(to + atom * ATOM_BYTES, map, {from, depth, INTERLEAVED ? 0 : half, p.place(t.tile.group), 0}, full);
    }
  } else if constexpr (INTERLEAVED) {
    copy_to_shared(to, map, {depth, 0, col / max(INTERLEAVE, 1), 0, p.place(t.tile.group)}, full);
  } else {
    copy_to_shared(to, map, {depth, col, 0, 0, p.place(t.tile.group)}, full);
  }
}

DEVICE void load_rows(const Operands& operands, const Ticket& t, u32 rank, u32 depth, u32 to, Barrier& full) {
  u32 skip = rank * t.height() / CLUSTER;
  multicast(to + skip * 128, operands.rows[t.height() / STEP - 1], depth, t.tile.row + skip, full);
}
{{/if}}
