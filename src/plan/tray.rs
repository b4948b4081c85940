//! Which quantised outputs the epilogue writes itself, and the shared memory that they pass through.

use super::{FRAGMENT_ROWS, Form, PANEL, Variant};
use crate::Pairs;
use crate::call::Checked;
use crate::ir::Formula;
use crate::quant::Format;

/// A tray counts the bytes of a tile's rows in 32 bits.
const WIDEST: usize = 1 << 22;

/// An output that is quantised on its way out.
#[derive(Clone, Copy, Debug)]
pub struct Tray {
    /// Among the wanted outputs.
    pub index: usize,
    pub format: Format,
    pub halves: u32,
    /// Its place in a team's memory.
    pub offset: u32,
}

#[derive(Clone, Debug)]
pub struct Trays {
    pub trays: Vec<Tray>,
    /// The warpgroups that share them.
    pub team: u32,
    /// Of one team.
    pub bytes: u32,
}

/// The warpgroups whose columns make up whole blocks.
fn team(format: Format, product_halves: usize) -> u32 {
    (format.run().unwrap_or(1) * product_halves).div_ceil(PANEL as usize) as u32
}

/// The format of an output, if each of its scales can be had from one tile. Otherwise the kernel writes float32, and
/// another quantises that.
pub fn fused<D>(checked: &Checked<D>, output: usize, variant: &Variant) -> Option<Format> {
    let (format, epilogue) = (checked.quantized[output].as_ref()?.format, &checked.call.epilogue);
    let (cols, pairs) = (checked.sizes.cols, checked.call.options.pairs);
    let is_local =
        if format.has_tensor_scale() { checked.tensor_scale(output).is_some() } else { format.run().is_some() };
    let keeps_blocks = epilogue.outputs()[output].axes.halves() == 1
        || pairs == variant.pairs && (pairs != Pairs::Halves || cols % format.run().unwrap_or(1) == 0);
    let has_one_panel = variant.form == Form::Stored || variant.widens_one_panel();
    let has_team = !has_one_panel || team(format, epilogue.inputs()[0].axes.halves()) == 1;
    (is_local && keeps_blocks && has_team && (1..=WIDEST).contains(&cols) && cols % 8 == 0).then_some(format)
}

impl Trays {
    pub fn of(formula: &Formula, variant: &Variant) -> Self {
        let product_halves = formula.inputs[0].axes.halves();
        let wanted = variant.outputs.iter().flatten().zip(&formula.outputs).enumerate();
        let found: Vec<_> =
            wanted.filter_map(|(index, (stored, output))| Some((index, stored.format()?, output.axes))).collect();
        let team = found.iter().map(|&(_, format, _)| team(format, product_halves)).fold(1, u32::max);
        let mut bytes = 0;
        let trays = found.into_iter().map(|(index, format, axes)| {
            let (halves, offset) = (axes.halves() as u32, bytes);
            bytes += 4 * FRAGMENT_ROWS * (halves * team * PANEL / product_halves as u32 + 4);
            Tray { index, format, halves, offset }
        });
        Self { trays: trays.collect(), team, bytes }
    }

    /// Of a block that has so many warpgroups with an epilogue.
    pub fn bytes_for(&self, warpgroups: u32) -> u32 {
        warpgroups.div_ceil(self.team) * self.bytes
    }

    /// The same, with the `bytes` that come before them.
    pub fn after(&self, bytes: u32, warpgroups: u32) -> u32 {
        if self.bytes == 0 { bytes } else { bytes.next_multiple_of(16) + self.bytes_for(warpgroups) }
    }
}
