// ---- What a mainloop's `Policy` says of the pipeline ----

constexpr u32 STAGES = {{stages}};  // the most that the pipeline holds at once
constexpr u32 PIPELINE_BYTES = {{pipeline_bytes}};
constexpr u32 WORK_QUEUE = {{work_queue}};  // more work tiles than the scheduler can run ahead, so none is overwritten unread
constexpr u32 RELEASING_WARPS = {{releasing_warps}};  // of a consumer, which arrive at a stage's `empty` barrier
constexpr u32 FIRST_EXTRA_WARP = 12;
constexpr bool GATHERS_A = {{gathers_a}}, GATHERS_B = {{gathers_b}};

struct PipelineBarriers {
  Barrier full[STAGES], empty[STAGES], work_ready[WORK_QUEUE], work_wanted;

  // For a mainloop that adds barriers: every thread calls the first, and the producer the second before it fills a stage.
  DEVICE void init_extra(u32) {}
  DEVICE void signal_vacant(u32) {}
};

// The producer alone tracks the pipeline's free space. It tells an extra warpgroup when that may write to a stage.
struct ExtraWarpgroupBarriers : PipelineBarriers {
  Barrier vacant[STAGES];

  DEVICE void init_extra(u32 thread) {
    if (thread < STAGES) mbarrier_init(vacant[thread], 1);
  }
  DEVICE void signal_vacant(u32 stage) { mbarrier_arrive(vacant[stage % STAGES]); }
  DEVICE void wait_vacant(u32 stage) { mbarrier_wait(vacant[stage % STAGES], stage / STAGES); }
};

struct DefaultPolicy {
  using Barriers = PipelineBarriers;
  static constexpr bool HAS_EXTRA_WARPGROUP = false;
  static constexpr u32 FULL_ARRIVALS = 1;         // at a stage's `full` barrier, counting the one for TMA
  static constexpr u32 A_VALUES_PER_ELEMENT = 1;  // of A's tensor map
};
