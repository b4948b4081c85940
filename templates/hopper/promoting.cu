// ---- The mainloop in FP8: the tensor cores keep too few bits for a long sum, so each stage's is promoted ----
//
// The registers hold the partial sums of only half a panel. While one consumer promotes, the other multiplies.

using Partial = float[MAX_ROWS / 2];

#define ONE(n) "+f"(partial[n])
#define EIGHT(n) ONE(n), ONE(n + 1), ONE(n + 2), ONE(n + 3), ONE(n + 4), ONE(n + 5), ONE(n + 6), ONE(n + 7)
#define PARTIALS {{accumulators}}
{{#each heights}}
#define LIST_{{height}} {{list}}
{{/each}}

#define WGMMA(height, keep) "wgmma.mma_async.sync.aligned.m64n" #height "k32.f32.e4m3.e4m3 {" LIST_##height "}, panel, rows, " #keep ", 1, 1;"
#define NEXT(height) "add.s64 panel, panel, 2; add.s64 rows, rows, 2;" WGMMA(height, 1)
#define CASE(label, slices) #label ": wgmma.fence.sync.aligned;" slices "wgmma.commit_group.sync.aligned; bra.uni DONE;"

// Starts the products of half a panel. Each height is a case of its own, as its shape is part of the instruction.
DEVICE void multiply_half(Partial& partial, u32 which, u64 panel, u64 rows) {
  asm volatile("{ .reg .b64 panel, rows; mov.b64 panel, %{{operands.panel}}; mov.b64 rows, %{{operands.rows}};"
               "CASES: .branchtargets NOTHING{{#each heights}}, ROWS_{{height}}{{/each}};"
               "brx.idx.uni %{{operands.which}}, CASES;"
{{#each heights}}
               CASE(ROWS_{{height}}, WGMMA({{height}}, 0) NEXT({{height}}) NEXT({{height}}) NEXT({{height}}))
{{/each}}
               CASE(NOTHING, "")
               "DONE: }"
               : PARTIALS : "r"(which), "l"(panel), "l"(rows) : "memory");
}
DEVICE void await_half(Partial& partial) { asm volatile("wgmma.wait_group.sync.aligned 0;" : PARTIALS :: "memory"); }

DEVICE void multiply(Accumulators& acc, const Problem& p, const Ticket& t, u32 consumer, u32 halves) {
  constexpr u32 FRAGMENTS = MAX_ROWS / FRAGMENT_ROWS;
  const u32 steps = t.steps(p), bytes = stage_bytes(t.height()), which = t.height() / STEP;
  Partial partial = {};
#pragma unroll
  for (u32 i = 0; i < MAX_ROWS; ++i) acc[i % 2][i / 2] = 0.0f;
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (u32 stage = t.stage, head = t.head; stage != t.stage + steps; ++stage, head += bytes) {
    if (head + bytes > RING_BYTES) head = 0;
    const u64 panel = Panel::at(SHARED.ring + head + consumer % PANELS * PANEL_BYTES);
    const u64 rows = Rows::at(SHARED.ring + head + PANELS * PANEL_BYTES);
    const u32 table = address(SHARED.ring + head + bytes - TABLE_BYTES);
    wait(SHARED.full[stage % STAGES], stage / STAGES);
    multiply_half(partial, halves > 0 ? which : 0, panel, rows);
    const ColumnScales of_cols(table, consumer % PANELS, threadIdx.x / 32 % 4);
    RowScales of_rows[FRAGMENTS];
#pragma unroll
    for (u32 at = 0; at < FRAGMENTS; ++at) of_rows[at].load(table, at);
    await_half(partial);
#pragma unroll
    for (u32 at = 0; at < FRAGMENTS; ++at) promote(acc[0] + 8 * at, partial + 8 * at, of_cols.of[0], of_rows[at]);
    multiply_half(partial, halves > 1 ? which : 0, panel + PANEL_BYTES / 2 / 16, rows);
    await_half(partial);
    __syncwarp();  // every lane has its scales
    release(p, stage);
#pragma unroll
    for (u32 at = 0; at < FRAGMENTS; ++at) promote(acc[1] + 8 * at, partial + 8 * at, of_cols.of[1], of_rows[at]);
  }
  give_turn(consumer ^ 1);
}
