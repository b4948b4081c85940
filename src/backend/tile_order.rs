//! What the planner made of a schedule, for `grouptile schedule` and the tuner.

use crate::call::Checked;
use crate::codegen::{KernelKey, Plan, Shape, Tile, tiling};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::common::schedule::ScheduleOptions;
use crate::{Call, Result, program};

/// A GEMM's schedule as planned, and its tiles in the order in which they are handed out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TileOrder {
    /// Every line of the schedule, indented. Pasted into a `schedule` block, they give the same kernel.
    pub lines: String,
    /// The tiles.
    pub tiles: Vec<Tile>,
}

impl TileOrder {
    /// What a card with `sms` multiprocessors will do with a call whose groups end at `ends`.
    pub fn new<D>(call: &Call<D>, ends: &[usize], sms: u32) -> Result<Self> {
        let (plan, shape, lines) = schedule(call, sms)?;
        Ok(Self { lines: lines.to_string(), tiles: plan.scheduler.tiles(&shape, ends) })
    }
}

/// The lines of a call's [`TileOrder`], without its tiles.
pub fn planned_lines<D>(call: &Call<D>, sms: u32) -> Result<ScheduleOptions> {
    schedule(call, sms).map(|(.., lines)| lines)
}

fn schedule<D>(call: &Call<D>, sms: u32) -> Result<(Plan, Shape, ScheduleOptions)> {
    let call = &program::stages(call)?[0];
    let checked = Checked::new(call, Environment::read()?)?;
    let plan = Plan::of(call.epilogue.formula(), KernelKey::of(&checked, call.options.arch)?)?;
    let Some(gemm) = &plan.gemm else { refuse!(Argument, "only a GEMM has a schedule") };
    let shape = Shape::new(&plan, &checked, sms)?;
    let ScheduleOptions { spare, reduce, .. } = checked.lines;
    let lines = ScheduleOptions {
        cluster: Some(shape.cluster),
        spare: spare.or(Some(0)),
        reduce,
        ..tiling::lines(&plan, gemm)
    };
    Ok((plan, shape, lines))
}
