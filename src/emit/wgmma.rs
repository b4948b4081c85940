//! Fills the holes of Hopper's asm statements, whose operands are numbered and whose shapes are spelt out.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::plan::{PANEL, Plan, Ring};

/// Few tiles are narrow, so they share their cases, which saves time to compile. The extra rows are never looked at.
const NARROW_STEP: u32 = 48;

/// The registers that hold one stage's widened codes.
const WIDENED: u32 = 32;

pub fn holes(plan: &Plan, ring: &Ring) -> [Value; 2] {
    let (max_rows, step) = (plan.walk.max_rows, ring.step);
    // Each list of registers goes on from that of the height before.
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
    let own = if plan.variant.is_in_fp8() {
        json!({ "operands": numbered(&["panel", "rows", "fixed"], max_rows / 2) })
    } else if plan.variant.unpacks() {
        let slices = (max_rows..max_rows + WIDENED).step_by(8);
        let widened: Vec<_> =
            slices.map(|first| [operands(first..first + 4), operands(first + 4..first + 8)]).collect();
        json!({ "widened": widened, "operands": numbered(&["which", "rows", "keep", "fixed"], max_rows + WIDENED) })
    } else {
        cases(plan, step)
    };
    [json!({ "heights": lists.collect::<Vec<_>>(), "accumulators": accumulators.join(", ") }), own]
}

fn operands(numbers: impl Iterator<Item = u32>) -> String {
    numbers.map(|number| format!("%{number}")).collect::<Vec<_>>().join(",")
}

fn numbered(names: &[&str], first: u32) -> Value {
    names.iter().copied().zip(first..).collect()
}

/// The jump table of a stage of 16-bit operands.
fn cases(plan: &Plan, step: u32) -> Value {
    let max_rows = plan.walk.max_rows;
    let heights = (step..=max_rows).step_by(step as usize);
    let counts = if plan.variant.has_transposed_rows() { 1..=4 } else { 4..=4 };
    let narrow = heights.clone().filter(|_| plan.tile_cols() == PANEL);
    let narrow =
        narrow.map(|height| ("LOW_HALF", height.next_multiple_of(NARROW_STEP.next_multiple_of(step)).min(max_rows)));
    let shapes = heights.map(|height| ("BOTH_HALVES", height)).chain(narrow);
    let targets: Vec<_> =
        shapes.flat_map(|(slice, height)| counts.clone().map(move |count| (slice, height, count))).collect();
    let label = |&(slice, height, count): &_| format!("{slice}_{height}_X{count}");
    let cases = BTreeSet::from_iter(targets.iter().map(|case| (case.0 == "BOTH_HALVES", case)));
    let cases = cases.into_iter().map(|(_, case @ &(slice, height, count))| {
        json!({ "label": label(case), "slices": vec![format!("{slice}({height})"); count].join(" ") })
    });
    json!({
        "targets": targets.iter().map(label).collect::<Vec<_>>().join(", "),
        "cases": cases.collect::<Vec<_>>(),
        "operands": numbered(&["which", "panel", "rows", "keep", "half", "panel_slice", "rows_slice"], max_rows),
    })
}
