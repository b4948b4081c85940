//! GEMMs in low precision, without bytes.

use grouptile::quant::{Format, Precision, quantize};
use grouptile::{Call, DType, Epilogue, Kernel, Operand, Tensor};

const SIZE: usize = 256;

fn plain(shape: &[usize]) -> Tensor {
    Tensor::zeros(DType::Bf16, shape).unwrap()
}

/// One kernel of SwiGLU's or squared ReLU's step, as `expert_mlp` calls it with a `prob`.
fn in_step(act: &str, kernel: Kernel, precision: Precision) -> Call<Vec<u8>> {
    let expert = Epilogue::pick(Epilogue::built_in(), Some(act)).unwrap().expert().unwrap();
    let (offs, prob, rows) = (Tensor::offsets(&[8]).unwrap(), plain(&[8]), plain(&[8, SIZE]));
    let linear = |epilogue: &Epilogue| Call::linear(epilogue, rows.clone(), plain(&[1, SIZE, SIZE]), offs.clone());
    let mut call = match kernel {
        Kernel::Fc1 => linear(&expert.keeping_product())
            .input("prob", prob)
            .quantized_output("h", precision.activations())
            .output("product", None),
        Kernel::Dact => {
            let width = if act == "swiglu" { 2 * SIZE } else { SIZE };
            let call = linear(&expert.fused_backward().unwrap().epilogue).input("acc", plain(&[8, width]));
            ["dacc", "dprob", "h"].into_iter().fold(call.input("prob", prob), |call, name| call.output(name, None))
        }
        Kernel::Dw1 => Call::wgrad(rows.clone(), rows.clone(), offs.clone()),
        _ => linear(&Epilogue::linear()),
    };
    call.options.precision = Some(precision);
    call
}

/// Weights that are stored in a format, under bf16 activations.
fn stored(format: Format, transposed: bool) -> Call<Vec<u8>> {
    let w = quantize(&plain(&[1, SIZE, SIZE]), format, None).unwrap();
    let (w, epilogue) = match transposed {
        true => (Operand::Transposed(w), Epilogue::linear()),
        false => (w.into(), Epilogue::pick(Epilogue::built_in(), Some("swiglu")).unwrap()),
    };
    Call::quantized_linear(&epilogue, plain(&[8, SIZE]), w, Tensor::offsets(&[8]).unwrap())
}

pub fn calls() -> Vec<(String, Call<Vec<u8>>)> {
    let mut calls = Vec::new();
    for &precision in Precision::ALL {
        for kernel in [Kernel::Fc1, Kernel::Fc2, Kernel::Dact]
            .into_iter()
            .chain(precision.weight_gradients().map(|_| Kernel::Dw1))
        {
            calls.push((format!("{precision}_swiglu_{kernel}"), in_step("swiglu", kernel, precision)));
        }
    }
    for kernel in [Kernel::Fc1, Kernel::Dact] {
        calls.push((format!("fp8_block_srelu_{kernel}"), in_step("srelu", kernel, Precision::Fp8Block)));
    }
    let swiglu = Epilogue::pick(Epilogue::built_in(), Some("swiglu")).unwrap();
    let mut call = Call::linear(&swiglu, plain(&[8, SIZE]), plain(&[1, SIZE, SIZE]), Tensor::offsets(&[8]).unwrap());
    call.options.precision = Some(Precision::Fp8Block);
    calls.push(("fp8_block_swiglu_inference".to_owned(), call.quantized_output("h", Format::Fp8Block1x128)));
    let [x, w] = [&[8, SIZE][..], &[1, SIZE, SIZE]].map(|shape| quantize(&plain(shape), Format::Fp8Row, None).unwrap());
    calls.push((
        "fp8_row_fc2".to_owned(),
        Call::quantized_linear(&Epilogue::linear(), x, w, Tensor::offsets(&[8]).unwrap()),
    ));
    for format in [Format::Mxfp8, Format::Mxfp4, Format::Nvfp4] {
        calls.push((format!("{format}_weights_fc1"), stored(format, false)));
        calls.push((format!("{format}_weights_dx"), stored(format, true)));
    }
    calls
}
