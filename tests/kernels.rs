//! The emitted CUDA: its text, what NVRTC makes of it, and the instructions in the result. It needs no GPU.

mod support;

use std::path::PathBuf;
use std::process::Command;

use grouptile::jit::{Cache, Compiled};
use grouptile::{Call, DType, Epilogue, Plan, Tensor};
use rayon::prelude::*;
use support::printed;

fn dact(reduce: &str) -> String {
    printed(&["emit", "swiglu", "--kernel", "dact", "--schedule", &format!("reduce {reduce}")])
}

/// The epilogue alone, with reductions onto rows and onto groups.
fn apply() -> String {
    let statistics = Epilogue::load_all(support::example("statistics")).unwrap().remove(0);
    let (stored, offs) = (Tensor::new((), DType::Bf16, &[8, 8]), Tensor::new((), DType::I32, &[2]));
    Plan::new(&Call::apply(&statistics, stored, Some(offs))).unwrap().emit()
}

fn compile(name: &str, cuda: &str) -> Compiled {
    let cache = Cache::at(concat!(env!("CARGO_TARGET_TMPDIR"), "/cache"));
    cache.compile(cuda, "sm_90a").unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// Compiles the kernels side by side, and fails with every one that would be slow.
fn assert_fast(kernels: &[(String, String)]) {
    let faults = kernels.par_iter().filter_map(|(name, cuda)| {
        let Compiled { resources, log, .. } = compile(name, cuda);
        // These two notes mean that ptxas put in a wait or a fence of its own round a wgmma.
        let injected = ["C7517", "C7519", "is injected"].iter().any(|mark| log.contains(mark));
        (resources.spill_bytes > 0 || resources.serialized_wgmma || injected).then(|| format!("{name}:\n{log}"))
    });
    let faults: Vec<_> = faults.collect();
    assert!(faults.is_empty(), "spills or serialised wgmma in {} kernels\n{}", faults.len(), faults.join("\n"));
}

/// cuobjdump from its pip wheel, else from `PATH`. It looks for nvdisasm beside itself.
fn cuobjdump() -> PathBuf {
    let wheel = std::env::var("VIRTUAL_ENV").ok().and_then(|prefix| {
        let pattern = format!("{}/lib/python*/site-packages/nvidia/*/bin/cuobjdump", glob::Pattern::escape(&prefix));
        glob::glob(&pattern).ok()?.next()?.ok()
    });
    wheel.unwrap_or("cuobjdump".into())
}

/// The kernel's atomic and reducing instructions on floats, such as `REDG.E.ADD.F32.FTZ.RN`.
fn float_atomics(name: &str, cuda: &str) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, compile(name, cuda).cubin).unwrap();
    let dumped = Command::new(cuobjdump()).arg("-sass").arg(file.path()).output();
    let dumped = dumped.expect("cuobjdump is needed: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm");
    let sass = String::from_utf8_lossy(&dumped.stdout);
    assert!(sass.contains("EXIT"), "{dumped:?}");
    // `REDUX` works inside a warp. A compare-and-swap loop could add floats too.
    let is_atomic = |word: &&str| {
        ["ATOM", "RED", "UBLKRED", "UTMARED"].iter().any(|start| word.starts_with(start)) && !word.starts_with("REDUX")
    };
    let is_float = |word: &&str| ["F16", "F32", "F64", "CAS", "UTMARED"].iter().any(|mark| word.contains(mark));
    sass.split_whitespace().filter(is_atomic).filter(is_float).map(str::to_owned).collect()
}

fn snapshots() -> Vec<(String, String)> {
    let emit = |kernel| printed(&["emit", "swiglu", "--kernel", kernel]);
    let kernels = [
        ("swiglu_fc1", emit("fc1")),
        ("fc2", emit("fc2")),
        ("swiglu_dact_slots", dact("slots")),
        ("swiglu_dact_atomic", dact("atomic")),
        ("dw1", emit("dw1")),
        ("statistics_apply", apply()),
    ];
    kernels.map(|(name, cuda)| (name.to_owned(), cuda)).into()
}

#[test]
fn the_cuda_is_as_recorded() {
    for (name, cuda) in snapshots() {
        support::snapshot("cuda", &name, &cuda);
    }
}

#[test]
fn the_recorded_cuda_is_fast() {
    assert_fast(&snapshots());
}

#[test]
fn every_built_in_is_fast() {
    let kernels = Epilogue::built_in().into_iter().flat_map(|epilogue| {
        let name = epilogue.name();
        ["fc1", "dact"].map(|kernel| (format!("{name}.{kernel}"), printed(&["emit", name, "--kernel", kernel])))
    });
    assert_fast(&kernels.collect::<Vec<_>>());
}

#[test]
fn only_the_atomic_kernel_has_float_atomics() {
    for (name, cuda) in snapshots() {
        let found = float_atomics(&name, &cuda);
        assert_eq!(!found.is_empty(), name.ends_with("atomic"), "{name}: {found:?}");
    }
}

#[test]
fn any_name_compiles() {
    let texts = [
        // C++'s and CUDA's.
        "epilogue float(int[row, col], threadIdx[row], const[col], __shared__[group], _[row, col], NULL) {
            let while = int + threadIdx * const
            let expf = exp(while) * __shared__
            out class[row, col] = expf * while + _ * NULL * expf
            out asm[row] = sum(class)
        }",
        // The templates' own, and names that differ by the suffixes that the emitter adds.
        "epilogue sum_slots(i[row, 2*col], site[row, col], tile[col], p[2*col], p_0[col], hoisted[row], row, col, INF) {
            let arguments, lane_id = i + p
            let site_in = site * tile * p_0
            let i_ = arguments * hoisted + site_in * row
            out i_in[row, col] = i_ * lane_id * i_ + col * site_in * INF
            out Epilogue[2*col] = sum(i)
            out Epilogue_0[col] = amax(i_)
        }",
        "epilogue σ(ξ[row, col], α[col], u03b1[col], β = 1) {
            let é = α * ξ + u03b1
            out 出力[row, col] = é * sigmoid(β * é)
        }",
    ];
    let epilogues = texts.map(|text| Epilogue::parse(text).unwrap());
    epilogues.par_iter().for_each(|epilogue| {
        compile(epilogue.name(), &Plan::new(&support::outline(epilogue, 2, 8, 8)).unwrap().emit());
    });
}
