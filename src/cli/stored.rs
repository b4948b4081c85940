//! A call's tensors from a safetensors file, and its outputs to one.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::job::Job;
use super::{compare, console, files, memory};
use crate::error::{nearest, quoted, refuse};
use crate::{Call, DType, Error, Result, Tensor};

const TYPES: [(Dtype, DType); 10] = [
    (Dtype::BF16, DType::Bf16),
    (Dtype::F16, DType::F16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
];

/// The key that the format keeps for itself.
const RESERVED: &str = "__metadata__";

type Bytes<'a> = Cow<'a, [u8]>;

/// The whole file, unless its start shows that it is something else: a JSON header follows 8 bytes of length.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let failed = |cause| Error::io("read", path, cause);
    let (mut file, mut bytes) = (File::open(path).map_err(failed)?, Vec::new());
    (&file).take(9).read_to_end(&mut bytes).map_err(failed)?;
    if bytes.get(8).is_some_and(|&first| first != b'{') {
        refuse!(Io, "{} is not a safetensors file; write one with `safetensors.torch.save_file`", path.display());
    }
    memory::reserve(file.metadata().map_err(failed)?.len() as f64, &format!("reading {}", path.display()))?;
    file.read_to_end(&mut bytes).map_err(failed)?;
    Ok(bytes)
}

/// The job's call on the tensors in `bytes`, checked. It warns of those that it leaves unread.
pub fn call<'a>(job: &Job, path: &Path, bytes: &'a [u8]) -> Result<Call<Bytes<'a>>> {
    let mut file = Unread::new(path, bytes)?;
    let operands = ["x", job.factor(), "offs"];
    let [x, factor, offs] = operands.map(|name| file.take(name));
    let mut inputs = Vec::new();
    for input in job.open_inputs() {
        let prefixed = format!("in.{}", input.name);
        let needs_prefix = operands.contains(&input.name.as_str()) || file.tensors.contains_key(&prefixed);
        let key = if needs_prefix { &prefixed } else { &input.name };
        if input.default.is_none() || file.tensors.contains_key(key) {
            inputs.push((&input.name, file.take(key)));
        }
    }
    for name in file.tensors.keys() {
        let absent =
            job.open_inputs().map(|input| input.name.as_str()).filter(|name| !file.all.iter().any(|key| key == name));
        let hint = nearest(name, absent).map(|near| format!("; did you mean `{near}`?")).unwrap_or_default();
        console::complain(&format!("warning: {}: the tensor `{name}` is not read{hint}", path.display()));
    }

    let retyped = |operand: Tensor<Bytes<'a>>| match job.shared.dtype.filter(|&dtype| dtype != operand.dtype) {
        Some(dtype) => compare::converted(&operand.view(), dtype).map(|new| {
            let Tensor { data, dtype, shape, strides } = new;
            Tensor { data: Cow::Owned(data), dtype, shape, strides }
        }),
        None => Ok(operand),
    };
    let (x, factor) = (retyped(x?)?, retyped(factor?)?);
    check_depth(job, &x.shape, &factor.shape)?;
    let mut call = job.call(x, factor, offs?);
    for (name, tensor) in inputs {
        call = call.input(name, tensor?);
    }
    call.outputs().map(|_| call)
}

/// The library checks this too, but cannot speak of how the file stores `w`, nor of `--weights`.
fn check_depth(job: &Job, x: &[usize], w: &[usize]) -> Result<()> {
    let (&[_, k], &[_, outer, inner], false) = (x, w, job.is_wgrad()) else { return Ok(()) };
    let (depth, other, expected, fix) = match job.is_transposed() {
        true => (outer, inner, format!("[groups, {k}, n]"), "; for [groups, n, k], pass `--weights k`"),
        false => (inner, outer, format!("[groups, n, {k}]"), "; for [groups, k, n], pass `--weights n`"),
    };
    if depth != k {
        let fix = if other == k { fix } else { "" };
        refuse!(Argument, "`w` has shape {w:?}; expected {expected}, as `x` is {x:?}{fix}");
    }
    Ok(())
}

pub fn write(path: &Path, outputs: &[(String, Tensor)]) -> Result<()> {
    let mut views = Vec::new();
    for (name, tensor) in outputs {
        let Some((dtype, _)) = TYPES.into_iter().find(|&(_, ours)| ours == tensor.dtype && name != RESERVED) else {
            return Err(Error::io("write", path, format!("safetensors cannot hold the output `{name}`")));
        };
        let view = TensorView::new(dtype, tensor.shape.clone(), &tensor.data);
        views.push((name, view.map_err(|cause| Error::io("write", path, cause))?));
    }
    files::write(path, &safetensors::serialize(views, None).map_err(|cause| Error::io("write", path, cause))?)
}

/// The tensors of a file that nothing has taken yet.
struct Unread<'a, 'p> {
    path: &'p Path,
    tensors: BTreeMap<String, TensorView<'a>>,
    all: Vec<String>,
}

impl<'a, 'p> Unread<'a, 'p> {
    fn new(path: &'p Path, bytes: &'a [u8]) -> Result<Self> {
        let (name, length) = (path.display(), bytes.len());
        let tensors: BTreeMap<_, _> = match SafeTensors::deserialize(bytes) {
            Ok(file) => file.tensors().into_iter().collect(),
            Err(SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength) => {
                refuse!(Io, "{name} is truncated: it ends inside its header, after {length} bytes")
            }
            Err(SafeTensorError::MetadataIncompleteBuffer) => {
                refuse!(Io, "{name} is truncated or has bytes added: its {length} bytes are not what its header lists")
            }
            Err(cause) => refuse!(Io, "{name} is not a valid safetensors file: {cause}"),
        };
        Ok(Self { path, all: tensors.keys().cloned().collect(), tensors })
    }

    fn take(&mut self, name: &str) -> Result<Tensor<Bytes<'a>>> {
        let path = self.path.display();
        let Some(view) = self.tensors.remove(name) else {
            let found =
                if self.all.is_empty() { "none".to_owned() } else { quoted(self.all.iter().map(String::as_str)) };
            refuse!(Argument, "{path} has no tensor `{name}`; it has {found}");
        };
        match TYPES.into_iter().find(|&(theirs, _)| theirs == view.dtype()) {
            Some((_, dtype)) => Ok(Tensor::new(Cow::Borrowed(view.data()), dtype, view.shape())),
            None => {
                let known = TYPES.map(|(_, dtype)| dtype.word()).join(", ");
                refuse!(Type, "`{name}` in {path} has type {}; expected one of {known}", view.dtype())
            }
        }
    }
}
