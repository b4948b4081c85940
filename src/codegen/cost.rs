//! The cost model: the choices that depend on a problem's shape. But for [`COPIED_FROM_N`] they are arguments of the
//! launch, and cause no compile.

/// Rows of `x` that `band auto` keeps in L2 while the weights stream past.
const BAND_BYTES: usize = 20 << 20;

/// With a very long k no band stays in L2, and only tiles that run side by side share their loads. In a band of one,
/// those would never share weights.
const LEAST_BAND: usize = 4;

/// The tiles that run side by side then make about a square.
const SQUARE_BAND: usize = 8;

/// A block that loads all of its tile's rows itself waits on L2, and takes so much longer than one that shares them.
const UNSHARED_COST: f64 = 1.25;

/// `fc1` gathers more slowly than it loads, for each column of the product. From this width on, a sorted copy of the
/// tokens costs less.
pub const COPIED_FROM_N: usize = 1024;

/// The weights that a small batch's GEMM fetches while it waits for the kernel ahead.
pub const PREFETCH_BYTES: usize = 12 << 20;

/// The blocks in a cluster, for a product that is `blocks` wide. A block past the last column takes as long as any.
pub fn cluster(blocks: usize) -> u32 {
    if blocks.next_multiple_of(2) as f64 > blocks as f64 * UNSHARED_COST { 1 } else { 2 }
}

/// The row tiles in a band, if each has `rows` rows, the product has `cols` columns, and both are `k_bytes` bytes long.
///
/// A group's weights are read from memory once for each band, unless they stay in L2 themselves. If they do, a tall
/// band gains nothing, and its rows are more likely to be pushed out.
pub fn band(rows: usize, cols: usize, k_bytes: usize) -> usize {
    let fitting = BAND_BYTES / k_bytes.max(1);
    let most = if cols <= fitting { SQUARE_BAND } else { usize::MAX };
    (fitting / rows).clamp(LEAST_BAND, most)
}
