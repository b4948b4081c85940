{{> expand}}

struct Policy : DefaultPolicy {
  static constexpr u32 A_VALUES_PER_ELEMENT = 2;
};

{{> pipeline}}

{{> wgmma_cases}}

// ---- The mixed-input mainloop: 4-bit weights stay packed in the stages, and wgmma takes them from registers as bf16 ----
//
// A thread dequantises four lines of A, two in each half, and shares them with the three other lanes of its *quad*. Of each
// word of packed values, a lane takes one byte.

constexpr u32 K_STEPS = BLOCK_K / 16;
using RegistersA = u32[K_STEPS][2][4];  // for each k-step and half

// A's registers as asm operands.
#define FOUR(words) "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
#define BOTH(k_step) FOUR(a[k_step][0]), FOUR(a[k_step][1])

#define WGMMA(height, half, a) \
  "wgmma.mma_async.sync.aligned.m64n" #height "k16.f32.bf16.bf16 {" half##_##height "}, {" a "}, b, accumulate, 1, 1, 0;"
#define BOTH_HALVES(height, low, high) \
  "mov.b64 b, {word, %{{operands.fixed}} };" WGMMA(height, LOW, low) WGMMA(height, HIGH, high) "add.u32 word, word, 2; setp.eq.u32 accumulate, 0, 0;"
#define K_TILE(height){{#each a_registers}} \
  BOTH_HALVES(height, "{{this.[0]}}", "{{this.[1]}}"){{/each}}

// Starts the MMAs of one k-tile. `b` is the low word of B's descriptor. Each height is a case of its own.
DEVICE void wgmma_k_tile(Accumulators& acc, u32 which, const RegistersA& a, u32 b, u32 accumulate) {
  asm volatile("{ .reg .b32 word; .reg .b64 b; .reg .pred accumulate;"
               "mov.b32 word, %{{operands.b}}; setp.ne.u32 accumulate, %{{operands.accumulate}}, 0;"
               "CASES: .branchtargets NOTHING{{#each heights}}, ROWS_{{height}}{{/each}};"
               "brx.idx.uni %{{operands.which}}, CASES;"
{{#each heights}}
               CASE(ROWS_{{height}}, K_TILE({{height}}))
{{/each}}
               CASE(NOTHING, "")
               "DONE: }"
               : ACCUMULATORS
               : BOTH(0), BOTH(1), BOTH(2), BOTH(3), "r"(which), "r"(b), "r"(accumulate), "n"(u32(DescriptorB::FIXED >> 32)) : "memory");
}

// Each lane of a quad reads the scales of one line, in aligned words, one word ahead of its use.
struct LineScales {
  static constexpr u32 PER_K_TILE = BLOCK_K / FormatA::BLOCK;
  const u32* next;
  u32 shift, carried, loading = 0, word;
  i32 unread, unused;  // bytes

  // Loads straight into `loading`, as a copy from another register would wait for the load.
  DEVICE void read() {
    asm volatile("{ .reg .pred p; setp.gt.s32 p, %2, 0; @p ld.global.nc.L2::128B.u32 %0, [%1]; }" : "+r"(loading) : "l"(next++), "r"(unread));
    unread -= 4;
  }
  DEVICE LineScales(const Scales& scales, const Problem& p, const Tile& tile, u32 warp) {
    const u32 own = lane_id() % 4 / 2 * 64 + 16 * warp + lane_id() % 2 * 8 + lane_id() / 4;
    const u64 first = u64(scales.data) + scales.at(tile.group, line_of(p, min(tile.col + own % WG_TILE_COLS, p.cols - 1), own / WG_TILE_COLS), 0);
    next = reinterpret_cast<const u32*>(first & ~3ull), shift = first % 4 * 8;
    unused = ceil_div(p.k, FormatA::BLOCK), unread = unused ? unused + first % 4 : 0;
    read(), carried = loading >> shift, read();
  }

  // The bytes of a k-tile's scales, lowest first. Past the line's end they are 0.
  DEVICE u32 take(u32 k_tile) {
    if (k_tile * PER_K_TILE % 4) return word >> 16;
    word = (carried | __funnelshift_r(0, loading, shift)) & (unused < 4 ? (1 << 8 * unused) - 1 : ~0u);
    carried = loading >> shift, read(), unused -= 4;
    return word;
  }
};

// `scales` has the bytes of the lane's own line. A small e8m0 needs only its exponent moved.
template <bool SMALL> DEVICE void dequantize(RegistersA& a, const u32 (&packed)[4][2], u32 scales) {
  u32 factors[LineScales::PER_K_TILE / 2];  // two to a word
#pragma unroll
  for (u32 i = 0; i < LineScales::PER_K_TILE / 2; ++i)
    factors[i] = SMALL ? (prmt(scales, 0, 0x4140) << 7) + power_of_two(BIAS<Element::E2m1> - 127)
                       : prmt(factor_of<FormatA>(scales >> 16 * i & 0xff), factor_of<FormatA>(scales >> 16 * i + 8 & 0xff), 0x5410);
#pragma unroll
  for (u32 line = 0; line < 4; ++line) {
    u32 of_line[LineScales::PER_K_TILE / 2];
#pragma unroll
    for (u32 i = 0; i < LineScales::PER_K_TILE / 2; ++i) of_line[i] = __shfl_sync(ALL_LANES, factors[i], line, 4);
#pragma unroll
    for (u32 i = 0; i < 2 * K_STEPS; ++i) {
      const u32 scale = i * 8 / FormatA::BLOCK;
      a[i / 2][line / 2][i % 2 * 2 + line % 2] =
          scaled<FormatA, SMALL>(expand_e2m1(packed[line][i / 4], i % 4), duplicate(of_line[scale / 2], scale % 2));
    }
  }
}

struct Mainloop : RegisterMainloop {
  using RegisterMainloop::RegisterMainloop;

  DEVICE void mma(Accumulators& acc) const {
    const u32 k_tiles = work.k_tiles(p), bytes = stage_bytes(work.height()), which = tile.col < p.cols ? work.height() / HEIGHT_STEP : 0;
    const u32 own = consumer % WG_TILES * A_BYTES + (16 * warp + lane_id() / 4) * BLOCK_K / 2, selector = 0x40 + lane_id() % 4 * 0x11;
    LineScales line_scales(operands.quantized[0].scales, p, tile, warp);
    u32 stage = work.stage, offset = work.offset;
    __builtin_assume(k_tiles > 0);
#pragma unroll 1
    for (u32 k_tile = 0; k_tile < k_tiles; ++k_tile, ++stage, offset += bytes) {
      if (offset + bytes > PIPELINE_BYTES) offset = 0;
      const u32 word = line_scales.take(k_tile);
      wait_full(stage);
      u32 packed[4][2];
#pragma unroll
      for (u32 i = 0; i < 8; ++i) {
        u32 words[4];
        ld_shared_v4(smem_address(SHARED.pipeline + offset) + own + (i / 4 * 64 + i / 2 % 2 * 8) * BLOCK_K / 2 + i % 2 * 16, reinterpret_cast<float*>(words));
        packed[i / 2][i % 2] = prmt(prmt(words[0], words[1], selector), prmt(words[2], words[3], selector), 0x5410);
      }
      const bool are_small = __all_sync(ALL_LANES, is_small<FormatA>(word & 0xff) && is_small<FormatA>(word >> 8 & 0xff));
      wgmma_wait_all(acc);
      if (k_tile) release(p, stage - 1);
      RegistersA a;
      if (are_small) dequantize<true>(a, packed, word);
      else dequantize<false>(a, packed, word);
      wgmma_k_tile(acc, which, a, DescriptorB::at(SHARED.pipeline + offset + WG_TILES * A_BYTES), k_tile);
    }
    order_arrive(consumer ^ 1);
    wgmma_wait_all(acc);
    release(p, stage - 1);
    apply_tensor_scales(acc, operands.quantized, p, tile, warp);
  }
};
