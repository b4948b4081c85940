//! Makes the processes that want one kernel wait for the first. It only saves work: entries are safe without it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

const POLL: Duration = Duration::from_millis(10);

/// A lock on a file. The system releases it if its process is killed.
pub(super) struct Lock {
    file: File,
    path: PathBuf,
}

impl Lock {
    /// Takes the lock, or gives `None` once its holder has finished or `patience` has run out.
    ///
    /// A holder that finishes without leaving an entry frees all who wait, so that they do not compile in single file.
    pub fn take(path: PathBuf, patience: Duration) -> io::Result<Option<Self>> {
        let file = File::options().write(true).create(true).truncate(false).open(&path)?;
        let start = Instant::now();
        loop {
            let attempt = flock(&file, FlockOperation::NonBlockingLockExclusive);
            let finished = !file.metadata().is_ok_and(|file| file.nlink() > 0);
            match attempt {
                _ if finished => return Ok(None),
                Ok(()) => return Ok(Some(Self { file, path })),
                Err(Errno::WOULDBLOCK | Errno::INTR) if start.elapsed() < patience => std::thread::sleep(POLL),
                Err(Errno::WOULDBLOCK | Errno::INTR) => return Ok(None),
                Err(cause) => return Err(cause.into()),
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // Closing is not enough: a child forked meanwhile would keep the lock.
        let _ = flock(&self.file, FlockOperation::Unlock);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_that_never_finishes_is_not_waited_for_for_ever() {
        let dir = tempfile::tempdir().unwrap();
        let take = || Lock::take(dir.path().join("lock"), 3 * POLL).unwrap();
        let held = take();
        assert!(held.is_some() && take().is_none());
        drop(held);
        assert!(take().is_some());
    }
}
