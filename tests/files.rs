//! `run --inputs IN --outputs OUT`, through the program itself.

mod support;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use grouptile::{DType, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use support::{finish, grouptile};
use tempfile::{TempDir, tempdir};

/// One input is named like an operand, so the file must call it `in.x`.
const EPILOGUE: &str = "epilogue f(acc[row, col], x[row], bias[col] = 0, gain = 1) {
    out h[row, col] = gain * x * acc + bias
    out total[group] = sum(h)
}";

type Entry = (&'static str, Dtype, &'static [usize], &'static [f64]);

const TENSORS: [Entry; 4] = [
    ("x", Dtype::BF16, &[3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]),
    ("w", Dtype::BF16, &[2, 2, 2], &[1.0, 0.0, 1.0, 1.0, 0.0, 1.0, 2.0, 0.0]),
    ("offs", Dtype::I32, &[2], &[1.0, 2.0]),
    ("in.x", Dtype::F32, &[3], &[1.0, -1.0, 9.0]),
];

fn ours(dtype: Dtype) -> DType {
    dtype.to_string().to_lowercase().parse().unwrap_or(DType::U8)
}

/// A folder with `f.gt`, and with the tensors in `in`, but for those `removed` and with those `added`.
fn folder(removed: &[&str], added: &[Entry]) -> TempDir {
    labelled(removed, added, None)
}

/// The same where the metadata may name the format of `x`.
fn labelled(removed: &[&str], added: &[Entry], format: Option<&str>) -> TempDir {
    let metadata = format.map(|format| [("x.format".to_owned(), format.to_owned())].into());
    let is_kept = |entry: &&Entry| !removed.contains(&entry.0) && added.iter().all(|other| other.0 != entry.0);
    let entries: Vec<_> = TENSORS.iter().filter(is_kept).chain(added).collect();
    let bytes =
        |&&(_, dtype, shape, values): &&Entry| Tensor::from_fn(ours(dtype), shape, |at| values[at]).unwrap().data;
    let bytes: Vec<_> = entries.iter().map(bytes).collect();
    let views = entries
        .iter()
        .zip(&bytes)
        .map(|((name, dtype, shape, _), data)| (name, TensorView::new(*dtype, shape.to_vec(), data).unwrap()));
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("in"), safetensors::serialize(views, metadata).unwrap()).unwrap();
    fs::write(dir.path().join("f.gt"), EPILOGUE).unwrap();
    dir
}

/// Gives the standard error.
fn run(dir: &TempDir, outputs: &str, options: &[&str], status: i32) -> String {
    finish(grouptile(&["run", "f.gt", "--inputs", "in", "--outputs", outputs]).args(options).current_dir(dir), status).1
}

fn written(dir: &TempDir, name: &str) -> (Dtype, Vec<f64>) {
    let bytes = fs::read(dir.path().join("out")).unwrap();
    let view = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    (view.dtype(), Tensor::new(view.data(), ours(view.dtype()), view.shape()).values().collect())
}

#[test]
fn outputs_are_written_by_name() {
    let dir = folder(&[], &[]);
    assert_eq!(run(&dir, "out", &[], 0), "");
    assert_eq!(written(&dir, "h"), (Dtype::BF16, vec![1.0, 3.0, -4.0, -6.0, 0.0, 0.0]));
    assert_eq!(written(&dir, "total"), (Dtype::F32, vec![4.0, -10.0]));
}

#[test]
fn options_apply_to_a_file() {
    let dir = folder(&[], &[("bias", Dtype::I64, &[2], &[10.0, 20.0]), ("gain", Dtype::F32, &[1], &[2.0])]);
    assert_eq!(run(&dir, "out", &["--dtype", "f64"], 0), "");
    assert_eq!(written(&dir, "h"), (Dtype::F64, vec![12.0, 26.0, 2.0, 8.0, 0.0, 0.0]));
    let warnings = run(&dir, "out", &["--set", "gain=3", "--without", "bias", "--weights", "n"], 0);
    assert_eq!(warnings, "warning: in: the tensor `bias` is not read\nwarning: in: the tensor `gain` is not read\n");
    assert_eq!(written(&dir, "h").1, [9.0, 6.0, -24.0, -9.0, 0.0, 0.0]);
}

#[test]
fn a_weight_gradient_reads_dy() {
    let dir = folder(&["w", "in.x"], &[("dy", Dtype::BF16, &[3, 1], &[2.0, 3.0, 9.0])]);
    assert_eq!(run(&dir, "out", &["--kernel", "dw1"], 0), "");
    assert_eq!(written(&dir, "dw").1, [2.0, 4.0, 9.0, 12.0]);
}

#[test]
fn wrong_tensors_are_named_and_nothing_is_written() {
    let zeros = &[0.0; 12];
    let cases: [(&[&str], &[Entry]); 11] = [
        (&["w"], &[("weight", Dtype::BF16, &[2, 2, 2], zeros)]),
        (&["in.x"], &[]),
        (&[], &[("w", Dtype::BF16, &[2, 2, 3], zeros)]),
        (&[], &[("w", Dtype::F16, &[2, 2, 2], zeros)]),
        (&[], &[("x", Dtype::F8_E4M3, &[3, 2], zeros)]),
        (&[], &[("offs", Dtype::F32, &[2], zeros)]),
        (&[], &[("offs", Dtype::I64, &[3], &[0.0, 1.0, 2.0])]),
        (&[], &[("offs", Dtype::I32, &[2], &[2.0, 1.0])]),
        (&[], &[("offs", Dtype::I32, &[2], &[1.0, 4.0]), ("bais", Dtype::F32, &[2], zeros)]),
        (&[], &[("bias", Dtype::F32, &[2, 2], zeros)]),
        (&[], &[("gain", Dtype::F32, &[2], zeros)]),
    ];
    let messages = cases.map(|(removed, added)| {
        let dir = folder(removed, added);
        let message = run(&dir, "out", &[], 1);
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 2, "{message}");
        message
    });
    support::snapshot("errors", "tensors", &messages.join("\n"));
}

/// `w` of [`TENSORS`] in MXFP4, with 2 for the second group's scales.
const MXFP4: [Entry; 2] = [
    ("w", Dtype::U8, &[2, 2, 1], &[2.0, 34.0, 16.0, 2.0]),
    ("w.scales", Dtype::U8, &[2, 2, 1], &[127.0, 127.0, 128.0, 128.0]),
];

#[test]
fn quantised_weights_are_read_either_way_round() {
    let (plain, quantised) = (folder(&[], &[]), folder(&[], &MXFP4));
    for weights in ["k", "n"] {
        let [expected, found] =
            [&plain, &quantised].map(|dir| (run(dir, "out", &["--weights", weights], 0), written(dir, "h")));
        assert_eq!(found, expected);
    }
}

#[test]
fn a_quantised_output_is_the_next_x() {
    for format in ["fp8_tensor", "fp8_row", "fp8_1x128", "mxfp8", "mxfp4", "nvfp4"] {
        let (first, second) = (folder(&[], &[]), folder(&["x"], &[]));
        let text = format!("epilogue f(acc[row, col], x[row]) {{ out h[row, col]: {format} = 6 * sign(x * acc) }}");
        fs::write(first.path().join("f.gt"), text).unwrap();
        let hidden = second.path().join("hidden");
        run(&first, hidden.to_str().unwrap(), &[], 0);
        let (_, header) = SafeTensors::read_metadata(&fs::read(hidden).unwrap()).unwrap();
        assert_eq!(header.metadata().as_ref().unwrap()["h.format"], format);

        let precision = if format.starts_with("fp8") { "fp8_block" } else { "mxfp8" };
        let options = ["--inputs", "hidden", "--rename", "h=x", "--precision", precision, "--dtype", "f16"];
        assert_eq!(run(&second, "out", &options, 0), "");
        assert_eq!(written(&second, "h"), (Dtype::F16, vec![6.0, 12.0, 6.0, 12.0, 0.0, 0.0]), "{format}");
    }
}

#[test]
fn wrong_parts_are_named_with_what_is_expected() {
    let zeros = &[0.0; 64];
    let (e4m3, e2m1): (Entry, Entry) = (("x", Dtype::F8_E4M3, &[3, 2], zeros), ("x", Dtype::U8, &[3, 1], zeros));
    let scales = |dtype, shape: &'static [usize]| -> Entry { ("x.scales", dtype, shape, zeros) };
    let third = |dtype| -> Entry { ("x.tensor_scale", dtype, &[], zeros) };
    let cases: [(&[Entry], Option<&str>, &[&str]); 16] = [
        (&[e4m3, scales(Dtype::F32, &[3])], None, &[]),
        (&[e4m3, scales(Dtype::F32, &[3, 1])], Some("fp8_tensor"), &[]),
        (&[e4m3, scales(Dtype::BF16, &[3, 1])], None, &[]),
        (&[e4m3, scales(Dtype::F32, &[3, 1])], Some("mxfp8"), &[]),
        (&[e4m3, scales(Dtype::F32, &[3, 1])], Some("mxpf8"), &[]),
        (&[e4m3, scales(Dtype::F32, &[3, 1])], None, &[]),
        (&[], Some("mxfp4"), &[]),
        (&[e2m1, scales(Dtype::F8_E8M0, &[3, 2])], None, &[]),
        (&[e2m1, scales(Dtype::F8_E8M0, &[3, 1]), third(Dtype::F32)], None, &[]),
        (&[e2m1, scales(Dtype::F8_E4M3, &[3, 1])], None, &[]),
        (&[e2m1, scales(Dtype::F8_E4M3, &[3, 1]), third(Dtype::F16)], None, &[]),
        (&[("w", Dtype::U8, &[2, 2, 1, 8], zeros), MXFP4[1]], None, &[]),
        (&[("w", Dtype::U8, &[2, 2, 1, 16], zeros), MXFP4[1]], None, &[]),
        (&[e2m1, scales(Dtype::U8, &[3, 1]), ("dy", Dtype::BF16, &[3, 1], zeros)], None, &["--kernel", "dw1"]),
        (&[], None, &["--rename", "h=x"]),
        (&[], None, &["--rename", "w=x"]),
    ];
    let messages = cases.map(|(added, format, options)| run(&labelled(&[], added, format), "out", options, 1));
    support::snapshot("errors", "parts", &messages.join("\n"));
}

#[test]
fn a_small_file_cannot_ask_for_a_huge_output() {
    let empty: [Entry; 2] = [("x", Dtype::BF16, &[1 << 30, 0], &[]), ("w", Dtype::BF16, &[2, 1 << 30, 0], &[])];
    assert!(run(&folder(&["in.x"], &empty), "out", &["--kernel", "dx", "--weights", "k"], 1).contains("of memory"));
}

#[test]
fn a_damaged_file_is_named_and_an_earlier_output_stays() {
    let dir = folder(&[], &[]);
    let (whole, out) = (fs::read(dir.path().join("in")).unwrap(), dir.path().join("out"));
    fs::write(&out, "earlier").unwrap();
    let cut = [0, 5, 9, 40, whole.len() - 1].map(|length| (&whole[..length], "error: in is truncated"));
    let others: [(&[u8], _); 2] = [
        (b"PK\x03\x04 a zip, as torch.save writes", "error: in is not a safetensors file"),
        (b"\x02\0\0\0\0\0\0\0{]", "error: in is not a valid safetensors file"),
    ];
    for (bytes, expected) in cut.into_iter().chain(others) {
        fs::write(dir.path().join("in"), bytes).unwrap();
        let message = run(&dir, "out", &[], 1);
        assert!(message.starts_with(expected), "{message}");
    }
    assert_eq!(fs::read(out).unwrap(), b"earlier");
}

#[test]
fn no_input_is_overwritten() {
    let dir = folder(&[], &[]);
    symlink("in", dir.path().join("link")).unwrap();
    for outputs in ["in", "./in", "link", "f.gt"] {
        assert!(run(&dir, outputs, &[], 1).contains("would overwrite the input"));
    }
    assert!(finish(grouptile(&["compile", "f.gt", "-o", "f.gt"]).current_dir(&dir), 1).1.contains("would overwrite"));
    assert_eq!(run(&dir, ".", &[], 1), "error: cannot write .: it is a folder\n");
    assert_eq!(run(&dir, "no/out", &[], 1), "error: cannot write no/out: there is no folder no\n");
}

#[test]
fn an_output_is_an_ordinary_file() {
    let dir = folder(&[], &[]);
    let mode = |name| fs::metadata(dir.path().join(name)).unwrap().permissions().mode();
    run(&dir, "out", &[], 0);
    assert_eq!(mode("out"), mode("in"));

    // Through a link, it keeps the link and its own permissions.
    fs::set_permissions(dir.path().join("out"), fs::Permissions::from_mode(0o640)).unwrap();
    symlink("out", dir.path().join("link")).unwrap();
    run(&dir, "link", &["--set", "gain=0"], 0);
    assert_eq!((mode("out") & 0o777, written(&dir, "total").1), (0o640, vec![0.0, 0.0]));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 4);
}
