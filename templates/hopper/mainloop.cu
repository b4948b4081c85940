// ---- The mainloop: one chain of accumulators, in ascending order ----

{{> accumulators}}

#define WGMMA(height, half, panel) \
  "wgmma.mma_async.sync.aligned.m64n" #height "k16.f32.{{dtype}}.{{dtype}} {" half##_##height "}, " panel ", rows, keep, 1, 1, {{transposes}};"
#define NARROW_SLICE(height) \
  WGMMA(height, LOW, "low") \
  "add.s64 low, low, %{{operands.panel_slice}}; add.s64 rows, rows, %{{operands.rows_slice}}; setp.eq.u32 keep, 0, 0;"
#define SLICE(height) "add.s64 high, low, %{{operands.half}};" WGMMA(height, HIGH, "high") NARROW_SLICE(height)

// Starts the products of one stage. They add to the accumulators only if `keep`.
//
// wgmma's shape is part of the instruction, so each height is a case of its own: for both halves of the panel, then for
// only the first, and in a weight gradient for each count of slices. The jump is inside the asm statement:
// a branch for each height in C, each with all the accumulators live, nearly doubles the time to compile.
DEVICE void multiply_stage(Accumulators& acc, u32 which, u64 panel, u64 rows, u32 keep) {
  asm volatile("{ .reg .b64 low, high, rows; .reg .pred keep;"
               "mov.b64 low, %{{operands.panel}}; mov.b64 rows, %{{operands.rows}}; setp.ne.u32 keep, %{{operands.keep}}, 0;"
               "CASES: .branchtargets NOTHING, {{targets}};"
               "brx.idx.uni %{{operands.which}}, CASES;"
{{#each cases}}
               CASE({{label}}, {{slices}})
{{/each}}
               CASE(NOTHING, "")
               "DONE: }"
               : ACCUMULATORS
               : "r"(which), "l"(panel), "l"(rows), "r"(keep), "n"(PANEL_BYTES / 2 / 16), "n"(Panel::SLICE), "n"(Rows::SLICE) : "memory");
}
DEVICE void await_earlier_stages() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

DEVICE void multiply(Accumulators& acc, const Problem& p, const Ticket& t, u32 consumer, u32 halves) {
  const u32 steps = t.steps(p), bytes = stage_bytes(t.height());
  const u32 shape = (2 - halves) * (MAX_ROWS / STEP) + t.height() / STEP - 1;
  u32 stage = t.stage, head = t.head;
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step, ++stage, head += bytes) {
    if (head + bytes > RING_BYTES) head = 0;
    // Groups are short beside k, so a weight gradient leaves out the slices of its last stage that are all zeros.
    const u32 slices = min(max(ceil_div(t.depth(p) - step * DEPTH, 16), 1), 4);
    const u64 panel = Panel::at(SHARED.ring + head + consumer % PANELS * PANEL_BYTES);
    const u64 rows = Rows::at(SHARED.ring + head + PANELS * PANEL_BYTES);
    wait(SHARED.full[stage % STAGES], stage / STAGES);
    if (GATHERS_PANELS || WIDENS_PANELS || WIDENS_ROWS) show_to_copy_engine();  // whose view the tensor cores share
    multiply_stage(acc, !halves ? 0 : ROWS_TRANSPOSED ? 4 * shape + slices : shape + 1, panel, rows, step);
    await_earlier_stages();
    if (step) release(p, stage - 1);
  }
  give_turn(consumer ^ 1);
  await_all_stages(acc);
  release(p, stage - 1);
}
