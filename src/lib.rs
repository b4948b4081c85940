//! Fused, deterministic grouped GEMMs, generated from a few lines of text.
//!
//! An [`Epilogue`] says what to do with each element of a grouped product. A [`Call`] gives it tensors. The
//! [`cpu`] reference interprets the call; a [`gpu::Gpu`] compiles a kernel for it and launches that on your own
//! device pointers and stream.
//!
//! ```
//! use grouptile::{Call, DType, Epilogue, Tensor};
//!
//! let srelu = Epilogue::parse("epilogue srelu(acc[row, col]) { out h[row, col] = relu(acc) ** 2 }")?;
//! let x = Tensor::from_fn(DType::Bf16, &[3, 8], |_| 1.0)?;
//! let w = Tensor::from_fn(DType::Bf16, &[2, 1, 8], |index| if index < 8 { 0.5 } else { -0.5 })?;
//! let call = Call::linear(&srelu, x, w, Tensor::offsets(&[2, 1])?);
//!
//! let outputs = match grouptile::gpu::Gpu::open(0) {
//!     Ok(gpu) => gpu.run(&call)?,
//!     Err(_) => grouptile::cpu::run(&call)?,
//! };
//! assert_eq!(outputs[0].1.values().collect::<Vec<_>>(), [16.0, 16.0, 0.0]);
//! # Ok::<(), grouptile::Error>(())
//! ```
//!
//! A [`program::Layer`] describes a whole forward or backward pass, which [`gpu::Gpu::compile`] turns into an
//! executable. `examples/train.rs` runs a training step that way, and `docs/architecture.md` describes the stages inside.

mod backend;
mod call;
pub mod cli;
mod codegen;
mod common;
pub mod cpu;
mod driver;
pub mod gpu;
mod ir;
pub mod jit;
mod lang;
mod lower;
pub mod program;
#[cfg(feature = "python")]
mod python;
pub mod quant;
pub mod tune;

pub use backend::TileOrder;
pub use call::{Call, Operand, Options};
pub use codegen::{Plan, Tile};
pub use common::arch::Arch;
pub use common::dtype::DType;
pub use common::error::{Error, Result};
pub use common::pairs::Pairs;
pub use common::schedule::{Kernel, Reduce, Schedule};
pub use common::tensor::Tensor;
pub use ir::{Across, Along, Axes, Input, Output, Reduction};
pub use lang::epilogue::{Backward, Epilogue};
