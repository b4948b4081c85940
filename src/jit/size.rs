//! Sizes as people write them.

use bytesize::ByteSize;

use crate::{Error, Result};

/// The bytes in a size such as `4096`, `512M`, `1.5G` or `2 GiB`. Every unit is a power of 1024, in either case.
pub fn parse_size(text: &str) -> Result<u64> {
    // To bytesize, `M` and `MB` are powers of 1000, and `MiB` is ours.
    let lower = text.trim().to_ascii_lowercase();
    let stem = lower.strip_suffix('b').unwrap_or(&lower);
    let binary = if stem.ends_with(['k', 'm', 'g', 't', 'p', 'e']) { format!("{stem}ib") } else { lower };
    let size = binary.parse().map(|ByteSize(bytes)| bytes);
    size.map_err(|_| Error::Argument(format!("`{text}` is not a size; write one such as `512M` or `2G`")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, bytes) in [
            ("0", 0),
            ("4096", 4096),
            ("512M", 512 << 20),
            ("1.5g", 3 << 29),
            (" 2 KiB ", 2048),
            ("1MB", 1 << 20),
            ("7b", 7),
        ] {
            assert_eq!(parse_size(text).unwrap(), bytes);
        }
        for text in ["", "M", "-1", "1X", "1.2.3", "inf", "1é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
