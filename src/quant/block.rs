//! Which elements share a scale.

use std::fmt;

use crate::Result;
use crate::error::refuse;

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

    /// The block of each element of a tensor that has a [`grid`](Self::grid). Both are counted in row-major order.
    pub fn of_element(self, shape: &[usize]) -> impl Fn(usize) -> usize + use<> {
        let extent = |from_last| shape.iter().nth_back(from_last).copied().unwrap_or(1);
        let (n, k) = (extent(1), extent(0));
        move |index| {
            let (row, col) = (index / k, index % k);
            match self {
                Self::Tensor => 0,
                Self::Row => row,
                Self::Run(length) => row * k.div_ceil(length) + col / length,
                Self::Square(side) => (row / n * n.div_ceil(side) + row % n / side) * k.div_ceil(side) + col / side,
            }
        }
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
