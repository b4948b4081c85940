//! Readies a GEMM's operands for its kernel: quantises those that are not yet, and copies those that it cannot address.

use super::DevicePtr;
use super::coded;
use super::convert::{Source, given};
use super::parameters::Draft;
use super::stager::Stager;
use crate::call::Side;
use crate::call::{Checked, Operands};
use crate::codegen::Form;
use crate::codegen::layout::{ALIGNMENT, Address, Layout};
use crate::common::error::refuse;
use crate::quant::Quantized;
use crate::{Operand, Pairs, Result, Tensor};

/// By [`Side`].
pub struct Readied {
    pub layouts: [Layout; 2],
    /// Two `Quantized`s, if either is.
    pub quantized: Option<Draft>,
}

/// One operand: its elements or its codes, and then its scales.
type Ready = (Layout, Option<Quantized<Address>>);

pub fn ready(stager: &mut Stager, checked: &Checked<DevicePtr>, ends: Option<Address>) -> Result<Option<Readied>> {
    let mut readier = Readier { stager, checked, groups: ends.map(|ends| (ends, checked.sizes.groups)) };
    let both = match &checked.call.operands {
        Operands::Linear { x, w } => [readier.any(Side::A, w)?, readier.any(Side::B, x)?],
        Operands::Wgrad { dy, x } => [readier.plain(Side::A, x)?, readier.plain(Side::B, dy)?],
        Operands::Stored(_) => return Ok(None),
    };
    let mut quantized = both.iter().any(|(_, scales)| scales.is_some()).then(Draft::default);
    for (side, (layout, scales)) in [Side::A, Side::B].into_iter().zip(&both) {
        let Some(draft) = &mut quantized else { break };
        let outer = if side == Side::A { layout.col } else { layout.line };
        let matrix = match (side, scales) {
            (Side::A, _) => layout.batch.stride,
            (Side::B, Some(packed)) if readier.form() == Form::Wgrad => packed.values.strides[0],
            (Side::B, _) => 0,
        };
        draft.address(Some(layout.address)).fields.words(&[matrix / ALIGNMENT, outer.stride / ALIGNMENT]);
        match scales {
            Some(scales) => _ = draft.scales(readier.name(side), scales)?,
            None => _ = draft.fields.longs(&[0; 5]),
        }
    }
    Ok(Some(Readied { layouts: both.map(|(layout, _)| layout), quantized }))
}

struct Readier<'a, 'b> {
    stager: &'a mut Stager<'b>,
    checked: &'a Checked<'a, DevicePtr>,
    groups: Option<(Address, usize)>,
}

impl Readier<'_, '_> {
    fn form(&self) -> Form {
        self.stager.plan.key.form
    }

    fn name(&self, side: Side) -> &'static str {
        [["w", "x"], ["x", "dy"]][usize::from(self.form() == Form::Wgrad)][side as usize]
    }

    fn weights(&self, w: &Tensor<Address>) -> Layout {
        Layout::weights(w, self.stager.plan.epilogue.formula.inputs[0].axes.halves(), self.checked.call.options.pairs)
    }

    fn any(&mut self, side: Side, operand: &Operand<DevicePtr>) -> Result<Ready> {
        let here = |quantized: &Quantized<DevicePtr>| quantized.try_map("", &mut |_, part| Ok(given(part)));
        match operand {
            Operand::Plain(tensor) => self.plain(side, tensor),
            Operand::Transposed(stored) if stored.format.is_promoted() => {
                let mut swapped = here(stored)?;
                (swapped.values, swapped.scales) = (swapped.values.transposed(), swapped.scales.transposed());
                self.coded(side, swapped)
            }
            Operand::Quantized(quantized) | Operand::Transposed(quantized) => self.coded(side, here(quantized)?),
        }
    }

    fn plain(&mut self, side: Side, tensor: &Tensor<DevicePtr>) -> Result<Ready> {
        let (tensor, is_summed) = (given(tensor), self.form() == Form::Wgrad);
        let is_weights = side == Side::A && !is_summed;
        let Some(format) = self.stager.plan.key.formats[side as usize] else {
            let by_line = self.form() == Form::Rows { n_major: false };
            let layout = match is_weights {
                true => self.stager.grouped(self.weights(&tensor), tensor.dtype, by_line, false)?,
                false => self.stager.mapped(Layout::matrix(&tensor), tensor.dtype, false, false)?,
            };
            return Ok((layout, None));
        };
        let index = self.checked.call.gather.filter(|gather| gather.side == side).map(|gather| gather.index);
        let groups = self.groups.filter(|_| !is_weights);
        let source = Source { name: self.name(side), tensor: &tensor, groups, index, is_summed };
        let quantized = coded::in_workspace(&mut self.stager.workspace, format, source.extents()?, is_summed)?;
        if self.checked.sizes.groups > 0 {
            self.stager.converter(false).quantize(&source, &quantized, None)?;
        }
        self.coded(side, quantized)
    }

    fn coded(&mut self, side: Side, mut quantized: Quantized<Address>) -> Result<Ready> {
        if !quantized.format.is_promoted() {
            quantized.scales = self.stager.narrow_scales(quantized.scales)?;
        }
        let (name, values) = (self.name(side), &quantized.values);
        let layout = match (side, self.form()) {
            (Side::A, Form::Rows { n_major: false }) => self.weights(values),
            (Side::A, _) => Layout::weights(values, 1, Pairs::Halves),
            // Our own have matrices, which lie one under the other.
            (Side::B, _) => match values.shape[..] {
                [matrices, lines, bytes] => {
                    Layout::matrix(&Tensor::new(values.data, values.dtype, &[matrices * lines, bytes]))
                }
                _ => Layout::matrix(values),
            },
        };
        if values.span() / ALIGNMENT > u32::MAX as usize || layout.line.extent > i32::MAX as usize {
            refuse!(
                Argument,
                "`{name}` spans {} bytes once quantised; the limit is 64 GiB, in 2^31 lines",
                values.span()
            );
        }
        let is_widened =
            self.stager.plan.gemm.as_ref().is_some_and(|gemm| gemm.pipeline.stage.dequantizes[side as usize]);
        Ok((self.stager.codes(layout, side == Side::A, is_widened)?, Some(quantized)))
    }
}
