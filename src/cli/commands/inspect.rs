//! The commands that print one stage of the pipeline: `check`, `grad`, `emit` and `compile`.

use std::path::Path;

use super::snapshot;
use crate::cli::arguments::{Shared, Source, Widths};
use crate::cli::io::{console, files};
use crate::cli::job::{self, Extents, Job};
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

pub fn emit(shared: &Shared, recorded: Option<&Path>) -> Result<()> {
    let cuda = plan(shared)?.emit();
    recorded.map_or_else(|| console::print(&cuda), |path| snapshot::check(path, &cuda))
}

pub fn compile(shared: &Shared, output: Option<&Path>) -> Result<()> {
    let plan = plan(shared)?;
    if let Some(output) = output {
        files::check_destination(output, &[&shared.source.file])?;
    }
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
    console::print(&rows.map(|(label, value)| format!("{label:<11}{value}\n")).concat())
}

fn plan(shared: &Shared) -> Result<Plan> {
    let widths = Widths { k: 64, n: job::any_width(shared.pairs) };
    Plan::new(&Job::new(shared)?.outline(Extents { groups: 1, rows: 64, widths })?)
}
