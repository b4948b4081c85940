//! All that tells one of an epilogue's kernels from another.

use crate::call::{Argument, Checked, Operands};
use crate::error::refuse;
use crate::ir::Axes;
use crate::schedule::{Backend, Lines};
use crate::{Arch, DType, Pairs, Result};

/// Where the product comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// A row GEMM. Its weights are `transposed` if `n` is their contiguous dimension.
    Rows {
        transposed: bool,
    },
    Wgrad,
    Stored,
}

/// An operand of a GEMM, by where it lies in a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// The weights, or a weight gradient's `x`.
    Panels,
    /// A row GEMM's `x`, or a weight gradient's `dy`.
    Rows,
}

impl Side {
    /// Whether a kernel can gather this operand. Rows are gathered by the two blocks of a cluster, half each.
    pub fn can_be_gathered(self, arch: Arch, lines: &Lines) -> Result<bool> {
        Ok(arch.backend(lines.backend)? == Backend::Hopper && (self == Self::Panels || lines.cluster != Some(1)))
    }
}

/// What the kernel itself sees. A tensor that is not like this is repacked on the way in or out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub arch: Arch,
    pub backend: Backend,
    pub form: Form,
    pub dtype: DType,
    pub pairs: Pairs,
    /// The type of each input that is present, and of each output that is wanted.
    pub inputs: Vec<Option<DType>>,
    pub outputs: Vec<Option<DType>>,
    pub lines: Lines,
    /// Whether the kernel looks up where each group's matrix lies.
    pub listed: bool,
    /// The operand whose rows the kernel gathers.
    pub gathers: Option<Side>,
    pub trace: bool,
}

impl Variant {
    /// The length of the table of places. A longer list is stacked by a copy.
    pub const MAX_LISTED: usize = 512;

    pub fn of<D>(checked: &Checked<D>, arch: Arch) -> Result<Self> {
        let (call, dtype) = (checked.call, checked.dtype);
        let (form, operand) = match &call.operands {
            Operands::Linear { w, .. } => {
                let strides = w.described().strides;
                (Form::Rows { transposed: strides[1] == 1 && strides[2] != 1 }, "x")
            }
            Operands::Wgrad { .. } => (Form::Wgrad, "dy"),
            Operands::Stored(_) => (Form::Stored, call.epilogue.inputs()[0].name.as_str()),
        };
        if dtype == DType::F64 || dtype == DType::F32 && form != Form::Stored {
            refuse!(Type, "`{operand}` has type {dtype}; expected bf16 or f16 on the GPU");
        }

        let is_native = |pairs| matches!(pairs, Pairs::Interleave(block) if matches!(block.get(), 1 | 32));
        let mut has_pairs = false;
        let mut seen_as = |axes: Axes, dtype: DType| {
            has_pairs |= axes.halves() == 2;
            let is_repacked =
                axes.halves() == 2 && call.options.pairs != Pairs::Halves && !is_native(call.options.pairs);
            match dtype {
                _ if !axes.is_element() && is_repacked && !dtype.is_float() => DType::F32,
                _ if !axes.is_element() => dtype,
                DType::Bf16 | DType::F16 => dtype,
                DType::Bool | DType::U8 | DType::I8 => DType::Bf16, // which holds them exactly
                _ => DType::F32,
            }
        };
        let inputs =
            call.epilogue.inputs().iter().zip(&checked.inputs).enumerate().map(|(index, (input, argument))| {
                let passed = argument.map(|argument| match argument {
                    Argument::Tensor(tensor) => tensor.dtype,
                    Argument::Number(_) => DType::F32,
                });
                Some(seen_as(input.axes, if index == 0 { dtype } else { passed? }))
            });
        let inputs = inputs.collect();
        let outputs = call.epilogue.outputs().iter().zip(&checked.outputs).map(|(output, wanted)| {
            let dtype = wanted.as_ref()?.dtype;
            Some(seen_as(output.axes, if output.axes.is_element() { dtype } else { DType::F32 }))
        });
        let outputs = outputs.collect();
        let pairs = if has_pairs && is_native(call.options.pairs) { call.options.pairs } else { Pairs::Halves };
        // `cluster` and `spare` only shape the grid, and without a GEMM there is nothing to schedule.
        let lines = match form {
            Form::Stored => Lines { reduce: checked.lines.reduce, ..Lines::default() },
            _ => Lines { cluster: None, spare: None, ..checked.lines.clone() },
        };
        let listed =
            form != Form::Stored && call.places.as_ref().is_some_and(|places| places.len() <= Self::MAX_LISTED);
        let gathers = call.gather.map(|gather| gather.side);
        if let Some(side) = gathers
            && !side.can_be_gathered(arch, &checked.lines)?
        {
            refuse!(Plan, "a kernel with this schedule cannot gather its rows");
        }
        Ok(Self {
            arch,
            backend: arch.backend(checked.lines.backend)?,
            form,
            dtype,
            pairs,
            inputs,
            outputs,
            lines,
            listed,
            gathers,
            trace: call.options.trace,
        })
    }

    /// The length of the kernel's table of places.
    pub fn places(&self) -> usize {
        if self.listed { Self::MAX_LISTED } else { 0 }
    }

    /// The length of a run of one half, or 0 for halves.
    pub fn interleave(&self) -> u32 {
        match self.pairs {
            Pairs::Halves => 0,
            Pairs::Interleave(block) => block.get() as u32,
        }
    }
}
