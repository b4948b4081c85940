//! An output of a run, with the parts of a quantised one put together again.

use std::borrow::Cow;
use std::fmt;

use crate::call::Checked;
use crate::common::environment::Environment;
use crate::quant::{Quantized, dequantize};
use crate::{Call, DType, Result, Tensor};

pub enum Outcome {
    Plain(Tensor),
    Quantized(Quantized),
}

/// The outputs that `call` gave as `parts`, by name.
pub fn gather<D>(call: &Call<D>, parts: Vec<(String, Tensor)>) -> Result<Vec<(String, Outcome)>> {
    let (checked, mut parts) = (Checked::new(call, Environment::default())?, parts.into_iter().map(|(_, part)| part));
    let mut next = || parts.next().expect("a run gives the parts that its call lists");
    let outputs = call.epilogue.outputs().iter().zip(&checked.quantized).zip(&checked.outputs);
    let wanted = outputs.filter(|(_, wanted)| wanted.is_some()).map(|((output, layout), _)| {
        let outcome = match layout {
            Some(layout) => Outcome::Quantized(layout.try_map(&output.name, &mut |_, _| Ok(next()))?),
            None => Outcome::Plain(next()),
        };
        Ok((output.name.clone(), outcome))
    });
    wanted.collect()
}

impl Outcome {
    /// The numbers that it stands for.
    pub fn values(&self) -> Result<Cow<'_, Tensor>> {
        match self {
            Self::Plain(tensor) => Ok(Cow::Borrowed(tensor)),
            Self::Quantized(quantized) => dequantize(quantized, DType::F32).map(Cow::Owned),
        }
    }
}

/// Its type or format, and its shape.
impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::Plain(tensor) => format!("{}{:?}", tensor.dtype, tensor.shape),
            Self::Quantized(quantized) => format!("{}{:?}", quantized.format, quantized.shape()),
        })
    }
}
