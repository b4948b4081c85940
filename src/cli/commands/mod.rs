//! What each command does.

pub mod cache;
pub mod doctor;
pub mod inspect;
pub mod run;
pub mod schedule;
mod snapshot;
pub mod step;
pub mod tune;
