//! What all back ends share about quantised operands.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::tiling::Candidate;
use super::{BLOCK_K, Stage, WG_COLS};
use crate::call::{Checked, Operands};
use crate::common::error::refuse;
use crate::quant::Format;
use crate::{DType, Operand, Pairs, Result};

/// Refuses what the CPU can multiply and no kernel can. The kernel's pairs lie as `pairs` says.
pub fn check<D>(checked: &Checked<D>, pairs: Pairs) -> Result<()> {
    let (call, Operands::Linear { x, w }) = (checked.call, &checked.call.operands) else { return Ok(()) };
    for ((name, operand), (own, other)) in call.names.into_iter().zip([x, w]).zip([(0, 1), (1, 0)]) {
        if let (Some(plain), None, Some(format)) = (operand.plain(), checked.formats[own], checked.formats[other])
            && plain.dtype != DType::Bf16
        {
            refuse!(
                Type,
                "`{name}` has type {}; expected bf16 on the GPU, as only that holds {format} exactly",
                plain.dtype
            );
        }
    }
    if let Operand::Transposed(stored) = w
        && stored.scales_halves()
        && let [.., rows, _] = stored.values.shape[..]
        && !(rows / 2).is_multiple_of(BLOCK_K as usize)
    {
        refuse!(
            Argument,
            "`{}` has a tensor scale for each half of {rows} rows; expected halves of a multiple of {BLOCK_K} rows for \
             the GPU to read it transposed, as a backward pass does",
            call.names[1]
        );
    }
    let product = &call.epilogue.inputs()[0];
    let can_split = match call.options.pairs {
        Pairs::Halves => checked.sizes.cols.is_multiple_of(32),
        Pairs::Interleave(block) => block.get() == 1,
    };
    match (w, checked.formats[1].filter(|_| product.axes.halves() == 2)) {
        (Operand::Transposed(_), Some(format)) if !format.is_promoted() && !can_split => refuse!(
            Argument,
            "`{}` is {format} with its blocks along n, which the GPU cannot split for `{product}`; expected blocks along \
             k, or interleave:1, or halves of a multiple of 32 columns",
            call.names[1]
        ),
        (_, Some(_)) if pairs != call.options.pairs => refuse!(
            Argument,
            "`pairs` is {}; expected halves, interleave:1 or interleave:32 for quantised weights on the GPU",
            call.options.pairs
        ),
        _ => Ok(()),
    }
}

/// See [`KernelKey::a_scales`](super::KernelKey::a_scales).
pub fn a_scales<D>(checked: &Checked<D>) -> u32 {
    let has_halves =
        checked.call.epilogue.inputs()[0].axes.halves() == 2 && checked.call.options.pairs == Pairs::Halves;
    match checked.formats[1].filter(|format| format.is_promoted()) {
        None => 0,
        Some(Format::Fp8Tensor) => 1,
        Some(Format::Fp8Block128x128) if !has_halves => 1,
        Some(Format::Fp8Block128x128) if checked.sizes.cols.is_multiple_of(WG_COLS as usize / 2) => 2,
        Some(_) => WG_COLS,
    }
}

/// The shared memory in which one k-tile waits to be dequantised. Every thread has the same number of entries, each
/// with 16 bytes of packed values and 8 bytes for each of their scales.
pub fn queued_bytes(tile: &Candidate, stage: &Stage) -> u32 {
    let bytes = |format: Format, lines: u32, threads: u32| {
        let elements = 16 * format.parts().0.per_byte() as u32;
        let scales = format.run().filter(|_| !format.is_promoted()).map_or(0, |run| elements.div_ceil(run as u32));
        (lines * BLOCK_K / elements).next_multiple_of(threads) * (16 + 8 * scales)
    };
    let [of_a, of_b] = [0, 1].map(|side| tile.key.formats[side].filter(|_| stage.dequantizes[side]));
    of_a.map_or(0, |format| tile.wg_tiles * bytes(format, WG_COLS, 128))
        + of_b.map_or(0, |format| bytes(format, tile.rows, 128 * tile.wg_tiles))
}

/// The holes of `templates/quantized/formats.cu`, which defines each of these formats once.
pub fn holes(used: impl IntoIterator<Item = Format>) -> Value {
    let defined = BTreeSet::from_iter(used).into_iter().map(|format| {
        let (element, scale, _) = format.parts();
        let (element, scale) = (format!("{element:?}"), format!("{scale:?}"));
        json!({ "word": format.word(), "element": element, "scale": scale, "block": format.run().unwrap_or(0) })
    });
    json!({ "formats": defined.collect::<Vec<_>>() })
}
