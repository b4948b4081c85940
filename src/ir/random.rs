//! The numbers that `uniform()` draws. `epilogue/random.cu` is the same for the GPU, and neither may ever change.
//!
//! Threefry gives each row a key, which is work that a kernel does once a tile. Only the few instructions that mix a
//! column into that key are left for each element.

/// A row's key at one place in the text.
#[derive(Clone, Copy, Debug)]
pub struct RowKey([u32; 2]);

impl RowKey {
    pub fn new(seed: u64, place: u32, row: u32) -> Self {
        Self(threefry([seed as u32, (seed >> 32) as u32], [row, place]))
    }

    /// A multiple of 2^-23 in [0, 1).
    pub fn uniform(self, col: u32) -> f32 {
        let bits = mix(mix(col ^ self.0[0]).wrapping_add(self.0[1]));
        f32::from_bits(bits >> 9 | 1f32.to_bits()) - 1.0
    }
}

/// Threefry-2x32-20, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
fn threefry([low, high]: [u32; 2], counter: [u32; 2]) -> [u32; 2] {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    let keys = [low, high, low ^ high ^ 0x1bd1_1bda];
    let [mut a, mut b] = [counter[0].wrapping_add(low), counter[1].wrapping_add(high)];
    for injection in 1..=5 {
        for rotation in ROTATIONS[(injection - 1) % 2] {
            a = a.wrapping_add(b);
            b = b.rotate_left(rotation) ^ a;
        }
        a = a.wrapping_add(keys[injection % 3]);
        b = b.wrapping_add(keys[(injection + 1) % 3]).wrapping_add(injection as u32);
    }
    [a, b]
}

/// A bijection in which each bit depends on all, with the constants of MurmurHash3's finaliser.
fn mix(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threefry_gives_its_published_answers() {
        assert_eq!(threefry([0; 2], [0; 2]), [0x6b20_0159, 0x99ba_4efe]);
        assert_eq!(threefry([u32::MAX; 2], [u32::MAX; 2]), [0x1cb9_96fc, 0xbb00_2be7]);
        assert_eq!(threefry([0x1319_8a2e, 0x0370_7344], [0x243f_6a88, 0x85a3_08d3]), [0xc492_3a9c, 0x483d_f7a0]);
    }
}
