//! The types that every stage shares. Nothing here imports from another folder.

pub mod arch;
pub mod determinism;
pub mod device;
pub mod dtype;
pub mod environment;
pub mod error;
pub mod loader;
pub mod once;
pub mod pairs;
pub mod schedule;
pub mod tensor;
pub mod words;
