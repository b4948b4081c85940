// ---- The wideners: a warpgroup that fills each stage's share of quantised operands ----

DEVICE void widen_tile(const Operands& operands, const Problem& p, const Ticket& t, u32 rank) {
  const Wideners wideners(operands.quantized, p, t.part(rank, 0), t.start, t.steps(p), SHARED.queue);
#pragma unroll 1
  for (u32 step = 0; step < AHEAD - 1; ++step) wideners.fetch(step), commit_copies();
  for_stages(p, t, [&](u32 step, u32 stage, u32 head) {
    wait_for_copies<AHEAD - 2>();
    wideners.widen(step, address(SHARED.ring + head), t.height(), [&] {
      wideners.fetch(step + AHEAD - 1), commit_copies();
      wait(SHARED.vacant[stage % STAGES], stage / STAGES);
    });
    __syncwarp();
    if (elect()) arrive(SHARED.full[stage % STAGES]);
  });
  wait_for_copies<0>();  // the zeros past the last step must not land on the next tile's codes
}

DEVICE void widen(const Operands& operands, const Problem& p, u32 rank) {
  for (u32 turn = 0;; ++turn) {
    const Ticket t = take(turn);
    if (!t.tile.rows) return;
    widen_tile(operands, p, t, rank);
  }
}
