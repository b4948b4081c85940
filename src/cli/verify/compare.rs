//! Measures outputs against a reference, element by element.

use std::convert::identity;

use super::error_bound::{self, ARITHMETIC};
use super::outcome::{self, Outcome};
use crate::common::error::refuse;
use crate::{Call, DType, Error, Reduction, Result, Tensor, cpu, quant};

/// How far one output lies from its reference.
pub struct Distance {
    /// The largest difference in any element.
    pub largest: f64,
    /// The root mean square of the differences, over that of the reference.
    pub relative: f64,
    /// Names the first element outside the bound, if there is a bound.
    pub failure: Option<Error>,
}

/// The distance of the CPU's outputs from the same call in float64, in which nothing is quantised.
pub fn with_float64(call: &Call<Vec<u8>>, outputs: &[(String, Outcome)]) -> Result<Vec<Distance>> {
    let mut wide = call.try_map(|_, tensor| match tensor.dtype.is_float() {
        true => mapped(&tensor.view(), DType::F64, identity),
        false => Ok(tensor.clone()),
    })?;
    wide.options.precision = None;
    let reference = cpu::run(&outputs.iter().fold(wide, |call, (name, _)| call.output(name, Some(DType::F64))))?;
    let distances = outputs
        .iter()
        .zip(&reference)
        .map(|((name, found), (_, expected))| Ok(measure(name, &*found.values()?, expected, |_, _| f64::INFINITY)));
    distances.collect()
}

/// The distance of the GPU's outputs from the CPU's. An element may be off by one step of its type or format, since
/// the two may round different ways, and by what its arithmetic allows.
pub fn with_cpu(call: Call<Vec<u8>>, outputs: &[(String, Outcome)]) -> Result<Vec<Distance>> {
    let declared = call.epilogue.clone();
    let wanted: Vec<_> =
        declared.outputs().iter().filter(|output| outputs.iter().any(|(name, _)| *name == output.name)).collect();
    let (call, bounds) = error_bound::add(call, &wanted)?;
    let reference = outcome::gather(&call, cpu::run(&call)?)?;

    let mut distances = Vec::new();
    for (((name, found), (_, expected)), (output, bound)) in
        outputs.iter().zip(&reference).zip(wanted.iter().zip(bounds))
    {
        let steps = match (found, expected) {
            (Outcome::Quantized(found), Outcome::Quantized(expected)) => {
                Some([quant::steps(found)?, quant::steps(expected)?])
            }
            _ => None,
        };
        let bound = reference.iter().find(|(other, _)| Some(other) == bound.as_ref());
        let bound = bound.map(|(_, bound)| bound.values()).transpose()?;
        let (found, expected) = (found.values()?, expected.values()?);
        let typical = root_mean_square(elements(&expected));
        distances.push(measure(name, &found, &expected, |index, value| {
            let rounding = steps.as_ref().map_or(step(found.dtype, value), |[found, expected]| {
                // The scale may have rounded the other way too, but a wild one must not widen its own bound.
                found.at(index).min(2.0 * expected.at(index)).max(expected.at(index))
            });
            let size = if output.reduction == Some(Reduction::Sum) { 0.0 } else { value.abs() + typical };
            rounding + ARITHMETIC * size + bound.as_ref().map_or(0.0, |bound| bound.at(index).abs())
        }));
    }
    Ok(distances)
}

/// Fails unless a dense result of the GPU's has the same values as the CPU's.
pub fn exactly(name: &str, found: &Tensor, expected: &Tensor) -> Result<()> {
    measure(name, found, expected, |_, _| 0.0).failure.map_or(Ok(()), Err)
}

/// Fails unless a repeat on so many multiprocessors has the bits of the first run.
pub fn bits(repeat: &[(String, Tensor)], first: &[(String, Tensor)], sms: u32) -> Result<()> {
    for ((name, repeat), (_, first)) in repeat.iter().zip(first) {
        if let Some(byte) = repeat.data.iter().zip(&first.data).position(|(a, b)| a != b) {
            let index = byte / first.dtype.size();
            let (place, now, before) = (place(first, index), repeat.at(index), first.at(index));
            refuse!(Cuda, "`{name}{place:?}` has other bits in a repeat on {sms} SMs: {now:e} after {before:e}");
        }
    }
    Ok(())
}

/// The same layout in this type, with `change` applied to each element.
pub fn mapped(tensor: &Tensor<&[u8]>, dtype: DType, change: impl Fn(f64) -> f64) -> Result<Tensor> {
    let data = Tensor::from_fn(dtype, &[tensor.span() / tensor.dtype.size()], |offset| change(tensor.at(offset)))?.data;
    Ok(Tensor { dtype, ..tensor.with_data(data) })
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

/// The coordinates of the element that lies `index` after the first of a dense tensor.
fn place(tensor: &Tensor, index: usize) -> Vec<usize> {
    tensor.shape.iter().zip(&tensor.strides).map(|(extent, stride)| index / stride % extent).collect()
}

fn measure(name: &str, found: &Tensor, expected: &Tensor, bound: impl Fn(usize, f64) -> f64) -> Distance {
    let gaps = || elements(found).zip(elements(expected)).map(|(found, expected)| difference(found, expected));
    let mut outside =
        gaps().enumerate().filter(|&(index, gap)| gap.is_infinite() || gap > bound(index, expected.at(index)));
    let failure = outside.next().map(|(index, _)| {
        let place = place(found, index);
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
    use crate::Epilogue;
    use crate::quant::Precision;

    /// The verdict on the CPU's own outputs, with one element of one of their parts changed.
    fn verdict_on(call: Call<Vec<u8>>, part: usize, index: usize, change: impl Fn(f64) -> f64) -> Option<String> {
        let mut parts = cpu::run(&call).unwrap();
        let tensor = &mut parts[part].1;
        tensor.dtype.write(change(tensor.at(index)), &mut tensor.data[index * tensor.dtype.size()..]);
        let outputs = outcome::gather(&call, parts).unwrap();
        with_cpu(call, &outputs)
            .unwrap()
            .into_iter()
            .find_map(|distance| distance.failure)
            .map(|error| error.to_string())
    }

    fn alternating(shape: &[usize]) -> Tensor {
        Tensor::from_fn(DType::Bf16, shape, |index| [1.0, -1.0][index % 2]).unwrap()
    }

    fn verdict(output: usize, index: usize, change: impl Fn(f64) -> f64) -> Option<String> {
        let text =
            "epilogue f(acc[row, col]) { out unwanted = sum(0 * acc); out h[row, col] = acc; out total = sum(acc) }";
        let call = Call::apply(&Epilogue::parse(text).unwrap(), alternating(&[2, 3]), None);
        verdict_on(call.output("h", None).output("total", None), output, index, change)
    }

    #[test]
    fn a_quantised_output_may_be_one_code_off() {
        let epilogue = Epilogue::parse("epilogue f(acc[row, col]) { out h[row, col]: mxfp8 = 1.5 * acc }").unwrap();
        let is_allowed = |part, by| {
            verdict_on(Call::apply(&epilogue, alternating(&[2, 3]), None), part, 1, |code| code + by).is_none()
        };
        assert!(is_allowed(0, 1.0) && is_allowed(0, -1.0) && !is_allowed(0, 2.0));
        assert!(!is_allowed(1, 1.0) && !is_allowed(1, 40.0));
    }

    #[test]
    fn a_low_precision_product_that_cancels_is_judged_by_its_terms_through_the_epilogue() {
        let text = "epilogue f(acc[row, 2*col]) {
            let a, b = acc
            out h[row, col]: f32 = 3 * a - b
            out above[row, col] = a > 0
            out total = sum(a)
        }";
        let is_allowed = |precision, part, by| {
            let (x, offs) = (Tensor::from_fn(DType::Bf16, &[2, 256], |_| 1.0).unwrap(), Tensor::offsets(&[2]).unwrap());
            let mut call = Call::linear(&Epilogue::parse(text).unwrap(), x, alternating(&[1, 2, 256]), offs);
            call.options.precision = Some(precision);
            verdict_on(call, part, 0, |value| value + by).is_none()
        };
        for (part, within, outside) in [(0, 0.49, 0.51), (1, 1.0, 2.0), (2, 0.24, 0.26)] {
            assert!(is_allowed(Precision::Fp8Block, part, within) && !is_allowed(Precision::Fp8Block, part, outside));
        }
        assert!(!is_allowed(Precision::Mxfp8, 0, 0.02));
    }

    #[test]
    fn a_weight_gradient_has_its_error_bound_too() {
        let mut call = Call::wgrad(alternating(&[8, 2]), alternating(&[8, 4]), Tensor::offsets(&[2, 6]).unwrap());
        call.options.precision = Some(Precision::Mxfp8);
        assert_eq!(verdict_on(call.clone(), 0, 8, identity), None);
        assert!(verdict_on(call, 0, 8, |value| value + 0.25).unwrap().starts_with("`dw[1, 0, 0]` is 6.25e0"));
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
