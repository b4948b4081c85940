//! Which driver is opened, and which cards are taken. The drivers are stand-ins, so none of this needs a GPU.

mod support;

use std::path::Path;
use std::process::Command;

use support::{ROOT, finish, grouptile};
use tempfile::{TempDir, tempdir};

/// A folder whose only file is a build of `support/driver.c`. Like the driver and its stub, it is `libcuda.so.1` inside.
fn library(file: &str, (major, minor): (u32, u32), shared_kib: u32, options: &[&str]) -> TempDir {
    let folder = tempdir().unwrap();
    let card = [format!("-DMAJOR={major}"), format!("-DMINOR={minor}"), format!("-DSHARED={}", shared_kib * 1024)];
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]).args(card).args(options);
    finish(cc.arg(Path::new(ROOT).join("tests/support/driver.c")).arg("-o").arg(folder.path().join(file)), 0);
    folder
}

fn driver(capability: (u32, u32), shared_kib: u32) -> TempDir {
    library("libcuda.so.1", capability, shared_kib, &[])
}

/// All that a command prints with these folders on the loader's path.
fn printed(folders: &[&TempDir], line: &str, status: i32) -> String {
    let path = std::env::join_paths(folders.iter().map(|folder| folder.path())).unwrap();
    let (stdout, stderr) = finish(grouptile(&line.split(' ').collect::<Vec<_>>()).env("LD_LIBRARY_PATH", path), status);
    stdout + &stderr
}

#[test]
fn the_driver_is_opened_and_not_a_toolkits_stub() {
    let (stubs, driver) = (library("libcuda.so", (9, 0), 227, &["-DSTUB"]), driver((9, 0), 227));
    for folders in [[&stubs, &driver], [&driver, &stubs]] {
        let report = printed(&folders, "doctor", 0);
        assert!(report.contains("GPU        Stand-in, 7 SMs"), "{report}");
    }
}

#[test]
fn a_card_outside_our_table_gets_the_portable_back_end() {
    let card = driver((10, 7), 99);
    let cuda = printed(&[&card], "emit swiglu", 0);
    assert!(cuda.contains("for sm_107.") && cuda.contains("mma.sync") && !cuda.contains("wgmma."), "{cuda}");
    assert!(printed(&[&card], "emit swiglu --schedule backend\thopper", 1).contains("and this is sm_107"));
    assert!(printed(&[], "emit swiglu --arch sm_130", 0).contains("for sm_130."));
}

#[test]
fn blackwell_keeps_the_portable_back_end_and_is_told_once() {
    for (capability, arch) in [((10, 0), "sm_100a"), ((10, 3), "sm_103a")] {
        let card = driver(capability, 227);
        let cuda = printed(&[&card], "emit relu", 0);
        assert!(cuda.contains(&format!("for {arch}.")) && !cuda.contains("tcgen05") && !cuda.contains("warning"));
        assert!(printed(&[&card], "emit relu --schedule backend\tblackwell", 0).contains("tcgen05.mma"));
    }
    // This epilogue has two GEMM kernels, which the stand-in then fails to load.
    let (card, line) = (driver((10, 0), 227), "run examples/polynorm.gt --groups 1 --rows 1 --n 8 --k 8");
    let report = printed(&[&card], line, 1);
    assert_eq!(report.matches("`GROUPTILE_BACKEND=blackwell grouptile doctor --self-test`").count(), 1, "{report}");
    let report = printed(&[&card], &format!("{line} --schedule backend\tportable"), 1);
    assert!(report.contains("could not load a kernel") && !report.contains("warning"), "{report}");

    let refusal = printed(&[&driver((9, 0), 227)], "emit relu --schedule backend\tblackwell", 1);
    assert!(refusal.contains("the back end `blackwell` needs sm_100a or sm_103a, and this is sm_90a"), "{refusal}");
}

#[test]
fn the_doctor_names_the_back_end_or_says_why_there_is_none() {
    let report = |capability, asked| {
        let (card, mut doctor) = (driver(capability, 227), grouptile(&["doctor"]));
        finish(doctor.env("LD_LIBRARY_PATH", card.path()).env("GROUPTILE_BACKEND", asked), 0).0
    };
    assert!(report((10, 0), "").contains("back end   portable\n"));
    assert!(report((10, 0), "blackwell").contains("back end   blackwell\n"));
    let on_hopper = report((9, 0), "blackwell");
    assert!(on_hopper.contains("back end   unusable: the back end `blackwell` needs sm_100a"), "{on_hopper}");
    assert!(!on_hopper.contains("and run on"), "{on_hopper}");
}

/// NVRTC 13.0 knows sm_88, and our table does not.
#[test]
fn such_a_card_is_compiled_for_if_nvrtc_knows_it() {
    let card = driver((8, 8), 99);
    let report = printed(&[&card], "compile swiglu", 0);
    let shared = report.split_once("shared").unwrap().1.split_whitespace().next().unwrap();
    assert!(report.contains("for sm_88\n") && shared.parse::<u32>().unwrap() <= 99 * 1024, "{report}");
    assert!(printed(&[&card], "doctor", 0).contains("Kernels compile here, and run on the GPU."));
}

#[test]
fn a_card_that_cannot_be_used_is_told_why() {
    let unheard_of = driver((99, 9), 99);
    for (line, status) in [("compile swiglu", 1), ("doctor", 0)] {
        let report = printed(&[&unheard_of], line, status);
        assert!(report.contains("cannot compile for sm_999; install") && !report.contains("and run on"), "{report}");
    }
    assert!(printed(&[&driver((7, 5), 64)], "doctor", 0).contains("is sm_75; grouptile needs sm_80 or newer"));
    assert!(printed(&[&driver((13, 0), 64)], "doctor", 0).contains("65536 bytes of shared memory, not 101376"));
}

/// The stand-in for NVRTC keeps this quick. tests/python/test_self_test.py has the same troubles in real kernels.
#[test]
fn the_self_test_reports_a_crash_a_hang_and_an_error_and_goes_on() {
    let card = library("libcuda.so.1", (9, 0), 227, &["-DCRASHES=\"swiglu\"", "-DHANGS=\"geglu\""]);
    let nvrtc = card.path().join("nvrtc.so");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-DTOGETHER=1", "-DLOG=\"\""]).arg(Path::new(ROOT).join("tests/support/nvrtc.c"));
    finish(cc.arg("-o").arg(&nvrtc), 0);

    let mut command = grouptile(&["doctor", "--self-test", "--only", "dw,fc1_f16,fc1", "--time-limit", "8"]);
    command.env("LD_LIBRARY_PATH", card.path()).env("GROUPTILE_NVRTC", nvrtc).env("GROUPTILE_BACKEND", "portable");
    let (report, error) = finish(command.env("GROUPTILE_CACHE_DIR", card.path()), 1);
    let (head, tail) = report.split_once(" s\n").unwrap();
    let machine =
        "GPU        Stand-in, sm_90a, 7 SMs\ndriver     for CUDA 13.0\nNVRTC      12.99\nback end   portable\n";
    assert!(head.contains(&format!("{machine}\nok      compile           3 kernels in ")), "{report}");
    assert_eq!(
        tail,
        "FAILED  fc1               the process ended without an answer (exit status: 9)\n\
         FAILED  fc1_f16           it hangs: no answer within 8 s\n\
         FAILED  dw                CUDA could not load a kernel: CUDA driver is a stub library (CUDA_ERROR_STUB_LIBRARY)\n"
    );
    assert_eq!(error, "error: 3 of 4 cases failed: `fc1`, `fc1_f16`, `dw`\n");
}

#[test]
fn a_self_test_that_cannot_start_says_why() {
    let why = printed(&[&driver((7, 5), 64)], "doctor --self-test", 1);
    assert!(why.starts_with("error: the self-test cannot start: it needs a GPU: GPU 0 (Stand-in) is sm_75"), "{why}");
    assert!(printed(&[&driver((99, 9), 99)], "doctor --self-test", 1).contains("cannot compile for sm_999"));
    assert!(printed(&[], "doctor --self-test --only mo", 1).contains("no case `mo`; did you mean `moe`?"));
    assert!(printed(&[], "doctor --only moe", 2).contains("--self-test"));
}
