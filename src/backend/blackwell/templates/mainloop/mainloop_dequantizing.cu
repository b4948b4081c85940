{{> dequantizing_warpgroup}}

// ---- The dequantizing mainloop ----
//
// Some scales multiply sums, and may change along K. So K is cut into *segments* in which they do not. Each segment's sum
// is added to accumulators in registers, while the next is being multiplied in the other buffer.

{{#if (eq promotes true)}}
constexpr u32 SCALE_BLOCK = 128;

// The float32 scales of one segment, for the slices that the warp loads. Past the tile's edges they repeat the last.
struct SegmentScales {
  float cols[2][2] = {};  // the thread's two of each slice
  ShuffledRowScales rows;

  DEVICE SegmentScales(const MainloopBase& of, u32 k_tile) {
    if (!of.work.k(of.p)) return;  // there are no scales, and the sum is zero
    const auto scale = [&](u32 side, u32 line) {
      const Scales& scales = of.operands.quantized[side].scales;
      return __ldg(static_cast<const float*>(scales.data) + scales.at(of.tile.group, line, k_tile * BLOCK_K / SCALE_BLOCK));
    };
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 at = loaded_slice(of.buffers.warp, i / 2) * SLICE + i % 2 * 8 + lane_id() / 4;
      cols[i / 2][i % 2] = scale(0, line_of(of.p, min(of.tile.col + at % WG_TILE_COLS, of.p.cols - 1), at / WG_TILE_COLS));
    }
    rows.load(of.tile, [&](u32 row) { return scale(1, row); });
  }

  // Of element `i` of one slice of fragment number `index`.
  DEVICE float of(u32 index, u32 which, u32 i) const { return cols[which][i / 2 % 2] * rows.of(index, i); }

  static DEVICE u32 k_tiles(const MainloopBase&) { return SCALE_BLOCK / BLOCK_K; }
};
{{else}}
// The values in the stages have their blocks' scales already. Only a tensor scale may change, halfway along K.
struct SegmentScales {
  DEVICE SegmentScales(const MainloopBase&, u32) {}
  DEVICE float of(u32, u32, u32) const { return 1.0f; }

  static DEVICE u32 k_tiles(const MainloopBase& of) {
    const u32 all = of.work.k_tiles(of.p), half = ceil_div(all, 2);
    return starts_second_half(of.operands.quantized[0].scales, of.p, half) ? half : all;
  }
};
{{/if}}

struct Mainloop : MainloopBase {
  using MainloopBase::MainloopBase;
  Accumulators acc;

  static DEVICE void extra_warpgroup(const Operands& operands, const Problem& p, u32 rank, u32) { dequantize<true>(operands, p, rank); }

  DEVICE void mma() {
    const Scales& of_a = operands.quantized[0].scales;
    const u32 k_tiles = work.k_tiles(p), length = SegmentScales::k_tiles(*this);
    clear(acc);
    issue(0, min(length, k_tiles));
#pragma unroll 1
    for (u32 first = 0; first < k_tiles; first += length) {
      const SegmentScales scales(*this, first);
      if (first + length < k_tiles) issue(first + length, min(first + 2 * length, k_tiles));
      if (starts_second_half(of_a, p, first)) rescale_first_half(acc, of_a, tile.group);
      add_segment(scales);
    }
    for_fragments([&](u32 index) { buffers.exchange(acc[0] + 8 * index, acc[1] + 8 * index); });
    apply_tensor_scales(acc, operands.quantized, p, tile, buffers.warp);
  }

  DEVICE void fragment(Fragment& to, u32 index) const { pick_fragment(to, acc, index); }

 private:
  template <class Visit> DEVICE void for_fragments(Visit visit) const {
#pragma unroll
    for (u32 index = 0; index < MAX_ROWS / FRAGMENT_ROWS; ++index)
      if (index * FRAGMENT_ROWS < tile.rows) visit(index);
  }

  DEVICE void add_segment(const SegmentScales& scales) {
    const u32 product = buffers.wait();
    for_fragments([&](u32 index) {
      Fragment slices;
      buffers.load(slices, product, index);
#pragma unroll
      for (u32 i = 0; i < 16; ++i) {
        float& sum = acc[i / 8][8 * index + i % 8];
        sum = fmaf(slices[i / 8][i % 8], scales.of(index, i / 8, i % 8), sum);
      }
    });
    buffers.sync();
  }
};
