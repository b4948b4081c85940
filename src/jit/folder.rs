//! The files in a cache folder: its entries, and while one is being made, `KEY.lock` and `KEY.RANDOM.tmp`.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rustix::fs::{Mode, OFlags, Timespec, Timestamps, UTIME_NOW};
use rustix::io::Errno;

use super::lock::Lock;
use super::{Compiled, Key, Removed, entry};
use crate::common::error::refuse;
use crate::{Error, Result};

/// How long to wait for another process's compile. It may have been stopped, and never finish.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub(super) struct Folder {
    pub path: PathBuf,
    /// Whether the user named it. If not, only what is the user's alone is trusted.
    pub named: bool,
    /// An entry is called `KEY.EXTENSION`.
    extension: &'static str,
}

/// Why an entry was of no use.
#[derive(Clone, Copy)]
pub(super) enum Miss {
    Absent,
    Unreadable,
    Untrusted,
    Damaged,
}

impl Miss {
    pub fn word(self) -> &'static str {
        match self {
            Self::Absent => "absent",
            Self::Unreadable => "unreadable",
            Self::Untrusted => "untrusted",
            Self::Damaged => "damaged",
        }
    }
}

/// A file with one of our names.
pub(super) struct Listed {
    pub key: Key,
    pub is_entry: bool,
    pub bytes: u64,
    pub last_use: SystemTime,
    path: PathBuf,
}

impl Folder {
    pub fn of_kernels(path: PathBuf, named: bool) -> Self {
        Self { path, named, extension: "kernel" }
    }

    /// The folder of tuned schedules inside this one.
    pub fn schedules(&self) -> Self {
        Self { path: self.path.join("schedules"), named: self.named, extension: "schedule" }
    }

    /// Refuses a folder in which someone else could have put code for us to run.
    pub fn check(&self) -> Result<()> {
        if fs::metadata(&self.path).is_ok_and(|folder| !self.trusts(&folder)) {
            let path = self.path.display();
            refuse!(Io, "another user owns or can write to {path}; name it in GROUPTILE_CACHE_DIR to trust it");
        }
        Ok(())
    }

    fn trusts(&self, file: &Metadata) -> bool {
        self.named || (file.uid() == rustix::process::geteuid().as_raw() && file.mode() & 0o022 == 0)
    }

    pub fn entry(&self, key: Key) -> PathBuf {
        self.path.join(format!("{key}.{}", self.extension))
    }

    pub fn read(&self, key: Key) -> Result<Compiled, Miss> {
        entry::decode(key, &self.read_bytes(key)?).ok_or(Miss::Damaged)
    }

    pub fn read_bytes(&self, key: Key) -> Result<Vec<u8>, Miss> {
        // Without NONBLOCK, opening a pipe of this name would hang.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let mut file = match rustix::fs::open(self.entry(key), flags, Mode::empty()) {
            Ok(file) => File::from(file),
            Err(Errno::NOENT | Errno::NOTDIR) => return Err(Miss::Absent),
            Err(_) => return Err(Miss::Unreadable),
        };
        let metadata = file.metadata().ok().filter(Metadata::is_file).ok_or(Miss::Unreadable)?;
        // The open file is checked as well as the folder, which could have been swapped since.
        if !self.trusts(&metadata) {
            return Err(Miss::Untrusted);
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(|_| Miss::Unreadable)?;
        Ok(bytes)
    }

    /// Records a use in the time of modification, since many file systems keep no time of access.
    pub fn touch(&self, key: Key) {
        // Unlike a given time, "now" may be set by anyone who can write to the file.
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let times = Timestamps { last_access: now, last_modification: now };
        let _ = rustix::fs::utimensat(rustix::fs::CWD, self.entry(key), &times, rustix::fs::AtFlags::empty());
    }

    fn create(&self) -> Result<()> {
        let made = DirBuilder::new().recursive(true).mode(if self.named { 0o777 } else { 0o700 }).create(&self.path);
        made.map_err(|cause| Error::io("create", &self.path, cause))
    }

    pub fn lock(&self, key: Key) -> Result<Option<Lock>> {
        self.create()?;
        let lock = Lock::take(self.path.join(format!("{key}.lock")), PATIENCE);
        lock.map_err(|cause| Error::io("lock a file in", &self.path, cause))
    }

    pub fn write(&self, compiled: &Compiled) -> Result<()> {
        self.write_bytes(compiled.key, &entry::encode(compiled))
    }

    /// Writes an entry whole or not at all. There is no sync: the checksum catches what a power cut leaves.
    pub fn write_bytes(&self, key: Key, bytes: &[u8]) -> Result<()> {
        self.create()?;
        let write = || -> io::Result<()> {
            let mut file = tempfile::Builder::new()
                .prefix(&format!("{key}."))
                .suffix(".tmp")
                .permissions(Permissions::from_mode(if self.named { 0o666 } else { 0o644 }))
                .tempfile_in(&self.path)?;
            file.as_file_mut().write_all(bytes)?;
            file.persist(self.entry(key))?;
            Ok(())
        };
        write().map_err(|cause| Error::io("write to", &self.path, cause))
    }

    /// Our files, the most recently used first.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let children = match fs::read_dir(&self.path) {
            Ok(children) => children,
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            Err(cause) => return Err(Error::io("list", &self.path, cause)),
        };
        let ours = |child: fs::DirEntry| {
            let name = child.file_name();
            let (key, is_entry) = match *name.to_str()?.split('.').collect::<Vec<_>>() {
                [key, extension] if extension == self.extension => (Key::parse(key)?, true),
                [key, "lock"] | [key, _, "tmp"] => (Key::parse(key)?, false),
                _ => return None,
            };
            let file = child.metadata().ok().filter(Metadata::is_file)?;
            Some(Listed { key, is_entry, bytes: file.len(), last_use: file.modified().ok()?, path: child.path() })
        };
        let mut files: Vec<_> = children.flatten().filter_map(ours).collect();
        files.sort_by_key(|file| Reverse(file.last_use));
        Ok(files)
    }

    /// Removes the entries beyond the most recent `max_bytes`, and other files of ours that are `grace` old.
    pub fn prune(&self, max_bytes: u64, grace: Duration) -> Result<Removed> {
        let (mut seen, mut removed, mut failure) = (0u64, Removed::default(), None);
        for file in self.list()? {
            let keep = if file.is_entry {
                seen = seen.saturating_add(file.bytes.max(1));
                seen <= max_bytes
            } else {
                file.last_use.elapsed().unwrap_or_default() < grace
            };
            if keep {
                continue;
            }
            match fs::remove_file(&file.path) {
                Ok(()) => {
                    removed.entries += usize::from(file.is_entry);
                    removed.bytes += file.bytes;
                }
                Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                Err(cause) => failure = Some(Error::io("remove", &file.path, cause)),
            }
        }
        failure.map_or(Ok(removed), Err)
    }
}
