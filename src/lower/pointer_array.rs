//! Pointer-array weights: a matrix for each group, wherever it was allocated.
//!
//! One tensor map covers them all. Its group axis steps by the largest power of two that divides their offsets, and the
//! kernel looks each group's index up in a table among its parameters.

use crate::codegen::layout::{Dimension, Layout};

/// `layout` stretched over the matrices at these `offsets`, and each one's index in it. `None` if an index would not
/// fit in 31 bits.
pub fn spanning(layout: Layout, offsets: &[usize]) -> Option<(Layout, Vec<usize>)> {
    let step = 1 << offsets.iter().fold(1usize << 30, |bits, offset| bits | offset).trailing_zeros();
    let indices: Vec<_> = offsets.iter().map(|offset| offset / step).collect();
    let extent = indices.iter().max()?.checked_add(1).filter(|&extent| extent <= i32::MAX as usize)?;
    Some((Layout { batch: Dimension { extent, stride: step / layout.dtype.size() }, ..layout }, indices))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codegen::layout::Address;
    use crate::{DType, Pairs, Tensor};

    fn indices(offsets: &[usize]) -> Option<(usize, Vec<usize>)> {
        let layout =
            Layout::weights(&Tensor::new(Address::Zeros, DType::Bf16, &[offsets.len(), 8, 8]), 1, Pairs::Halves);
        spanning(layout, offsets).map(|(layout, indices)| (2 * layout.batch.stride, indices))
    }

    #[test]
    fn the_step_divides_every_offset() {
        assert_eq!(indices(&[1536, 0, 512]), Some((512, vec![3, 0, 1])));
        assert_eq!(indices(&[0]), Some((1 << 30, vec![0])));
    }

    #[test]
    fn matrices_too_far_apart_for_their_step_are_not_spanned() {
        assert_eq!(indices(&[0, 16, 1 << 40]), None);
    }
}
