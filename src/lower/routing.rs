//! The launches that sort tokens into rows, and that combine rows into tokens.

use super::{Buffers, Kernel, Step, Target};
use crate::Result;
use crate::codegen::abi::{Value, record};
use crate::codegen::helpers::{Helper, THREADS};
use crate::common::error::refuse;
use crate::program::{Combine, Route};

/// The kernel counts choices in 31 bits.
const MAX_CHOICES: usize = 1 << 30;

/// The most blocks that every card with clusters allows in one.
const CLUSTER: usize = 8;

pub(super) fn route(route: &Route, buffers: Buffers, target: &Target) -> Result<Step> {
    let Route { ids, weights, offs, prob, tokens, choices, rows } = route;
    let (helper, count) = (Helper::Route(ids.dtype), ids.count());
    if count > MAX_CHOICES {
        refuse!(Argument, "`topk_ids` has {count} elements; the limit is {MAX_CHOICES}");
    }
    // Every cluster reads all ids, so more blocks than run at once would only repeat that.
    let most_blocks = (target.sms as usize / CLUSTER).max(1) * CLUSTER;
    let span = count.div_ceil(most_blocks).max(1).next_multiple_of(helper.threads() as usize);
    let spans = count.div_ceil(span).max(1);
    let cluster = if target.arch.number() >= 90 && spans > CLUSTER { CLUSTER } else { 1 };
    let [id_strides, weight_strides] = [ids, weights].map(|tensor| Value::from_iter(tensor.strides.iter().copied()));
    let (top, groups, weight_bytes) = (ids.shape[1], offs.count(), weights.dtype.size());
    let [ids, weights, ends, prob, tokens, choices, rows] =
        [ids, weights, offs, prob, tokens, choices, rows].map(|tensor| buffers.address(tensor.data));
    let routing = record! {
        ids, weights, id_strides, weight_strides, ends, prob, tokens, choices, rows, count, top, groups, span, cluster,
        weight_bytes,
    };
    let (kernel, blocks) = (Kernel::helper(helper), spans.next_multiple_of(cluster));
    let cluster = (cluster > 1).then_some(cluster as u32);
    Ok(Step::Launch { kernel, blocks, cluster, parameters: kernel.pack(&[routing]) })
}

/// As `combine.cu` numbers them.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Elements,
    Chunks,
    Scatter,
}

pub(super) fn combine(combine: &Combine, buffers: Buffers) -> Option<Step> {
    let (from, to, width) = (buffers.tensor(&combine.from), buffers.tensor(&combine.to), combine.to.shape[1]);
    let is_chunked = from.data.is_aligned() && from.strides[1] == 1 && (from.strides[0] | width).is_multiple_of(8);
    let is_plain = from.dtype == to.dtype && from.dtype.size() == 2 && combine.addend.is_none() && combine.terms() > 0;
    let (mode, index) = match &combine.inverse {
        _ if !is_chunked || !is_plain => (Mode::Elements, combine.index.as_ref()),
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
    };
    (to.count() > 0).then(|| Step::helper(Helper::Combine, threads.div_ceil(THREADS as usize), combination))
}
