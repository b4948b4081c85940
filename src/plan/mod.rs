//! From a call to a plan: every number that a kernel is built from. It needs no GPU, and asks of the sizes only
//! whether the columns make whole blocks of a format, so that one kernel serves nearly all.

mod cost;
mod dock;
pub mod hoist;
mod memory;
mod narrow;
mod tiling;
mod tray;
mod variant;
mod walk;

pub use dock::{Dock, Stream};
pub use memory::TICKETS;
pub use tiling::{Registers, Ring};
pub use tray::Trays;
pub use variant::{Form, Variant};
pub use walk::{Shape, Tile, Walk};

use crate::call::Checked;
pub(crate) use crate::call::Side;
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::common::schedule::{Backend, ScheduleOptions};
use crate::ir::{Across, Along, Formula, Reduction};
use crate::{Arch, Call, Reduce, Result};

/// The rows of a register fragment, and the rows that share a slot.
pub const FRAGMENT_ROWS: u32 = 16;
pub const SUBTILE: u32 = 32;

/// The product's columns that one warpgroup holds.
pub const PANEL: u32 = 128;

/// The length of one stage of 16-bit operands, along the products.
pub const DEPTH: u32 = 64;

const KIB: u32 = 1024;

/// How one kernel is built: its tiles, its pipeline and its shared memory.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) variant: Variant,
    /// Lowered, with only the wanted outputs.
    pub(crate) formula: Formula,
    /// The inputs that are read where they lie, by index.
    pub(crate) vectors: Vec<usize>,
    pub(crate) totals: Vec<Total>,
    pub(crate) hoisted: hoist::Hoisted,
    pub(crate) dock: Dock,
    pub(crate) trays: Trays,
    pub(crate) walk: Walk,
    /// There is none without a GEMM.
    pub(crate) ring: Option<Ring>,
    pub(crate) shared_bytes: u32,
}

/// An output that is reduced over rows or columns.
#[derive(Clone, Copy, Debug)]
pub struct Total {
    /// Its index among the wanted outputs.
    pub output: usize,
    pub reduction: Reduction,
    pub onto: Onto,
    pub by_group: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Onto {
    /// `[row]`
    Row,
    /// `[col]` or `[group, col]`, and their pair forms.
    Col,
    /// `[group]`, or a single number.
    Whole,
}

impl Plan {
    /// Plans the GPU kernel of a call. Only the tensors' types and layouts matter, so their data may be `()`.
    pub fn new<D>(call: &Call<D>) -> Result<Self> {
        Self::of(call.epilogue.formula(), Variant::of(&Checked::new(call, Environment::read()?)?, call.options.arch)?)
    }

    pub(crate) fn of(formula: &Formula, variant: Variant) -> Result<Self> {
        let present: Vec<_> = (0..).zip(&variant.inputs).map(|(index, dtype)| index == 0 || dtype.is_some()).collect();
        let formula = formula.lower(&present, &variant.outputs.iter().map(Option::is_some).collect::<Vec<_>>());
        let reads = formula.reads();
        let vectors =
            (1..reads.len()).filter(|&index| reads[index] && !formula.inputs[index].axes.is_element()).collect();
        let totals = formula.outputs.iter().enumerate().filter_map(|(index, output)| {
            let onto = match (output.axes.along, output.axes.across) {
                (Along::Row, Across::None) => Onto::Row,
                (Along::Row, _) => return None,
                (_, Across::None) => Onto::Whole,
                _ => Onto::Col,
            };
            Some(Total {
                output: index,
                reduction: output.reduction?,
                onto,
                by_group: output.axes.along == Along::Group,
            })
        });
        let totals: Vec<_> = totals.collect();
        let hoisted = hoist::Hoisted::of(&formula);
        let streams = dock::streams(&formula, &variant, &reads);
        let trays = Trays::of(&formula, &variant);
        let tiling::Tiling { dock, walk, ring, shared_bytes } =
            tiling::choose(&formula, &variant, &totals, &hoisted, streams, &trays)?;
        Ok(Self { variant, formula, vectors, totals, hoisted, dock, trays, walk, ring, shared_bytes })
    }

    /// The kernel's CUDA C.
    pub fn emit(&self) -> String {
        crate::emit::kernel(self)
    }

    /// The target that the CUDA C is for.
    pub fn arch(&self) -> Arch {
        self.variant.arch
    }

    /// How the kernel ends its reductions, if it has any.
    pub fn reduce(&self) -> Option<Reduce> {
        self.variant.lines.reduce.filter(|_| !self.totals.is_empty())
    }

    /// Bytes of shared memory a block.
    pub fn shared_bytes(&self) -> u32 {
        self.shared_bytes
    }

    /// Threads a block.
    pub(crate) fn threads(&self) -> u32 {
        match (self.variant.backend, &self.ring) {
            (Backend::Hopper, Some(_)) if Registers::of(&self.variant).filler > 0 => 512,
            (Backend::Hopper, Some(_)) => 384,
            (Backend::Hopper, None) => 160,
            (Backend::Portable, ring) => 128 * ring.as_ref().map_or(1, |ring| ring.panels),
        }
    }

    /// The shared memory that comes before the trays.
    pub(crate) fn bytes_before_trays(&self) -> u32 {
        let warpgroups =
            self.ring.as_ref().map_or(1, |ring| if self.variant.backend == Backend::Hopper { 2 } else { ring.panels });
        self.shared_bytes - self.trays.bytes_for(warpgroups)
    }

    /// The columns of transposed weights that are loaded as one box. A box must not mix the halves of blocked pairs.
    pub(crate) fn atom(&self) -> u32 {
        let splits = self.variant.form == Form::Rows { transposed: true } && self.tile_cols() < PANEL;
        if splits && self.variant.interleave() == 32 { 32 } else { 64 }
    }

    /// The epilogue's columns in one panel.
    pub(crate) fn tile_cols(&self) -> u32 {
        PANEL / self.formula.inputs[0].axes.halves() as u32
    }
}

/// A GEMM's schedule as planned, and its tiles in the order in which they are handed out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Itinerary {
    /// Every line of the schedule, indented. Pasted into a `schedule` block, they give the same kernel.
    pub lines: String,
    /// The tiles.
    pub tiles: Vec<Tile>,
}

impl Itinerary {
    /// What a card with `sms` multiprocessors will do with a call whose groups end at `ends`.
    pub fn new<D>(call: &Call<D>, ends: &[usize], sms: u32) -> Result<Self> {
        let (plan, shape, lines) = schedule(call, sms)?;
        Ok(Self { lines: lines.to_string(), tiles: plan.walk.tiles(&shape, ends) })
    }
}

/// The lines of a call's [`Itinerary`], without its tiles.
pub fn planned_lines<D>(call: &Call<D>, sms: u32) -> Result<ScheduleOptions> {
    schedule(call, sms).map(|(.., lines)| lines)
}

fn schedule<D>(call: &Call<D>, sms: u32) -> Result<(Plan, Shape, ScheduleOptions)> {
    let (checked, plan) = (Checked::new(call, Environment::read()?)?, Plan::new(call)?);
    let Some(ring) = &plan.ring else { refuse!(Argument, "only a GEMM has a schedule") };
    let shape = Shape::new(&plan, &checked, sms)?;
    let ScheduleOptions { spare, reduce, .. } = checked.lines;
    let lines = ScheduleOptions {
        backend: Some(plan.variant.backend),
        cluster: Some(shape.cluster),
        spare: spare.or(Some(0)),
        reduce,
        ..tiling::lines(&plan.walk, ring, &plan.dock)
    };
    Ok((plan, shape, lines))
}
