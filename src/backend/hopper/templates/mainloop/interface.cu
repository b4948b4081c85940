// ---- What the kernel asks of a mainloop ----
//
// Each mainloop's file defines a `Policy`, which sizes the pipeline, then includes the pipeline, and then defines a
// `Mainloop`. A consumer warpgroup makes one of those for each tile. It has:
//
//   Accumulators               what a thread keeps of the product
//   mma(acc)                   multiplies the tile, and in ping-pong then lets the other consumer start
//   fragments(acc)             what `run_epilogue` takes the product from
//   ScaleProducer              what the producer warp adds to each stage after TMA's loads
//   extra_warpgroup(...)       all the work of the fourth warpgroup, if the policy has one

{{> policy}}
