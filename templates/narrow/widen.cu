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

// These give two values over UNBIAS: bytes `first` and `second` of a word, or the halves of one. NaN is left to the caller.
DEVICE u32 spread_e4m3(u32 word, u32 first, u32 second) { return permute(word, 0, 0x8080 + first * 0x11 + second * 0x1100) * 16 & 0x87f087f0; }
DEVICE u32 spread_e2m1(u32 word, u32 byte) { return permute(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, 0x8480 + byte * 0x101) * 0x1040 & 0x81c081c0; }
template <Element ELEMENT> constexpr u32 UNBIAS = power_of_two(ELEMENT == Element::E2m1 ? 126 : 120);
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
    if (F::SCALE == Scale::E4m3) pair = nans_of(code) & 0x80 ? TWO_NANS : multiply_pairs(spread_e4m3(code, 0, 0), UNBIAS<Element::E4m3>);
    const u32 nans = nans_of(words[0]) | nans_of(words[1]) | nans_of(words[2]) | nans_of(words[3]);
    return F::ELEMENT == Element::E4m3 && nans & 0x80808080 ? TWO_NANS : pair;
  }

  // Whether its scale times UNBIAS is finite, so that one multiply does for both. With weights it nearly always is.
  DEVICE bool is_small() const { return F::SCALE == Scale::F32 || F::SCALE == Scale::E8m0 && scales[0] + UNBIAS<F::ELEMENT> % 0x10000 / 128 < 127 + 255; }

  // `to` is the swizzled address of the first chunk of 8 elements.
  template <bool SMALL> DEVICE void store(u32 to) const {
    constexpr u32 FIRST = UNBIAS<F::ELEMENT>;
#pragma unroll
    for (u32 chunk = 0; chunk < ELEMENTS / 8; ++chunk) {
      u32 pairs[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 pair = F::PER_BYTE == 2 ? spread_e2m1(words[chunk], i) : spread_e4m3(words[(2 * chunk + i / 2) % 4], i % 2 * 2, i % 2 * 2 + 1);
        const u32 scale = factor(chunk * 8 * SCALES / ELEMENTS);
        pairs[i] = SMALL ? multiply_pairs(pair, multiply_pairs(FIRST, scale)) : multiply_pairs(multiply_pairs(pair, FIRST), scale);
      }
      asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to ^ 16 * chunk), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
    }
  }
};

DEVICE u32 load_byte_if(bool exists, u32 from) {
  u32 byte = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.shared.u8 %0, [%1]; }" : "+r"(byte) : "r"(from), "r"(u32(exists)) : "memory");
  return byte;
}

// Copies 16 bytes if they exist, and otherwise writes zeros.
DEVICE void copy_granule(u32 to, const uint4* from, bool exists) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }"
               ::"r"(to), "l"(from), "r"(u32(exists)) : "memory");
}
DEVICE void copy_eight_if(bool wanted, u32 to, const u64* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global.L2::128B [%0], [%1], 8; }"
               ::"r"(to), "l"(from), "r"(u32(wanted)) : "memory");
}

constexpr u32 WIDENERS = {{wideners}};  // so many take turns at the stages
constexpr u32 AHEAD = {{ahead}};     // turns whose codes are queued

// One thread's share of a panel, or of a tile's rows: the same granule of every STRIDE-th line of the stage.
// A TRANSPOSED panel has lines along the product's depth, and its blocks run along the columns.
//
// The codes wait in a *queue* in shared memory, where each thread has its own places. Registers would not do: a wait
// for one load to a register is a wait for the later ones too. A scale comes with the aligned 8 bytes round it, which
// serve the next turns as well if its line RUNS along the depth.
template <class F, bool IS_PANEL, u32 THREADS>
struct Widener {
  static constexpr bool TRANSPOSED = IS_PANEL && PANELS_TRANSPOSED, RUNS = !TRANSPOSED && !WGRAD;
  static constexpr u32 ELEMENTS = Granule<F>::ELEMENTS, SCALES = Granule<F>::SCALES, BLOCK = SCALES ? F::BLOCK : DEPTH;
  static constexpr u32 ACROSS = DEPTH / ELEMENTS, STRIDE = THREADS / ACROSS, COUNT = ceil_div(IS_PANEL ? 128 : MAX_ROWS, STRIDE);
  static constexpr u32 SLOT_BYTES = COUNT * THREADS * 16, CIRCLE = 8 * AHEAD, BYTES = AHEAD * SLOT_BYTES + COUNT * SCALES * THREADS * CIRCLE;
  struct Held { Granule<F> granules[COUNT]; };

  const Codes& codes;
  const Scales& scales;
  const Problem& p;
  u32 queue;
  // Of the thread's first granule: its place, that of its scale from an aligned address, and how far the edges are.
  u32 granule, byte;
  i32 lines_left, elements_left;

  static DEVICE u32 thread() { return threadIdx.x % THREADS; }
  DEVICE u32 block_stride() const { return WGRAD ? scales.block : 1; }

  DEVICE Widener(const Quantized& operand, const Problem& p, const Tile& tile, u32 matrix, u32 depth, u32 length, u32 queue)
      : codes(operand.codes), scales(operand.scales), p(p), queue(queue) {
    const u32 within = TRANSPOSED * depth + thread() / ACROSS, element = (TRANSPOSED ? tile.col : depth) + thread() % ACROSS * ELEMENTS;
    const u32 line = TRANSPOSED ? within : IS_PANEL ? line_of(p, tile.col + within, 0) : tile.row + within;
    granule = matrix * codes.matrix + line * codes.line + element / ELEMENTS;
    byte = u64(scales.data) % 8 + matrix * scales.matrix + line * scales.line + element / BLOCK * block_stride();
    lines_left = (TRANSPOSED ? length : IS_PANEL ? p.cols - tile.col : tile.rows) - within, elements_left = (TRANSPOSED ? p.cols : length) - element;
  }

  // How far granule `i` of a turn lies from the first: so many lines of the stage, which may be more of the operand's.
  struct Offset { u32 within, lines, elements; };
  DEVICE Offset offset_of(u32 turn, u32 i) const {
    const u32 at = i * STRIDE, depth = turn * WIDENERS * DEPTH;
    if constexpr (TRANSPOSED) return {depth + at % DEPTH, depth + at % DEPTH, at / DEPTH * 64};
    else if constexpr (IS_PANEL) return {at % TILE_COLS, line_of(p, at % TILE_COLS, at / TILE_COLS), depth};
    else return {at, at, depth};
  }
  DEVICE bool exists(Offset by, u32 scale = 0) const { return i32(by.within) < lines_left && i32(by.elements + scale * BLOCK) < elements_left; }
  DEVICE u32 codes_in_queue(u32 turn, u32 i) const { return queue + turn % AHEAD * SLOT_BYTES + 16 * (i * THREADS + thread()); }

  // The thread's copies of a scale go round a circle, which starts at another bank than its neighbours'.
  struct Queued { u32 byte, place; bool is_new; };
  DEVICE Queued scale_of(u32 turn, u32 i, u32 scale) const {
    const Offset by = offset_of(turn, i);
    const u32 own = byte + by.lines * scales.line + (by.elements / BLOCK + scale) * block_stride();
    const u32 circle = queue + AHEAD * SLOT_BYTES + CIRCLE * ((i * SCALES + scale) * THREADS + thread());
    const u32 round = (RUNS ? own : 8 * turn + own % 8) + thread() * CIRCLE / 128 * 8;
    return {own, circle + round % CIRCLE, !RUNS || turn == 0 || own % 8 < WIDENERS * DEPTH / BLOCK};
  }

  DEVICE void fetch(u32 turn) const {
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
      const Offset by = offset_of(turn, i);
      const u32 along = WGRAD ? by.elements / 128 * codes.matrix + by.elements % 128 / ELEMENTS : by.elements / ELEMENTS;
      copy_granule(codes_in_queue(turn, i), codes.data + (granule + by.lines * codes.line + along), exists(by));
#pragma unroll
      for (u32 scale = 0; scale != SCALES; ++scale) {
        const Queued at = scale_of(turn, i, scale);
        copy_eight_if(at.is_new && exists(by, scale), at.place & ~7, reinterpret_cast<const u64*>(u64(scales.data) & ~7ull) + at.byte / 8);
      }
    }
  }

  // What lies past an edge reads as zero.
  DEVICE Held read(u32 turn) const {
    Held held;
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
      load_floats(codes_in_queue(turn, i), reinterpret_cast<float*>(held.granules[i].words));
#pragma unroll
      for (u32 scale = 0; scale != SCALES; ++scale) {
        const Queued at = scale_of(turn, i, scale);
        held.granules[i].scales[scale] = load_byte_if(exists(offset_of(turn, i), scale), at.place);
      }
    }
    return held;
  }

  // The stage has room for so many `lines` from `to` on.
  DEVICE void store(const Held& held, u32 to, u32 lines) const {
    bool are_small = true;
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) are_small &= held.granules[i].is_small();
    if (are_small) store<true>(held, to, lines);
    else store<false>(held, to, lines);
  }
  template <bool SMALL> static DEVICE void store(const Held& held, u32 to, u32 lines) {
    const u32 line = thread() / ACROSS, own = to + line * 128 + (thread() % ACROSS * ELEMENTS * 2 ^ line % 8 * 16);
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i)
      if (IS_PANEL || i * STRIDE + line < lines) held.granules[i].template store<SMALL>(own + i * STRIDE * 128);
  }
};

// An operand that is not quantised is left to the loader.
template <bool IS_PANEL, u32 THREADS>
struct Widener<Unquantized, IS_PANEL, THREADS> {
  static constexpr u32 BYTES = 0;
  struct Held {};
  DEVICE Widener(const Quantized&, const Problem&, const Tile&, u32, u32, u32, u32) {}
  DEVICE void fetch(u32) const {}
  DEVICE Held read(u32) const { return {}; }
  DEVICE void store(Held, u32, u32) const {}
};

// Both operands of a block's tile. Each of PANELS warpgroups takes its own `part`, and a share of the rows.
struct Wideners {
  using OfPanel = Widener<PanelFormat, true, 128>;
  using OfRows = Widener<RowFormat, false, 128 * PANELS>;
  using Queue = char[OfRows::BYTES + PANELS * OfPanel::BYTES];
  OfPanel panel;
  OfRows rows;

  static DEVICE u32 own_panel() { return threadIdx.x / 128 % PANELS; }
  DEVICE Wideners(const Quantized (&operands)[2], const Problem& p, const Tile& part, u32 start, u32 first, u32 steps, Queue& queue)
      : panel(operands[0], p, part, first_matrix(part, start), first * DEPTH, WGRAD ? steps * DEPTH : p.k, address(queue) + OfRows::BYTES + own_panel() * OfPanel::BYTES),
        rows(operands[1], p, part, first_matrix(part, start), first * DEPTH, WGRAD ? steps * DEPTH : p.k, address(queue)) {}

  DEVICE void fetch(u32 turn) const { panel.fetch(turn), rows.fetch(turn); }

  // `meanwhile` runs while the panel's codes come from the queue.
  template <class Meanwhile> DEVICE void widen(u32 turn, u32 stage, u32 height, Meanwhile meanwhile) const {
    const OfPanel::Held held = panel.read(turn);
    meanwhile();
    panel.store(held, stage + own_panel() * PANEL_BYTES, 128), rows.store(rows.read(turn), stage + PANELS * PANEL_BYTES, height);
  }
};
