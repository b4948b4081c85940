//! The child process: it opens the GPU, and runs cases until one fails.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use rayon::prelude::*;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::cases::{Case, Test};
use super::child::Message;
use super::{gemms, layers};
use crate::cli::device;
use crate::cli::io::console;
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::common::schedule::ScheduleOptions;
use crate::gpu::Gpu;
use crate::jit::{self, Nvrtc};
use crate::lower::Target;
use crate::{Result, Schedule, backend};

/// The multiprocessors of the repeats that must give the first run's bits. With few, each block takes many tiles.
const REPEATS: [u32; 3] = [u32::MAX, 6, 2];

pub fn run(cases: &[&Case]) -> Result<()> {
    // A kernel that hangs would otherwise outlive a self-test that is killed. Some sandboxes refuse this.
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    let all = || {
        let gpu = device::open().or_else(|cause| refuse!(Unavailable, "it needs a GPU: {cause}"))?;
        Message::Passed.send(&machine(&gpu)?)?;
        cases.iter().try_for_each(|case| {
            Message::Passed.send(&match case.test {
                Test::Compile => compile(&gpu, cases),
                Test::Gemm(line, widths) => gemms::check(&gpu, line, widths, &repeats(&gpu)),
                Test::Layers(problems) => layers::check(&gpu, &problems()?, &repeats(&gpu)),
                Test::Timed(line, extents) => gemms::time(&gpu, line, extents),
            }?)
        })
    };
    all().or_else(|error| Message::Failed.send(&error.to_string()))
}

fn machine(gpu: &Gpu) -> Result<String> {
    let (nvrtc, backend) = (Nvrtc::get()?, backend::select(gpu.arch(), Environment::read()?.backend)?);
    nvrtc.check_target(gpu.arch())?;
    let dotted = |(major, minor)| format!("{major}.{minor}");
    let findings = [
        ("grouptile", env!("CARGO_PKG_VERSION").to_owned()),
        ("GPU", format!("{}, {}, {} SMs", gpu.name(), gpu.arch(), gpu.sms())),
        ("driver", format!("for CUDA {}", dotted(gpu.driver_version()))),
        ("NVRTC", dotted(nvrtc.version())),
        ("back end", backend.name().to_string()),
    ];
    Ok(findings.map(|(label, finding)| format!("{label:<11}{finding}")).join("\n"))
}

/// Each repeat's schedule, and the multiprocessors that it leaves.
fn repeats(gpu: &Gpu) -> [(Schedule, u32); 3] {
    REPEATS
        .map(|sms| sms.min(gpu.sms()))
        .map(|sms| (ScheduleOptions { spare: Some(gpu.sms() - sms), ..ScheduleOptions::default() }.into(), sms))
}

/// Compiles the cases' kernels side by side, which is much quicker than as each case meets them.
fn compile(gpu: &Arc<Gpu>, cases: &[&Case]) -> Result<String> {
    let target = Target { arch: gpu.arch(), sms: gpu.sms(), environment: Environment::read()?, tuning: None };
    let (began, mut texts) = (Instant::now(), HashSet::new());
    for case in cases {
        texts.extend(case.kernels(&target)?.iter().map(|kernel| &kernel.cuda));
        Message::Progress.send("")?;
    }
    let texts = Vec::from_iter(texts);
    let compile = |cuda: &&String| jit::compile(cuda, target.arch).and_then(|_| Message::Progress.send(""));
    texts.par_iter().with_max_len(1).try_for_each(compile)?;
    Ok(format!("{} in {:.0} s", console::counted(texts.len(), "kernel"), began.elapsed().as_secs_f64()))
}
