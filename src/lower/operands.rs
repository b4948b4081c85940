//! Readies a GEMM's operands for its kernel: quantises those that are not yet, and copies those that it cannot address.

use super::convert::Source;
use super::legalize::Legalizer;
use super::quantized;
use crate::call::{Checked, Gather, LowRank, Operands, Side};
use crate::codegen::abi::{Value, record};
use crate::codegen::layout::{ALIGNMENT, Address, Layout};
use crate::codegen::{Form, Shape, cost};
use crate::common::error::refuse;
use crate::quant::Quantized;
use crate::{Call, Operand, Pairs, Result, Tensor};

/// One operand: its elements or its packed values, and then its scales.
type Ready = (Layout, Option<Quantized<Address>>);

/// The kernel's `Operands`, if it is a GEMM.
pub fn lower(
    legalizer: &mut Legalizer,
    checked: &Checked<Address>,
    shape: &Shape,
    ends: Option<Address>,
) -> Result<Option<Value>> {
    let (plan, groups) = (legalizer.plan, ends.map(|ends| (ends, checked.sizes.groups)));
    let mut readier = Readier { legalizer, checked, groups, form: plan.key.form };
    let both = match &checked.call.operands {
        Operands::Linear { x, w } => [readier.any(Side::A, w)?, readier.any(Side::B, x)?],
        Operands::Wgrad { dy, x } => [readier.plain(Side::A, x)?, readier.plain(Side::B, dy)?],
        Operands::Stored(_) => return Ok(None),
    };
    let layouts = [both[0].0, both[1].0];
    let [a, b] = plan.key.backend.operand_descriptors(plan, shape, &layouts);
    let mut fields = vec![("a", a), ("b", b)];
    if let (Some(LowRank { rows, cols }), Some(_)) = (&checked.call.low_rank, plan.key.low_rank_in_mainloop()) {
        let (cols, is_k_major) = (readier.weights(cols), !plan.key.a_is_mn_major());
        let of_a = readier.legalizer.mapped(cols, plan.key.dtype, is_k_major, false);
        let of_b = readier.legalizer.mapped(Layout::matrix(rows), plan.key.dtype, false, false);
        fields.extend(["factor_a", "factor_b"].into_iter().zip(plan.key.backend.operand_descriptors(
            plan,
            shape,
            &[of_a, of_b],
        )));
    }
    if let Some(ids) = checked.call.chosen.as_ref().filter(|_| plan.key.small_batch) {
        fields.push(("prefetch", prefetch(ids, &layouts[0], shape, checked.call.group_offsets.is_none())));
    }
    if let Some(Gather { side, index, .. }) = checked.call.gather.as_ref().filter(|_| plan.key.gathers.is_some()) {
        let Layout { address, col, dtype, .. } = layouts[*side as usize];
        fields.push(("gathered", record! { data: address, index: index.data, pitch: col.extent * dtype.size() }));
    } else if plan.key.is_quantized() {
        let quantized = [Side::A, Side::B].into_iter().zip(&both).map(|(side, ready)| readier.quantized(side, ready));
        fields.push(("quantized", quantized.collect::<Result<_>>()?));
    }
    Ok(Some(Value::Record(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())))
}

/// The kernel's `LowRank`.
pub fn low_rank(legalizer: &mut Legalizer, checked: &Checked<Address>) -> Result<Value> {
    const QUAD: usize = 4;
    let LowRank { rows, cols } = checked.call.low_rank.as_ref().expect("the kernel's key comes from its call");
    let (halves, pairs) = (legalizer.plan.epilogue.product_halves() as usize, checked.call.options.pairs);
    let of_rows = legalizer.zero_padded(Layout::matrix(rows), false);
    let of_cols = legalizer.zero_padded(Layout::weights(cols, halves, pairs), true);
    let spans = [of_rows.line, of_cols.batch, of_cols.col].map(|each| each.extent * each.stride * halves);
    if spans.into_iter().any(|span| span / QUAD > u32::MAX as usize) {
        refuse!(Argument, "the adapter of `{}` spans too much memory; the limit is 16 GiB", checked.call.names[1]);
    }
    Ok(record! {
        rows: of_rows.address, cols: of_cols.address, quads: rows.shape[1].div_ceil(QUAD),
        row_pitch: of_rows.line.stride / QUAD, col_pitch: of_cols.col.stride / QUAD, group_pitch: of_cols.batch.stride / QUAD,
    })
}

/// The kernel's `Random`.
pub fn random(call: &Call<Address>) -> Value {
    let [seed, rows] = [&call.seed, &call.choices].map(|given| Some(given.as_ref()?.data));
    record! { seed, rows }
}

/// The kernel's `Prefetch`: a piece of one of the first token's experts for each block. It fetches nothing unless the
/// weights are a stack that the kernel reads where it lies.
fn prefetch(ids: &Tensor<Address>, w: &Layout, shape: &Shape, is_stack: bool) -> Value {
    let matrix_bytes = w.line.extent * w.col.extent * w.half.extent * w.dtype.size();
    let matrix_stride = w.batch.stride * w.dtype.size();
    let choices = ids.shape[1].min(ids.count()).min(shape.blocks);
    if !is_stack || !matches!(w.address, Address::Buffer { .. }) || matrix_stride < matrix_bytes || choices == 0 {
        return Value::Zeros;
    }
    let pieces = shape.blocks / choices;
    let piece_stride = matrix_bytes / pieces;
    record! {
        ids: ids.data, weights: w.address, id_stride: ids.strides[1] * ids.dtype.size(), matrix_stride, piece_stride,
        id_bytes: ids.dtype.size(), choices, pieces, piece_bytes: piece_stride.min(cost::PREFETCH_BYTES / shape.blocks),
    }
}

struct Readier<'a, 'b> {
    legalizer: &'a mut Legalizer<'b>,
    checked: &'a Checked<'a, Address>,
    groups: Option<(Address, usize)>,
    form: Form,
}

impl Readier<'_, '_> {
    fn name(&self, side: Side) -> &'static str {
        self.checked.call.names[usize::from(side == Side::A)]
    }

    fn weights(&self, w: &Tensor<Address>) -> Layout {
        Layout::weights(w, self.legalizer.plan.epilogue.product_halves() as usize, self.checked.call.options.pairs)
    }

    fn any(&mut self, side: Side, operand: &Operand<Address>) -> Result<Ready> {
        match operand {
            Operand::Plain(tensor) => self.plain(side, tensor),
            Operand::Transposed(stored) if stored.format.is_promoted() => {
                let mut swapped = stored.clone();
                (swapped.values, swapped.scales) = (swapped.values.transposed(), swapped.scales.transposed());
                self.packed(side, swapped)
            }
            Operand::Quantized(quantized) | Operand::Transposed(quantized) => self.packed(side, quantized.clone()),
        }
    }

    fn plain(&mut self, side: Side, tensor: &Tensor<Address>) -> Result<Ready> {
        let (call, is_weights) = (self.checked.call, side == Side::A && self.form != Form::Wgrad);
        let Some(recipe) = call.recipe(side) else {
            let layout = match is_weights {
                true => self.legalizer.grouped(
                    self.weights(tensor),
                    tensor.dtype,
                    self.form == Form::Rows { n_major: false },
                    false,
                ),
                false => {
                    self.legalizer.repacker.mapped(Layout::matrix(tensor), self.legalizer.plan.key.dtype, false, false)
                }
            };
            return Ok((layout, None));
        };
        let source = Source {
            groups: self.groups.filter(|_| !is_weights),
            gather: call.gather.as_ref().filter(|gather| gather.side == side),
            random: call.rounding_place(side).map(|place| (random(call), place)),
            ..Source::whole(self.name(side), tensor, recipe)
        };
        let quantized = source.in_workspace(&mut self.legalizer.workspace)?;
        if self.checked.sizes.groups > 0 {
            self.legalizer.converter(false).quantize(&source, &quantized, None)?;
        }
        self.packed(side, quantized)
    }

    fn packed(&mut self, side: Side, mut quantized: Quantized<Address>) -> Result<Ready> {
        if !quantized.format.is_promoted() {
            quantized.scales = self.legalizer.byte_scales(quantized.scales)?;
        }
        let (name, values) = (self.name(side), &quantized.values);
        let layout = match (side, self.form, &values.shape[..]) {
            (Side::A, Form::Rows { n_major: false }, _) => self.weights(values),
            (Side::A, ..) => Layout::weights(values, 1, Pairs::Halves),
            // Those that we have quantised have matrices, which lie one under the other.
            (Side::B, _, &[matrices, lines, bytes]) => {
                Layout::matrix(&Tensor::new(values.data, values.dtype, &[matrices * lines, bytes]))
            }
            (Side::B, ..) => Layout::matrix(values),
        };
        if values.span() / ALIGNMENT > u32::MAX as usize || layout.line.extent > i32::MAX as usize {
            refuse!(
                Argument,
                "`{name}` spans {} bytes once quantised; the limit is 64 GiB, in 2^31 lines",
                values.span()
            );
        }
        let gemm = self.legalizer.plan.gemm.as_ref();
        let is_dequantized = gemm.is_some_and(|gemm| gemm.pipeline.stage.dequantizes[side as usize]);
        let layout = match is_dequantized {
            true => self.legalizer.zero_padded(layout, side == Side::A),
            false => self.legalizer.mapped(layout, layout.dtype, side == Side::A, false),
        };
        Ok((layout, Some(quantized)))
    }

    /// The kernel's `Quantized`. A plain operand beside a quantised one has no scales.
    fn quantized(&self, side: Side, (layout, parts): &Ready) -> Result<Value> {
        let (matrix, line) = match (side, parts) {
            (Side::A, _) => (layout.batch.stride, layout.col.stride),
            (Side::B, Some(parts)) if self.form == Form::Wgrad => (parts.values.strides[0], layout.line.stride),
            (Side::B, _) => (0, layout.line.stride),
        };
        let scales = parts.as_ref().map_or(Ok(Value::Zeros), |parts| quantized::scales(self.name(side), parts))?;
        Ok(
            record! { packed: record! { data: layout.address, matrix: matrix / ALIGNMENT, line: line / ALIGNMENT }, scales },
        )
    }
}
