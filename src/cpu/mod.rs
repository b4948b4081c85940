//! The CPU reference: the oracle for the kernels, and what runs where there is no GPU.
//!
//! It interprets the same lowered IR as the kernels are emitted from, rounding each operation to float32 (or float64,
//! for float64 operands). Reductions are accumulated in float64 in row order, so they never depend on the threads.

mod formats;
mod interpret;
mod product;
mod program;

use std::ops::Range;

use program::Memory;
pub use program::execute;

use crate::call::{Checked, LowRank, Operands, Side, group_ends};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::ir::random::RowKey;
use crate::program::Program;
use crate::{Call, Error, Result, Tensor};

/// Rows that one task works on. It is fixed, so that results do not depend on the number of threads.
const CHUNK: usize = 128;

/// Calls with less work than this are not worth a thread's start.
const PARALLEL_FROM: usize = 1 << 16;

type View<'a> = Tensor<&'a [u8]>;

/// Runs a call, and gives its outputs by name, as [`Call::outputs`] lists them.
pub fn run<D: AsRef<[u8]>>(call: &Call<D>) -> Result<Vec<(String, Tensor)>> {
    let (program, arguments) = Program::of_call(&borrowed(call)?)?;
    let mut memory = Memory::after(&program, arguments)?;
    Ok(program.results.parts().map(|(name, part)| (name, part.with_data(memory.take(part)))).collect())
}

/// The same for a call that needs no row statistic.
fn run_stage(call: &Call<&[u8]>) -> Result<Vec<(String, Tensor)>> {
    let checked = Checked::new(call, Environment::read()?)?;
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
                let (x, w) = (formats::activations(call, x)?, formats::weights(call, w)?);
                let mut product = product::linear(&x.view(), &w.view(), &groups)?;
                if let Some(LowRank { rows, cols }) = &call.low_rank {
                    let (first, second) = (product.view(), product::linear(rows, cols, &groups)?);
                    product = Tensor::from_fn(first.dtype, &first.shape, |at| first.at(at) + second.view().at(at))?;
                }
                interpret::run(&checked, &product.view(), &groups)
            }
            Operands::Wgrad { dy, x } => {
                let dy = formats::summed(&checked, Side::B, dy, &groups)?;
                let x = formats::summed(&checked, Side::A, x, &groups)?;
                let groups = formats::summed_groups(call, &groups);
                let stacked: Vec<_> = (1..=sizes.groups).map(|group| group * sizes.k).collect();
                interpret::run(&checked, &product::wgrad(&dy.view(), &x.view(), &groups)?.view(), &ranges(&stacked))
            }
        },
    )
}

/// The call on borrowed bytes, if each tensor has enough of them.
pub(crate) fn borrowed<D: AsRef<[u8]>>(call: &Call<D>) -> Result<Call<&[u8]>> {
    if call.group_offsets.is_some() {
        refuse!(Argument, "the matrices on the host are listed; expected one stack");
    }
    call.try_map(|name, tensor| Ok(tensor.readable(name)?.view()))
}

/// The key of a row's random numbers at one place.
fn row_key(call: &Call<&[u8]>, place: u32, row: usize) -> RowKey {
    let seed = call.seed.as_ref().and_then(|seed| seed.data.first_chunk()).map_or(0, |&seed| u64::from_le_bytes(seed));
    RowKey::new(seed, place, call.choices.as_ref().map_or(row as u32, |choices| choices.at(row) as u32))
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
