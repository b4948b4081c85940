{{> register_accumulators}}

// A mainloop whose product stays in registers until the epilogue has taken it.
struct RegisterMainloop : MainloopBase {
  using MainloopBase::MainloopBase;
  using Accumulators = ::Accumulators;

  DEVICE void fragment(const Accumulators& acc, Fragment& to, u32 index) const { pick_fragment(to, acc, index); }
};
