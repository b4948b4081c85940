//! Which elements share a scale.

use std::fmt;
use std::ops::Range;

use crate::Result;
use crate::common::error::refuse;

/// The elements that share a scale. Those at a matrix's edge may be fewer.
#[derive(Clone, Copy)]
pub enum Block {
    Tensor,
    Row,
    /// So many neighbours in a row.
    Run(usize),
    /// So many rows by so many columns of one matrix.
    Square(usize),
}

impl Block {
    /// The shape of the scales of the tensor `name`, which has this `shape`.
    pub fn grid(self, name: &str, shape: &[usize]) -> Result<Vec<usize>> {
        Ok(match (self, shape) {
            (Self::Tensor, [_, ..]) => Vec::new(),
            (Self::Row, [rows @ .., _]) => [rows, &[1]].concat(),
            (Self::Run(length), [rows @ .., k]) => [rows, &[k.div_ceil(length)]].concat(),
            (Self::Square(side), [stack @ .., n, k]) => [stack, &[n.div_ceil(side), k.div_ceil(side)]].concat(),
            (Self::Square(_), _) => refuse!(Argument, "`{name}` has shape {shape:?}; expected [..., n, k]"),
            _ => refuse!(Argument, "`{name}` has shape {shape:?}; expected [..., k]"),
        })
    }

    /// Cuts a tensor that has a [`grid`](Self::grid) into runs of neighbours that share a block, and gives each with
    /// that block. Both are counted in row-major order.
    pub fn runs(self, shape: &[usize]) -> impl Iterator<Item = (Range<usize>, usize)> + use<> {
        let extent = |from_last| shape.iter().nth_back(from_last).copied().unwrap_or(1);
        let (n, k) = (extent(1), extent(0));
        let rows = if shape.contains(&0) { 0 } else { shape.iter().rev().skip(1).product() };
        let length = if let Self::Run(length) | Self::Square(length) = self { length } else { k };
        (0..rows).flat_map(move |row| {
            let line = match self {
                Self::Tensor => 0,
                Self::Row | Self::Run(_) => row,
                Self::Square(side) => row / n * n.div_ceil(side) + row % n / side,
            };
            let runs = (0..k).step_by(length).map(move |col| row * k + col..row * k + k.min(col + length));
            runs.zip(line * k.div_ceil(length)..)
        })
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor => f.write_str("the whole"),
            Self::Row => f.write_str("each row"),
            Self::Run(length) => write!(f, "each block of 1 x {length}"),
            Self::Square(side) => write!(f, "each block of {side} x {side}"),
        }
    }
}
