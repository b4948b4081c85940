//! Writes a timeline as JSON trace events, which Perfetto opens: a process for each multiprocessor, and a thread for
//! each of its warpgroups.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::{Value, json};

use crate::gpu::{Span, Timeline};

pub fn trace(title: &str, timeline: &Timeline) -> Vec<u8> {
    let (mut events, mut threads) = (Vec::new(), BTreeMap::new());
    for span in &timeline.spans {
        // Perfetto keeps the id 0 for the kernel of an operating system.
        let (process, next) = (span.multiprocessor + 1, threads.len() + 1_000);
        let thread = *threads.entry(span.worker).or_insert_with(|| {
            let name = |what: &str, name: String| {
                json!({ "ph": "M", "pid": process, "tid": next, "name": what, "args": { "name": name } })
            };
            events.push(name("process_name", format!("SM {}", span.multiprocessor)));
            events.push(name("thread_name", format!("block {}, warpgroup {}", span.worker.0, span.worker.1)));
            next
        });
        let slice = |name: &str, time: &Range<u64>, details: Value| {
            let (start, length) = (time.start as f64 / 1e3, (time.end - time.start) as f64 / 1e3);
            json!({ "ph": "X", "pid": process, "tid": thread, "name": name, "ts": start, "dur": length, "args": details })
        };
        events.push(slice(&format!("group {}", span.tile.group), &span.product, details(span)));
        events.push(slice("epilogue", &span.epilogue, json!({})));
    }
    json!({ "traceEvents": events, "displayTimeUnit": "ns", "otherData": { "kernel": title } }).to_string().into_bytes()
}

fn details(Span { tile, k, .. }: &Span) -> Value {
    json!({ "group": tile.group, "rows": [tile.rows.start, tile.rows.end], "cols": [tile.cols.start, tile.cols.end], "depth": k })
}
