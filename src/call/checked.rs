//! Checks a call's names, types and shapes against each other.

use super::{Argument, Call, Operands, Pairs, offsets};
use crate::error::{hint, refuse};
use crate::ir::{Along, Axes, Input};
use crate::schedule::Lines;
use crate::{DType, Result, Tensor, determinism};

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
    /// The operands' type.
    pub dtype: DType,
    /// For each input of the epilogue, what was passed. The product's place is empty.
    pub inputs: Vec<Option<&'a Argument<D>>>,
    /// For each output of the epilogue, its type and shape if it is wanted.
    pub outputs: Vec<Option<Tensor<()>>>,
    /// The schedule, with `reduce` decided.
    pub lines: Lines,
}

impl<'a, D> Checked<'a, D> {
    pub fn new(call: &'a Call<D>) -> Result<Self> {
        let (sizes, dtype) = operands(call)?;
        let mut checked = Self { call, sizes, dtype, inputs: Vec::new(), outputs: Vec::new(), lines: lines(call)? };
        checked.inputs = checked.bind_inputs()?;
        checked.outputs = checked.choose_outputs()?;

        if let Some(places) = call.places.as_ref().filter(|places| places.len() != sizes.groups) {
            refuse!(Argument, "{} matrices are listed; expected {}, one for each group", places.len(), sizes.groups);
        }
        if let (Some(_), Operands::Wgrad { .. }, [_, Some(Argument::Tensor(onto))], [Some(dw)]) =
            (&call.places, &call.operands, &checked.inputs[..], &checked.outputs[..])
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

    pub fn named_outputs(&self) -> Vec<(String, Tensor<()>)> {
        let outputs = self.call.epilogue.outputs().iter().zip(&self.outputs);
        outputs.filter_map(|(output, wanted)| Some((output.name.clone(), wanted.clone()?))).collect()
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
        if expected.len() == 3 && tensor.count() > 0 {
            let dense = Tensor::new((), tensor.dtype, &expected).strides;
            if (usize::from(self.call.places.is_some())..3)
                .any(|dim| expected[dim] > 1 && tensor.strides[dim] != dense[dim])
            {
                refuse!(Argument, "`{name}` has strides {:?}; expected {dense:?}", tensor.strides);
            }
        }
        Ok(())
    }

    fn choose_outputs(&self) -> Result<Vec<Option<Tensor<()>>>> {
        let declared = self.call.epilogue.outputs();
        let mut dtypes = vec![self.call.wanted.is_none().then_some(None); declared.len()];
        for (name, dtype) in self.call.wanted.iter().flatten() {
            let Some(index) = declared.iter().position(|output| output.name == *name) else {
                let hint = hint(name, declared.iter().map(|output| output.name.as_str()));
                refuse!(Argument, "`{}` has no output `{name}`; {hint}", self.call.epilogue.name());
            };
            if let Some(dtype) = dtype.filter(|dtype| !dtype.is_float()) {
                refuse!(Type, "the output `{name}` was asked for as {dtype}; expected a floating-point type");
            }
            dtypes[index] = Some(*dtype);
        }
        let described = declared.iter().zip(dtypes).map(|(output, dtype)| {
            Some(Tensor::new((), dtype?.unwrap_or(output.dtype_for(self.dtype)), &self.shape(output.axes)))
        });
        Ok(described.collect())
    }
}

fn lines<D>(call: &Call<D>) -> Result<Lines> {
    let (options, kernel) = (&call.options, call.kernel());
    let mut lines = call.epilogue.schedule().lines(kernel);
    if let Some(schedule) = &options.schedule {
        lines = schedule.lines(kernel).over(&lines);
    }
    let (argument, framework) = (options.deterministic, options.framework_deterministic);
    lines.reduce = Some(determinism::choose(argument, lines.reduce, framework, determinism::environment)?);
    Ok(lines)
}

fn operands<D>(call: &Call<D>) -> Result<(Sizes, DType)> {
    let product = &call.epilogue.inputs()[0];
    let groups = match &call.offs {
        Some(offs) => offsets::check_layout(offs).and_then(|()| extents::<_, 1>("offs", offs, "[groups]"))?[0],
        None => 1,
    };
    let (first, dtype, [rows, n, k]) = match &call.operands {
        Operands::Linear { x, w } => {
            let ([rows, k], [experts, n, depth]) = (extents("x", x, "[rows, k]")?, extents("w", w, "[groups, n, k]")?);
            if depth != k {
                let fix =
                    if n == k { "; pass weights that are stored as [groups, k, n] transposed, as `w.mT`" } else { "" };
                refuse!(
                    Argument,
                    "`w` has shape {:?}; expected [groups, n, {k}], as `x` is {:?}{fix}",
                    w.shape,
                    x.shape
                );
            }
            if experts != groups {
                let fix = if groups == experts + 1 { "; leave out the leading 0" } else { "" };
                refuse!(
                    Argument,
                    "`offs` has {groups} elements; expected {experts}, an end row for each group of `w`{fix}"
                );
            }
            ("x", same_type(("x", x), ("w", w))?, [rows, n, k])
        }
        Operands::Wgrad { dy, x } => {
            let ([rows, n], [others, k]) = (extents("dy", dy, "[rows, n]")?, extents("x", x, "[rows, k]")?);
            if others != rows {
                refuse!(Argument, "`x` has shape {:?}; expected {rows} rows, as `dy` is {:?}", x.shape, dy.shape);
            }
            ("dy", same_type(("dy", dy), ("x", x))?, [rows, k, n])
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
        let owner = if let Operands::Linear { .. } = call.operands { "w" } else { first };
        refuse!(Argument, "`{owner}` has n = {n}; expected an even number, for `{product}`");
    }
    Ok((Sizes { groups, rows, cols: n / product.axes.halves(), k }, dtype))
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
