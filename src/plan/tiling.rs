//! Completes a schedule, and checks it against Hopper's registers and shared memory.

use super::hoist::Hoisted;
use super::{Dock, FRAGMENT_ROWS, Form, Onto, PANEL, SUBTILE, Stream, Total, Variant, Walk};
use crate::Result;
use crate::error::refuse;
use crate::ir::Formula;
use crate::schedule::{Claim, Consumers, Heights, Lines, Loop, Mix, Order, Stages, TileShape};

const KIB: u32 = 1024;
const SHARED_LIMIT: u32 = 227 * KIB;

/// What a consumer needs beside its accumulators, whatever the epilogue.
const BASE_REGISTERS: u32 = 24;

/// An epilogue of more instructions a fragment than this is not unrolled: it would take too long to compile.
const UNROLL_LIMIT: u32 = 192;

/// Taller tiles than this are no faster.
const TALLEST: u32 = 192;

/// The ring of stages, and the roles round it.
#[derive(Clone, Debug)]
pub struct Ring {
    pub cluster: u32,
    /// Of 128 columns, in a block's tile: 1 if the consumers take turns, and 2 if they cooperate.
    pub panels: u32,
    /// Tile heights are its multiples.
    pub step: u32,
    pub stages: Stages,
    pub bytes: u32,
    pub claim: Claim,
    pub heights: Heights,
}

impl Ring {
    pub const TICKETS: u32 = 16;
    pub const CONSUMER_REGISTERS: u32 = 232;
    pub const HELPER_REGISTERS: u32 = 40;
    pub const THREADS: u32 = 384;
    const MOST_STAGES: u32 = 8;

    /// The tickets and the ring's barriers.
    const BOOKKEEPING: u32 = Self::TICKETS * (32 + 8) + Self::MOST_STAGES * 16 + 8;

    /// The most stages in flight.
    pub fn most_stages(&self) -> u32 {
        if let Stages::Exactly(count) = self.stages { count } else { Self::MOST_STAGES }
    }
}

pub struct Tiling {
    pub dock: Dock,
    pub walk: Walk,
    pub ring: Option<Ring>,
    pub shared_bytes: u32,
}

/// What the epilogue asks of a tile.
struct Needs<'a> {
    hoisted: &'a Hoisted,
    units: u32,
    /// Tiles must start at multiples of this.
    grain: u32,
}

pub fn choose(
    formula: &Formula,
    variant: &Variant,
    totals: &[Total],
    hoisted: &Hoisted,
    streams: Vec<Stream>,
) -> Result<Tiling> {
    let units = 2 / formula.inputs[0].axes.halves() as u32;
    let grain = if totals.iter().any(|total| total.onto != Onto::Row) { SUBTILE } else { FRAGMENT_ROWS };
    let needs = Needs { hoisted, units, grain };

    // Registers that stay taken through a fragment, and those of the elements in flight.
    let partials = totals.iter().map(|total| match total.onto {
        Onto::Row => 4,
        Onto::Col => 2 * units * formula.outputs[total.output].values.len() as u32,
        Onto::Whole => 1,
    });
    let staged = streams.iter().map(|stream| stream.bytes() / 512);
    let tables = hoisted.by_tile.len() + 2 * hoisted.by_col.len() + 4 * hoisted.by_row.len();
    let registers = partials.chain(staged).sum::<u32>() + tables as u32 + hoisted.element_width;
    let is_light = totals.is_empty() && 8 * units * hoisted.element_cost <= UNROLL_LIMIT && registers <= 28;

    let mut dock = Dock { streams, buffers: 0, parcel: units, unrolled: is_light && variant.form != Form::Stored };
    if dock.buffer_bytes() > 8 * KIB {
        dock.parcel = 1;
    }
    if variant.form == Form::Stored {
        return stored(&needs, dock);
    }
    // Fetched inputs must be asked for well ahead; outputs alone leave the room to the ring.
    dock.buffers = variant.lines.buffers.unwrap_or(if dock.fetched_bytes() > 0 { 3 } else { 2 });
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
fn stored(needs: &Needs, mut dock: Dock) -> Result<Tiling> {
    let rows = 64;
    dock.buffers = (48 * KIB / dock.buffer_bytes()).clamp(2, rows / FRAGMENT_ROWS * needs.units / dock.parcel);
    let (staging, tables) = (dock.bytes(), needs.hoisted.bytes(rows, needs.units * 64));
    if staging + tables > SHARED_LIMIT {
        refuse!(
            Plan,
            "the epilogue has too many tensors for shared memory: {staging} bytes of buffers + {tables} of hoisted \
             values is more than {SHARED_LIMIT}; split it in two"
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
    let (lines, is_wgrad) = (&variant.lines, variant.form == Form::Wgrad);
    let panels = panels(lines)?;
    let mut rows = match lines.tile {
        // A taller tile would spill this epilogue's registers.
        Some(tile) => rows_of(tile, needs.grain)?.min(tallest),
        None => tallest,
    };
    // A stage is freed only once the next is in use, and one may be lost where the ring wraps round.
    let stages = lines.stages.unwrap_or(Stages::Auto);
    let least_stages = if let Stages::Exactly(count) = stages { count.max(3) } else { 3 };
    let ring_bytes = loop {
        // A weight gradient loads its rows in blocks of 64.
        if is_wgrad && rows > 64 {
            rows -= rows % 64;
        }
        let stage = 128 * (panels * PANEL + if is_wgrad { rows.max(64) } else { rows });
        let (staging, tables) = (2 * dock.bytes(), 2 * needs.hoisted.bytes(rows, needs.units * 64) + Ring::BOOKKEEPING);
        let ring_bytes = SHARED_LIMIT.saturating_sub(staging + tables) / KIB * KIB;
        if ring_bytes >= least_stages * stage {
            break ring_bytes;
        } else if lines.buffers.is_none() && dock.buffers > 2 {
            dock.buffers -= 1;
        } else if lines.tile.is_none() && rows > SUBTILE {
            rows -= SUBTILE;
        } else {
            refuse!(
                Plan,
                "`tile {rows} x {}` does not fit in shared memory: {least_stages} stages x {stage} bytes + {staging} of \
                 buffers + {tables} of tables = {}, and a block has {SHARED_LIMIT}",
                panels * PANEL,
                least_stages * stage + staging + tables
            );
        }
    };

    let heights = lines.heights.unwrap_or(Heights::Fitted);
    let step = match heights {
        Heights::Fixed => rows,
        Heights::Fitted if is_wgrad => rows.min(64),
        Heights::Fitted => FRAGMENT_ROWS,
    };
    let ring = Ring {
        cluster: lines.cluster.unwrap_or(2),
        panels,
        step,
        stages,
        bytes: ring_bytes,
        claim: lines.claim.unwrap_or(Claim::Dynamic),
        heights,
    };
    let walk = Walk {
        max_rows: rows,
        grain: step.max(needs.grain),
        order: lines
            .order
            .clone()
            .unwrap_or(Order { loops: vec![Loop::Group, Loop::Band, Loop::Col, Loop::Row], band: None }),
        // Someone who writes an order means that order.
        mix: lines.mix.unwrap_or(if lines.order.is_some() { Mix::Off } else { Mix::On }),
    };
    Ok(Tiling { dock, walk, ring: Some(ring), shared_bytes: SHARED_LIMIT })
}

fn panels(lines: &Lines) -> Result<u32> {
    let asked = lines.consumers.map(|consumers| if consumers == Consumers::Pingpong { 1 } else { 2 });
    match (lines.tile, lines.consumers) {
        (None, _) => Ok(asked.unwrap_or(1)),
        (Some(tile), _) if tile.cols != PANEL && tile.cols != 2 * PANEL => refuse!(
            Plan,
            "`tile {tile}` cannot be built: a consumer holds {PANEL} columns and a block has two, so a tile has 128 \
             (pingpong) or 256 (cooperative)"
        ),
        (Some(tile), Some(consumers)) if asked != Some(tile.cols / PANEL) => refuse!(
            Plan,
            "`tile {tile}` does not go with `consumers {consumers}`: pingpong tiles have 128 columns, and cooperative ones 256"
        ),
        (Some(tile), _) => Ok(tile.cols / PANEL),
    }
}

fn rows_of(tile: TileShape, grain: u32) -> Result<u32> {
    let (rows, limit) = (tile.rows / grain * grain, Ring::CONSUMER_REGISTERS);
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
pub fn lines(walk: &Walk, ring: &Ring, dock: &Dock) -> Lines {
    Lines {
        tile: Some(TileShape { rows: walk.max_rows, cols: ring.panels * PANEL }),
        heights: Some(ring.heights),
        consumers: Some(if ring.panels == 1 { Consumers::Pingpong } else { Consumers::Cooperative }),
        cluster: Some(ring.cluster),
        stages: Some(ring.stages),
        buffers: Some(dock.buffers),
        order: Some(walk.order.clone()),
        mix: Some(walk.mix),
        claim: Some(ring.claim),
        ..Lines::default()
    }
}
