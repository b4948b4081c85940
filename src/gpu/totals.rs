//! The slots of a reduction, and the rounds in which `codegen/templates/helpers/sum_slots.cu` folds them into the output.

use crate::codegen::epilogue::{Onto, ReducedOutput};
use crate::codegen::layout::{Address, Layout, Workspace};
use crate::codegen::{SUBTILE, Shape};
use crate::ir::Reduction;
use crate::{DType, Reduce};

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Plain,
    ByRow,
    ByGroup,
}

/// Each of `width` results combines `count` slots, or with `ByGroup` each group's own.
#[derive(Clone, Copy, Debug)]
pub struct Fold {
    pub kind: Kind,
    pub reduction: Reduction,
    pub slots: Address,
    pub slot_stride: usize,
    pub result_stride: usize,
    pub count: usize,
    pub width: usize,
    pub results: Address,
    pub dtype: DType,
}

impl Fold {
    /// Lines of `width` results.
    pub fn lines(&self, groups: usize) -> usize {
        if let Kind::ByGroup = self.kind { groups } else { 1 }
    }
}

/// How one reduction gets from the main kernel to its output.
pub struct Route {
    /// Where the main kernel deposits.
    pub deposits: Address,
    /// For atomics: how many floats there must first be set to the reduction's identity.
    pub cleared: usize,
    /// One after the other.
    pub folds: Vec<Fold>,
}

/// `output` is contiguous. The slots' number depends on shapes alone.
pub fn route(
    total: &ReducedOutput,
    reduce: Reduce,
    shape: &Shape,
    output: &Layout,
    workspace: &mut Workspace,
) -> Route {
    let (groups, rows, sets) = (shape.sizes.groups, shape.sizes.rows, shape.col_sets);
    let (row_slots, width) = (rows / SUBTILE as usize + groups, output.col.extent * output.half.extent);
    let (elements, last_kind) =
        (output.line.extent * width, if total.onto == Onto::Row { Kind::ByRow } else { Kind::Plain });

    // Each round is (kind, width, count, slot stride, result stride).
    let by_group = |width| (Kind::ByGroup, width, 0, width, 1);
    let down = |width, count| (last_kind, width, count, width, 1);
    let (floats, rounds) = match (reduce, total.onto, total.by_group) {
        (Reduce::Atomic, ..) if output.dtype == DType::F32 && total.reduction == Reduction::Sum => {
            return Route { deposits: output.address, cleared: elements, folds: Vec::new() };
        }
        (Reduce::Atomic, ..) => (elements, vec![down(elements, 1)]),
        (_, Onto::Row, _) => (sets * rows, vec![down(rows, sets)]),
        (_, Onto::Col, true) => (row_slots * width, vec![by_group(width)]),
        (_, Onto::Col, false) => (row_slots * width, vec![by_group(width), down(width, groups)]),
        (_, Onto::Whole, true) => (row_slots * sets, vec![by_group(sets), (Kind::Plain, groups, sets, 1, sets)]),
        (_, Onto::Whole, false) => (row_slots * sets, vec![by_group(sets), down(sets, groups), down(1, sets)]),
    };

    let deposits = workspace.take(4 * floats);
    let (mut slots, mut folds) = (deposits, Vec::new());
    for (round, &(kind, width, count, slot_stride, result_stride)) in rounds.iter().enumerate() {
        let (reduction, results, dtype) = (total.reduction, output.address, output.dtype);
        let mut fold = Fold { kind, reduction, slots, slot_stride, result_stride, count, width, results, dtype };
        if round + 1 < rounds.len() {
            slots = workspace.take(4 * fold.lines(groups) * width);
            (fold.results, fold.dtype) = (slots, DType::F32);
        }
        folds.push(fold);
    }
    Route { deposits, cleared: if reduce == Reduce::Atomic { floats } else { 0 }, folds }
}
