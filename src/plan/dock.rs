//! Lays out the buffers through which tensors as large as the product pass.

use super::{FRAGMENT_ROWS, Form, Variant};
use crate::DType;
use crate::ir::Formula;

/// An input or output with a value at every element.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub is_output: bool,
    /// Among the inputs, or among the wanted outputs.
    pub index: usize,
    pub dtype: DType,
    pub halves: u32,
    /// Its place in a unit's buffer.
    pub offset: u32,
}

impl Stream {
    /// Of one unit: 16 rows by 64 columns.
    pub fn bytes(&self) -> u32 {
        FRAGMENT_ROWS * 64 * self.halves * self.dtype.size() as u32
    }
}

#[derive(Clone, Debug)]
pub struct Dock {
    pub streams: Vec<Stream>,
    /// For each consumer.
    pub buffers: u32,
    /// Units in a buffer.
    pub parcel: u32,
    /// Whether the loop over fragments is.
    pub unrolled: bool,
}

impl Dock {
    pub fn unit_bytes(&self) -> u32 {
        self.streams.iter().map(|stream| stream.offset + stream.bytes()).fold(1024, u32::max)
    }

    pub fn fetched_bytes(&self) -> u32 {
        self.streams.iter().filter(|stream| !stream.is_output).map(Stream::bytes).sum()
    }

    pub fn buffer_bytes(&self) -> u32 {
        self.parcel * self.unit_bytes()
    }

    /// One consumer's buffers and their barriers.
    pub fn bytes(&self) -> u32 {
        self.buffers * (self.buffer_bytes() + 16) + 8
    }
}

/// The inputs that are read, then the outputs.
///
/// An output takes the place of an input of its own shape where it can. Each thread then overwrites only what it has
/// itself read, so the warps need no barrier in between.
pub fn streams(formula: &Formula, variant: &Variant, reads: &[bool]) -> Vec<Stream> {
    let is_streamed = |index: usize| reads[index] && (index > 0 || variant.form == Form::Stored);
    let inputs = formula.inputs.iter().zip(&variant.inputs).enumerate().filter(|&(index, _)| is_streamed(index));
    let inputs = inputs.filter_map(|(index, (input, dtype))| Some((false, index, input.axes, (*dtype)?)));
    let outputs = formula.outputs.iter().zip(variant.outputs.iter().flatten()).enumerate();
    let outputs = outputs.filter_map(|(index, (output, written))| Some((true, index, output.axes, written.dtype()?)));

    let (mut streams, mut vacant, mut end) = (Vec::new(), Vec::<Stream>::new(), 0);
    for (is_output, index, axes, dtype) in inputs.chain(outputs).filter(|(_, _, axes, _)| axes.is_element()) {
        let mut stream = Stream { is_output, index, dtype, halves: axes.halves() as u32, offset: end };
        let is_alike = |input: &Stream| input.halves == stream.halves && input.dtype.size() == dtype.size();
        match vacant.iter().position(is_alike).filter(|_| is_output) {
            Some(at) => stream.offset = vacant.remove(at).offset,
            None => end += stream.bytes(),
        }
        vacant.extend((!is_output).then_some(stream));
        streams.push(stream);
    }
    streams
}
