//! Passes that give adapters' narrow products a kernel of their own, and join other work to it. Only the GPU runs them.

use super::op::{FactorGradient, Projection};
use super::{BufferId, Combine, Factor, Narrow, Op, Program};
use crate::call::Operands;
use crate::{DType, Operand, Tensor};

/// The roles of an adapter's calls.
pub const PROJECTION: &str = "projection";
pub const GRADIENT_OF_A: &str = "gradient of a";
pub const GRADIENT_OF_B: &str = "gradient of b";

impl Program {
    /// Replaces each such call that has 16-bit tensors and at most `max_ranks`. Nothing else counts, as the new kernel
    /// adds in another order than a GEMM. If its rows are a copy that `can_gather` accepts, it reads the source.
    pub(crate) fn narrow_products(&mut self, max_ranks: usize, can_gather: impl Fn(&Combine) -> bool) {
        let suits =
            |pass: &Narrow| matches!(pass.x.dtype, DType::Bf16 | DType::F16) && (1..=max_ranks).contains(&pass.ranks());
        for at in 0..self.ops.len() {
            let op = &self.ops[at];
            let Some(mut pass) = projection(op).or_else(|| gradient(op, &self.buffers)).filter(suits) else { continue };
            pass.gather = self.ops[..at].iter().find_map(|op| match op {
                Op::Combine(copy) if copy.to == pass.x && can_gather(copy) => {
                    Some((copy.from.clone(), copy.gathers()?.clone()))
                }
                _ => None,
            });
            self.ops[at] = Op::Narrow(Box::new(pass));
        }
    }

    /// Leaves each gradient to an earlier projection of the same rows, if its other operand is there by then.
    pub(crate) fn fuse_narrow_gradients(&mut self) {
        for at in (0..self.ops.len()).rev() {
            let (earlier, [Op::Narrow(own), ..]) = self.ops.split_at_mut(at) else { continue };
            let (None, Some(gradient)) = (&own.projection, &own.gradient) else { continue };
            let since = earlier.iter_mut().rev().take_while(|op| !op.writes().contains(&gradient.other.data));
            let mut passes = since.filter_map(|op| if let Op::Narrow(pass) = op { Some(pass) } else { None });
            if let Some(pass) =
                passes.find(|pass| pass.x == own.x && pass.ranks() == own.ranks() && pass.gradient.is_none())
            {
                pass.gradient = Some(gradient.clone());
                self.ops.remove(at);
            }
        }
    }

    /// Leaves a copy of rows to the projection that follows it, which loads the same rows.
    pub(crate) fn fuse_projected_copies(&mut self) {
        for at in (0..self.ops.len()).rev() {
            if let [Op::Combine(copy), Op::Narrow(pass), ..] = &mut self.ops[at..]
                && pass.projection.is_some()
                && pass.gather.is_some()
                && pass.x == copy.to
            {
                pass.copies = true;
                self.ops.remove(at);
            }
        }
    }

    /// Runs a gradient that has a pass of its own beside its neighbour, which then fills the card as that pass drains.
    pub(crate) fn overlap_narrow_gradients(&mut self) {
        let is_alone = |pass: &Narrow| pass.projection.is_none() && pass.beside.is_none();
        for at in (0..self.ops.len()).rev() {
            let [first, second, ..] = &mut self.ops[at..] else { continue };
            if first.writes().iter().any(|written| second.reads().contains(written)) {
                continue;
            }
            match (first, second) {
                (Op::Narrow(pass), Op::Narrow(next)) if is_alone(pass) && next.beside.is_none() => {
                    pass.beside = Some(Op::Narrow(next.clone()));
                    self.ops.remove(at + 1);
                }
                (combine @ Op::Combine(_), Op::Narrow(pass)) if is_alone(pass) => {
                    pass.beside = Some(combine.clone());
                    self.ops.remove(at);
                }
                _ => {}
            }
        }
    }
}

fn projection(op: &Op) -> Option<Narrow> {
    let Op::Call { role: PROJECTION, call, outputs, .. } = op else { return None };
    let Operands::Linear { x: Operand::Plain(x), w: Operand::Plain(factor) } = &call.operands else { return None };
    let (&[to], [(_, scale)]): (&[BufferId], _) = (outputs, &call.inputs[..]) else { return None };
    let projection = Some(Projection { factor: factor.clone(), scale: scale.clone(), to });
    Some(Narrow { projection, ..Narrow::over(x.clone(), call.offs.clone()?) })
}

/// The wider operand is taken for the rows, so a layer that is narrower than its rank swaps the two. A gradient that is
/// added to another, or has another type, stays a GEMM.
fn gradient(op: &Op, buffers: &[Tensor<()>]) -> Option<Narrow> {
    let Op::Call { role: role @ (GRADIENT_OF_A | GRADIENT_OF_B), call, outputs, .. } = op else { return None };
    let of = if *role == GRADIENT_OF_A { Factor::A } else { Factor::B };
    let (Operands::Wgrad { dy, x }, &[to], Some(offs)) = (&call.operands, &outputs[..], &call.offs) else {
        return None;
    };
    let to = Tensor::new(to, buffers[to.0].dtype, &[offs.count(), dy.shape[1], x.shape[1]]);
    let is_plain = call.inputs.is_empty() && call.group_offsets.is_none() && [to.dtype, dy.dtype] == [x.dtype; 2];
    let (rows, other, to) = if dy.shape[1] > x.shape[1] { (dy, x, to.transposed()) } else { (x, dy, to) };
    let gradient = Some(FactorGradient { of, other: other.clone(), to });
    is_plain.then(|| Narrow { gradient, ..Narrow::over(rows.clone(), offs.clone()) })
}
