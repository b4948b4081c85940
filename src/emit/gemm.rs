//! Fills the holes of the walk, the loader, the mainloop and the roles.

use serde_json::{Value, json};

use crate::plan::{FRAGMENT_ROWS, Form, Plan, Ring, TICKETS, Walk};
use crate::schedule::{Claim, Loop, Mix};

pub fn holes(plan: &Plan, ring: &Ring) -> Value {
    let (walk, form) = (&plan.walk, plan.variant.form);
    let (is_wgrad, transposed) = (form == Form::Wgrad, form != Form::Rows { transposed: false });
    let [band, col, row] = [Loop::Band, Loop::Col, Loop::Row].map(|level| walk.order.position(level));
    let loops: Vec<_> = walk.order.loops.iter().map(|level| level.word()).collect();
    json!({
        "order": loops.join(", "),
        "sweep_cuts": if walk.sweeps(Loop::Row) { "ONE" } else if walk.sweeps(Loop::Band) { "BAND" } else { "ALL" },
        "sweep_cols": if walk.sweeps(Loop::Col) { "ONE" } else { "ALL" },
        "nest": if col < band.or(row) { "COL_FIRST" } else if col < row { "BANDED" } else { "COL_LAST" },
        "even_bands": walk.evens_bands(),
        "mix": walk.mix == Mix::On,
        "grain": walk.grain,
        "light_rows": walk.light_rows(),
        "kept_lights": Walk::KEPT_LIGHTS,

        "cluster": ring.cluster,
        "panels": ring.panels,
        "step": ring.step,
        "stages": ring.memory.stages,
        "ring_bytes": ring.memory.ring_bytes,
        "tickets": TICKETS,
        "dynamic": ring.claim == Claim::Dynamic,
        "traced": plan.variant.trace,
        "consumer_registers": Ring::CONSUMER_REGISTERS,
        "helper_registers": Ring::HELPER_REGISTERS,

        "dtype": plan.variant.dtype.word(),
        "panels_transposed": transposed,
        "atom": plan.atom(),
        "transposes": format!("{}, {}", u8::from(transposed), u8::from(is_wgrad)),
        "shapes": (ring.step..=walk.max_rows).step_by(ring.step as usize).map(|height| wgmma(height, ring.step)).collect::<Vec<_>>(),
        "fragments": (1..walk.max_rows / FRAGMENT_ROWS).collect::<Vec<_>>(),
    })
}

/// The operands of the wgmma for one height. Its list of registers goes on from that of the height before.
fn wgmma(height: u32, step: u32) -> Value {
    let (count, shorter) = (height / 2, height - step);
    let more: Vec<_> = (shorter / 2..count).map(|register| format!("%{register}")).collect();
    let before = if shorter == 0 { "\"".to_owned() } else { format!("REGISTERS_{shorter} \",") };
    json!({
        "height": height,
        "registers": format!("{before}{}\"", more.join(",")),
        "accumulators": (0..count).step_by(8).map(|first| format!("EIGHT({first})")).collect::<Vec<_>>().join(", "),
        "a": count,
        "b": count + 1,
        "keep": count + 2,
    })
}
