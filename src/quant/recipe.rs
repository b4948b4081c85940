//! How a tensor is quantised to its format. A [`Precision`](super::Precision) follows the training recipes of
//! Transformer Engine and torchao, which depart from the formats' own rules by what the tensor is to its GEMM.

use super::{Format, Scale};

/// What a tensor is quantised for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// For the caller, by the format's own rules.
    Stored,
    Weights,
    /// The activations or gradients that a GEMM multiplies by weights.
    Rows,
    /// One group's share of an operand of a weight gradient, whose blocks run along the rows that are summed.
    Summed,
}

/// The elements that share a computed scale which is wider than a block: NVFP4's second, or the only one of `fp8_tensor`
/// and `fp8_row`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Tensor,
    /// One matrix of a stack, or one group.
    Matrix,
    Line,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recipe {
    pub format: Format,
    pub role: Role,
}

impl From<Format> for Recipe {
    fn from(format: Format) -> Self {
        Self { format, role: Role::Stored }
    }
}

impl Recipe {
    /// Whether a power of two is rounded up to be a scale, so that no value saturates.
    pub fn rounds_scales_up(self) -> bool {
        self.role != Role::Stored && self.format.parts().1 == Scale::E8m0
    }

    /// A GEMM's operands have scopes that keep each row's results from depending on other rows, and each group's on
    /// other groups.
    pub fn scope(self) -> Option<Scope> {
        match (self.format, self.role) {
            (Format::Fp8Row, _) | (Format::Nvfp4, Role::Rows) => Some(Scope::Line),
            (Format::Nvfp4, Role::Weights | Role::Summed) => Some(Scope::Matrix),
            (format, _) => format.has_tensor_scale().then_some(Scope::Tensor),
        }
    }

    /// The lines that a block covers. A square one gives a weight and its transpose the same values. In NVFP4, each of
    /// its lines has a copy of the scale.
    pub fn block_lines(self) -> usize {
        match (self.format, self.role, self.format.run()) {
            (Format::Fp8Block128x128, _, Some(side)) | (Format::Nvfp4, Role::Weights, Some(side)) => side,
            _ => 1,
        }
    }

    /// Whether each block first gets the [random Hadamard transform](super::hadamard).
    pub fn is_transformed(self) -> bool {
        (self.format, self.role) == (Format::Nvfp4, Role::Summed)
    }

    /// Whether a gradient's values are rounded stochastically.
    pub fn is_stochastic(self) -> bool {
        matches!((self.format, self.role), (Format::Nvfp4, Role::Rows | Role::Summed))
    }
}
