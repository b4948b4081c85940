//! The programs of the single operations: a GEMM with its epilogue, the epilogue alone, a weight gradient, and
//! conversions.

use super::activation::Activation;
use super::builder::{Builder, Symbol, dtype_of};
use super::first::{self, FirstGemm};
use super::{BufferId, Operation};
use crate::call::Operands;
use crate::common::error::refuse;
use crate::quant::{Format, Precision, Recipe, Role};
use crate::{Call, DType, Kernel, Operand, Result};

pub fn forward(b: &mut Builder, saves: bool) -> Result<()> {
    let (act, arguments) = (&b.layer.act, b.arguments);
    let call = if b.layer.operation == Operation::Apply {
        b.scheduled(Kernel::Fc1, Call::apply(act, arguments.tensor("c")?.clone(), arguments.optional("offs")?.cloned()))
    } else {
        let gemm = gemm(b)?;
        let epilogue = gemm.epilogue(b, act)?;
        let keeps = saves && act.backward_reads(&act.inputs()[0].name);
        let epilogue = if keeps { epilogue.keeping_product() } else { epilogue };
        gemm.forward(b, &epilogue, &("x", arguments.operand("x")?.clone()), None, saves.then_some(1))?
    };
    let outputs = Activation::new(b, "act", act, None)?.forward(b, "fc1", call, saves)?;
    b.forward_results(outputs, 1);
    Ok(())
}

fn gemm(b: &Builder) -> Result<FirstGemm> {
    Ok(FirstGemm::new(b, ["w", "w.gate"], b.arguments.tensor("offs")?))
}

pub fn backward(b: &mut Builder) -> Result<()> {
    let (layer, arguments) = (b.layer, b.arguments);
    if layer.operation == Operation::Apply {
        let act = Activation::new(b, "act", &layer.act, None)?;
        let [dc, _] = through_epilogue(b, &act, "c", b.wanted("c").map(|c| c.dtype))?;
        dc.into_iter().for_each(|dc| b.program.result("c", dc, Some(1)));
        return Ok(());
    }
    let (gemm, wants_dx) = (gemm(b)?, b.wanted("x").is_some());
    let dc = if layer.act.is_linear() {
        [Some(arguments.tensor("grad.y")?.clone()), None]
    } else {
        let act = gemm.activation(b, &layer.act, None)?;
        // The product's gradient has the operands' type, which is that of `x` or of its gradient.
        let of_x = gemm.is_trained(b).then(|| arguments.operand("x")).transpose()?.map(dtype_of);
        through_epilogue(b, &act, "product", of_x.or(b.wanted("x").map(|x| x.dtype)))?
    };
    let halves = gemm.backward(b, dc, wants_dx)?;
    if wants_dx && let Some(dx) = first::input_gradient(b, &halves, matching_weights)? {
        b.program.result("x", dx, Some(1));
    }
    halves.iter().try_for_each(|half| half.of_weights(b, Kernel::Dw1, |_| arguments.operand("x").cloned()))
}

/// One pass that gives the wanted gradients of the activation's inputs, and returns that of the product if a type
/// is given for it. `product` names the argument that holds the product.
fn through_epilogue(
    b: &mut Builder,
    act: &Activation,
    product: &str,
    dc: Option<DType>,
) -> Result<[Option<Symbol>; 2]> {
    let (seeds, offs) = (act.seeds(b, 0)?, b.arguments.optional("offs")?);
    Ok(act.backward_alone(b, "dact", product, seeds, offs, [dc, None])?.product)
}

/// If `x` came quantised, `dc` is bf16 whatever `w` is, so it first becomes something that `w` can be multiplied with.
fn matching_weights(b: &mut Builder, mut call: Call<BufferId>) -> Call<BufferId> {
    match (&mut call.operands, &mut call.options.precision) {
        (Operands::Linear { w: Operand::Quantized(w) | Operand::Transposed(w), .. }, precision @ None) => {
            *precision = w.format.is_promoted().then_some(Precision::Fp8Block);
        }
        (Operands::Linear { x: Operand::Plain(dc), w: Operand::Plain(w) }, None) if w.dtype != dc.dtype => {
            *dc = b.program.combine(dc, None, None, w.dtype);
        }
        _ => {}
    }
    call
}

/// `dy` and `x` are the names of its operands.
pub fn wgrad(b: &mut Builder, kernel: Kernel, [dy, x]: [&str; 2]) -> Result<()> {
    let (arguments, [wanted]) = (b.arguments, b.wanted) else {
        refuse!(Argument, "{} gradients are wanted of one weight-gradient GEMM; expected one", b.wanted.len())
    };
    let operands = [arguments.operand(dy)?, arguments.operand(x)?];
    b.weight_gradient((kernel, kernel.word()), wanted, operands, arguments.tensor("offs")?, b.layer.options.precision)
}

pub fn quantize(b: &mut Builder, format: Format) -> Result<()> {
    let (x, tensor_scale) = (b.arguments.tensor(b.arguments.first_name())?, b.arguments.optional("tensor_scale")?);
    let is_weights = b.layer.options.precision.is_some_and(|precision| precision.weights() == format);
    let recipe = Recipe { format, role: if is_weights { Role::Weights } else { Role::Stored } };
    let to = b.quantize(b.arguments.first_name(), x, recipe, tensor_scale)?;
    b.program.result("values", to, None);
    Ok(())
}

pub fn dequantize(b: &mut Builder, dtype: DType) -> Result<()> {
    let quantized @ Operand::Quantized(_) = b.arguments.operand(b.arguments.first_name())? else {
        refuse!(Type, "`{}` is not quantised; expected a tensor in a low-precision format", b.arguments.first_name())
    };
    let values = b.program.dequantized(quantized, dtype)?;
    b.program.result("values", values, None);
    Ok(())
}
