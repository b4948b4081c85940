//! The GEMM that feeds the activation. Its weights are `NAME`, or the two halves `NAME.gate` and `NAME`.
//!
//! Halves are multiplied one after the other. The gate's product is stored, and the activation
//! [reads it as an input](crate::ir::Formula::with_gate_apart) in the kernel of the other half.

use super::BufferId;
use super::activation::Activation;
use super::builder::{Builder, Symbol, dtype_of};
use super::moe::Routing;
use super::weight::{Backward, Rows, Weight};
use crate::common::error::refuse;
use crate::{Call, Epilogue, Kernel, Pairs, Result};

pub struct FirstGemm {
    pub weight: Weight,
    gate: Option<Weight>,
}

impl FirstGemm {
    /// `names` are those of the weights and of any gate.
    pub fn new(b: &Builder, [name, gate]: [&'static str; 2], offs: &Symbol) -> Self {
        let has_gate = b.arguments.get(gate).or(b.arguments.get("gate")).is_some();
        Self { weight: Weight::new(name, offs), gate: has_gate.then(|| Weight::new(gate, offs)) }
    }

    /// What its kernel runs for this activation.
    pub fn epilogue(&self, b: &Builder, act: &Epilogue) -> Result<Epilogue> {
        let product = &act.inputs()[0];
        match (&self.gate, b.layer.options.pairs) {
            (None, _) => Ok(act.clone()),
            _ if product.axes.halves() == 1 => {
                refuse!(
                    Argument,
                    "the weights are a pair, but `{}` takes `{product}`; expected [row, 2*col]",
                    act.name()
                )
            }
            (_, Pairs::Halves) => Ok(act.with_gate_apart()),
            (_, pairs) => refuse!(Argument, "the weights are a pair, but `pairs` is {pairs}; expected halves"),
        }
    }

    /// That epilogue with the layer's inputs, and with any saved gate.
    pub fn activation<'a>(
        &self,
        b: &mut Builder,
        act: &Epilogue,
        routing: Option<&'a Routing>,
    ) -> Result<Activation<'a>> {
        let mut activation = Activation::new(b, "act", &self.epilogue(b, act)?, routing)?;
        if self.gate.is_some() {
            activation.pass_gate(b)?;
        }
        Ok(activation)
    }

    pub fn is_trained(&self, b: &Builder) -> bool {
        self.gate.iter().chain([&self.weight]).any(|weight| weight.is_trained(b))
    }

    /// The call that has the epilogue, after any GEMM for the gate. What it `saves` has so many rows for each of the
    /// layer's.
    pub fn forward(
        &self,
        b: &mut Builder,
        epilogue: &Epilogue,
        x: &Rows,
        chosen: Option<Symbol>,
        saves: Option<usize>,
    ) -> Result<Call<BufferId>> {
        let mut inputs = Vec::new();
        if let Some(gate) = &self.gate {
            let mut call = gate.linear(b, Kernel::Fc1, &Epilogue::linear(), x, saves)?;
            call.chosen = chosen.clone();
            let product = b.output_of("gate", call.output("y", Some(dtype_of(&x.1))))?;
            b.last.extend(saves.map(|_| ("gate".to_owned(), product.clone().into(), saves)));
            inputs.extend(epilogue.inputs().last().map(|input| (input.name.as_str(), product)));
        }
        let mut call = self.weight.linear(b, Kernel::Fc1, epilogue, x, saves)?;
        call.chosen = chosen;
        Ok(inputs.into_iter().fold(call, |call, (name, product)| call.input(name, product)))
    }

    /// Starts the backward of each half, from its product's gradient.
    pub fn backward(&self, b: &mut Builder, [dc, dgate]: [Option<Symbol>; 2], wants_dx: bool) -> Result<Vec<Backward>> {
        let halves = [self.gate.as_ref().zip(dgate), dc.map(|dc| (&self.weight, dc))].into_iter().flatten();
        halves.map(|(weight, dc)| weight.backward(b, Kernel::Dx, ("dc", dc.into()), wants_dx)).collect()
    }
}

/// The gradient of the rows: the sum of each half's share. `finish` may change each GEMM before it is added.
pub fn input_gradient(
    b: &mut Builder,
    halves: &[Backward],
    finish: impl Fn(&mut Builder, Call<BufferId>) -> Call<BufferId>,
) -> Result<Option<Symbol>> {
    halves.iter().try_fold(None, |sum, half| {
        let call = match sum {
            None => half.of_rows(b, &Epilogue::linear())?,
            Some(sum) => half.of_rows(b, &Epilogue::accumulating())?.input("onto", sum),
        };
        let call = finish(b, call);
        b.output_of("dx", call).map(Some)
    })
}
