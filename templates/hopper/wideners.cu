// ---- The wideners: a warpgroup that fills each stage's share of quantised operands ----

constexpr u32 AHEAD = {{ahead}};  // stages whose codes are on their way to its registers

DEVICE void widen_tile(const Operands& operands, const Problem& p, const Ticket& t, u32 rank) {
  const Tile part = t.part(rank, 0);
  const u32 matrix = first_matrix(part, t.start), steps = t.steps(p), length = WGRAD ? steps * DEPTH : p.k;
  const Widener<PanelFormat, true, 128> panel{operands.quantized[0], p, part, matrix, length};
  const Widener<RowFormat, false, 128> rows{operands.quantized[1], p, part, matrix, length};
  decltype(panel)::Held of_panel[AHEAD];
  decltype(rows)::Held of_rows[AHEAD];
#pragma unroll
  for (u32 slot = 0; slot < AHEAD; ++slot) panel.fetch(slot, of_panel[slot]), rows.fetch(slot, of_rows[slot]);

  const u32 height = t.height(), bytes = stage_bytes(height);
#pragma unroll 1
  for (u32 step = 0, head = t.head;;) {
#pragma unroll
    for (u32 slot = 0; slot < AHEAD; ++slot, ++step, head += bytes) {
      if (step == steps) return;
      if (head + bytes > RING_BYTES) head = 0;
      const u32 stage = t.stage + step, to = address(SHARED.ring + head);
      wait(SHARED.vacant[stage % STAGES], stage / STAGES);
      panel.store(of_panel[slot], to, 128), panel.fetch(step + AHEAD, of_panel[slot]);
      rows.store(of_rows[slot], to + PANEL_BYTES, height), rows.fetch(step + AHEAD, of_rows[slot]);
      __syncwarp();
      if (lane_id() == 0) arrive(SHARED.full[stage % STAGES]);
    }
  }
}

DEVICE void widen(const Operands& operands, const Problem& p, u32 rank) {
  for (u32 turn = 0;; ++turn) {
    const Ticket t = take(turn);
    if (!t.tile.rows) return;
    widen_tile(operands, p, t, rank);
  }
}
