using Policy = DefaultPolicy;

{{> pipeline}}

// ---- The 16-bit mainloop: one chain of accumulators in tensor memory, from which the epilogue takes its fragments ----

struct Mainloop : MainloopBase {
  using MainloopBase::MainloopBase;
  u32 product;

  DEVICE void mma() {
    issue(0, work.k_tiles(p));
    product = buffers.wait();
  }

  // The last fragment's exchange frees the buffer for the consumer's next tile.
  DEVICE void fragment(Fragment& to, u32 index) const {
    buffers.load(to, product, index);
    buffers.exchange(to[0], to[1]);
    if constexpr (INTERLEAVED_N_MAJOR) deinterleave(to);
  }
};
