//! Measures outputs against a reference, element by element.

use crate::ir::Op;
use crate::{Call, DType, Epilogue, Error, Output, Reduction, Result, Tensor, cpu};

/// What float32 arithmetic may differ by, as a share of the size of its terms: the GPU's functions are good to a few
/// units in the last place, and its sums are grouped differently.
const ARITHMETIC: f64 = 1.0 / 65536.0;

/// How far one output lies from its reference.
pub struct Distance {
    /// The largest difference in any element.
    pub largest: f64,
    /// The root mean square of the differences, over that of the reference.
    pub relative: f64,
    /// Names the first element outside the bound, if there is a bound.
    pub failure: Option<Error>,
}

/// The distance of the CPU's outputs from the same call in float64.
pub fn with_float64(call: &Call<Vec<u8>>, outputs: &[(String, Tensor)]) -> Result<Vec<Distance>> {
    let wide = call.try_map(|_, tensor| match tensor.dtype.is_float() {
        true => converted(&tensor.view(), DType::F64),
        false => Ok(tensor.clone()),
    })?;
    let reference = cpu::run(&outputs.iter().fold(wide, |call, (name, _)| call.output(name, Some(DType::F64))))?;
    let pairs = outputs.iter().zip(&reference);
    Ok(pairs.map(|((name, found), (_, expected))| measure(name, found, expected, |_, _| f64::INFINITY)).collect())
}

/// The distance of the GPU's outputs from the CPU's. An element may be off by one step of its type, since the two may
/// round different ways, and by [`ARITHMETIC`].
pub fn with_cpu(mut call: Call<Vec<u8>>, outputs: &[(String, Tensor)]) -> Result<Vec<Distance>> {
    let declared = call.epilogue.clone();
    let wanted: Vec<_> =
        declared.outputs().iter().filter(|output| outputs.iter().any(|(name, _)| *name == output.name)).collect();
    call.epilogue = with_magnitudes(&declared, &wanted)?;
    let added = call.epilogue.outputs()[declared.outputs().len()..].to_vec();
    let names = wanted.iter().copied().chain(&added).map(|output| &output.name);
    let reference = cpu::run(&names.fold(call, |call, name| call.output(name, None)))?;
    let mut magnitudes = reference[outputs.len()..].iter().map(|(_, magnitude)| magnitude);
    let distances = outputs.iter().zip(&reference).zip(wanted).map(|(((name, found), (_, expected)), output)| {
        let terms = if output.reduction == Some(Reduction::Sum) { magnitudes.next() } else { None };
        let typical = root_mean_square(elements(expected));
        measure(name, found, expected, |index, value| {
            let terms = terms.map_or(value.abs() + typical, |terms| terms.at(index));
            step(found.dtype, value) + ARITHMETIC * terms
        })
    });
    Ok(distances.collect())
}

/// The same layout in another type.
pub fn converted(tensor: &Tensor<&[u8]>, dtype: DType) -> Result<Tensor> {
    let data = Tensor::from_fn(dtype, &[tensor.span() / tensor.dtype.size()], |offset| tensor.at(offset))?.data;
    Ok(Tensor { dtype, ..tensor.with_data(data) })
}

/// The epilogue with one more output for each wanted `sum`: that of its terms' magnitudes, on which its error depends.
fn with_magnitudes(epilogue: &Epilogue, wanted: &[&Output]) -> Result<Epilogue> {
    let (mut formula, mut names) = (epilogue.formula().clone(), epilogue.formula().names());
    for sum in wanted.iter().copied().filter(|output| output.reduction == Some(Reduction::Sum)) {
        let values = sum.values.iter().map(|&value| formula.graph.apply(Op::Abs, &[value])).collect();
        formula.outputs.push(Output { name: names.fresh("magnitude"), dtype: None, values, ..sum.clone() });
    }
    if formula.outputs.len() == epilogue.outputs().len() {
        Ok(epilogue.clone())
    } else {
        Epilogue::parse(&formula.to_string())
    }
}

/// At least the gap between the numbers of this type round `value`.
fn step(dtype: DType, value: f64) -> f64 {
    let (fraction_bits, smallest) = match dtype {
        DType::Bf16 => (7, f32::MIN_POSITIVE),
        DType::F16 => (10, half::f16::MIN_POSITIVE.to_f32()),
        _ => (23, f32::MIN_POSITIVE),
    };
    value.abs().max(smallest.into()) / f64::from(1 << fraction_bits)
}

/// Outputs are contiguous, so this is quicker than `values`.
fn elements(tensor: &Tensor) -> impl Iterator<Item = f64> {
    (0..tensor.count()).map(|index| tensor.at(index))
}

/// Of the finite values.
fn root_mean_square(values: impl Iterator<Item = f64>) -> f64 {
    let (count, squares) =
        values.filter(|value| value.is_finite()).fold((0.0, 0.0), |(n, sum), v| (n + 1.0, sum + v * v));
    (squares / f64::max(count, 1.0)).sqrt()
}

/// Equal infinities do not differ, nor do two NaNs. Either is infinitely far from anything else.
fn difference(found: f64, expected: f64) -> f64 {
    match (found - expected).abs() {
        _ if found == expected || found.is_nan() && expected.is_nan() => 0.0,
        gap if gap.is_nan() => f64::INFINITY,
        gap => gap,
    }
}

fn measure(name: &str, found: &Tensor, expected: &Tensor, bound: impl Fn(usize, f64) -> f64) -> Distance {
    let gaps = || elements(found).zip(elements(expected)).map(|(found, expected)| difference(found, expected));
    let mut outside =
        gaps().enumerate().filter(|&(index, gap)| gap.is_infinite() || gap > bound(index, expected.at(index)));
    let failure = outside.next().map(|(index, _)| {
        let place: Vec<_> =
            found.shape.iter().zip(&found.strides).map(|(extent, stride)| index / stride % extent).collect();
        let (found, count, expected) = (found.at(index), found.count(), expected.at(index));
        Error::Cuda(format!(
            "`{name}{place:?}` is {found:e} on the GPU and {expected:e} on the CPU, which may differ by {:.1e}; \
             {} of its {count} elements are outside their bounds",
            bound(index, expected),
            1 + outside.count()
        ))
    });
    let relative = root_mean_square(gaps()) / root_mean_square(elements(expected)).max(f64::MIN_POSITIVE);
    Distance { largest: gaps().fold(0.0, f64::max), relative, failure }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict on the CPU's own outputs, with one element of one of them changed.
    fn verdict(output: usize, index: usize, change: impl Fn(f64) -> f64) -> Option<String> {
        let text =
            "epilogue f(acc[row, col]) { out unwanted = sum(0 * acc); out h[row, col] = acc; out total = sum(acc) }";
        let stored = Tensor::from_fn(DType::Bf16, &[2, 3], |index| [1.0, -1.0][index % 2]).unwrap();
        let call = Call::apply(&Epilogue::parse(text).unwrap(), stored, None).output("h", None).output("total", None);
        let mut outputs = cpu::run(&call).unwrap();
        let tensor = &mut outputs[output].1;
        tensor.dtype.write(change(tensor.at(index)), &mut tensor.data[index * tensor.dtype.size()..]);
        with_cpu(call, &outputs)
            .unwrap()
            .into_iter()
            .find_map(|distance| distance.failure)
            .map(|error| error.to_string())
    }

    #[test]
    fn one_step_is_allowed_and_two_are_named() {
        assert_eq!(verdict(0, 4, |value| value + 1.0 / 128.0), None);
        assert_eq!(
            verdict(0, 4, |value| value + 2.0 / 128.0).unwrap(),
            "`h[1, 1]` is 1.015625e0 on the GPU and 1e0 on the CPU, which may differ by 7.8e-3; 1 of its 6 elements \
             are outside their bounds"
        );
        assert!(verdict(0, 0, |_| f64::NAN).is_some());
    }

    #[test]
    fn a_sum_that_cancels_is_judged_by_its_terms() {
        assert_eq!(verdict(1, 0, |value| value + 1e-6), None);
        assert!(verdict(1, 0, |value| value + 1e-3).is_some());
    }
}
