//! Passes that leave a copy of rows to the kernel before or after it. Only the GPU runs them.

use super::{BufferId, Combine, Op, Program, Scatter};
use crate::call::{Gather, Operands, Side};
use crate::{Call, Operand, Tensor};

impl Program {
    /// Leaves each copy of gathered rows to the GEMM that follows it, if that is its only reader and `can_gather`
    /// accepts the GEMM with its operand gathered from the given source.
    pub(crate) fn fuse_gathers(&mut self, can_gather: impl Fn(&Call<BufferId>, &Tensor<BufferId>) -> bool) {
        for at in (1..self.ops.len()).rev() {
            let [Op::Combine(copy), Op::Call { call, .. }, later @ ..] = &mut self.ops[at - 1..] else { continue };
            let is_read_again = later.iter().any(|op| op.reads().contains(&copy.to.data));
            let Some(index) = copy.gathers().filter(|_| !is_read_again) else { continue };
            let mut fused = (**call).clone();
            let (side, operand) = match &mut fused.operands {
                Operands::Linear { x: Operand::Plain(x), .. } => (Side::B, x),
                Operands::Wgrad { dy, .. } if dy.data == copy.to.data => (Side::B, dy),
                Operands::Wgrad { x, .. } => (Side::A, x),
                _ => continue,
            };
            if std::mem::replace(&mut operand.data, copy.from.data) != copy.to.data {
                continue;
            }
            fused.gather = Some(Gather { side, index: index.clone() });
            if can_gather(&fused, &copy.from) {
                **call = fused;
                self.ops.remove(at - 1);
            }
        }
    }

    /// Leaves a copy of the tokens that follows their routing to the routing's kernel, if `can_copy` accepts it.
    pub(crate) fn fuse_routed_copy(&mut self, can_copy: impl Fn(&Combine) -> bool) {
        if let [Op::Route(route), Op::Combine(copy), ..] = &mut self.ops[..]
            && copy.gathers().is_some_and(|index| index.data == route.tokens.data)
            && can_copy(copy)
        {
            route.copy = Some(Box::new(copy.clone()));
            self.ops.remove(1);
        }
    }

    /// Leaves the reordering of a call's `[row]` output to its final reduce, if nothing else reads that output.
    pub(crate) fn fuse_scatters(&mut self) {
        for at in (1..self.ops.len()).rev() {
            let [Op::Call { outputs, scatter, .. }, Op::Combine(copy), later @ ..] = &mut self.ops[at - 1..] else {
                continue;
            };
            let is_read_again = later.iter().any(|op| op.reads().contains(&copy.from.data));
            let is_by_row = self.buffers[copy.from.data.0].shape.len() == 1;
            let output = outputs.iter_mut().find(|output| **output == copy.from.data && is_by_row && !is_read_again);
            if let (Some(output), Some(inverse)) = (output, &copy.inverse) {
                (*output, *scatter) = (copy.to.data, Some(Scatter { output: copy.to.data, index: inverse.data }));
                self.ops.remove(at);
            }
        }
    }
}
