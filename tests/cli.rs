//! The command line, through the program itself. It passes with a GPU or without one.

mod support;

use std::fs;
use std::process::Stdio;

use grouptile::quant::Precision;
use grouptile::{Call, DType, Epilogue, Plan, Tensor};
use support::{finish, grouptile, printed};
use tempfile::tempdir;

const SMALL: &str = "--groups 3 --rows 40 --k 24 --n 16";

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// What a command says as it fails, having printed no result.
fn complaint(line: &str, status: i32) -> String {
    let (stdout, stderr) = finish(grouptile(&words(line)).env("CUDA_VISIBLE_DEVICES", ""), status);
    assert_eq!(stdout, "");
    stderr
}

#[test]
fn check_prints_each_signature() {
    assert_eq!(printed(&["check", "examples/mish.gt"]), "mish(acc[row, col]) -> h[row, col]\n");
    assert_eq!(printed(&["check", "tests/python/stored/polynorm-0.1.0.gt"]).lines().count(), 2);
    assert!(
        printed(&words("check tests/python/stored/polynorm-0.1.0.gt --epilogue polynorm")).starts_with("polynorm(x[")
    );
}

#[test]
fn a_file_hides_the_built_in_of_its_name() {
    let dir = tempdir().unwrap();
    let check = || finish(grouptile(&["check", "relu"]).current_dir(&dir), 0).0;
    assert!(check().starts_with("relu(acc[row, col], bias["));
    fs::write(dir.path().join("relu"), "epilogue mine(a[row, col]) { out b[row, col] = a }").unwrap();
    assert!(check().starts_with("mine("));
}

#[test]
fn mistakes_in_a_file_go_to_standard_error() {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("f.gt"), "epilogue f(acc[row, col]) {\n  out h[row, col] = rleu(acc)\n}").unwrap();
    for command in ["check", "grad", "emit", "compile", "run"] {
        let (stdout, stderr) = finish(grouptile(&[command, "f.gt"]).current_dir(&dir), 1);
        assert!(
            stdout.is_empty() && stderr.starts_with("error: unknown function `rleu`\n --> f.gt:2:21\n"),
            "{stderr}"
        );
    }
}

#[test]
fn the_printed_backward_runs() {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("grad.gt"), printed(&["grad", "examples/swiglu.gt"])).unwrap();
    let (stdout, _) = finish(grouptile(&["run", "grad.gt"]).args(words(SMALL)).current_dir(&dir), 0);
    assert!(stdout.contains("dacc   bf16[40, 32]") && stdout.contains("dprob  f32[40]"), "{stdout}");
}

#[test]
fn schedule_prints_a_block_and_its_tiles() {
    let lines = "tile 128 x 128; heights fixed; cluster 1; order group, row, col";
    let stdout =
        printed(&["schedule", "swiglu", "--sizes", "5,0,130", "--n", "200", "--sms", "8", "--schedule", lines]);
    let (block, tiles) = stdout.split_once("}\n\n").unwrap();
    assert!(block.starts_with("schedule swiglu.fc1 {\n") && block.contains("\n    tile 128 x 128\n"), "{block}");
    let expected = "\
# 6 tiles for 8 SMs, in the order in which they are handed out:
# 0 group 0 rows 0..5 cols 0..128
# 1 group 0 rows 0..5 cols 128..200
# 2 group 2 rows 5..133 cols 0..128
# 3 group 2 rows 5..133 cols 128..200
# 4 group 2 rows 133..135 cols 0..128
# 5 group 2 rows 133..135 cols 128..200
";
    assert_eq!(tiles, expected);
}

#[test]
fn a_printed_schedule_can_be_pasted_into_the_file() {
    let dir = tempdir().unwrap();
    let (file, text) = (dir.path().join("pasted.gt"), fs::read_to_string(support::example("starrelu")).unwrap());
    for kernel in ["fc1", "fc2", "dact", "dx", "dw1", "dw2"] {
        let options = ["--kernel", kernel, "--schedule", "tile 64 x 256; claim static"];
        let block = printed(&[&["schedule", "examples/starrelu.gt", "--sizes", "5,0,300"], &options[..]].concat());
        fs::write(&file, text.clone() + &block).unwrap();
        let pasted = printed(&["emit", file.to_str().unwrap(), "--kernel", kernel]);
        assert!(pasted == printed(&[&["emit", "examples/starrelu.gt"], &options[..]].concat()), "{kernel}");
        assert!(pasted != printed(&["emit", "examples/starrelu.gt", "--kernel", kernel]), "{kernel}");
    }
}

#[test]
fn options_reach_the_kernel_only_if_they_should() {
    let emit = |options: &str| printed(&words(&format!("emit clamped_swiglu {options}")));
    let plain = emit("");
    for options in ["--without bias", "--without limit", "--dtype f16", "--pairs interleave:32", "--weights n"] {
        assert!(emit(options) != plain, "{options}");
    }
    for options in ["--set limit=-inf", "--arch sm_90", "--weights k", "--device cpu", "--deterministic"] {
        assert!(emit(options) == plain, "{options}");
    }
    assert!(emit("--kernel dact") == emit("--kernel dact --weights n"));
}

#[test]
fn a_request_for_determinism_beats_the_schedule() {
    let atomic = ["emit", "swiglu", "--kernel", "dact", "--schedule", "reduce atomic"];
    let slots = printed(&atomic[..4]);
    assert!(printed(&atomic) != slots);
    assert!(finish(grouptile(&atomic).arg("--deterministic"), 0).0 == slots);
    assert!(finish(grouptile(&atomic).env("GROUPTILE_DETERMINISTIC", "1"), 0).0 == slots);
}

#[test]
fn compile_fills_the_cache_and_cache_empties_it() {
    let dir = tempdir().unwrap();
    let run = |line: &str| finish(grouptile(&words(line)).current_dir(&dir).env("GROUPTILE_CACHE_DIR", "cache"), 0).0;
    assert!(run("cache").starts_with("0 kernels in "));
    let (first, second) = (run("compile relu --kernel dx"), run("compile relu --kernel dx -o dx.cubin"));
    assert!(first.contains("cache      miss\n") && first.contains("spills     0 bytes\n"), "{first}");
    assert_eq!(second, first.replace("miss", "hit"));
    assert!(fs::read(dir.path().join("dx.cubin")).unwrap().starts_with(b"\x7fELF"));

    let key = first.lines().find_map(|line| line.strip_prefix("key")).unwrap().trim();
    let listed = run("cache list");
    assert!(
        listed.starts_with(key) && listed.contains(" KiB ") && listed.contains(" ago  grouptile_linear\n"),
        "{listed}"
    );
    assert!(run("cache prune").starts_with("removed 0 kernels"));
    assert!(run("cache prune --limit 1K").starts_with("removed 1 kernel,"));
    assert!(run("cache clear").starts_with("removed 0 kernels"));
}

#[test]
fn one_command_compiles_a_training_step() {
    let dir = tempdir().unwrap();
    let line = "compile relu --step --arch sm_80 --without bias,bias1 --type prob=f32,bias2=bf16 --frozen w1 --listed --main-grad";
    let run = |limit, status| {
        let variables = [("GROUPTILE_CACHE_DIR", dir.path().to_str().unwrap()), ("GROUPTILE_CACHE_LIMIT", limit)];
        finish(grouptile(&words(line)).envs(variables), status)
    };
    let cold = run("1G", 0).0;
    let roles: Vec<_> = cold.lines().filter_map(|line| Some(line.split_once("  miss  ")?.1)).collect();
    let of_mlp = ["repack", "fc1", "fc2", "fc1, forward only", "dact", "sum_slots", "dbias2", "combine", "dw2", "dx"];
    let of_moe = ["route", "fc1, small batch", "fc2, small batch", "fc1, forward only, small batch", "route"];
    assert_eq!(roles, [&of_mlp[..], &of_moe].concat());
    assert_eq!(run("1G", 0).0, cold.replace("  miss  ", "  hit   "));

    // A cache that cannot hold the step has not been filled.
    fs::remove_file(dir.path().join(format!("{}.kernel", &cold.lines().nth(8).unwrap()[..64]))).unwrap();
    assert!(run("1K", 1).1.contains("kernels are not in"));
}

#[test]
fn a_step_in_block_fp8_gathers_only_in_its_weight_gradients() {
    let bare = "--without bias,bias1,bias2 --type prob=f32 --frozen x,w2 --listed";
    let stdout = printed(&words(&format!("compile relu --step --arch sm_90a --precision fp8_block {bare}")));
    let has = |role: &str| stdout.lines().any(|line| line.get(72..).is_some_and(|rest| rest.starts_with(role)));
    assert!(["fc1", "fc2", "dact", "dw1, gathering"].into_iter().all(has) && !has("fc1, gathering"), "{stdout}");
}

#[test]
fn emit_takes_the_columns_to_be_whole_blocks() {
    let epilogue = Epilogue::load_all(support::example("swiglu_fp8")).unwrap().remove(0);
    let tensor = |dtype, shape: &[usize]| Tensor::new((), dtype, shape);
    let (x, w) = (tensor(DType::Bf16, &[999, 2048]), tensor(DType::Bf16, &[8, 1536, 2048]));
    let mut call = Call::linear(&epilogue, x, w, tensor(DType::I32, &[8])).input("prob", tensor(DType::F32, &[999]));
    call.options.precision = Some(Precision::Fp8Block);
    let emitted = printed(&words("emit examples/swiglu_fp8.gt --precision fp8_block --arch sm_90a"));
    assert!(emitted.trim_end() == Plan::new(&call).unwrap().emit().trim_end());
}

#[test]
fn emit_checks_a_snapshot_without_nvrtc() {
    let dir = tempdir().unwrap();
    let emit = |options: &str, status| {
        let mut command = grouptile(&words(&format!("emit relu --arch sm_90a {options}")));
        finish(command.current_dir(&dir).env_clear().env("GROUPTILE_NVRTC", "missing.so"), status)
    };
    assert!(emit("--check k.cu", 1).1.contains("to record it"));
    let cuda = emit("", 0).0;
    for saved in [format!("\u{feff}{}", cuda.replace('\n', "\r\n")), cuda.trim_end().to_owned(), cuda.clone()] {
        fs::write(dir.path().join("k.cu"), saved).unwrap();
        assert_eq!(emit("--check k.cu", 0), Default::default());
    }
    let (diff, complaint) = emit("--check k.cu --without bias", 1);
    assert!(diff.starts_with("--- k.cu\n+++ emitted\n@@ "), "{diff}");
    assert!(diff.lines().any(|line| line.starts_with('-') && line.contains("bias_broadcast")), "{diff}");
    assert!(complaint.starts_with("error: the CUDA differs from k.cu"), "{complaint}");
    assert_eq!(fs::read_to_string(dir.path().join("k.cu")).unwrap(), cuda);
}

#[test]
fn emit_and_schedule_show_the_stages() {
    let stage = |number| printed(&words(&format!("emit examples/sub_ln.gt --stage {number}")));
    let all = [1, 2, 3].map(|number| format!("// ==== Stage {number} of 3 ====\n\n{}", stage(number)));
    assert!(printed(&["emit", "examples/sub_ln.gt"]) == all.join("\n"));
    let listed = "# 2 stages, of which the first has the GEMM and this schedule:
# polynorm_stage1(acc[row, 2*col]) -> row_sum[row], row_sum2[row], row_sum3[row], product[row, 2*col]
# polynorm_stage2(acc[row, 2*col], a1, a2, a3, b, eps = 1e-6, row_sum[row], row_sum2[row], row_sum3[row]) -> h[row, col]
";
    let schedule = printed(&words("schedule examples/polynorm.gt --sizes 5"));
    assert!(schedule.contains(listed), "{schedule}");
}

#[test]
fn run_checks_every_kernel_and_example() {
    let kernels = ["fc1", "fc2", "dact", "dx", "dw1", "dw2"].map(|kernel| format!("swiglu --kernel {kernel}"));
    let others = [
        "examples/snake.gt --dtype f16",
        "examples/statistics.gt",
        "examples/polynorm.gt",
        "examples/dropout.gt",
        "examples/sub_ln.gt --kernel dact",
    ];
    for options in kernels.iter().map(String::as_str).chain(others) {
        let stdout = printed(&words(&format!("run {options} {SMALL}")));
        assert!(stdout.contains(" ran on the ") && stdout.contains(" TFLOP/s\n"), "{stdout}");
        let errors: Vec<f64> = stdout.lines().filter_map(|line| line.split_once("relative ")?.1.parse().ok()).collect();
        assert!(!errors.is_empty() && errors.iter().all(|&error| error < 0.004), "{stdout}");
    }
}

#[test]
fn run_takes_a_precision_and_quantised_outputs() {
    for (precision, most) in [("fp8_block", 0.1), ("mxfp8", 0.15), ("mxfp4", 0.5), ("nvfp4", 0.5)] {
        for kernel in ["fc1", "dact", "dw1"] {
            let line =
                format!("run examples/swiglu_fp8.gt --kernel {kernel} --precision {precision} --device cpu {SMALL}");
            let stdout = printed(&words(&line));
            assert!(stdout.contains(&format!("bf16 as {precision}: ")), "{stdout}");
            assert_eq!(stdout.contains("  h  fp8_1x128["), kernel == "fc1", "{stdout}");
            let error: f64 = stdout.trim_end().rsplit(' ').next().unwrap().parse().unwrap();
            let is_quantized = (kernel, precision) != ("dw1", "fp8_block");
            assert!(error < most && ((error > 0.01) == is_quantized || kernel == "dact"), "{stdout}");
        }
    }
}

#[test]
fn random_products_are_exact() {
    let stdout = printed(&words("run relu --kernel dx --dtype f32 --rows 20 --k 5000 --n 8"));
    assert!(stdout.ends_with("largest 0.0e0, relative 0.0e0\n"), "{stdout}");
}

#[test]
fn run_says_why_it_used_the_cpu() {
    let first_line = |options: &str| {
        let line = format!("run relu {SMALL} {options}");
        finish(grouptile(&words(&line)).env("CUDA_VISIBLE_DEVICES", ""), 0).0.lines().next().unwrap().to_owned()
    };
    assert_eq!(first_line("--device cpu"), "relu.fc1 ran on the CPU");
    assert!(first_line("--dtype f64").starts_with("relu.fc1 ran on the CPU, because the operands are f64"));
    assert!(first_line("").starts_with("relu.fc1 ran on the CPU, because "));
}

#[test]
fn empty_problems_run() {
    for sizes in ["--rows 0", "--rows 9 --k 0", "--rows 9 --n 0", "--rows 1 --groups 50 --k 1 --n 2"] {
        for kernel in ["fc1", "dact", "dw1"] {
            printed(&words(&format!("run swiglu --kernel {kernel} {sizes}")));
        }
    }
}

#[test]
fn bad_input_is_named() {
    let commands = [
        "check missing.gt",
        "check swiglue",
        "check examples",
        "emit tests/python/stored/polynorm-0.1.0.gt",
        "emit tests/python/stored/polynorm-0.1.0.gt --epilogue polynom",
        "emit examples/polynorm.gt --stage 3",
        "compile examples/polynorm.gt -o unwritten.cubin",
        "grad examples/dsrelu.gt",
        "emit swiglu --dtype f32",
        "emit swiglu --without bais",
        "emit examples/dyt.gt --without gamma",
        "emit swiglu --set prob=1",
        "emit examples/elu.gt --set alpha=1 --without alpha",
        "emit swiglu --schedule tile",
        "emit swiglu --pairs interleave:99999999999",
        "compile swiglu -o missing/k.cubin",
        "compile swiglu --step --without bias3",
        "compile swiglu --step --frozen w",
        "run swiglu --n 7",
        "run swiglu --precision mxfp8 --dtype f64",
        "run swiglu --pairs interleave:3",
        "schedule swiglu --sizes 5 --sms 1",
        "schedule swiglu --sizes 1073741824,1",
        "schedule swiglu --sizes 5 --trace --device cpu",
    ];
    let transcript = commands.map(|line| format!("$ grouptile {line}\n{}", complaint(line, 1)));
    support::snapshot("errors", "command_line", &transcript.join("\n"));
}

#[test]
fn what_the_machine_lacks_is_named() {
    assert!(complaint("run swiglu --device cuda", 1).starts_with("error: `--device cuda`: "));
    assert!(complaint("schedule swiglu --sizes 5 --trace", 1).starts_with("error: --trace needs a GPU: "));
    for line in ["run swiglu --rows 1000000000 --k 1000000000", "schedule swiglu --sizes 1000000000 --n 1000000000"] {
        assert!(complaint(line, 1).contains("of memory"));
    }
    let without_nvrtc = |line, status| finish(grouptile(&words(line)).env("GROUPTILE_NVRTC", "missing.so"), status);
    assert!(without_nvrtc("compile swiglu", 1).1.contains("missing.so"));
    assert!(without_nvrtc("doctor", 0).0.contains("NVRTC      unusable: "));
}

#[test]
fn tune_names_a_mistake_before_it_asks_for_a_gpu() {
    for (line, named) in [
        ("tune swiglu", "`tune` needs a GPU: "),
        ("tune swiglu --device cpu", "cannot go with `--device cpu`"),
        ("tune swiglu --sizes 0,0", "an empty GEMM cannot be tuned"),
        ("tune swiglu --n 7", "expected an even number"),
        ("tune swiglu --dtype f32", "expected bf16 or f16"),
        ("tune swiglu --inputs absent", "cannot read absent"),
    ] {
        assert!(complaint(line, 1).contains(named), "{line}");
    }
}

#[test]
fn bad_usage_has_status_2() {
    for (line, named) in [
        ("", "Usage"),
        ("chek swiglu", "'check'"),
        ("emit", "<FILE>"),
        ("emit swiglu --kernel dactt", "did you mean `dact`?"),
        ("emit swiglu --pairs interleave:0", "--pairs"),
        ("emit swiglu --dtype i32", "--dtype"),
        ("emit swiglu --set limit", "--set"),
        ("compile swiglu --step --kernel dx", "--kernel"),
        ("compile swiglu --step --type prob", "--type"),
        ("compile swiglu --frozen x", "--step"),
        ("schedule swiglu --sizes 5,x", "--sizes"),
        ("run swiglu --groups 0", "--groups"),
        ("run swiglu --rows 99999999999999999999", "--rows"),
        ("run swiglu --inputs a", "--outputs"),
        ("run swiglu --inputs a --outputs b --rows 3", "--rows"),
        ("tune swiglu --sizes 5,7 --rows 12", "--rows"),
        ("tune swiglu --inputs a --k 8", "--k"),
        ("cache prune --limit lots", "`lots` is not a size"),
    ] {
        assert!(complaint(line, 2).contains(named), "{line}");
    }
    assert!(printed(&["--help"]).contains("doctor"));
    assert_eq!(printed(&["--version"]), format!("grouptile {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_closed_pipe_is_no_failure_but_a_full_disk_is() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(finish(grouptile(&["emit", "swiglu"]).stdout(writer), 0).1, "");
    let full = Stdio::from(fs::File::options().write(true).open("/dev/full").unwrap());
    assert!(finish(grouptile(&["emit", "swiglu"]).stdout(full), 1).1.contains("cannot write to standard output"));
}

#[test]
fn an_input_that_is_left_out_takes_its_gradient_with_it() {
    let cuda = support::printed(&["emit", "swiglu", "--kernel", "dact", "--without", "bias"]);
    assert!(cuda.lines().next().unwrap().ends_with("-> dacc[row, 2*col], dprob[row], h[row, col]"), "{cuda}");
}
