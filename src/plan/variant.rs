//! All that tells one of an epilogue's kernels from another.

use super::{narrow, tray};
use crate::call::{Argument, Checked, Operands, Side};
use crate::common::error::refuse;
use crate::common::schedule::{Backend, ScheduleOptions};
use crate::ir::Axes;
use crate::quant::Format;
use crate::{Arch, DType, Operand, Pairs, Result};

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

impl Side {
    /// Whether a kernel can gather this operand. Rows are gathered by the two blocks of a cluster, half each.
    pub fn can_be_gathered(self, arch: Arch, lines: &ScheduleOptions) -> Result<bool> {
        Ok(arch.backend(lines.backend)? == Backend::Hopper && (self == Self::A || lines.cluster != Some(1)))
    }
}

/// How a kernel writes an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Written {
    Plain(DType),
    Quantized(Format),
}

impl Written {
    pub fn dtype(self) -> Option<DType> {
        if let Self::Plain(dtype) = self { Some(dtype) } else { None }
    }

    pub fn format(self) -> Option<Format> {
        if let Self::Quantized(format) = self { Some(format) } else { None }
    }
}

/// What the kernel itself sees. A tensor that is not like this is repacked on the way in or out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub arch: Arch,
    pub backend: Backend,
    pub form: Form,
    /// That of the operands, or bf16 if either is quantised.
    pub dtype: DType,
    /// The operands' formats, by [`Side`].
    pub formats: [Option<Format>; 2],
    /// How many float32 scales a panel has in each stage: none, one, one for each half, or one for each column.
    pub panel_scales: u32,
    pub pairs: Pairs,
    /// The type of each input that is present, and of each output that is wanted.
    pub inputs: Vec<Option<DType>>,
    pub outputs: Vec<Option<Written>>,
    pub lines: ScheduleOptions,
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
        let (call, [of_rows, of_panels]) = (checked.call, checked.formats);
        let (form, operand) = match &call.operands {
            Operands::Linear { w, .. } => {
                let transposed = match (w, of_panels) {
                    (Operand::Plain(w), None) => w.strides[1] == 1 && w.strides[2] != 1,
                    (Operand::Transposed(_), Some(format)) => !format.is_promoted(),
                    _ => false,
                };
                (Form::Rows { transposed }, "x")
            }
            Operands::Wgrad { .. } => (Form::Wgrad, "dy"),
            Operands::Stored(_) => (Form::Stored, call.epilogue.inputs()[0].name.as_str()),
        };
        let dtype = if checked.formats == [None; 2] { checked.dtype } else { DType::Bf16 };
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
            Some(Written::Plain(seen_as(output.axes, if output.axes.is_element() { dtype } else { DType::F32 })))
        });
        let outputs = outputs.collect();
        let pairs = if has_pairs && is_native(call.options.pairs) { call.options.pairs } else { Pairs::Halves };
        // `cluster` and `spare` only shape the grid, and without a GEMM there is nothing to schedule.
        let lines = match form {
            Form::Stored => ScheduleOptions { reduce: checked.lines.reduce, ..ScheduleOptions::default() },
            _ => ScheduleOptions { cluster: None, spare: None, ..checked.lines.clone() },
        };
        let listed =
            form != Form::Stored && call.places.as_ref().is_some_and(|places| places.len() <= Self::MAX_LISTED);
        // The pass that quantises an operand also gathers it.
        let formats = [of_panels, of_rows];
        let gathers = call.gather.map(|gather| gather.side).filter(|&side| formats[side as usize].is_none());
        if let Some(side) = gathers
            && (formats != [None; 2] || !side.can_be_gathered(arch, &checked.lines)?)
        {
            refuse!(Plan, "a kernel with this schedule and these formats cannot gather its rows");
        }
        narrow::check(checked, pairs)?;
        let mut variant = Self {
            arch,
            backend: arch.backend(checked.lines.backend)?,
            form,
            dtype,
            formats,
            panel_scales: narrow::panel_scales(checked),
            pairs,
            inputs,
            outputs,
            lines,
            listed,
            gathers,
            trace: call.options.trace,
        };
        for output in 0..variant.outputs.len() {
            if let Some(format) = tray::fused(checked, output, &variant) {
                variant.outputs[output] = Some(Written::Quantized(format));
            }
        }
        Ok(variant)
    }

    /// Whether the operand on the N axis has its depth as lines, as a weight gradient's do until they are quantised.
    pub fn has_transposed_rows(&self) -> bool {
        self.form == Form::Wgrad && !self.is_narrow()
    }

    /// The same for the operand on the M axis.
    pub fn has_transposed_panels(&self) -> bool {
        self.has_transposed_rows() || self.form == Form::Rows { transposed: true }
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
