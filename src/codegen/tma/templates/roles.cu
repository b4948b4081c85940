// ---- The roles ----

constexpr u32 CLAIM_AHEAD = 6;  // the next tile is claimed this many stages before it is needed
// Two stages that are loaded together read 256 neighbouring bytes of each weight row, which memory serves faster.
constexpr bool LOADS_IN_PAIRS = SMALL_BATCH && STAGES >= 6;

DEVICE void schedule(const Arguments& arguments, const Problem& p) {
  const u32 clusters = gridDim.x >> (p.cluster - 1);
  TileScheduler scheduler(p, clusters);
  cluster_wait();  // every block's barriers exist
  u32 number = 0, stage = 0, offset = 0;
  for (u32 index = blockIdx.x >> (p.cluster - 1); index < scheduler.total; ++number) {
    WorkTileInfo info = scheduler.get_work(p, index);
    WorkTile work{info.tile, info.start, info.size, stage, offset};
    publish_work(p, number, work);
    if (TRACED && lane_id() == 0) arguments.trace[index] = info.tile;
    stage += work.k_tiles(p);
#pragma unroll 1
    for (u32 k_tile = 0, bytes = stage_bytes(work.height()); k_tile < work.k_tiles(p); ++k_tile, offset += bytes)
      if (offset + bytes > PIPELINE_BYTES) offset = 0;
    mbarrier_wait(SHARED.barriers.work_wanted, number);
    index = claim_next_index(p, index, scheduler.total, clusters);
  }
  // Empty tiles end the other roles. Only those that they wait for are sent, as a block must not exit with one in flight.
  for (u32 last = number; last < number + WORK_STRIDE; ++last) publish_work(p, last, {});
}

DEVICE void produce(const Operands& operands, const Problem& p, u32 rank) {
  u32 stage = 0, retired = 0, room = PIPELINE_BYTES, offset = 0;
  u64 held = 0;  // the KiB that each stage in flight will give back: a byte each, the newest lowest
  for (u32 number = 0;; ++number) {
    const WorkTile work = fetch_work(number);
    if (!work.tile.rows) break;
    const u32 bytes = stage_bytes(work.height()), k_tiles = work.k_tiles(p);
    const TmaProducer tma(operands, p, work, rank);
    const Mainloop::ScaleProducer scales(operands, p, work, rank);
#pragma unroll 1
    for (u32 k_tile = 0; k_tile < k_tiles; ++k_tile, ++stage, offset += bytes) {
      if (k_tile == max(k_tiles, CLAIM_AHEAD) - CLAIM_AHEAD && rank == 0 && elect_one()) mbarrier_arrive(SHARED.barriers.work_wanted);
      u32 need = bytes;
      if (offset + bytes > PIPELINE_BYTES) need += PIPELINE_BYTES - offset, offset = 0;
      for (const u32 slots = LOADS_IN_PAIRS && k_tile % 2 == 0 ? 2 : 1; room < need || stage - retired + slots > STAGES; ++retired) {
        room += (u32(held >> 8 * (stage - retired - 1)) & 255) << 10;
        mbarrier_wait(SHARED.barriers.empty[retired % STAGES], retired / STAGES);
      }
      room -= need, held = held << 8 | need >> 10;
      tma.load(k_tile, stage, offset);
      scales.load(p, work, k_tile, stage, SHARED.pipeline + offset + bytes);
    }
  }
  griddep_launch();
  // The block must not exit while the other still signals its barriers or copies from its stages.
#pragma unroll 1
  for (; retired < stage; ++retired) mbarrier_wait(SHARED.barriers.empty[retired % STAGES], retired / STAGES);
}

{{> consumer}}

DEVICE void epilogue_io(const Arguments& arguments, const Problem& p, u32 rank, u32 consumer) {
  EpiloguePipeline pipeline{SHARED.epilogue_barriers[consumer], SHARED.epilogue_stages[consumer]};
  for (u32 number = consumer % WORK_STRIDE;; number += WORK_STRIDE) {
    const WorkTile work = fetch_work(number);
    if (!work.tile.rows) return;
    const Tile tile = trimmed(p, work.share_of(rank, consumer));
    if (!ROWS_ON_M || tile.rows) pipeline.load_and_store(arguments, p, tile);
  }
}

// Warps 0 to 7 are the consumers, 8 the producer, 9 the scheduler, and 10 and 11 do the epilogue's I/O.
// After setmaxnreg, the warpgroups together may have no more registers than they were launched with, or the kernel hangs.
extern "C" __global__ __launch_bounds__({{threads}}, 1)
void {{entry}}(const __grid_constant__ Arguments arguments, const __grid_constant__ Problem p,
    const __grid_constant__ Operands operands) {
  const u32 thread = threadIdx.x, warp = uniform(thread / 32), rank = blockIdx.x & (p.cluster - 1);
  if (thread < STAGES) {
    mbarrier_init(SHARED.barriers.full[thread], Policy::FULL_ARRIVALS);
    mbarrier_init(SHARED.barriers.empty[thread], RELEASING_WARPS * CONSUMERS_PER_TILE * p.cluster);
  }
  SHARED.barriers.init_extra(thread);
  if (thread < WORK_QUEUE) mbarrier_init(SHARED.barriers.work_ready[thread], 1);
  if (thread == 0) mbarrier_init(SHARED.barriers.work_wanted, 1);
  if (warp == 1 && lane_id() < 2) SHARED.epilogue_barriers[lane_id()].init();
  fence_barrier_init();
  cluster_arrive();
{{#if (eq small_batch true)}}
  if (warp == 2) prefetch_weights(operands.prefetch, p);
  if (warp == 3 && elect_one()) {
    if (!DEQUANTIZES_A) prefetch_map(operands.a[0]);
    if (!DEQUANTIZES_B && !GATHERS_B) prefetch_map(operands.b[0]);
{{#each aux_tensors}}
    prefetch_map(arguments.{{name}}_map);
{{/each}}
  }
  griddep_wait();
  griddep_launch();
{{else}}
  griddep_wait();
{{/if}}
  TileTimer::start(arguments);
  prepare_consumers(warp);
  const bool schedules = warp == 9 && rank == 0;
  if (!schedules) cluster_wait();  // the scheduler counts its tiles first
  if (warp < 8) {
    setmaxnreg_inc<{{registers.consumer}}>();
    consume(arguments, operands, p, rank, warp / 4, warp % 4);
  } else if (Policy::HAS_EXTRA_WARPGROUP && warp >= FIRST_EXTRA_WARP) {
    setmaxnreg_dec<{{registers.extra}}>();
    Mainloop::extra_warpgroup(operands, p, rank, warp);
  } else {
    setmaxnreg_dec<{{registers.producer}}>();
    if (warp == 8) produce(operands, p, rank);
    if (schedules) schedule(arguments, p);
    if (warp >= 10) epilogue_io(arguments, p, rank, warp - 10);
  }
}
