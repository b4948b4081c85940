//! Which weights a small batch's GEMM fetches into L2 ahead of their use.

use crate::Pairs;
use crate::call::Prefetch;
use crate::codegen::abi::{Value, record};
use crate::codegen::cost;
use crate::codegen::layout::{ALIGNMENT, Address, Layout};

/// The kernel's `Prefetch`. `own` is its weights, if they are a stack.
pub fn lower(Prefetch { ids, next }: &Prefetch<Address>, own: Option<&Layout>, blocks: usize) -> Value {
    let top = if ids.count() > 0 { ids.shape[1] } else { 0 };
    let pieces = |w: Option<&Layout>, bytes| w.and_then(|w| pieces(w, bytes, top, 32 * blocks)).unwrap_or(Value::Zeros);
    let next = next.as_ref().map(|next| Layout::weights(next, 1, Pairs::Halves));
    record! {
        ids: ids.data, id_stride: ids.strides[1] * ids.dtype.size(), id_bytes: ids.dtype.size(),
        own: pieces(own, cost::PREFETCH_BYTES), next: pieces(next.as_ref(), cost::PREFETCH_BYTES),
    }
}

/// About so many `bytes` of the first token's experts, as a piece for each lane. The pieces are spread evenly, since a
/// GEMM ends with its slowest tile. Weights that are copied before their use, or whose matrices overlap, are not fetched.
fn pieces(w: &Layout, bytes: usize, top: usize, lanes: usize) -> Option<Value> {
    let matrix_bytes = w.line.extent * w.col.extent * w.half.extent * w.dtype.size();
    let matrix_stride = w.batch.stride * w.dtype.size();
    let is_in_place = matches!(w.address, Address::Buffer { .. }) && w.address.is_aligned();
    if !is_in_place || !matrix_stride.is_multiple_of(ALIGNMENT) || !(1..=matrix_stride).contains(&matrix_bytes) {
        return None;
    }
    let choices = top.min(32);
    let per_choice = lanes.checked_div(choices)?;
    let piece_stride = matrix_bytes.checked_div(per_choice)? / ALIGNMENT * ALIGNMENT;
    let piece_bytes = piece_stride.min(bytes / lanes / ALIGNMENT * ALIGNMENT);
    (piece_bytes > 0)
        .then(|| record! { weights: w.address, matrix_stride, piece_stride, choices, per_choice, piece_bytes })
}
