//! Writes a C struct field by field, for a kernel's parameter.

use super::DevicePtr;
use crate::codegen::layout::Address;

pub type TensorMap = [u64; 16];

#[derive(Clone)]
pub struct Struct {
    bytes: Vec<u8>,
    alignment: usize,
}

impl Default for Struct {
    /// With room for most, so that it need not grow.
    fn default() -> Self {
        Self { bytes: Vec::with_capacity(1000), alignment: 1 }
    }
}

impl Struct {
    /// Pads to a multiple of `alignment`, as before or after a nested struct.
    pub fn align(&mut self, alignment: usize) -> &mut Self {
        self.alignment = self.alignment.max(alignment);
        self.bytes.resize(self.bytes.len().next_multiple_of(alignment), 0);
        self
    }

    /// Fields of type `u32`. Calls are checked so that their sizes fit.
    pub fn words(&mut self, words: &[usize]) -> &mut Self {
        self.align(4);
        words.iter().for_each(|&word| self.bytes.extend_from_slice(&(word as u32).to_le_bytes()));
        self
    }

    /// Fields of type `u64`.
    pub fn longs(&mut self, longs: &[usize]) -> &mut Self {
        self.align(8);
        longs.iter().for_each(|&long| self.bytes.extend_from_slice(&(long as u64).to_le_bytes()));
        self
    }

    pub fn float(&mut self, float: f32) -> &mut Self {
        self.words(&[float.to_bits() as usize])
    }

    pub fn pointer(&mut self, pointer: DevicePtr) -> &mut Self {
        self.longs(&[pointer.0 as usize])
    }

    pub fn map(&mut self, map: TensorMap) -> &mut Self {
        self.align(64).bytes.extend_from_slice(map.map(u64::to_le_bytes).as_flattened());
        self
    }

    /// A nested struct, whose addresses are now known.
    pub fn draft(&mut self, draft: &Draft, resolve: impl Fn(Address) -> DevicePtr) -> &mut Self {
        let start = self.align(8).bytes.len();
        self.bytes.extend_from_slice(&draft.fields.bytes);
        for &(at, address) in &draft.blanks {
            self.bytes[start + at..][..8].copy_from_slice(&resolve(address).0.to_le_bytes());
        }
        self.align(8)
    }

    /// The struct, padded to its size.
    pub fn finish(&mut self) -> &[u8] {
        &self.align(self.alignment).bytes
    }
}

/// A struct that is written before its addresses are known.
#[derive(Clone, Default)]
pub struct Draft {
    pub fields: Struct,
    blanks: Vec<(usize, Address)>,
}

impl Draft {
    /// A pointer, which is null without an address.
    pub fn address(&mut self, address: Option<Address>) -> &mut Self {
        let at = self.fields.align(8).bytes.len();
        self.blanks.extend(address.map(|address| (at, address)));
        self.fields.longs(&[0]);
        self
    }
}
