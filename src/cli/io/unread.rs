//! The tensors of the input files, which a call takes one by one.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorView;
use safetensors::{SafeTensorError, SafeTensors};

use super::spelling;
use crate::cli::memory;
use crate::common::error::{quoted, refuse};
use crate::quant::SUFFIXES;
use crate::{DType, Error, Result, Tensor};

pub type Bytes<'a> = Cow<'a, [u8]>;

/// A safetensors file in memory.
pub struct Loaded {
    path: PathBuf,
    bytes: Vec<u8>,
}

impl Loaded {
    /// The whole file, unless its start shows that it is something else: a JSON header follows 8 bytes of length.
    pub fn read(path: &Path) -> Result<Self> {
        let failed = |cause| Error::io("read", path, cause);
        let (mut file, mut bytes) = (File::open(path).map_err(failed)?, Vec::new());
        (&file).take(9).read_to_end(&mut bytes).map_err(failed)?;
        if bytes.get(8).is_some_and(|&first| first != b'{') {
            refuse!(Io, "{} is not a safetensors file; write one with `safetensors.torch.save_file`", path.display());
        }
        memory::reserve(file.metadata().map_err(failed)?.len() as f64, &format!("reading {}", path.display()))?;
        file.read_to_end(&mut bytes).map_err(failed)?;
        Ok(Self { path: path.to_owned(), bytes })
    }

    fn entries(&self) -> Result<Vec<(String, Entry<'_>)>> {
        let (name, length) = (self.path.display(), self.bytes.len());
        let opened = SafeTensors::read_metadata(&self.bytes)
            .and_then(|(_, header)| Ok((header, SafeTensors::deserialize(&self.bytes)?)));
        let (header, file) = match opened {
            Ok(opened) => opened,
            Err(SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength) => {
                refuse!(Io, "{name} is truncated: it ends inside its header, after {length} bytes")
            }
            Err(SafeTensorError::MetadataIncompleteBuffer) => {
                refuse!(Io, "{name} is truncated or has bytes added: its {length} bytes are not what its header lists")
            }
            Err(cause) => refuse!(Io, "{name} is not a valid safetensors file: {cause}"),
        };
        let format = |key: &str| header.metadata().as_ref()?.get(&spelling::format_key(key)).cloned();
        let entry = |(key, view): (String, _)| {
            let format = format(&key);
            (key, Entry { path: &self.path, view, format })
        };
        Ok(file.tensors().into_iter().map(entry).collect())
    }
}

/// A tensor as its file has it.
pub struct Entry<'a> {
    pub path: &'a Path,
    pub view: TensorView<'a>,
    /// What the file's metadata calls its format.
    pub format: Option<String>,
}

impl<'a> Entry<'a> {
    /// It as a tensor of one of our types.
    pub fn plain(&self, name: &str) -> Result<Tensor<Bytes<'a>>> {
        let (path, theirs) = (self.path.display(), self.view.dtype());
        let Some(dtype) = spelling::ours(theirs) else {
            let known: Vec<_> = DType::ALL.iter().map(|dtype| dtype.word()).collect();
            refuse!(Type, "`{name}` in {path} has type {theirs}; expected one of {}", known.join(", "));
        };
        Ok(Tensor::new(Cow::Borrowed(self.view.data()), dtype, self.view.shape()))
    }
}

/// The tensors that nothing has taken yet.
pub struct Unread<'a> {
    /// The files, in words.
    pub origin: String,
    pub entries: BTreeMap<String, Entry<'a>>,
    pub all: Vec<String>,
}

impl<'a> Unread<'a> {
    /// Each of the `renames` applies to a tensor and to its parts.
    pub fn new(files: &'a [Loaded], renames: &[(String, String)]) -> Result<Self> {
        let origin = files.iter().map(|file| file.path.display().to_string()).collect::<Vec<_>>().join(" with ");
        let mut found: Vec<_> =
            files.iter().map(Loaded::entries).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        found.sort_by(|a, b| a.0.cmp(&b.0));
        if let Some((old, _)) = renames.iter().find(|(old, _)| found.iter().all(|(key, _)| key != old)) {
            refuse!(Argument, "--rename: {}", lacks(&origin, old, found.iter().map(|(key, _)| key)));
        }
        let mut entries = BTreeMap::new();
        for (key, entry) in found {
            let renamed = renames.iter().find_map(|(old, new)| {
                let suffix = key.strip_prefix(old).filter(|suffix| SUFFIXES.contains(suffix))?;
                Some(format!("{new}{suffix}"))
            });
            let (name, second) = (renamed.unwrap_or(key), entry.path.display());
            if let Some(first) = entries.insert(name.clone(), entry) {
                let first = first.path.display();
                refuse!(Argument, "there is a tensor `{name}` in {first}, and another in {second}; expected one");
            }
        }
        Ok(Self { origin, all: entries.keys().cloned().collect(), entries })
    }

    pub fn take(&mut self, name: &str) -> Result<Entry<'a>> {
        self.entries.remove(name).ok_or_else(|| Error::Argument(lacks(&self.origin, name, &self.all)))
    }

    pub fn take_plain(&mut self, name: &str) -> Result<Tensor<Bytes<'a>>> {
        self.take(name)?.plain(name)
    }
}

fn lacks<'k>(origin: &str, name: &str, keys: impl IntoIterator<Item = &'k String>) -> String {
    let found = quoted(keys.into_iter().map(String::as_str));
    format!("{origin} has no tensor `{name}`; it has {}", if found.is_empty() { "none" } else { &found })
}
