//! The random Hadamard transform, which spreads an outlier over its block. It is orthogonal, so the product of two
//! transformed operands is that of the operands themselves. `quantize.cu` rounds in the same order.

pub const LENGTH: usize = 16;

/// A bit for each element that is negated first. These are the fixed signs of Transformer Engine.
pub const SIGNS: u32 = 0b1101_0111_1110_1000;

pub fn transform(block: &mut [f32; LENGTH]) {
    for (at, value) in block.iter_mut().enumerate() {
        *value *= if SIGNS >> at & 1 == 1 { -0.25 } else { 0.25 };
    }
    for distance in [1, 2, 4, 8] {
        for low in (0..LENGTH).filter(|low| low & distance == 0) {
            let (a, b) = (block[low], block[low + distance]);
            (block[low], block[low + distance]) = (a + b, a - b);
        }
    }
}
