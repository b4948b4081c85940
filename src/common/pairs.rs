//! How the two values of a `2*col` column lie in memory.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use crate::common::error::refuse;
use crate::{Error, Result};

/// How the two values of a `2*col` column lie in memory. It belongs to the checkpoint, not to the epilogue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Pairs {
    /// All first values, then all second ones.
    #[default]
    Halves,
    /// Blocks of so many first values and so many second ones, in turn.
    Interleave(NonZeroUsize),
}

impl Pairs {
    /// The length of a run of one half.
    pub(crate) fn block(self, cols: usize) -> usize {
        match self {
            Self::Halves => cols.max(1),
            Self::Interleave(block) => block.get(),
        }
    }

    /// Where `half` of `col` lies, among `cols` pairs.
    pub(crate) fn position(self, cols: usize, col: usize, half: usize) -> usize {
        let block = self.block(cols);
        (col / block * 2 + half) * block + col % block
    }
}

impl FromStr for Pairs {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.strip_prefix("interleave:").map(str::parse) {
            Some(Ok(block)) => Ok(Self::Interleave(block)),
            None if text == "halves" => Ok(Self::Halves),
            _ => refuse!(Argument, "`pairs` is `{text}`; expected `halves`, or `interleave:N` with N at least 1"),
        }
    }
}

impl fmt::Display for Pairs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Halves => f.write_str("halves"),
            Self::Interleave(block) => write!(f, "interleave:{block}"),
        }
    }
}
