// ---- The mainloop with 4-bit weights: the ring holds their codes, and consumers widen those into wgmma's registers ----
//
// A thread has four *lines* of its panel, two in each half, and shares them with the three other lanes of its *quad*.
// Of each word of codes, a lane takes one byte.

constexpr u32 SLICES = DEPTH / 16;
using Widened = u32[SLICES][2][4];  // for each slice and half

{{> accumulators}}

// The widened codes as asm operands.
#define FOUR(words) "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
#define BOTH(slice) FOUR(widened[slice][0]), FOUR(widened[slice][1])

#define WGMMA(height, half, panel) \
  "wgmma.mma_async.sync.aligned.m64n" #height "k16.f32.bf16.bf16 {" half##_##height "}, {" panel "}, rows, keep, 1, 1, 0;"
#define SLICE(height, low, high) \
  "mov.b64 rows, {word, %{{operands.fixed}} };" WGMMA(height, LOW, low) WGMMA(height, HIGH, high) "add.u32 word, word, 2; setp.eq.u32 keep, 0, 0;"
#define STAGE(height){{#each widened}} \
  SLICE(height, "{{this.[0]}}", "{{this.[1]}}"){{/each}}

// Starts the products of one stage, from the low word of the rows' descriptor. Each height is a case of its own.
DEVICE void multiply_stage(Accumulators& acc, u32 which, const Widened& widened, u32 rows, u32 keep) {
  asm volatile("{ .reg .b32 word; .reg .b64 rows; .reg .pred keep;"
               "mov.b32 word, %{{operands.rows}}; setp.ne.u32 keep, %{{operands.keep}}, 0;"
               "CASES: .branchtargets NOTHING{{#each heights}}, ROWS_{{height}}{{/each}};"
               "brx.idx.uni %{{operands.which}}, CASES;"
{{#each heights}}
               CASE(ROWS_{{height}}, STAGE({{height}}))
{{/each}}
               CASE(NOTHING, "")
               "DONE: }"
               : ACCUMULATORS
               : BOTH(0), BOTH(1), BOTH(2), BOTH(3), "r"(which), "r"(rows), "r"(keep), "n"(u32(Rows::FIXED >> 32)) : "memory");
}

// Each lane of a quad reads the scales of one line, in aligned words, one word ahead of its use.
struct LineScales {
  static constexpr u32 PER_STAGE = DEPTH / PanelFormat::BLOCK;
  const u32* next;
  u32 shift, carried, coming = 0, word;
  i32 unread, unused;  // bytes

  // In place, as a copy would wait for the load.
  DEVICE void read() {
    asm volatile("{ .reg .pred p; setp.gt.s32 p, %2, 0; @p ld.global.nc.L2::128B.u32 %0, [%1]; }" : "+r"(coming) : "l"(next++), "r"(unread));
    unread -= 4;
  }
  DEVICE LineScales(const Scales& scales, const Problem& p, const Tile& part, u32 warp) {
    const u32 own = lane_id() % 4 / 2 * 64 + 16 * warp + lane_id() % 2 * 8 + lane_id() / 4;
    const u64 first = u64(scales.data) + scales.at(part.group, line_of(p, min(part.col + own % TILE_COLS, p.cols - 1), own / TILE_COLS), 0);
    next = reinterpret_cast<const u32*>(first & ~3ull), shift = first % 4 * 8;
    unused = ceil_div(p.k, PanelFormat::BLOCK), unread = unused ? unused + first % 4 : 0;
    read(), carried = coming >> shift, read();
  }

  // The codes of a step's scales, lowest first. Past the line's end they are 0.
  DEVICE u32 take(u32 step) {
    if (step * PER_STAGE % 4) return word >> 16;
    word = (carried | __funnelshift_r(0, coming, shift)) & (unused < 4 ? (1 << 8 * unused) - 1 : ~0u);
    carried = coming >> shift, read(), unused -= 4;
    return word;
  }
};

// `factors` has the lane's own, two to a word.
template <bool SMALL> DEVICE void widen(Widened& widened, const u32 (&codes)[4][2], const u32 (&factors)[LineScales::PER_STAGE / 2]) {
#pragma unroll
  for (u32 line = 0; line < 4; ++line) {
    u32 of_line[LineScales::PER_STAGE / 2];
#pragma unroll
    for (u32 i = 0; i < LineScales::PER_STAGE / 2; ++i) of_line[i] = __shfl_sync(ALL_LANES, factors[i], line, 4);
#pragma unroll
    for (u32 i = 0; i < 2 * SLICES; ++i) {
      const u32 scale = i * 8 / PanelFormat::BLOCK;
      widened[i / 2][line / 2][i % 2 * 2 + line % 2] = scaled<PanelFormat, SMALL>(spread_e2m1(codes[line][i / 4], i % 4), twice(of_line[scale / 2], scale % 2));
    }
  }
}

DEVICE void multiply(Accumulators& acc, const Scales& scales, const Problem& p, const Ticket& t, const Tile& part, u32 consumer, u32 warp) {
  const u32 steps = t.steps(p), bytes = stage_bytes(t.height()), which = part.col < p.cols ? t.height() / STEP : 0;
  const u32 own = consumer % PANELS * PANEL_BYTES + (16 * warp + lane_id() / 4) * DEPTH / 2, selector = 0x40 + lane_id() % 4 * 0x11;
  LineScales line_scales(scales, p, part, warp);
  u32 stage = t.stage, head = t.head;
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step, ++stage, head += bytes) {
    if (head + bytes > RING_BYTES) head = 0;
    const u32 word = line_scales.take(step);
    wait(SHARED.full[stage % STAGES], stage / STAGES);
    u32 codes[4][2], factors[LineScales::PER_STAGE / 2];
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      u32 words[4];
      load_floats(address(SHARED.ring + head) + own + (i / 4 * 64 + i / 2 % 2 * 8) * DEPTH / 2 + i % 2 * 16, reinterpret_cast<float*>(words));
      codes[i / 2][i % 2] = permute(permute(words[0], words[1], selector), permute(words[2], words[3], selector), 0x5410);
    }
    bool are_small = true;
#pragma unroll
    for (u32 i = 0; i < LineScales::PER_STAGE; i += 2) {
      const u32 first = word >> 8 * i & 0xff, second = word >> 8 * (i + 1) & 0xff;
      factors[i / 2] = permute(factor_of<PanelFormat>(first), factor_of<PanelFormat>(second), 0x5410);
      are_small &= is_small<PanelFormat>(first) && is_small<PanelFormat>(second);
    }
    are_small = __all_sync(ALL_LANES, are_small);
    await_all_stages(acc);
    if (step) release(p, stage - 1);
    Widened widened;
    if (are_small) widen<true>(widened, codes, {unbiased<PanelFormat>(factors[0])});
    else widen<false>(widened, codes, factors);
    multiply_stage(acc, which, widened, Rows::at(SHARED.ring + head + PANELS * PANEL_BYTES), step);
  }
  give_turn(consumer ^ 1);
  await_all_stages(acc);
  release(p, stage - 1);
}
