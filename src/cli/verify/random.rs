//! Seeded data whose products are exact in float32, in any order of summation.
//!
//! Every value lies on a grid of 1/32, times a power of two. So the CPU and the GPU give the epilogue the very same
//! numbers, and neither can fall on the other side of a kink.

use fastrand::Rng;

use crate::cli::job::{Extents, Job, Role};
use crate::{Call, DType, Result, Tensor};

/// Values are drawn from a table of this many, which is much quicker than drawing each afresh.
const TABLE: usize = 1 << 12;

pub fn call(job: &Job, extents: Extents, seed: u64) -> Result<Call<Vec<u8>>> {
    let mut rng = Rng::with_seed(seed);
    let depth = if job.is_wgrad() { extents.rows / extents.groups } else { extents.widths.k };
    let scale = 0.5f64.powi(depth.max(1).ilog2() as i32 / 2);
    job.typical(extents, |role, dtype, shape| match role {
        Role::Offs => offsets(extents, &mut rng),
        Role::Seed => Ok(Tensor::new(seed.to_le_bytes().into(), dtype, shape)),
        Role::X => drawn(dtype, shape, &mut rng, normal),
        Role::Factor => drawn(dtype, shape, &mut rng, |rng| scale * normal(rng)),
        Role::Input(input) if input.axes.is_element() || input.default == Some(0.0) => {
            drawn(dtype, shape, &mut rng, normal)
        }
        // Scales, weights and the like may be divided by, or have their root taken.
        Role::Input(_) => drawn(dtype, shape, &mut rng, |rng| f64::from(rng.u8(16..48)) / 32.0),
    })
}

/// Cuts the rows at random places, so that a few groups are large and many are small.
fn offsets(Extents { groups, rows, .. }: Extents, rng: &mut Rng) -> Result<Tensor> {
    let mut ends: Vec<_> = (1..groups).map(|_| rng.usize(..=rows)).chain([rows]).collect();
    ends.sort_unstable();
    Tensor::from_fn(DType::I32, &[groups], |group| ends[group] as f64)
}

fn drawn(dtype: DType, shape: &[usize], rng: &mut Rng, draw: impl Fn(&mut Rng) -> f64) -> Result<Tensor> {
    let (table, mut tensor) = (Tensor::from_fn(dtype, &[TABLE], |_| draw(rng))?, Tensor::zeros(dtype, shape)?);
    for element in tensor.data.chunks_exact_mut(dtype.size()) {
        element.copy_from_slice(&table.data[rng.usize(..TABLE) * dtype.size()..][..dtype.size()]);
    }
    Ok(tensor)
}

/// Within 4 deviations, so that bf16 holds it exactly.
fn normal(rng: &mut Rng) -> f64 {
    let value = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
    (value.clamp(-4.0, 4.0) * 32.0).round() / 32.0
}
