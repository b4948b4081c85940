// ---- The mainloop: one chain of accumulators, in ascending order ----

// wgmma's shape is part of the instruction, so there is one for each height. It adds to `d` only if `keep`.
template <u32 HEIGHT> DEVICE void wgmma(float* d, u64 a, u64 b, u32 keep);
#define EIGHT(n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3]), "+f"(d[n + 4]), "+f"(d[n + 5]), "+f"(d[n + 6]), "+f"(d[n + 7])
{{#each shapes}}
#define REGISTERS_{{height}} {{registers}}
{{/each}}
{{#each shapes}}
template <> DEVICE void wgmma<{{height}}>(float* d, u64 a, u64 b, u32 keep) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %{{keep}}, 0; wgmma.mma_async.sync.aligned.m64n{{height}}k16.f32.{{../dtype}}.{{../dtype}} {" REGISTERS_{{height}} "}, %{{a}}, %{{b}}, p, 1, 1, {{../transposes}}; }"
               : {{accumulators}} : "l"(a), "l"(b), "r"(keep));
}
{{/each}}
DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_wgmmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// How wgmma finds an operand in shared memory. Its fields count in 16 bytes.
template <bool TRANSPOSED>
struct Descriptor {
  static constexpr u64 ROW = TRANSPOSED ? ATOM * 2 : 128;    // bytes, and the width of the swizzle
  static constexpr u64 SLICE = (TRANSPOSED ? 16 * ROW : 32) / 16;  // from one 16 of the depth to the next
  static DEVICE u64 at(const char* shared) {
    constexpr u64 BETWEEN_ATOMS = TRANSPOSED ? ATOM_BYTES / 16 : 1, BETWEEN_EIGHT_ROWS = 8 * ROW / 16, SWIZZLE = 128 / ROW;
    return address(shared) % (1 << 18) / 16 | BETWEEN_ATOMS << 16 | BETWEEN_EIGHT_ROWS << 32 | SWIZZLE << 62;
  }
};

// Taking turns, a consumer multiplies while the other finishes its tile.
DEVICE void await_turn(u32 consumer) {
  if (TURNS > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
}
DEVICE void give_turn(u32 consumer) {
  if (TURNS > 1) asm volatile("bar.arrive %0, 256;" ::"r"(1 + consumer) : "memory");
}
DEVICE void release(u32 stage) {
  if (lane_id() < CLUSTER) arrive_at(lane_id(), SHARED.empty[stage % STAGES]);
}

template <u32 HEIGHT = MAX_ROWS>
DEVICE void multiply(Accumulators& acc, const Problem& p, const Ticket& t, u32 consumer) {
  if constexpr (HEIGHT > STEP)
    if (t.tile.rows <= HEIGHT - STEP) return multiply<HEIGHT - STEP>(acc, p, t, consumer);
  using Panel = Descriptor<PANELS_TRANSPOSED>;
  using Rows = Descriptor<WGRAD>;
  u32 stage = t.stage, head = t.head, step = 0;
  auto multiply_stage = [&](u32 slices) {
    if (head + stage_bytes(HEIGHT) > RING_BYTES) head = 0;
    u64 panel = Panel::at(SHARED.ring + head + consumer % PANELS * PANEL_BYTES);
    u64 rows = Rows::at(SHARED.ring + head + PANELS * PANEL_BYTES);
    wait(SHARED.full[stage % STAGES], stage / STAGES);
    begin_wgmmas();
#pragma unroll
    for (u32 slice = 0; slice < slices; ++slice, panel += Panel::SLICE, rows += Rows::SLICE) {
      wgmma<HEIGHT>(acc[0], panel, rows, slice || step);
      wgmma<HEIGHT>(acc[1], panel + PANEL_BYTES / 2 / 16, rows, slice || step);
    }
    commit_wgmmas(), wait_for_wgmmas<1>();
    if (step) release(stage - 1);
    ++step, ++stage, head += stage_bytes(HEIGHT);
  };
  // Groups are short beside k, so a weight gradient leaves out the slices of its last stage that are all zeros.
  const u32 steps = t.steps(p), last = ceil_div(t.depth(p) - (steps - 1) * DEPTH, 16);
  if constexpr (WGRAD) {
#pragma unroll 1
    while (step < steps - (last < 4)) multiply_stage(4);
    if (last <= 1) multiply_stage(1);
    else if (last == 2) multiply_stage(2);
    else if (last == 3) multiply_stage(3);
  } else {
#pragma unroll 1
    do multiply_stage(4);
    while (step < steps);
  }
  give_turn(consumer ^ 1);
  wait_for_wgmmas<0>();
#pragma unroll
  for (u32 i = 0; i < HEIGHT / 2; ++i) asm volatile("" : "+f"(acc[0][i]), "+f"(acc[1][i])::"memory");
  release(stage - 1);
}
