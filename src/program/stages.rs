//! A call whose epilogue has row statistics becomes several: its [stages](crate::ir::Stages).
//!
//! The first is the GEMM, which also stores the product. The others are passes over that.

use super::builder::{Outputs, Symbol};
use super::{BufferId, Op, Program};
use crate::call::{Checked, Operands};
use crate::common::environment::Environment;
use crate::ir::Stages;
use crate::{Call, Operand, Result};

/// Row statistics of one product, by their fingerprints.
pub type Statistics = Vec<(String, Symbol)>;

impl Program {
    /// Gives the wanted outputs with their names, in the epilogue's order.
    pub(super) fn call(&mut self, role: &'static str, call: Call<BufferId>) -> Result<Outputs> {
        self.call_knowing(role, call, &mut Statistics::new())
    }

    /// The same. It reads the statistics that are `known`, and adds those that it computes.
    pub(super) fn call_knowing(
        &mut self,
        role: &'static str,
        call: Call<BufferId>,
        known: &mut Statistics,
    ) -> Result<Outputs> {
        let formula = call.epilogue.formula();
        if !formula.has_statistics() {
            return self.stage(role, call);
        }
        let checked = Checked::new(&call, Environment::default())?;
        let stages = Stages::new(formula, &checked.present(), |fingerprint| find(known, fingerprint).is_some());
        // Whether the product is rounded may not depend on which outputs are wanted, or their bits would.
        let is_gemm = !matches!(call.operands, Operands::Stored(_));
        let store = (is_gemm && stages.computes_statistics()).then_some(checked.dtype);
        // An output that is just the product is the stored one, and no copy of it.
        let stored_output = (0..formula.outputs.len()).rfind(|&at| {
            let dtype = checked.outputs[at].as_ref().map(|output| output.dtype);
            store.is_some() && dtype == store && checked.quantized[at].is_none() && stages.is_product(at)
        });
        let mut wanted = checked.wanted();
        stored_output.into_iter().for_each(|at| wanted[at] = false);

        let (mut product, mut outputs) = (None::<Symbol>, Outputs::new());
        for formula in stages.split(&wanted, store).into_iter().filter(|stage| !stage.outputs.is_empty()) {
            let stores = store.is_some() && product.is_none();
            let is_last = !stores && stages.fingerprint(&formula.outputs[0].name).is_none();
            let epilogue = call.epilogue.derived(formula);
            let mut stage = call.clone().with_epilogue(epilogue.clone());
            stage = product.iter().cloned().fold(stage, Call::over);
            for input in epilogue.inputs() {
                if let Some(statistic) = stages.fingerprint(&input.name).and_then(|print| find(known, print)) {
                    stage = stage.input(&input.name, statistic.clone());
                }
            }
            if is_last {
                outputs = self.stage(role, asking_as(stage, &checked, &wanted))?;
                continue;
            }
            let mut found = self.stage(role, stage)?;
            product = product.or_else(|| found.pop_if(|_| stores)?.1.plain().cloned());
            known.extend(found.iter().filter_map(|(name, statistic)| {
                Some((stages.fingerprint(name)?.to_owned(), statistic.plain()?.clone()))
            }));
        }
        if let Some((at, product)) = stored_output.zip(product) {
            let place = wanted[..at].iter().filter(|&&wanted| wanted).count();
            outputs.insert(place, (formula.outputs[at].name.clone(), Operand::Plain(product)));
        }
        Ok(outputs)
    }
}

fn find<'a>(known: &'a Statistics, fingerprint: &str) -> Option<&'a Symbol> {
    known.iter().find(|(other, _)| other == fingerprint).map(|(_, statistic)| statistic)
}

/// Asks a call for the `wanted` outputs of the `whole` one that it comes from, in the same types and formats.
pub(super) fn asking_as(stage: Call<BufferId>, whole: &Checked<BufferId>, wanted: &[bool]) -> Call<BufferId> {
    let outputs = whole.call.epilogue.outputs().iter().enumerate().filter(|&(at, _)| wanted[at]);
    outputs.fold(stage, |stage, (at, output)| match whole.output_recipe(at) {
        Some(recipe) => stage.output_by(&output.name, recipe),
        None => stage.output(&output.name, whole.outputs[at].as_ref().map(|layout| layout.dtype)),
    })
}

/// The layouts of a call's stages. There is at least one.
pub fn stages<D>(call: &Call<D>) -> Result<Vec<Call<()>>> {
    let (program, _) = Program::of_call(&call.try_map(|_, tensor| Ok(tensor.with_data(())))?)?;
    calls(&program).map(|stage| stage.try_map(|_, tensor| Ok(tensor.with_data(())))).collect()
}

/// The first stage, which reads only the call's own tensors.
pub fn first_stage<D: Clone>(call: &Call<D>) -> Result<Call<D>> {
    let (program, data) = Program::of_call(call)?;
    let first = calls(&program).next().expect("a call has a stage");
    first.try_map(|_, tensor| Ok(tensor.with_data(data[tensor.data.0].clone())))
}

fn calls(program: &Program) -> impl Iterator<Item = &Call<BufferId>> {
    program.ops.iter().filter_map(Op::call)
}
