constexpr u32 GATHER_THREADS = GATHERS_B ? 96 : 128;  // with B, the extra warpgroup's last warp forwards

struct Gathered {
{{fields.Gathered}}
};

struct Policy : DefaultPolicy {
  struct Barriers : ExtraWarpgroupBarriers {
    Barrier gathered[STAGES];  // this block's half of B has arrived

    DEVICE void init_extra(u32 thread) {
      if (thread < STAGES) mbarrier_init(vacant[thread], 1), mbarrier_init(gathered[thread], GATHER_THREADS);
    }
  };
  static constexpr bool HAS_EXTRA_WARPGROUP = true;
  static constexpr u32 FULL_ARRIVALS = 1 + (GATHERS_B ? 1 : GATHER_THREADS);  // and the forwarding warp, or each gathering thread
};

{{> pipeline}}

{{> wgmma_16bit}}

// ---- The gathering mainloop: 16-bit, where row r of one operand is row `index[r]` of its source ----
//
// TMA takes no list of rows, so an extra warpgroup copies them with cp.async, eight threads to a line of 128 bytes. The two
// blocks of a cluster share B: each gathers half of its lines, and one warp forwards those to the other block.

constexpr u32 LINES_PER_PASS = GATHER_THREADS / 8, NO_ROW = 1u << 31;
constexpr u32 PASSES = ceil_div((WGRAD ? BLOCK_K : MAX_ROWS) >> GATHERS_B, LINES_PER_PASS);  // over one stage
constexpr u32 ATOMS = !WGRAD ? 1 : GATHERS_B ? ceil_div(MAX_ROWS, ATOM) : 2 * WG_TILES;

DEVICE void cp_async_if(bool wanted, u32 to, const char* from, bool zeros) {
  asm volatile("{ .reg .pred p, q; setp.ne.u32 p, %2, 0; setp.ne.u32 q, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, q; }"
               ::"r"(to), "l"(from), "r"(u32(wanted)), "r"(u32(zeros)) : "memory");
}
DEVICE void copy_to_rank(u32 rank, const char* shared, u32 bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(map_to_rank(rank, shared)), "r"(smem_address(shared)), "r"(bytes), "r"(map_to_rank(rank, &barrier)) : "memory");
}

// The lines of a stage that one block gathers, and where they start in it.
DEVICE Range own_lines(const WorkTile& work, u32 rank) {
  const u32 count = (WGRAD ? BLOCK_K : work.height()) >> GATHERS_B;
  return {GATHERS_B * rank * count, count};
}
DEVICE u32 offset_in_stage(Range own) { return GATHERS_B * WG_TILES * A_BYTES + own.first * 128; }

// A row's number in the source. Callers start all of their loads before they use one, or each would wait for the last.
DEVICE u32 look_up(const Gathered& operand, u32 row, u32 end) { return row < end ? __ldg(ptr_add(operand.index, row)) : NO_ROW; }
DEVICE u32 line_in_pass() { return threadIdx.x % 128 / 8; }
DEVICE u32 chunk_in_line() { return threadIdx.x % 8; }
// The offset of the 16 bytes that the thread copies in this pass, swizzled.
DEVICE u32 own_chunk(u32 pass) {
  return pass * LINES_PER_PASS * 128 + ((line_in_pass() * 128 + (chunk_in_line() ^ line_in_pass() % 8) * 16) ^ (pass * LINES_PER_PASS % 8 * 16));
}

{{#if (eq wgrad true)}}
// The gathered rows are K here, and past the group's end lie zeros. Each of a line's eight threads looks up the indices of
// one k-tile in eight, and shuffles them to the others.
DEVICE void gather_tile(const Gathered& operand, const Problem& p, const WorkTile& work, u32 rank) {
  const Range own = own_lines(work, rank);
  const u32 col = (GATHERS_B ? work.tile.row : work.wg_tile(rank, 0).col) + 8 * chunk_in_line();
  const u32 end = GATHERS_B ? work.tile.row + work.tile.rows : p.cols;
  u32 looked_up[PASSES];
  for_stages(p, work, [&](u32 k_tile, u32 stage, u32 offset) {
    if (k_tile % 8 == 0)
#pragma unroll
      for (u32 pass = 0; pass < PASSES; ++pass)
        looked_up[pass] = look_up(operand, work.start + (k_tile + chunk_in_line()) * BLOCK_K + own.first + pass * LINES_PER_PASS + line_in_pass(), work.start + work.size);
    SHARED.barriers.wait_vacant(stage);
#pragma unroll
    for (u32 pass = 0; pass < PASSES; ++pass) {
      const u32 row = __shfl_sync(ALL_LANES, looked_up[pass], k_tile % 8, 8);
      const bool exists = (pass + 1) * LINES_PER_PASS <= own.count || pass * LINES_PER_PASS + line_in_pass() < own.count;
#pragma unroll
      for (u32 atom = 0; atom < ATOMS; ++atom)
        cp_async_if(exists && col + atom * ATOM < end,
                    smem_address(SHARED.pipeline + offset + offset_in_stage(own)) + atom * ATOM_BYTES + own_chunk(pass),
                    operand.data + (row * operand.pitch + 2 * col) + atom * 128, row == NO_ROW);
    }
    cp_async_mbarrier_arrive((GATHERS_B ? SHARED.barriers.gathered : SHARED.barriers.full)[stage % STAGES]);
  });
}
{{else}}
// The lines are the tile's rows, the same in every k-tile. Past the end of K lie zeros.
DEVICE void gather_tile(const Gathered& operand, const Problem& p, const WorkTile& work, u32 rank) {
  const Range own = own_lines(work, rank);
  const u32 end = work.tile.row + min(work.tile.rows, own.first + own.count), chunks = p.k / 8;
  u32 next[PASSES];
#pragma unroll
  for (u32 pass = 0; pass < PASSES; ++pass) next[pass] = look_up(operand, work.tile.row + own.first + pass * LINES_PER_PASS + line_in_pass(), end);
#pragma unroll
  for (u32 pass = 0; pass < PASSES; ++pass) next[pass] = next[pass] * operand.pitch + 16 * chunk_in_line() | next[pass] & NO_ROW;  // in bytes
  for_stages(p, work, [&](u32 k_tile, u32 stage, u32 offset) {
    SHARED.barriers.wait_vacant(stage);
#pragma unroll
    for (u32 pass = 0; pass < PASSES; ++pass) {
      cp_async_if(next[pass] < NO_ROW, smem_address(SHARED.pipeline + offset + offset_in_stage(own)) + own_chunk(pass),
                  operand.data + next[pass], chunk_in_line() >= chunks - 8 * k_tile);
      next[pass] += 128;
    }
    cp_async_mbarrier_arrive(SHARED.barriers.gathered[stage % STAGES]);
  });
}
{{/if}}

DEVICE void gather(const Gathered& operand, const Problem& p, u32 rank) {
  for (u32 number = 0;; ++number) {
    const WorkTile work = fetch_work(number);
    if (!work.tile.rows) break;
    gather_tile(operand, p, work, rank);
  }
  cp_async_commit(), cp_async_wait<0>();  // a thread must outlive its copies
}

DEVICE void forward(const Problem& p, u32 rank) {
  for (u32 number = 0;; ++number) {
    const WorkTile work = fetch_work(number);
    if (!work.tile.rows) return;
    const Range own = own_lines(work, rank);
    for_stages(p, work, [&](u32, u32 stage, u32 offset) {
      mbarrier_wait(SHARED.barriers.gathered[stage % STAGES], stage / STAGES);
      __syncwarp();  // no lane may still be waiting for this phase when the next one ends
      if (!elect_one()) return;
      fence_proxy_async();
#pragma unroll
      for (u32 atom = 0; atom < ATOMS; ++atom)
        if (atom == 0 || atom * ATOM < work.height())
          copy_to_rank(rank ^ 1, SHARED.pipeline + offset + offset_in_stage(own) + atom * ATOM_BYTES, own.count * 128, full_barrier(stage));
      mbarrier_arrive(full_barrier(stage));
    });
  }
}

struct Mainloop : Mainloop16Bit {
  using Mainloop16Bit::Mainloop16Bit;

  static DEVICE void extra_warpgroup(const Operands& operands, const Problem& p, u32 rank, u32 warp) {
    if (warp < FIRST_EXTRA_WARP + GATHER_THREADS / 32) gather(operands.gathered, p, rank);
    else forward(p, rank);
  }
};
