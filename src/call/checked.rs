//! Checks a call's names, types and shapes against each other.

use super::{Argument, Call, LowRank, Operand, Operands, Pairs, Side, Wanted, offsets, operand};
use crate::common::determinism;
use crate::common::environment::Environment;
use crate::common::error::{hint, refuse};
use crate::common::schedule::ScheduleOptions;
use crate::ir::{Along, Axes, Input};
use crate::quant::{Format, Quantized, Recipe};
use crate::{DType, Result, Tensor};

/// Kernels count rows and columns in 32 bits, and the copy engine's clipping takes a bit of its own.
const MAX_EXTENT: usize = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub groups: usize,
    /// The rows that `offs` divides.
    pub rows: usize,
    /// The epilogue's columns: half of the product's, if that is a pair.
    pub cols: usize,
    /// The operands' other extent: `k` for a row GEMM, and `n` for a weight gradient.
    pub k: usize,
}

/// A call that makes sense.
pub struct Checked<'a, D> {
    pub call: &'a Call<D>,
    pub sizes: Sizes,
    /// The operands' type: that of `x` if they differ, and bf16 if `x` came quantised.
    pub dtype: DType,
    /// The formats that a GEMM multiplies its two operands in.
    pub formats: [Option<Format>; 2],
    /// For each input of the epilogue, what was passed. The product's place is empty.
    pub inputs: Vec<Option<&'a Argument<D>>>,
    /// For each output of the epilogue, its type and shape if it is wanted. One that is to be quantised is f32.
    pub outputs: Vec<Option<Tensor<()>>>,
    /// For each output of the epilogue, its parts if it is wanted in a low-precision format.
    pub quantized: Vec<Option<Quantized<()>>>,
    /// The schedule, with `reduce` decided, and with the environment's back end unless it names one.
    pub lines: ScheduleOptions,
    pub environment: Environment,
}

impl<'a, D> Checked<'a, D> {
    pub fn new(call: &'a Call<D>, environment: Environment) -> Result<Self> {
        let formats = formats(call)?;
        let (sizes, dtype) = operands(call, formats)?;
        let (inputs, outputs, quantized) = Default::default();
        let mut checked = Self {
            call,
            sizes,
            dtype,
            formats,
            inputs,
            outputs,
            quantized,
            lines: lines(call, environment),
            environment,
        };
        checked.inputs = checked.bind_inputs()?;
        checked.choose_outputs()?;
        check_random(call, sizes.rows)?;
        check_low_rank(call, sizes)?;

        if let Some(offsets) = call.group_offsets.as_ref().filter(|offsets| offsets.len() != sizes.groups) {
            refuse!(Argument, "{} matrices are listed; expected {}, one for each group", offsets.len(), sizes.groups);
        }
        if let (Some(_), Operands::Wgrad { .. }, [_, Some(Argument::Tensor(onto))], [Some(dw)]) =
            (&call.group_offsets, &call.operands, &checked.inputs[..], &checked.outputs[..])
            && onto.dtype != dw.dtype
        {
            refuse!(Type, "`onto` has type {}; expected {}, as it lies where the output does", onto.dtype, dw.dtype);
        }

        let formula = call.epilogue.formula();
        let inputs =
            formula.inputs.iter().enumerate().filter(|&(index, _)| index == 0 || checked.inputs[index].is_some());
        let outputs = formula.outputs.iter().zip(&checked.outputs).filter(|(_, wanted)| wanted.is_some());
        for (name, axes) in inputs.map(|(_, i)| (&i.name, i.axes)).chain(outputs.map(|(o, _)| (&o.name, o.axes))) {
            if axes.along == Along::Group && call.offs.is_none() {
                refuse!(Argument, "`offs` is missing, but `{name}{axes}` varies by group");
            }
            if let (2, Pairs::Interleave(block)) = (axes.halves(), call.options.pairs)
                && sizes.cols % block != 0
            {
                refuse!(Argument, "`pairs` is interleave:{block}, which does not divide the {} columns", sizes.cols);
            }
        }
        Ok(checked)
    }

    /// The type of a GEMM's operands where they are not FP8. A precision that leaves them unquantised still rounds
    /// float32 to bf16.
    pub fn multiplied_as(&self) -> DType {
        let is_wgrad = matches!(self.call.operands, Operands::Wgrad { .. });
        let is_rounded = is_wgrad && self.call.options.precision.is_some() && self.dtype == DType::F32;
        if is_rounded || self.formats != [None; 2] { DType::Bf16 } else { self.dtype }
    }

    /// For each input of the epilogue, whether it has a value. The product has.
    pub fn present(&self) -> Vec<bool> {
        self.inputs.iter().enumerate().map(|(index, input)| index == 0 || input.is_some()).collect()
    }

    /// For each output of the epilogue, whether it is asked for.
    pub fn wanted(&self) -> Vec<bool> {
        self.outputs.iter().map(Option::is_some).collect()
    }

    /// The tensors that the call gives, with a quantised output as its parts.
    pub fn named_outputs(&self) -> Vec<(String, Tensor<()>)> {
        let mut named = Vec::new();
        for ((output, wanted), quantized) in self.call.epilogue.outputs().iter().zip(&self.outputs).zip(&self.quantized)
        {
            match quantized {
                Some(quantized) => named.extend(quantized.clone().into_parts(&output.name)),
                None => named.extend(wanted.clone().map(|wanted| (output.name.clone(), wanted))),
            }
        }
        named
    }

    /// How an output is quantised, if it is.
    pub fn output_recipe(&self, output: usize) -> Option<Recipe> {
        let (name, format) = (&self.call.epilogue.outputs()[output].name, self.quantized[output].as_ref()?.format);
        match self.call.wanted.iter().flatten().rfind(|(asked, _)| asked == name) {
            Some(&(_, Wanted::Quantized(recipe))) => Some(recipe),
            _ => Some(format.into()),
        }
    }

    /// The tensor-wide scale that is given for a quantised output, if any.
    pub fn tensor_scale(&self, output: usize) -> Option<Argument<&'a D>> {
        let (declared, inputs) = (&self.call.epilogue.outputs()[output], self.call.epilogue.inputs());
        let is_as_declared = self.quantized[output].as_ref().map(|parts| parts.format) == declared.format;
        let name = declared.tensor_scale.as_ref().filter(|_| is_as_declared)?;
        let index = inputs.iter().position(|input| input.name == *name)?;
        match self.inputs[index] {
            Some(Argument::Tensor(tensor)) => Some(Argument::Tensor(tensor.with_data(&tensor.data))),
            Some(&Argument::Number(number)) => Some(Argument::Number(number)),
            None => inputs[index].default.map(Argument::Number),
        }
    }

    fn shape(&self, axes: Axes) -> Vec<usize> {
        let Sizes { groups, rows, cols, k } = self.sizes;
        match self.call.operands {
            Operands::Wgrad { .. } => vec![groups, k, cols],
            _ => axes.shape(groups, rows, cols),
        }
    }

    fn bind_inputs(&self) -> Result<Vec<Option<&'a Argument<D>>>> {
        let (epilogue, declared) = (self.call.epilogue.name(), self.call.epilogue.inputs());
        let mut bound = vec![None; declared.len()];
        for (name, argument) in &self.call.inputs {
            let Some(index) = declared.iter().position(|input| input.name == *name) else {
                let hint = hint(name, declared[1..].iter().map(|input| input.name.as_str()));
                refuse!(Argument, "`{epilogue}` has no input `{name}`; {hint}");
            };
            if index == 0 {
                refuse!(Argument, "`{name}` is the product of `{epilogue}`, so it cannot be passed as an input");
            }
            if bound[index].replace(argument).is_some() {
                refuse!(Argument, "the input `{name}` is passed twice");
            }
            self.check_argument(&declared[index], argument)?;
        }
        match declared.iter().zip(&bound).skip(1).find(|(input, bound)| bound.is_none() && input.default.is_none()) {
            Some((missing, _)) => refuse!(Argument, "the input `{missing}` of `{epilogue}` is missing"),
            None => Ok(bound),
        }
    }

    fn check_argument(&self, Input { name, axes, .. }: &Input, argument: &Argument<D>) -> Result<()> {
        let expected = self.shape(*axes);
        let Argument::Tensor(tensor) = argument else {
            if !expected.is_empty() {
                refuse!(Type, "`{name}` is a number; expected a tensor of shape {expected:?}, for `{name}{axes}`");
            }
            return Ok(());
        };
        well_formed(name, tensor)?;
        if expected.is_empty() && tensor.count() != 1 {
            refuse!(Argument, "`{name}` has shape {:?}; expected a number or a one-element tensor", tensor.shape);
        }
        if !expected.is_empty() && tensor.shape != expected {
            refuse!(Argument, "`{name}` has shape {:?}; expected {expected:?}, for `{name}{axes}`", tensor.shape);
        }
        if expected.len() == 3 && !tensor.is_dense(self.call.group_offsets.is_some().into()) {
            let dense = Tensor::new((), tensor.dtype, &expected).strides;
            refuse!(Argument, "`{name}` has strides {:?}; expected {dense:?}", tensor.strides);
        }
        Ok(())
    }

    fn choose_outputs(&mut self) -> Result<()> {
        let declared = self.call.epilogue.outputs();
        let mut asked = vec![self.call.wanted.is_none().then_some(Wanted::AsDeclared); declared.len()];
        for &(ref name, wanted) in self.call.wanted.iter().flatten() {
            let Some(index) = declared.iter().position(|output| output.name == *name) else {
                let hint = hint(name, declared.iter().map(|output| output.name.as_str()));
                refuse!(Argument, "`{}` has no output `{name}`; {hint}", self.call.epilogue.name());
            };
            let has_rows = declared[index].axes.is_element() && !matches!(self.call.operands, Operands::Wgrad { .. });
            match wanted {
                Wanted::Plain(dtype) if !dtype.is_float() => {
                    refuse!(Type, "the output `{name}` was asked for as {dtype}; expected a floating-point type")
                }
                Wanted::Quantized(Recipe { format, .. }) if !has_rows => {
                    refuse!(Type, "the output `{name}` was asked for as {format}; only one by row and col can be")
                }
                Wanted::Quantized(Recipe { format: Format::Fp8Block128x128, .. }) => refuse!(
                    Type,
                    "the output `{name}` was asked for as fp8_128x128, whose blocks would span groups; expected fp8_1x128"
                ),
                _ => asked[index] = Some(wanted),
            }
        }
        for (output, asked) in declared.iter().zip(asked) {
            let shape = self.shape(output.axes);
            let (dtype, format) = match (asked, output.format) {
                (None, _) => (None, None),
                (Some(Wanted::Plain(dtype)), _) => (Some(dtype), None),
                (Some(Wanted::Quantized(Recipe { format, .. })), _) | (_, Some(format)) => {
                    (Some(DType::F32), Some(format))
                }
                (Some(Wanted::AsDeclared), None) => (Some(output.dtype_for(self.dtype)), None),
            };
            self.outputs.push(dtype.map(|dtype| Tensor::new((), dtype, &shape)));
            self.quantized.push(format.map(|format| Quantized::layout(&output.name, format, &shape)).transpose()?);
        }
        Ok(())
    }
}

fn check_random<D>(call: &Call<D>, rows: usize) -> Result<()> {
    let is_routed =
        |choices: &Tensor<D>| choices.dtype == DType::I32 && choices.shape == [rows, 1] && choices.is_dense(0);
    if !call.choices.as_ref().is_none_or(is_routed) {
        refuse!(Argument, "`route.choices` is not as the forward pass gave it");
    }
    match &call.seed {
        Some(seed) => check_seed(seed),
        None if call.epilogue.is_random() => {
            refuse!(Argument, "`seed` is missing, but `{}` calls `uniform()`", call.epilogue.name())
        }
        None => Ok(()),
    }
}

pub fn check_seed<D>(seed: &Tensor<D>) -> Result<()> {
    if seed.dtype != DType::I64 {
        refuse!(Type, "`seed` has type {}; expected i64", seed.dtype);
    }
    if seed.count() != 1 {
        refuse!(Argument, "`seed` has shape {:?}; expected one element", seed.shape);
    }
    Ok(())
}

fn check_low_rank<D>(call: &Call<D>, sizes: Sizes) -> Result<()> {
    let Some(LowRank { rows, cols }) = &call.low_rank else { return Ok(()) };
    if !matches!(call.operands, Operands::Linear { .. }) {
        refuse!(Argument, "a low-rank product can only be added to that of `Call::linear`");
    }
    let ([count, rank], found) = (extents("rows", rows, "[rows, rank]")?, extents("b", cols, "[groups, n, rank]")?);
    let expected = [sizes.groups, sizes.cols * call.epilogue.inputs()[0].axes.halves(), rank];
    if count != sizes.rows || found != expected {
        let (name, rows) = (call.names[1], [sizes.rows, rank]);
        refuse!(
            Argument,
            "the low-rank factors beside `{name}` have shapes {:?} and {found:?}; expected {rows:?} and {expected:?}",
            [count, rank]
        );
    }
    if !same_type(("rows", rows), ("b", cols))?.is_float() {
        refuse!(Type, "the low-rank factors have type {}; expected a floating-point type", rows.dtype);
    }
    Ok(())
}

fn lines<D>(call: &Call<D>, environment: Environment) -> ScheduleOptions {
    let (options, kernel) = (&call.options, call.kernel());
    let mut lines = call.epilogue.schedule().lines(kernel);
    if let Some(schedule) = &options.schedule {
        lines = schedule.lines(kernel).over(&lines);
    }
    let (argument, framework) = (options.deterministic, options.framework_deterministic);
    lines.reduce = Some(determinism::choose(argument, lines.reduce, framework, environment));
    lines.backend = lines.backend.or(environment.backend);
    lines
}

fn formats<D>(call: &Call<D>) -> Result<[Option<Format>; 2]> {
    let [activations, weights] = [Side::B, Side::A].map(|side| call.recipe(side).map(|recipe| recipe.format));
    match &call.operands {
        Operands::Linear { x, w } => {
            let [of_x, of_w] = [x, w].map(|operand| operand.quantized().map(|quantized| quantized.format));
            let formats = [of_x.or(activations), of_w.or(weights)];
            if formats[1].is_some() && call.group_offsets.is_some() {
                refuse!(
                    Argument,
                    "`{}` is a list of matrices; expected one stack, as it is multiplied in low precision",
                    call.names[1]
                );
            }
            operand::check_formats(call.names, x, w, formats).map(|()| formats)
        }
        Operands::Wgrad { .. } | Operands::Stored(_) => Ok([activations; 2]),
    }
}

fn operands<D>(call: &Call<D>, formats: [Option<Format>; 2]) -> Result<(Sizes, DType)> {
    let (product, [one, other]) = (&call.epilogue.inputs()[0], call.names);
    let groups = match &call.offs {
        Some(offs) => offsets::check_layout(offs).and_then(|()| extents::<_, 1>("offs", offs, "[groups]"))?[0],
        None => 1,
    };
    let (first, dtype, [rows, n, k]) = match &call.operands {
        Operands::Linear { x, w } => {
            let dtype = linear_type((one, x), (other, w), formats)?;
            let (x, w) = (&x.described(), &w.described());
            let ([rows, k], [experts, n, depth]) =
                (extents(one, x, "[rows, k]")?, extents(other, w, "[groups, n, k]")?);
            if depth != k {
                let fix = format!("; pass weights that are stored as [groups, k, n] transposed, as `{other}.mT`");
                let fix = if n == k { &fix } else { "" };
                refuse!(
                    Argument,
                    "`{other}` has shape {:?}; expected [groups, n, {k}], as `{one}` is {:?}{fix}",
                    w.shape,
                    x.shape
                );
            }
            if experts != groups {
                let fix = if groups == experts + 1 { "; leave out the leading 0" } else { "" };
                refuse!(
                    Argument,
                    "`offs` has {groups} elements; expected {experts}, an end row for each group of `{other}`{fix}"
                );
            }
            (one, dtype, [rows, n, k])
        }
        Operands::Wgrad { dy, x } => {
            let ([rows, n], [others, k]) = (extents(one, dy, "[rows, n]")?, extents(other, x, "[rows, k]")?);
            if others != rows {
                refuse!(
                    Argument,
                    "`{other}` has shape {:?}; expected {rows} rows, as `{one}` is {:?}",
                    x.shape,
                    dy.shape
                );
            }
            if call.options.precision.is_some() {
                quantizable(one, dy)?;
            }
            (one, same_type((one, dy), (other, x))?, [rows, k, n])
        }
        Operands::Stored(stored) => {
            let [rows, n] = extents(&product.name, stored, "[rows, n]")?;
            (product.name.as_str(), stored.dtype, [rows, n, 0])
        }
    };
    if !dtype.is_float() {
        refuse!(Type, "`{first}` has type {dtype}; expected bf16 or f16, or on the CPU f32 or f64");
    }
    if n % product.axes.halves() != 0 {
        let owner = if let Operands::Linear { .. } = call.operands { other } else { first };
        refuse!(Argument, "`{owner}` has n = {n}; expected an even number, for `{product}`");
    }
    Ok((Sizes { groups, rows, cols: n / product.axes.halves(), k }, dtype))
}

fn linear_type<D>(
    (one, x): (&str, &Operand<D>),
    (other, w): (&str, &Operand<D>),
    formats: [Option<Format>; 2],
) -> Result<DType> {
    if let (Some(x), Some(w), [None, None]) = (x.plain(), w.plain(), formats) {
        return same_type((one, x), (other, w));
    }
    for (name, operand) in [(one, x), (other, w)] {
        operand.plain().map(|tensor| quantizable(name, tensor)).transpose()?;
    }
    Ok(x.plain().map_or(DType::Bf16, |x| x.dtype))
}

pub fn quantizable<D>(name: &str, tensor: &Tensor<D>) -> Result<()> {
    if !matches!(tensor.dtype, DType::Bf16 | DType::F16 | DType::F32) {
        refuse!(Type, "`{name}` has type {}; expected bf16, f16 or f32, in a low-precision GEMM", tensor.dtype);
    }
    Ok(())
}

fn well_formed<D>(name: &str, tensor: &Tensor<D>) -> Result<()> {
    if tensor.strides.len() != tensor.shape.len() {
        refuse!(Argument, "`{name}` has shape {:?} but strides {:?}", tensor.shape, tensor.strides);
    }
    if tensor.shape.iter().any(|&extent| extent > MAX_EXTENT) {
        refuse!(Argument, "`{name}` has shape {:?}; the limit for one dimension is {MAX_EXTENT}", tensor.shape);
    }
    Ok(())
}

fn extents<D, const N: usize>(name: &str, tensor: &Tensor<D>, expected: &str) -> Result<[usize; N]> {
    well_formed(name, tensor)?;
    match tensor.shape[..].try_into() {
        Ok(extents) => Ok(extents),
        Err(_) => refuse!(Argument, "`{name}` has shape {:?}; expected {expected}", tensor.shape),
    }
}

fn same_type<D>((first, a): (&str, &Tensor<D>), (second, b): (&str, &Tensor<D>)) -> Result<DType> {
    if a.dtype != b.dtype && a.dtype.is_float() {
        refuse!(Type, "`{second}` has type {}; expected {}, the type of `{first}`", b.dtype, a.dtype);
    }
    Ok(a.dtype)
}
