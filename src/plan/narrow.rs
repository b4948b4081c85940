//! How a kernel multiplies quantised operands: which of the mainloops it has, and how tall a tile that allows.

use super::{DEPTH, FRAGMENT_ROWS, Form, PANEL, SUBTILE, Variant};
use crate::call::{Checked, Operands};
use crate::common::error::refuse;
use crate::common::schedule::Backend;
use crate::quant::Format;
use crate::{DType, Operand, Pairs, Result};

/// Refuses what the CPU can multiply and no kernel can. The kernel's pairs lie as `pairs` says.
pub fn check<D>(checked: &Checked<D>, pairs: Pairs) -> Result<()> {
    let (call, Operands::Linear { x, w }) = (checked.call, &checked.call.operands) else { return Ok(()) };
    for ((name, operand), (own, other)) in [("x", x), ("w", w)].into_iter().zip([(0, 1), (1, 0)]) {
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
    let product = &call.epilogue.inputs()[0];
    let can_split = match call.options.pairs {
        Pairs::Halves => checked.sizes.cols.is_multiple_of(32),
        Pairs::Interleave(block) => block.get() == 1,
    };
    match (w, checked.formats[1].filter(|_| product.axes.halves() == 2)) {
        (Operand::Transposed(_), Some(format)) if !format.is_promoted() && !can_split => refuse!(
            Argument,
            "`w` is {format} with its blocks along n, which the GPU cannot split for `{product}`; expected blocks along \
             k, or interleave:1, or halves of a multiple of 32 columns"
        ),
        (_, Some(_)) if pairs != call.options.pairs => refuse!(
            Argument,
            "`pairs` is {}; expected halves, interleave:1 or interleave:32 for quantised weights on the GPU",
            call.options.pairs
        ),
        _ => Ok(()),
    }
}

/// See [`Variant::panel_scales`].
pub fn panel_scales<D>(checked: &Checked<D>) -> u32 {
    let has_halves =
        checked.call.epilogue.inputs()[0].axes.halves() == 2 && checked.call.options.pairs == Pairs::Halves;
    match checked.formats[1].filter(|format| format.is_promoted()) {
        None => 0,
        Some(Format::Fp8Tensor) => 1,
        Some(Format::Fp8Block128x128) if !has_halves => 1,
        Some(Format::Fp8Block128x128) if checked.sizes.cols.is_multiple_of(PANEL as usize / 2) => 2,
        Some(_) => PANEL,
    }
}

impl Variant {
    /// Whether either operand is quantised.
    pub fn is_narrow(&self) -> bool {
        self.formats != [None; 2]
    }

    /// Whether float32 scales multiply the partial sums.
    pub fn promotes(&self) -> bool {
        self.panel_scales > 0
    }

    /// Whether the rows lie on the MMA's M axis, which in FP8 is faster unless each column has a scale of its own.
    pub fn is_upright(&self) -> bool {
        self.backend == Backend::Hopper && (1..PANEL).contains(&self.panel_scales)
    }

    /// Whether consumers widen the weights in their registers: 4-bit codes with `k` contiguous, under bf16 rows.
    pub fn unpacks(&self) -> bool {
        let is_packed = matches!(self.formats, [Some(Format::Mxfp4 | Format::Nvfp4), None]);
        self.backend == Backend::Hopper && is_packed && self.form == Form::Rows { transposed: false }
    }

    /// Whether the tensor cores take FP8 as it is.
    pub fn is_in_fp8(&self) -> bool {
        self.backend == Backend::Hopper && self.promotes()
    }

    /// Whether the quantised operands are widened to bf16 on their way into the stages.
    pub fn widens(&self) -> bool {
        self.is_narrow() && !self.is_in_fp8() && !self.unpacks()
    }

    /// Whether there is room to widen only one panel: in the registers of Hopper's wideners, or in shared memory.
    pub fn widens_one_panel(&self) -> bool {
        self.widens() && (self.backend == Backend::Hopper || self.arch.is_cramped())
    }

    /// The length of one stage along the products.
    pub fn depth(&self) -> u32 {
        if self.is_in_fp8() { 2 * DEPTH } else { DEPTH }
    }

    /// Of one panel in one stage.
    pub fn panel_bytes(&self) -> u32 {
        PANEL * if self.unpacks() { DEPTH / 2 } else { 2 * DEPTH }
    }

    /// The tallest tile with quantised operands, where the epilogue leaves registers for `usual` rows.
    pub(super) fn tallest_narrow(&self, usual: u32) -> u32 {
        let tallest = match self.backend {
            Backend::Portable => usual.saturating_sub(2 * SUBTILE).min(96),
            // Its accumulators are as many at any height, and are gone before the epilogue.
            _ if self.is_upright() => 128,
            // Each row also takes a register for partial sums, and a quarter of one for its scale.
            _ if self.is_in_fp8() => usual.min(96),
            // A stage's widened codes take as many registers as three fragments.
            _ if self.unpacks() => usual - 3 * FRAGMENT_ROWS,
            // The wideners take up to 40 of each consumer's registers, and have room for the codes of 128 rows.
            _ if self.formats[1].is_some() => (usual - SUBTILE - FRAGMENT_ROWS).min(128),
            _ => usual - SUBTILE,
        };
        tallest.max(64)
    }
}
