//! From a call to CUDA C, in all that the back ends share. Nothing here needs a GPU or knows which back ends exist.
//!
//! A [`KernelKey`] says which kernel a call needs. A [`Plan`] holds every number that the kernel is built from, and
//! raises every error that a user can cause. Emitting only writes those numbers into the holes of `templates/`.

pub mod abi;
mod backend;
pub mod cost;
mod emit;
pub mod epilogue;
pub mod helpers;
mod key;
pub mod layout;
pub mod parameters;
mod plan;
pub mod quantized;
mod scheduler;
mod shared_memory;
mod templates;
pub mod tiling;
pub mod tma;

pub use backend::{Backend, Cards, LaunchAttributes, Mainloop, TensorCores, TmaMap};
pub use key::{Form, KernelKey, Written};
pub use plan::{Block, Gemm, Pipeline, Plan, Stage};
pub use scheduler::{Shape, Tile, TileScheduler};
pub use shared_memory::SharedMemory;
pub(crate) use templates::embed;
pub use templates::{Templates, merged};

/// The rows of a fragment, which is what the epilogue takes from a mainloop at a time.
pub const FRAGMENT_ROWS: u32 = 16;

/// The rows that share one slot of a reduction.
pub const SUBTILE: u32 = 32;

/// The product's columns in a warpgroup tile, which is the part of a block's tile that one warpgroup computes.
pub const WG_COLS: u32 = 128;

/// The length of a k-tile of 16-bit operands.
pub const BLOCK_K: u32 = 64;

pub const KIB: u32 = 1024;
