using Policy = DefaultPolicy;

{{> pipeline}}

{{> wgmma_16bit}}

// ---- The 16-bit mainloop: TMA loads both operands ----

struct Mainloop : Mainloop16Bit {
  using Mainloop16Bit::Mainloop16Bit;
};
