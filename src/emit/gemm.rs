//! Fills the holes of the walk, the loader, the mainloop and the roles.

use serde_json::{Value, json};

use crate::common::schedule::{Claim, Loop, Mix};
use crate::plan::{FRAGMENT_ROWS, Plan, Registers, Ring, Side, TICKETS, Walk};
use crate::quant::Format;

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
        "gathers_panels": plan.variant.gathers == Some(Side::A),
        "gathers_rows": plan.variant.gathers == Some(Side::B),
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
