//! Lowers an adapter's projection to kernels of its own: one over slabs of the columns, and one that adds up their slots.

use super::repack::Repacker;
use super::{Buffers, LoweredOp, Step};
use crate::Pairs;
use crate::call::Argument;
use crate::codegen::abi::{Value, record};
use crate::codegen::helpers::{Helper, Projector};
use crate::codegen::layout::Layout;
use crate::program::Projection;

/// The elements in the 16 bytes that a thread loads at once.
const CHUNK: usize = 8;

/// The rows of a block that sums no gradient.
const SPAN: usize = 512;

/// Whether blocks that each take a whole group fill the card.
pub(super) fn can_sum_gradient(projection: &Projection, sms: u32) -> bool {
    projection.factor.shape[0] * projection.x.shape[1].div_ceil(Projector::SLAB) >= 2 * sms as usize
}

pub(super) fn lower(projection: &Projection, buffers: Buffers) -> LoweredOp {
    let Projection { x, gather, copies, factor, offs, scale, to, gradient } = projection;
    let (rows, &[groups, ranks, length]) = (x.shape[0], &factor.shape[..]) else {
        unreachable!("its call was checked")
    };
    let (projector, slabs) = (Projector::new(x.dtype, ranks), length.div_ceil(Projector::SLAB));
    let mut repacker = Repacker::new(Pairs::Halves);
    let source = buffers.tensor(gather.as_ref().map_or(x, |(from, _)| from));
    let source = repacker.zero_padded(Layout::matrix(&source), false);
    let (scale, scale_type, number) = match scale {
        Argument::Tensor(scale) => (Some(buffers.address(scale.data)), scale.dtype, 0.0),
        Argument::Number(number) => (None, x.dtype, *number as f32),
    };
    let parameter = record! {
        x: source.address, x_pitch: source.line.stride / CHUNK, copy: copies.then(|| buffers.address(x.data)),
        index: gather.as_ref().map(|(_, index)| buffers.address(index.data)), ends: repacker.offsets(&buffers.tensor(offs)),
        factor: buffers.address(factor.data), factor_strides: Value::from_iter(factor.strides.iter().copied()),
        other: gradient.as_ref().map(|(other, _)| buffers.address(other.data)),
        other_strides: Value::from_iter(gradient.as_ref().map_or(vec![0; 2], |(other, _)| other.strides.clone())),
        gradient: gradient.as_ref().map(|&(_, to)| buffers.address(to)),
        slots: repacker.workspace.take(4 * slabs * rows * projector.padded_ranks()), to: buffers.address(*to),
        scale, scale_type, number, rows, groups, ranks, length, chunks: length.div_ceil(CHUNK), slabs, span: SPAN,
    };
    let parts = groups + 1 + if gradient.is_some() { 0 } else { rows / SPAN };
    let sum = Helper::SumSlabs(projector);
    let launches = [
        (Helper::Project(projector), parts * slabs),
        (sum, (rows * projector.padded_ranks() / 2).div_ceil(sum.threads() as usize)),
    ];
    let Repacker { workspace, before: mut steps, .. } = repacker;
    for (helper, blocks) in launches.into_iter().filter(|&(_, blocks)| blocks > 0) {
        steps.push(Step::helper(helper, blocks, parameter.clone()));
    }
    LoweredOp { steps, workspace_bytes: workspace.bytes, main: None }
}
