//! Layout legalisation for a kernel with a plan: a [`Repacker`] that also knows its back end and any pointer array.

use std::ops::{Deref, DerefMut};

use super::convert::Converter;
use super::pointer_array;
use super::repack::Repacker;
use crate::DType;
use crate::codegen::Plan;
use crate::codegen::layout::{ALIGNMENT, Layout};

pub struct Legalizer<'a> {
    pub plan: &'a Plan,
    /// For pointer-array weights: where each matrix lies, and the kernel's table for them.
    group_offsets: Option<&'a [usize]>,
    pub group_indices: Vec<usize>,
    pub repacker: Repacker,
}

impl<'a> Legalizer<'a> {
    pub fn new(plan: &'a Plan, group_offsets: Option<&'a [usize]>) -> Self {
        Self { plan, group_offsets, group_indices: Vec::new(), repacker: Repacker::new(plan.key.pairs) }
    }

    /// For steps before the kernel, or else `after` it.
    pub fn converter(&mut self, after: bool) -> Converter<'_> {
        let Repacker { workspace, before, after: later, .. } = &mut self.repacker;
        Converter { backend: self.plan.key.backend, workspace, steps: if after { later } else { before } }
    }

    /// [`Repacker::mapped`] for a tensor with a matrix for each group, which may be a pointer array.
    pub fn grouped(&mut self, layout: Layout, dtype: DType, lines_innermost: bool, is_output: bool) -> Layout {
        let Some(offsets) = self.group_offsets else { return self.mapped(layout, dtype, lines_innermost, is_output) };
        if let Some((spanning, indices)) =
            pointer_array::spanning(layout, offsets).filter(|_| self.plan.key.pointer_array)
            && self.fits(&spanning, dtype, lines_innermost, is_output)
        {
            self.group_indices = indices;
            return spanning;
        }
        let packed = layout.packed(
            &mut self.repacker.workspace,
            dtype,
            self.plan.key.pairs,
            lines_innermost,
            ALIGNMENT / dtype.size(),
        );
        for (group, &offset) in offsets.iter().enumerate() {
            let copy = packed.matrix_at(group * packed.batch.stride * dtype.size());
            self.copy(layout.matrix_at(offset), copy, lines_innermost, is_output);
        }
        self.group_indices = (0..offsets.len()).filter(|_| self.plan.key.pointer_array).collect();
        packed
    }
}

impl Deref for Legalizer<'_> {
    type Target = Repacker;

    fn deref(&self) -> &Repacker {
        &self.repacker
    }
}

impl DerefMut for Legalizer<'_> {
    fn deref_mut(&mut self) -> &mut Repacker {
        &mut self.repacker
    }
}
