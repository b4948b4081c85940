//! The cards that kernels are built for.

use std::fmt;
use std::str::FromStr;

use crate::common::error::refuse;
use crate::{Error, Result};

const KIB: u32 = 1024;

/// A GPU architecture, from sm_80 on. It prints and parses as NVRTC's name for the target, such as `sm_90a`.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    Sm80,
    Sm86,
    Sm87,
    Sm89,
    #[default]
    Sm90,
    Sm100,
    Sm103,
    Sm110,
    Sm120,
    Sm121,
    /// Any other, by its number. It runs the portable back end, if the installed NVRTC knows it.
    #[non_exhaustive]
    Other(u32),
}

/// The cards that we know: each with its number, and the KiB of shared memory in a multiprocessor.
const KNOWN: [(Arch, u32, u32); 10] = [
    (Arch::Sm80, 80, 164),
    (Arch::Sm86, 86, 100),
    (Arch::Sm87, 87, 164),
    (Arch::Sm89, 89, 100),
    (Arch::Sm90, 90, 228),
    (Arch::Sm100, 100, 228),
    (Arch::Sm103, 103, 228),
    (Arch::Sm110, 110, 228),
    (Arch::Sm120, 120, 100),
    (Arch::Sm121, 121, 100),
];

/// What any other card is taken to have: the least of any since sm_80. Opening the card checks it.
const LEAST_SHARED_KIB: u32 = 100;

impl Arch {
    /// The architecture of a card with this compute capability, unless it is older than sm_80.
    pub fn of(major: i32, minor: i32) -> Option<Self> {
        Self::numbered(major.checked_mul(10)?.checked_add(minor)?.try_into().ok()?)
    }

    fn numbered(number: u32) -> Option<Self> {
        let known = KNOWN.iter().find(|row| row.1 == number);
        (number >= 80).then(|| known.map_or(Self::Other(number), |row| row.0))
    }

    /// The number in its name: 90 for `sm_90a`.
    pub(crate) fn number(self) -> u32 {
        self.row().1
    }

    fn row(self) -> (Self, u32, u32) {
        match self {
            Self::Other(number) => (self, number, LEAST_SHARED_KIB),
            _ => KNOWN.into_iter().find(|row| row.0 == self).expect("the table has every named variant"),
        }
    }

    /// The shared memory that each of `blocks` blocks on one multiprocessor can have. The system takes 1 KiB of each.
    pub(crate) fn shared_bytes(self, blocks: u32) -> u32 {
        self.row().2 * KIB / blocks - KIB
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // wgmma and tcgen05 need the target with the `a`.
        let suffix = if matches!(self, Self::Sm90 | Self::Sm100 | Self::Sm103) { "a" } else { "" };
        f.pad(&format!("sm_{}{suffix}", self.number()))
    }
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let digits: String = word.chars().filter(char::is_ascii_digit).collect();
        match digits.parse().map(Self::numbered) {
            Ok(Some(arch)) if word == arch.to_string() || word == format!("sm_{}", arch.number()) => Ok(arch),
            Ok(Some(arch)) => refuse!(Argument, "unknown architecture `{word}`; did you mean `{arch}`?"),
            _ => refuse!(Argument, "unknown architecture `{word}`; write `sm_80` or a newer one, such as `sm_90a`"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_compute_capabilities_agree() {
        for (word, major, minor) in
            [("sm_80", 8, 0), ("sm_90a", 9, 0), ("sm_103a", 10, 3), ("sm_107", 10, 7), ("sm_130", 13, 0)]
        {
            let arch = Arch::of(major, minor).unwrap();
            assert_eq!((word.parse::<Arch>().unwrap(), arch.to_string()), (arch, word.to_owned()));
        }
        assert_eq!((Arch::of(7, 5), Arch::of(12, 1)), (None, Some(Arch::Sm121)));
        for (word, advice) in [("sm100a", "mean `sm_100a`"), ("9.0", "mean `sm_90a`"), ("sm_75", "`sm_80` or a newer")]
        {
            assert!(word.parse::<Arch>().unwrap_err().to_string().contains(advice), "{word}");
        }
    }

    #[test]
    fn an_unknown_card_is_given_no_more_than_any_known_one() {
        let unknown = Arch::of(13, 0).unwrap();
        assert_eq!(KNOWN.map(|row| row.0.shared_bytes(1)).into_iter().min(), Some(unknown.shared_bytes(1)));
    }
}
