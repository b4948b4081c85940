//! Completes a schedule, and checks it against the card's registers and shared memory.

use super::hoist::Hoisted;
use super::memory::{Demand, Memory};
use super::{Arch, Dock, FRAGMENT_ROWS, Form, KIB, Onto, PANEL, SUBTILE, Side, Stream, Total, Trays, Variant, Walk};
use crate::Result;
use crate::common::error::refuse;
use crate::common::schedule::{
    Backend, Claim, Consumers, Heights, Loop, Mix, Order, ScheduleOptions, Stages, TileShape,
};
use crate::ir::Formula;

/// What a consumer needs beside its accumulators, whatever the epilogue.
const BASE_REGISTERS: u32 = 24;

/// The most instructions a fragment of a light epilogue, which gets the tallest tile.
const LIGHT_COST: u32 = 192;

/// Hopper hides an epilogue behind the next product, so unrolling is worth its time to compile only where the loop
/// itself would be most of the work.
const TRIVIAL_COST: u32 = 40;

/// Taller tiles than this are no faster.
const TALLEST: u32 = 192;

/// The ring of stages, and the roles round it.
#[derive(Clone, Debug)]
pub struct Ring {
    /// Of 128 columns, in a block's tile: 1 if the consumers take turns, and 2 if they cooperate.
    pub panels: u32,
    /// Tile heights are its multiples.
    pub step: u32,
    pub stages: Stages,
    pub memory: Memory,
    pub claim: Claim,
    pub heights: Heights,
}

/// What a thread of each of Hopper's warpgroups takes, with `setmaxnreg`.
pub struct Registers {
    pub consumer: u32,
    pub helper: u32,
    /// Of the fourth, which gathers or widens an operand.
    pub filler: u32,
}

impl Registers {
    /// Three warpgroups are launched with 168 each, and four with 128.
    const USUAL: Self = Self { consumer: 232, helper: 40, filler: 0 };
    const GATHERING: Self = Self { consumer: 224, helper: 40, filler: 24 };
    const WIDENING: Self = Self { consumer: 200, helper: 40, filler: 72 };
    /// A weight gradient has the most codes to widen, and the least epilogue.
    const WIDENING_MORE: Self = Self { consumer: 192, helper: 40, filler: 88 };

    pub fn of(variant: &Variant) -> Self {
        match variant.gathers {
            Some(_) => Self::GATHERING,
            None if variant.widens() && variant.form == Form::Wgrad => Self::WIDENING_MORE,
            None if variant.widens() => Self::WIDENING,
            None => Self::USUAL,
        }
    }
}

pub struct Tiling {
    pub dock: Dock,
    pub walk: Walk,
    pub ring: Option<Ring>,
    pub shared_bytes: u32,
}

/// What the epilogue asks of a tile.
pub struct Needs<'a> {
    pub hoisted: &'a Hoisted,
    pub trays: &'a Trays,
    pub units: u32,
    /// Tiles must start at multiples of this.
    grain: u32,
}

pub fn choose(
    formula: &Formula,
    variant: &Variant,
    totals: &[Total],
    hoisted: &Hoisted,
    streams: Vec<Stream>,
    trays: &Trays,
) -> Result<Tiling> {
    let units = 2 / formula.inputs[0].axes.halves() as u32;
    let grain = if totals.iter().any(|total| total.onto != Onto::Row) { SUBTILE } else { FRAGMENT_ROWS };
    let needs = Needs { hoisted, trays, units, grain };

    // Registers that stay taken through a fragment, and those of the elements in flight.
    let partials = totals.iter().map(|total| match total.onto {
        Onto::Row => 4,
        Onto::Col => 2 * units * formula.outputs[total.output].values.len() as u32,
        Onto::Whole => 1,
    });
    let staged = streams.iter().map(|stream| stream.bytes() / 512);
    let staged = staged.chain(trays.trays.iter().map(|tray| 16 + 8 * units * tray.halves));
    let tables = hoisted.by_tile.len() + 2 * hoisted.by_col.len() + 4 * hoisted.by_row.len();
    let temporaries = hoisted.element_width + (hoisted.element_cost / 16).min(16);
    let registers = partials.chain(staged).sum::<u32>() + tables as u32 + temporaries;
    let (cost, is_hopper) = (8 * units * hoisted.element_cost, variant.backend == Backend::Hopper);
    let is_light = totals.is_empty() && trays.bytes == 0 && cost <= LIGHT_COST && registers <= 28;
    let unrolled =
        is_light && variant.form != Form::Stored && !variant.is_upright() && (!is_hopper || cost <= TRIVIAL_COST);

    let mut dock = Dock { streams, buffers: 0, parcel: units, unrolled };
    if dock.buffer_bytes() > 8 * KIB {
        dock.parcel = 1;
    }
    if variant.form == Form::Stored {
        return stored(variant.arch.shared_bytes(1), &needs, dock);
    }
    // Fetched inputs must be asked for well ahead; outputs alone leave the room to the ring.
    dock.buffers = variant.lines.buffers.unwrap_or(if dock.fetched_bytes() > 0 { 3 } else { 2 });
    // A short group's gradient waits for its stores, and larger parcels take fewer handovers. Five stages still fit.
    if is_hopper && variant.form == Form::Wgrad && dock.bytes() < 9 * KIB {
        dock.parcel = 3;
    }
    // Nothing hides an epilogue in FP8, so it gets a third buffer if four stages still fit.
    if variant.is_in_fp8()
        && trays.bytes == 0
        && 3 * dock.buffer_bytes() <= if variant.is_upright() { 14 } else { 20 } * KIB
    {
        dock.buffers = variant.lines.buffers.unwrap_or(3);
    }
    let tallest = match registers {
        _ if is_light => TALLEST,
        0..=48 => 160,
        49..=80 => 128,
        81..=112 => 96,
        _ => 64,
    };
    gemm(variant, &needs, dock, tallest)
}

/// Small blocks, of which several share a multiprocessor and hide each other's waits.
fn stored(limit: u32, needs: &Needs, mut dock: Dock) -> Result<Tiling> {
    let rows = 64;
    dock.buffers = (48 * KIB / dock.buffer_bytes()).clamp(2, rows / FRAGMENT_ROWS * needs.units / dock.parcel);
    let (staging, tables) = (dock.bytes(), needs.hoisted.bytes(rows, needs.units * 64));
    let staging = needs.trays.after(staging + tables, 1) - tables;
    if staging + tables > limit {
        refuse!(
            Plan,
            "the epilogue has too many tensors for shared memory: {staging} bytes of buffers + {tables} of hoisted \
             values is more than {limit}; split it in two"
        );
    }
    let order = Order { loops: vec![Loop::Group, Loop::Row, Loop::Col], band: None };
    Ok(Tiling {
        dock,
        walk: Walk { max_rows: rows, grain: rows, order, mix: Mix::Off },
        ring: None,
        shared_bytes: staging + tables,
    })
}

fn gemm(variant: &Variant, needs: &Needs, mut dock: Dock, tallest: u32) -> Result<Tiling> {
    let (lines, is_hopper) = (&variant.lines, variant.backend == Backend::Hopper);
    let (is_wgrad, is_fp8) = (variant.has_transposed_rows(), variant.is_in_fp8());
    // The portable back end widens one stage while it multiplies another.
    let stages = if variant.widens() && !is_hopper { Stages::Exactly(2) } else { lines.stages.unwrap_or(Stages::Auto) };
    // So that any schedule goes with any format, a format that works at only one width has its way.
    let panels_asked = panels(lines)?;
    let asked = match panels_asked {
        _ if needs.trays.team == 2 || variant.is_upright() => Some(2),
        _ if variant.widens_one_panel() => Some(1),
        asked => asked,
    };
    // For the same reason its lines give way where they no longer fit.
    let yields = variant.is_narrow() || asked != panels_asked;
    // Without room for two blocks on a multiprocessor, one block takes two panels.
    let is_cramped = variant.arch.is_cramped();
    // Gathered rows cross between a cluster's blocks too slowly for one panel, so by default they serve two.
    let serves_two = asked.is_none() && variant.gathers == Some(Side::B);
    // In FP8, one consumer alone leaves the tensor cores idle while it promotes, as it does while it unpacks.
    let mut panels = asked.unwrap_or(if is_cramped || serves_two || is_fp8 || variant.unpacks() { 2 } else { 1 });
    // A taller tile would spill this epilogue's registers.
    let tallest = match (is_hopper, variant.arch) {
        _ if variant.is_narrow() => variant.tallest_narrow(tallest) / needs.grain * needs.grain,
        (true, _) => tallest,
        // At this height two blocks have room for only two stages each, so it is not for those who name their stages.
        (false, Arch::Sm90) if tallest == TALLEST && stages == Stages::Auto => TALLEST,
        // The portable mainloop holds its operands in registers too, and ptxas needs more for them on the other cards.
        (false, Arch::Sm90) => (tallest - SUBTILE).max(64),
        (false, _) if tallest == TALLEST => 128,
        (false, _) => (tallest - 2 * SUBTILE).max(64),
    };
    let mut rows = lines.tile.map_or(Ok(tallest), |tile| rows_of(tile, needs.grain))?.min(tallest);
    let memory = loop {
        // The copy engine loads a weight gradient's rows in blocks of 64.
        if is_hopper && is_wgrad && rows > 64 {
            rows -= rows % 64;
        }
        let demand = Demand { needs, dock: &dock, rows, panels, variant, stages };
        match demand.fit() {
            // A fourth stage is worth more than a taller tile.
            Ok(memory) if serves_two && panels > 1 && rows > 128 && memory.ring_bytes < 4 * demand.stage() => {
                rows -= needs.grain
            }
            Ok(memory) => break memory,
            Err(_) if (lines.buffers.is_none() || yields) && dock.buffers > 2 => dock.buffers -= 1,
            Err(_) if asked.is_none() && panels > 1 => panels = 1,
            Err(_) if (lines.tile.is_none() || yields) && rows > SUBTILE => rows -= SUBTILE,
            Err(sum) if lines.tile.is_none() && lines.stages.is_none() && lines.buffers.is_none() => refuse!(
                Plan,
                "the epilogue has too many tensors for shared memory, even with the smallest tile: {sum}; split it in two{}",
                if is_hopper { ", or try the schedule line `backend portable`, which needs less" } else { "" }
            ),
            Err(sum) => refuse!(Plan, "`tile {rows} x {}` does not fit in shared memory: {sum}", panels * PANEL),
        }
    };

    let heights = lines.heights.unwrap_or(Heights::Fitted);
    let step = match heights {
        Heights::Fixed => rows,
        Heights::Fitted if is_hopper && is_wgrad => rows.min(64),
        Heights::Fitted if !is_hopper && rows % SUBTILE == 0 => SUBTILE,
        Heights::Fitted => FRAGMENT_ROWS,
    };
    let ring = Ring { panels, step, stages, memory, claim: lines.claim.unwrap_or(Claim::Dynamic), heights };
    let walk = Walk {
        max_rows: rows,
        // An upright tile takes as long as its 64s of rows.
        grain: if variant.is_upright() && rows == 128 { step.max(64) } else { step.max(needs.grain) },
        order: lines
            .order
            .clone()
            .unwrap_or(Order { loops: vec![Loop::Group, Loop::Band, Loop::Col, Loop::Row], band: None }),
        // Someone who writes an order means that order.
        mix: lines.mix.unwrap_or(if lines.order.is_some() { Mix::Off } else { Mix::On }),
    };
    Ok(Tiling { dock, walk, ring: Some(ring), shared_bytes: memory.shared_bytes })
}

/// What the schedule says of the tile's width, if anything.
fn panels(lines: &ScheduleOptions) -> Result<Option<u32>> {
    let asked = lines.consumers.map(|consumers| if consumers == Consumers::Pingpong { 1 } else { 2 });
    match (lines.tile, lines.consumers) {
        (None, _) => Ok(asked),
        (Some(tile), Some(consumers)) if asked != Some(tile.cols / PANEL) => refuse!(
            Plan,
            "`tile {tile}` does not go with `consumers {consumers}`: pingpong tiles have 128 columns, and cooperative ones 256"
        ),
        (Some(tile), _) => Ok(Some(tile.cols / PANEL)),
    }
}

fn rows_of(tile: TileShape, grain: u32) -> Result<u32> {
    let (rows, limit) = (tile.rows / grain * grain, Registers::USUAL.consumer);
    if rows == 0 {
        let reason = if grain == SUBTILE { "a sum over rows needs whole subtiles" } else { "a fragment is the least" };
        refuse!(Plan, "`tile {tile}` is too short: {reason}, which is {grain} rows");
    }
    if rows + BASE_REGISTERS > limit {
        refuse!(
            Plan,
            "`tile {tile}` does not fit in registers: {rows} accumulators + {BASE_REGISTERS} others = {}, and a thread \
             has {limit}",
            rows + BASE_REGISTERS
        );
    }
    Ok(rows)
}

/// The lines that give this tiling again.
pub fn lines(walk: &Walk, ring: &Ring, dock: &Dock) -> ScheduleOptions {
    ScheduleOptions {
        tile: Some(TileShape { rows: walk.max_rows, cols: ring.panels * PANEL }),
        heights: Some(ring.heights),
        consumers: Some(if ring.panels == 1 { Consumers::Pingpong } else { Consumers::Cooperative }),
        stages: Some(ring.stages),
        buffers: Some(dock.buffers),
        order: Some(walk.order.clone()),
        mix: Some(walk.mix),
        claim: Some(ring.claim),
        ..ScheduleOptions::default()
    }
}
