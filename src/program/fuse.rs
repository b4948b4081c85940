//! Passes that leave a copy or a conversion of rows to the kernel before or after it. They change no bit, and only the
//! GPU runs them.

use super::stages::asking_as;
use super::{BufferId, Combine, Op, Program, Scatter};
use crate::call::{Checked, Gather, Operands, Side};
use crate::common::environment::Environment;
use crate::quant::Precision;
use crate::{Call, DType, Operand, Result, Tensor};

impl Program {
    /// Leaves each copy of gathered rows to the GEMMs that read it, where `can_gather` accepts one with its operand
    /// gathered from the given source.
    ///
    /// A GEMM that quantises its rows first gathers them in that pass, which costs nothing. One that would gather them
    /// as it loads does so only if that spares the copy, and no other GEMM must do the same.
    pub(crate) fn fuse_gathers(&mut self, can_gather: impl Fn(&Call<BufferId>, &Tensor<BufferId>) -> bool) {
        for at in (0..self.ops.len()).rev() {
            let [Op::Combine(copy), later @ ..] = &mut self.ops[at..] else { continue };
            let (mut loading, mut is_needed) =
                (Vec::new(), self.results.tensors().any(|result| result.data == copy.to.data));
            for reader in later.iter_mut().filter(|op| op.reads().contains(&copy.to.data)) {
                let fused = reader.call().and_then(|call| gathering(call, copy));
                match (reader, fused.filter(|fused| can_gather(fused, &copy.from))) {
                    (Op::Call { call, .. }, Some(fused)) if fused.recipe(Side::B).is_some() => **call = fused,
                    (Op::Call { call, .. }, Some(fused)) => loading.push((call, fused)),
                    _ => is_needed = true,
                }
            }
            if !is_needed && loading.len() <= 1 {
                loading.into_iter().for_each(|(call, fused)| **call = fused);
                self.ops.remove(at);
            }
        }
    }

    /// Leaves the quantising of a GEMM's rows in block FP8 to the epilogue that writes them, if `can_quantize` accepts
    /// that call with the codes as its last output. It still writes the rows in bf16 if they have another reader.
    pub(crate) fn fuse_quantizers(&mut self, can_quantize: impl Fn(&Call<BufferId>) -> bool) -> Result<()> {
        for reader in 0..self.ops.len() {
            let Some(rows) = self.ops[reader].call().and_then(rows_for_fp8).cloned() else { continue };
            let Some(writer) = self.ops[..reader].iter().position(|op| op.writes().contains(&rows.data)) else {
                continue;
            };
            let Op::Call { call, outputs, .. } = &self.ops[writer] else { continue };
            let reads = self.ops.iter().flat_map(Op::reads).chain(self.results.tensors().map(|result| result.data));
            let is_kept = reads.filter(|&buffer| buffer == rows.data).count() > 1;
            let Some(fused) = quantizing(call, outputs, &rows, is_kept)?.filter(&can_quantize) else { continue };

            let layout = Checked::new(&fused, Environment::default())?.quantized.pop().flatten();
            let quantized = self.quantized(&layout.expect("the last output has a format"))?;
            if let Op::Call { call, outputs, .. } = &mut self.ops[writer] {
                **call = fused;
                outputs.retain(|&output| is_kept || output != rows.data);
                outputs.extend(quantized.parts().map(|part| part.data));
            }
            if let Op::Call { call, .. } = &mut self.ops[reader]
                && let Operands::Linear { x, .. } = &mut call.operands
            {
                *x = quantized.into();
            }
        }
        Ok(())
    }

    /// Leaves a copy of the tokens that follows their routing to the routing's kernel, if `can_copy` accepts it.
    pub(crate) fn fuse_routed_copy(&mut self, can_copy: impl Fn(&Combine) -> bool) {
        if let [Op::Route(route), Op::Combine(copy), ..] = &mut self.ops[..]
            && copy.gathers().is_some_and(|index| index.data == route.tokens.data)
            && can_copy(copy)
        {
            route.copy = Some(Box::new(copy.clone()));
            self.ops.remove(1);
        }
    }

    /// Leaves the reordering of a call's `[row]` output to its final reduce, if nothing else reads that output.
    pub(crate) fn fuse_scatters(&mut self) {
        for at in (1..self.ops.len()).rev() {
            let [Op::Call { outputs, scatter, .. }, Op::Combine(copy), later @ ..] = &mut self.ops[at - 1..] else {
                continue;
            };
            let is_read_again = later.iter().any(|op| op.reads().contains(&copy.from.data));
            let is_by_row = self.buffers[copy.from.data.0].shape.len() == 1;
            let output = outputs.iter_mut().find(|output| **output == copy.from.data && is_by_row && !is_read_again);
            if let (Some(output), Some(inverse)) = (output, &copy.inverse) {
                (*output, *scatter) = (copy.to.data, Some(Scatter { output: copy.to.data, index: inverse.data }));
                self.ops.remove(at);
            }
        }
    }
}

/// The call with an operand gathered from the source of this copy, if it reads the copy as that operand alone.
fn gathering(call: &Call<BufferId>, copy: &Combine) -> Option<Call<BufferId>> {
    let (index, inverse, mut fused) = (copy.gathers()?.clone(), copy.inverse.clone()?, call.clone());
    let (side, operand) = match &mut fused.operands {
        Operands::Linear { x: Operand::Plain(x), .. } => (Side::B, x),
        Operands::Wgrad { dy, .. } if dy.data == copy.to.data => (Side::B, dy),
        Operands::Wgrad { x, .. } => (Side::A, x),
        _ => return None,
    };
    let is_the_copy = std::mem::replace(&mut operand.data, copy.from.data) == copy.to.data;
    let is_the_first = fused.gather.replace(Gather { side, index, inverse }).is_none();
    (is_the_copy && is_the_first && fused.tensors().iter().all(|read| read.data != copy.to.data)).then_some(fused)
}

/// A GEMM's rows, if it will quantise them from bf16 to block FP8 as they lie.
fn rows_for_fp8(call: &Call<BufferId>) -> Option<&Tensor<BufferId>> {
    let Operands::Linear { x: Operand::Plain(x), .. } = &call.operands else { return None };
    (call.options.precision == Some(Precision::Fp8Block) && call.gather.is_none() && x.dtype == DType::Bf16)
        .then_some(x)
}

/// The call with a last output that holds `rows` in block FP8, if they are the whole of one of its plain `outputs`.
fn quantizing(
    call: &Call<BufferId>,
    outputs: &[BufferId],
    rows: &Tensor<BufferId>,
    keeps_rows: bool,
) -> Result<Option<Call<BufferId>>> {
    let checked = Checked::new(call, Environment::default())?;
    let parts = checked.named_outputs().into_iter().zip(outputs);
    let name =
        parts.filter(|((_, layout), buffer)| layout.with_data(**buffer) == *rows).map(|((name, _), _)| name).next();
    let Some(index) = call.epilogue.outputs().iter().position(|output| Some(&output.name) == name.as_ref()) else {
        return Ok(None);
    };
    let (epilogue, mut wanted) =
        (call.epilogue.derived(call.epilogue.formula().repeating_as_bf16(index)), checked.wanted());
    wanted[index] = keeps_rows;
    let fused = asking_as(call.clone().with_epilogue(epilogue.clone()), &checked, &wanted);
    Ok(Some(fused.quantized_output(&epilogue.outputs()[wanted.len()].name, Precision::Fp8Block.activations())))
}
