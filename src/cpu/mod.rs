//! The CPU reference: the oracle for the kernels, and what runs where there is no GPU.
//!
//! It interprets the same lowered IR as the kernels are emitted from, rounding each operation to float32 (or float64,
//! for float64 operands). Reductions are accumulated in float64 in row order, so they never depend on the threads.

mod interpret;
mod product;

use std::ops::Range;

use crate::call::{Checked, Operands, group_ends};
use crate::{Call, Error, Result, Tensor};

/// Rows that one task works on. It is fixed, so that results do not depend on the number of threads.
const CHUNK: usize = 128;

/// Calls with less work than this are not worth a thread's start.
const PARALLEL_FROM: usize = 1 << 16;

/// Runs a call, and gives its outputs by name, in the epilogue's order.
pub fn run<D: AsRef<[u8]>>(call: &Call<D>) -> Result<Vec<(String, Tensor)>> {
    let call = borrowed(call)?;
    let checked = Checked::new(&call)?;
    let sizes = checked.sizes;
    let ends = call.offs.as_ref().map_or(Ok(vec![sizes.rows]), |offs| group_ends(offs, sizes.rows))?;
    let groups = ranges(&ends);

    // A pool of its own for each call: a global one would not survive a fork.
    let threads = if sizes.rows * sizes.cols < PARALLEL_FROM / (1 + sizes.k / 256) { 1 } else { 0 };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.map_err(|cause| Error::Unavailable(format!("cannot start the CPU's threads: {cause}")))?.install(
        || match &call.operands {
            Operands::Stored(stored) => interpret::run(&checked, stored, &groups),
            Operands::Linear { x, w } => {
                let (Some(x), Some(w)) = (x.plain(), w.plain()) else {
                    return Err(Error::Unavailable("the CPU does not multiply quantised operands".into()));
                };
                interpret::run(&checked, &product::linear(x, w, &groups)?.view(), &groups)
            }
            Operands::Wgrad { dy, x } => {
                let stacked: Vec<_> = (1..=sizes.groups).map(|group| group * sizes.k).collect();
                interpret::run(&checked, &product::wgrad(dy, x, &groups)?.view(), &ranges(&stacked))
            }
        },
    )
}

/// The call on borrowed bytes, if each tensor has enough of them.
pub(crate) fn borrowed<D: AsRef<[u8]>>(call: &Call<D>) -> Result<Call<&[u8]>> {
    call.try_map(|name, tensor| Ok(tensor.readable(name)?.view()))
}

fn ranges(ends: &[usize]) -> Vec<Range<usize>> {
    [0].iter().chain(ends).zip(ends).map(|(&start, &end)| start..end).collect()
}

/// Cuts `rows` into runs of at most [`CHUNK`].
fn chunks(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(CHUNK).map(move |start| start..rows.end.min(start + CHUNK))
}

/// Splits the first `length` bytes off `bytes`.
fn split_off<'a>(bytes: &mut &'a mut [u8], length: usize) -> &'a mut [u8] {
    let (front, rest) = std::mem::take(bytes).split_at_mut(length);
    *bytes = rest;
    front
}
