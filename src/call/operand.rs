//! A row GEMM's operand, which may be quantised, and the rule for which formats go together.

use crate::common::error::refuse;
use crate::quant::{Format, Quantized};
use crate::{Result, Tensor};

/// `x` or `w` of [`Call::quantized_linear`](crate::Call::quantized_linear).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Operand<D> {
    /// An ordinary tensor.
    Plain(Tensor<D>),
    /// A tensor in a low-precision format.
    Quantized(Quantized<D>),
    /// Weights with their last two dimensions swapped, so that their blocks run along `n`.
    Transposed(Quantized<D>),
}

impl<D> From<Tensor<D>> for Operand<D> {
    fn from(tensor: Tensor<D>) -> Self {
        Self::Plain(tensor)
    }
}

impl<D> From<Quantized<D>> for Operand<D> {
    fn from(quantized: Quantized<D>) -> Self {
        Self::Quantized(quantized)
    }
}

impl<D> Operand<D> {
    pub(crate) fn plain(&self) -> Option<&Tensor<D>> {
        if let Self::Plain(tensor) = self { Some(tensor) } else { None }
    }

    pub(crate) fn quantized(&self) -> Option<&Quantized<D>> {
        if let Self::Quantized(quantized) | Self::Transposed(quantized) = self { Some(quantized) } else { None }
    }

    /// The tensor that this stands for. A quantised one has the type and the strides of its codes.
    pub(crate) fn described(&self) -> Tensor<()> {
        let whole = |quantized: &Quantized<D>| Tensor { shape: quantized.shape(), ..quantized.values.with_data(()) };
        match self {
            Self::Plain(tensor) => tensor.with_data(()),
            Self::Quantized(quantized) => whole(quantized),
            Self::Transposed(quantized) => whole(quantized).transposed(),
        }
    }

    /// The parts of a quantised operand are called `NAME`, `NAME.scales` and `NAME.tensor_scale`.
    pub(crate) fn try_map<'a, E>(
        &'a self,
        name: &str,
        convert: &mut impl FnMut(&str, &'a Tensor<D>) -> Result<Tensor<E>>,
    ) -> Result<Operand<E>> {
        Ok(match self {
            Self::Plain(tensor) => Operand::Plain(convert(name, tensor)?),
            Self::Quantized(quantized) => Operand::Quantized(quantized.try_map(name, convert)?),
            Self::Transposed(quantized) => Operand::Transposed(quantized.try_map(name, convert)?),
        })
    }
}

/// Checks the formats that `x` and `w` are multiplied in.
///
/// Float32 scales multiply partial sums, so they must not change within 128 of `k`, and FP8 tensor cores take both
/// operands in FP8. The other formats are widened, each operand by itself.
pub(super) fn check_formats<D>(
    [one, other]: [&str; 2],
    x: &Operand<D>,
    w: &Operand<D>,
    formats: [Option<Format>; 2],
) -> Result<()> {
    [x, w].into_iter().filter_map(Operand::quantized).try_for_each(Quantized::check)?;
    if let Operand::Transposed(_) = x {
        refuse!(Argument, "`{one}` is transposed, so its blocks would span groups; expected blocks along k");
    }
    if x.quantized().is_some_and(Quantized::scales_halves) {
        refuse!(Argument, "`{one}` has a tensor scale for each half of its rows; expected that only of weights");
    }
    let name = |format: Option<Format>| format.map_or("not quantised", Format::word);
    match (formats, w) {
        ([Some(Format::Fp8Block128x128), _], _) => {
            refuse!(Argument, "`{one}` is fp8_128x128, whose blocks would span groups; expected fp8_1x128")
        }
        ([_, Some(format @ (Format::Fp8Row | Format::Fp8Block1x128))], Operand::Transposed(_)) => refuse!(
            Argument,
            "`{other}` is {format} and transposed, so it has a scale for each element of k; expected fp8_128x128 or \
             fp8_tensor, or weights that were quantised after the transpose"
        ),
        ([of_x, of_w], _) if of_x.is_some_and(Format::is_promoted) != of_w.is_some_and(Format::is_promoted) => refuse!(
            Type,
            "`{one}` is {} and `{other}` is {}; expected both or neither in an fp8_* format. The precision fp8_block quantises \
             whichever is not yet",
            name(of_x),
            name(of_w)
        ),
        _ => Ok(()),
    }
}
