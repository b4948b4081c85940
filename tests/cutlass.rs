//! The Blackwell kernels' descriptors and fragments, against those that CUTLASS computes. It needs no GPU.

mod support;

use std::path::Path;
use std::process::Command;

use support::{ROOT, finish, printed};

/// The options of `emit`, and what they should give: the operands' type, how A and B lie, and A's swizzle atom.
const KERNELS: [(&str, &str); 9] = [
    ("--kernel fc1", "bfloat16_t, Major::K, Major::K, 64"),
    ("--kernel fc1 --dtype f16", "half_t, Major::K, Major::K, 64"),
    ("--kernel fc1 --precision fp8_block", "bfloat16_t, Major::K, Major::K, 64"),
    ("--kernel fc1 --weights n --pairs interleave:32", "bfloat16_t, Major::MN, Major::K, 32"),
    ("--kernel fc1 --weights n --pairs interleave:32 --dtype f16", "half_t, Major::MN, Major::K, 32"),
    ("--kernel dact", "bfloat16_t, Major::MN, Major::K, 64"),
    ("--kernel dx --dtype f16", "half_t, Major::MN, Major::K, 64"),
    ("--kernel dw1", "bfloat16_t, Major::MN, Major::MN, 64"),
    ("--kernel dw1 --dtype f16", "half_t, Major::MN, Major::MN, 64"),
];

/// The text from `start` up to the next `end`.
fn between<'a>(cuda: &'a str, start: &str, end: &str) -> &'a str {
    let rest = &cuda[cuda.find(start).unwrap_or_else(|| panic!("no `{start}`"))..];
    &rest[..rest.find(end).unwrap()]
}

/// The parts of a kernel that the host can compile, and a function that checks them.
fn parts(number: usize, (options, expected): (&str, &str)) -> String {
    let command = ["emit", "swiglu", "--arch", "sm_100a", "--schedule", "backend blackwell"];
    let cuda = printed(&[&command[..], &options.split(' ').collect::<Vec<_>>()].concat());
    let constants =
        "u32 MAX_ROWS,u32 PRODUCT_HALVES,bool ROWS_ON_M,bool INTERLEAVED_N_MAJOR,u32 BLOCK_K,bool A_MN_MAJOR,u32 ATOM ";
    let constants = constants.split(',').map(|name| between(&cuda, &format!("constexpr {name}"), "\n"));
    let sections = [
        between(&cuda, "// ---- Fragments", "// An input that is broadcast"),
        between(&cuda, "// ---- Tensor memory", "\n// ---- "),
        between(&cuda, "// ---- The descriptors", "\n// ---- "),
    ];
    let parts = constants.chain(sections).collect::<Vec<_>>().join("\n");
    format!(
        "namespace kernel{number} {{\n{parts}\nvoid compare() {{
            using cute::bfloat16_t, cute::half_t, check::Major;
            check::descriptors<{expected}>({options:?}, DescriptorA::at, DescriptorB::at, instruction_descriptor);
            check::fragments<ThreadCoord>({options:?}, loaded_slice, fragment_slice, tmem_offset);
        }} }}\n"
    )
}

#[test]
#[ignore = "needs CUTLASS's headers, which scripts/test fetches"]
fn the_descriptors_and_fragments_are_those_of_cutlass() {
    let packages = std::env::var("CUTLASS_PACKAGES").expect("the folder in which scripts/test has put the headers");
    let kernels: String = KERNELS.into_iter().enumerate().map(|(number, kernel)| parts(number, kernel)).collect();
    let calls: String = (0..KERNELS.len()).map(|number| format!("kernel{number}::compare(); ")).collect();
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("kernels.h"),
        format!("{kernels}int main() {{ {calls}return check::report(); }}"),
    )
    .unwrap();

    let (mut compiler, program) = (Command::new("c++"), folder.path().join("compare"));
    for headers in ["cutlass_library/source/include", "nvidia/cu13/include", "nvidia/cu13/include/cccl"] {
        compiler.arg("-isystem").arg(Path::new(&packages).join(headers));
    }
    compiler.args(["-std=c++17", "-I"]).arg(folder.path()).arg(format!("{ROOT}/tests/support/cutlass.cpp"));
    finish(compiler.arg("-o").arg(&program), 0);
    let (report, _) = finish(&mut Command::new(program), 0);
    assert!(report.ends_with(" compared, 0 differ\n") && !report.starts_with('0'), "{report}");
    println!("{report}");
}
