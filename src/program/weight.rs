//! A GEMM's weights, with any low-rank adapter beside them: the three products that they take part in.
//!
//! The weights `w + scale * b @ a` are never formed. A narrow GEMM *projects* the rows, `scale * x @ a.T`, and the main
//! kernel adds the projection's product with `b` to its accumulators.

use super::builder::{Builder, Symbol};
use super::narrow::{GRADIENT_OF_A, GRADIENT_OF_B, PROJECTION};
use super::{Binding, BufferId, Wanted};
use crate::call::{Argument, Operands, Side};
use crate::common::error::refuse;
use crate::quant::Quantized;
use crate::{Call, Epilogue, Kernel, Operand, Result};

/// A GEMM's rows, and what errors call them.
pub type Rows = (&'static str, Operand<BufferId>);

/// The argument `NAME`, whose adapter is `NAME.a`, `NAME.b` and `NAME.scale`. A training pass may save its
/// quantised transpose as `NAME.mT`.
#[derive(Clone)]
pub struct Weight {
    name: &'static str,
    offs: Symbol,
    is_transposed: bool,
}

impl Weight {
    pub fn new(name: &'static str, offs: &Symbol) -> Self {
        Self { name, offs: offs.clone(), is_transposed: false }
    }

    /// The weights that give the gradient of the rows.
    pub fn transposed(&self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self.clone() }
    }

    fn part(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.name)
    }

    pub fn has_adapter(&self, b: &Builder) -> bool {
        b.arguments.get(&self.part("a")).is_some()
    }

    /// Whether a gradient is wanted that needs the rows that it multiplied.
    pub fn wants_rows(&self, b: &Builder) -> bool {
        b.wanted(self.name).or(b.wanted(&self.part("a"))).is_some()
    }

    /// Whether any gradient of it is wanted.
    pub fn is_trained(&self, b: &Builder) -> bool {
        self.wants_rows(b) || b.wanted(&self.part("b")).is_some()
    }

    /// The adapter's factor that meets the rows, `[groups, rank, k]`, and then the other, `[groups, n, rank]`.
    fn factors(&self, b: &Builder) -> Result<[Symbol; 2]> {
        let [down, up] = ["a", "b"].map(|suffix| b.arguments.tensor(&self.part(suffix)).cloned());
        Ok(if self.is_transposed { [up?.transposed(), down?.transposed()] } else { [down?, up?] })
    }

    /// `scale * x @ a.T`, if there is an adapter.
    pub fn project(&self, b: &mut Builder, kernel: Kernel, (name, x): &Rows) -> Result<Option<Symbol>> {
        if !self.has_adapter(b) {
            return Ok(None);
        }
        let [down, _] = self.factors(b)?;
        let scale = match b.arguments.required(&self.part("scale"))? {
            Binding::Number(number) => Argument::Number(*number),
            _ => Argument::Tensor(b.arguments.tensor(&self.part("scale"))?.clone()),
        };
        let x = b.program.dequantized(x, down.dtype)?;
        let mut call = Call::linear(&Epilogue::projection(), x, down, self.offs.clone()).named([name, "a"]);
        call.inputs.push(("scale".to_owned(), scale));
        let mut call = b.scheduled(kernel, call);
        call.options.precision = None;
        b.output_of(PROJECTION, call).map(Some)
    }

    /// `epilogue(x @ w[group].T)`. If it `saves`, the projection becomes a result, for the backward to read.
    pub fn linear(
        &self,
        b: &mut Builder,
        kernel: Kernel,
        epilogue: &Epilogue,
        x: &Rows,
        saves: Option<usize>,
    ) -> Result<Call<BufferId>> {
        if self.has_adapter(b) {
            self.linear_after(b, kernel, &Epilogue::linear(), x, None)?.outputs()?; // so that errors name the weights
        }
        let projected = self.project(b, kernel, x)?;
        if let (Some(projected), Some(_)) = (&projected, saves) {
            b.last.push((self.part("projected"), projected.clone().into(), saves));
        }
        let call = self.linear_after(b, kernel, epilogue, x, projected.as_ref())?;
        if saves.is_some() { self.saving_transpose(b, call) } else { Ok(call) }
    }

    /// Quantises the call's weights ahead of it, if the same pass is to give their transpose.
    fn saving_transpose(&self, b: &mut Builder, mut call: Call<BufferId>) -> Result<Call<BufferId>> {
        let Some(recipe) = call.recipe(Side::A).filter(|&recipe| b.saves_transpose(self.name, recipe)) else {
            return Ok(call);
        };
        if let Operands::Linear { w, .. } = &mut call.operands
            && let Operand::Plain(plain) = w
        {
            *w = b.quantize(self.name, plain, recipe, None)?.into();
        }
        Ok(call)
    }

    /// The same for rows that have been projected.
    pub fn linear_after(
        &self,
        b: &Builder,
        kernel: Kernel,
        epilogue: &Epilogue,
        (x_name, x): &Rows,
        projected: Option<&Symbol>,
    ) -> Result<Call<BufferId>> {
        let name = self.name;
        let w = match (self.is_transposed, b.arguments.get(&self.part("mT"))) {
            (true, Some(saved)) => saved.clone(),
            (true, None) => b.arguments.required(name)?.clone().transposed(),
            (false, _) => b.arguments.required(name)?.clone(),
        };
        if let (Some(precision), Binding::Operand(Operand::Plain(w))) = (b.layer.options.precision, &w) {
            Quantized::layout(name, precision.weights(), &w.shape)?; // the weights must have a form that can be kept
        }
        let call = |w| Call::quantized_linear(epilogue, x.clone(), w, self.offs.clone());
        let mut call = match w {
            Binding::Operand(w) => call(w),
            Binding::Matrices(w, offsets) => call(w.into()).listed(offsets),
            Binding::Number(_) => refuse!(Type, "`{name}` is a number; expected a tensor"),
        };
        if let Some(rows) = projected.cloned() {
            let [_, cols] = self.factors(b)?;
            call = call.plus_low_rank(rows, cols);
        }
        let mut call = b.scheduled(kernel, call.named([x_name, name]));
        if self.is_transposed {
            b.round_gradient(&mut call, Side::B)?;
        }
        Ok(call)
    }

    /// Starts the backward from the product's gradient. That is projected if the rows' gradient is wanted, or `a`'s.
    pub fn backward(&self, b: &mut Builder, kernel: Kernel, dc: Rows, wants_dx: bool) -> Result<Backward> {
        let is_needed = wants_dx || b.wanted(&self.part("a")).is_some();
        let projected = if is_needed { self.transposed().project(b, kernel, &dc)? } else { None };
        Ok(Backward { weight: self.clone(), kernel, dc, projected })
    }
}

/// Weights with the gradient of their product.
pub struct Backward {
    weight: Weight,
    kernel: Kernel,
    dc: Rows,
    projected: Option<Symbol>,
}

impl Backward {
    /// `epilogue(dc @ w[group])`, where the product is the gradient of the rows.
    pub fn of_rows(&self, b: &Builder, epilogue: &Epilogue) -> Result<Call<BufferId>> {
        self.weight.transposed().linear_after(b, self.kernel, epilogue, &self.dc, self.projected.as_ref())
    }

    /// Adds the wanted gradients of the weights and of their adapter to the results. `x` gives the rows, once for each
    /// kernel that reads them.
    pub fn of_weights(
        &self,
        b: &mut Builder,
        kernel: Kernel,
        x: impl Fn(&mut Builder) -> Result<Operand<BufferId>>,
    ) -> Result<()> {
        let (Self { weight, dc: (_, dc), .. }, precision) = (self, b.layer.options.precision);
        let of_factor = |b: &mut Builder, role, wanted: &Wanted, operands: [&Operand<BufferId>; 2]| {
            b.weight_gradient((kernel, role), wanted, operands, &weight.offs, None)
        };
        if let Some(db) = b.wanted(&weight.part("b")) {
            let projected = b.arguments.operand(&weight.part("projected"))?;
            of_factor(b, GRADIENT_OF_B, db, [dc, projected])?;
        }
        if let (Some(da), Some(projected)) = (b.wanted(&weight.part("a")), &self.projected) {
            let x = x(b)?;
            of_factor(b, GRADIENT_OF_A, da, [&projected.clone().into(), &x])?;
        }
        let Some(dw) = b.wanted(weight.name) else { return Ok(()) };
        let x = x(b)?;
        b.weight_gradient((kernel, kernel.word()), dw, [dc, &x], &weight.offs, precision)
    }
}
