{{> register_accumulators}}

// A mainloop whose product stays in registers until the epilogue has taken it.
struct RegisterMainloop : MainloopBase {
  using MainloopBase::MainloopBase;
  using Accumulators = ::Accumulators;

  static DEVICE auto fragments(const Accumulators& acc) {
    return [&acc](Fragment& to, u32 index) { pick_fragment(to, acc, index); };
  }
};
