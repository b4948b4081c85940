//! Fills the holes of the asm statements with wgmma in them. Their operands are numbered, and their shapes spelt out.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::codegen::{Plan, WG_COLS};

/// Few tiles have columns in only one half, so those share a case for each so many rows, which saves time to compile.
/// The extra rows are never looked at.
const LOW_HALF_STEP: u32 = 48;

/// The registers that hold one dequantised k-tile of A in the mixed-input mainloop.
const A_REGISTERS: u32 = 32;

/// The accumulators are the first operands. Each height has a list of those that it uses, for each half.
pub fn accumulators(plan: &Plan, step: u32) -> Value {
    let max_rows = plan.scheduler.max_rows;
    // Each list is a macro that continues the list of the height before.
    let list = |name: &str, height: u32, more: String| match height - step {
        0 => format!("\"{more}\""),
        before => format!("{name}_{before} \",{more}\""),
    };
    let lists = (step..=max_rows).step_by(step as usize).map(|height| {
        let [low, high] = [0, 1].map(|half| operands((height - step + half..height).step_by(2)));
        let half = list("HALF", height, operands((height - step) / 2..height / 2));
        json!({ "height": height, "low": list("LOW", height, low), "high": list("HIGH", height, high), "half": half })
    });
    let accumulators: Vec<_> = (0..max_rows / 2).step_by(8).map(|first| format!("EIGHT({first})")).collect();
    json!({ "heights": lists.collect::<Vec<_>>(), "accumulators": accumulators.join(", ") })
}

/// The jump table of a 16-bit k-tile. It has a case for each number of halves, height and number of k-steps.
pub fn sixteen_bit(plan: &Plan, step: u32) -> Value {
    let max_rows = plan.scheduler.max_rows;
    let heights = (step..=max_rows).step_by(step as usize);
    let k_steps = match plan.key.low_rank_in_mainloop() {
        _ if plan.key.b_is_mn_major() => vec![1, 2, 3, 4],
        Some(low_rank) if low_rank.k_steps < 4 => vec![low_rank.k_steps as usize, 4],
        _ => vec![4],
    };
    let shared_height = |height: u32| height.next_multiple_of(LOW_HALF_STEP.next_multiple_of(step)).min(max_rows);
    let low_only = heights.clone().filter(|_| plan.epilogue.product_halves() == 1).map(shared_height);
    let shapes = heights.map(|height| (2, height)).chain(low_only.map(|height| (1, height)));
    let targets: Vec<_> =
        shapes.flat_map(|(halves, height)| k_steps.iter().map(move |&count| (halves, height, count))).collect();

    let name = |halves: u32| if halves == 2 { "BOTH_HALVES" } else { "LOW_HALF" };
    let label = |&(halves, height, count): &_| format!("{}_{height}_X{count}", name(halves));
    let cases = BTreeSet::from_iter(&targets).into_iter().map(|case @ &(halves, height, count)| {
        json!({ "label": label(case), "k_steps": vec![format!("{}({height})", name(halves)); count].join(" ") })
    });
    json!({
        "k_step_cases": k_steps.len(),
        "targets": targets.iter().map(label).collect::<Vec<_>>().join(", "),
        "cases": cases.collect::<Vec<_>>(),
        "operands": numbered(&["which", "a", "b", "accumulate", "half", "a_step", "b_step"], max_rows),
    })
}

/// A's registers follow the accumulators, four for each k-step and half.
pub fn mixed_input(plan: &Plan) -> Value {
    let (first, end) = (plan.scheduler.max_rows, plan.scheduler.max_rows + A_REGISTERS);
    let k_steps = (first..end).step_by(8).map(|at| [operands(at..at + 4), operands(at + 4..at + 8)]);
    json!({
        "a_registers": k_steps.collect::<Vec<_>>(),
        "operands": numbered(&["which", "b", "accumulate", "fixed"], end),
    })
}

/// A statement multiplies one half, so it has half the accumulators.
pub fn scaled_fp8(plan: &Plan) -> Value {
    json!({ "operands": numbered(&["a", "b", "fixed"], plan.scheduler.max_rows / 2) })
}

/// A statement multiplies 64 rows by a whole warpgroup tile.
pub fn blockwise_fp8() -> Value {
    json!({ "partial_operands": operands(0..WG_COLS / 2) })
}

fn operands(numbers: impl Iterator<Item = u32>) -> String {
    numbers.map(|number| format!("%{number}")).collect::<Vec<_>>().join(",")
}

fn numbered(names: &[&str], first: u32) -> Value {
    names.iter().copied().zip(first..).collect()
}
