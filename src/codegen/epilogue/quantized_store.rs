//! Which quantised outputs the epilogue writes itself, and the buffers in which it gathers their scale blocks.

use crate::Pairs;
use crate::call::Checked;
use crate::codegen::{FRAGMENT_ROWS, Form, KernelKey, WG_COLS};
use crate::ir::{Formula, Op};
use crate::quant::Format;

/// The most columns of such an output. The kernel counts the bytes of a tile's rows in 32 bits.
const MAX_COLS: usize = 1 << 22;

/// An output that is quantised on its way out.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedStore {
    /// Among the wanted outputs.
    pub index: usize,
    pub format: Format,
    pub halves: u32,
    /// Where it starts in the quantisation buffer.
    pub offset: u32,
    /// Whether its values end in a rounding to bf16, which the store then does, two to a register.
    pub keeps_bf16: bool,
}

#[derive(Clone, Debug)]
pub struct QuantizedStores {
    pub stores: Vec<QuantizedStore>,
    /// The warpgroups that share one quantisation buffer, and its size.
    pub cooperating_wgs: u32,
    pub buffer_bytes: u32,
    /// Whether a scale covers the columns of both blocks of a cluster, as it does for pairs with the rows on M.
    pub spans_cluster: bool,
}

/// The warpgroups whose columns together make up whole scale blocks.
fn cooperating_wgs(format: Format, product_halves: usize) -> u32 {
    (format.run().unwrap_or(1) * product_halves).div_ceil(WG_COLS as usize) as u32
}

/// The `Exchange` of `rows_on_m/quantized_store.cu`.
fn warp_bytes(spans_cluster: bool) -> u32 {
    if spans_cluster { 4 * (8 + 4 * FRAGMENT_ROWS) + 16 } else { 0 }
}

/// The format of an output, if each of its scales can be found from one tile. Otherwise the kernel writes float32, and
/// another kernel quantises that.
pub fn fused_format<D>(checked: &Checked<D>, output: usize, key: &KernelKey) -> Option<Format> {
    let (format, epilogue) = (checked.quantized[output].as_ref()?.format, &checked.call.epilogue);
    let (cols, pairs) = (checked.sizes.cols, checked.call.options.pairs);
    let is_local =
        if format.has_tensor_scale() { checked.tensor_scale(output).is_some() } else { format.run().is_some() };
    let keeps_blocks = epilogue.outputs()[output].axes.halves() == 1
        || pairs == key.pairs && (pairs != Pairs::Halves || cols % format.run().unwrap_or(1) == 0);
    let has_one_warpgroup = key.form == Form::Stored || key.backend.mainloop(key).fixed_wg_tiles(key.arch) == Some(1);
    let [of_product, of_output] =
        [epilogue.inputs()[0].axes, epilogue.outputs()[output].axes].map(|axes| axes.halves());
    let spans_blocks = match key.has_rows_on_m() {
        true => format == Format::Fp8Block1x128 && (of_output == 1 || of_product == 1 && pairs == Pairs::Halves),
        false => !has_one_warpgroup || cooperating_wgs(format, of_product) == 1,
    };
    (is_local && keeps_blocks && spans_blocks && (1..=MAX_COLS).contains(&cols) && cols % 8 == 0).then_some(format)
}

impl QuantizedStores {
    pub fn of(formula: &Formula, key: &KernelKey) -> Self {
        let (graph, product_halves) = (&formula.graph, formula.inputs[0].axes.halves());
        let wanted = key.outputs.iter().flatten().zip(&formula.outputs).enumerate();
        let found: Vec<_> =
            wanted.filter_map(|(index, (written, output))| Some((index, written.format()?, output.axes))).collect();
        let wgs = found.iter().map(|&(_, format, _)| cooperating_wgs(format, product_halves)).fold(1, u32::max);
        let has_rows_on_m = key.has_rows_on_m();
        let (wgs, spans_cluster) = if has_rows_on_m { (1, wgs == 2) } else { (wgs, false) };
        let mut bytes = 0;
        let stores = found.into_iter().map(|(index, format, axes)| {
            let (halves, offset) = (axes.halves() as u32, bytes);
            bytes += match has_rows_on_m {
                true => 4 * warp_bytes(spans_cluster),
                // One fragment as floats, with four more in each row against bank conflicts.
                false => 4 * FRAGMENT_ROWS * (halves * wgs * WG_COLS / product_halves as u32 + 4),
            };
            let is_rounded = |&value| graph.axes(value).is_element() && graph.applied::<1>(Op::AsBf16, value).is_some();
            let keeps_bf16 = has_rows_on_m && formula.outputs[index].values.iter().all(is_rounded);
            QuantizedStore { index, format, halves, offset, keeps_bf16 }
        });
        Self { stores: stores.collect(), cooperating_wgs: wgs, buffer_bytes: bytes, spans_cluster }
    }

    /// With the rows on M, a warp's part of each store's buffer.
    pub fn warp_bytes(&self) -> u32 {
        warp_bytes(self.spans_cluster)
    }

    /// Of all the buffers of a block in which so many warpgroups run the epilogue.
    pub fn bytes(&self, warpgroups: u32) -> u32 {
        warpgroups.div_ceil(self.cooperating_wgs) * self.buffer_bytes
    }
}
