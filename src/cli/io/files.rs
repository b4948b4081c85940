//! Writes an output file whole or not at all.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::common::error::refuse;
use crate::{Error, Result};

/// Refuses, before any work is done, a destination that cannot be a file or that is one of the `sources`.
pub fn check_destination(path: &Path, sources: &[&Path]) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    if let Some(source) = sources.iter().find(|source| identity(source).is_some_and(|id| identity(path) == Some(id))) {
        refuse!(Argument, "the output {} would overwrite the input {}", path.display(), source.display());
    }
    if path.is_dir() {
        return Err(Error::io("write", path, "it is a folder"));
    }
    if !folder(path).is_dir() {
        return Err(Error::io("write", path, format!("there is no folder {}", folder(path).display())));
    }
    Ok(())
}

/// Whether two destinations are one file, which need not exist yet.
pub fn is_same(first: &Path, second: &Path) -> bool {
    let resolved = |path: &Path| {
        fs::canonicalize(path).ok().or_else(|| Some(fs::canonicalize(folder(path)).ok()?.join(path.file_name()?)))
    };
    resolved(first).is_some_and(|first| Some(first) == resolved(second))
}

/// Replaces the file, or what it links to. A device or a pipe is written to in place.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = match fs::metadata(path) {
        Ok(found) if !found.is_file() => fs::write(path, bytes),
        Ok(found) => fs::canonicalize(path).and_then(|target| replace(&target, bytes, Some(found.permissions()))),
        Err(_) => replace(path, bytes, None),
    };
    written.map_err(|cause| Error::io("write", path, cause))
}

fn replace(path: &Path, bytes: &[u8], earlier: Option<Permissions>) -> io::Result<()> {
    // The umask narrows these permissions, as for any new file. The error would name the temporary file.
    let created = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder(path));
    let temporary = created.map_err(|error| error.kind())?;
    let mut file = temporary.as_file();
    earlier.map_or(Ok(()), |permissions| file.set_permissions(permissions))?;
    file.write_all(bytes)?;
    file.sync_all()?;
    temporary.persist(path).map(drop).map_err(|failure| failure.error)
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
