//! When each tile of a GEMM ran, and where the time went. `codegen/templates/timeline.cu` writes what this file reads.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Tile;
use crate::codegen::{Plan, Shape, TensorCores};

/// The kernel's `Log` without its spans, and one `Span`.
const HEADER_BYTES: usize = 24;
const SPAN_BYTES: usize = 80;

/// One warpgroup's work on its part of a tile. Times are in nanoseconds from the kernel's start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Span {
    /// That part. It has no columns if it lies past the last.
    pub tile: Tile,
    /// The length of its products.
    pub k: usize,
    /// Where it ran.
    pub multiprocessor: u32,
    /// Its block, and its warpgroup in that block.
    pub worker: (u32, u32),
    /// The time of its product.
    pub product: Range<u64>,
    /// The time of its epilogue.
    pub epilogue: Range<u64>,
}

/// Shares of the multiprocessors' time. What they leave went into products that count.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Losses {
    /// For loads, for an epilogue or for a tile, before a multiprocessor's last product.
    pub waiting: f64,
    /// On products past the edges of the problem.
    pub padding: f64,
    /// From a multiprocessor's last product to the kernel's end.
    pub tail: f64,
}

/// One run of a GEMM's kernel; see [`Gpu::timeline`](super::Gpu::timeline).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timeline {
    /// In the order of their start.
    pub spans: Vec<Span>,
    /// Until the last has finished.
    pub nanoseconds: u64,
    /// Where the time went.
    pub losses: Losses,
}

impl Timeline {
    /// A log with room for so many spans.
    pub(super) fn blank(room: usize) -> Vec<u8> {
        let mut log = vec![0; HEADER_BYTES + room * SPAN_BYTES];
        log[HEADER_BYTES - 4..HEADER_BYTES].copy_from_slice(&(room as u32).to_le_bytes());
        log
    }

    pub(super) fn read(log: &[u8], plan: &Plan, shape: &Shape) -> Self {
        let (header, records) = log.split_at(HEADER_BYTES);
        let records = records.chunks_exact(SPAN_BYTES).take(word(header, 4) as usize);
        // Only block 0 marks the start, and others may be ahead of it.
        let start = records.clone().map(|record| long(record, 4)).fold(long(header, 0), u64::min);
        let (mut spans, mut cycles) = (Vec::new(), 0);
        for record in records {
            let [group, col, row, rows, k] = std::array::from_fn(|at| word(record, at) as usize);
            if rows == 0 {
                continue; // the other consumer had all of the tile
            }
            let [began, multiplied, finished] = [4, 6, 8].map(|at| long(record, at).saturating_sub(start));
            cycles += long(record, 9).saturating_sub(long(record, 5));
            spans.push(Span {
                tile: shape.part(group, col..col + plan.epilogue.wg_cols() as usize, row..row + rows),
                k,
                multiprocessor: word(record, 5),
                worker: (word(record, 6), word(record, 7)),
                product: began..multiplied,
                epilogue: multiplied..finished,
            });
        }
        spans.sort_by_key(|span| span.product.start);

        let nanoseconds = spans.iter().map(|span| span.epilogue.end).max().unwrap_or(0);
        let timed: u64 = spans.iter().map(|span| span.epilogue.end - span.product.start).sum();
        let pipeline = plan.gemm.as_ref().map(|gemm| gemm.pipeline);
        let TensorCores { row_step, col_step, fmas_per_cycle } = plan.key.backend.tensor_cores(plan);
        let block_k = pipeline.map_or(1, |pipeline| pipeline.stage.block_k);
        let machine = Machine {
            multiprocessors: shape.blocks / pipeline.map_or(1, |pipeline| pipeline.blocks_per_sm) as usize,
            row_step: row_step as usize,
            col_step: col_step as usize,
            k_step: if plan.key.b_is_mn_major() { 16 } else { block_k as usize },
            peak: fmas_per_cycle.filter(|_| cycles > 0 && timed > 0).map(|fmas| fmas * cycles as f64 / timed as f64),
        };
        Self { losses: machine.losses(&spans, nanoseconds), spans, nanoseconds }
    }
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[at])
}

fn long(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes.as_chunks().0[at])
}

/// What spans are measured against.
struct Machine {
    multiprocessors: usize,
    /// Heights, widths and K are multiplied in multiples of these.
    row_step: usize,
    col_step: usize,
    k_step: usize,
    /// One multiprocessor's products a nanosecond. Where that is not known, all time in a mainloop counts as work.
    peak: Option<f64>,
}

impl Machine {
    /// `spans` must be in the order of their start.
    fn losses(&self, spans: &[Span], nanoseconds: u64) -> Losses {
        let (mut ends, mut multiplying, mut useful, mut padded) = (BTreeMap::new(), 0, 0.0, 0.0);
        for Span { tile, k, multiprocessor, product, .. } in spans {
            let end: &mut u64 = ends.entry(multiprocessor).or_default();
            multiplying += product.end.saturating_sub(product.start.max(*end));
            *end = product.end.max(*end);
            useful += (tile.rows.len() * tile.cols.len()) as f64 * *k as f64;
            let area =
                tile.rows.len().next_multiple_of(self.row_step) * tile.cols.len().next_multiple_of(self.col_step);
            padded += area as f64 * (*k).max(1).next_multiple_of(self.k_step) as f64;
        }
        let whole = self.multiprocessors.max(ends.len()) as f64 * nanoseconds as f64;
        if whole == 0.0 {
            return Losses::default();
        }
        let before_tail = ends.values().sum::<u64>() as f64;
        let working = self.peak.map_or(multiplying as f64, |peak| (padded / peak).min(before_tail));
        Losses {
            waiting: (before_tail - working) / whole,
            padding: working * (1.0 - useful / padded) / whole,
            tail: 1.0 - before_tail / whole,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn losses_are_shares_of_all_multiprocessors() {
        let span = |multiprocessor, rows, product: Range<u64>| Span {
            tile: Tile { group: 0, rows: 0..rows, cols: 0..128 },
            k: 64,
            multiprocessor,
            worker: (0, 0),
            epilogue: product.end..product.end + 10,
            product,
        };
        // Four multiprocessors for 100 ns, of which two stay idle. The first has two spans that overlap.
        let spans = [span(0, 16, 10..60), span(1, 8, 10..30), span(0, 12, 50..90)];
        let shares = |peak| {
            let losses =
                Machine { multiprocessors: 4, row_step: 16, col_step: 64, k_step: 64, peak }.losses(&spans, 100);
            [losses.waiting, losses.padding, losses.tail].map(|share| (400.0 * share).round())
        };
        assert_eq!(shares(None), [20.0, 25.0, 280.0]);
        assert_eq!(shares(Some(16.0 * 128.0 * 64.0 / 20.0)), [60.0, 15.0, 280.0]);
    }
}
