// ---- What the roles of a block share ----

constexpr u32 STAGES = {{stages}};    // the most that the ring holds at once
constexpr u32 RING_BYTES = {{ring_bytes}};
constexpr u32 TICKETS = {{tickets}};  // more than the scheduler can run ahead, so none is overwritten unread
constexpr bool UPRIGHT = {{upright}};  // the rows lie on M after all
constexpr u32 KEPT_STAGES = UPRIGHT ? 3 : 1;  // the fewest that a tile has
constexpr u32 TURNS = 2 / PANELS;  // a consumer takes one ticket in so many: with two panels, both work on every tile

// A stage is only as long as its tile needs, so short tiles get a deeper pipeline. One that would cross the ring's end
// starts at 0 instead; all roles follow that rule. Transposed rows come in blocks of 64, and an
// upright product's stages are all alike.
DEVICE constexpr u32 row_bytes(u32 height) { return (ROWS_TRANSPOSED ? ceil_div(height, 64) * 64 : height) * 128; }
DEVICE constexpr u32 stage_bytes(u32 height) { return PANELS * PANEL_BYTES + row_bytes(UPRIGHT ? 128 : height) + TABLE_BYTES; }

struct alignas(16) Ticket {
  Tile tile;         // with no rows, no work is left
  u32 start, size;   // of the group
  u32 stage, head;   // the number of the tile's first stage, and its place in the ring

  DEVICE u32 height() const { return ceil_div(tile.rows, STEP) * STEP; }
  DEVICE u32 depth(const Problem& p) const { return WGRAD ? size : p.k; }
  // Past the depth lie zeros.
  DEVICE u32 steps(const Problem& p) const { return max(ceil_div(depth(p), DEPTH), KEPT_STAGES); }
  // The share of one panel of one block. It may lie wholly past the last column.
  DEVICE Tile part(u32 rank, u32 panel) const {
    return {tile.group, tile.col + (rank * PANELS + panel) * TILE_COLS, tile.row, tile.rows};
  }
};

// Calls `work(step, stage, head)` for each of a tile's stages.
template <class Work>
DEVICE void for_stages(const Problem& p, const Ticket& t, Work work) {
  const u32 bytes = stage_bytes(t.height()), steps = t.steps(p);
#pragma unroll 1
  for (u32 step = 0, head = t.head; step < steps; ++step, head += bytes) {
    if (head + bytes > RING_BYTES) head = 0;
    work(step, t.stage + step, head);
  }
}

// How many of a panel's two halves have any columns. The rest is neither loaded nor multiplied: the copy engine takes
// longer to make up zeros than to read numbers.
DEVICE u32 halves_at(const Problem& p, u32 col) { return col >= p.cols ? 0 : PRODUCT_HALVES == 1 && p.cols - col <= 64 ? 1 : 2; }

// A part without columns has no epilogue but for one row, which keeps its consumer and its ferry in step.
// Consumers that share their product or their trays must both do it all.
DEVICE Tile trimmed(const Problem& p, const Tile& part) {
  return {part.group, part.col, part.row, part.col < p.cols || {{in_step}} ? part.rows : 1};
}

struct Shared {
  char ring[RING_BYTES];
  Staging staging[2];
{{#if (eq widens true)}}
  Wideners::Queue queue;
{{/if}}
  Ticket tickets[TICKETS];
  Barrier full[STAGES], empty[STAGES], posted[TICKETS], wanted;
{{#if (eq gathers true)}}
  Barrier vacant[STAGES], gathered[STAGES];
{{else if (eq widens true)}}
  Barrier vacant[STAGES];
{{/if}}
  Dock docks[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) Shared dynamic_shared[];
#define SHARED dynamic_shared[0]

DEVICE u32 address_at(u32 rank, const void* shared) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address(shared)), "r"(rank));
  return mapped;
}
DEVICE void arrive_at(u32 rank, Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_at(rank, &barrier)) : "memory");
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait;" ::: "memory"); }

// Sends a ticket to every block of the cluster, a block a lane. `st.async` is only for clusters of two or more.
DEVICE void post(const Problem& p, u32 turn, const Ticket& t) {
  const u32 rank = lane_id();
  if (rank >= p.cluster) return;
  if (p.cluster == 1) SHARED.tickets[turn % TICKETS] = t, arrive(SHARED.posted[turn % TICKETS]);
  else
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 32;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%1], {%2,%3,%4,%5}, [%0];"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%1 + 16], {%6,%7,%8,%9}, [%0];"
                 ::"r"(address_at(rank, SHARED.posted + turn % TICKETS)), "r"(address_at(rank, SHARED.tickets + turn % TICKETS)),
                   "r"(t.tile.group), "r"(t.tile.col), "r"(t.tile.row), "r"(t.tile.rows),
                   "r"(t.start), "r"(t.size), "r"(t.stage), "r"(t.head) : "memory");
}
DEVICE Ticket take(u32 turn) {
  wait(SHARED.posted[turn % TICKETS], turn / TICKETS);
  Ticket t = SHARED.tickets[turn % TICKETS];
  return { {uniform(t.tile.group), uniform(t.tile.col), uniform(t.tile.row), uniform(t.tile.rows)},
           WGRAD ? uniform(t.start) : 0, uniform(t.size), uniform(t.stage), uniform(t.head)};
}
