//! Appends operations to a program, checking each and giving its outputs new buffers.

use super::{Binding, Bindings, BufferId, Combine, Layer, Op, Program, Wanted};
use crate::call::{Argument, Checked, Side, quantizable};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::quant::{self, Format, Precision, Quantized, Recipe, Role};
use crate::{Along, Axes, Call, DType, Kernel, Operand, Options, Result, Tensor};

/// A tensor inside a program.
pub type Symbol = Tensor<BufferId>;

/// An epilogue's inputs, by its own names for them.
pub type Inputs = Vec<(String, Argument<BufferId>)>;

/// A call's wanted outputs, by name.
pub type Outputs = Vec<(String, Operand<BufferId>)>;

impl Program {
    /// All inputs must be added before any other buffer.
    pub(super) fn input<D>(&mut self, tensor: &Tensor<D>) -> Symbol {
        self.inputs += 1;
        self.buffer(tensor)
    }

    pub(super) fn buffer<D>(&mut self, layout: &Tensor<D>) -> Symbol {
        self.buffers.push(layout.with_data(()));
        layout.with_data(BufferId(self.buffers.len() - 1))
    }

    pub(super) fn dense(&mut self, dtype: DType, shape: &[usize]) -> Symbol {
        self.buffer(&Tensor::new((), dtype, shape))
    }

    pub(super) fn quantized(&mut self, layout: &Quantized<()>) -> Result<Quantized<BufferId>> {
        layout.try_map("", &mut |_, part| Ok(self.buffer(part)))
    }

    /// A call that needs no row statistic. It gives the wanted outputs with their names, in the epilogue's order.
    pub(super) fn stage(&mut self, role: &'static str, call: Call<BufferId>) -> Result<Outputs> {
        let Checked { outputs, quantized, .. } = Checked::new(&call, Environment::default())?;
        let (first, mut named) = (self.buffers.len(), Vec::new());
        for ((output, wanted), quantized) in call.epilogue.outputs().iter().zip(outputs).zip(quantized) {
            match (quantized, wanted) {
                (Some(layout), _) => named.push((output.name.clone(), self.quantized(&layout)?.into())),
                (None, Some(layout)) => named.push((output.name.clone(), self.buffer(&layout).into())),
                (None, None) => {}
            }
        }
        let outputs = (first..self.buffers.len()).map(BufferId).collect();
        self.ops.push(Op::Call { role, call: Box::new(call), outputs, scatter: None });
        Ok(named)
    }

    /// `result` may be any dense view of its buffers, which are then allocated in that layout.
    pub(super) fn result(&mut self, name: &str, result: impl Into<Binding<BufferId>>, rows: Option<usize>) {
        let result = result.into();
        for tensor in result.tensors() {
            self.buffers[tensor.data.0] = tensor.with_data(());
        }
        self.results.0.push((name.to_owned(), result));
        self.rows.push(rows);
    }

    /// See [`Combine`].
    pub(super) fn combine(
        &mut self,
        from: &Symbol,
        addend: Option<Symbol>,
        index: Option<&Symbol>,
        dtype: DType,
    ) -> Symbol {
        let to = self.dense(dtype, &[index.unwrap_or(from).shape[0], from.shape[1]]);
        self.ops.push(Op::Combine(Combine {
            from: from.clone(),
            addend,
            index: index.cloned(),
            inverse: None,
            to: to.clone(),
        }));
        to
    }

    /// Copies the rows of `from` that `index` names. See [`Combine`] for its `inverse`.
    pub(super) fn gather(&mut self, from: &Symbol, index: &Symbol, inverse: &Symbol) -> Symbol {
        let (to, [index, inverse]) =
            (self.dense(from.dtype, &[index.shape[0], from.shape[1]]), [index, inverse].map(Symbol::clone));
        self.ops.push(Op::Combine(Combine {
            from: from.clone(),
            addend: None,
            index: Some(index),
            inverse: Some(inverse),
            to: to.clone(),
        }));
        to
    }

    /// The operand itself if it is plain, and otherwise the numbers that it stands for.
    pub(super) fn dequantized(&mut self, operand: &Operand<BufferId>, dtype: DType) -> Result<Symbol> {
        match operand {
            Operand::Plain(tensor) => Ok(tensor.clone()),
            Operand::Quantized(from) => {
                let to = self.buffer(&quant::result_for(from, dtype)?);
                self.ops.push(Op::Dequantize { from: from.clone(), to: to.clone() });
                Ok(to)
            }
            Operand::Transposed(_) => refuse!(Argument, "only weights can be transposed once they are quantised"),
        }
    }
}

/// A program in the making, with what was asked of it.
pub struct Builder<'a> {
    pub program: Program,
    pub layer: &'a Layer,
    pub arguments: &'a Bindings<BufferId>,
    pub wanted: &'a [Wanted],
    /// Results that follow all others, each with its rows for each row of the first argument.
    pub last: Vec<(String, Binding<BufferId>, Option<usize>)>,
}

impl<'a> Builder<'a> {
    pub fn wanted(&self, name: &str) -> Option<&'a Wanted> {
        self.wanted.iter().find(|wanted| wanted.name == name)
    }

    pub fn scheduled(&self, kernel: Kernel, call: Call<BufferId>) -> Call<BufferId> {
        call.with_options(Options { kernel: Some(kernel), ..self.layer.options.clone() })
    }

    /// Says which operand of a GEMM is a gradient. If that is rounded stochastically, it passes what the numbers are
    /// drawn by: the seed, and for routed rows their choices.
    pub fn round_gradient(&self, call: &mut Call<BufferId>, side: Side) -> Result<()> {
        call.gradient = Some(side);
        let Some(recipe) = call.recipe(side).filter(|recipe| recipe.is_stochastic()) else { return Ok(()) };
        call.seed = self.arguments.optional("seed")?.cloned();
        if recipe.role == Role::Rows && call.seed.is_some() {
            call.choices = self.arguments.optional("route.choices")?.cloned();
        }
        Ok(())
    }

    /// Whether the pass that quantises this argument also gives its transpose, which takes square blocks.
    pub fn saves_transpose(&self, name: &str, recipe: Recipe) -> bool {
        recipe.format == Format::Fp8Block128x128 && self.layer.transposes.iter().any(|saved| saved == name)
    }

    /// Quantises `x`, which is the argument `name`. A transpose that is saved becomes the result `NAME.mT`.
    pub fn quantize(
        &mut self,
        name: &str,
        x: &Symbol,
        recipe: Recipe,
        tensor_scale: Option<&Symbol>,
    ) -> Result<Quantized<BufferId>> {
        if recipe.role == Role::Weights {
            quantizable(name, x)?;
            Quantized::layout(name, recipe.format, &x.shape)?;
        }
        let saves_transpose = self.saves_transpose(name, recipe);
        let mut room_for = |x: &Symbol| self.program.quantized(&quant::layout_for(x, recipe, tensor_scale)?);
        let to = room_for(x)?;
        let transposed = saves_transpose.then(|| room_for(&x.clone().transposed())).transpose()?;
        self.last.extend(transposed.clone().map(|transposed| (format!("{name}.mT"), transposed.into(), None)));
        let (x, tensor_scale) = (x.clone(), tensor_scale.cloned());
        self.program.ops.push(Op::Quantize { x, recipe, tensor_scale, to: to.clone(), transposed });
        Ok(to)
    }

    /// The first output of a call that gives it unquantised.
    pub fn output_of(&mut self, role: &'static str, call: Call<BufferId>) -> Result<Symbol> {
        let outputs = self.program.call(role, call)?;
        Ok(outputs[0].1.plain().expect("the output has no format").clone())
    }

    /// Makes results of the activation's outputs, and of any saved product after them. All but the first have so many
    /// `rows` for each row of the first argument.
    pub fn forward_results(&mut self, outputs: impl IntoIterator<Item = Operand<BufferId>>, rows: usize) {
        let mut outputs = outputs.into_iter();
        for (at, (declared, output)) in self.layer.act.outputs().iter().zip(&mut outputs).enumerate() {
            let rows = row_axis(declared.axes, if at == 0 { 1 } else { rows });
            self.program.result(&format!("out.{}", declared.name), output, rows);
        }
        outputs.for_each(|product| self.program.result("product", product, Some(rows)));
    }

    /// `dy.T @ x` for each group, which goes where [`Wanted`] says.
    pub fn weight_gradient(
        &mut self,
        (kernel, role): (Kernel, &'static str),
        Wanted { name, dtype, transposed }: &Wanted,
        [dy, x]: [&Operand<BufferId>; 2],
        offs: &Symbol,
        precision: Option<Precision>,
    ) -> Result<()> {
        // The product runs along the rows, so scales for blocks of a row are of no use to it.
        let operands = dy.plain().or(x.plain()).map_or(DType::Bf16, |plain| plain.dtype);
        let (dy, x) = (self.program.dequantized(dy, operands)?, self.program.dequantized(x, operands)?);
        let mut call = match transposed {
            true => Call::wgrad(x, dy, offs.clone()).named(["x", "dy"]),
            false => Call::wgrad(dy, x, offs.clone()),
        };
        let [onto, out] = ["onto", "out"].map(|suffix| {
            let given = self.arguments.get(&format!("{name}.{suffix}")).cloned();
            given.map(|given| if *transposed { given.transposed() } else { given })
        });
        let stack = |given: &Binding<BufferId>| match given {
            Binding::Operand(Operand::Plain(stack)) | Binding::Matrices(stack, _) => Ok(stack.clone()),
            _ => refuse!(Type, "the gradient of `{name}` can only be written or added to an ordinary tensor"),
        };
        let offsets = |given: &Option<Binding<BufferId>>| match given {
            Some(Binding::Matrices(_, offsets)) => Some(offsets.clone()),
            _ => None,
        };
        if let Some(given) = &onto {
            if offsets(&onto) != offsets(&out) {
                refuse!(Argument, "`{name}.onto` and `{name}.out` must be the same list, if either is one");
            }
            call = call.input("onto", stack(given)?);
        }
        call.group_offsets = offsets(&out);
        let mut call = self.scheduled(kernel, call.output("dw", Some(*dtype)));
        call.options.precision = precision;
        self.round_gradient(&mut call, if *transposed { Side::A } else { Side::B })?;
        let dw = self.output_of(role, call)?;
        let Some(given) = &out else {
            self.program.result(name, if *transposed { dw.transposed() } else { dw }, None);
            return Ok(());
        };
        let out = stack(given)?;
        if (out.dtype, &out.shape) != (dw.dtype, &dw.shape)
            || !out.is_dense(matches!(given, Binding::Matrices(..)).into())
        {
            refuse!(Argument, "`{name}.out` must be a dense {} tensor of the gradient's shape", dw.dtype);
        }
        if let Some(Op::Call { outputs, .. }) = self.program.ops.last_mut() {
            *outputs = vec![out.data];
        }
        Ok(())
    }
}

/// Passes those of `inputs` that the call's epilogue reads beside its product.
pub fn passing(
    mut call: Call<BufferId>,
    inputs: impl IntoIterator<Item = (String, Argument<BufferId>)>,
) -> Call<BufferId> {
    let epilogue = call.epilogue.clone();
    call.inputs
        .extend(inputs.into_iter().filter(|(name, _)| epilogue.inputs()[1..].iter().any(|input| input.name == *name)));
    call
}

/// Asks for each of the call's outputs that has a type in `dtypes`.
pub fn asking(call: Call<BufferId>, dtypes: &[Option<DType>]) -> Call<BufferId> {
    let epilogue = call.epilogue.clone();
    let asked = epilogue.outputs().iter().zip(dtypes).filter(|(_, dtype)| dtype.is_some());
    asked.fold(call, |call, (output, &dtype)| call.output(&output.name, dtype))
}

/// The outputs that were asked for so, each in the place of its type.
pub fn in_place(outputs: Outputs, dtypes: &[Option<DType>]) -> Vec<Option<Symbol>> {
    let mut outputs = outputs.into_iter().filter_map(|(_, output)| output.plain().cloned());
    dtypes.iter().map(|dtype| dtype.and_then(|_| outputs.next())).collect()
}

/// The type of a GEMM's outputs, if this is its first operand.
pub fn dtype_of(operand: &Operand<BufferId>) -> DType {
    operand.plain().map_or(DType::Bf16, |plain| plain.dtype)
}

/// So many `rows` for each row of the first argument, if a result with these axes has any.
pub fn row_axis(axes: Axes, rows: usize) -> Option<usize> {
    (axes.along == Along::Row).then_some(rows)
}
