// ---- The gather: an operand whose row r is row `index[r]` of its source ----
//
// The copy engine takes no list of rows, so the producer's threads copy them. A *crew* of eight threads takes every
// sixteenth line of 128 bytes. Each member looks up some of the crew's rows, and tells the others.

DEVICE void copy_or_clear(bool wanted, u32 to, const uint4* from, bool clear) {
  asm volatile("{ .reg .pred p, q; setp.ne.u32 p, %2, 0; setp.ne.u32 q, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, q; }"
               ::"r"(to), "l"(from), "r"(u32(wanted)), "r"(u32(clear)) : "memory");
}
DEVICE void arrive_once_copied(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address(&barrier)) : "memory");
}

DEVICE void copy_to_block(u32 rank, const char* shared, u32 bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(address_at(rank, shared)), "r"(address(shared)), "r"(bytes), "r"(address_at(rank, &barrier)) : "memory");
}

// The lines of a stage that one block gathers. Those of a cluster share the rows, and gather half of them each.
DEVICE Window own_lines(const Problem& p, const Ticket& t, u32 rank) {
  const u32 count = (WGRAD ? DEPTH : t.height()) >> GATHERS_ROWS * (p.cluster - 1);
  return {GATHERS_ROWS * rank * count, count};
}

constexpr u32 CREWS = 16, NO_ROW = ~0u;
DEVICE u32 crew() { return threadIdx.x / 8 % CREWS; }
DEVICE u32 member() { return threadIdx.x % 8; }
DEVICE u32 own_chunk() { return crew() * 128 + (member() ^ crew() % 8) * 16; }
DEVICE u32 told_by(u32 teller, u32 source) { return __shfl_sync(ALL_LANES, source, teller, 8); }
// The row's first chunk.
DEVICE u32 look_up(const Gathered& operand, u32 row, u32 end, u32 otherwise) {
  return row < end ? u32(__ldg(advanced(operand.index, row))) * operand.pitch : otherwise;
}

{{#if (eq wgrad true)}}
// The lines run along the products. A member looks up those of one step in eight, and past the group's end lie zeros.
struct Gather {
  static constexpr u32 LINES = DEPTH / CREWS, ATOMS = GATHERS_ROWS ? ceil_div(MAX_ROWS, ATOM) : 2 * PANELS;
  u32 sources[LINES];

  DEVICE void load(const Gathered& operand, const Problem& p, const Ticket& t, u32 rank, u32 step, u32 stage) {
    const Window own = own_lines(p, t, rank);
    if (step % 8 == 0) {
      const u32 row = t.start + (step + member()) * DEPTH + own.first + crew();
#pragma unroll
      for (u32 line = 0; line < LINES; ++line) sources[line] = look_up(operand, row + line * CREWS, t.start + t.size, NO_ROW);
    }
    const u32 col = (GATHERS_ROWS ? t.tile.row : t.part(rank, 0).col) + 8 * member(), end = GATHERS_ROWS ? t.tile.row + t.tile.rows : p.cols;
    const u32 to = stage + GATHERS_ROWS * PANELS * PANEL_BYTES + own.first * 128 + own_chunk();
#pragma unroll
    for (u32 line = 0; line < LINES; ++line) {
      if (line == LINES / 2 && own.count < DEPTH) break;
      const u32 source = told_by(step % 8, sources[line]);
      const uint4* from = advanced(operand.chunks, source + col / 8);
#pragma unroll
      for (u32 atom = 0; atom < ATOMS; ++atom)
        copy_or_clear(col + atom * ATOM < end, to + atom * ATOM_BYTES + line * CREWS * 128, from + atom * 8, source == NO_ROW);
    }
  }
};
{{else}}
// The lines are the tile's rows, the same in every step. Past the last column lie zeros.
struct Gather {
  static constexpr u32 LINES = MAX_ROWS / CREWS;
  u32 sources[ceil_div(LINES, 8)];

  DEVICE void load(const Gathered& operand, const Problem& p, const Ticket& t, u32 rank, u32 step, u32 stage) {
    const Window own = own_lines(p, t, rank);
    if (step == 0) {
      const u32 row = t.tile.row + own.first + member() * CREWS + crew();
#pragma unroll
      for (u32 line = 0; line < LINES; line += 8) sources[line / 8] = look_up(operand, row + line * CREWS, t.tile.row + t.tile.rows, 0);
    }
    const u32 col = step * DEPTH + 8 * member(), to = stage + PANELS * PANEL_BYTES + own.first * 128 + own_chunk();
#pragma unroll
    for (u32 line = 0; line < LINES; ++line) {
      if (line % 3 == 0 && line * CREWS >= own.count) break;
      const uint4* from = advanced(operand.chunks, told_by(line % 8, sources[line / 8]) + col / 8);
      copy_or_clear(i32(line * CREWS) < i32(own.count - crew()), to + line * CREWS * 128, from, col >= p.k);
    }
  }
};
{{/if}}

// Hands the gathered lines on: to the tensor cores, which see shared memory as the copy engine does, and to the other block.
DEVICE void relay(const Problem& p, u32 rank) {
  for (u32 turn = 0;; ++turn) {
    const Ticket t = take(turn);
    if (!t.tile.rows) return;
    const Window own = own_lines(p, t, rank);
    const u32 bytes = stage_bytes(t.height()), atoms = GATHERS_ROWS && p.cluster == 2 ? WGRAD ? ceil_div(t.height(), ATOM) : 1 : 0;
#pragma unroll 1
    for (u32 stage = t.stage, head = t.head; stage != t.stage + t.steps(p); ++stage, head += bytes) {
      if (head + bytes > RING_BYTES) head = 0;
      wait(SHARED.gathered[stage % STAGES], stage / STAGES);
      __syncwarp();  // no lane may still be waiting for this round when the next one ends
      if (!elect()) continue;
      show_to_copy_engine();
      const char* lines = SHARED.ring + head + PANELS * PANEL_BYTES + own.first * 128;
#pragma unroll 1
      for (u32 atom = 0; atom < atoms; ++atom) copy_to_block(rank ^ 1, lines + atom * ATOM_BYTES, own.count * 128, SHARED.full[stage % STAGES]);
      arrive(SHARED.full[stage % STAGES]);
    }
  }
}
