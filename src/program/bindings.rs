//! A program's arguments and results, by name.

use crate::common::error::refuse;
use crate::quant::{Quantized, SUFFIXES};
use crate::{Operand, Result, Tensor};

/// What a name stands for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Binding<D> {
    /// For an input without axes.
    Number(f64),
    /// A tensor, which may be quantised.
    Operand(Operand<D>),
    /// Pointer-array weights: `[groups, n, k]`, whose matrices lie at these distances in bytes from the tensor's
    /// address. The tensor's own group stride is ignored.
    Matrices(Tensor<D>, Vec<usize>),
}

impl<D> From<f64> for Binding<D> {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl<D> From<Operand<D>> for Binding<D> {
    fn from(operand: Operand<D>) -> Self {
        Self::Operand(operand)
    }
}

impl<D> From<Tensor<D>> for Binding<D> {
    fn from(tensor: Tensor<D>) -> Self {
        Self::Operand(tensor.into())
    }
}

impl<D> From<Quantized<D>> for Binding<D> {
    fn from(quantized: Quantized<D>) -> Self {
        Self::Operand(quantized.into())
    }
}

impl<D> Binding<D> {
    /// Its tensors: none, one, or the parts of a quantised one.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor<D>> {
        let (plain, quantized) = match self {
            Self::Number(_) => (None, None),
            Self::Operand(operand) => (operand.plain(), operand.quantized()),
            Self::Matrices(stack, _) => (Some(stack), None),
        };
        plain.into_iter().chain(quantized.into_iter().flat_map(Quantized::parts))
    }

    /// The same with its last two dimensions swapped.
    pub(crate) fn transposed(self) -> Self {
        match self {
            Self::Number(_) => self,
            Self::Operand(Operand::Plain(tensor)) => tensor.transposed().into(),
            Self::Operand(Operand::Quantized(quantized)) => Operand::Transposed(quantized).into(),
            Self::Operand(Operand::Transposed(quantized)) => quantized.into(),
            Self::Matrices(stack, offsets) => Self::Matrices(stack.transposed(), offsets),
        }
    }
}

/// Bindings in the order in which they were added.
#[derive(Clone, Debug)]
pub struct Bindings<D>(pub(crate) Vec<(String, Binding<D>)>);

impl<D> Default for Bindings<D> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<D> Bindings<D> {
    /// Binds `name`, in place of anything that it stood for.
    pub fn with(mut self, name: &str, binding: impl Into<Binding<D>>) -> Self {
        self.0.retain(|(known, _)| known != name);
        self.0.push((name.to_owned(), binding.into()));
        self
    }

    /// These and `others`, which win where both have a name.
    pub fn and(self, others: Self) -> Self {
        others.0.into_iter().fold(self, |all, (name, binding)| all.with(&name, binding))
    }

    /// Each name and what it stands for.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Binding<D>)> {
        self.0.iter().map(|(name, binding)| (name.as_str(), binding))
    }

    /// All tensors, in the order in which a program takes their addresses.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor<D>> {
        self.0.iter().flat_map(|(_, binding)| binding.tensors())
    }

    /// The same with their names, which for the parts of a quantised tensor have suffixes.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (String, &Tensor<D>)> {
        let parts = self.iter().map(|(name, binding)| (name, binding.tensors().zip(SUFFIXES)));
        parts.flat_map(|(name, parts)| parts.map(move |(part, suffix)| (format!("{name}{suffix}"), part)))
    }

    /// The first name, or `x` if there is none.
    pub(crate) fn first_name(&self) -> &str {
        self.iter().next().map_or("x", |(name, _)| name)
    }

    /// What `name` stands for, if anything.
    pub fn get(&self, name: &str) -> Option<&Binding<D>> {
        self.iter().find(|(known, _)| *known == name).map(|(_, binding)| binding)
    }

    /// What `name` stands for.
    pub fn required(&self, name: &str) -> Result<&Binding<D>> {
        let Some(binding) = self.get(name) else { refuse!(Argument, "`{name}` is missing") };
        Ok(binding)
    }

    /// The tensor `name`, which may be quantised.
    pub fn operand(&self, name: &str) -> Result<&Operand<D>> {
        match self.required(name)? {
            Binding::Operand(operand) => Ok(operand),
            Binding::Number(_) => refuse!(Type, "`{name}` is a number; expected a tensor"),
            Binding::Matrices(..) => refuse!(Type, "`{name}` is a list; expected one tensor"),
        }
    }

    /// The ordinary tensor `name`.
    pub fn tensor(&self, name: &str) -> Result<&Tensor<D>> {
        let Some(tensor) = self.operand(name)?.plain() else {
            refuse!(Type, "`{name}` is quantised; expected an ordinary tensor")
        };
        Ok(tensor)
    }

    /// The ordinary tensor `name`, if that is bound.
    pub(crate) fn optional(&self, name: &str) -> Result<Option<&Tensor<D>>> {
        self.get(name).map(|_| self.tensor(name)).transpose()
    }

    /// Numbers that two sets of bindings share if a program for one serves the other: all but where the tensors lie.
    pub(crate) fn signature(&self) -> Vec<u64> {
        let mut words = Vec::with_capacity(24 * self.0.len());
        for (name, binding) in &self.0 {
            words.push(name.len() as u64);
            words.extend(
                name.as_bytes().chunks(8).map(|bytes| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))),
            );
            words.extend(match binding {
                Binding::Number(number) => [0, number.to_bits()],
                Binding::Operand(Operand::Plain(_)) => [1, 0],
                Binding::Operand(Operand::Quantized(quantized)) => [2, quantized.format as u64],
                Binding::Operand(Operand::Transposed(quantized)) => [3, quantized.format as u64],
                Binding::Matrices(_, offsets) => [4, offsets.len() as u64],
            });
            if let Binding::Matrices(_, offsets) = binding {
                words.extend(offsets.iter().map(|&offset| offset as u64));
            }
            for Tensor { dtype, shape, strides, .. } in binding.tensors() {
                words
                    .extend([*dtype as usize, shape.len()].iter().chain(shape).chain(strides).map(|&word| word as u64));
            }
        }
        words
    }

    /// The same layouts over other bytes.
    pub fn map<'a, E>(&'a self, mut convert: impl FnMut(&'a Tensor<D>) -> E) -> Bindings<E> {
        self.try_map(|_, tensor| Ok(tensor.with_data(convert(tensor)))).expect("the conversion cannot fail")
    }

    /// The same on other tensors, such as copies on the GPU. `convert` also gets each tensor's name.
    pub fn try_map<'a, E>(
        &'a self,
        mut convert: impl FnMut(&str, &'a Tensor<D>) -> Result<Tensor<E>>,
    ) -> Result<Bindings<E>> {
        let converted = self.0.iter().map(|(name, binding)| {
            let binding = match binding {
                Binding::Number(number) => Binding::Number(*number),
                Binding::Operand(operand) => operand.try_map(name, &mut convert)?.into(),
                Binding::Matrices(stack, offsets) => Binding::Matrices(convert(name, stack)?, offsets.clone()),
            };
            Ok((name.clone(), binding))
        });
        converted.collect::<Result<_>>().map(Bindings)
    }
}
