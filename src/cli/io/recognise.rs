//! Takes an operand from the input files, and works out its format if it is quantised.

use std::borrow::Cow;

use safetensors::Dtype;

use super::spelling;
use super::unread::{Bytes, Entry, Unread};
use crate::common::error::refuse;
use crate::quant::{Format, Quantized, SUFFIXES};
use crate::{DType, Operand, Result, Tensor};

/// The operand `name`, which has so many `dimensions`.
pub fn operand<'a>(files: &mut Unread<'a>, name: &str, dimensions: usize) -> Result<Operand<Bytes<'a>>> {
    let [_, of_scales, of_tensor] = SUFFIXES.map(|suffix| format!("{name}{suffix}"));
    let values = files.take(name)?;
    let has_codes = match values.view.dtype() {
        Dtype::U8 => files.entries.contains_key(&of_scales),
        dtype => matches!(dtype, Dtype::F8_E4M3 | Dtype::F4),
    };
    if values.format.is_none() && !has_codes {
        return values.plain(name).map(Operand::Plain);
    }
    let path = values.path.display();
    let mut formats = match values.format.as_deref().map(str::parse) {
        Some(Ok(format)) => vec![format],
        Some(Err(error)) => refuse!(Argument, "`{}` in {path}: {error}", spelling::format_key(name)),
        None => Format::ALL.to_vec(),
    };
    by_type(&mut formats, name, &values, spelling::of_values)?;
    let scales = files.take(&of_scales).or_else(|error| {
        refuse!(Argument, "`{name}` has type {}, so it is quantised, but {error}", values.view.dtype())
    })?;
    by_type(&mut formats, &of_scales, &scales, spelling::of_scales)?;

    let (codes, given) = (codes(name, &values, dimensions)?, scales.view.shape());
    let mut expected = Vec::new();
    // Where the scales fit two formats, as those of a short row do, both give the same numbers.
    for format in formats {
        let (element, _, block) = format.parts();
        let shape = [&codes.shape[..dimensions - 1], &[codes.shape[dimensions - 1].saturating_mul(element.per_byte())]];
        let grid = block.grid(name, &shape.concat())?;
        if grid == given {
            let scales = Tensor::new(Cow::Borrowed(scales.view.data()), format.parts().1.dtype(), given);
            let has_third = format == Format::Nvfp4 || files.entries.contains_key(&of_tensor);
            let tensor_scale = has_third.then(|| files.take_plain(&of_tensor)).transpose()?;
            let quantized = Quantized::new(format, codes, scales, tensor_scale);
            return quantized.map(Operand::Quantized).or_else(|error| refuse!(Argument, "`{name}` in {path}: {error}"));
        }
        expected.push(format!("{grid:?} for {format}"));
    }
    let (path, expected) = (scales.path.display(), expected.join(", or "));
    refuse!(
        Argument,
        "`{of_scales}` in {path} has shape {given:?}; expected {expected}, as `{name}` is {:?}",
        values.view.shape()
    )
}

/// Keeps those of the `formats` that have a part of this type.
fn by_type(formats: &mut Vec<Format>, name: &str, part: &Entry, types: fn(Format) -> &'static [Dtype]) -> Result<()> {
    let (path, dtype) = (part.path.display(), part.view.dtype());
    let by_types = formats.chunk_by(|&a, &b| types(a) == types(b)).map(|alike| {
        let words: Vec<_> = alike.iter().map(|format| format.word()).collect();
        format!("{} for {}", types(alike[0])[0], words.join(", "))
    });
    let expected = by_types.collect::<Vec<_>>().join(", or ");
    formats.retain(|&format| types(format).contains(&dtype));
    if formats.is_empty() {
        refuse!(Type, "`{name}` in {path} has type {dtype}; expected {expected}");
    }
    Ok(())
}

/// The bytes of the values, with a row's in one dimension.
fn codes<'a>(name: &str, values: &Entry<'a>, dimensions: usize) -> Result<Tensor<Bytes<'a>>> {
    let (path, dtype, stored) = (values.path.display(), values.view.dtype(), values.view.shape());
    let (outer, row) = stored.split_at(stored.len().min(dimensions - 1));
    let elements = match (row, dtype) {
        (&[elements], _) => elements,
        // gpt-oss has a dimension for the bytes of each block.
        (&[blocks, 16], Dtype::U8) => blocks.saturating_mul(16),
        _ => {
            let expected =
                if dimensions == 2 { "[rows, k]" } else { "[groups, n, k], or in MXFP4 [groups, n, k / 32, 16]" };
            refuse!(Argument, "`{name}` in {path} has shape {stored:?}; expected {expected}")
        }
    };
    let per_byte = 8 / dtype.bitsize();
    if elements % per_byte != 0 {
        refuse!(Argument, "`{name}` in {path} has shape {stored:?}; expected an even last dimension, for {dtype}");
    }
    Ok(Tensor::new(Cow::Borrowed(values.view.data()), DType::U8, &[outer, &[elements / per_byte]].concat()))
}
