//! The launches that sort tokens into rows, and that combine rows into tokens.

use super::{Buffers, Kernel, Step, Target};
use crate::Result;
use crate::codegen::abi::{Value, record};
use crate::codegen::helpers::{Helper, THREADS};
use crate::common::error::refuse;
use crate::program::{Combine, Route};

/// The kernel counts choices in 31 bits.
const MAX_CHOICES: usize = 1 << 30;

/// The blocks that share the counting of a large batch. Larger clusters would leave more multiprocessors unused.
const CLUSTER: usize = 4;

/// Up to so many ids, a block has all of its loads in flight at once, and a cluster would only add waits.
const COUNTED_ALONE: usize = 8192;

pub(super) fn route(route: &Route, buffers: Buffers, target: &Target) -> Result<Step> {
    let Route { ids, weights, offs, prob, tokens, choices, rows, copy } = route;
    let (helper, count) = (Helper::Route(ids.dtype), ids.count());
    if count > MAX_CHOICES {
        refuse!(Argument, "`topk_ids` has {count} elements; the limit is {MAX_CHOICES}");
    }
    // Every cluster reads all ids, so all should run at once. An eighth of the card may have no room for a whole one.
    let most_blocks = (7 * target.sms as usize / 8 / CLUSTER).max(1) * CLUSTER;
    let span = count.div_ceil(most_blocks).max(if copy.is_some() { 32 } else { helper.threads() as usize });
    let spans = count.div_ceil(span).max(1);
    let cluster = if target.arch.number() >= 90 && count > COUNTED_ALONE { CLUSTER } else { 1 };
    let [id_strides, weight_strides] = [ids, weights].map(|tensor| Value::from_iter(tensor.strides.iter().copied()));
    let (top, groups, weight_bytes) = (ids.shape[1], offs.count(), weights.dtype.size());
    let [ids, weights, ends, prob, tokens, choices, rows] =
        [ids, weights, offs, prob, tokens, choices, rows].map(|tensor| buffers.address(tensor.data));
    let (from, to) = copy.as_ref().map(|copy| (buffers.address(copy.from.data), buffers.address(copy.to.data))).unzip();
    let (from_pitch, chunks) = copy.as_ref().map_or((0, 0), |copy| (copy.from.strides[0] / 8, copy.to.shape[1] / 8));
    let routing = record! {
        ids, weights, id_strides, weight_strides, ends, prob, tokens, choices, rows, from, to, from_pitch, chunks,
        count, top, groups, span, cluster, weight_bytes,
    };
    let (kernel, blocks) = (Kernel::helper(helper), spans.next_multiple_of(cluster));
    let cluster = (cluster > 1).then_some(cluster as u32);
    Ok(Step::Launch { kernel, blocks, cluster, parameters: kernel.pack(&[routing]) })
}

/// Whether a routing's kernel can make this copy. It counts the chunks in 32 bits.
pub(super) fn can_copy(copy: &Combine, buffers: Buffers) -> bool {
    moves_chunks(copy, buffers) && copy.from.count() / 8 <= i32::MAX as usize
}

/// Whether all rows can be read and written in chunks of eight 16-bit elements.
fn moves_chunks(combine: &Combine, buffers: Buffers) -> bool {
    let (from, to) = (buffers.tensor(&combine.from), &combine.to);
    let is_chunked =
        from.data.is_aligned() && from.strides[1] == 1 && (from.strides[0] | to.shape[1]).is_multiple_of(8);
    is_chunked && from.dtype == to.dtype && from.dtype.size() == 2 && combine.addend.is_none() && combine.terms() > 0
}

/// As `combine.cu` numbers them.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Elements,
    Chunks,
    Scatter,
}

/// It `may_overlap` the kernel before it if it needs nothing from that one, which waits before it lets another start.
pub(super) fn combine(combine: &Combine, buffers: Buffers, may_overlap: bool) -> Option<Step> {
    let (from, to, width) = (buffers.tensor(&combine.from), buffers.tensor(&combine.to), combine.to.shape[1]);
    let (mode, index) = match &combine.inverse {
        _ if !moves_chunks(combine, buffers) => (Mode::Elements, combine.index.as_ref()),
        Some(inverse) => (Mode::Scatter, Some(inverse)),
        None => (Mode::Chunks, combine.index.as_ref()),
    };
    let (rows, terms) = index.map_or((to.shape[0], 1), |index| (index.shape[0], index.shape[1]));
    let threads = rows * if mode == Mode::Elements { width } else { width / 8 };
    let [addend, index] =
        [combine.addend.as_ref(), index].map(|tensor| tensor.map(|tensor| buffers.address(tensor.data)));
    let combination = record! {
        from: from.data, addend, index, to: to.data, row_stride: from.strides[0], col_stride: from.strides[1],
        rows, terms, width, from_type: from.dtype, to_type: to.dtype, mode: mode as usize,
        overlaps: may_overlap && mode == Mode::Chunks,
    };
    (to.count() > 0).then(|| Step::helper(Helper::Combine, threads.div_ceil(THREADS as usize), combination))
}
