//! The expert MLP: two GEMMs forward, and four backward.

use super::activation::{Activation, Gradients};
use super::builder::{Builder, Inputs, Symbol, asking, dtype_of, in_place, passing};
use super::first::{self, FirstGemm};
use super::moe::{Routing, column};
use super::weight::{Backward, Rows, Weight};
use super::{BufferId, Operation, single};
use crate::call::Argument;
use crate::quant::{Precision, Recipe, Role};
use crate::{Along, Call, DType, Epilogue, Kernel, Operand, Result, Tensor};

/// With `routing`, the argument `tokens` and the result `y` have a row for each token.
pub fn forward(b: &mut Builder, routing: Option<&Routing>, saves: bool) -> Result<()> {
    let mlp = Mlp::new(b, routing)?;
    let x = mlp.rows(b)?;
    let dtype = dtype_of(&x.1);
    let mut outputs = mlp.fc1(b, x, saves)?;
    let y = mlp.fc2(b, outputs[0].clone(), dtype, saves)?;
    outputs[0] = mlp.by_token(b, y).into();
    for (output, declared) in outputs.iter_mut().zip(b.layer.act.outputs()).skip(1) {
        if let (Some(routing), Along::Row, Operand::Plain(sorted)) = (routing, declared.axes.along, output) {
            *sorted = routing.unsorted(b, sorted);
        }
    }
    b.forward_results(outputs, routing.map_or(1, Routing::top));
    Ok(())
}

/// The order is that of least memory: each tensor with a row for each choice is freed after its last reader.
pub fn backward(b: &mut Builder, routing: Option<&Routing>) -> Result<()> {
    let (mlp, arguments) = (Mlp::new(b, routing)?, b.arguments);
    let dy = arguments.tensor(&format!("grad.{}", b.layer.act.outputs()[0].name))?;
    // Two kernels read these rows, and one copy costs less than two gathers.
    let dy = routing.map_or(dy.clone(), |routing| routing.sorted(b, dy));
    let Some(dy) = mlp.through_post(b, dy)? else { return Ok(()) };
    let wants_dx = b.wanted(mlp.x_name()).is_some();
    let of_dc = (wants_dx || mlp.w1.is_trained(b)).then_some(arguments.tensor("product")?.dtype);
    let of_h = mlp.w2.wants_rows(b).then_some(dy.dtype);
    let (second, dc, h) = mlp.dact(b, &dy.into(), [of_dc, of_h])?;
    second.of_weights(b, Kernel::Dw2, |_| Ok(h.clone().expect("it was asked for").into()))?;
    let halves = mlp.w1.backward(b, dc, wants_dx)?;
    if wants_dx && let Some(dx) = first::input_gradient(b, &halves, |_, call| call)? {
        let dx = mlp.by_token(b, dx);
        b.program.result(mlp.x_name(), dx, Some(1));
    }
    halves.iter().try_for_each(|half| half.of_weights(b, Kernel::Dw1, |b| Ok(mlp.rows(b)?.1)))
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
            let y = mlp.fc2(b, h.clone(), b.wanted("y").map_or(dtype_of(h), |y| y.dtype), false)?;
            b.program.result("y", y, Some(1));
        }
        Kernel::Dact => {
            let names = ["product", "h"];
            let (_, [dc, _], h) =
                mlp.dact(b, arguments.operand("dy")?, names.map(|name| Some(b.wanted(name)?.dtype)))?;
            for (name, tensor) in names.into_iter().zip([dc, h]) {
                tensor.into_iter().for_each(|tensor| b.program.result(name, tensor, Some(1)));
            }
        }
        Kernel::Dx => {
            let dc = ("dc", arguments.operand("dc")?.clone());
            let call = mlp.w1.weight.transposed().linear(b, kernel, &Epilogue::linear(), &dc, None)?;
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
    w1: FirstGemm,
    w2: Weight,
    /// With `bias1`, and with the routing weight unless there is a `post`.
    act: Activation<'a>,
    /// With `bias2` and the routing weight.
    post: Option<Activation<'a>>,
    /// What is passed to the usual epilogue of `fc2`, if there is no `post`.
    second: Inputs,
}

impl<'a> Mlp<'a> {
    fn new(b: &mut Builder, routing: Option<&'a Routing>) -> Result<Self> {
        let (layer, arguments) = (b.layer, b.arguments);
        let (offs, prob) = match routing {
            Some(routing) => (&routing.offs, Some(&routing.prob)),
            None => (arguments.tensor("offs")?, arguments.optional("prob")?),
        };
        let (w1, w2) = (FirstGemm::new(b, ["w1", "w1.gate"], offs), Weight::new("w2", offs));
        let mut act = w1.activation(b, &layer.act.expert()?, routing)?;
        act.pass(layer.act.inputs().len(), "bias1", arguments.optional("bias1")?)?;
        let (mut post, mut second, bias2) = (None, Inputs::new(), arguments.optional("bias2")?);
        if let Some((own, expert)) = &layer.post {
            let post = post.insert(Activation::new(b, "post", expert, routing)?);
            post.pass(own.inputs().len(), "bias2", bias2)?;
            post.pass_weight(own, prob)?;
        } else {
            act.pass_weight(&layer.act, prob)?;
            let passed = [("bias2", bias2), ("prob", bias2.and(prob))].into_iter();
            second.extend(passed.filter_map(|(name, given)| Some((name.to_owned(), Argument::Tensor(given?.clone())))));
        }
        Ok(Self { routing, offs: offs.clone(), w1, w2, act, post, second })
    }

    fn x_name(&self) -> &'static str {
        if self.routing.is_some() { "tokens" } else { "x" }
    }

    fn chosen(&self, b: &Builder) -> Result<Option<Symbol>> {
        self.routing.map(|_| b.arguments.tensor("topk_ids").cloned()).transpose()
    }

    /// The sorted rows that `w1` multiplies, and their name.
    fn rows(&self, b: &mut Builder) -> Result<Rows> {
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
    /// `h` is written in the activation's format, or else in the precision's. NVFP4's second scale is not known until
    /// all of a row is, so in that precision `fc2` quantises it. It also does so if an adapter reads `h` as it is.
    fn fc1(&self, b: &mut Builder, x: Rows, saves: bool) -> Result<Vec<Operand<BufferId>>> {
        let epilogue = if saves { self.act.epilogue.keeping_product() } else { self.act.epilogue.clone() };
        let (dtype, chosen) = (dtype_of(&x.1), self.chosen(b)?);
        // One GEMM alone gives its caller only the product to keep.
        let saves_more = saves && b.layer.operation != Operation::Gemm(Kernel::Fc1);
        let call = self.w1.forward(b, &epilogue, &x, chosen, saves_more.then_some(self.act.rows_per_row()))?;
        let (h, further) = epilogue.outputs().split_first().expect("an epilogue has an output");
        let usual = b.layer.options.precision.map(Precision::activations).filter(|format| !format.has_tensor_scale());
        let usual = usual.filter(|_| !self.w2.has_adapter(b)).map(|format| Recipe { format, role: Role::Rows });
        let call = match h.format.map(Recipe::from).or(usual) {
            Some(recipe) => call.output_by(&h.name, recipe),
            None => call.output(&h.name, Some(dtype)),
        };
        let call = further.iter().fold(call, |call, output| call.output(&output.name, None));
        self.act.forward(b, if saves { "fc1" } else { "fc1, forward only" }, call, saves_more)
    }

    fn fc2(&self, b: &mut Builder, h: Operand<BufferId>, dtype: DType, saves: bool) -> Result<Symbol> {
        let epilogue = match &self.post {
            Some(post) if saves => post.epilogue.keeping_product(),
            Some(post) => post.epilogue.clone(),
            None => Epilogue::fc2(),
        };
        let rows = saves.then_some(self.act.rows_per_row());
        let mut call = self.w2.linear(b, Kernel::Fc2, &epilogue, &("act(x @ w1.T)", h), rows)?;
        call.chosen = self.chosen(b)?;
        let call = epilogue.outputs().iter().fold(call, |call, output| call.output(&output.name, Some(dtype)));
        let Some(post) = &self.post else { return b.output_of("fc2", passing(call, self.second.clone())) };
        let outputs = post.forward(b, if saves { "fc2" } else { "fc2, forward only" }, call, saves)?;
        let mut outputs = outputs.iter().filter_map(Operand::plain).cloned();
        let y = outputs.next().expect("`post` has an output without a format");
        b.last.extend(outputs.map(|product| ("product2".to_owned(), product.into(), Some(post.rows_per_row()))));
        Ok(y)
    }

    /// The gradient of the second product, unless nothing that is wanted lies before it.
    fn through_post(&self, b: &mut Builder, dy: Symbol) -> Result<Option<Symbol>> {
        let Some(post) = &self.post else { return Ok(Some(dy)) };
        let is_its_own = |name: &str| name.starts_with("post.") || ["bias2", self.prob_name()].contains(&name);
        let dc = b.wanted.iter().any(|wanted| !is_its_own(&wanted.name)).then_some(dy.dtype);
        let dtypes = [dc, b.wanted(self.prob_name()).map(|dprob| dprob.dtype)];
        let found = post.backward_alone(b, "dpost", "product2", vec![Some(dy)], Some(&self.offs), dtypes)?;
        self.routing_gradient(b, found.prob, None);
        let [dc, _] = found.product;
        Ok(dc)
    }

    /// `dy @ w2`, fused with the derivative of `fc1`'s epilogue. It adds the wanted gradients of the epilogues' inputs
    /// to the results, and returns the backward of `w2`. The product's gradient and `h`, computed again, follow if they have a type.
    fn dact(
        &self,
        b: &mut Builder,
        dy: &Operand<BufferId>,
        [dc, h]: [Option<DType>; 2],
    ) -> Result<(Backward, [Option<Symbol>; 2], Option<Symbol>)> {
        let (backward, product) = (self.act.epilogue.fused_backward()?, b.arguments.tensor("product")?);
        let dprob = b.wanted(self.prob_name()).map(|dprob| dprob.dtype);
        // With `bias2`, the routing weight's gradient is the sum of two shares.
        let share = dprob.filter(|_| self.second.len() == 2).map(|_| dtype_of(dy).arithmetic());

        let of_w2 = self.w2.backward(b, Kernel::Dact, ("dy", dy.clone()), true)?;
        let call = of_w2.of_rows(b, &backward.epilogue)?;
        let call = passing(call, [(self.act.epilogue.inputs()[0].name.clone(), Argument::Tensor(product.clone()))]);
        let (seeds, dtypes) = (self.act.seeds(b, 1)?, [dc, share.or(dprob), h]);
        let Gradients { product, prob, rebuilt } = self.act.backward(b, "dact", call, &backward, seeds, dtypes)?;
        let second = self.through_fc2(b, dy, share)?;
        self.routing_gradient(b, prob, second);
        Ok((of_w2, product, rebuilt))
    }

    /// One more pass over `dy`, for the gradient of `bias2`. It returns `bias2`'s share of the routing weight's gradient
    /// if a type is given for that.
    fn through_fc2(&self, b: &mut Builder, dy: &Operand<BufferId>, share: Option<DType>) -> Result<Option<Symbol>> {
        if self.second.is_empty() || b.wanted("bias2").is_none() && share.is_none() {
            return Ok(None);
        }
        let backward = Epilogue::fc2().backward().epilogue;
        let call = Call::apply(&backward, b.program.dequantized(dy, DType::F32)?, Some(self.offs.clone()));
        let call = passing(b.scheduled(Kernel::Dact, call), self.second.clone());
        let dtypes = [None, b.wanted("bias2").map(|wanted| wanted.dtype), share];
        let mut found = in_place(b.program.call("dbias2", asking(call, &dtypes))?, &dtypes);
        found[1].take().into_iter().for_each(|dbias2| b.program.result("bias2", dbias2, None));
        Ok(found.pop().flatten())
    }

    fn prob_name(&self) -> &'static str {
        if self.routing.is_some() { "topk_weights" } else { "prob" }
    }

    /// Makes a result of the sum of its shares, in the order of the choices if the rows are routed.
    fn routing_gradient(&self, b: &mut Builder, first: Option<Symbol>, second: Option<Symbol>) {
        let (Some(wanted), Some(first)) = (b.wanted(self.prob_name()), first) else { return };
        let rows = self.routing.map(|routing| &routing.rows);
        let whole = match (self.routing, second) {
            (None, None) => first.clone(),
            (Some(routing), None) => routing.unsorted(b, &first),
            (_, Some(second)) => {
                b.program.combine(&column(&first), Some(column(&second)), rows.map(column).as_ref(), wanted.dtype)
            }
        };
        b.program.result(&wanted.name, Tensor::new(whole.data, wanted.dtype, &rows.unwrap_or(&first).shape), Some(1));
    }
}
