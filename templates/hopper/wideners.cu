// ---- The wideners: a warpgroup that fills each stage's share of quantised operands ----

DEVICE void widen_tile(const Operands& operands, const Problem& p, const Ticket& t, u32 rank) {
  const Tile part = t.part(rank, 0);
  const Wideners wideners(operands.quantized, p, part, t.start, t.steps(p), SHARED.queue);
  auto fetch = [&](u32 step) {
    if (step < t.steps(p)) wideners.fetch(step);
    commit_copies();
  };
#pragma unroll 1
  for (u32 step = 0; step < AHEAD; ++step) fetch(step);
  for_stages(p, t, [&](u32 step, u32 stage, u32 head) {
    wait(SHARED.vacant[stage % STAGES], stage / STAGES), wait_for_copies<AHEAD - 1>();
    wideners.widen(step, address(SHARED.ring + head), t.height());
    __syncwarp();
    if (lane_id() == 0) arrive(SHARED.full[stage % STAGES]);
    fetch(step + AHEAD);
  });
}

DEVICE void widen(const Operands& operands, const Problem& p, u32 rank) {
  for (u32 turn = 0;; ++turn) {
    const Ticket t = take(turn);
    if (!t.tile.rows) return;
    widen_tile(operands, p, t, rank);
  }
}
