//! Fills the holes of the walk, the loader, the mainloop and the roles.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::plan::{FRAGMENT_ROWS, PANEL, Plan, Registers, Ring, Side, TICKETS, Walk};
use crate::quant::Format;
use crate::schedule::{Claim, Loop, Mix};

/// Few tiles are narrow, so they share their cases, which saves time to compile. The extra rows are never looked at.
const NARROW_STEP: u32 = 48;

pub fn holes(plan: &Plan, ring: &Ring) -> Value {
    let (walk, variant) = (&plan.walk, &plan.variant);
    let (transposed, rows_transposed) = (variant.has_transposed_panels(), variant.has_transposed_rows());
    let [band, col, row] = [Loop::Band, Loop::Col, Loop::Row].map(|level| walk.order.position(level));
    let loops: Vec<_> = walk.order.loops.iter().map(|level| level.word()).collect();
    let Registers { consumer, helper, filler } = Registers::of(variant);
    let [panel_format, row_format] = variant.formats.map(|format| format.map_or("Unquantized", Format::word));
    let [widens_panels, widens_rows] = variant.formats.map(|format| format.is_some() && variant.widens());
    json!({
        "order": loops.join(", "),
        "sweep_cuts": if walk.sweeps(Loop::Row) { "ONE" } else if walk.sweeps(Loop::Band) { "BAND" } else { "ALL" },
        "sweep_cols": if walk.sweeps(Loop::Col) { "ONE" } else { "ALL" },
        "nest": if col < band.or(row) { "COL_FIRST" } else if col < row { "BANDED" } else { "COL_LAST" },
        "even_bands": walk.evens_bands(),
        "mix": walk.mix == Mix::On,
        "grain": walk.grain,
        "kept_lights": Walk::KEPT_LIGHTS,

        "depth": variant.depth(),
        "panel_bytes": variant.panel_bytes(),
        "panels": ring.panels,
        "step": ring.step,
        "stages": ring.memory.stages,
        "ring_bytes": ring.memory.ring_bytes,
        "tickets": TICKETS,
        "dynamic": ring.claim == Claim::Dynamic,
        "traced": plan.variant.trace,
        "registers": { "consumer": consumer, "helper": helper, "filler": filler },
        "threads": plan.threads(),

        "dtype": plan.variant.dtype.word(),
        "panels_transposed": transposed,
        "gathers_panels": plan.variant.gathers == Some(Side::Panels),
        "gathers_rows": plan.variant.gathers == Some(Side::Rows),
        "atom": plan.atom(),
        "transposes": format!("{}, {}", u8::from(transposed), u8::from(rows_transposed)),
        "fragments": (1..walk.max_rows / FRAGMENT_ROWS).collect::<Vec<_>>(),
        "rows_transposed": rows_transposed,

        "panel_format": panel_format,
        "row_format": row_format,
        "widens_panels": widens_panels,
        "widens_rows": widens_rows,
        "ahead": ring.memory.ahead,
        "panel_scales": variant.panel_scales,
        "table_bytes": ring.memory.table_bytes,
        "in_step": plan.trays.team == 2 || variant.is_upright(),
    })
}

/// The pieces of Hopper's one asm statement for half a panel of FP8.
fn wgmma_in_fp8(max_rows: u32, step: u32) -> Value {
    let lists = (step..=max_rows).step_by(step as usize).map(|height| {
        let more: Vec<_> = ((height - step) / 2..height / 2).map(|operand| format!("%{operand}")).collect();
        json!({ "height": height, "list": continued("LIST", height - step, &more) })
    });
    let inputs = ["panel", "rows", "high"].into_iter().zip(max_rows / 2..);
    json!({ "heights": lists.collect::<Vec<_>>(), "accumulators": eights(max_rows), "operands": Value::from_iter(inputs) })
}

/// A list of registers that goes on from that of the height `before`.
fn continued(name: &str, before: u32, more: &[String]) -> String {
    let start = if before == 0 { "\"".to_owned() } else { format!("{name}_{before} \",") };
    format!("{start}{}\"", more.join(","))
}

fn eights(max_rows: u32) -> String {
    (0..max_rows / 2).step_by(8).map(|first| format!("EIGHT({first})")).collect::<Vec<_>>().join(", ")
}

/// The pieces of Hopper's one asm statement for a stage.
pub fn wgmma(plan: &Plan, ring: &Ring) -> Value {
    let (max_rows, step) = (plan.walk.max_rows, ring.step);
    if plan.variant.promotes() {
        return wgmma_in_fp8(max_rows, step);
    }
    let heights = (step..=max_rows).step_by(step as usize);
    let registers = |name: &str, half: u32, height: u32| {
        let more: Vec<_> = (height - step + half..height).step_by(2).map(|operand| format!("%{operand}")).collect();
        continued(name, height - step, &more)
    };
    let lists = heights.clone().map(
        |height| json!({ "height": height, "low": registers("LOW", 0, height), "high": registers("HIGH", 1, height) }),
    );
    if plan.variant.unpacks() {
        let four = |first: u32| (first..first + 4).map(|operand| format!("%{operand}")).collect::<Vec<_>>().join(",");
        let widened: Vec<_> =
            (max_rows..max_rows + 32).step_by(8).map(|first| [four(first), four(first + 4)]).collect();
        let inputs = Value::from_iter(["which", "rows", "keep", "fixed"].into_iter().zip(max_rows + 32..));
        return json!({ "heights": lists.collect::<Vec<_>>(), "accumulators": eights(max_rows), "widened": widened, "operands": inputs });
    }
    let counts = if plan.variant.has_transposed_rows() { 1..=4 } else { 4..=4 };
    let narrow = heights.clone().filter(|_| plan.tile_cols() == PANEL);
    let narrow = narrow
        .map(|height| ("NARROW_SLICE", height.next_multiple_of(NARROW_STEP.next_multiple_of(step)).min(max_rows)));
    let shapes = heights.map(|height| ("SLICE", height)).chain(narrow);
    let targets: Vec<_> =
        shapes.flat_map(|(slice, height)| counts.clone().map(move |count| (slice, height, count))).collect();
    let label = |&(slice, height, count): &_| format!("{slice}_{height}_X{count}");
    let cases = BTreeSet::from_iter(&targets).into_iter().map(|case @ &(slice, height, count)| {
        json!({ "label": label(case), "slices": vec![format!("{slice}({height})"); count].join(" ") })
    });
    let inputs = ["which", "panel", "rows", "keep", "half", "panel_slice", "rows_slice"].into_iter().zip(max_rows..);
    json!({
        "heights": lists.collect::<Vec<_>>(),
        "targets": targets.iter().map(label).collect::<Vec<_>>().join(", "),
        "cases": cases.collect::<Vec<_>>(),
        "accumulators": eights(max_rows),
        "operands": Value::from_iter(inputs),
    })
}
