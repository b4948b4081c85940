//! A quantised tensor, and the checks that its parts fit each other.

use super::Format;
use crate::common::error::refuse;
use crate::{DType, Result, Tensor};

/// What follows a tensor's name in the names of its parts.
pub const SUFFIXES: [&str; 3] = ["", ".scales", ".tensor_scale"];

/// Values and their scales. An element stands for its value, times its block's scale, times any tensor scale.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quantized<D = Vec<u8>> {
    /// How the tensors below are to be read.
    pub format: Format,
    /// Codes, as `u8`: `[..., k]` of e4m3, or `[..., k / 2]` of e2m1 with the even element in the low four bits.
    pub values: Tensor<D>,
    /// One for each block, in the blocks' order: `f32`, or codes as `u8`.
    pub scales: Tensor<D>,
    /// NVFP4's second scale, as `f32`: one without dimensions, or one for each matrix of a stack. With a further
    /// dimension of 2, the first half of a matrix's rows has one and the second half another, as gate and up may.
    pub tensor_scale: Option<Tensor<D>>,
}

impl Quantized<()> {
    /// The row-major parts that hold the tensor `name`, which has this `shape`.
    pub(crate) fn layout(name: &str, format: Format, shape: &[usize]) -> Result<Self> {
        let (element, scale, block) = format.parts();
        let scales = Tensor::new((), scale.dtype(), &block.grid(name, shape)?);
        let values = match shape {
            [rows @ .., k] if k % element.per_byte() == 0 => [rows, &[k / element.per_byte()]].concat(),
            _ => refuse!(
                Argument,
                "`{name}` has shape {shape:?}; expected an even last dimension, as {format} has two a byte"
            ),
        };
        let tensor_scale = (format == Format::Nvfp4).then(|| Tensor::new((), DType::F32, &[]));
        Ok(Self { format, values: Tensor::new((), DType::U8, &values), scales, tensor_scale })
    }
}

impl<D> Quantized<D> {
    /// Wraps tensors as they are. Fails if a shape or a type is not the format's.
    pub fn new(format: Format, values: Tensor<D>, scales: Tensor<D>, tensor_scale: Option<Tensor<D>>) -> Result<Self> {
        let quantized = Self { format, values, scales, tensor_scale };
        quantized.check()?;
        Ok(quantized)
    }

    /// The shape of the tensor that this stands for.
    pub fn shape(&self) -> Vec<usize> {
        let (element, ..) = self.format.parts();
        let mut shape = self.values.shape.clone();
        if let Some(k) = shape.last_mut() {
            *k = k.saturating_mul(element.per_byte());
        }
        shape
    }

    /// Whether each half of a matrix's rows has a tensor scale of its own.
    pub(crate) fn scales_halves(&self) -> bool {
        matches!(
            (&self.values.shape[..], &self.tensor_scale),
            ([stack @ .., _, _], Some(scale)) if scale.shape.split_last() == Some((&2, stack))
        )
    }

    /// The values, the scales, and any tensor scale.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &Tensor<D>> {
        [&self.values, &self.scales].into_iter().chain(&self.tensor_scale)
    }

    /// The parts, called `NAME`, `NAME.scales` and `NAME.tensor_scale`.
    pub(crate) fn into_parts(self, name: &str) -> impl Iterator<Item = (String, Tensor<D>)> {
        let parts = [Some(self.values), Some(self.scales), self.tensor_scale];
        SUFFIXES.into_iter().zip(parts).filter_map(move |(suffix, part)| Some((format!("{name}{suffix}"), part?)))
    }

    /// The same on other bytes. `convert` also gets each part's name.
    pub(crate) fn try_map<'a, E>(
        &'a self,
        name: &str,
        convert: &mut impl FnMut(&str, &'a Tensor<D>) -> Result<Tensor<E>>,
    ) -> Result<Quantized<E>> {
        let mut part = |index: usize, tensor| convert(&format!("{name}{}", SUFFIXES[index]), tensor);
        let (values, scales) = (part(0, &self.values)?, part(1, &self.scales)?);
        let tensor_scale = self.tensor_scale.as_ref().map(|scale| part(2, scale)).transpose()?;
        Ok(Quantized { format: self.format, values, scales, tensor_scale })
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (format, shape) = (self.format, self.shape());
        let (_, scale, block) = format.parts();
        check_type("values", &self.values, DType::U8)?;
        check_type("scales", &self.scales, scale.dtype())?;
        let (given, grid) = (&self.scales.shape, block.grid("values", &shape)?);
        if *given != grid {
            refuse!(
                Argument,
                "`scales` has shape {given:?}; expected {grid:?}, as {format} has one for {block} of {shape:?}"
            );
        }
        match (&self.tensor_scale, format) {
            (Some(tensor_scale), Format::Nvfp4) if self.scales_halves() => check_halves(tensor_scale, &shape),
            (Some(tensor_scale), Format::Nvfp4) => check_tensor_scale(tensor_scale, &shape),
            (Some(_), _) => refuse!(Argument, "`tensor_scale` is given, but {format} has none; only nvfp4 does"),
            (None, Format::Nvfp4) => refuse!(Argument, "`tensor_scale` is missing; {format} needs one"),
            (None, _) => Ok(()),
        }
    }
}

pub(super) fn check_tensor_scale<D>(tensor_scale: &Tensor<D>, shape: &[usize]) -> Result<()> {
    check_type("tensor_scale", tensor_scale, DType::F32)?;
    let (given, stack) = (&tensor_scale.shape, &shape[..shape.len().saturating_sub(2)]);
    if !given.is_empty() && given != stack {
        let or = if stack.is_empty() { String::new() } else { format!(", or {stack:?} with one for each matrix") };
        refuse!(Argument, "`tensor_scale` has shape {given:?}; expected []{or}");
    }
    Ok(())
}

fn check_halves<D>(tensor_scale: &Tensor<D>, shape: &[usize]) -> Result<()> {
    if shape[shape.len() - 2] % 2 == 1 {
        refuse!(
            Argument,
            "`tensor_scale` has one for each half of the rows of {shape:?}; expected an even number of rows"
        );
    }
    check_type("tensor_scale", tensor_scale, DType::F32)
}

fn check_type<D>(name: &str, tensor: &Tensor<D>, expected: DType) -> Result<()> {
    if tensor.dtype != expected {
        refuse!(Type, "`{name}` has type {}; expected {expected}", tensor.dtype);
    }
    Ok(())
}
