//! Describes tensors as TMA maps, with the dimensions that the templates give coordinates for.

use crate::codegen::layout::{ALIGNMENT, Address, Dimension, Layout};
use crate::codegen::{BLOCK_K, Descriptor, FRAGMENT_ROWS, Form, Pipeline, Plan, Shape, TmaMap, WG_COLS};

/// See `clipped` in `templates/ptx.cu`.
const CLIP: usize = 1 << 30;

pub fn aux(layout: &Layout) -> Descriptor {
    clipped(layout, FRAGMENT_ROWS)
}

/// The maps of A and then those of B. A map has one size of box, so an operand may need several.
pub fn operands(plan: &Plan, pipeline: &Pipeline, shape: &Shape, [a, b]: &[Layout; 2]) -> Vec<Descriptor> {
    let (key, sizes, step) = (&plan.key, shape.sizes, pipeline.height_step);
    let [loads_a, loads_b] = pipeline.stage.dequantizes.map(|dequantizes| !dequantizes);
    let k_major = |cols| k_major_weights(a, cols, pipeline.stage.a_bytes / WG_COLS);
    let mut maps = Vec::new();
    if key.b_is_mn_major() {
        maps.extend([Some(clipped(a, BLOCK_K)), Some(clipped(b, BLOCK_K / shape.cluster))]);
    } else {
        maps.push(loads_a.then(|| if key.a_is_mn_major() { n_major_weights(a, atom(plan)) } else { k_major(WG_COLS) }));
        if !key.a_is_mn_major() && plan.epilogue.product_halves() == 1 {
            let ends_in_one_half = (1..=WG_COLS as usize / 2).contains(&(sizes.cols % WG_COLS as usize));
            maps.push((loads_a && ends_in_one_half).then(|| k_major(WG_COLS / 2)));
        }
        // Each block of a cluster loads its share of the tile's rows.
        let most_rows = if key.form == Form::Wgrad { sizes.k } else { sizes.rows };
        maps.extend((step..=plan.scheduler.max_rows).step_by(step as usize).map(|height| {
            let is_used = loads_b && ((height - step) as usize) < most_rows;
            is_used.then(|| map(b, [(b.col, 128 / b.dtype.size() as u32), (b.line, height / shape.cluster)]))
        }));
    }
    maps.into_iter().map(|map| map.unwrap_or(Descriptor::Unused)).collect()
}

/// The columns of an MN-major operand that are loaded as one box. A box must not mix the halves of pairs in blocks.
pub fn atom(plan: &Plan) -> u32 {
    let has_pairs = plan.key.form == Form::Rows { n_major: true } && plan.epilogue.product_halves() == 2;
    if has_pairs && plan.key.interleave() == 32 { 32 } else { 64 }
}

/// Each dimension comes with its extent in a box, innermost first.
///
/// A map cannot be empty, so an empty tensor is mapped as a single zero. TMA fills in zeros all round it.
fn map<const RANK: usize>(layout: &Layout, dimensions: [(Dimension, u32); RANK]) -> Descriptor {
    let (address, element_bytes) =
        (if layout.is_empty() { Address::Zeros } else { layout.address }, layout.dtype.size());
    let mut map = TmaMap { address, element_bytes, rank: RANK, extents: [1; 5], strides: [0; 5], box_extents: [1; 5] };
    for (at, (Dimension { extent, stride }, in_box)) in dimensions.into_iter().enumerate() {
        let extent = if layout.is_empty() { 1 } else { extent };
        let stride = if extent == 1 { ALIGNMENT } else { stride * element_bytes };
        (map.extents[at], map.strides[at], map.box_extents[at]) = (extent as u64, stride as u64, in_box);
    }
    Descriptor::Tma(map)
}

/// Boxes of 128 bytes by `rows` rows, which stop at any row that the kernel names.
fn clipped(layout: &Layout, rows: u32) -> Descriptor {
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
fn k_major_weights(layout: &Layout, cols: u32, bytes: u32) -> Descriptor {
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
fn n_major_weights(layout: &Layout, atom: u32) -> Descriptor {
    let (col, half) = layout.across();
    map(layout, [(col, atom), (layout.line, BLOCK_K), (half, 1), (layout.batch, 1), (Dimension::SINGLE, 1)])
}
