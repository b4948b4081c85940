//! The `schedule` command: a block that can be pasted into the file, and its tiles as comments.

use std::fmt::Write;
use std::sync::Arc;

use crate::backend::planned_lines;
use crate::call::Checked;
use crate::cli::arguments::{Device, Schedule};
use crate::cli::io::console;
use crate::cli::job::{Extents, Job, Role};
use crate::cli::{device, memory};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::common::schedule::ScheduleOptions;
use crate::gpu::Gpu;
use crate::{Call, Result, Tensor, Tile, TileOrder, program};

/// Those of an H100 SXM or an H200.
const USUAL_SMS: u32 = 132;

/// What listing one tile takes, generously.
const TILE_BYTES: f64 = 256.0;

pub fn print(arguments: &Schedule) -> Result<()> {
    let Schedule { shared, sizes, widths, sms, trace } = arguments;
    let job = Job::new(shared)?;
    let ends: Vec<_> = sizes
        .iter()
        .scan(0, |end, size| {
            *end += size;
            Some(*end)
        })
        .collect();
    let extents = Extents { groups: sizes.len(), rows: sizes.iter().sum(), widths: *widths };
    let call = job.outline(extents)?;

    // No tile is smaller than 16 x 128, but for those at an edge.
    let (heights, width) = if job.is_wgrad() { (&vec![widths.n; sizes.len()], widths.k) } else { (sizes, widths.n) };
    let most_tiles = heights.iter().map(|rows| rows.div_ceil(16) as f64).sum::<f64>() * width.div_ceil(128) as f64;
    memory::reserve(most_tiles * TILE_BYTES, "listing the tiles of these --sizes, --n and --k")?;

    let gpu = match (trace, shared.device) {
        (true, Device::Cpu) => refuse!(Argument, "--trace runs the kernel, so it cannot go with `--device cpu`"),
        (true, _) => Some(device::open().or_else(|cause| refuse!(Unavailable, "--trace needs a GPU: {cause}"))?),
        (false, _) if sms.is_some() => None,
        (false, choice) => device::choose(choice, None)?.gpu(),
    };
    let sms = sms.or(gpu.as_ref().map(|gpu| gpu.sms())).unwrap_or(USUAL_SMS);
    let TileOrder { lines, mut tiles } = TileOrder::new(&call, &ends, sms)?;
    if let Some(gpu) = gpu.as_ref().filter(|_| *trace) {
        if sms != gpu.sms() {
            let count = gpu.sms();
            refuse!(
                Argument,
                "--trace uses all {count} SMs of this card, not `--sms {sms}`; `spare N` leaves some free"
            );
        }
        memory::reserve(memory::of_call(&call)?, "tracing these --sizes, --n and --k")?;
        tiles = gpu.tile_order(&job.typical(extents, |role, dtype, shape| match role {
            Role::Offs => Tensor::offsets(sizes),
            _ => Tensor::zeros(dtype, shape),
        })?)?;
    }

    let mut text = format!("schedule {} {{\n{lines}}}\n\n", job.title());
    let stages = program::stages(&call)?;
    if let Some(gpu) = gpu.filter(|gpu| gpu.arch() == call.options.arch) {
        text += &note_on_tuning(&gpu, &stages[0], &lines)?;
    }
    if stages.len() > 1 {
        let listed: String = stages.iter().map(|stage| format!("# {}\n", stage.epilogue.signature())).collect();
        let _ =
            writeln!(text, "# {} stages, of which the first has the GEMM and this schedule:\n{listed}", stages.len());
    }
    let _ = writeln!(
        text,
        "# {} for {sms} SMs, in the order in which they are handed out:",
        console::counted(tiles.len(), "tile")
    );
    let digits = tiles.len().saturating_sub(1).to_string().len();
    for (index, Tile { group, rows, cols }) in tiles.iter().enumerate() {
        let _ = writeln!(text, "# {index:>digits$} group {group} rows {rows:?} cols {cols:?}");
    }
    console::print(&text)
}

/// Says how a launch on this card departs from the `planned` lines, if it does.
fn note_on_tuning(gpu: &Gpu, call: &Call<()>, planned: &str) -> Result<String> {
    let mut checked = Checked::new(call, Environment::read()?)?;
    gpu.winners.complete(&mut checked)?;
    let mut tuned = call.clone();
    tuned.options.schedule = Some(Arc::new(checked.lines.into()));
    let changes = planned_lines(&tuned, gpu.sms())?.changes_from(&ScheduleOptions::parse(planned)?);
    Ok(if changes.is_empty() { changes } else { format!("# On this card, tuning has changed that to: {changes}\n\n") })
}
