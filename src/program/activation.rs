//! One of the user's epilogues inside a layer: the arguments that feed it, and the gradients that it gives them.

use super::BufferId;
use super::builder::{Builder, Inputs, Outputs, Symbol, asking, in_place, passing, row_axis};
use super::moe::Routing;
use super::stages::Statistics;
use crate::call::{Argument, Checked};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::ir::grad::Lead;
use crate::program::Binding;
use crate::{Along, Backward, Call, DType, Epilogue, Kernel, Operand, Result};

pub struct Activation<'a> {
    pub epilogue: Epilogue,
    /// `act` or `post`, which the names of its arguments and results have in them.
    scope: &'static str,
    routing: Option<&'a Routing>,
    inputs: Inputs,
    /// For each input after the product, the argument that gives it. The routing weight's is `prob`.
    sources: Vec<String>,
}

/// What a backward gives beside the results that it adds itself. Each is there if a type was given for it.
#[derive(Default)]
pub struct Gradients {
    /// That of the product, and that of a gate which lies apart from it.
    pub product: [Option<Symbol>; 2],
    pub prob: Option<Symbol>,
    /// The forward's first output, computed again.
    pub rebuilt: Option<Symbol>,
}

/// For each output, its gradient if it has one.
type Seeds = Vec<Option<Symbol>>;

impl<'a> Activation<'a> {
    /// Its inputs are the arguments `SCOPE.NAME`.
    pub fn new(
        b: &mut Builder,
        scope: &'static str,
        epilogue: &Epilogue,
        routing: Option<&'a Routing>,
    ) -> Result<Self> {
        let (arguments, mut inputs) = (b.arguments, Inputs::new());
        for (source, given) in arguments.iter() {
            let Some((_, name)) = source.split_once('.').filter(|&(prefix, _)| prefix == scope) else { continue };
            let is_by_row = epilogue.inputs().iter().any(|input| input.name == name && input.axes.along == Along::Row);
            let argument = match (given, routing.filter(|_| is_by_row)) {
                (Binding::Number(number), _) => Argument::Number(*number),
                (_, Some(routing)) => Argument::Tensor(routing.sorted_choices(b, name, arguments.tensor(source)?)?),
                (_, None) => Argument::Tensor(arguments.tensor(source)?.clone()),
            };
            inputs.push((name.to_owned(), argument));
        }
        let sources = epilogue.inputs()[1..].iter().map(|input| format!("{scope}.{}", input.name)).collect();
        Ok(Self { epilogue: epilogue.clone(), scope, routing, inputs, sources })
    }

    /// Gives the input with this index one of the layer's own tensors, if there is one.
    pub fn pass(&mut self, index: usize, source: &str, tensor: Option<&Symbol>) -> Result<()> {
        let (Some(tensor), name) = (tensor, &self.epilogue.inputs()[index].name) else { return Ok(()) };
        if self.inputs.iter().any(|(bound, _)| bound == name) {
            refuse!(Argument, "`{source}` is passed and also bound in `{}`; keep one", self.scope);
        }
        self.sources[index - 1] = source.to_owned();
        self.inputs.push((name.clone(), Argument::Tensor(tensor.clone())));
        Ok(())
    }

    /// The same for the routing weight, if the epilogue is the [expert](Epilogue::expert) of this `own` one.
    pub fn pass_weight(&mut self, own: &Epilogue, prob: Option<&Symbol>) -> Result<()> {
        self.pass(own.formula().routing_weight().unwrap_or(own.inputs().len() + 1), "prob", prob)
    }

    /// For an epilogue [whose gate lies apart](Epilogue::with_gate_apart). The backward reads the saved one.
    pub fn pass_gate(&mut self, b: &Builder) -> Result<()> {
        self.pass(self.sources.len(), "gate", b.arguments.optional("gate")?)
    }

    /// Its rows for each row of the layer's first argument.
    pub fn rows_per_row(&self) -> usize {
        self.routing.map_or(1, Routing::top)
    }

    /// The gradients that are given for the layer's outputs, from the one with index `first` on.
    pub fn seeds(&self, b: &mut Builder, first: usize) -> Result<Seeds> {
        let (arguments, mut seeds) = (b.arguments, vec![None; first]);
        for output in &b.layer.act.outputs()[first..] {
            let name = format!("grad.{}", output.name);
            seeds.push(match (arguments.optional(&name)?, self.routing) {
                (Some(given), Some(routing)) if output.axes.along == Along::Row => {
                    Some(routing.sorted_choices(b, &name, given)?)
                }
                (given, _) => given.cloned(),
            });
        }
        Ok(seeds)
    }

    /// Runs a call that has this epilogue. If it `saves`, its row statistics become results, for the backward to read.
    pub fn forward(
        &self,
        b: &mut Builder,
        role: &'static str,
        mut call: Call<BufferId>,
        saves: bool,
    ) -> Result<Vec<Operand<BufferId>>> {
        call.inputs.extend(self.inputs.clone());
        let mut statistics = Statistics::new();
        let outputs = self.run(b, role, call, &mut statistics)?;
        for (fingerprint, statistic) in statistics.into_iter().filter(|_| saves) {
            b.last.push((self.saved_prefix() + &fingerprint, statistic.into(), Some(self.rows_per_row())));
        }
        Ok(outputs.into_iter().map(|(_, output)| output).collect())
    }

    /// Runs a call that has a `backward` of this epilogue, and makes results of the wanted gradients of its inputs.
    /// The types are those of the [`Gradients`].
    pub fn backward(
        &self,
        b: &mut Builder,
        role: &'static str,
        call: Call<BufferId>,
        backward: &Backward,
        seeds: Seeds,
        [product, prob, rebuilt]: [Option<DType>; 3],
    ) -> Result<Gradients> {
        let of_inputs = self.sources.iter().map(|source| match source.as_str() {
            "prob" => prob,
            "gate" => product,
            _ => Some(b.wanted(source)?.dtype),
        });
        let dtypes: Vec<_> = [product].into_iter().chain(of_inputs).chain([rebuilt]).collect();
        if dtypes.iter().all(Option::is_none) {
            return Ok(Gradients::default());
        }
        let seeds =
            backward.seeds.iter().zip(seeds).filter_map(|(name, seed)| name.clone().zip(seed.map(Argument::Tensor)));
        let call = asking(passing(call, self.inputs.iter().cloned().chain(seeds)), &dtypes);
        let (arguments, prefix) = (b.arguments, self.saved_prefix());
        let saved = arguments.iter().filter_map(|(name, _)| Some((name.strip_prefix(&prefix)?, name)));
        let saved = saved.map(|(fingerprint, name)| Ok((fingerprint.to_owned(), arguments.tensor(name)?.clone())));
        let mut found = in_place(self.run(b, role, call, &mut saved.collect::<Result<_>>()?)?, &dtypes);

        let mut gradients = Gradients { product: [found[0].take(), None], prob: None, rebuilt: found.pop().flatten() };
        for ((source, input), gradient) in self.sources.iter().zip(&self.epilogue.inputs()[1..]).zip(found.drain(1..)) {
            let gradient = match (gradient, self.routing) {
                (None, _) => continue,
                (gradient, _) if source == "prob" => {
                    gradients.prob = gradient;
                    continue;
                }
                (gradient, _) if source == "gate" => {
                    gradients.product[1] = gradient;
                    continue;
                }
                (Some(sorted), Some(routing)) if input.axes.along == Along::Row => routing.unsorted(b, &sorted),
                (Some(gradient), _) => gradient,
            };
            b.program.result(source, gradient, row_axis(input.axes, self.rows_per_row()));
        }
        Ok(gradients)
    }

    /// The same without a GEMM. The pass runs over the argument `product`, or over a seed if it does not need that.
    pub fn backward_alone(
        &self,
        b: &mut Builder,
        role: &'static str,
        product: &str,
        seeds: Seeds,
        offs: Option<&Symbol>,
        [dc, dprob]: [Option<DType>; 2],
    ) -> Result<Gradients> {
        let mut backward = self.epilogue.backward();
        if backward.leading_output().is_some_and(|at| seeds[at].is_none()) && b.arguments.get(product).is_some() {
            backward = self.epilogue.differentiated(Lead::Product, false);
        }
        let stored = match backward.leading_output().map(|at| (&self.epilogue.outputs()[at].name, &seeds[at])) {
            Some((_, Some(seed))) => seed,
            Some((name, None)) => refuse!(Argument, "`grad.{name}` is missing"),
            None => b.arguments.tensor(product)?,
        };
        let call = b.scheduled(Kernel::Dact, Call::apply(&backward.epilogue, stored.clone(), offs.cloned()));
        self.backward(b, role, call, &backward, seeds, [dc, dprob, None])
    }

    fn saved_prefix(&self) -> String {
        format!("statistic.{}.", self.scope)
    }

    fn run(
        &self,
        b: &mut Builder,
        role: &'static str,
        mut call: Call<BufferId>,
        statistics: &mut Statistics,
    ) -> Result<Outputs> {
        if call.epilogue.is_random() {
            call.seed = b.arguments.optional("seed")?.cloned();
            call.choices = match self.routing {
                Some(routing) => Some(routing.choices.clone()),
                None => b.arguments.optional("route.choices")?.cloned(),
            };
        }
        if b.layer.searches_for_nan {
            let checked = Checked::new(&call, Environment::default())?;
            let search =
                call.epilogue.derived(call.epilogue.formula().nan_search(&checked.present(), &checked.wanted()));
            let line = b.output_of("search for NaN", call.clone().with_epilogue(search))?;
            b.last.push((format!("nan.{}", self.scope), line.into(), None));
        }
        b.program.call_knowing(role, call, statistics)
    }
}
