{{> dequantizing_warpgroup}}

{{> wgmma_16bit}}

// ---- The dequantizing mainloop: 16-bit, on what the extra warpgroup has written ----

struct Mainloop : Mainloop16Bit {
  using Mainloop16Bit::Mainloop16Bit;

  DEVICE void mma(Accumulators& acc) const {
    const Scales& of_a = operands.quantized[0].scales;
    Mainloop16Bit::mma(acc, [&](u32 k_tile) {
      if (starts_second_half(of_a, p, k_tile)) wgmma_wait_all(acc), rescale_first_half(acc, of_a, tile.group);
    });
    apply_tensor_scales(acc, operands.quantized, p, tile, warp);
  }

  static DEVICE void extra_warpgroup(const Operands& operands, const Problem& p, u32 rank, u32) { dequantize<false>(operands, p, rank); }
};
