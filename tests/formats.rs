//! Low precision in the CPU reference: quantised operands, a precision, and quantised outputs.

use grouptile::quant::{Format, Precision, Quantized, dequantize, quantize};
use grouptile::{Call, DType, Epilogue, Operand, Options, Tensor, cpu};

/// Groups that are empty, odd, and longer than a block. Three more rows follow them.
const SIZES: [usize; 4] = [5, 0, 131, 2];
const GROUPED: usize = 138;
const ROWS: usize = GROUPED + 3;

/// Values whose sizes differ enough for neighbouring blocks to get different scales.
fn noise(dtype: DType, shape: &[usize], seed: usize) -> Tensor {
    let value = |index: usize| ((index * index + seed) as f64).sin() * (1.1 + (index as f64 / 29.0).cos());
    Tensor::from_fn(dtype, shape, value).unwrap()
}

/// Noise in the groups' rows, and `past` in the others.
fn activations(width: usize, past: f64) -> Tensor {
    let mut values: Vec<_> = noise(DType::Bf16, &[GROUPED, width], width).values().collect();
    values.resize(ROWS * width, past);
    Tensor::from_fn(DType::Bf16, &[ROWS, width], |index| values[index]).unwrap()
}

fn offs() -> Tensor {
    Tensor::offsets(&SIZES).unwrap()
}

fn scalar(value: f64) -> Tensor {
    Tensor::from_fn(DType::F32, &[], |_| value).unwrap()
}

/// The columns of a matrix or a stack from `start` on, with a zero after an odd `count` of them.
fn evened(tensor: &Tensor, start: usize, count: usize) -> Tensor {
    let (values, mut shape): (Vec<_>, _) = (tensor.values().collect(), tensor.shape.clone());
    let even = count.next_multiple_of(2);
    let width = std::mem::replace(shape.last_mut().unwrap(), even);
    let value = |i: usize| if i % even < count { values[i / even * width + start + i % even] } else { 0.0 };
    Tensor::from_fn(tensor.dtype, &shape, value).unwrap()
}

fn wide(quantized: &Quantized) -> Tensor {
    dequantize(quantized, DType::F32).unwrap()
}

fn with(precision: Precision) -> Options {
    let mut options = Options::default();
    options.precision = Some(precision);
    options
}

fn product(x: impl Into<Operand<Vec<u8>>>, w: impl Into<Operand<Vec<u8>>>, options: Options) -> Tensor {
    let call = Call::quantized_linear(&Epilogue::linear(), x, w, offs()).output("y", Some(DType::F32));
    cpu::run(&call.with_options(options)).unwrap().remove(0).1
}

fn parts(Quantized { values, scales, tensor_scale, .. }: Quantized) -> Vec<(String, Tensor)> {
    let names = ["h", "h.scales", "h.tensor_scale"].map(String::from);
    names.into_iter().zip([values, scales].into_iter().chain(tensor_scale)).collect()
}

#[test]
fn quantised_operands_multiply_as_their_values() {
    let (x, w) = (activations(160, 1.0), noise(DType::F16, &[4, 6, 160], 1));
    for &format in Format::ALL {
        let of_x = if format == Format::Fp8Block128x128 { Format::Fp8Block1x128 } else { format };
        let (x, w) = (quantize(&x, of_x, None).unwrap(), quantize(&w, format, None).unwrap());
        assert!(product(wide(&x), wide(&w), Options::default()) == product(x, w, Options::default()), "{format}");
    }
}

#[test]
fn transposed_weights_keep_their_blocks() {
    let (x, w) = (noise(DType::F32, &[ROWS, 6], 2), noise(DType::F32, &[4, 6, 70], 1));
    let w = quantize(&w, Format::Mxfp4, None).unwrap();
    let expected = product(x.clone(), wide(&w).transposed(), Options::default());
    assert!(product(x, Operand::Transposed(w), Options::default()) == expected);
}

#[test]
fn a_precision_quantises_along_an_odd_k_and_ignores_the_rows_of_no_group() {
    let w = noise(DType::F32, &[4, 131, 6], 1).transposed();
    for &precision in Precision::ALL {
        let expected = product(evened(&activations(131, 0.0), 0, 131), evened(&w, 0, 131), with(precision));
        assert!(product(activations(131, f64::NAN), w.clone(), with(precision)) == expected, "{precision}");
    }
}

#[test]
fn the_blocks_of_a_weight_gradient_start_with_each_group() {
    let seed = Tensor::from_fn(DType::I64, &[], |_| 5.0).unwrap();
    for &precision in Precision::ALL {
        let gradient = |dy, x, offs| {
            let call = Call::wgrad(dy, x, offs).seed(seed.clone()).output("dw", Some(DType::F32));
            cpu::run(&call.with_options(with(precision))).unwrap().remove(0).1.data
        };
        let (dw, mut start) = (gradient(activations(4, f64::NAN), activations(6, f64::INFINITY), offs()), 0);
        for (found, size) in dw.chunks(4 * 6 * 4).zip(SIZES) {
            let [dy, x] = [4, 6].map(|width| evened(&activations(width, 0.0).transposed(), start, size).transposed());
            assert!(found == gradient(dy, x, Tensor::offsets(&[size]).unwrap()), "{precision}, from row {start}");
            start += size;
        }
    }
}

#[test]
fn a_quantised_output_is_the_f32_output_quantised() {
    let epilogue = Epilogue::parse("epilogue f(c[row, col]) { out h[row, col] = c / 3 + 1 }").unwrap();
    let call = Call::apply(&epilogue, activations(130, f64::NAN), Some(offs()));
    let plain = cpu::run(&call.clone().output("h", Some(DType::F32))).unwrap().remove(0).1;
    for &format in Format::ALL.iter().filter(|&&format| format != Format::Fp8Block128x128) {
        let got = cpu::run(&call.clone().quantized_output("h", format)).unwrap();
        assert!(got == parts(quantize(&plain, format, None).unwrap()), "{format}");
    }
}

#[test]
fn a_given_scale_saturates_finite_values_alone() {
    let values = [1.0, 1e3, -3e38, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let x = Tensor::from_fn(DType::F32, &[1, 1, 6], |index| values[index]).unwrap();
    let quantized = quantize(&x, Format::Fp8Tensor, Some(&scalar(0.5))).unwrap();
    assert_eq!(quantized.values.data, [0x40, 0x7e, 0xfe, 0x7f, 0x7f, 0x7f]);
    assert_eq!((quantized.scales, quantized.tensor_scale), (scalar(0.5), None));
    let error = quantize(&x, Format::Fp8Tensor, Some(&noise(DType::F32, &[1], 1))).unwrap_err();
    assert_eq!(error.to_string(), "`tensor_scale` has shape [1]; expected []");
}

#[test]
fn nothing_is_too_empty() {
    for (&precision, [rows, n, k]) in
        Precision::ALL.iter().flat_map(|p| [[0, 2, 3], [3, 0, 3], [3, 2, 0]].map(|e| (p, e)))
    {
        let (some, offs) =
            (|shape: &[usize]| noise(DType::Bf16, shape, 1), Tensor::offsets(&[rows.min(1), rows / 2]).unwrap());
        let linear = Call::linear(&Epilogue::linear(), some(&[rows, k]), some(&[2, n, k]), offs.clone());
        for call in [linear, Call::wgrad(some(&[rows, n]), some(&[rows, k]), offs)] {
            assert!(cpu::run(&call.with_options(with(precision))).unwrap()[0].1.values().all(|value| value == 0.0));
        }
    }
}

fn marked(inputs: &str, format: &str) -> Epilogue {
    let body = format!("let a, b = c\n out h[row, 2*col]{format} = (a * b, silu(a))\n out top = amax(h)");
    Epilogue::parse(&format!("epilogue f(c[row, 2*col]{inputs}) {{ {body} }}")).unwrap()
}

#[test]
fn a_format_in_the_text_prints_runs_and_leaves_the_gradient_alone() {
    let run = |epilogue: &Epilogue| Call::apply(epilogue, activations(260, 1.0), Some(offs()));
    let plain = cpu::run(&run(&marked("", ": f32"))).unwrap();
    for word in ["fp8_block", "fp8_1x128", "fp8_row", "fp8_tensor", "mxfp8", "mxfp4", "nvfp4"] {
        let (epilogue, format) = (marked("", &format!(": {word}")), word.parse().unwrap_or(Format::Fp8Block1x128));
        assert_eq!(Epilogue::parse(&epilogue.to_string()).unwrap().outputs()[0].format, Some(format));
        let expected = [parts(quantize(&plain[0].1, format, None).unwrap()), plain[1..].to_vec()].concat();
        assert!(cpu::run(&run(&epilogue)).unwrap() == expected, "{word}");
        let fused = |epilogue: &Epilogue| epilogue.fused_backward().unwrap().epilogue.to_string();
        assert_eq!(fused(&epilogue), fused(&marked("", "")));
    }
}

#[test]
fn an_input_gives_the_tensor_scale_and_has_no_gradient() {
    let run = |epilogue: &Epilogue| Call::apply(epilogue, activations(64, 1.0), Some(offs())).output("h", None);
    let plain = cpu::run(&run(&marked("", ": f32"))).unwrap().remove(0).1;
    for format in [Format::Nvfp4, Format::Fp8Tensor] {
        let epilogue = marked(", s = 0.25", &format!(": {format}(s)"));
        let (text, call) = (epilogue.to_string(), run(&epilogue));
        assert!(text.contains(&format!("h[row, 2*col]: {format}(s) =")) && !text.contains("unused"), "{text}");
        let tensor = Tensor::from_fn(DType::I32, &[1], |_| 3.0).unwrap();
        for (call, s) in
            [(call.clone(), 0.25), (call.clone().number("s", 0.1), 0.1), (call.clone().input("s", tensor), 3.0)]
        {
            assert!(cpu::run(&call).unwrap() == parts(quantize(&plain, format, Some(&scalar(s))).unwrap()), "{s}");
        }
        let error = cpu::run(&call.number("s", -1.0)).unwrap_err().to_string();
        assert!(error.starts_with("`s` holds -1.0; expected a finite number of at least 2^-12"), "{error}");
        let backward = epilogue.fused_backward().unwrap().epilogue.to_string();
        assert!(backward.contains("(dh[row, 2*col], c[row, 2*col])") && backward.contains("ds = sum(0)"), "{backward}");
        Epilogue::parse(&backward).unwrap();
    }
}
