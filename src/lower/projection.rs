//! Lowers an adapter's projection to a kernel of its own, which can also make the sorted copy of the rows.

use super::repack::Repacker;
use super::{Buffers, LoweredOp, Step};
use crate::Pairs;
use crate::call::Argument;
use crate::codegen::FRAGMENT_ROWS;
use crate::codegen::abi::record;
use crate::codegen::helpers::{Helper, Projector};
use crate::codegen::layout::Layout;
use crate::program::Projection;

/// The elements in the 16 bytes that a thread loads at once.
const CHUNK: usize = 8;

pub(super) fn lower(projection: &Projection, buffers: Buffers) -> LoweredOp {
    let Projection { x, gather, copies, factor, offs, scale, to } = projection;
    let (rows, &[groups, ranks, k]) = (x.shape[0], &factor.shape[..]) else { unreachable!("its call was checked") };
    let mut repacker = Repacker::new(Pairs::Halves);
    let source = buffers.tensor(gather.as_ref().map_or(x, |(from, _)| from));
    let source = repacker.zero_padded(Layout::matrix(&source), false);
    let lines = repacker.zero_padded(Layout::weights(&buffers.tensor(factor), 1, Pairs::Halves), true);
    let (scale, scale_type, number) = match scale {
        Argument::Tensor(scale) => (Some(buffers.address(scale.data)), scale.dtype, 0.0),
        Argument::Number(number) => (None, x.dtype, *number as f32),
    };
    let parameter = record! {
        x: source.address, index: gather.as_ref().map(|(_, index)| buffers.address(index.data)),
        copy: copies.then(|| buffers.address(x.data)), factor: lines.address, ends: repacker.offsets(&buffers.tensor(offs)),
        to: buffers.address(*to), scale, scale_type, number, rows, groups, ranks, chunks: k.div_ceil(CHUNK),
        x_pitch: source.line.stride / CHUNK, group_pitch: lines.batch.stride / CHUNK, rank_pitch: lines.col.stride / CHUNK,
    };
    let helper = Helper::Project(Projector::new(x.dtype, ranks));
    let warps = rows / FRAGMENT_ROWS as usize + groups + 1;
    let Repacker { workspace, before: mut steps, .. } = repacker;
    steps.push(Step::helper(helper, warps.div_ceil(helper.threads() as usize / 32), parameter));
    LoweredOp { steps, workspace_bytes: workspace.bytes, main: None }
}
