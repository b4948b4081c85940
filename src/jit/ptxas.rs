//! Reads what `ptxas -v` prints.

/// What a kernel uses, as ptxas reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    /// Registers a thread.
    pub registers: u32,
    /// Bytes of stack a thread.
    pub stack_bytes: u32,
    /// Bytes of spill stores plus bytes of spill loads.
    pub spill_bytes: u32,
    /// Whether ptxas made `wgmma` instructions wait for each other, and warned of the loss.
    pub serialized_wgmma: bool,
}

impl Resources {
    pub(super) fn parse(log: &str) -> Self {
        // NVRTC's own warnings quote the source, which could hold any of these words.
        let lines = || log.lines().filter(|line| line.starts_with("ptxas") || line.contains(" bytes stack frame, "));
        let counts = |unit: &'static str| lines().filter_map(move |line| count(line, unit));
        Self {
            registers: counts(" registers,").max().unwrap_or(0),
            stack_bytes: counts(" bytes stack frame").chain(counts(" bytes cumulative stack")).max().unwrap_or(0),
            spill_bytes: counts(" bytes spill stores").chain(counts(" bytes spill loads")).fold(0, u32::saturating_add),
            serialized_wgmma: serialization(log).is_some(),
        }
    }
}

/// Why ptxas serialised `wgmma`, if it did. The words follow "serialized", as in "due to ...".
pub(super) fn serialization(log: &str) -> Option<&str> {
    let lines = log.lines().filter(|line| line.starts_with("ptxas") && line.contains("wgmma"));
    let reason = lines.filter_map(|line| line.split_once("serialized")).next()?.1;
    reason.split(" in the function").next().map(str::trim)
}

/// The number just before `unit`.
fn count(line: &str, unit: &str) -> Option<u32> {
    line.split_once(unit)?.0.rsplit(' ').next()?.parse().ok()
}

pub(super) fn kernel_name(log: &str) -> Option<&str> {
    log.split_once("Compiling entry function '")?.1.split('\'').next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spills_and_serialized_wgmma_are_read() {
        let log = "\
ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to insufficient \
register resources for the wgmma pipeline in the function 'k'
ptxas info    : Compiling entry function 'k' for 'sm_90a'
ptxas info    : Function properties for k
ptxas         .     256 bytes stack frame, 12 bytes spill stores, 20 bytes spill loads
ptxas info    : Used 168 registers, used 2 barriers, 264 bytes cumulative stack size
ptxas info    : Function properties for _Z1f
    8 bytes stack frame, 4 bytes spill stores, 4 bytes spill loads";
        let expected = Resources { registers: 168, stack_bytes: 264, spill_bytes: 40, serialized_wgmma: true };
        assert_eq!((Resources::parse(log), kernel_name(log)), (expected, Some("k")));
        assert_eq!(Resources::parse("  int unused; // 9 registers, wgmma serialized"), Resources::default());
    }
}
