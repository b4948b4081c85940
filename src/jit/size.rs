//! Sizes as people write them.

use crate::{Error, Result};

/// The bytes in a size such as `4096`, `512M`, `1.5G` or `2 GiB`. Every unit is a power of 1024, in either case.
pub fn parse_size(text: &str) -> Result<u64> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let power = match unit.trim_start() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(1),
        "m" | "mb" | "mib" => Some(2),
        "g" | "gb" | "gib" => Some(3),
        "t" | "tb" | "tib" => Some(4),
        _ => None,
    };
    let bytes = number.parse::<f64>().ok().zip(power).map(|(number, power)| (number * 1024f64.powi(power)) as u64);
    bytes.ok_or_else(|| Error::Argument(format!("`{text}` is not a size; write one such as `512M` or `2G`")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, bytes) in [("0", 0), ("4096", 4096), ("512M", 512 << 20), ("1.5g", 3 << 29), (" 2 KiB ", 2048)] {
            assert_eq!(parse_size(text).unwrap(), bytes);
        }
        for text in ["", "M", "-1", "1X", "1.2.3", "inf", "1é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
