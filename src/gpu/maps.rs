//! Writes a tensor as the `TensorMap` of a back end: for Hopper with the dimensions that the templates give coordinates
//! for, and otherwise as an address and strides.

use super::DevicePtr;
use super::layout::{ALIGNMENT, Dimension, Layout};
use super::parameters::Struct;
use crate::Result;
use crate::call::Sizes;
use crate::common::schedule::Backend;
use crate::driver::Current;
use crate::plan::{DEPTH, FRAGMENT_ROWS, Form, PANEL, Plan, Shape};

/// See `clipped` in `templates/hopper/ptx.cu`.
const CLIP: usize = 1 << 30;

pub type TensorMap = [u64; 16];

/// What a kernel uses a tensor for.
#[derive(Clone, Copy)]
pub enum Role {
    /// An input or output of the epilogue.
    Stream,
    /// A weight gradient's operand, so many rows at a time.
    Summed(u32),
    /// A row GEMM's `x`, so many rows at a time.
    Rows(u32),
    /// Weights whose `k` is contiguous, so many columns by so many bytes at a time.
    Panel(u32, u32),
    /// Weights whose `n` is contiguous, so many columns at a time.
    TransposedPanel(u32),
}

impl Role {
    /// The maps of a GEMM's panels, and those of its rows. The copy engine needs one for each size of box, and each
    /// takes the host time, so there is `None` for a size that no tile has, and for an operand that is widened.
    pub fn of_operands(plan: &Plan, step: u32, shape: &Shape) -> [Vec<Option<Self>>; 2] {
        let Sizes { rows, cols, k, .. } = shape.sizes;
        let is_hopper = plan.variant.backend == Backend::Hopper;
        let panel = |cols| Self::Panel(cols, plan.variant.panel_bytes() / PANEL);
        let half = (1..=PANEL as usize / 2).contains(&(cols % PANEL as usize)).then_some(panel(PANEL / 2));
        let is_summed = plan.variant.has_transposed_rows();
        let panels = match plan.variant.form {
            _ if is_summed => vec![Some(Self::Summed(DEPTH))],
            Form::Rows { transposed: true } => vec![Some(Self::TransposedPanel(plan.atom()))],
            _ if is_hopper && plan.tile_cols() == PANEL => vec![Some(panel(PANEL)), half],
            _ => vec![Some(panel(PANEL))],
        };
        let heights = (step..=plan.walk.max_rows).step_by(step as usize);
        let tallest = if plan.variant.form == Form::Wgrad { k } else { rows };
        let rows = match (is_summed, is_hopper) {
            (true, _) => vec![Some(Self::Summed(DEPTH / shape.cluster))],
            (false, true) => heights
                .map(|height| (((height - step) as usize) < tallest).then_some(Self::Rows(height / shape.cluster)))
                .collect(),
            (false, false) => vec![Some(Self::Rows(step))],
        };
        let mut both = [panels, rows];
        for (roles, format) in both.iter_mut().zip(plan.variant.formats) {
            if is_hopper && format.is_some() && plan.variant.widens() {
                roles.fill(None);
            }
        }
        both
    }
}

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
    pub fn write(&self, backend: Backend, role: Role, to: &mut Struct) -> Result<()> {
        let Layout { batch, line, col, half, dtype, .. } = *self.layout;
        if backend == Backend::Hopper {
            to.map(match role {
                Role::Stream => self.clipped(FRAGMENT_ROWS),
                Role::Summed(rows) => self.clipped(rows),
                Role::Rows(rows) => self.encode([(col, self.elements(128)), (line, rows)]),
                Role::Panel(cols, bytes) => self.panel(cols, bytes),
                Role::TransposedPanel(atom) => self.transposed_panel(atom),
            }?);
        } else {
            let (inner, outer) = if let Role::Panel(..) = role { (line, col) } else { (self.across().0, line) };
            let plane = if half.extent > 1 { half } else { batch };
            to.pointer(if self.layout.is_empty() { self.zeros } else { self.base });
            to.longs(&[outer, plane, batch].map(|dimension| dimension.stride * dtype.size()));
            to.words(&[inner.extent, dtype.size()]);
        }
        Ok(())
    }

    fn elements(&self, bytes: u32) -> u32 {
        bytes / self.layout.dtype.size() as u32
    }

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
    fn clipped(&self, rows: u32) -> Result<TensorMap> {
        let ((col, half), size, line) = (self.across(), self.layout.dtype.size(), self.layout.line);
        let plane = if half.extent > 1 { half } else { self.layout.batch };
        // A single row may have any stride.
        let pitch = if line.extent > 1 { line.stride } else { ALIGNMENT };
        let along = |extent, stride| Dimension { extent, stride };
        let (clip, end, wrap) =
            (along(CLIP, pitch), along(line.extent + 1, pitch), along(CLIP + 1, (1 << 34) / size - pitch));
        self.encode([(col, 128 / size as u32), (clip, rows), (plane, 1), (end, 1), (wrap, 1)])
    }

    /// A panel of weights whose `k` is contiguous. The box gathers the first halves, then the second ones.
    fn panel(&self, cols: u32, bytes: u32) -> Result<TensorMap> {
        let Layout { batch, line, col, half, pairs, .. } = *self.layout;
        let (cols, block) = (cols / half.extent as u32, pairs.block(col.extent));
        let (within, blocks) = match self.layout.is_interleaved() {
            true => (block as u32, Dimension { extent: col.extent / block, stride: 2 * block * col.stride }),
            false => (cols, UNUSED),
        };
        let run = Dimension { extent: block, ..col };
        self.encode([
            (line, self.elements(bytes)),
            (run, within),
            (blocks, cols / within),
            (half, half.extent as u32),
            (batch, 1),
        ])
    }

    /// `atom` columns of weights whose `n` is contiguous, one stage deep.
    fn transposed_panel(&self, atom: u32) -> Result<TensorMap> {
        let (col, half) = self.across();
        self.encode([(col, atom), (self.layout.line, DEPTH), (half, 1), (self.layout.batch, 1), (UNUSED, 1)])
    }
}
