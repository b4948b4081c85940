//! Describes tensors as TMA maps, with the dimensions that the templates give coordinates for.

use crate::call::Side;
use crate::codegen::abi::Value;
use crate::codegen::layout::{ALIGNMENT, Address, Dimension, Layout};
use crate::codegen::{BLOCK_K, FRAGMENT_ROWS, Form, Pipeline, Plan, Shape, TmaMap, WG_COLS};

/// See `clipped` in `templates/ptx.cu`.
const CLIP: usize = 1 << 30;

pub fn aux(layout: &Layout) -> Value {
    clipped(layout, FRAGMENT_ROWS)
}

fn pipeline(plan: &Plan) -> &Pipeline {
    &plan.gemm.as_ref().expect("only a GEMM has operands").pipeline
}

/// The number of maps of A and of B. A map has one size of box, so a K-major B has one for each height, and a K-major A
/// without pairs has a second for half a warpgroup tile.
pub fn counts(plan: &Plan) -> [usize; 2] {
    let of_a = if plan.key.a_is_mn_major() { 1 } else { plan.epilogue.tiles_per_fragment() };
    let of_b = if plan.key.b_is_mn_major() { 1 } else { plan.scheduler.max_rows / pipeline(plan).height_step };
    [of_a as usize, of_b as usize]
}

/// A map that no tile of this problem uses is left as zeros, since each takes the host time at every launch.
pub fn operands(plan: &Plan, shape: &Shape, [a, b]: &[Layout; 2]) -> [Value; 2] {
    let (key, sizes, Pipeline { stage, height_step: step, .. }) = (&plan.key, shape.sizes, *pipeline(plan));
    let [loads_a, loads_b] =
        [Side::A, Side::B].map(|side| !stage.dequantizes[side as usize] && key.gathers != Some(side));
    let ends_in_one_half = (1..=WG_COLS as usize / 2).contains(&(sizes.cols % WG_COLS as usize));
    let most_rows = if key.form == Form::Wgrad { sizes.k } else { sizes.rows };
    let of_a = |index: usize| match index {
        _ if !loads_a => Value::Zeros,
        _ if key.b_is_mn_major() => clipped(a, BLOCK_K),
        _ if key.a_is_mn_major() => n_major_weights(a, atom(plan)),
        1 if !ends_in_one_half => Value::Zeros,
        _ => k_major_weights(a, WG_COLS >> index, stage.a_bytes / WG_COLS),
    };
    // Each block of a cluster loads its share of B.
    let of_b = |index: usize| match index {
        _ if !loads_b => Value::Zeros,
        _ if key.b_is_mn_major() => clipped(b, BLOCK_K / shape.cluster),
        _ if index * step as usize >= most_rows => Value::Zeros,
        _ => map(b, [(b.col, 128 / b.dtype.size() as u32), (b.line, (index as u32 + 1) * step / shape.cluster)]),
    };
    let [maps_of_a, maps_of_b] = counts(plan);
    [(0..maps_of_a).map(of_a).collect(), (0..maps_of_b).map(of_b).collect()]
}

/// The columns of an MN-major operand that are loaded as one box. A box must not mix the halves of pairs in blocks.
pub fn atom(plan: &Plan) -> u32 {
    let has_pairs = plan.key.form == Form::Rows { n_major: true } && plan.epilogue.product_halves() == 2;
    if has_pairs && plan.key.interleave() == 32 { 32 } else { 64 }
}

/// Each dimension comes with its extent in a box, innermost first.
///
/// A map cannot be empty, so an empty tensor is mapped as a single zero. TMA fills in zeros all round it.
fn map<const RANK: usize>(layout: &Layout, dimensions: [(Dimension, u32); RANK]) -> Value {
    let (address, element_bytes) =
        (if layout.is_empty() { Address::Zeros } else { layout.address }, layout.dtype.size());
    let (extents, strides, box_extents, allocated_bytes) = ([1; 5], [0; 5], [1; 5], layout.matrix_bytes());
    let mut map = TmaMap { address, element_bytes, rank: RANK, extents, strides, box_extents, allocated_bytes };
    for (at, (Dimension { extent, stride }, in_box)) in dimensions.into_iter().enumerate() {
        let extent = if layout.is_empty() { 1 } else { extent };
        let stride = if extent == 1 { ALIGNMENT } else { stride * element_bytes };
        (map.extents[at], map.strides[at], map.box_extents[at]) = (extent as u64, stride as u64, in_box);
    }
    Value::TmaMap(map)
}

/// Boxes of 128 bytes by `rows` rows, which stop at any row that the kernel names.
fn clipped(layout: &Layout, rows: u32) -> Value {
    let ((col, half), size, line) = (layout.across(), layout.dtype.size(), layout.line);
    let plane = if half.extent > 1 { half } else { layout.batch };
    // A single row may have any stride.
    let pitch = if line.extent > 1 { line.stride } else { ALIGNMENT };
    let along = |extent, stride| Dimension { extent, stride };
    let (clip, end, wrap) =
        (along(CLIP, pitch), along(line.extent + 1, pitch), along(CLIP + 1, (1 << 34) / size - pitch));
    map(layout, [(col, 128 / size as u32), (clip, rows), (plane, 1), (end, 1), (wrap, 1)])
}

/// Boxes of `cols` columns by `bytes` along K. With pairs, a box has the first halves and then the second ones.
fn k_major_weights(layout: &Layout, cols: u32, bytes: u32) -> Value {
    let Layout { batch, line, col, half, pairs, dtype, .. } = *layout;
    let (cols, block) = (cols / half.extent as u32, pairs.block(col.extent));
    let (within, blocks) = match layout.is_interleaved() {
        true => (block as u32, Dimension { extent: col.extent / block, stride: 2 * block * col.stride }),
        false => (cols, Dimension::SINGLE),
    };
    let (along_k, run) = (bytes / dtype.size() as u32, Dimension { extent: block, ..col });
    map(layout, [(line, along_k), (run, within), (blocks, cols / within), (half, half.extent as u32), (batch, 1)])
}

/// Boxes of `atom` columns by one k-tile.
fn n_major_weights(layout: &Layout, atom: u32) -> Value {
    let (col, half) = layout.across();
    map(layout, [(col, atom), (layout.line, BLOCK_K), (half, 1), (layout.batch, 1), (Dimension::SINGLE, 1)])
}
