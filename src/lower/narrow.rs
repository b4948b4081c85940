//! Lowers an adapter's narrow products to a pass over the rows, and a launch that adds up any slots of it.

use super::repack::Repacker;
use super::{Buffers, LoweredOp, Step, Target, routing};
use crate::call::Argument;
use crate::codegen::abi::{Value, record};
use crate::codegen::helpers::{Helper, NarrowKernel};
use crate::codegen::layout::Layout;
use crate::program::{Factor, Narrow, Op};
use crate::{Arch, Pairs};

/// The elements in the 16 bytes that a thread loads at once.
const CHUNK: usize = 8;

/// The most rows of a block. A gradient's bits depend on it. Short blocks end a pass evenly, but each part of a gradient
/// takes a slot. `a`'s gradient usually overlaps another kernel, which fills the card while its last long blocks finish.
fn span(pass: &Narrow) -> usize {
    match pass.gradient.as_ref().map(|gradient| gradient.of) {
        None => 128,
        Some(Factor::B) => 512,
        Some(Factor::A) => 1024,
    }
}

/// With fewer rows, a block would spend too much of its time on loading the factor.
const MIN_WHOLE_ROWS: usize = 48;

/// The span with which a projection's blocks can take whole rows and all run at once, on a card with Hopper's shared
/// memory. They then go from slab to slab together, so that gathered rows stay in L2.
fn whole_rows_span(pass: &Narrow, target: &Target) -> Option<usize> {
    let (room, groups) = (target.sms as usize * NarrowKernel::BLOCKS_PER_SM, pass.offs.count());
    let has_room = 2 * groups <= room && target.arch.shared_bytes(1) >= Arch::Sm90.shared_bytes(1);
    let suits = has_room && pass.gradient.is_none() && pass.x.shape[1] > 0;
    // A group wastes half a block on average, and this allows it three quarters. Any blocks too many only run late.
    let span = suits.then(|| pass.x.shape[0].div_ceil(room - 3 * groups / 4));
    span.filter(|span| (MIN_WHOLE_ROWS..=NarrowKernel::MAX_WHOLE_ROWS).contains(span))
}

/// What runs beside the pass starts as soon as there is room. Its last block waits for the pass, so from then on the pass's
/// sum may run too.
pub(super) fn lower(pass: &Narrow, buffers: Buffers, target: &Target) -> LoweredOp {
    let mut repacker = Repacker::new(Pairs::Halves);
    let [beside, sum_beside] = match &pass.beside {
        Some(Op::Narrow(beside)) => launches(beside, buffers, target, &mut repacker, [true, false]),
        Some(Op::Combine(combine)) => [routing::combine(combine, buffers, true), None],
        Some(_) => unreachable!("no other kernel can overlap"),
        None => [None, None],
    };
    let [own, sum] = launches(pass, buffers, target, &mut repacker, [false, beside.is_some()]);
    let steps = repacker.before.into_iter().chain([own, beside, sum, sum_beside].into_iter().flatten()).collect();
    LoweredOp { steps, workspace_bytes: repacker.workspace.bytes, main: None }
}

/// The pass and the sum of its slots, where they have work. Each `overlaps` the launch before it, or else waits for it.
fn launches(
    pass: &Narrow,
    buffers: Buffers,
    target: &Target,
    repacker: &mut Repacker,
    overlaps: [bool; 2],
) -> [Option<Step>; 2] {
    let Narrow { x, gather, copies, offs, projection, gradient, .. } = pass;
    let (rows, length, groups, ranks) = (x.shape[0], x.shape[1], offs.count(), pass.ranks());
    let (slabs, whole_rows) = (length.div_ceil(NarrowKernel::SLAB), whole_rows_span(pass, target));
    let (span, across) = whole_rows.map_or((span(pass), slabs), |span| (span, 1));

    let mut in_chunks = |matrix| repacker.zero_padded(Layout::matrix(&buffers.tensor(matrix)), false);
    let source = in_chunks(gather.as_ref().map_or(x, |(from, _)| from));
    let other = gradient.as_ref().map(|gradient| in_chunks(&gradient.other));
    let factor = projection.as_ref().map(|projection| buffers.tensor(&projection.factor));
    let has_ranks_inner = factor.as_ref().is_some_and(|factor| factor.strides[2] != 1);
    let factor =
        factor.map(|factor| repacker.zero_padded(Layout::weights(&factor, 1, Pairs::Halves), !has_ranks_inner));
    let factor_pitches = factor.map_or(Value::Zeros, |Layout { batch, line, col, .. }| {
        Value::from_iter([batch, if has_ranks_inner { line } else { col }].map(|along| along.stride / CHUNK))
    });
    let (scale, scale_type, number) = match projection.as_ref().map(|projection| &projection.scale) {
        Some(Argument::Tensor(scale)) => (Some(buffers.address(scale.data)), scale.dtype, 0.0),
        Some(&Argument::Number(number)) => (None, x.dtype, number as f32),
        None => (None, x.dtype, 0.0),
    };
    let (ends, gradient) = (repacker.offsets(&buffers.tensor(offs)), gradient.as_ref().map(|gradient| &gradient.to));

    let mut slots = |lines: usize| repacker.workspace.take(4 * slabs * lines * NarrowKernel::RANKS);
    let gradient_slots = gradient.filter(|_| rows > span).map(|_| slots(2 * (rows / span) * NarrowKernel::SLAB));
    let slots = (projection.is_some() && whole_rows.is_none()).then(|| slots(rows));
    let parameter = |overlaps: bool| {
        record! {
            x: source.address, x_pitch: source.line.stride / CHUNK, copy: copies.then(|| buffers.address(x.data)),
            index: gather.as_ref().map(|(_, index)| buffers.address(index.data)),
            other: other.map(|other| other.address), other_pitch: other.map_or(0, |other| other.line.stride / CHUNK),
            factor: factor.map(|factor| factor.address), factor_pitches: factor_pitches.clone(), has_ranks_inner,
            to: projection.as_ref().map(|projection| buffers.address(projection.to)), slots, scale, scale_type, number,
            gradient: gradient.map(|gradient| buffers.address(gradient.data)), gradient_slots,
            gradient_strides: gradient.map_or(Value::Zeros, |gradient| Value::from_iter(gradient.strides.iter().copied())),
            ends, rows, groups, ranks, length, chunks: length.div_ceil(CHUNK), slabs, span, overlaps,
        }
    };
    let launch = |projects, sums_gradient, blocks, overlaps| {
        let kernel = NarrowKernel { dtype: x.dtype, projects, sums_gradient, takes_whole_rows: whole_rows.is_some() };
        (blocks > 0).then(|| Step::helper(Helper::Narrow(kernel), blocks, parameter(overlaps)))
    };

    let of_projection = slots.map_or(0, |_| (rows * NarrowKernel::RANKS / CHUNK).div_ceil(NarrowKernel::THREADS));
    [
        launch(projection.is_some(), gradient.is_some(), (groups + 1 + rows / span) * across, overlaps[0]),
        launch(false, false, of_projection + gradient_slots.map_or(0, |_| groups * slabs), overlaps[1]),
    ]
}
