//! The programs of the single operations: a GEMM with its epilogue, the epilogue alone, a weight gradient, and
//! conversions.

use super::activation::Activation;
use super::builder::{Builder, Symbol, dtype_of};
use super::{Binding, Op, Operation};
use crate::common::error::refuse;
use crate::quant::{self, Format, Precision};
use crate::{Call, DType, Kernel, Operand, Result};

pub fn forward(b: &mut Builder, saves: bool) -> Result<()> {
    let (act, arguments) = (&b.layer.act, b.arguments);
    let keeps = saves && b.layer.operation == Operation::Linear && act.backward_reads(&act.inputs()[0].name);
    let call = if b.layer.operation == Operation::Apply {
        b.scheduled(Kernel::Fc1, Call::apply(act, arguments.tensor("c")?.clone(), arguments.optional("offs")?.cloned()))
    } else {
        let (x, w) = (arguments.operand("x")?.clone(), arguments.required("w")?.clone());
        let epilogue = if keeps { act.keeping_product() } else { act.clone() };
        b.linear(Kernel::Fc1, &epilogue, ("x", x), ("w", w), arguments.tensor("offs")?)?
    };
    let outputs = Activation::new(b, "act", act, None)?.forward(b, "fc1", call, saves)?;
    b.forward_results(outputs, 1);
    Ok(())
}

pub fn backward(b: &mut Builder) -> Result<()> {
    let arguments = b.arguments;
    if b.layer.operation == Operation::Apply {
        let dc = through_epilogue(b, "c", b.wanted("c").map(|c| c.dtype))?;
        dc.into_iter().for_each(|dc| b.program.result("c", dc, Some(1)));
        return Ok(());
    }
    // The product's gradient has the operands' type, which is that of `x` or of its gradient.
    let of_x = b.wanted("w").map(|_| arguments.operand("x")).transpose()?.map(dtype_of);
    let dc = match b.layer.act.is_linear() {
        true => Some(arguments.tensor("grad.y")?.clone()),
        false => through_epilogue(b, "product", of_x.or(b.wanted("x").map(|x| x.dtype)))?,
    };
    let (Some(dc), offs) = (dc, arguments.tensor("offs")?) else { return Ok(()) };
    if b.wanted("x").is_some() {
        let dx = input_gradient(b, &dc, offs)?;
        b.program.result("x", dx, Some(1));
    }
    b.wanted("w").map_or(Ok(()), |w| b.weight_gradient(Kernel::Dw1, w, [&dc.into(), arguments.operand("x")?], offs))
}

/// One pass that gives the wanted gradients of the activation's inputs, and returns that of the product if a type
/// is given for it. `product` names the argument that holds the product.
fn through_epilogue(b: &mut Builder, product: &str, dc: Option<DType>) -> Result<Option<Symbol>> {
    let act = Activation::new(b, "act", &b.layer.act, None)?;
    let (seeds, offs) = (act.seeds(b, 0)?, b.arguments.optional("offs")?);
    Ok(act.backward_alone(b, "dact", product, seeds, offs, [dc, None])?.product)
}

/// If `x` came quantised, `dc` is bf16 whatever `w` is, so it first becomes something that `w` can be multiplied with.
fn input_gradient(b: &mut Builder, dc: &Symbol, offs: &Symbol) -> Result<Symbol> {
    let (mut dc, mut precision) = (dc.clone(), b.layer.options.precision);
    match b.arguments.required("w")? {
        _ if precision.is_some() => {}
        Binding::Operand(Operand::Quantized(w) | Operand::Transposed(w)) => {
            precision = w.format.is_promoted().then_some(Precision::Fp8Block);
        }
        Binding::Operand(Operand::Plain(w)) | Binding::Matrices(w, _) if w.dtype != dc.dtype => {
            dc = b.program.combine(&dc, None, None, w.dtype);
        }
        _ => {}
    }
    let mut call = b.input_gradient(dc.into(), "w", offs)?;
    call.options.precision = precision;
    b.output_of("dx", call)
}

/// `dy` and `x` are the names of its operands.
pub fn wgrad(b: &mut Builder, kernel: Kernel, [dy, x]: [&str; 2]) -> Result<()> {
    let (arguments, [wanted]) = (b.arguments, b.wanted) else {
        refuse!(Argument, "{} gradients are wanted of one weight-gradient GEMM; expected one", b.wanted.len())
    };
    b.weight_gradient(kernel, wanted, [arguments.operand(dy)?, arguments.operand(x)?], arguments.tensor("offs")?)
}

pub fn quantize(b: &mut Builder, format: Format) -> Result<()> {
    let (x, tensor_scale) = (b.arguments.tensor(b.arguments.first_name())?, b.arguments.optional("tensor_scale")?);
    let to = b.program.quantized(&quant::layout_for(x, format, tensor_scale)?)?;
    b.program.ops.push(Op::Quantize { x: x.clone(), tensor_scale: tensor_scale.cloned(), to: to.clone() });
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
