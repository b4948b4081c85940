//! Checks the outputs of a run against a reference, and makes random inputs to run on.

pub mod compare;
mod error_bound;
pub mod outcome;
pub mod random;
