//! The cards that kernels are built for, and the back end that builds them.

use crate::Result;
use crate::common::error::refuse;
use crate::common::schedule::Backend;
use crate::common::words::word_enum;

const KIB: u32 = 1024;

word_enum! {
    /// A GPU architecture.
    #[allow(missing_docs)]
    #[derive(Default)]
    #[non_exhaustive]
    pub enum Arch ("architecture") {
        Sm80 = "sm_80",
        Sm86 = "sm_86",
        Sm87 = "sm_87",
        Sm89 = "sm_89",
        #[default]
        Sm90 = "sm_90a",
        Sm100 = "sm_100",
        Sm103 = "sm_103",
        Sm110 = "sm_110",
        Sm120 = "sm_120",
        Sm121 = "sm_121",
    }
}

impl Arch {
    /// The architecture of a card with this compute capability.
    pub fn of(major: i32, minor: i32) -> Option<Self> {
        Self::ALL.iter().copied().find(|arch| arch.word().trim_end_matches('a') == format!("sm_{major}{minor}"))
    }

    /// The shared memory that each of `blocks` blocks on one multiprocessor can have. The system takes 1 KiB of each.
    pub(crate) fn shared_bytes(self, blocks: u32) -> u32 {
        let kib = match self {
            Self::Sm80 | Self::Sm87 => 164,
            Self::Sm90 | Self::Sm100 | Self::Sm103 | Self::Sm110 => 228,
            Self::Sm86 | Self::Sm89 | Self::Sm120 | Self::Sm121 => 100,
        };
        kib * KIB / blocks - KIB
    }

    /// Whether a multiprocessor has too little shared memory for two blocks of a GEMM.
    pub(crate) fn is_cramped(self) -> bool {
        self.shared_bytes(2) <= 80 * KIB
    }

    /// The back end that is asked for, or else the fastest for this card.
    pub(crate) fn backend(self, asked: Option<Backend>) -> Result<Backend> {
        match (asked, self) {
            (None | Some(Backend::Hopper), Self::Sm90) => Ok(Backend::Hopper),
            (Some(Backend::Hopper), _) => refuse!(Plan, "the back end `hopper` needs sm_90a, and this is {self}"),
            _ => Ok(Backend::Portable),
        }
    }
}
