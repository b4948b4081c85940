//! Completes a schedule: finds the largest tile that fits the card's registers and shared memory.

use super::epilogue::{EpiloguePlan, EpilogueStages};
use super::{FRAGMENT_ROWS, Gemm, KIB, KernelKey, Plan, SUBTILE, Stage, TileScheduler, WG_COLS};
use crate::Result;
use crate::common::error::refuse;
use crate::common::schedule::{Claim, Consumers, Heights, Loop, Mix, Order, ScheduleOptions, Stages, TileShape};

/// The most registers that a thread with accumulators gets, and those that it needs for other things.
const MAX_REGISTERS: u32 = 232;
const BASE_REGISTERS: u32 = 24;

/// The height of a tile without a GEMM.
const STORED_ROWS: u32 = 64;

/// The tallest tile of a small batch. Few of its groups are taller, and shorter code is fetched and compiled sooner.
const SMALL_BATCH_ROWS: u32 = 128;

/// What a mainloop allows and prefers, for one epilogue.
pub struct Limits {
    /// A taller tile would spill registers, or leave room for too few stages.
    pub max_rows: u32,
    /// A tile that is taller than this must be a multiple of it.
    pub row_multiple: u32,
    /// Tiles start at multiples of this from their group's first row, or else of half of it, if the tallest tile
    /// is a larger multiple of that.
    pub preferred_grain: u32,
    /// The warpgroup tiles in a block's tile, unless the schedule says.
    pub wg_tiles: u32,
    /// With that default width, a tile above 128 rows is shortened until so many stages fit.
    pub preferred_stages: u32,
    /// The schedule's `stages` line, completed.
    pub stages: Stages,
    pub epilogue_stages: EpilogueStages,
    pub unrolls_epilogue: bool,
    /// The end of the message for an epilogue that fits with no tile.
    pub advice: &'static str,
    /// A consumer's columns of tensor memory, if the product lies there and not in registers.
    pub tmem_columns: Option<u32>,
}

/// One tile that the search tries.
pub struct Candidate<'a> {
    pub key: &'a KernelKey,
    pub epilogue: &'a EpiloguePlan,
    pub rows: u32,
    pub wg_tiles: u32,
    pub stages: Stages,
    pub epilogue_stages: EpilogueStages,
}

impl Candidate<'_> {
    /// A stage of `block_k` that has `a_bytes` for each warpgroup tile, and 128 bytes for each of `b_rows` rows.
    pub fn stage(&self, block_k: u32, a_bytes: u32, b_rows: u32, dequantizes: bool) -> Stage {
        let key = self.key;
        let b_rows = if key.b_is_mn_major() { b_rows.next_multiple_of(64) } else { b_rows };
        let scales = if key.promotes() { self.rows + self.wg_tiles * key.a_scales } else { 0 };
        // The swizzle needs every stage to start at a multiple of a KiB.
        let scale_bytes = (4 * scales).next_multiple_of(KIB);
        let dequantizes = key.formats.map(|format| dequantizes && format.is_some());
        Stage {
            block_k,
            a_bytes,
            scale_bytes,
            bytes: self.wg_tiles * a_bytes + 128 * b_rows + scale_bytes,
            dequantizes,
        }
    }
}

/// Without a GEMM the blocks are small, so that several share a multiprocessor and hide each other's waits.
pub fn stored(key: KernelKey, epilogue: EpiloguePlan) -> Result<Plan> {
    let mut stages = epilogue.usual_stages(None);
    let in_tile = STORED_ROWS / FRAGMENT_ROWS * epilogue.tiles_per_fragment() / stages.tiles_per_stage;
    stages.count = (48 * KIB / stages.stage_bytes()).clamp(2, in_tile);
    let block = key.backend.stored_block(&epilogue, stages, STORED_ROWS);
    let (bytes, limit) = (block.shared.bytes(), key.arch.shared_bytes(1));
    if bytes > limit {
        refuse!(
            Plan,
            "the epilogue has too many tensors for shared memory: they take {bytes} bytes, and a block has {limit}; \
             split it in two"
        );
    }
    let order = Order { loops: vec![Loop::Group, Loop::Row, Loop::Col], band: None };
    let scheduler = TileScheduler { max_rows: STORED_ROWS, grain: STORED_ROWS, order, mix: Mix::Off };
    Ok(Plan { key, epilogue, block, scheduler, gemm: None })
}

/// Starts from the tile that is asked for, or else the tallest, and gives up what the schedule leaves open until it
/// fits: first epilogue stages, then width, then height.
pub fn gemm(key: KernelKey, epilogue: EpiloguePlan) -> Result<Plan> {
    let (lines, mainloop, grain) = (&key.lines, key.backend.mainloop(&key), epilogue.grain());
    let limits = mainloop.limits(&key, &epilogue);
    // Any schedule should go with any format. So a format that works at only one width overrides the schedule's, and
    // the schedule's other lines give way where they then no longer fit.
    let written = wg_tiles(lines)?;
    let needed = if epilogue.quantized.cooperating_wgs == 2 { Some(2) } else { mainloop.fixed_wg_tiles(key.arch) };
    let width = needed.or(written);
    let gives_way = key.is_quantized() || width != written;

    let least_stages = if epilogue.has_rows_on_m { 1 } else { 2 };
    let max_rows = limits.max_rows.min(if key.small_batch { SMALL_BATCH_ROWS } else { u32::MAX }) / grain * grain;
    // With the rows on M, a tile's rows do not each take a register.
    let asked = lines.tile.map(|tile| match epilogue.has_rows_on_m {
        true => Ok(tile.rows.max(grain) / grain * grain),
        false => rows_of(tile, grain, &limits),
    });
    let mut tile = Candidate {
        key: &key,
        epilogue: &epilogue,
        rows: asked.unwrap_or(Ok(max_rows))?.min(max_rows),
        wg_tiles: width.unwrap_or(limits.wg_tiles),
        stages: limits.stages,
        epilogue_stages: limits.epilogue_stages,
    };
    let (block, mut pipeline) = loop {
        if tile.rows > limits.row_multiple {
            tile.rows -= tile.rows % limits.row_multiple;
        }
        let can_narrow = width.is_none() && tile.wg_tiles > 1;
        match mainloop.fit(&tile) {
            Ok((_, pipeline))
                if can_narrow && tile.rows > 128 && pipeline.bytes < limits.preferred_stages * pipeline.stage.bytes =>
            {
                tile.rows -= grain
            }
            Ok(fitted) => break fitted,
            Err(_) if (lines.buffers.is_none() || gives_way) && tile.epilogue_stages.count > least_stages => {
                tile.epilogue_stages.count -= 1
            }
            Err(_) if can_narrow => tile.wg_tiles = 1,
            Err(_) if (lines.tile.is_none() || gives_way) && tile.rows > SUBTILE => tile.rows -= SUBTILE,
            Err(sum) if lines.tile.is_none() && lines.stages.is_none() && lines.buffers.is_none() => refuse!(
                Plan,
                "the epilogue has too many tensors for shared memory, even with the smallest tile: {sum}; split it in two{}",
                limits.advice
            ),
            Err(sum) => {
                refuse!(Plan, "`tile {} x {}` does not fit in shared memory: {sum}", tile.rows, tile.wg_tiles * WG_COLS)
            }
        }
    };

    let Candidate { rows, wg_tiles, stages, .. } = tile;
    let heights = lines.heights.unwrap_or(Heights::Fitted);
    if heights == Heights::Fixed {
        pipeline.height_step = rows;
    }
    let mut halved = [1, 2].into_iter().map(|parts| limits.preferred_grain / parts);
    let preferred = halved.find(|&grain| rows > grain && rows % grain == 0);
    let usual_order = || Order { loops: vec![Loop::Group, Loop::Band, Loop::Col, Loop::Row], band: None };
    let scheduler = TileScheduler {
        max_rows: rows,
        grain: pipeline.height_step.max(grain).max(preferred.unwrap_or(0)),
        order: lines.order.clone().unwrap_or_else(usual_order),
        // Someone who writes an order means exactly that order.
        mix: lines.mix.unwrap_or(if lines.order.is_some() { Mix::Off } else { Mix::On }),
    };
    let (claim, unrolls_epilogue) = (lines.claim.unwrap_or(Claim::Dynamic), limits.unrolls_epilogue);
    let gemm = Gemm { mainloop, wg_tiles, pipeline, unrolls_epilogue, stages, claim, heights };
    Ok(Plan { key, epilogue, block, scheduler, gemm: Some(gemm) })
}

/// What the schedule says of the tile's width, if anything.
fn wg_tiles(lines: &ScheduleOptions) -> Result<Option<u32>> {
    let asked = lines.consumers.map(|consumers| if consumers == Consumers::Pingpong { 1 } else { 2 });
    match (lines.tile, lines.consumers) {
        (None, _) => Ok(asked),
        (Some(tile), Some(consumers)) if asked != Some(tile.cols / WG_COLS) => refuse!(
            Plan,
            "`tile {tile}` does not go with `consumers {consumers}`: pingpong tiles have 128 columns, and cooperative ones 256"
        ),
        (Some(tile), _) => Ok(Some(tile.cols / WG_COLS)),
    }
}

fn rows_of(tile: TileShape, grain: u32, limits: &Limits) -> Result<u32> {
    let rows = tile.rows / grain * grain;
    if rows == 0 {
        let reason = if grain == SUBTILE { "a sum over rows needs whole subtiles" } else { "a fragment is the least" };
        refuse!(Plan, "`tile {tile}` is too short: {reason}, which is {grain} rows");
    }
    if let Some(columns) = limits.tmem_columns {
        if rows > columns {
            refuse!(
                Plan,
                "`tile {tile}` does not fit in tensor memory: each row takes a column, and a consumer has {columns}"
            );
        }
    } else if rows + BASE_REGISTERS > MAX_REGISTERS {
        refuse!(
            Plan,
            "`tile {tile}` does not fit in registers: {rows} accumulators + {BASE_REGISTERS} others = {}, and a thread \
             has {MAX_REGISTERS}",
            rows + BASE_REGISTERS
        );
    }
    Ok(rows)
}

/// The lines of a schedule that give this tiling again.
pub fn lines(plan: &Plan, gemm: &Gemm) -> ScheduleOptions {
    ScheduleOptions {
        backend: Some(plan.key.backend.name()),
        tile: Some(TileShape { rows: plan.scheduler.max_rows, cols: gemm.wg_tiles * WG_COLS }),
        heights: Some(gemm.heights),
        consumers: Some(if gemm.wg_tiles == 1 { Consumers::Pingpong } else { Consumers::Cooperative })
            .filter(|_| !plan.epilogue.has_rows_on_m),
        stages: Some(gemm.stages),
        buffers: Some(plan.block.epilogue_stages.count.max(2)),
        order: Some(plan.scheduler.order.clone()),
        mix: Some(plan.scheduler.mix),
        claim: Some(gemm.claim),
        ..ScheduleOptions::default()
    }
}
