//! Weights that are a list of matrices, one a group, each wherever it was allocated.
//!
//! One tensor map covers them all. Its group axis starts at the lowest and steps by the largest power of two that
//! divides their distances, and the kernel looks each group's step up in a table among its parameters.

use super::DevicePtr;
use crate::codegen::layout::{Address, Dimension, Layout};

/// `layout` stretched over all of the `places`, and each one's index in it. `None` if an index would not fit in 31 bits.
pub fn spanning(layout: Layout, places: &[DevicePtr]) -> Option<(Layout, Vec<usize>)> {
    let lowest = places.iter().map(|place| place.0).min()?;
    let step = 1 << places.iter().fold(1 << 30, |bits, place| bits | (place.0 - lowest)).trailing_zeros();
    let indices: Vec<_> = places.iter().map(|place| ((place.0 - lowest) / step) as usize).collect();
    let extent = indices.iter().max()?.checked_add(1).filter(|&extent| extent <= i32::MAX as usize)?;
    let batch = Dimension { extent, stride: step as usize / layout.dtype.size() };
    Some((Layout { address: Address::Given(DevicePtr(lowest)), batch, ..layout }, indices))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Pairs, Tensor};

    fn indices(places: &[u64]) -> Option<(usize, Vec<usize>)> {
        let layout =
            Layout::weights(&Tensor::new(Address::Zeros, DType::Bf16, &[places.len(), 8, 8]), 1, Pairs::Halves);
        let places: Vec<_> = places.iter().copied().map(DevicePtr).collect();
        spanning(layout, &places).map(|(layout, indices)| (2 * layout.batch.stride, indices))
    }

    #[test]
    fn the_step_divides_every_distance() {
        assert_eq!(indices(&[4096 + 1536, 4096, 4096 + 512]), Some((512, vec![3, 0, 1])));
        assert_eq!(indices(&[4096]), Some((1 << 30, vec![0])));
    }

    #[test]
    fn places_too_far_apart_for_their_step_are_not_spanned() {
        assert_eq!(indices(&[0, 16, 1 << 40]), None);
    }
}
