//! The `doctor` command. What is missing is a finding, not a failure.

use super::cache;
use crate::cli::device;
use crate::cli::io::console;
use crate::common::determinism;
use crate::common::environment::Environment;
use crate::jit::{Cache, Nvrtc};
use crate::{Reduce, Result, backend};

pub fn report() -> Result<()> {
    let (gpu, nvrtc) = (device::open(), Nvrtc::get());
    let nvrtc = nvrtc.and_then(|nvrtc| gpu.iter().try_for_each(|gpu| nvrtc.check_target(gpu.arch())).map(|()| nvrtc));
    let backend = gpu.as_ref().ok().map(|gpu| Ok(backend::select(gpu.arch(), Environment::read()?.backend)?.name()));
    let verdict = match (&gpu, &nvrtc) {
        (Ok(_), Ok(_)) if matches!(backend, Some(Err(_))) => {
            "Nothing runs on the GPU until the environment is corrected."
        }
        (Ok(_), Ok(_)) => "Kernels compile here, and run on the GPU.",
        (Ok(_), Err(_)) => "Without NVRTC nothing runs on the GPU; `run --device cpu` works.",
        (Err(_), Ok(_)) => "Kernels compile here, but `run` has only the CPU.",
        (Err(_), Err(_)) => "Kernels cannot be compiled here, and `run` has only the CPU.",
    };
    let nvrtc = nvrtc.map(|nvrtc| {
        let (major, minor) = nvrtc.version();
        format!("{major}.{minor}, {}", nvrtc.path().display())
    });
    // Asking for atomics shows whether the environment overrules that.
    let reduce =
        Environment::read().map(|environment| match determinism::choose(Some(false), None, false, environment) {
            Reduce::Slots => "always slots, as the environment demands".to_owned(),
            Reduce::Atomic => "slots, unless a schedule or a call asks for atomics".to_owned(),
        });
    let findings = [
        ("grouptile", Ok(env!("CARGO_PKG_VERSION").to_owned())),
        ("GPU", gpu.map(|gpu| format!("{}, {} SMs", gpu.name(), gpu.sms()))),
        ("NVRTC", nvrtc),
        ("cache", cache::summary(&Cache::from_env())),
        ("reduce", reduce),
    ];
    let backend = backend.map(|name| ("back end", name.map(|name| name.to_string())));
    let lines = findings.into_iter().chain(backend).map(|(label, finding)| {
        let text = finding.unwrap_or_else(|error| format!("unusable: {error}"));
        format!("{label:<11}{}\n", text.replace('\n', &format!("\n{:11}", "")))
    });
    console::print(&format!("{}\n{verdict}", lines.collect::<String>()))
}
