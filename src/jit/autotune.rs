//! The autotune cache: the schedules that tuning has found. Each is a file of text under a line with its checksum.

use std::time::Duration;

use super::folder::{Folder, Miss};
use super::{Key, Removed};
use crate::Result;
use crate::common::error::refuse;

/// Texts, each under the hash of what it is about.
pub struct AutotuneCache(pub(super) Folder);

impl AutotuneCache {
    /// The text about `subject`, if there is one. One that is there but of no use is an error.
    pub fn get(&self, subject: &str) -> Result<Option<String>> {
        let key = Key::of(subject);
        match self.read(key) {
            Ok(text) => Ok(Some(text)),
            Err(Miss::Absent) => Ok(None),
            Err(miss) => refuse!(Io, "{} is {}", self.0.entry(key).display(), miss.word()),
        }
    }

    /// Replaces the text about `subject`, whole or not at all.
    pub fn put(&self, subject: &str, text: &str) -> Result<()> {
        let key = Key::of(subject);
        self.0.write_bytes(key, format!("{}\n{text}", seal(key, text)).as_bytes())
    }

    /// The first line of each text, the newest first, or in brackets why it is of no use.
    pub fn headings(&self) -> Result<Vec<String>> {
        let heading = |key| match self.read(key) {
            Ok(text) => text.lines().next().unwrap_or_default().to_owned(),
            Err(miss) => format!("({})", miss.word()),
        };
        Ok(self.0.list()?.iter().filter(|file| file.is_entry).map(|file| heading(file.key)).collect())
    }

    pub(super) fn clear(&self) -> Result<Removed> {
        self.0.prune(0, Duration::ZERO)
    }

    fn read(&self, key: Key) -> Result<String, Miss> {
        let file = String::from_utf8(self.0.read_bytes(key)?).map_err(|_| Miss::Damaged)?;
        let sound = file.split_once('\n').filter(|&(first, text)| first == seal(key, text));
        sound.map(|(_, text)| text.to_owned()).ok_or(Miss::Damaged)
    }
}

/// Covers the key, so that a sound file under another's name fails too.
fn seal(key: Key, text: &str) -> String {
    format!("# checksum {}", blake3::keyed_hash(key.bytes(), text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::jit::Cache;

    #[test]
    fn any_cut_or_changed_byte_is_noticed() {
        let dir = tempfile::tempdir().unwrap();
        let tuned = Cache::at(dir.path()).autotune().unwrap();
        tuned.put("a", "cluster 1\n").unwrap();
        assert_eq!((tuned.get("a").unwrap().as_deref(), tuned.get("b").unwrap()), (Some("cluster 1\n"), None));

        let path = tuned.0.entry(Key::of("a"));
        let bytes = fs::read(&path).unwrap();
        for at in 0..bytes.len() {
            let mut altered = bytes.clone();
            altered[at] ^= 3;
            for damaged in [&altered[..], &bytes[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(tuned.get("a").unwrap_err().to_string(), format!("{} is damaged", path.display()));
            }
        }
        fs::write(tuned.0.entry(Key::of("b")), bytes).unwrap();
        assert_eq!(tuned.headings().unwrap(), ["(damaged)", "(damaged)"]);
    }

    #[test]
    fn clearing_the_cache_empties_it_and_pruning_does_not() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path().join("new"));
        let tuned = cache.autotune().unwrap();
        tuned.put("a", "old\n").and_then(|()| tuned.put("a", "new\nmore\n")).unwrap();
        fs::write(tuned.0.path.join("notes.txt"), "mine").unwrap();
        cache.prune(0).unwrap();
        assert_eq!(tuned.headings().unwrap(), ["new"]);
        cache.clear().unwrap();
        assert_eq!(fs::read_dir(&tuned.0.path).unwrap().count(), 1);
    }
}
