// ---- Outputs that are quantised on the way out ----

constexpr u32 QUANT_BUFFER_BYTES = {{quant_buffer_bytes}};

extern __shared__ __align__(1024) char all_shared[];

template <class F, u32 HALVES>
struct QuantizedOutput {
  static constexpr u32 BLOCK = F::BLOCK ? F::BLOCK : 8;

  static DEVICE float outer_scale(const Destination& to) { return F::BLOCK && !F::HAS_TENSOR_SCALE ? 1.0f : to.given.at<F>(0); }

  // Stores a run at element `at` of row `first + below`.
  static DEVICE void store(const Destination& to, const Encoded<F>& encoded, u32 first, u32 below, u32 at, bool exists) {
    encoded.store_packed(ptr_add(to.packed + mul_wide(first, to.pitch), below * u32(to.pitch) + at / F::PER_BYTE), exists);
    store_scale<F>(to.scales, (first + below) * to.scales.line + at / BLOCK * to.scales.block, encoded.scale, exists && F::BLOCK && at % BLOCK == 0);
  }

  // Writes zeros to the rows from `from` on, and copies a tensor scale that the caller gave into the output.
  static DEVICE void clear(const Destination& to, const Problem& p, u32 from, u64 thread, u64 threads) {
    const Encoded<F> zeros(to, Run{}, 0.0f, outer_scale(to));
    if (thread == 0 && F::HAS_TENSOR_SCALE) *to.scales.of_tensor = canonical(outer_scale(to));
    store_scale<F>(to.scales, 0, zeros.scale, thread == 0 && !F::BLOCK);
#pragma unroll 1
    for (u64 row = from + thread / 32; row < p.rows; row += threads / 32)
#pragma unroll 1
      for (u32 at = 8 * lane_id(); at < HALVES * p.cols; at += 8 * 32) store(to, zeros, row, 0, at, true);
  }
};
