//! Fills the holes of the templates that all back ends share. Planning has raised every error, so this cannot fail.

use serde_json::{Value, json};

use super::{FRAGMENT_ROWS, Form, Gemm, Plan, TileScheduler, abi, epilogue, parameters, quantized};
use crate::Reduce;
use crate::common::schedule::{Claim, Loop, Mix};
use crate::quant::Format;

pub fn kernel(plan: &Plan) -> String {
    let Plan { key, epilogue, block, .. } = plan;
    let halves = epilogue.product_halves();
    let axis = if epilogue.has_rows_on_m { 'm' } else { 'n' };
    let by_axis = ["epilogue_loop", "low_rank", "quantized_store", "reductions"];
    let by_axis = by_axis.map(|part| (part, format!("rows_on_{axis}/{part}")));
    let common = json!({
        "entry": plan.entry(),
        "arch": key.arch.to_string(),
        "threads": block.threads,
        "wgrad": key.form == Form::Wgrad,
        "stored": key.form == Form::Stored,
        "max_rows": plan.scheduler.max_rows,
        "wg_rows": epilogue.wg_rows(plan.scheduler.max_rows),
        "rows_on_m": epilogue.has_rows_on_m,
        "by_axis": Value::from_iter(by_axis),
        "subtile": epilogue.subtile(),
        "product_halves": halves,
        "interleave": key.interleave(),
        "interleaved_n_major": halves == 2 && key.interleave() == 1 && key.form == Form::Rows { n_major: true },
        "max_indexed_groups": key.max_indexed_groups(),
        "low_rank": key.low_rank_in_epilogue().map(|of| json!({ "dtype": of.dtype.word(), "k_steps": of.k_steps, "loops": of.loops })),
        "slots": plan.reduce() != Some(Reduce::Atomic),
        "epi_stages": block.epilogue_stages.count,
        "epi_tiles_per_stage": block.epilogue_stages.tiles_per_stage,
        "epi_tile_bytes": block.epilogue_stages.tile_bytes,
        "epi_input_bytes": epilogue.input_bytes(),
        "unrolled": plan.gemm.as_ref().is_some_and(|gemm| gemm.unrolls_epilogue),
    });
    let formats = key.formats.into_iter().flatten().chain(epilogue.quantized.stores.iter().map(|store| store.format));
    let types = parameters::types_of(plan);
    let mut holes =
        vec![common, abi::holes(&types), block.shared.holes(), quantized::holes(formats), epilogue::holes(plan)];
    match &plan.gemm {
        Some(gemm) => {
            holes.extend([scheduler_holes(&plan.scheduler), gemm_holes(plan, gemm), gemm.mainloop.holes(plan, gemm)])
        }
        None => holes.push(key.backend.stored_holes(plan)),
    }
    key.backend.templates().render("kernel", holes) + &abi::assertions(&types)
}

fn scheduler_holes(scheduler: &TileScheduler) -> Value {
    let [band, col, row] = [Loop::Band, Loop::Col, Loop::Row].map(|level| scheduler.order.position(level));
    let loops: Vec<_> = scheduler.order.loops.iter().map(|level| level.word()).collect();
    let sweeps = |level| scheduler.sweeps(level);
    json!({
        "order": loops.join(", "),
        "sweep_rows": if sweeps(Loop::Row) { "ONE" } else if sweeps(Loop::Band) { "BAND" } else { "ALL" },
        "sweep_cols": if sweeps(Loop::Col) { "ONE" } else { "ALL" },
        "nest": if col < band.or(row) { "COL_FIRST" } else if col < row { "BANDED" } else { "COL_LAST" },
        "even_bands": scheduler.evens_bands(),
        "mix": scheduler.mix == Mix::On,
        "grain": scheduler.grain,
        "light_tail": TileScheduler::LIGHT_TAIL,
    })
}

fn gemm_holes(plan: &Plan, Gemm { mainloop, wg_tiles, pipeline, claim, .. }: &Gemm) -> Value {
    let (key, stage) = (&plan.key, pipeline.stage);
    let [format_a, format_b] = key.formats.map(|format| format.map_or("Unquantized", Format::word));
    json!({
        "mainloop": mainloop.template(),
        "dtype": key.dtype.word(),
        "wg_tiles": wg_tiles,
        "height_step": pipeline.height_step,
        "fragments": (1..plan.scheduler.max_rows / FRAGMENT_ROWS).collect::<Vec<_>>(),
        "a_mn_major": key.a_is_mn_major(),
        "b_mn_major": key.b_is_mn_major(),
        "extends_k": key.low_rank_in_mainloop().is_some(),
        "dynamic": *claim == Claim::Dynamic,
        "traced": key.trace,
        "small_batch": key.small_batch,

        "stages": pipeline.stages,
        "pipeline_bytes": pipeline.bytes,
        "block_k": stage.block_k,
        "a_bytes": stage.a_bytes,
        "scale_bytes": stage.scale_bytes,
        "stage_bytes": stage.bytes,

        "quantized": key.is_quantized(),
        "format_a": format_a,
        "format_b": format_b,
        "a_scales": key.a_scales,
        "promotes": key.promotes(),
        "dequantizes_a": stage.dequantizes[0],
        "dequantizes_b": stage.dequantizes[1],
        "queued_k_tiles": pipeline.queued_k_tiles,
    })
}
