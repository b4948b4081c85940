//! A kernel's address: a hash of everything that decides its machine code.

use super::nvrtc::{Nvrtc, OPTIONS};
use crate::{Arch, Result};

/// The BLAKE3 hash of a kernel's text, options, target and NVRTC version. It prints as 64 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(blake3::Hash);

/// The key that [`compile`](super::compile) uses for `cuda` and `arch`.
pub fn key(cuda: &str, arch: Arch) -> Result<Key> {
    Ok(Key::new(cuda, OPTIONS, &arch.to_string(), Nvrtc::get()?.version()))
}

impl Key {
    pub(super) fn new(cuda: &str, options: &[&str], arch: &str, (major, minor): (u32, u32)) -> Self {
        let versions = format!("entry {} nvrtc {major}.{minor}", super::entry::FORMAT);
        let mut hasher = blake3::Hasher::new();
        for part in [&versions, arch, cuda].iter().chain(options) {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
        }
        Self(hasher.finalize())
    }

    /// The key of an entry that is no kernel.
    pub(super) fn of(subject: &str) -> Self {
        Self(blake3::hash(subject.as_bytes()))
    }

    /// The key that prints as `text`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        blake3::Hash::from_hex(text).ok().filter(|hash| hash.to_hex().as_str() == text).map(Self)
    }

    pub(super) fn bytes(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&self.0.to_hex())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_and_every_boundary_counts() {
        let keys = [
            Key::new("a", &["b"], "sm_90", (13, 0)),
            Key::new("c", &["b"], "sm_90", (13, 0)),
            Key::new("a", &["c"], "sm_90", (13, 0)),
            Key::new("a", &["b"], "sm_80", (13, 0)),
            Key::new("a", &["b"], "sm_90", (13, 1)),
            Key::new("ab", &[""], "sm_90", (13, 0)),
            Key::new("", &["b"], "sm_90a", (13, 0)),
        ];
        assert_eq!(std::collections::HashSet::from(keys).len(), keys.len());
        assert_eq!(Key::parse(&keys[0].to_string()), Some(keys[0]));
    }
}
