// ---- Widening: threads turn codes into the bf16 lines of a stage ----
//
// A code's bits, laid at the foot of a bf16's exponent, are its value times a power of two, subnormals included. One
// multiply undoes that and another applies a narrow scale. Both are exact, as the product has at most 6 bits.

DEVICE u32 permute(u32 a, u32 b, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}
DEVICE constexpr u32 power_of_two(i32 exponent) { return (127 + exponent) * 0x00800080; }
constexpr u32 TWO_NANS = 0x7fc07fc0;

// Bytes `first` and `second` of a word. NaN is left to the caller.
DEVICE u32 widen_e4m3(u32 word, u32 first, u32 second) {
  return multiply_pairs(permute(word, 0, 0x8080 + first * 0x11 + second * 0x1100) * 16 & 0x87f087f0, power_of_two(120));
}
DEVICE u32 widen_e2m1(u32 word, u32 byte) {
  const u32 apart = permute(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, 0x8480 + byte * 0x101);
  return multiply_pairs(apart * 0x1040 & 0x81c081c0, power_of_two(126));
}
// The top bit of each byte that is e4m3's NaN, among other bits.
DEVICE u32 nans_of(u32 word) { return (word & 0x7f7f7f7f) + 0x01010101; }

// 16 bytes of codes, and their narrow scales.
template <class F>
struct Granule {
  static constexpr u32 ELEMENTS = 16 * F::PER_BYTE, SCALES = F::SCALE == Scale::F32 ? 0 : ceil_div(ELEMENTS, F::BLOCK ? F::BLOCK : 1);
  u32 words[4], scales[2];

  // A NaN among the codes makes NaN of the whole granule, which costs less than finding it.
  DEVICE u32 factor(u32 which) const {
    const u32 code = SCALES ? scales[which] : 0;
    u32 pair = power_of_two(0);
    if (F::SCALE == Scale::E8m0) pair = max(code * 0x00800080, 0x00400040) | (code == 0xff ? TWO_NANS : 0);
    if (F::SCALE == Scale::E4m3) pair = nans_of(code) & 0x80 ? TWO_NANS : widen_e4m3(code, 0, 0);
    const u32 nans = nans_of(words[0]) | nans_of(words[1]) | nans_of(words[2]) | nans_of(words[3]);
    return F::ELEMENT == Element::E4m3 && nans & 0x80808080 ? TWO_NANS : pair;
  }

  // `to` is the swizzled address of the first chunk of 8 elements.
  DEVICE void store(u32 to) const {
#pragma unroll
    for (u32 chunk = 0; chunk < ELEMENTS / 8; ++chunk) {
      u32 pairs[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 pair = F::PER_BYTE == 2 ? widen_e2m1(words[chunk], i) : widen_e4m3(words[(2 * chunk + i / 2) % 4], i % 2 * 2, i % 2 * 2 + 1);
        pairs[i] = multiply_pairs(pair, factor(chunk * 8 * SCALES / ELEMENTS));
      }
      asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to ^ 16 * chunk), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
    }
  }
};

DEVICE u32 load_byte(u32 from) {
  u32 byte;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(from) : "memory");
  return byte;
}

// These fill what they do not copy with zeros.
DEVICE void copy_word_start(u32 to, const u8* from, u32 bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
DEVICE void copy_granule(u32 to, const uint4* from, bool exists) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }"
               ::"r"(to), "l"(from), "r"(u32(exists)) : "memory");
}

// One thread's share of a panel, or of a tile's rows: the same granule of every STRIDE-th line of the stage.
// A TRANSPOSED panel has lines along the product's depth, and its blocks run along the columns.
//
// The codes wait in a *queue* in shared memory, where each thread has its own places. Registers would not do: a
// wait for one load to a register is a wait for all later ones too.
template <class F, bool IS_PANEL, u32 THREADS>
struct Widener {
  static constexpr bool TRANSPOSED = IS_PANEL && PANELS_TRANSPOSED;
  static constexpr u32 ELEMENTS = Granule<F>::ELEMENTS, SCALES = Granule<F>::SCALES, ACROSS = DEPTH / ELEMENTS, STRIDE = THREADS / ACROSS;
  static constexpr u32 COUNT = ceil_div(IS_PANEL ? 128 : MAX_ROWS, STRIDE), BYTES = COUNT * THREADS * (16 + 4 * SCALES);

  const Quantized& operand;
  const Problem& p;
  const Tile& tile;
  u32 matrix, length;

  static DEVICE u32 own_line() { return threadIdx.x % THREADS / ACROSS; }
  static DEVICE u32 own_element() { return threadIdx.x % ACROSS * ELEMENTS; }
  static DEVICE u32 codes_in(u32 queue, u32 i) { return queue + 16 * (i * THREADS + threadIdx.x % THREADS); }
  static DEVICE u32 scale_in(u32 queue, u32 i, u32 scale) { return queue + 4 * ((4 * COUNT + i * SCALES + scale) * THREADS + threadIdx.x % THREADS); }

  // Where granule `i` of a step lies in the operand. Its line has no elements from `end` on.
  struct Spot { u32 line, element, end; };
  DEVICE Spot spot_of(u32 step, u32 i) const {
    const u32 at = i * STRIDE, within = at % (TRANSPOSED ? DEPTH : IS_PANEL ? TILE_COLS : ~0u) + own_line(), depth = step * DEPTH;
    if constexpr (TRANSPOSED) return {depth + within, tile.col + at / DEPTH * 64 + own_element(), depth + within < length ? p.cols : 0};
    else if constexpr (IS_PANEL) return {line_of(p, tile.col + within, at / TILE_COLS), depth + own_element(), tile.col + within < p.cols ? length : 0};
    else return {tile.row + within, depth + own_element(), within < tile.rows ? length : 0};
  }
  // A scale is copied with the bytes before it in its word, as no copy is shorter. This counts from a word's start.
  DEVICE u32 scale_byte(Spot at, u32 scale) const {
    const Scales& scales = operand.scales;
    return u32(u64(scales.data)) % 4 + matrix * scales.matrix + at.line * scales.line + (at.element / max(F::BLOCK, 1) + scale) * scales.block;
  }

  // What lies past an edge reads as zero.
  DEVICE void fetch(u32 step, u32 queue) const {
    const Codes& codes = operand.codes;
    const u8* words = reinterpret_cast<const u8*>(u64(operand.scales.data) & ~3ull);
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
      const Spot at = spot_of(step, i);
      const u32 granule = WGRAD ? at.element / 128 * codes.matrix + at.element % 128 / ELEMENTS : at.element / ELEMENTS;
      copy_granule(codes_in(queue, i), advanced(codes.data, matrix * codes.matrix + at.line * codes.line + granule), at.element < at.end);
#pragma unroll
      for (u32 scale = 0; scale != SCALES; ++scale) {
        const u32 byte = scale_byte(at, scale);
        copy_word_start(scale_in(queue, i, scale), advanced(words, byte & ~3), at.element + scale * F::BLOCK < at.end ? byte % 4 + 1 : 0);
      }
    }
  }

  // The stage has room for so many `lines` from `to` on.
  DEVICE void widen(u32 step, u32 queue, u32 to, u32 lines) const {
    const u32 own = to + own_line() * 128 + (own_element() * 2 ^ own_line() % 8 * 16);
    Granule<F> granules[COUNT];
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
      load_floats(codes_in(queue, i), reinterpret_cast<float*>(granules[i].words));
#pragma unroll
      for (u32 scale = 0; scale != SCALES; ++scale) granules[i].scales[scale] = load_byte(scale_in(queue, i, scale) + scale_byte(spot_of(step, i), scale) % 4);
    }
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i)
      if (IS_PANEL || i * STRIDE + own_line() < lines) granules[i].store(own + i * STRIDE * 128);
  }
};

// An operand that is not quantised is left to the loader.
template <bool IS_PANEL, u32 THREADS>
struct Widener<Unquantized, IS_PANEL, THREADS> {
  static constexpr u32 BYTES = 0;
  DEVICE Widener(const Quantized&, const Problem&, const Tile&, u32, u32) {}
  DEVICE void fetch(u32, u32) const {}
  DEVICE void widen(u32, u32, u32, u32) const {}
};

constexpr u32 AHEAD = {{ahead}};  // stages whose codes are queued

// Both operands of a block's tile. Each of PANELS warpgroups takes its own `part`, and a share of the rows.
struct Wideners {
  using OfPanel = Widener<PanelFormat, true, 128>;
  using OfRows = Widener<RowFormat, false, 128 * PANELS>;
  using Queue = char[AHEAD][PANELS * OfPanel::BYTES + OfRows::BYTES];
  OfPanel panel;
  OfRows rows;
  Queue& queue;

  DEVICE Wideners(const Quantized (&operands)[2], const Problem& p, const Tile& part, u32 start, u32 steps, Queue& queue)
      : panel{operands[0], p, part, first_matrix(part, start), WGRAD ? steps * DEPTH : p.k},
        rows{operands[1], p, part, first_matrix(part, start), WGRAD ? steps * DEPTH : p.k}, queue(queue) {}

  static DEVICE u32 own_panel() { return threadIdx.x / 128 % PANELS; }
  DEVICE u32 of_rows(u32 step) const { return address(queue[step % AHEAD]); }
  DEVICE u32 of_panel(u32 step) const { return of_rows(step) + OfRows::BYTES + own_panel() * OfPanel::BYTES; }

  DEVICE void fetch(u32 step) const { panel.fetch(step, of_panel(step)), rows.fetch(step, of_rows(step)); }
  DEVICE void widen(u32 step, u32 stage, u32 height) const {
    panel.widen(step, of_panel(step), stage + own_panel() * PANEL_BYTES, 128), rows.widen(step, of_rows(step), stage + PANELS * PANEL_BYTES, height);
  }
};
