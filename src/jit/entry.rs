//! The bytes of a cache entry: magic, format, checksum, the log's length, the log, the cubin.

use super::{Compiled, Key, Origin};

const MAGIC: &[u8] = b"grouptile kernel";

/// Part of the key too, so that releases with different formats can share a folder.
pub(super) const FORMAT: u32 = 1;

pub(super) fn encode(compiled: &Compiled) -> Vec<u8> {
    let log = compiled.log.as_bytes();
    let body = [&(log.len() as u64).to_le_bytes(), log, &compiled.cubin].concat();
    [MAGIC, &FORMAT.to_le_bytes(), checksum(compiled.key, &body).as_bytes(), &body].concat()
}

/// The kernel, if `bytes` are exactly what [`encode`] gave for this key.
pub(super) fn decode(key: Key, bytes: &[u8]) -> Option<Compiled> {
    let (sum, body) = bytes.strip_prefix(MAGIC)?.strip_prefix(&FORMAT.to_le_bytes())?.split_first_chunk::<32>()?;
    if checksum(key, body) != *sum {
        return None;
    }
    let (length, rest) = body.split_first_chunk()?;
    let (log, cubin) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
    Some(Compiled::new(key, cubin, str::from_utf8(log).ok()?, Origin::Disk))
}

/// Covers the key, so that a sound entry under another's name fails too.
fn checksum(key: Key, body: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(key.bytes(), body)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cut_or_changed_byte_is_noticed() {
        let key = Key::new("", &[], "sm_80", (13, 0));
        let bytes = encode(&Compiled::new(key, b"cubin", "log", Origin::Compiled));
        assert_eq!(&*decode(key, &bytes).unwrap().cubin, b"cubin");
        for at in 0..bytes.len() {
            let mut altered = bytes.clone();
            altered[at] ^= 1;
            assert!(decode(key, &altered).is_none() && decode(key, &bytes[..at]).is_none(), "byte {at}");
        }
    }
}
