//! The commands that print one stage of the pipeline: `check`, `grad`, `emit` and `compile`.

use std::path::Path;

use super::snapshot;
use crate::cli::arguments::{Shared, Source, Widths};
use crate::cli::io::{console, files};
use crate::cli::job::{self, Extents, Job};
use crate::common::error::refuse;
use crate::jit::{self, Origin, Resources};
use crate::{Epilogue, Plan, Result};

pub fn check(source: &Source) -> Result<()> {
    let epilogues = if source.epilogue.is_some() { vec![job::pick(source)?] } else { job::load(source)? };
    console::print(&epilogues.iter().map(Epilogue::signature).collect::<Vec<_>>().join("\n"))
}

pub fn grad(source: &Source) -> Result<()> {
    // Without the `schedule` blocks: alone the backward is an `fc1`, and those lines were written for the forward.
    console::print(&job::pick(source)?.grad()?.formula().to_string())
}

pub fn emit(shared: &Shared, stage: Option<usize>, recorded: Option<&Path>) -> Result<()> {
    let cuda = match &plans(shared, stage)?[..] {
        [only] => only.emit(),
        all => {
            let titled =
                |(plan, number): (&Plan, _)| format!("// ==== Stage {number} of {} ====\n\n{}", all.len(), plan.emit());
            all.iter().zip(1..).map(titled).collect::<Vec<_>>().join("\n")
        }
    };
    recorded.map_or_else(|| console::print(&cuda), |path| snapshot::check(path, &cuda))
}

pub fn compile(shared: &Shared, stage: Option<usize>, output: Option<&Path>) -> Result<()> {
    let plans = plans(shared, stage)?;
    if let Some(output) = output {
        if plans.len() > 1 {
            refuse!(Argument, "this kernel has {} stages, and --output holds one; choose it with --stage", plans.len());
        }
        files::check_destination(output, &[&shared.source.file])?;
    }
    let reports = plans.iter().map(|plan| compile_one(plan, output));
    console::print(&reports.collect::<Result<Vec<_>>>()?.join("\n"))
}

fn compile_one(plan: &Plan, output: Option<&Path>) -> Result<String> {
    let compiled = jit::compile(&plan.emit(), plan.arch())?;
    if let Some(output) = output {
        files::write(output, &compiled.cubin)?;
    }
    let Resources { registers, stack_bytes, spill_bytes, .. } = compiled.resources;
    let rows = [
        ("kernel", format!("{} for {}", compiled.name(), plan.arch())),
        ("key", compiled.key.to_string()),
        ("cache", if compiled.origin == Origin::Compiled { "miss" } else { "hit" }.to_owned()),
        ("registers", registers.to_string()),
        ("spills", format!("{spill_bytes} bytes")),
        ("stack", format!("{stack_bytes} bytes")),
        ("shared", format!("{} bytes", plan.shared_bytes())),
    ];
    Ok(rows.map(|(label, value)| format!("{label:<11}{value}\n")).concat())
}

/// The chosen stage, or all.
fn plans(shared: &Shared, stage: Option<usize>) -> Result<Vec<Plan>> {
    let widths = Widths { k: 64, n: job::any_width(shared.pairs) };
    let mut plans = Plan::stages(&Job::new(shared)?.outline(Extents { groups: 1, rows: 64, widths })?)?;
    match stage {
        None => Ok(plans),
        Some(number) if (1..=plans.len()).contains(&number) => Ok(vec![plans.remove(number - 1)]),
        Some(number) => {
            refuse!(Argument, "--stage is {number}, but this kernel has {}", console::counted(plans.len(), "stage"))
        }
    }
}
