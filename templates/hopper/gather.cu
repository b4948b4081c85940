// ---- The gather: an operand whose row r is row `index[r]` of its source ----
//
// The copy engine takes no list of rows, so threads copy them, in *crews* of eight to a line of 128 bytes. A cluster
// shares its rows: each block gathers half of them, and one warp relays those to the other.

constexpr u32 CREWS = GATHERERS / 8, NO_ROW = 1u << 31;
constexpr u32 LINES = ceil_div((WGRAD ? DEPTH : MAX_ROWS) >> GATHERS_ROWS, CREWS);  // of a stage, for each crew
constexpr u32 ATOMS = !WGRAD ? 1 : GATHERS_ROWS ? ceil_div(MAX_ROWS, ATOM) : 2 * PANELS;

DEVICE void copy_or_clear(bool wanted, u32 to, const char* from, bool clear) {
  asm volatile("{ .reg .pred p, q; setp.ne.u32 p, %2, 0; setp.ne.u32 q, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, q; }"
               ::"r"(to), "l"(from), "r"(u32(wanted)), "r"(u32(clear)) : "memory");
}
DEVICE void copy_to_block(u32 rank, const char* shared, u32 bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(address_at(rank, shared)), "r"(address(shared)), "r"(bytes), "r"(address_at(rank, &barrier)) : "memory");
}

// The lines of a stage that one block gathers, and where they start in it.
DEVICE Window own_lines(const Ticket& t, u32 rank) {
  const u32 count = (WGRAD ? DEPTH : t.height()) >> GATHERS_ROWS;
  return {GATHERS_ROWS * rank * count, count};
}
DEVICE u32 offset_of(Window own) { return GATHERS_ROWS * PANELS * PANEL_BYTES + own.first * 128; }

// Where a row starts in the source, in bytes.
DEVICE u32 look_up(const Gathered& operand, u32 row, u32 end) {
  return row < end ? u32(__ldg(advanced(operand.index, row))) * operand.pitch : NO_ROW;
}
DEVICE u32 crew() { return threadIdx.x % 128 / 8; }
DEVICE u32 member() { return threadIdx.x % 8; }
// The thread's 16 bytes of its crew's line number `line`, swizzled.
DEVICE u32 own_chunk(u32 line) { return line * CREWS * 128 + ((crew() * 128 + (member() ^ crew() % 8) * 16) ^ (line * CREWS % 8 * 16)); }

{{#if (eq wgrad true)}}
// The lines run along the products, and past the group's end lie zeros. Each member of a crew looks up those of one
// step in eight, and tells the others.
DEVICE void gather_tile(const Gathered& operand, const Problem& p, const Ticket& t, u32 rank) {
  const Window own = own_lines(t, rank);
  const u32 col = (GATHERS_ROWS ? t.tile.row : t.part(rank, 0).col) + 8 * member(), end = GATHERS_ROWS ? t.tile.row + t.tile.rows : p.cols;
  u32 known[LINES];
  for_stages(p, t, [&](u32 step, u32 stage, u32 head) {
    u32 starts[LINES];
#pragma unroll
    for (u32 line = 0; line < LINES; ++line)
      if (step % 8 == 0) known[line] = look_up(operand, t.start + (step + member()) * DEPTH + own.first + line * CREWS + crew(), t.start + t.size);
#pragma unroll
    for (u32 line = 0; line < LINES; ++line) starts[line] = __shfl_sync(ALL_LANES, known[line], step % 8, 8) + 2 * col;
    wait(SHARED.vacant[stage % STAGES], stage / STAGES);
#pragma unroll
    for (u32 line = 0; line < LINES; ++line) {
      const bool exists = (line + 1) * CREWS <= own.count || line * CREWS + crew() < own.count;
#pragma unroll
      for (u32 atom = 0; atom < ATOMS; ++atom)
        copy_or_clear(exists && col + atom * ATOM < end, address(SHARED.ring + head + offset_of(own)) + atom * ATOM_BYTES + own_chunk(line),
                      operand.data + starts[line] + atom * 128, starts[line] >= NO_ROW);
    }
    arrive_once_copied((GATHERS_ROWS ? SHARED.gathered : SHARED.full)[stage % STAGES]);
  });
}
{{else}}
// The lines are the tile's rows, the same in every step. Past the last column lie zeros.
DEVICE void gather_tile(const Gathered& operand, const Problem& p, const Ticket& t, u32 rank) {
  const Window own = own_lines(t, rank);
  const u32 end = t.tile.row + min(t.tile.rows, own.first + own.count), chunks = p.k / 8;
  u32 next[LINES];
#pragma unroll
  for (u32 line = 0; line < LINES; ++line) next[line] = look_up(operand, t.tile.row + own.first + line * CREWS + crew(), end) + 16 * member();
  for_stages(p, t, [&](u32 step, u32 stage, u32 head) {
    wait(SHARED.vacant[stage % STAGES], stage / STAGES);
#pragma unroll
    for (u32 line = 0; line < LINES; ++line) {
      copy_or_clear(next[line] < NO_ROW, address(SHARED.ring + head + offset_of(own)) + own_chunk(line), operand.data + next[line],
                    member() >= chunks - 8 * step);
      next[line] += 128;
    }
    arrive_once_copied(SHARED.gathered[stage % STAGES]);
  });
}
{{/if}}

DEVICE void gather(const Gathered& operand, const Problem& p, u32 rank) {
  for (u32 turn = 0;; ++turn) {
    const Ticket t = take(turn);
    if (!t.tile.rows) return;
    gather_tile(operand, p, t, rank);
  }
}

DEVICE void relay(const Problem& p, u32 rank) {
  for (u32 turn = 0;; ++turn) {
    const Ticket t = take(turn);
    if (!t.tile.rows) return;
    const Window own = own_lines(t, rank);
    for_stages(p, t, [&](u32, u32 stage, u32 head) {
      wait(SHARED.gathered[stage % STAGES], stage / STAGES);
      __syncwarp();  // no lane may still be waiting for this round when the next one ends
      if (!elect()) return;
      show_to_copy_engine();
#pragma unroll
      for (u32 atom = 0; atom < ATOMS; ++atom)
        if (atom == 0 || atom * ATOM < t.height())
          copy_to_block(rank ^ 1, SHARED.ring + head + offset_of(own) + atom * ATOM_BYTES, own.count * 128, SHARED.full[stage % STAGES]);
      arrive(SHARED.full[stage % STAGES]);
    });
  }
}
