//! The slots of a call's reductions, and the rounds in which `sum_slots` reduces them to the outputs.

use super::Step;
use super::legalize::Legalizer;
use crate::call::Sizes;
use crate::codegen::Shape;
use crate::codegen::abi::{Value, record};
use crate::codegen::epilogue::{Onto, ReducedOutput};
use crate::codegen::helpers::{Helper, MAX_REDUCTIONS};
use crate::codegen::layout::{Address, Layout};
use crate::program::Scatter;
use crate::{DType, Reduce, Reduction};

/// As `sum_slots.cu` numbers them.
#[derive(Clone, Copy)]
enum Kind {
    Plain,
    ByRow,
    ByGroup,
}

/// One reduction's part in a round. Each of `width` results combines `count` slots, or with `ByGroup` each group's own.
#[derive(Clone, Copy)]
struct Pass {
    kind: Kind,
    reduction: Reduction,
    slots: Address,
    slot_stride: usize,
    result_stride: usize,
    count: usize,
    width: usize,
    /// Lines of `width` results.
    lines: usize,
    results: Address,
    dtype: DType,
}

/// Each round is one launch, for all of the reductions that need it.
pub struct Rounds {
    passes: Vec<Vec<Pass>>,
    scatter: Option<Scatter<Address>>,
}

impl Rounds {
    pub fn new(scatter: Option<Scatter<Address>>) -> Self {
        Self { passes: Vec::new(), scatter }
    }

    /// The index through which these results are stored, if any.
    fn index_of(&self, results: Address) -> Option<Address> {
        self.scatter.filter(|scatter| scatter.output == results).map(|scatter| scatter.index)
    }

    /// Gives the address at which the kernel stores its partial results. `output` is contiguous. The number of slots
    /// depends on shapes alone.
    pub fn add(
        &mut self,
        reduced: &ReducedOutput,
        reduce: Reduce,
        shape: &Shape,
        output: &Layout,
        legalizer: &mut Legalizer,
    ) -> Address {
        let (groups, rows, sets, reduction) = (shape.sizes.groups, shape.sizes.rows, shape.col_sets, reduced.reduction);
        let (row_slots, width) = (rows / shape.subtile + groups, output.col.extent * output.half.extent);
        let (elements, last) =
            (output.line.extent * width, if reduced.onto == Onto::Row { Kind::ByRow } else { Kind::Plain });

        // Each pass is (kind, width, count, slot stride, result stride).
        let by_group = |width| (Kind::ByGroup, width, 0, width, 1);
        let down = |width, count| (last, width, count, width, 1);
        let takes_atomics =
            output.dtype == DType::F32 && reduction == Reduction::Sum && self.index_of(output.address).is_none();
        let (floats, passes) = match (reduce, reduced.onto, reduced.by_group) {
            (Reduce::Atomic, ..) if takes_atomics => (elements, Vec::new()),
            (Reduce::Atomic, ..) => (elements, vec![down(elements, 1)]),
            (_, Onto::Row, _) => (sets * rows, vec![down(rows, sets)]),
            (_, Onto::Col, true) => (row_slots * width, vec![by_group(width)]),
            (_, Onto::Col, false) => (row_slots * width, vec![by_group(width), down(width, groups)]),
            (_, Onto::Whole, true) => (row_slots * sets, vec![by_group(sets), (Kind::Plain, groups, sets, 1, sets)]),
            (_, Onto::Whole, false) => (row_slots * sets, vec![by_group(sets), down(sets, groups), down(1, sets)]),
        };
        let partials = if passes.is_empty() { output.address } else { legalizer.workspace.take(4 * floats) };
        if reduce == Reduce::Atomic && floats > 0 {
            legalizer.before.push(Step::Fill { to: partials, value: reduction.identity() as f32, floats });
        }

        self.passes.resize(self.passes.len().max(passes.len()), Vec::new());
        let mut slots = partials;
        for (at, (round, &(kind, width, count, slot_stride, result_stride))) in
            self.passes.iter_mut().zip(&passes).enumerate()
        {
            let lines = if let Kind::ByGroup = kind { groups } else { 1 };
            let (results, dtype) = match at + 1 == passes.len() {
                true => (output.address, output.dtype),
                false => (legalizer.workspace.take(4 * lines * width), DType::F32),
            };
            let pass = Pass { kind, reduction, slots, slot_stride, result_stride, count, width, lines, results, dtype };
            round.extend((lines * width > 0).then_some(pass));
            slots = results;
        }
        partials
    }

    pub fn steps(&self, ends: Option<Address>, shape: &Shape) -> impl Iterator<Item = Step> {
        let Shape { sizes: Sizes { groups, rows, .. }, subtile, .. } = *shape;
        self.passes.iter().flat_map(|round| round.chunks(MAX_REDUCTIONS)).map(move |passes| {
            let mut blocks = 0;
            // The spare entries repeat the last, and start past the grid's end.
            let each = (0..MAX_REDUCTIONS).map(|at| {
                let (first_block, pass) = (blocks, passes[at.min(passes.len() - 1)]);
                let Pass { kind, reduction, slots, slot_stride, result_stride, count, width, lines, results, dtype } =
                    pass;
                blocks += if at < passes.len() { lines * width.div_ceil(32) } else { 0 };
                record! {
                    slots, results, index: self.index_of(results), slot_stride, result_stride, first_block, width, count,
                    is_amax: reduction == Reduction::Amax, kind: kind as usize, type: dtype,
                }
            });
            let each = Value::from_iter(each);
            Step::helper(Helper::SumSlots, blocks, record! { ends, groups, rows, subtile, each })
        })
    }
}
