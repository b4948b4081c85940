//! How each back end spends a block's shared memory.

use super::tiling::Needs;
use super::{Arch, DEPTH, Dock, KIB, PANEL, Registers, Variant};
use crate::common::schedule::{Backend, Stages};
use crate::quant::Format;

/// Hopper's tickets, and the most stages that its ring holds at once.
pub const TICKETS: u32 = 16;
const MOST_STAGES: u32 = 8;

/// A GEMM's tile, with all else that takes shared memory.
pub struct Demand<'a> {
    pub needs: &'a Needs<'a>,
    pub dock: &'a Dock,
    pub rows: u32,
    pub panels: u32,
    pub variant: &'a Variant,
    pub stages: Stages,
}

#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The most stages in flight.
    pub stages: u32,
    pub ring_bytes: u32,
    /// Of float32 scales, at the end of each stage.
    pub table_bytes: u32,
    /// The stages whose codes are queued for widening.
    pub ahead: u32,
    pub shared_bytes: u32,
    /// Blocks on one multiprocessor.
    pub resident: u32,
}

impl Demand<'_> {
    /// On failure, the sum that does not fit.
    pub fn fit(&self) -> Result<Memory, String> {
        let arch = self.variant.arch;
        match self.variant.backend {
            Backend::Hopper => self.hopper(arch.shared_bytes(1)),
            // Two blocks hide each other's epilogues, if each still has a pipeline.
            Backend::Portable => match self.portable(arch, 2) {
                Ok(memory) if self.panels == 1 => Ok(memory),
                _ => self.portable(arch, 1),
            },
        }
    }

    pub fn stage(&self) -> u32 {
        let rows = match self.variant {
            variant if variant.is_upright() => 128,
            variant if variant.has_transposed_rows() => self.rows.next_multiple_of(64),
            _ => self.rows,
        };
        self.panels * self.variant.panel_bytes() + 128 * rows + self.table_bytes()
    }

    /// Stages start at multiples of a KiB.
    fn table_bytes(&self) -> u32 {
        let scales = if self.variant.promotes() { self.rows + self.panels * self.variant.panel_scales } else { 0 };
        (4 * scales).next_multiple_of(KIB)
    }

    /// The codes of one stage as they are queued: 16 bytes and 8 for each of their scales, in whole rounds of threads.
    fn queued(&self) -> u32 {
        let bytes = |format: Format, lines: u32, threads: u32| {
            let elements = 16 * format.parts().0.per_byte() as u32;
            let scales = format.run().filter(|_| !format.is_promoted()).map_or(0, |run| elements.div_ceil(run as u32));
            (lines * DEPTH / elements).next_multiple_of(threads) * (16 + 8 * scales)
        };
        let [of_panels, of_rows] = self.variant.formats.map(|format| format.filter(|_| self.variant.widens()));
        of_panels.map_or(0, |format| self.panels * bytes(format, PANEL, 128))
            + of_rows.map_or(0, |format| bytes(format, self.rows, 128 * self.panels))
    }

    fn hoisted(&self) -> u32 {
        self.needs.hoisted.bytes(self.rows, self.needs.units * 64)
    }

    /// The ring takes all that is left. A stage is freed only once the next is in use, and one may be lost where the
    /// ring wraps round, so it needs room for three.
    fn hopper(&self, limit: u32) -> Result<Memory, String> {
        let (least, most) = match self.stages {
            // A count that was written for 16-bit stages need not fit these, so it is only a limit.
            // An upright product needs three.
            Stages::Exactly(count) if self.variant.is_narrow() => {
                (3, count.max(if self.variant.is_upright() { 3 } else { 2 }))
            }
            Stages::Exactly(count) => (count.max(3), count),
            Stages::Auto => (3, MOST_STAGES),
        };
        let queued = self.queued();
        let ahead = [8, 4].into_iter().find(|ahead| ahead * queued <= 48 * KIB).unwrap_or(2);
        let (stage, buffers) = (self.stage(), 2 * self.dock.bytes() + self.needs.trays.bytes_for(2) + ahead * queued);
        let barriers = if Registers::of(self.variant).filler > 0 { 32 } else { 16 };
        let tables = 2 * self.hoisted() + TICKETS * (32 + 8) + MOST_STAGES * barriers + 8;
        let ring_bytes = limit.saturating_sub(buffers + tables) / KIB * KIB;
        if ring_bytes < least * stage {
            let sum = least * stage + buffers + tables;
            return Err(format!(
                "{least} stages x {stage} bytes + {buffers} of buffers + {tables} of tables = {sum}, and a block has {limit}"
            ));
        }
        Ok(Memory {
            stages: most,
            ring_bytes,
            table_bytes: self.table_bytes(),
            ahead,
            shared_bytes: limit,
            resident: 1,
        })
    }

    /// The buffers take the ring's place once the product is done.
    fn portable(&self, arch: Arch, resident: u32) -> Result<Memory, String> {
        let (limit, stage) = (arch.shared_bytes(resident), self.stage());
        let buffers = self.panels * self.dock.buffers * self.dock.buffer_bytes();
        let tables = self.panels * self.hoisted() + 32 * 64 + 64; // a `Walk` for each lane, and two jobs
        let tables = self.needs.trays.after(tables + self.queued(), self.panels);
        let stages = match self.stages {
            Stages::Exactly(count) => count,
            Stages::Auto => (limit.saturating_sub(tables) / stage).clamp(2, 4),
        };
        let shared_bytes = (stages * stage).max(buffers) + tables;
        if shared_bytes > limit {
            return Err(format!(
                "the larger of {stages} stages x {stage} bytes and {buffers} of buffers, + {tables} of tables = \
                 {shared_bytes}, and a block of {arch} has {limit}"
            ));
        }
        Ok(Memory {
            stages,
            ring_bytes: stages * stage,
            table_bytes: self.table_bytes(),
            ahead: 1,
            shared_bytes,
            resident,
        })
    }
}
