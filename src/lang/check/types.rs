//! Checks what follows the `:` of an output: a float type, or a low-precision format and its scale.

use super::expression::Evaluator;
use crate::DType;
use crate::common::error::{nearest, quoted};
use crate::ir::{Axes, Input, Output};
use crate::lang::syntax::ast::{Expression, Step, Word};
use crate::quant::{Format, Precision};

const FLOATS: [DType; 3] = [DType::F32, DType::Bf16, DType::F16];

/// Gives `output` its type. A scale whose mistake is already reported must not be passed.
pub fn mark(output: &mut Output, name: &Word, scale: Option<&Expression>, inputs: &[Input], evaluator: &mut Evaluator) {
    let Word { text, span } = name;
    output.dtype = FLOATS.into_iter().find(|dtype| dtype.word() == text);
    output.format = if text == Precision::Fp8Block.word() { Some(Format::Fp8Block1x128) } else { text.parse().ok() };
    match (output.dtype, output.format, scale) {
        (None, None, _) => evaluator.fail(span, format!("an output cannot have the type `{text}`"), meant(text)),
        (_, Some(Format::Fp8Block128x128), _) => evaluator.fail(
            span,
            format!("an output cannot be `{text}`, as its blocks of 128 rows would span groups"),
            "write `fp8_1x128`, whose blocks lie in one row",
        ),
        (_, Some(_), _) if output.reduction.is_some() => evaluator.fail(
            span,
            format!("`{}` is a reduction, so it cannot be quantised", output.name),
            "a reduction is `f32`, `bf16` or `f16`",
        ),
        (_, Some(format), Some(scale)) if format.has_tensor_scale() => {
            output.tensor_scale = tensor_scale(format, scale, inputs, evaluator);
            None
        }
        (.., Some(scale)) => evaluator.fail(
            &scale.span,
            format!("`{text}` has no scale for the whole tensor"),
            "remove the brackets; only `nvfp4` and `fp8_tensor` take one",
        ),
        (.., None) => None,
    };
}

/// The name of the input that `scale` is.
fn tensor_scale(format: Format, scale: &Expression, inputs: &[Input], evaluator: &mut Evaluator) -> Option<String> {
    let input = match &scale.steps[..] {
        [(Step::Name(name), _)] => inputs.iter().find(|input| input.name == *name),
        _ => None,
    };
    let Some(Input { name, default, .. }) = input.filter(|input| input.axes == Axes::default()) else {
        let fix = format!("add an input such as `scale` or `scale = 0.5`, and write `{format}(scale)`");
        evaluator.fail(&scale.span, "the scale of a whole tensor must be an input without axes", fix);
        return None;
    };
    if let Some(Err(error)) = default.map(|default| format.check_tensor_scale(name, default as f32)) {
        evaluator.fail(&scale.span, format!("when it is left out, {error}"), "change its default, or remove that");
    }
    Some(name.clone())
}

/// What to write for a word that is no type.
fn meant(word: &str) -> String {
    let formats =
        || Format::ALL.iter().filter(|&&format| format != Format::Fp8Block128x128).map(|format| format.word());
    let among = |part: &str| {
        format!(
            "name a format, which says how values are scaled: {}",
            quoted(formats().filter(|word| word.contains(part)))
        )
    };
    match word.to_lowercase().as_str() {
        "f32" | "fp32" | "float32" | "float" => "write `f32`".to_owned(),
        "bf16" | "bfloat16" => "write `bf16`".to_owned(),
        "f16" | "fp16" | "float16" | "half" => "write `f16`".to_owned(),
        "f8" | "fp8" | "float8" | "e4m3" | "float8_e4m3fn" => among("fp8"),
        "f4" | "fp4" | "float4" | "e2m1" => among("fp4"),
        _ => match nearest(word, formats().chain([Precision::Fp8Block.word()])) {
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("the choices are {}", quoted(FLOATS.map(DType::word).into_iter().chain(formats()))),
        },
    }
}
