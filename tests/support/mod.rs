//! What the test programs share. Each uses only a part of it.
#![allow(dead_code)]

pub mod programs;
pub mod quantized;

use std::path::PathBuf;
use std::process::Command;

use grouptile::{Across, Along, Call, DType, Epilogue, Tensor};

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The kernel cache that only tests use.
pub const CACHE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/cache");

/// Compares `text` with the file of this name in `snapshots/`.
pub fn snapshot(folder: &str, name: &str, text: &str) {
    let path = format!("{ROOT}/snapshots/{folder}");
    insta::with_settings!({ snapshot_path => path, prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, text);
    });
}

pub fn example(name: &str) -> PathBuf {
    format!("{ROOT}/examples/{name}.gt").into()
}

/// The built-ins, and every epilogue in `examples/`.
pub fn shipped() -> Vec<Epilogue> {
    let files = glob::glob(&format!("{}/examples/*.gt", glob::Pattern::escape(ROOT))).unwrap();
    Epilogue::built_in().into_iter().chain(files.flat_map(|file| Epilogue::load_all(file.unwrap()).unwrap())).collect()
}

/// A GEMM without bytes, with every input present and `n` columns in its product.
pub fn outline(epilogue: &Epilogue, groups: usize, rows: usize, n: usize) -> Call<()> {
    let tensor = |dtype, shape: &[usize]| Tensor::new((), dtype, shape);
    let (x, w) = (tensor(DType::Bf16, &[rows, 64]), tensor(DType::Bf16, &[groups, n, 64]));
    let call = Call::linear(epilogue, x, w, tensor(DType::I32, &[groups])).seed(tensor(DType::I64, &[]));
    let cols = n / epilogue.inputs()[0].axes.halves();
    epilogue.inputs()[1..].iter().fold(call, |call, input| match (input.axes.along, input.axes.across) {
        (Along::None, Across::None) => call.number(&input.name, 1.0),
        _ => call.input(&input.name, tensor(DType::Bf16, &input.axes.shape(groups, rows, cols))),
    })
}

/// The program, with no standing request for determinism and with a cache that only tests use.
pub fn grouptile(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_grouptile"));
    command.args(arguments).current_dir(ROOT).env("GROUPTILE_CACHE_DIR", CACHE);
    command.env_remove("GROUPTILE_DETERMINISTIC").env_remove("NVTE_ALLOW_NONDETERMINISTIC_ALGO");
    command
}

/// Runs a command that must end with `status`, and gives its standard output and error.
pub fn finish(command: &mut Command, status: i32) -> (String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{stdout}{stderr}");
    (stdout, stderr)
}

/// The standard output of a run that must succeed.
pub fn printed(arguments: &[&str]) -> String {
    finish(&mut grouptile(arguments), 0).0
}
