//! Passes that give adapters' projections a kernel of their own, and leave copies of rows to it. Only the GPU runs them.

use super::{BufferId, Combine, Op, Program, Projection};
use crate::call::Operands;
use crate::{DType, Operand};

/// The role of a projection's call.
pub const PROJECTION: &str = "projection";

impl Program {
    /// Replaces each such call that has 16-bit operands and at most `max_ranks`. Nothing else counts, as the new kernel
    /// adds in another order than a GEMM. If its rows are a copy that `can_gather` accepts, it reads the source.
    pub(crate) fn narrow_projections(&mut self, max_ranks: usize, can_gather: impl Fn(&Combine) -> bool) {
        for at in 0..self.ops.len() {
            let Some(mut projection) = projection(&self.ops[at], max_ranks) else { continue };
            projection.gather = self.ops[..at].iter().find_map(|op| match op {
                Op::Combine(copy) if copy.to == projection.x && can_gather(copy) => {
                    Some((copy.from.clone(), copy.gathers()?.clone()))
                }
                _ => None,
            });
            self.ops[at] = Op::Project(Box::new(projection));
        }
    }

    /// Leaves a copy of rows to the projection that follows it, which has the same rows in its registers.
    pub(crate) fn fuse_projected_copies(&mut self) {
        for at in (0..self.ops.len()).rev() {
            if let [Op::Combine(copy), Op::Project(projection), ..] = &mut self.ops[at..]
                && projection.gather.is_some()
                && projection.x == copy.to
            {
                projection.copies = true;
                self.ops.remove(at);
            }
        }
    }
}

fn projection(op: &Op, max_ranks: usize) -> Option<Projection> {
    let Op::Call { role: PROJECTION, call, outputs, .. } = op else { return None };
    let Operands::Linear { x: Operand::Plain(x), w: Operand::Plain(factor) } = &call.operands else { return None };
    let (&[to], [(_, scale)]): (&[BufferId], _) = (outputs, &call.inputs[..]) else { return None };
    let (x, factor, offs, scale) = (x.clone(), factor.clone(), call.offs.clone()?, scale.clone());
    let suits = matches!(x.dtype, DType::Bf16 | DType::F16) && (1..=max_ranks).contains(&factor.shape[1]);
    suits.then_some(Projection { x, gather: None, copies: false, factor, offs, scale, to })
}
