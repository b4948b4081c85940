// ---- The roles ----

constexpr u32 LEAD = 6;  // the next tile is drawn this many stages before it is needed

// Who arrives at a full stage: the producer, and then the relay, each gatherer, each widening warp or each lane with scales.
constexpr u32 FILLERS = 1 + GATHERS_ROWS + GATHERS_PANELS * GATHERERS + 4 * (WIDENS_PANELS || WIDENS_ROWS) + 32 * (TABLE_BYTES > 0);

DEVICE void schedule(const Arguments& arguments, const Problem& p) {
  const u32 clusters = gridDim.x >> (p.cluster - 1);
  Walk walk(p, clusters);
  cluster_wait();  // every block's barriers exist
  u32 turn = 0, stage = 0, head = 0;
  for (u32 index = blockIdx.x >> (p.cluster - 1); index < walk.total; ++turn) {
    Job job = walk.job(p, index);
    Ticket t{job.tile, job.start, job.size, stage, head};
    post(p, turn, t);
    if (TRACED && lane_id() == 0) arguments.trace[index] = job.tile;
    stage += t.steps(p);
#pragma unroll 1
    for (u32 step = 0, bytes = stage_bytes(t.height()); step < t.steps(p); ++step, head += bytes)
      if (head + bytes > RING_BYTES) head = 0;
    wait(SHARED.wanted, turn);
    index = next_index(p, index, walk.total, clusters);
  }
  // Only as many as are awaited: a block must not exit with a ticket on its way.
  for (u32 last = turn; last < turn + TURNS; ++last) post(p, last, {});
}

DEVICE void produce(const Operands& operands, const Problem& p, u32 rank) {
  u32 stage = 0, retired = 0, room = RING_BYTES, head = 0;
  u64 held = 0;  // the KiB that each stage in flight will give back: a byte each, the newest lowest
  for (u32 turn = 0;; ++turn) {
    const Ticket t = take(turn);
    if (!t.tile.rows) return admit_next_kernel();
    const u32 bytes = stage_bytes(t.height()), steps = t.steps(p);
    const bool whole = is_whole(p, t, rank);
{{#if (eq promotes true)}}
    const Tables tables(operands.quantized, p, t.part(rank, 0), t.start);
{{/if}}
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ++stage, head += bytes) {
      if (step == max(steps, LEAD) - LEAD && rank == 0 && elect()) arrive(SHARED.wanted);
      u32 need = bytes;
      if (head + bytes > RING_BYTES) need += RING_BYTES - head, head = 0;
      for (; room < need || stage - retired == STAGES; ++retired) {
        room += (u32(held >> 8 * (stage - retired - 1)) & 255) << 10;
        wait(SHARED.empty[retired % STAGES], retired / STAGES);
      }
      room -= need, held = held << 8 | need >> 10;
      if (elect()) {
{{#if (or gathers widens)}}
        arrive(SHARED.vacant[stage % STAGES]);
{{/if}}
        const Loader loader{operands, p, t, rank, step * DEPTH, SHARED.full[stage % STAGES]};
        if (whole) loader.load<true>(address(SHARED.ring + head));
        else loader.load<false>(address(SHARED.ring + head));
      }
{{#if (eq promotes true)}}
      tables.fill(address(SHARED.ring + head + bytes - TABLE_BYTES), min(step, (max(t.depth(p), 1) - 1) / DEPTH));
      arrive_once_copied(SHARED.full[stage % STAGES]);
{{/if}}
    }
  }
}

DEVICE void consume(const Arguments& arguments, const Operands& operands, const Problem& p, u32 rank, u32 consumer, u32 warp) {
  Berth berth{SHARED.docks[consumer], SHARED.staging[consumer]};
  if (consumer == 1) give_turn(0);
  if (!WGRAD && consumer == 1) Epilogue::clear_tail(arguments, p, blockIdx.x * 128 + threadIdx.x % 128, gridDim.x * 128);
  for (u32 turn = consumer % TURNS;; turn += TURNS) {
    const Ticket t = take(turn);
    if (!t.tile.rows) return;
    const Tile part = t.part(rank, consumer % PANELS);
    const Stopwatch watch(arguments, part, t.depth(p));
{{#if (eq upright true)}}
    const Product product{p, t, 4 * consumer + warp};
    watch.mark(arguments, BEGAN);
    product.multiply();
    watch.mark(arguments, MULTIPLIED);
    finish(arguments, p, part, berth, warp, [&](Fragment& to, u32 index) { product.pick_fragment(to, index); });
    product.close();
{{else}}
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
    Accumulators acc = {};  // these versions of ptxas serialise every wgmma whose accumulators start undefined
#else
    Accumulators acc;
#endif
    await_turn(consumer);
    watch.mark(arguments, BEGAN);
{{#if (eq unpacks true)}}
    multiply(acc, operands.quantized[0].scales, p, t, part, consumer, warp);
{{else}}
    multiply(acc, p, t, consumer, halves_at(p, part.col));
{{/if}}
{{#if (eq narrow true)}}
    apply_tensor_scales(acc, operands.quantized, part.group);
{{/if}}
    watch.mark(arguments, MULTIPLIED);
    finish(arguments, p, trimmed(p, part), berth, warp, [&](Fragment& to, u32 index) { pick_fragment(to, acc, index); });
{{/if}}
    watch.mark(arguments, FINISHED);
  }
}

DEVICE void ferry(const Arguments& arguments, const Problem& p, u32 rank, u32 consumer) {
  Berth berth{SHARED.docks[consumer], SHARED.staging[consumer]};
  for (u32 turn = consumer % TURNS;; turn += TURNS) {
    const Ticket t = take(turn);
    if (!t.tile.rows) return;
    berth.carry(arguments, p, trimmed(p, t.part(rank, consumer % PANELS)));
  }
}

// With setmaxnreg, the warpgroups may take no more registers than they were launched with, or the kernel hangs.
extern "C" __global__ __launch_bounds__({{threads}}, 1)
void {{entry}}(const __grid_constant__ Arguments arguments, const __grid_constant__ Problem p,
    const __grid_constant__ Operands operands) {
  const u32 thread = threadIdx.x, warp = uniform(thread / 32), rank = blockIdx.x & (p.cluster - 1);
  if (thread < STAGES) init(SHARED.full[thread], FILLERS), init(SHARED.empty[thread], 4 * PANELS * p.cluster);
{{#if (eq gathers true)}}
  if (thread < STAGES) init(SHARED.vacant[thread], 1), init(SHARED.gathered[thread], GATHERERS);
{{else if (eq widens true)}}
  if (thread < STAGES) init(SHARED.vacant[thread], 1);
{{/if}}
  if (thread < TICKETS) init(SHARED.posted[thread], 1);
  if (thread == 0) init(SHARED.wanted, 1);
  if (warp == 1 && lane_id() < 2) SHARED.docks[lane_id()].open();
  publish_barriers();
  cluster_arrive();
  await_earlier_kernel();
  Stopwatch::start(arguments);
  const bool schedules = warp == 9 && rank == 0;
  if (!schedules) cluster_wait();  // the scheduler counts its tiles first
  if (warp < 8) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 {{registers.consumer}};");
    consume(arguments, operands, p, rank, warp / 4, warp % 4);
{{#if (eq gathers true)}}
  } else if (warp >= 12) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 {{registers.filler}};");
    if (warp < 12 + GATHERERS / 32) gather(operands.gathered, p, rank);
    else relay(p, rank);
{{else if (eq widens true)}}
  } else if (warp >= 12) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 {{registers.filler}};");
    widen(operands, p, rank);
{{/if}}
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 {{registers.helper}};");
    if (warp == 8) produce(operands, p, rank);
    if (schedules) schedule(arguments, p);
    if (warp >= 10) ferry(arguments, p, rank, warp - 10);
  }
  __syncwarp();
  cluster_sync();  // another block may still signal this one's barriers
}
