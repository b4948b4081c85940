//! The layout of a block's shared memory. One list of fields gives both the size that the planner checks and the CUDA
//! `struct Shared`, in which the compiler checks every offset.

use serde_json::{Value, json};

#[derive(Clone, Debug, Default)]
pub struct SharedMemory {
    /// Each field's name, its declaration in CUDA, and its offset.
    fields: Vec<(&'static str, &'static str, u32)>,
    /// Where the struct ends, and the quantisation buffers start.
    end: u32,
    quant_bytes: u32,
}

impl SharedMemory {
    /// Adds a field, unless it has no bytes. Fields must come in an order that needs no padding between them.
    pub fn field(mut self, name: &'static str, declaration: &'static str, bytes: u32) -> Self {
        self.fields.extend((bytes > 0).then_some((name, declaration, self.end)));
        self.end += bytes;
        self
    }

    /// Ends the layout with the buffers of the quantised outputs.
    pub fn quant_buffers(self, bytes: u32) -> Self {
        Self { end: self.end.next_multiple_of(if bytes > 0 { 16 } else { 1 }), quant_bytes: bytes, ..self }
    }

    /// Moves those buffers up, so that the whole takes `bytes`.
    pub fn padded_to(self, bytes: u32) -> Self {
        Self { end: self.end.max(bytes - self.quant_bytes), ..self }
    }

    pub fn bytes(&self) -> u32 {
        self.end + self.quant_bytes
    }

    pub fn holes(&self) -> Value {
        let field =
            |(name, declaration, offset): &_| json!({ "name": name, "declaration": declaration, "offset": offset });
        json!({ "shared_fields": self.fields.iter().map(field).collect::<Vec<_>>(), "shared_bytes": self.end })
    }
}
