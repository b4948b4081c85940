//! A call's tensors from safetensors files, and its outputs to one.

use std::borrow::Cow;
use std::collections::HashMap;
use std::convert::identity;
use std::path::Path;

use safetensors::tensor::TensorView;

use super::unread::{Bytes, Unread};
use super::{console, files, recognise, spelling};
use crate::cli::job::Job;
use crate::cli::verify::compare;
use crate::cli::verify::outcome::Outcome;
use crate::common::error::{nearest, refuse};
use crate::quant::{Quantized, SUFFIXES};
use crate::{Call, Error, Operand, Result, Tensor};

/// The key that the format keeps for itself.
const RESERVED: &str = "__metadata__";

/// The job's call on these tensors, checked. It warns of those that it leaves unread.
pub fn call<'a>(job: &Job, mut files: Unread<'a>) -> Result<Call<Bytes<'a>>> {
    let x = recognise::operand(&mut files, "x", 2);
    let factor = recognise::operand(&mut files, job.factor(), if job.is_wgrad() { 2 } else { 3 });
    let offs = files.take_plain("offs");
    let seed = job.epilogue.is_random().then(|| files.take_plain("seed"));
    let (taken, mut inputs) =
        (["x", job.factor(), "offs"].into_iter().chain(seed.as_ref().map(|_| "seed")), Vec::new());
    for input in job.open_inputs() {
        let prefixed = format!("in.{}", input.name);
        let needs_prefix = taken.clone().any(|name| name == input.name) || files.entries.contains_key(&prefixed);
        let key = if needs_prefix { &prefixed } else { &input.name };
        if input.default.is_none() || files.entries.contains_key(key) {
            inputs.push((&input.name, files.take_plain(key)));
        }
    }
    for (name, entry) in &files.entries {
        let absent =
            job.open_inputs().map(|input| input.name.as_str()).filter(|name| !files.all.iter().any(|key| key == name));
        let hint = nearest(name, absent).map(|near| format!("; did you mean `{near}`?")).unwrap_or_default();
        console::complain(&format!("warning: {}: the tensor `{name}` is not read{hint}", entry.path.display()));
    }

    let retyped = |operand| match (operand, job.shared.dtype) {
        (Operand::<Bytes>::Plain(old), Some(dtype)) if dtype != old.dtype => {
            let Tensor { data, dtype, shape, strides } = compare::mapped(&old.view(), dtype, identity)?;
            Ok(Operand::Plain(Tensor { data: Cow::Owned(data), dtype, shape, strides }))
        }
        (operand, _) => Ok(operand),
    };
    let (x, factor) = (x.and_then(retyped)?, factor.and_then(retyped)?);
    check_depth(job, &x.described().shape, &factor.described().shape)?;
    let mut call = job.call(x, factor, offs?)?;
    call.seed = seed.transpose()?;
    for (name, tensor) in inputs {
        call = call.input(name, tensor?);
    }
    call.outputs().map(|_| call)
}

/// The library checks this too, but cannot speak of how the file stores `w`, nor of `--weights`.
fn check_depth(job: &Job, x: &[usize], w: &[usize]) -> Result<()> {
    let (&[_, k], &[_, outer, inner], false) = (x, w, job.is_wgrad()) else { return Ok(()) };
    let (depth, other, expected, fix) = match job.is_transposed() {
        true => (outer, inner, format!("[groups, {k}, n]"), "; for [groups, n, k], pass `--weights k`"),
        false => (inner, outer, format!("[groups, n, {k}]"), "; for [groups, k, n], pass `--weights n`"),
    };
    if depth != k {
        let fix = if other == k { fix } else { "" };
        refuse!(Argument, "`w` has shape {w:?}; expected {expected}, as `x` is {x:?}{fix}");
    }
    Ok(())
}

pub fn write(path: &Path, outputs: &[(String, Outcome)]) -> Result<()> {
    let failed = |cause| Error::io("write", path, cause);
    let (mut views, mut formats) = (Vec::new(), HashMap::new());
    for (name, outcome) in outputs {
        if name == RESERVED {
            return Err(Error::io("write", path, format!("safetensors cannot hold the output `{name}`")));
        }
        let as_it_is = |tensor| (tensor, None);
        let parts = match outcome {
            Outcome::Plain(tensor) => vec![as_it_is(tensor)],
            Outcome::Quantized(Quantized { format, values, scales, tensor_scale }) => {
                formats.insert(spelling::format_key(name), format.to_string());
                let coded =
                    [(values, spelling::of_values(*format).first()), (scales, spelling::of_scales(*format).first())];
                coded.into_iter().chain(tensor_scale.as_ref().map(as_it_is)).collect()
            }
        };
        for ((part, dtype), suffix) in parts.into_iter().zip(SUFFIXES) {
            let dtype = dtype.copied().unwrap_or(spelling::theirs(part.dtype));
            views.push((
                format!("{name}{suffix}"),
                TensorView::new(dtype, part.shape.clone(), &part.data).map_err(failed)?,
            ));
        }
    }
    files::write(path, &safetensors::serialize(views, (!formats.is_empty()).then_some(formats)).map_err(failed)?)
}
