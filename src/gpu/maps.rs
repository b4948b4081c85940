//! Tensor maps, each with the dimensions that the templates give coordinates for.

use super::DevicePtr;
use super::driver::Current;
use super::layout::{ALIGNMENT, Dimension, Layout};
use crate::Result;
use crate::plan::{FRAGMENT_ROWS, PANEL};

/// The length of one stage along the products.
const DEPTH: u32 = 64;

/// See `clipped` in `templates/hopper/ptx.cu`.
const CLIP: usize = 1 << 30;

pub type TensorMap = [u64; 16];

/// A tensor with its address known.
pub struct Mapper<'a> {
    pub current: &'a Current,
    pub layout: &'a Layout,
    pub base: DevicePtr,
    /// 16 bytes of zeros. A map cannot be empty, so an empty tensor is mapped as one zero, with zeros all round it.
    pub zeros: DevicePtr,
}

const UNUSED: Dimension = Dimension { extent: 1, stride: 0 };

impl Mapper<'_> {
    /// Each dimension with its extent in a box, innermost first.
    fn encode<const N: usize>(&self, dimensions: [(Dimension, u32); N]) -> Result<TensorMap> {
        let (size, is_empty) = (self.layout.dtype.size(), self.layout.is_empty());
        let extents = dimensions.map(|(dimension, _)| if is_empty { 1 } else { dimension.extent as u64 });
        let strides: [_; N] =
            std::array::from_fn(|i| if extents[i] == 1 { ALIGNMENT } else { dimensions[i].0.stride * size } as u64);
        let base = if is_empty { self.zeros } else { self.base };
        self.current.tensor_map(base, size, &extents, &strides[1..], &dimensions.map(|(_, length)| length))
    }

    /// The columns and their halves, where the columns are innermost.
    fn across(&self) -> (Dimension, Dimension) {
        let Layout { col, half, .. } = *self.layout;
        if self.layout.is_interleaved() { (Dimension { extent: 2 * col.extent, ..col }, UNUSED) } else { (col, half) }
    }

    /// Boxes of 128 bytes by `rows` rows, which stop at any row that the kernel names.
    pub fn clipped(&self, rows: u32) -> Result<TensorMap> {
        let ((col, half), size, line) = (self.across(), self.layout.dtype.size(), self.layout.line);
        let plane = if half.extent > 1 { half } else { self.layout.batch };
        // A single row may have any stride.
        let pitch = if line.extent > 1 { line.stride } else { ALIGNMENT };
        let along = |extent, stride| Dimension { extent, stride };
        let (clip, end, wrap) =
            (along(CLIP, pitch), along(line.extent + 1, pitch), along(CLIP + 1, (1 << 34) / size - pitch));
        self.encode([(col, 128 / size as u32), (clip, rows), (plane, 1), (end, 1), (wrap, 1)])
    }

    pub fn stream(&self) -> Result<TensorMap> {
        self.clipped(FRAGMENT_ROWS)
    }

    /// One of `shares` equal parts of a weight gradient's stage.
    pub fn summed_rows(&self, shares: u32) -> Result<TensorMap> {
        self.clipped(DEPTH / shares)
    }

    /// `rows` rows of a row GEMM's `x`, one stage deep.
    pub fn rows(&self, rows: u32) -> Result<TensorMap> {
        self.encode([(self.layout.col, DEPTH), (self.layout.line, rows)])
    }

    /// A panel of weights whose `k` is contiguous. The box gathers the first halves, then the second ones.
    pub fn panel(&self) -> Result<TensorMap> {
        let Layout { batch, line, col, half, pairs, .. } = *self.layout;
        let (cols, block) = (PANEL / half.extent as u32, pairs.block(col.extent));
        let (within, blocks) = match self.layout.is_interleaved() {
            true => (block as u32, Dimension { extent: col.extent / block, stride: 2 * block * col.stride }),
            false => (cols, UNUSED),
        };
        let run = Dimension { extent: block, ..col };
        self.encode([(line, DEPTH), (run, within), (blocks, cols / within), (half, half.extent as u32), (batch, 1)])
    }

    /// `atom` columns of weights whose `n` is contiguous, one stage deep.
    pub fn transposed_panel(&self, atom: u32) -> Result<TensorMap> {
        let (col, half) = self.across();
        self.encode([(col, atom), (self.layout.line, DEPTH), (half, 1), (self.layout.batch, 1), (UNUSED, 1)])
    }
}
