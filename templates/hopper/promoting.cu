// ---- The mainloop in FP8, where each column has a scale of its own ----
//
// The tensor cores keep too few bits for a long sum, so each stage's is promoted, while the next half is multiplied.
// There is no time to spare between the products, so each height has a loop without branches.

using Partial = float[MAX_ROWS / 2];

#define ONE(n) "+f"(partial[n])
#define EIGHT(n) ONE(n), ONE(n + 1), ONE(n + 2), ONE(n + 3), ONE(n + 4), ONE(n + 5), ONE(n + 6), ONE(n + 7)
#define PARTIALS {{accumulators}}
{{#each heights}}
#define HALF_{{height}} {{half}}
{{/each}}

#define SLICE(height, slice) \
  "add.u32 low, %{{operands.panel}}, 2 * " #slice "; mov.b64 panel, {low, %{{operands.fixed}} };" \
  "add.u32 low, %{{operands.rows}}, 2 * " #slice "; mov.b64 rows, {low, %{{operands.fixed}} };" \
  "wgmma.mma_async.sync.aligned.m64n" #height "k32.f32.e4m3.e4m3 {" HALF_##height "}, panel, rows, " #slice " > 0, 1, 1;"
#define PRODUCTS(height) \
  asm volatile("{ .reg .b32 low; .reg .b64 panel, rows; wgmma.fence.sync.aligned;" \
               SLICE(height, 0) SLICE(height, 1) SLICE(height, 2) SLICE(height, 3) "wgmma.commit_group.sync.aligned; }" \
               : PARTIALS : "r"(panel), "r"(rows), "n"(u32(Rows::FIXED >> 32)) : "memory")

// Starts the products of half a panel, from the low words of the two descriptors.
template <u32 HEIGHT> DEVICE void multiply_half(Partial& partial, u32 panel, u32 rows) {
{{#each heights}}
  if constexpr (HEIGHT == {{height}}) PRODUCTS({{height}});
{{/each}}
}
template <int PENDING> DEVICE void await_half(Partial& partial) {
  asm volatile("wgmma.wait_group.sync.aligned %{{operands.panel}};" : PARTIALS : "n"(PENDING) : "memory");
}
// Keeps the arithmetic that made these sums from sinking past a wait.
DEVICE void pin(Partial& partial) { asm volatile("" : PARTIALS); }

template <u32 HEIGHT = MAX_ROWS>
DEVICE void multiply_stages(Accumulators& acc, const Problem& p, const Ticket& t, u32 consumer) {
  if constexpr (HEIGHT > STEP)
    if (t.height() < HEIGHT) return multiply_stages<HEIGHT - STEP>(acc, p, t, consumer);

  constexpr u32 FRAGMENTS = HEIGHT / FRAGMENT_ROWS, BYTES = stage_bytes(HEIGHT);
  const u32 end = t.stage + t.steps(p);
  u32 stage = t.stage, head = t.head + BYTES > RING_BYTES ? 0 : t.head;
  auto table = [&] { return address(SHARED.ring + head + BYTES - TABLE_BYTES); };
  Partial partials[2] = {};
  RowScales of_rows[FRAGMENTS];
  wait(SHARED.full[stage % STAGES], stage / STAGES);
#pragma unroll
  for (u32 at = 0; at < FRAGMENTS; ++at) of_rows[at].load(table(), at);
#pragma unroll 1
  do {
    const u32 panel = Panel::at(SHARED.ring + head + consumer % PANELS * PANEL_BYTES), rows = Rows::at(SHARED.ring + head + PANELS * PANEL_BYTES);
    const ColumnScales of_cols(table(), consumer % PANELS, threadIdx.x / 32 % 4);
    multiply_half<HEIGHT>(partials[0], panel, rows), multiply_half<HEIGHT>(partials[1], panel + PANEL_BYTES / 2 / 16, rows);
    await_half<1>(partials[0]);
#pragma unroll
    for (u32 at = 0; at < FRAGMENTS; ++at) promote(acc[0] + 8 * at, partials[0] + 8 * at, of_cols.of[0], of_rows[at]);
    pin(acc[0]);
    if (++stage != end) head = head + 2 * BYTES > RING_BYTES ? 0 : head + BYTES, wait(SHARED.full[stage % STAGES], stage / STAGES);
    await_half<0>(partials[1]);
    if (stage != end) release(p, stage - 1);
    // Loads wait long for the tensor cores, so each scale is asked for as soon as its register is free.
#pragma unroll
    for (u32 at = 0; at < FRAGMENTS; ++at) promote(acc[1] + 8 * at, partials[1] + 8 * at, of_cols.of[1], of_rows[at]), of_rows[at].load(table(), at);
  } while (stage != end);
  release(p, end - 1);
}

// A half without columns is multiplied like any other, from whatever lies in its place.
DEVICE void multiply(Accumulators& acc, const Problem& p, const Ticket& t, u32 consumer, u32) {
#pragma unroll
  for (u32 i = 0; i < MAX_ROWS; ++i) acc[i % 2][i / 2] = 0.0f;
  multiply_stages(acc, p, t, consumer);
  give_turn(consumer ^ 1);
}
