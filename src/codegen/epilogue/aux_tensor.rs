//! Auxiliary tensors: inputs and outputs that are as large as the product. They pass through shared memory.

use crate::DType;
use crate::codegen::{FRAGMENT_ROWS, Form, KernelKey};
use crate::ir::Formula;

#[derive(Clone, Copy, Debug)]
pub struct AuxTensor {
    pub is_output: bool,
    /// Among the inputs, or among the wanted outputs.
    pub index: usize,
    pub dtype: DType,
    pub halves: u32,
    /// Where it starts in the buffer of an epilogue tile.
    pub offset: u32,
}

impl AuxTensor {
    /// Of one epilogue tile, which is 16 rows by 64 columns.
    pub fn bytes(&self) -> u32 {
        FRAGMENT_ROWS * 64 * self.halves * self.dtype.size() as u32
    }
}

/// One warpgroup's buffers for the auxiliary tensors. A schedule's `buffers` line sets their count.
#[derive(Clone, Copy, Debug)]
pub struct EpilogueStages {
    pub count: u32,
    /// The epilogue tiles in one stage, and the bytes of each.
    pub tiles_per_stage: u32,
    pub tile_bytes: u32,
}

impl EpilogueStages {
    pub fn stage_bytes(self) -> u32 {
        self.tiles_per_stage * self.tile_bytes
    }

    pub fn bytes(self) -> u32 {
        self.count * self.stage_bytes()
    }
}

/// The inputs that are read, and then the outputs.
///
/// An output takes the place of an input of its own shape where it can. Each thread then overwrites only what it has
/// itself read, so the warps need no barrier in between.
pub fn lay_out(formula: &Formula, key: &KernelKey, reads: &[bool]) -> Vec<AuxTensor> {
    let is_loaded = |index: usize| reads[index] && (index > 0 || key.form == Form::Stored);
    let inputs = formula.inputs.iter().zip(&key.inputs).enumerate().filter(|&(index, _)| is_loaded(index));
    let inputs = inputs.filter_map(|(index, (input, dtype))| Some((false, index, input.axes, (*dtype)?)));
    let outputs = formula.outputs.iter().zip(key.outputs.iter().flatten()).enumerate();
    let outputs = outputs.filter_map(|(index, (output, written))| Some((true, index, output.axes, written.dtype()?)));

    let (mut tensors, mut vacant, mut end) = (Vec::new(), Vec::<AuxTensor>::new(), 0);
    for (is_output, index, axes, dtype) in inputs.chain(outputs).filter(|(_, _, axes, _)| axes.is_element()) {
        let mut aux = AuxTensor { is_output, index, dtype, halves: axes.halves() as u32, offset: end };
        let is_alike = |input: &AuxTensor| input.halves == aux.halves && input.dtype.size() == dtype.size();
        match vacant.iter().position(is_alike).filter(|_| is_output) {
            Some(at) => aux.offset = vacant.remove(at).offset,
            None => end += aux.bytes(),
        }
        vacant.extend((!is_output).then_some(aux));
        tensors.push(aux);
    }
    tensors
}
