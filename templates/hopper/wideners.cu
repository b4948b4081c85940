// ---- The wideners: warpgroups that fill the stages' shares of quantised operands, a stage each in turn ----

DEVICE void widen_tile(const Operands& operands, const Problem& p, const Ticket& t, u32 rank, u32 widener) {
  const u32 first = (widener - t.stage) % WIDENERS, steps = t.steps(p), height = t.height(), bytes = stage_bytes(height);
  const Wideners wideners(operands.quantized, p, t.part(rank, 0), t.start, first, steps, SHARED.queues[widener]);
#pragma unroll 1
  for (u32 turn = 0; turn < AHEAD - 1; ++turn) wideners.fetch(turn), commit_copies();
  u32 head = t.head;
  auto place = [&] { return head = head + bytes > RING_BYTES ? 0 : head; };
  if (first) head = place() + bytes;
#pragma unroll 1
  for (u32 turn = 0, stage = t.stage + first; stage - t.stage < steps; ++turn, stage += WIDENERS) {
    wait_for_copies<AHEAD - 2>();
    wideners.widen(turn, address(SHARED.ring + place()), height, [&] {
      wideners.fetch(turn + AHEAD - 1), commit_copies();
      wait(SHARED.vacant[stage % STAGES], stage / STAGES);
    });
    __syncwarp();
    if (elect()) arrive(SHARED.full[stage % STAGES]);
    head += bytes;
    if (WIDENERS == 2) head = place() + bytes;
  }
  wait_for_copies<0>();  // the zeros past the last step must not land on the next tile's codes
}

DEVICE void widen(const Operands& operands, const Problem& p, u32 rank, u32 widener) {
  for (u32 turn = 0;; ++turn) {
    const Ticket t = take(turn);
    if (!t.tile.rows) return;
    widen_tile(operands, p, t, rank, widener % WIDENERS);
  }
}
