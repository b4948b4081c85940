//! The expert MLP: two GEMMs forward, and four backward.

use super::builder::{Builder, Inputs, Symbol, dtype_of, passing, row_axis};
use super::moe::Routing;
use super::{BufferId, single};
use crate::call::Argument;
use crate::common::error::refuse;
use crate::quant::Precision;
use crate::{Call, DType, Epilogue, Kernel, Operand, Result, Tensor};

/// With `routing`, the argument `tokens` and the result `y` have a row for each token.
pub fn forward(b: &mut Builder, routing: Option<&Routing>, saves: bool) -> Result<()> {
    let mlp = Mlp::new(b, routing)?;
    let x = mlp.rows(b)?;
    let dtype = dtype_of(&x.1);
    let mut outputs = mlp.fc1(b, x, saves)?;
    let y = mlp.fc2(b, outputs[0].clone(), dtype)?;
    outputs[0] = mlp.by_token(b, y).into();
    b.forward_results(outputs, routing.map_or(1, Routing::top));
    Ok(())
}

/// The order is that of least memory: each tensor with a row for each choice is freed after its last reader.
pub fn backward(b: &mut Builder, routing: Option<&Routing>) -> Result<()> {
    let (mlp, arguments) = (Mlp::new(b, routing)?, b.arguments);
    let dy = arguments.tensor(&format!("grad.{}", b.layer.act.outputs()[0].name))?;
    // Two kernels read these rows, and one copy costs less than two gathers.
    let dy = routing.map_or(dy.clone(), |routing| routing.sorted(b, dy));
    let (dx, dw1, dw2) = (b.wanted(mlp.x_name()), b.wanted("w1"), b.wanted("w2"));
    let of_dc = dx.or(dw1).is_some().then_some(arguments.tensor("product")?.dtype);
    let [dc, h] = mlp.dact(b, &dy.clone().into(), [of_dc, dw2.map(|_| dy.dtype)])?;
    if let Some((dw2, h)) = dw2.zip(h) {
        b.weight_gradient(Kernel::Dw2, dw2, [&dy.into(), &h.into()], &mlp.offs)?;
    }
    let Some(dc) = dc.map(Operand::from) else { return Ok(()) };
    if dx.is_some() {
        let call = b.input_gradient(dc.clone(), "w1", &mlp.offs)?;
        let dx = b.output_of("dx", call)?;
        let dx = mlp.by_token(b, dx);
        b.program.result(mlp.x_name(), dx, Some(1));
    }
    let Some(dw1) = dw1 else { return Ok(()) };
    let (_, x) = mlp.rows(b)?;
    b.weight_gradient(Kernel::Dw1, dw1, [&dc, &x], &mlp.offs)
}

/// One of the six GEMMs alone.
pub fn gemm(b: &mut Builder, kernel: Kernel, saves: bool) -> Result<()> {
    let (mlp, arguments) = (Mlp::new(b, None)?, b.arguments);
    match kernel {
        Kernel::Fc1 => {
            let outputs = mlp.fc1(b, ("x", arguments.operand("x")?.clone()), saves)?;
            b.forward_results(outputs, 1);
        }
        Kernel::Fc2 => {
            let h = arguments.operand("h")?;
            let y = mlp.fc2(b, h.clone(), b.wanted("y").map_or(dtype_of(h), |y| y.dtype))?;
            b.program.result("y", y, Some(1));
        }
        Kernel::Dact => {
            let names = ["product", "h"];
            let found = mlp.dact(b, arguments.operand("dy")?, names.map(|name| Some(b.wanted(name)?.dtype)))?;
            for (name, tensor) in names.into_iter().zip(found) {
                tensor.into_iter().for_each(|tensor| b.program.result(name, tensor, Some(1)));
            }
        }
        Kernel::Dx => {
            let call = b.input_gradient(arguments.operand("dc")?.clone(), "w1", &mlp.offs)?;
            let dx = b.output_of("dx", call)?;
            b.program.result("x", dx, Some(1));
        }
        Kernel::Dw1 => single::wgrad(b, kernel, ["dc", "x"])?,
        Kernel::Dw2 => single::wgrad(b, kernel, ["dy", "h"])?,
    }
    Ok(())
}

/// What the GEMMs of one step share.
struct Mlp<'a> {
    routing: Option<&'a Routing>,
    offs: Symbol,
    /// The activation with `bias1` and `prob`.
    expert: Epilogue,
    /// For each input of `expert` after the product, the argument that gives it.
    sources: Vec<String>,
    /// What is passed to `expert`, and to the epilogue of `fc2`.
    inputs: [Inputs; 2],
}

impl<'a> Mlp<'a> {
    fn new(b: &Builder, routing: Option<&'a Routing>) -> Result<Self> {
        let (act, arguments, expert) = (&b.layer.act, b.arguments, b.layer.act.expert()?);
        let (offs, prob) = match routing {
            Some(routing) => (&routing.offs, Some(&routing.prob)),
            None => (arguments.tensor("offs")?, arguments.optional("prob")?),
        };
        let (own, mut first) = (act.inputs().len(), b.act_inputs()?);
        let mut sources: Vec<_> = act.inputs()[1..].iter().map(|input| format!("act.{}", input.name)).collect();
        sources.extend(["bias1", "prob"].map(str::to_owned).into_iter().take(expert.inputs().len() - own));
        let pass = |inputs: &mut Inputs, name: &str, tensor: Option<&Symbol>| {
            inputs.extend(tensor.map(|tensor| (name.to_owned(), Argument::Tensor(tensor.clone()))));
        };
        pass(&mut first, &expert.inputs()[own].name, arguments.optional("bias1")?);
        if prob.is_some() {
            let weight = act.formula().routing_weight().unwrap_or(own + 1);
            if first.iter().any(|(name, _)| *name == expert.inputs()[weight].name) {
                refuse!(Argument, "`prob` is passed and also bound in `act`; keep one");
            }
            sources[weight - 1] = "prob".to_owned();
            pass(&mut first, &expert.inputs()[weight].name, prob);
        }
        let (mut second, bias2) = (Inputs::new(), arguments.optional("bias2")?);
        pass(&mut second, "bias2", bias2);
        pass(&mut second, "prob", bias2.and(prob));
        Ok(Self { routing, offs: offs.clone(), expert, sources, inputs: [first, second] })
    }

    fn x_name(&self) -> &'static str {
        if self.routing.is_some() { "tokens" } else { "x" }
    }

    fn chosen(&self, b: &Builder) -> Result<Option<Symbol>> {
        self.routing.map(|_| b.arguments.tensor("topk_ids").cloned()).transpose()
    }

    /// The sorted rows that `w1` multiplies, and their name.
    fn rows(&self, b: &mut Builder) -> Result<(&'static str, Operand<BufferId>)> {
        let Some(routing) = self.routing else { return Ok(("x", b.arguments.operand("x")?.clone())) };
        let tokens = b.arguments.tensor("tokens")?;
        Ok(("tokens", routing.sorted(b, tokens).into()))
    }

    /// The sum of each token's rows, if the rows are routed.
    fn by_token(&self, b: &mut Builder, rows: Symbol) -> Symbol {
        self.routing.map_or(rows.clone(), |routing| b.program.combine(&rows, None, Some(&routing.rows), rows.dtype))
    }

    /// `h`, the activation's further outputs, and the product if it is saved.
    ///
    /// `h` is written in the activation's format, or else in the precision's. NVFP4's tensor scale is not known until
    /// all of `h` is, so in that precision `fc2` quantises it.
    fn fc1(
        &self,
        b: &mut Builder,
        x: (&'static str, Operand<BufferId>),
        saves: bool,
    ) -> Result<Vec<Operand<BufferId>>> {
        let epilogue = if saves { self.expert.keeping_product() } else { self.expert.clone() };
        let (dtype, w1) = (dtype_of(&x.1), b.arguments.required("w1")?.clone());
        let mut call = b.linear(Kernel::Fc1, &epilogue, x, ("w1", w1), &self.offs)?;
        (call.inputs, call.chosen) = (self.inputs[0].clone(), self.chosen(b)?);
        let (h, further) = epilogue.outputs().split_first().expect("an epilogue has an output");
        let usual = b.layer.options.precision.map(Precision::activations).filter(|format| !format.has_tensor_scale());
        let call = match h.format.or(usual) {
            Some(format) => call.quantized_output(&h.name, format),
            None => call.output(&h.name, Some(dtype)),
        };
        let call = further.iter().fold(call, |call, output| call.output(&output.name, None));
        let outputs = b.program.call(if saves { "fc1" } else { "fc1, forward only" }, call)?;
        Ok(outputs.into_iter().map(|(_, output)| output).collect())
    }

    fn fc2(&self, b: &mut Builder, h: Operand<BufferId>, dtype: DType) -> Result<Symbol> {
        let w2 = b.arguments.required("w2")?.clone();
        let mut call = b.linear(Kernel::Fc2, &Epilogue::fc2(), ("act(x @ w1.T)", h), ("w2", w2), &self.offs)?;
        call.chosen = self.chosen(b)?;
        b.output_of("fc2", passing(call, self.inputs[1].clone()).output("y", Some(dtype)))
    }

    /// `dy @ w2`, fused with the derivative of `fc1`'s epilogue. It adds the wanted gradients of the epilogues' inputs
    /// to the results, and returns the product's gradient and `h`, computed again, where a type is given for them.
    fn dact(
        &self,
        b: &mut Builder,
        dy: &Operand<BufferId>,
        [dc, h]: [Option<DType>; 2],
    ) -> Result<[Option<Symbol>; 2]> {
        let (backward, product) = (self.expert.fused_backward()?, b.arguments.tensor("product")?);
        let dprob = b.wanted(if self.routing.is_some() { "topk_weights" } else { "prob" });
        // With `bias2`, the routing weight's gradient is the sum of two shares.
        let share = dprob.filter(|_| self.inputs[1].len() == 2).map(|_| dtype_of(dy).arithmetic());
        let of_inputs = self.sources.iter().map(|source| match source.as_str() {
            "prob" => share.or(dprob.map(|dprob| dprob.dtype)),
            _ => b.wanted(source).map(|wanted| wanted.dtype),
        });
        let dtypes: Vec<_> = [dc].into_iter().chain(of_inputs).chain([h]).collect();

        let w2 = b.arguments.required("w2")?.clone().transposed();
        let call = b.linear(Kernel::Dact, &backward.epilogue, ("dy", dy.clone()), ("w2", w2), &self.offs)?;
        let saved = (self.expert.inputs()[0].name.clone(), Argument::Tensor(product.clone()));
        let inputs = self.inputs[0].iter().cloned().chain([saved]).chain(b.seeds(&backward.seeds)?);
        let mut found = b.outputs_of("dact", passing(call, inputs), &dtypes)?;
        let second = self.through_fc2(b, dy, share)?;

        for ((source, input), gradient) in self.sources.iter().zip(&self.expert.inputs()[1..]).zip(&mut found[1..]) {
            match (gradient.take(), dprob.filter(|_| source == "prob")) {
                (None, _) => {}
                (Some(first), Some(dprob)) => {
                    let whole = self.routing_gradient(b, first, second.clone(), dprob.dtype);
                    b.program.result(&dprob.name, whole, Some(1));
                }
                (Some(gradient), None) => b.program.result(source, gradient, row_axis(input.axes)),
            }
        }
        Ok([found[0].take(), found.pop().flatten()])
    }

    /// One more pass over `dy`, for the gradient of `bias2`. It returns `bias2`'s share of the routing weight's gradient
    /// if a type is given for that.
    fn through_fc2(&self, b: &mut Builder, dy: &Operand<BufferId>, share: Option<DType>) -> Result<Option<Symbol>> {
        let dbias2 = b.wanted("bias2").filter(|_| !self.inputs[1].is_empty()).map(|wanted| wanted.dtype);
        if dbias2.or(share).is_none() {
            return Ok(None);
        }
        let dy = b.program.dequantized(dy, DType::F32)?;
        let call =
            b.scheduled(Kernel::Dact, Call::apply(&Epilogue::fc2().backward().epilogue, dy, Some(self.offs.clone())));
        let mut found = b.outputs_of("dbias2", passing(call, self.inputs[1].clone()), &[None, dbias2, share])?;
        found[1].take().into_iter().for_each(|dbias2| b.program.result("bias2", dbias2, None));
        Ok(found.pop().flatten())
    }

    /// The sum of its shares, in the order of the choices if the rows are routed.
    fn routing_gradient(&self, b: &mut Builder, first: Symbol, second: Option<Symbol>, dtype: DType) -> Symbol {
        if self.routing.is_none() && second.is_none() {
            return first;
        }
        let column = |vector: &Symbol| Tensor::new(vector.data, vector.dtype, &[vector.count(), 1]);
        let rows = self.routing.map(|routing| &routing.rows);
        let whole = match (self.routing, &second) {
            (Some(routing), None) => b.program.gather(&column(&first), &column(&routing.rows), &routing.choices),
            _ => b.program.combine(&column(&first), second.as_ref().map(column), rows.map(column).as_ref(), dtype),
        };
        Tensor::new(whole.data, dtype, &rows.unwrap_or(&first).shape)
    }
}
