//! One description for every tensor that a kernel touches, and the test of whether the kernel can address it.

use crate::common::device::DevicePtr;
use crate::ir::{Across, Along, Axes};
use crate::{DType, Pairs, Tensor};

/// TMA and `cp.async` want addresses and strides in multiples of this many bytes.
pub const ALIGNMENT: usize = 16;

/// Where a tensor starts. It becomes a number only at a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// So many bytes into a program's buffer, which itself starts `misalignment` bytes after a multiple of [`ALIGNMENT`].
    Buffer { buffer: usize, offset: usize, misalignment: u8 },
    /// So many bytes into the operation's workspace.
    Workspace(usize),
    /// 16 bytes of zeros, which stand in for an empty tensor.
    Zeros,
    /// The stream's tile counter.
    Counter,
    /// Where a kernel reports bad offsets.
    Fault,
    /// A traced kernel's tile order (0) and log (1).
    Trace(usize),
}

impl Address {
    pub fn misalignment_of(DevicePtr(address): DevicePtr) -> u8 {
        (address % ALIGNMENT as u64) as u8
    }

    pub fn is_aligned(self) -> bool {
        !matches!(self, Self::Buffer { offset, misalignment, .. } if (offset + usize::from(misalignment)) % ALIGNMENT != 0)
    }

    fn plus(mut self, bytes: usize) -> Self {
        if let Self::Buffer { offset, .. } | Self::Workspace(offset) = &mut self {
            *offset += bytes;
        }
        self
    }
}

/// Hands out parts of the workspace.
#[derive(Default)]
pub struct Workspace {
    pub bytes: usize,
}

impl Workspace {
    pub fn take(&mut self, bytes: usize) -> Address {
        let start = self.bytes.next_multiple_of(256);
        self.bytes = start + bytes;
        Address::Workspace(start)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Dimension {
    pub extent: usize,
    /// In elements.
    pub stride: usize,
}

impl Dimension {
    pub const SINGLE: Self = Self { extent: 1, stride: 0 };
}

/// A tensor as `[batch][line][col]`, where a column may be a pair. Weights have their `n` as columns and `k` as lines.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub address: Address,
    pub dtype: DType,
    pub batch: Dimension,
    pub line: Dimension,
    pub col: Dimension,
    pub half: Dimension,
    pub pairs: Pairs,
}

impl Layout {
    fn new(address: Address, dtype: DType, [batch, line, width]: [Dimension; 3], halves: usize, pairs: Pairs) -> Self {
        let (col, pairs) =
            (Dimension { extent: width.extent / halves, ..width }, if halves == 2 { pairs } else { Pairs::Halves });
        let half = Dimension { extent: halves, stride: pairs.block(col.extent) * col.stride };
        Self { address, dtype, batch, line, col, half, pairs }
    }

    /// An input or output with these axes. A weight gradient has a matrix for each group.
    pub fn of(tensor: &Tensor<Address>, axes: Axes, pairs: Pairs) -> Self {
        let dimension = |index: usize| Dimension { extent: tensor.shape[index], stride: tensor.strides[index] };
        let dimensions = match tensor.shape.len() {
            3 if axes.is_element() => [0, 1, 2].map(dimension),
            rank => [
                Dimension::SINGLE,
                if axes.along == Along::None { Dimension::SINGLE } else { dimension(0) },
                if axes.across == Across::None { Dimension::SINGLE } else { dimension(rank - 1) },
            ],
        };
        Self::new(tensor.data, tensor.dtype, dimensions, axes.halves(), pairs)
    }

    /// An operand `[rows, cols]`.
    pub fn matrix(tensor: &Tensor<Address>) -> Self {
        Self::of(tensor, Axes { along: Along::Row, across: Across::Col }, Pairs::Halves)
    }

    /// `w[groups, n, k]`
    pub fn weights(w: &Tensor<Address>, halves: usize, pairs: Pairs) -> Self {
        let dimensions = [0, 2, 1].map(|index| Dimension { extent: w.shape[index], stride: w.strides[index] });
        Self::new(w.data, w.dtype, dimensions, halves, pairs)
    }

    /// The one matrix that starts so many bytes in.
    pub fn matrix_at(&self, offset: usize) -> Self {
        Self { address: self.address.plus(offset), batch: Dimension::SINGLE, ..*self }
    }

    pub fn is_empty(&self) -> bool {
        self.batch.extent == 0 || self.line.extent == 0 || self.col.extent == 0
    }

    /// From the start of one matrix to its end. Those of a list may each have an allocation of their own.
    pub fn matrix_bytes(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let (col, half) = self.across();
        let last: usize = [self.line, col, half].iter().map(|along| (along.extent - 1) * along.stride).sum();
        (last + 1) * self.dtype.size()
    }

    pub fn is_interleaved(&self) -> bool {
        self.pairs != Pairs::Halves
    }

    /// The columns and their halves, where the columns are innermost. Interleaved pairs then count as one long run.
    pub fn across(&self) -> (Dimension, Dimension) {
        let Self { col, half, .. } = *self;
        if self.is_interleaved() {
            (Dimension { extent: 2 * col.extent, ..col }, Dimension::SINGLE)
        } else {
            (col, half)
        }
    }

    /// Whether its pairs, if it has any, lie like this.
    pub fn has(&self, pairs: Pairs) -> bool {
        self.half.extent == 1 || self.pairs == pairs
    }

    /// Whether a tensor map can describe it, with lines or else columns innermost.
    pub fn is_addressable(&self, lines_innermost: bool) -> bool {
        let (inner, outer) = if lines_innermost { (self.line, self.col) } else { (self.col, self.line) };
        let is_aligned = |Dimension { extent, stride }| {
            let bytes = stride.saturating_mul(self.dtype.size());
            extent == 1 || bytes % ALIGNMENT == 0 && (1..1 << 34).contains(&bytes)
        };
        // Interleaved pairs with the columns innermost are mapped as one run.
        let halves_start_well = self.is_interleaved() && !lines_innermost || is_aligned(self.half);
        self.address.is_aligned()
            && inner.stride == 1
            && is_aligned(outer)
            && is_aligned(self.batch)
            && halves_start_well
    }

    /// The same elements in the workspace, with the innermost dimension padded to whole `multiple`s of elements.
    pub fn packed(
        &self,
        workspace: &mut Workspace,
        dtype: DType,
        pairs: Pairs,
        lines_innermost: bool,
        multiple: usize,
    ) -> Self {
        let (cols, halves) = (self.col.extent, self.half.extent);
        let pairs = if halves == 2 { pairs } else { Pairs::Halves };
        let (line_stride, col_stride, run, batch_stride) = if lines_innermost {
            let pitch = self.line.extent.next_multiple_of(multiple);
            (1, pitch, cols, pitch * cols * halves)
        } else {
            let run = cols.next_multiple_of(multiple);
            (run * halves, 1, run, run * halves * self.line.extent)
        };
        Self {
            address: workspace.take(self.batch.extent * batch_stride * dtype.size()),
            dtype,
            batch: Dimension { stride: batch_stride, ..self.batch },
            line: Dimension { stride: line_stride, ..self.line },
            col: Dimension { stride: col_stride, ..self.col },
            half: Dimension { stride: pairs.block(run) * col_stride, ..self.half },
            pairs,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_ends_at_its_last_element() {
        let w = Tensor::new(Address::Zeros, DType::Bf16, &[3, 128, 40]);
        let n_major = Tensor { strides: [128 * 40, 1, 128].into_iter().collect(), ..w.clone() };
        for (halves, pairs) in [(1, Pairs::Halves), (2, Pairs::Halves), (2, "interleave:32".parse().unwrap())] {
            assert_eq!([&w, &n_major].map(|w| Layout::weights(w, halves, pairs).matrix_bytes()), [128 * 40 * 2; 2]);
        }
        let sliced =
            Tensor { strides: [64, 1].into_iter().collect(), ..Tensor::new(Address::Zeros, DType::F32, &[5, 8]) };
        assert_eq!(Layout::matrix(&sliced).matrix_bytes(), (4 * 64 + 8) * 4);
        assert_eq!(Layout::matrix(&Tensor::new(Address::Zeros, DType::F32, &[0, 8])).matrix_bytes(), 0);
    }
}
