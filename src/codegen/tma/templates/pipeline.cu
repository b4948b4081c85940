// ---- The mainloop pipeline and the queue of work tiles, which the roles of a block share ----
//
// The pipeline is a circular buffer. A stage is only as long as its tile needs, so short tiles get more stages in flight.
// A stage that would cross the buffer's end starts at offset 0 instead, and every role follows that rule by itself.
// Stages are numbered from the kernel's start, which gives each its barriers and their phase.

// Either the consumers take alternate tiles (ping-pong), or each takes a share of every tile's columns or rows.
constexpr u32 CONSUMERS_PER_TILE = ROWS_ON_M ? 2 : WG_TILES, WORK_STRIDE = 2 / CONSUMERS_PER_TILE;

DEVICE constexpr u32 b_bytes(u32 height) { return (B_MN_MAJOR ? ceil_div(height, 64) * 64 : height) * 128; }
DEVICE constexpr u32 stage_bytes(u32 height) { return WG_TILES * A_BYTES + b_bytes(height) + SCALE_BYTES; }
static_assert(stage_bytes(MAX_ROWS) == {{stage_bytes}});

struct alignas(16) WorkTile {
  Tile tile;          // the whole cluster's; without rows, no work is left
  u32 start, size;    // of the group
  u32 stage, offset;  // of the tile's first stage: its number, and where the stage before it ends

  DEVICE u32 height() const { return ceil_div(tile.rows, HEIGHT_STEP) * HEIGHT_STEP; }
  DEVICE u32 k(const Problem& p) const { return WGRAD ? size : p.k; }
  DEVICE u32 operand_k_tiles(const Problem& p) const { return max(ceil_div(k(p), BLOCK_K), 1); }
  DEVICE u32 k_tiles(const Problem& p) const { return operand_k_tiles(p) + (EXTENDS_K ? ceil_div(p.ranks, BLOCK_K) : 0); }
  // One warpgroup tile of one block. It may lie wholly past the last column.
  DEVICE Tile wg_tile(u32 rank, u32 wg_index) const {
    return {tile.group, tile.col + (rank * WG_TILES + wg_index) * WG_TILE_COLS, tile.row, tile.rows};
  }
  // With the rows on M, the first consumer takes half of them, rounded up to the MMA's 64, and the second any that are left.
  DEVICE Tile share_of(u32 rank, u32 consumer) const {
    const Tile whole = wg_tile(rank, consumer % WG_TILES);
    const u32 first = min(ceil_div(tile.rows, 128) * 64, tile.rows);
    return ROWS_ON_M ? Tile{whole.group, whole.col, tile.row + consumer * first, consumer ? tile.rows - first : first} : whole;
  }
};

// Calls `visit(k_tile, stage, offset)` for each of a tile's stages.
template <class Visit>
DEVICE void for_stages(const Problem& p, const WorkTile& work, Visit visit) {
  const u32 bytes = stage_bytes(work.height()), k_tiles = work.k_tiles(p);
#pragma unroll 1
  for (u32 k_tile = 0, offset = work.offset; k_tile < k_tiles; ++k_tile, offset += bytes) {
    if (offset + bytes > PIPELINE_BYTES) offset = 0;
    visit(k_tile, work.stage + k_tile, offset);
  }
}

// How many of a warpgroup tile's two halves have any columns. The rest is neither loaded nor multiplied, as TMA takes
// longer to fill in zeros than to read values.
DEVICE u32 halves_at(const Problem& p, u32 col) { return col >= p.cols ? 0 : PRODUCT_HALVES == 1 && p.cols - col <= 64 ? 1 : 2; }

// A warpgroup tile without columns runs the epilogue of just one row, which keeps the consumer and its I/O warp in step.
// Warpgroups that share a quantised output's scales wait for each other, so both must run all of it.
DEVICE Tile trimmed(const Problem& p, const Tile& tile) {
  return {tile.group, tile.col, tile.row, tile.col < p.cols || ROWS_ON_M || {{consumers_meet}} ? tile.rows : 1};
}

{{> shared_memory}}

DEVICE Barrier& full_barrier(u32 stage) { return SHARED.barriers.full[stage % STAGES]; }
DEVICE void wait_full(u32 stage) { mbarrier_wait(full_barrier(stage), stage / STAGES); }

// In ping-pong these named barriers order the consumers, so that one multiplies while the other runs its epilogue.
DEVICE void order_wait(u32 consumer) {
  if (WORK_STRIDE > 1) named_barrier_sync(1 + consumer, 256);
}
DEVICE void order_arrive(u32 consumer) {
  if (WORK_STRIDE > 1) named_barrier_arrive(1 + consumer, 256);
}

// Sends the cluster's work tile number `number` to each of its blocks, a block a lane. `st.async` needs two or more.
DEVICE void publish_work(const Problem& p, u32 number, const WorkTile& work) {
  const u32 rank = lane_id();
  if (rank >= p.cluster) return;
  if (p.cluster == 1) SHARED.work[number % WORK_QUEUE] = work, mbarrier_arrive(SHARED.barriers.work_ready[number % WORK_QUEUE]);
  else
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 32;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%1], {%2,%3,%4,%5}, [%0];"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%1 + 16], {%6,%7,%8,%9}, [%0];"
                 ::"r"(map_to_rank(rank, SHARED.barriers.work_ready + number % WORK_QUEUE)),
                   "r"(map_to_rank(rank, SHARED.work + number % WORK_QUEUE)),
                   "r"(work.tile.group), "r"(work.tile.col), "r"(work.tile.row), "r"(work.tile.rows),
                   "r"(work.start), "r"(work.size), "r"(work.stage), "r"(work.offset) : "memory");
}
DEVICE WorkTile fetch_work(u32 number) {
  mbarrier_wait(SHARED.barriers.work_ready[number % WORK_QUEUE], number / WORK_QUEUE);
  WorkTile work = SHARED.work[number % WORK_QUEUE];
  return { {uniform(work.tile.group), uniform(work.tile.col), uniform(work.tile.row), uniform(work.tile.rows)},
           WGRAD ? uniform(work.start) : 0, uniform(work.size), uniform(work.stage), uniform(work.offset)};
}

{{> loader}}

{{> mainloop_base}}
