//! The kernel key: all that tells one of an epilogue's kernels from another.

use super::{Backend, epilogue, quantized};
use crate::call::{Argument, Checked, Operands, Side};
use crate::common::error::refuse;
use crate::common::schedule::ScheduleOptions;
use crate::ir::Axes;
use crate::quant::Format;
use crate::{Arch, DType, Operand, Pairs, Result};

/// Where the product comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// A GEMM whose rows the groups divide. Its weights are `n_major` if `n` is their contiguous dimension.
    Rows { n_major: bool },
    /// A weight gradient: the groups divide K.
    Wgrad,
    /// There is no GEMM, and the epilogue reads a stored tensor.
    Stored,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LowRankKey {
    pub dtype: DType,
    /// The MMAs, of 16 ranks each, whose factors are in registers at once: 1, 2 or 4.
    pub k_steps: u32,
    /// Whether the rank is more than that.
    pub loops: bool,
    /// Whether the mainloop takes the factors as further k-tiles. Otherwise the epilogue adds their product.
    pub extends_k: bool,
}

/// A call as its kernel sees it. A tensor that has another type or layout is repacked on the way in or out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelKey {
    pub arch: Arch,
    pub backend: &'static dyn Backend,
    pub form: Form,
    /// That of the operands, or bf16 if either is quantised.
    pub dtype: DType,
    /// The operands' formats, by [`Side`].
    pub formats: [Option<Format>; 2],
    /// The float32 scales of A for one warpgroup tile and k-tile: none, one, one for each half, or one for each column.
    pub a_scales: u32,
    pub pairs: Pairs,
    /// The type of each input that is present, and of each output that is wanted.
    pub inputs: Vec<Option<DType>>,
    pub outputs: Vec<Option<Written>>,
    pub lines: ScheduleOptions,
    /// Whether each group's matrix is an allocation of its own, which the kernel finds through a table.
    pub pointer_array: bool,
    /// The operand whose rows the kernel gathers.
    pub gathers: Option<Side>,
    /// A low-rank product that is added to the GEMM's.
    pub low_rank: Option<LowRankKey>,
    /// Whether the groups have so few rows that the kernel's time is that of reading its weights, as in decoding.
    pub small_batch: bool,
    pub trace: bool,
}

impl KernelKey {
    /// The length of the table for pointer-array weights. More matrices than this are stacked by a copy.
    pub const MAX_INDEXED_GROUPS: usize = 512;

    /// The most rows that the groups of a small batch have, on average.
    pub const SMALL_BATCH_ROWS: usize = 32;

    pub fn new<D>(checked: &Checked<D>, arch: Arch, backend: &'static dyn Backend) -> Result<Self> {
        let (call, [of_b, of_a]) = (checked.call, checked.formats);
        let (form, operand) = match &call.operands {
            Operands::Linear { w, .. } => {
                let n_major = match (w, of_a) {
                    (Operand::Plain(w), None) => w.strides[1] == 1 && w.strides[2] != 1,
                    (Operand::Transposed(_), Some(format)) => !format.is_promoted(),
                    _ => false,
                };
                (Form::Rows { n_major }, call.names[0])
            }
            Operands::Wgrad { .. } => (Form::Wgrad, call.names[0]),
            Operands::Stored(_) => (Form::Stored, call.epilogue.inputs()[0].name.as_str()),
        };
        let dtype = checked.multiplied_as();
        if dtype == DType::F64 || dtype == DType::F32 && form != Form::Stored {
            refuse!(Type, "`{operand}` has type {dtype}; expected bf16 or f16 on the GPU");
        }

        let low_rank = call.low_rank.as_ref().map(|factors| &factors.rows);
        let low_rank = low_rank.map(|rows| {
            let k_steps = rows.shape[1].div_ceil(16).next_power_of_two();
            LowRankKey { dtype: rows.dtype, k_steps: k_steps.min(4) as u32, loops: k_steps > 4, extends_k: false }
        });
        if let Some(LowRankKey { dtype: dtype @ (DType::F32 | DType::F64), .. }) = low_rank {
            refuse!(Type, "the low-rank factors have type {dtype}; expected bf16 or f16 on the GPU");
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
        let pointer_array = form != Form::Stored
            && call.group_offsets.as_ref().is_some_and(|offsets| offsets.len() <= Self::MAX_INDEXED_GROUPS);
        // The pass that quantises an operand also gathers it.
        let formats = [of_a, of_b];
        let gathers = call.gather.as_ref().map(|gather| gather.side).filter(|&side| formats[side as usize].is_none());
        if let Some(side) = gathers
            && (formats != [None; 2] || !backend.can_gather(side, &checked.lines))
        {
            refuse!(Plan, "a kernel with this schedule and these formats cannot gather its rows");
        }
        quantized::check(checked, pairs)?;
        let mut key = Self {
            arch,
            backend,
            form,
            dtype,
            formats,
            a_scales: quantized::a_scales(checked),
            pairs,
            inputs,
            outputs,
            lines,
            pointer_array,
            gathers,
            low_rank,
            small_batch: call.chosen.is_some() && checked.sizes.rows <= Self::SMALL_BATCH_ROWS * checked.sizes.groups,
            trace: call.options.trace,
        };
        // A mainloop cuts its last k-tile short to the rank, so that one must be the factors'.
        let has_ranks = call.low_rank.as_ref().is_some_and(|factors| factors.rows.shape[1] > 0);
        let extends_k = has_ranks && backend.mainloop(&key).extends_k();
        key.low_rank = low_rank.map(|of| LowRankKey { extends_k: extends_k && of.dtype == dtype, ..of });
        for output in 0..key.outputs.len() {
            if let Some(format) = epilogue::fused_format(checked, output, &key) {
                key.outputs[output] = Some(Written::Quantized(format));
            }
        }
        Ok(key)
    }

    /// Whether either operand is quantised.
    pub fn is_quantized(&self) -> bool {
        self.formats != [None; 2]
    }

    /// Whether each k-tile's partial sums are multiplied by float32 scales.
    pub fn promotes(&self) -> bool {
        self.a_scales > 0
    }

    /// See [`Mainloop::has_rows_on_m`](super::Mainloop::has_rows_on_m).
    pub fn has_rows_on_m(&self) -> bool {
        self.form != Form::Stored && self.backend.mainloop(self).has_rows_on_m()
    }

    /// The low-rank product, if the epilogue adds it.
    pub fn low_rank_in_epilogue(&self) -> Option<LowRankKey> {
        self.low_rank.filter(|of| !of.extends_k)
    }

    /// The same if the mainloop does.
    pub fn low_rank_in_mainloop(&self) -> Option<LowRankKey> {
        self.low_rank.filter(|of| of.extends_k)
    }

    /// Whether B is contiguous across K, not along it. That holds for a weight gradient, unless quantising has
    /// transposed its operands.
    pub fn b_is_mn_major(&self) -> bool {
        self.form == Form::Wgrad && !self.is_quantized()
    }

    /// The same for A.
    pub fn a_is_mn_major(&self) -> bool {
        self.b_is_mn_major() || self.form == Form::Rows { n_major: true }
    }

    /// The length of the kernel's table for pointer-array weights.
    pub fn max_indexed_groups(&self) -> usize {
        if self.pointer_array { Self::MAX_INDEXED_GROUPS } else { 0 }
    }

    /// The halves of pairs alternate in blocks of this many columns. With 0, all first halves come first.
    pub fn interleave(&self) -> u32 {
        match self.pairs {
            Pairs::Halves => 0,
            Pairs::Interleave(block) => block.get() as u32,
        }
    }
}
