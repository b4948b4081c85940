// ---- The kernel: every warp loads, multiplies and finishes. Two also do a little more. ----

struct Shared {
  union {
    char ring[STAGES * STAGE_BYTES];
    Staging staging[PANELS];  // once the product is done
  };
{{#if (eq widens true)}}
  Wideners::Queue queue;
{{/if}}
  Hoisted hoisted[PANELS];
  Walk walks[32];  // the scheduling warp's state, a lane each, kept out of everyone's registers
  Job jobs[2];     // the current one and the next
  u32 index;       // of the newest job, in the walk
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) Shared dynamic_shared[];
#define SHARED dynamic_shared[0]

// One warp finds the job with this index. With no rows, no work is left.
DEVICE void post(const Arguments& arguments, const Problem& p, u32 index, Job& to) {
  Walk& walk = SHARED.walks[lane_id()];
  const Job job = index < walk.total ? walk.job(p, index) : Job{};
  __syncwarp();  // every lane has read the last index
  if (lane_id() != 0) return;
  to = job, SHARED.index = index;
  if (TRACED && job.tile.rows) arguments.trace[index] = job.tile;
}

extern "C" __global__ __launch_bounds__(128 * PANELS, 2 / PANELS)
void {{entry}}(const __grid_constant__ Arguments arguments, const __grid_constant__ Problem p,
    const __grid_constant__ Operands operands) {
  const u32 warp = uniform(threadIdx.x / 32);
  Stopwatch::start(arguments);
  if (warp == 0) SHARED.walks[lane_id()] = Walk(p, gridDim.x), post(arguments, p, blockIdx.x, SHARED.jobs[0]);
  if (!WGRAD) Epilogue::clear_tail(arguments, p, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
  for (u32 turn = 0;; turn ^= 1) {
    __syncthreads();
    const Job& job = SHARED.jobs[turn];  // read where it is needed, so that it holds no registers in between
    if (!uniform(job.tile.rows)) return;
    const Stopwatch watch(arguments, own_part(job.tile), depth_of(p, job));
    Accumulators acc;
    watch.mark(arguments, BEGAN);
    multiply(acc, operands, p, job, address(SHARED.ring), {{#if (eq widens true)}}SHARED.queue, {{/if}}warp % 4, [&] {
      if (warp == 0) post(arguments, p, next_index(p, SHARED.index, SHARED.walks[0].total, gridDim.x), SHARED.jobs[turn ^ 1]);
      if (HOISTS && warp % 4 == 1) hoist(arguments, p, own_part(job.tile), SHARED.hoisted[own_panel()]);
    });
{{#if (eq widens true)}}
    apply_tensor_scales(acc, operands.quantized, job.tile.group);
{{/if}}
    __syncthreads();
    watch.mark(arguments, MULTIPLIED);
    const Tile tile = own_part(job.tile);
    Berth berth{arguments, p, tile, SHARED.hoisted[own_panel()], SHARED.staging[own_panel()]};
    finish(arguments, p, tile, berth, warp % 4, [&](Fragment& to, u32 index) { pick_fragment(to, acc, index); });
    watch.mark(arguments, FINISHED);
  }
}
